#!/usr/bin/env bash
# Tests and times the CUDA kernel on this machine's GPUs, within 8 minutes, and ends on a verdict.
# Usage: bash bench/gpu.sh [--emulate]
# Needs CMake, a C++ compiler, and a python3 (or $PYTHON) with JAX for CUDA, pytest and SciPy. It uses no network, and
# leaves the checkout as it is. With --emulate the tests run on an emulated GPU, and the timings are of no use.
set -uo pipefail

LIMIT=470 # seconds
python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$(dirname "$0")"/../{jmmse,tests,bench,conftest.py,pyproject.toml} "$work"
cd "$work" || exit

export PYTHONPATH=$work PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export JAX_COMPILATION_CACHE_DIR=$work/cache # so that the stages share their kernels
export XLA_FLAGS=${XLA_FLAGS-}               # or the tests turn XLA's optimiser down
backend=gpu device="a GPU"
if [[ ${1-} == --emulate ]]; then
  backend=cpu device="the emulator, not a GPU"
  export JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2
fi

failed=() unfinished=()

# stage TITLE COMMAND...: runs in the time that is left, and notes how it ended.
stage() {
  local left=$((LIMIT - SECONDS)) status=124
  printf '\n== %s (at %d s)\n' "$1" $SECONDS
  ((left > 0)) && { timeout --foreground --kill-after 5 $left "${@:2}"; status=$?; }
  if ((status == 0)); then return 0; elif ((SECONDS >= LIMIT)); then unfinished+=("$1"); else failed+=("$1"); fi
  return 1
}

# check TITLE NAMES: the tests of the kernel whose names match.
check() {
  stage "$1" "$python" -m pytest -v --no-header --tb=short -o addopts= tests/solver/native/test_kernel.py \
    -k "cuda and ($2)"
}

verdict() {
  local IFS=';' word=PASS
  ((${#unfinished[@]})) && word=INCOMPLETE
  ((${#failed[@]})) && word=FAIL
  printf '\n%s on %s, in %d s.%s%s\n' $word "$device" $SECONDS \
    "${failed[*]:+ Failed: ${failed[*]}.}" "${unfinished[*]:+ Out of time: ${unfinished[*]}.}"
  [[ $word == PASS ]]
  exit
}

stage "The machine" "$python" -c "
import jax, pytest, scipy
from jmmse._solver.native import cuda, nvrtc
print('JAX', jax.__version__, 'on', *(device.device_kind for device in jax.local_devices()))
assert jax.default_backend() == '$backend', 'JAX finds no GPU here. To try this script without one, pass --emulate.'
assert not cuda.obstacle(False), cuda.obstacle(False)
print('NVRTC %d.%d, for' % nvrtc.version(), cuda.architecture(False).name)" || verdict

# The CPU's kernels only measure workspaces here, so they get the quickest build that does that without delay.
stage "The build" bash -c "
  cmake -S jmmse/_kernels -B build -DCMAKE_CXX_FLAGS='-O1 -DJMMSE_QUICK_BUILD' -DPython_EXECUTABLE='$python' > /dev/null &&
  cmake --build build --parallel $(nproc) > /dev/null && cp build/libjmmse.so jmmse/_kernels" || verdict

first="hard_problems or each_failure or all_devices" second="test_values" third="gradient"
check "Hard problems, failures and sharding" "$first"
check "Values" "$second"
check "Gradients" "$third"
check "Scans, long problems and large batches" "not ($first or $second or $third)"
stage "Speed: the targets are 10 times the textbook to n = 8, and 3 times to n = 32" \
  "$python" bench/run.py --implementation native dense
verdict
