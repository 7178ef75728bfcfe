"""A GPU's kernel that is wrong, or cannot be built or loaded, costs one warning and no answer."""

import ctypes
import warnings

import jax
import numpy as np
import pytest
from emulated_gpu import emulated_gpu, host_kernel
from numpy.testing import assert_allclose
from reference import Model, narrow
from series_reference import random_series

import jmmse
from jmmse._native import cuda, nvrtc, self_check
from jmmse._native.layout import Path

pytestmark = [pytest.mark.cuda_host, pytest.mark.slow]

MODEL = narrow(Model.random(0, 5, 2, 3), np.float32)
MODEL.r[0, 0] = 0
SERIES = random_series(np.random.default_rng(0), 4, 2, 1, flat=(1,)).narrow(np.float32)


@pytest.fixture
def driver():
    with emulated_gpu() as stand_in:
        yield stand_in


def solve(implementation=None):
    return MODEL.posterior(implementation=implementation)[0].mean, narrow(MODEL, np.float64).answer()[0]


def gradient():
    got = jax.grad(lambda H: MODEL._replace(H=H).posterior()[1].log_evidence.sum())(MODEL.H)
    wide = narrow(MODEL, np.float64)
    return got, jax.grad(lambda H: wide._replace(H=H).answer(jax.numpy)[2].sum())(wide.H)


def smooth():
    return SERIES.run(jmmse.kalman_smoother)[0].mean, SERIES.narrow(np.float64).smoothed()[0]


def sabotage(monkeypatch, path):
    """Every square root of one path comes out 2% too large."""
    wrong = [f"-D{root}(a)=(1.02f*{root}(a))" for root in ("__builtin_sqrtf", "__builtin_sqrt")]

    def compiled(kernel, _):
        return bytes(host_kernel(kernel.source, *kernel.definitions, *wrong * (kernel.path == path)))

    monkeypatch.setattr(cuda, "compiled", compiled)


def assert_falls_back(job, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_allclose(*job(), atol=1e-4)
        jax.eval_shape(lambda: job()[0])
        assert "jmmse_cuda" not in jax.jit(lambda m: m.posterior()[0].var).lower(MODEL).as_text()
    assert len(caught) == 1 and "plain JAX" in str(caught[0].message) and reason in str(caught[0].message)
    assert jmmse.default_implementation() == "xla"


@pytest.mark.parametrize(("job", "path"), [(solve, Path.FAST), (gradient, Path.FAST_REVERSE), (smooth, Path.SERIES)])
def test_a_wrong_kernel_is_replaced(driver, monkeypatch, job, path):
    sabotage(monkeypatch, path)
    assert_falls_back(job, "disagrees")


@pytest.mark.parametrize(
    ("job", "path"), [(solve, Path.CAREFUL), (gradient, Path.CAREFUL_REVERSE), (smooth, Path.WIDE_SERIES)]
)
def test_the_check_reaches_the_paths_for_hard_problems(driver, monkeypatch, job, path):
    sabotage(monkeypatch, path)
    with pytest.warns(UserWarning, match="disagrees"):
        jax.jit(lambda: job()[0]).lower()


def test_a_kernel_that_is_asked_for_by_name_is_not_checked(driver, monkeypatch):
    sabotage(monkeypatch, Path.FAST)
    assert not np.allclose(*solve("native"), atol=1e-4)


def test_a_kernel_that_does_not_compile(driver, monkeypatch):
    monkeypatch.setattr(cuda, "compiled", lambda kernel, card: nvrtc.build(kernel.source, card.name, ("-DSlot=",))[0])
    assert_falls_back(solve, "could not be compiled")


def test_a_kernel_that_does_not_load(driver, monkeypatch):
    monkeypatch.setattr(cuda, "compiled", lambda *_: b"no kernel")
    assert_falls_back(solve, "cuModuleLoadData failed")


def test_no_nvrtc(driver, monkeypatch):
    monkeypatch.setattr(nvrtc, "load", lambda: None)
    assert_falls_back(solve, "pip install")


def test_a_kernel_is_checked_once_for_any_batch_and_not_at_all_without_a_card(driver, monkeypatch):
    launches = ctypes.c_int.in_dll(driver, "launches")

    def launches_in_lowering(size):
        launches.value = 0
        text = jax.jit(lambda m: m.posterior()[0].mean).lower(Model.random(0, size, 2, 3)).as_text()
        assert "jmmse_cuda" in text
        return launches.value

    assert launches_in_lowering(5) > 0 and launches_in_lowering(70) == 0
    self_check._fault.cache_clear()
    monkeypatch.setattr(cuda, "cards", list)
    assert launches_in_lowering(9) == 0
