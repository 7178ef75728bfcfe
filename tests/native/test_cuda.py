"""What NVRTC makes of the CUDA kernel, and what is asked of it. None of this needs a GPU."""

import re
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest
from reference import Model, narrow, outputs

import jmmse
from jmmse._base import Form
from jmmse._native import cuda, nvrtc
from jmmse._native.layout import Layout, Path

pytestmark = [pytest.mark.cuda_host, pytest.mark.skipif(nvrtc.load() is None, reason="NVRTC is not installed")]

T4, A100 = cuda.Architecture(75, True), cuda.Architecture(80, True)


def layout(n, m, bits=32, complex_=False, prior=Form.DENSE, noise=Form.DIAGONAL, shared=False, reverse=False):
    slots = "prior_mean prior H y noise mask mean posterior_factor cov var log_evidence chi2 dof status"
    if reverse:
        slots += " mean_bar posterior_factor_bar posterior_slack_bar cov_bar var_bar log_evidence_bar chi2_bar"
        slots += " prior_mean_bar prior_bar slack_bar H_bar y_bar noise_bar reverse_status"
    prior_cols, single = {Form.DIAGONAL: 1, Form.FACTOR: 2 * n}.get(prior, n), bits == 32
    return Layout(single, single, complex_, n, m, shared, prior, noise, prior_cols, n, m, slots=tuple(slots.split()))


def series_layout(n, m, results, steps=200):
    slots = ("prior_mean", "prior", "flat", "H", "y", "noise", "mask", "transition", "process", *results.split())
    options = dict(steps=steps, smooth="var" in slots, varying=frozenset({"y", "mask", "mean", "var"}), slots=slots)
    return Layout(True, True, False, n, m, prior_form=Form.FACTOR, prior_cols=n, process_cols=1, **options)


LIKELIHOOD, SMOOTHER = "log_evidence status", "mean var status"
GRADIENT = "log_evidence_bar chi2_bar noise_bar process_bar reverse_status"
OF_READINGS = "reading_mean_bar reading_var_bar reading_cov_bar slack_bar H_bar reverse_status"


def stack_bytes(log):
    return max(map(int, re.findall(r"(\d+) bytes stack frame", log)))


def compile_log(kernel, architecture):
    cubin, log = nvrtc.build(kernel.source, architecture, (*kernel.options, "--ptxas-options=-v"))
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
    assert (first.layout.team == 1) == alone
    assert stack_bytes(compile_log(first, architecture)) <= (0 if alone else 32)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "complex_"), [(Path.CAREFUL, True), (Path.CAREFUL_REVERSE, False)])
def test_a_later_path_compiles(path, complex_):
    compile_log(cuda.Kernel(layout(1, 1, complex_=complex_)._replace(team=32), path), "sm_75")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "results", "turn", "architecture", "most"),
    [
        (4, LIKELIHOOD, 0, "sm_90", 0),
        (3, GRADIENT, 0, "sm_80", 11 * 1024),
        (2, OF_READINGS, 1, "sm_90", 11 * 1024),
        (13, SMOOTHER, 1, "sm_75", 11 * 1024),
    ],
)
def test_no_series_has_a_large_stack(n, results, turn, architecture, most):
    kernel = cuda.plan(series_layout(n, 2, results), A100.shared_bytes)[turn]
    assert kernel.is_local == (n <= 4)
    assert stack_bytes(compile_log(kernel, architecture)) <= most


def test_one_build_serves_every_length_and_a_likelihood_keeps_no_history():
    def first_kernels(results):
        return [cuda.plan(series_layout(4, 2, results, steps), A100.shared_bytes)[0] for steps in (160, 16_000)]

    short, long = first_kernels(SMOOTHER)
    assert short.options == long.options and long.team_bytes == 100 * short.team_bytes > 0
    assert [kernel.team_bytes for kernel in first_kernels(LIKELIHOOD)] == [0, 0]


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
    monkeypatch.setattr(nvrtc, "build", lambda *request: (asked.append(request) or repr(request[1:]).encode(), ""))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "cache"))
    yield asked
    jax.config.update("jax_compilation_cache_dir", before)


in_a_new_process = nvrtc.image.__wrapped__


def test_a_kernel_is_kept_on_disk_until_its_source_changes(builds, monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "KERNELS", tmp_path)
    requests = [(tmp_path / "a", "sm_80", ("-DA",)), (tmp_path / "b", "sm_80", ("-DA",))]
    requests += [(tmp_path / "a", "sm_90", ("-DA",)), (tmp_path / "a", "sm_80", ("-DB",))]
    for request in requests * 2:
        assert in_a_new_process(*request) == repr(request[1:]).encode()
    assert builds == requests
    (tmp_path / "fast.h").write_text("// changed")
    in_a_new_process(*requests[0])
    assert len(builds) == 5


def test_a_cache_that_cannot_be_written_costs_only_a_warning(builds, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="could not keep a kernel"):
        assert in_a_new_process(nvrtc.KERNELS, "sm_80", ()) == b"('sm_80', ())"


def lowered_for_cuda(function, model):
    return jax.jit(function).trace(narrow(model, np.float32)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "kernel_calls"), [("xla", 0), (None, 2)])
def test_value_and_gradient_lower_for_cuda_at_full_precision(implementation, kernel_calls):
    def loss(model):
        post, info = model.posterior(implementation=implementation)
        return sum((a**2).sum() for a in outputs((post, info)))

    n = 2 if kernel_calls else 20  # small products need no matrix unit
    compiled = cuda.compiled  # the retries take long to compile, and have a test of their own
    with mock.patch.object(
        cuda, "compiled", lambda kernel, card: b"" if kernel.path.is_retry else compiled(kernel, card)
    ):
        text = lowered_for_cuda(jax.value_and_grad(loss), Model.random(0, 5, n, n + 1))
    assert text.count("custom_call @jmmse_cuda") == kernel_calls
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or kernel_calls
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


def test_an_amd_gpu_retries_in_float64():
    traced = jax.jit(lambda model: model.posterior()[0].mean).trace(narrow(Model.random(0, 5, 2, 3), np.float32))
    assert "xf64>" in traced.lower(lowering_platforms=("rocm",)).as_text()


def test_a_gpu_takes_a_large_gradient_in_few_turns():
    """Each problem's own cotangent of a shared H takes 128 MB in all, which a CPU takes in parts."""

    def evidence(H, y, r):
        return jmmse.posterior(jmmse.Gaussian(np.zeros(2, "f"), 1.0), H, y, noise=jmmse.Diagonal(r))[
            1
        ].log_evidence.sum()

    H, each = jax.ShapeDtypeStruct((16, 2), "f"), jax.ShapeDtypeStruct((2**20, 16), "f")
    traced = jax.jit(jax.grad(evidence)).trace(H, each, each)
    with mock.patch.object(cuda, "compiled", lambda *_: b""):
        loops = ["stablehlo.while" in traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda")]
    assert loops == [True, False]
