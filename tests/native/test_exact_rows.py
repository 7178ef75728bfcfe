"""Exact rows take the kernel's fast path if no covariance is read, or if many data share them."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from reference import Case, narrow

import jmmse
from jmmse import Status

CASES = [
    Case(3, 5, "float32", "diagonal", batch=(37,), masked=True, exact=True),
    Case(9, 12, "complex128", batch=(2, 37), models=(2, 1), exact=True),
]


@functools.partial(jax.jit, static_argnums=0)
def summary(case, inputs):
    post, info = case.posterior(inputs, implementation="native")
    return post.mean, post.var, info.log_evidence


@pytest.mark.parametrize("case", CASES, ids=str)
def test_means_variances_and_evidences(kernel, case):
    inputs = case.inputs()
    inputs["noise"].reshape(-1, case.m)[::2, -1] = 0  # so that neighbours have none, one and two
    mean, cov, log_evidence = case.answer(inputs)
    tolerance = 2e-4 if case.dtype == "float32" else 1e-10
    for got, want in zip(summary(case, inputs), (mean, cov.diagonal(0, -2, -1).real, log_evidence), strict=True):
        assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@functools.partial(jax.jit, static_argnames="with_cov")
def solve(variances, H, y, noise, with_cov=False):
    """To read the covariances of separate models sends their exact rows down the careful path."""
    prior = jmmse.Gaussian(np.zeros(H.shape[-1], H.dtype), jmmse.Diagonal(variances))
    post, info = jmmse.posterior(prior, H, y, noise=jmmse.Diagonal(noise), implementation="native")
    return post.mean, post.var, info.status, post.cov if with_cov else None


def test_rows_that_repeat_disagree_determine_a_coordinate_or_only_look_exact():
    H = np.float32([[[1, 1], [2, 2]], [[1, 1], [2, 2]], [[1, 0], [0, 1]], [[1, 1], [0, 1]]])
    y = np.float32([[2, 4], [2, 5], [3, 2], [2, 1]])
    noise = np.float32([[0, 0], [0, 0], [0, 1], [1e-42, 1]])
    mean, var, status, _ = map(np.asarray, solve(np.ones(2, "f"), H, y, noise))
    assert status.tolist() == [Status.OK, Status.CONTRADICTORY, Status.OK, Status.UNDERFLOW]
    assert_allclose(mean[[0, 2]], [[1, 1], [3, 1]], rtol=1e-6)
    assert_allclose(var[[0, 2]], [[0.5, 0.5], [0, 0.5]], rtol=1e-6)


def test_hard_problems_get_the_careful_paths_verdict():
    rng, size, m, n = np.random.default_rng(0), 20_000, 6, 4

    def sometimes(low, high, otherwise, *shape):
        return np.where(rng.random((size, *shape)) < 0.3, 10 ** rng.uniform(low, high, (size, *shape)), otherwise)

    H = rng.normal(size=(size, m, n)) + sometimes(-1, 4, 0, 1, 1)
    H[:, 1] = H[:, 0] * (1 + sometimes(-4, 0, 1, 1) * rng.normal(size=(size, n)))  # any closer is a repeat
    noise = np.where((np.arange(m) < 3) & (rng.random((size, m)) < 0.6), 0, sometimes(-6, 2, 1, m))
    variances = np.where(rng.random((size, n)) < 0.2, np.inf, sometimes(-4, 8, 1, n))
    theta = rng.normal(size=(size, n)) * np.where(np.isinf(variances), sometimes(0, 7, 1, n), variances**0.5)
    y = np.einsum("bij,bj->bi", H, theta) + noise**0.5 * rng.normal(size=(size, m))
    rounded = narrow((variances, H, y, noise), np.float32)

    mean, var, status, _ = map(np.asarray, solve(*rounded))
    careful_mean, _, careful_status, _ = solve(*rounded, with_cov=True)
    assert_array_equal(status, careful_status)
    is_ok = status == Status.OK
    assert 0.8 < is_ok.mean() < 0.99
    assert (mean != careful_mean).any(-1)[is_ok].mean() > 0.05, "both calls took one path"

    want_mean, want_var, *_ = solve(variances, H, y, noise, with_cov=True)
    allowed = want_var**0.5 / 2 + 4 * 2.0**-24 * abs(want_mean)  # a variance can die away below the mean's rounding
    assert_array_less(abs(mean - want_mean)[is_ok], allowed[is_ok])
    assert_array_less(abs((var / want_var) ** 0.5 - 1)[is_ok], 0.1)
