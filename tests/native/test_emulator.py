"""The CUDA launcher and kernel on the emulator, beyond what test_kernel.py asks of every build."""

import ctypes

import jax
import numpy as np
import pytest
from emulated_gpu import SANITIZED, SHIMS, emulated_gpu, host_kernel
from numpy.testing import assert_array_equal
from reference import Case, Model, assert_answer

from jmmse._base import matmul

pytestmark = [pytest.mark.cuda_host, pytest.mark.slow]


@pytest.fixture
def driver():
    with emulated_gpu() as stand_in:
        yield stand_in


def number(driver, name):
    return ctypes.c_int.in_dll(driver, name)


@pytest.mark.skipif(SANITIZED, reason="the kernels report to AddressSanitizer instead")
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("no_barrier", b"raced"),
        ("vote_for_barrier", b"raced"),
        ("shuffle_for_barrier", b"raced"),
        ("wait_after_barrier", b"raced"),
        ("overrun", b"outside"),
        ("lone_vote", b"different ways"),
    ],
)
def test_the_emulator_finds_a_planted_fault(name, fault):
    kernels = ctypes.CDLL(host_kernel(SHIMS / "faulty.cu"))
    kernels.fault_of.restype = ctypes.c_char_p
    assert fault in kernels.fault_of(kernels[name])
    assert kernels.fault_of(kernels.sound) is None


@pytest.mark.parametrize(("models", "counter"), [((2, 1), "most_steps"), (None, "most_turns")])
def test_the_emulated_card_is_so_small_that_a_batch_takes_turns(driver, models, counter):
    """test_kernel.py checks the answers of these batches."""
    number(driver, counter).value = 0
    case = Case(3, 5, batch=(2, 250), models=models, exact=True)
    jax.block_until_ready(case.posterior(case.inputs(), implementation="native"))
    assert number(driver, counter).value > 2


def test_each_device_loads_a_kernel_once_and_shapes_share_the_later_path(driver):
    def modules_loaded_by(device, m):
        number(driver, "device").value, before = device, number(driver, "modules_loaded").value
        model = Model.random(0, 3, 2, m)
        assert_answer(model.posterior(implementation="native"), model.answer(), 1e-10)
        return number(driver, "modules_loaded").value - before

    calls = [(1, 7), (1, 7), (2, 7), (2, 9), (1, 7)]
    assert_array_equal([modules_loaded_by(*call) for call in calls], [2, 0, 2, 1, 0])
    assert number(driver, "late_first_launches").value == 0


def test_the_emulator_has_a_cards_short_products_and_jmmse_does_not(driver):
    """So a test that would fail on a card for multiplying float32 in JAX fails here too."""
    a = np.float32(np.random.default_rng(0).normal(size=(20, 20)))
    assert abs(jax.numpy.matmul(a, a) - a @ a).max() > 1e-3 > 1e-5 > abs(matmul(a, a) - a @ a).max()


LOADING = ["cuStreamGetCtx", "cuCtxPushCurrent_v2", "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"]


def test_every_driver_error_is_reported_and_the_context_restored(driver):
    model = Model.random(0, 1, 33, 2)
    failing = (ctypes.c_char * 64).in_dll(driver, "failing_call")
    number(driver, "device").value = 3  # on which nothing is loaded yet
    try:
        for name in [*LOADING, "cuLaunchKernel", "cuMemsetD32Async", "cuCtxPopCurrent_v2"]:
            failing.value = name.encode()
            with pytest.raises(Exception, match=f"{name} failed: invalid argument"):
                jax.block_until_ready(model.posterior(implementation="native"))
            assert number(driver, "contexts_pushed").value == 0
    finally:
        failing.value = b""
    assert np.isfinite(model.posterior(implementation="native")[0].mean).all()
