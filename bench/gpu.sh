#!/bin/bash
# On a GPU machine, with no network: builds the kernel into the checkout, tests it and times it.
# Needs JAX with CUDA 13, CMake, a C++ compiler, pytest-xdist, chex, hypothesis, mpmath and SciPy.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1

cmake -S jmmse/_kernels -B build/gpu -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(command -v python)" > /dev/null
cmake --build build/gpu --parallel "$(nproc)" > /dev/null
cmake --install build/gpu --prefix . > /dev/null

# Many test processes share the card, so none may reserve its memory in advance.
# pytest-benchmark, if it is installed, warns of them, and a warning is an error.
status=0
XLA_PYTHON_CLIENT_PREALLOCATE=false python -m pytest -q -n "$(nproc)" -p no:benchmark --tb=short \
  tests/test_{kernel,posterior,hard_problems,derivatives}.py || status=$?
python bench/run.py --implementation native dense gradient xla huge peers
exit $status
