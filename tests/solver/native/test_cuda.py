"""What NVRTC makes of the CUDA kernel, and what is asked of it. None of this needs a GPU."""

import re
import sys
import types

import jax
import numpy as np
import pytest
from reference import Model, narrow, outputs

from jmmse._solver import Form
from jmmse._solver.native import cuda, nvrtc
from jmmse._solver.native.layout import SLOTS, Layout, Path

pytestmark = [pytest.mark.cuda_host, pytest.mark.skipif(nvrtc.load() is None, reason="NVRTC is not installed")]

T4, A100 = cuda.Architecture(75, True), cuda.Architecture(80, True)


def layout(n, m, bits=32, complex_=False, prior=Form.DENSE, noise=Form.DIAGONAL, shared=False, reverse=False):
    names = SLOTS if reverse else SLOTS[: SLOTS.index("mean_bar")]
    left_out = ("map", "added", "earlier_status", "gain", "multiplier", "precision")
    slots = tuple(SLOTS.index(name) for name in names if name not in left_out)
    prior_cols = {Form.DIAGONAL: 1, Form.FACTOR: 2 * n}.get(prior, n)
    return Layout(bits, int(complex_), n, m, n, prior_cols, m, 0, int(prior), int(noise), int(shared), bits, 0, slots)


def compile_log(kernel, architecture):
    cubin, log = nvrtc.build(architecture, (*kernel.options, "--ptxas-options=-v"))
    assert cubin.startswith(b"\x7fELF")
    assert f"'solve' for '{architecture}'" in log and "warning" not in log
    return log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "architecture", "alone"),
    [
        (layout(1, 2), "sm_90", True),
        (layout(8, 16), "sm_75", True),
        (layout(32, 64), "sm_90", False),
        (layout(3, 0, prior=Form.FACTOR), "sm_80", True),
        (layout(2, 5, 64, True, Form.DIAGONAL, Form.DENSE, shared=True), "sm_80", False),
        (layout(3, 5, complex_=True, reverse=True), "sm_90", False),
    ],
)
def test_a_first_path_keeps_nothing_on_the_stack(shape, architecture, alone):
    """A thread that works alone has its matrices in registers. A team may spill a few, but no object."""
    first = cuda.plan(shape, A100.shared_bytes)[0]
    assert (first.team == 1) == alone
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", compile_log(first, architecture)))) <= (
        0 if alone else 32
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "complex_", "team"),
    [(Path.CAREFUL, True, 32), (Path.CAREFUL_REVERSE, False, 32)],
)
def test_a_later_path_compiles(path, complex_, team):
    compile_log(cuda.Kernel(layout(1, 1, complex_=complex_), path, team), "sm_75")


def test_the_later_paths_are_compiled_once_for_many_shapes():
    shapes = [layout(2, 3), layout(4, 8, 64, prior=Form.FACTOR), layout(5, 0, prior=Form.DIAGONAL, shared=True)]
    assert len({cuda.plan(shape, A100.shared_bytes)[-1].options for shape in shapes}) == 1


@pytest.mark.parametrize(
    ("shape", "card", "first"),
    [
        (layout(32, 500), A100, Path.FAST),
        (layout(32, 500), T4, Path.WIDE_FAST),
        (layout(33, 2), A100, Path.WIDE_FAST),
        (layout(4, 100_000, 64), A100, Path.WIDE_FAST),
        (layout(4, 100_000, reverse=True), A100, Path.WIDE_FAST_REVERSE),
    ],
)
def test_a_problem_too_large_for_shared_memory_starts_in_global_memory(shape, card, first):
    assert cuda.plan(shape, card.shared_bytes)[0].path == first


def pretend_cards(monkeypatch, *capabilities):
    def local_devices(backend=None):
        if backend != "cuda" or not capabilities:
            raise RuntimeError("Unknown backend")
        return [types.SimpleNamespace(compute_capability=text) for text in capabilities]

    monkeypatch.setattr(jax, "local_devices", local_devices)


@pytest.mark.parametrize(
    ("cards", "exporting", "name"),
    [
        (["7.5"], False, "sm_75"),
        (["9.0", "9.0"], False, "sm_90"),
        (["9.0", "8.6"], False, "compute_86"),
        (["9.0"], True, "compute_75"),
        ([], False, "compute_75"),
    ],
)
def test_code_is_for_this_card_and_portable_if_that_is_unknown(monkeypatch, cards, exporting, name):
    pretend_cards(monkeypatch, *cards)
    assert cuda.obstacle(exporting) is None
    assert cuda.architecture(exporting).name == name


def test_a_card_newer_than_nvrtc_gets_ptx_and_one_too_old_is_refused(monkeypatch):
    pretend_cards(monkeypatch, "99.0")
    assert cuda.architecture(False).name == f"compute_{max(nvrtc.capabilities())}"
    pretend_cards(monkeypatch, "7.0")
    assert "7.5 or later" in cuda.obstacle(False)


@pytest.mark.parametrize(("major", "wheel"), [(12, "nvidia-cuda-nvrtc-cu12"), (13, "nvidia-cuda-nvrtc==13.*")])
def test_the_nvrtc_that_is_asked_for_is_that_of_the_plugin(monkeypatch, tmp_path, major, wheel):
    (tmp_path / f"jax_cuda{major}_plugin.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "jax_cuda13_plugin", raising=False)
    monkeypatch.delitem(sys.modules, "jax_cuda12_plugin", raising=False)
    assert nvrtc.usable_majors() == [major]
    assert f'pip install "{wheel}"' in nvrtc.missing()


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The builds that are asked of NVRTC, with JAX's cache in `tmp_path`."""
    asked, before = [], jax.config.jax_compilation_cache_dir
    monkeypatch.setattr(nvrtc, "build", lambda *request: (asked.append(request) or repr(request).encode(), ""))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "cache"))
    yield asked
    jax.config.update("jax_compilation_cache_dir", before)


in_a_new_process = nvrtc.image.__wrapped__


def test_a_kernel_is_kept_on_disk_until_its_source_changes(builds, monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "KERNELS", tmp_path)
    requests = [("sm_80", ("-DA",)), ("sm_90", ("-DA",)), ("sm_80", ("-DB",))]
    for request in requests * 2:
        assert in_a_new_process(*request) == repr(request).encode()
    assert builds == requests
    (tmp_path / "fast.h").write_text("// changed")
    in_a_new_process(*requests[0])
    assert len(builds) == 4


def test_a_cache_that_cannot_be_written_costs_only_a_warning(builds, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="could not keep a kernel"):
        assert in_a_new_process("sm_80", ()) == b"('sm_80', ())"


def lowered_for_cuda(function, model):
    return jax.jit(function).trace(narrow(model, np.float32)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "kernel_calls"), [(None, 0), ("native", 2)])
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
