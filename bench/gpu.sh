#!/usr/bin/env bash
# Tests and times jmmse on this machine's GPUs, within 8 minutes, and ends on a verdict.
# Usage: bash bench/gpu.sh [--emulate]
# Needs CMake, a C++ compiler, and a python3 (or $PYTHON) with JAX for CUDA, pytest, pytest-xdist and SciPy. With
# matplotlib it runs the terrain example too. It uses no network, and leaves the checkout as it is.
# With --emulate all runs on an emulated GPU, with no limit on the time, and the timings are of no use.
set -uo pipefail

LIMIT=470 SPEED_TABLE=170 # seconds: in all, and kept for the last stage
python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$(dirname "$0")"/../{jmmse,tests,bench,examples,conftest.py,pyproject.toml} "$work"
cd "$work" || exit

export PYTHONPATH=$work:$work/bench:$work/tests/support PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export JAX_COMPILATION_CACHE_DIR=$work/cache # so that the stages and the workers share their kernels
export XLA_FLAGS=${XLA_FLAGS-}               # or the tests turn XLA's optimiser down
export XLA_PYTHON_CLIENT_PREALLOCATE=false   # or each worker takes 75% of the card
workers=$(($(nproc) < 12 ? $(nproc) : 12))   # each also holds a CUDA context
backend=gpu device="a GPU" table=(bench/gpu.py)
if [[ ${1-} == --emulate ]]; then
  backend=cpu device="the emulator, not a GPU" LIMIT=86400
  export JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2
  table=(-c "import emulated_gpu, gpu
with emulated_gpu.emulated_gpu(): gpu.main()" --rehearse)
fi

failed=() unfinished=()

# stage DEADLINE TITLE COMMAND...: runs until the deadline at most, and notes how it ended.
stage() {
  local left=$(($1 - SECONDS)) status=124
  printf '\n== %s (at %d s)\n' "$2" $SECONDS
  ((left > 0)) && { timeout --kill-after 5 $left "${@:3}"; status=$?; }
  if ((status == 0)); then return 0; elif ((SECONDS >= $1)); then unfinished+=("$2"); else failed+=("$2"); fi
  return 1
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

stage $LIMIT "The machine" "$python" -c "
import jax, pytest, scipy, xdist
from jmmse._native import cuda, nvrtc
print('JAX', jax.__version__, 'on', *(device.device_kind for device in jax.local_devices()))
assert jax.default_backend() == '$backend', 'JAX finds no GPU here. To try this script without one, pass --emulate.'
assert not cuda.obstacle(False), cuda.obstacle(False)
print('NVRTC %d.%d, for' % nvrtc.version(), cuda.architecture(False).name)" || verdict

# The CPU's kernels only measure workspaces and check a few problems here, so they get a quick build.
stage $LIMIT "The build" bash -c "
  cmake -S jmmse/_kernels -B build -DCMAKE_CXX_FLAGS='-O1 -DJMMSE_QUICK_BUILD' -DPython_EXECUTABLE='$python' > /dev/null &&
  cmake --build build --parallel $(nproc) > /dev/null && cp build/libjmmse.so jmmse/_kernels" || verdict

before_table=$((LIMIT - SPEED_TABLE))
if [[ $backend == gpu ]]; then
  rows=$(JAX_PLATFORMS=cpu "$python" -c 'import gpu; print(*range(len(gpu.ROWS)))')
  stage $before_table "The speed table's kernels, compiled side by side" \
    xargs -n 1 -P $workers "$python" bench/gpu.py --rehearse <<< "$rows" > rehearsal.log || cat rehearsal.log
fi
stage $before_table "The tests" "$python" -m pytest -p xdist -n $workers --dist worksteal -v --no-header --tb=short \
  -o addopts= -k cuda tests/native/test_{gpu_default,series_kernel,kernel}.py
stage $LIMIT "Speed" "$python" "${table[@]}"
verdict
