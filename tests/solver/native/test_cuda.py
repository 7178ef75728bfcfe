"""What can be checked of the CUDA kernel with no GPU. test_kernel.py runs it on the emulator."""

import ctypes
import re

import jax
import numpy as np
import pytest
from emulated_gpu import emulated_gpu
from reference import Model, assert_answer, narrow, outputs

from jmmse._solver import Form
from jmmse._solver.native import cuda, nvrtc
from jmmse._solver.native.layout import SLOTS, Layout, Path

pytestmark = [pytest.mark.cuda_host, pytest.mark.skipif(nvrtc.load() is None, reason="NVRTC is not installed")]


def layout(n, m, bits=32, complex_=False, prior=Form.DENSE, noise=Form.DIAGONAL, shared=False, reverse=False):
    names = SLOTS if reverse else SLOTS[: SLOTS.index("mean_bar")]
    left_out = ("map", "added", "earlier_status", "gain", "multiplier", "precision")
    slots = tuple(SLOTS.index(name) for name in names if name not in left_out)
    prior_cols = {Form.DIAGONAL: 1, Form.FACTOR: 2 * n}.get(prior, n)
    return Layout(bits, int(complex_), n, m, n, prior_cols, m, 0, int(prior), int(noise), int(shared), bits, 0, slots)


def compile_log(layout, path, architecture):
    cubin, log = nvrtc.build((*cuda.plan(layout, path).options(architecture), "--ptxas-options=-v"))
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    return log


@pytest.mark.parametrize(("n", "architecture"), [(1, "sm_90"), (5, "sm_80"), (8, "sm_80"), (8, "sm_90")])
def test_a_thread_keeps_a_small_problem_in_registers(n, architecture):
    assert cuda.plan(layout(n, 2 * n), Path.FAST).team == 1
    log = compile_log(layout(n, 2 * n), Path.FAST, architecture)
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in re.findall(
        r"\d+ bytes stack.*loads", log
    )


@pytest.mark.parametrize(
    ("shape", "path", "architecture"),
    [
        (layout(32, 64), Path.FAST, "sm_90"),
        (layout(3, 0, prior=Form.FACTOR), Path.FAST, "sm_80"),
        (layout(2, 5, 64, True, Form.DIAGONAL, Form.DENSE, shared=True), Path.FAST, "sm_80"),
        (layout(4, 8), Path.WIDE_FAST, "sm_80"),
        (layout(16, 9, 64, prior=Form.TRIANGULAR), Path.CAREFUL, "sm_80"),
        (layout(3, 5, complex_=True, reverse=True), Path.FAST_REVERSE, "sm_90"),
        (layout(5, 2, prior=Form.FACTOR, reverse=True), Path.CAREFUL_REVERSE, "sm_80"),
    ],
)
def test_other_shapes_and_types_compile(shape, path, architecture):
    assert f"'solve' for '{architecture}'" in compile_log(shape, path, architecture)


def lowered_for_cuda(function, model):
    return jax.jit(function).trace(narrow(model, np.float32)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("implementation", "kernel_calls"), [("xla", 0), (None, 0), ("native", 2)])
def test_value_and_gradient_lower_for_cuda_at_full_precision(implementation, kernel_calls):
    def loss(model):
        post, info = model.posterior(implementation=implementation)
        return sum((a**2).sum() for a in outputs((post, info)))

    n = 2 if kernel_calls else 20  # small products need no matrix unit
    text = lowered_for_cuda(jax.value_and_grad(loss), Model.random(0, 5, n, n + 1))
    assert text.count("custom_call @jmmse_cuda") == kernel_calls
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or kernel_calls
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize(("n", "m", "cause"), [(33, 2, "32 coordinates"), (4, 10_000, "shared memory")])
def test_a_problem_too_large_for_the_kernel_is_refused(n, m, cause):
    model = Model.random(0, 8, n, m)
    with pytest.raises(ValueError, match=cause):
        lowered_for_cuda(lambda model: model.posterior(implementation="native"), model)


def test_each_device_loads_a_kernel_once():
    model = Model.random(0, 3, 2, 7)
    with emulated_gpu() as driver:
        device, loaded = (ctypes.c_int.in_dll(driver, name) for name in ("device", "modules_loaded"))
        counts = [loaded.value]
        for device.value in (1, 1, 0, 1, 0):
            assert_answer(model.posterior(implementation="native"), model.answer(), 1e-10)
            counts.append(loaded.value)
    np.testing.assert_array_equal(np.diff(counts), [2, 0, 2, 0, 0])


CALLS = ["cuStreamGetCtx", "cuCtxPushCurrent_v2", "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"]


def test_every_driver_error_is_reported_and_the_context_restored():
    model = Model.random(0, 3, 2, 6)
    with emulated_gpu() as driver:
        failing = (ctypes.c_char * 64).in_dll(driver, "failing_call")
        try:
            for name in [*CALLS, "cuLaunchKernel", "cuCtxPopCurrent_v2"]:
                failing.value = name.encode()
                with pytest.raises(Exception, match=f"{name} failed: invalid argument"):
                    jax.block_until_ready(model.posterior(implementation="native"))
                assert ctypes.c_int.in_dll(driver, "contexts_pushed").value == 0
        finally:
            failing.value = b""
