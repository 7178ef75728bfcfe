"""JAX fixes the number of devices when it starts, so the sharded cases get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_on_four_devices():
    cases = Path(__file__).with_name("sharding_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(cases)]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "PYTEST_ADDOPTS": ""}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # quicker to compile, and partitioned the same
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
