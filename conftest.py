"""Settings for the whole suite. The doctests run in float32, as a new user's code does."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmmse

# Most of the suite's time goes to compiling small programs that run once.
QUICK = "--xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
os.environ.setdefault(
    "XLA_FLAGS", f"--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 {QUICK}"
)
# Tracing makes so many objects that collecting at Python's own pace takes a twelfth of the time.
gc.set_threshold(100_000)
# Some tests start a Python of their own, which needs the same helpers.
SUPPORT = str(Path(__file__).parent / "tests" / "support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SUPPORT, os.getenv("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption("--first-cases", action="store_true", help="run only the first case of each parametrised test")


@pytest.hookimpl(trylast=True)  # after the choice by markers
def pytest_collection_modifyitems(config, items):
    if config.getoption("--first-cases"):
        first = {}
        for item in items:
            first.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = first.values()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Only the whole suite is worth the time that workers take to start."""
    return None if config.args_source == pytest.Config.ArgsSource.TESTPATHS else 0


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jmmse=jmmse)
