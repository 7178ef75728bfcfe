"""The native kernel alone, once for each build of it that the `kernel` fixture selects."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import Case, Model, assert_answer, assert_gradient, dagger, gain_form, narrow, outputs, precise, score

import jmmse
from jmmse import Status

MAX_GPU_SIZE = 32

VALUES = [
    Case(1, 1, "float32", "isotropic", "isotropic", batch=(1,)),
    Case(3, 5, "float32", batch=()),
    Case(3, 5, "float32", "diagonal", batch=(3, 37), masked=True, exact=True),
    Case(3, 2, "complex64", "factor", "dense", masked=True),
    Case(3, 300, "float64", "cholesky", "isotropic", batch=(5,)),
    Case(4, 3, "float32", batch=(5003,), exact=True),
    Case(8, 16, "float32", "low rank", "dense"),
    Case(8, 5, "complex128", "cholesky", masked=True, exact=True),
    Case(17, 20, "float64", "factor", masked=True, exact=True),
    Case(17, 9, "complex64", "dense", batch=(7,), exact=True),
    Case(33, 40, "float32", batch=(9,), exact=True),
    Case(3, 5, "float32", "dense", "dense", batch=(131,), models=()),
    Case(4, 6, "complex128", "diagonal", batch=(7, 21), models=(7, 1), masked=True, exact=True),
    Case(8, 4, "float64", "low rank", batch=(5, 19), models=(19,)),
    Case(2, 3, "float32", batch=(3, 1031), models=(3, 1), exact=True),
    Case(13, 3, "float32", "cholesky", masked=True, exact=True),
    Case(18, 4, "complex128", "low rank", "dense", batch=(5, 7), models=(5, 1)),
]
GRADIENTS = [
    Case(1, 2, "float64", "isotropic", "isotropic", batch=()),
    Case(3, 5, "float32", "diagonal", batch=(37,), masked=True, exact=True),
    Case(3, 2, "complex64", "factor", masked=True),
    Case(4, 6, "float64", "dense"),
    Case(8, 5, "complex128", "cholesky", exact=True),
    Case(17, 20, "float64", "low rank", batch=(5,)),
]


def is_single(case):
    return case.dtype in ("float32", "complex64")


@functools.partial(jax.jit, static_argnums=0)
def solve(case, inputs):
    post, info = case.posterior(inputs, implementation="native")
    return post, info, post.cov


@functools.partial(jax.jit, static_argnums=0)
def gradient(case, inputs):
    return jax.grad(lambda inputs: score(*outputs(solve(case, inputs)[:2])).sum())(inputs)


@pytest.mark.parametrize("case", VALUES, ids=str)
def test_values(kernel, case):
    if "cuda" in kernel and case.n > MAX_GPU_SIZE:
        pytest.skip("too large for the GPU kernel")
    inputs = case.inputs()
    post, info, cov = solve(case, inputs)
    assert_array_equal(info.status, 0)
    tolerance = 2e-4 if is_single(case) else 1e-10
    for got, want in zip((post.mean, cov, info.log_evidence), case.answer(inputs), strict=True):
        assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    cov, factor = np.asarray(cov), np.asarray(post._cov.factor)
    assert_array_equal(cov, dagger(cov))
    assert_array_equal(np.triu(factor, 1), 0)
    assert_allclose(np.broadcast_to(factor @ dagger(factor), cov.shape), cov, atol=tolerance)


@pytest.mark.parametrize("case", GRADIENTS, ids=str)
def test_gradients(kernel, case):
    inputs = case.inputs()
    assert_gradient(case, inputs, gradient(case, inputs), 2e-4 if is_single(case) else 1e-6)


@functools.cache
def hard_problems(complex_):
    """Vague, flat, precise and ordinary problems side by side."""
    model = Model.random(0, 12, 3, 4, complex_)
    model.P[0::4] *= 1e12
    model.r[0::4, 2:] = 1e14
    model.P[1::4] = np.diag([np.inf, 1, 1e10])
    model.r[2::4, 1] = 1e-10
    model = narrow(model, np.float32)
    return model, precise(model)


@pytest.mark.parametrize("complex_", [False, True])
def test_hard_problems(kernel, complex_):
    model, answer = hard_problems(complex_)
    assert_answer(model.posterior(implementation="native"), answer, 1e-3)


def test_each_failure_is_named_and_disturbs_no_neighbour(kernel):
    good = narrow(Model.random(0, 21, 3, 4), np.float32)
    bad = jax.tree.map(np.copy, good)
    bad.P[1], bad.r[2, 1], bad.H[3, 0, 0], bad.y[4, 3] = 1.5 - np.eye(3), -1, np.nan, np.inf
    bad.P[5], bad.H[5, :, 0] = np.diag([np.inf, 1, 1]), 0
    bad.H[6, 1], bad.r[6, :2] = bad.H[6, 0], 0
    bad.y[7] = 1e30
    bad.P[8], bad.H[8, :, 1] = 1e20 * np.eye(3), bad.H[8, :, 0] * np.float32(1.1)
    bad.P[9], bad.y[9] = 1e18 * np.eye(3), bad.H[9].sum(-1) * 1e8
    bad.P[10], bad.H[10], bad.r[10] = 1e7 + np.eye(3), np.eye(4, 3) * [1, 1, 0], 0.01
    bad.r[11, 0] = 1e-38
    want, got = (model.posterior(implementation="native", check=False) for model in (good, bad))
    failed = np.isin(np.arange(21), range(1, 12))
    assert got[1].status.tolist() == [*Status, *[Status.OK] * 9]
    for a, b in zip(map(np.asarray, outputs(got)), map(np.asarray, outputs(want)), strict=True):
        assert np.isnan(a[failed]).all()
        assert_array_equal(a[~failed], b[~failed])


@jax.jit
def weighted_gradient(model, weights):
    return jax.grad(lambda model: model.posterior(implementation="native")[1].log_evidence @ weights)(model)


def test_the_gradient_of_a_failed_problem_is_nan_only_if_asked_for(kernel):
    model = narrow(Model.random(0, 21, 3, 4), np.float32)
    model.y[[2, 5], 0] = np.nan
    H_bar = np.asarray(weighted_gradient(model, np.float32(np.arange(21) != 2)).H)
    assert_array_equal(H_bar[2], 0)
    assert np.isnan(H_bar[5]).all() and np.isfinite(np.delete(H_bar, 5, 0)).all()


def test_no_observations_leave_the_prior(kernel):
    model = Model.random(0, 5, 3, 0)
    post, info = jmmse.posterior(jmmse.Gaussian(*model[:2]), model.H, model.y, noise=1.0, implementation="native")
    assert_answer((post, info), (model.mean, model.P, 0), 1e-13)


def test_a_factored_joint_is_mapped_inside_the_kernel(kernel):
    model = Model.random(0, 21, 4, 2)
    joint, _ = model.posterior(implementation="native")
    mean, cov, _ = model.answer()
    result = jmmse.condition(joint, [2], model.y[:, :1], implementation="native")
    want, rest = gain_form(mean, cov, np.eye(4)[[2]], model.y[:, :1], 0), [0, 1, 3]
    assert_answer(result, (want[0][:, rest], want[1][:, rest][:, :, rest], want[2]), 1e-10)
