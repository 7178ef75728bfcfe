"""Derivatives along chains of updates and predictions, whose factors may be singular or nearly so."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import draw

import jmmse
from jmmse import Diagonal, Factor, Gaussian

N, STEPS = 3, 8


def log_likelihood(model, y, implementation=None):
    """Of a state-space model, and the sum of its last variances. Zeros in the model are exact."""
    variances, A, F, q, h, r = model

    def step(belief, y):
        belief = belief.affine(A, noise=Factor(F)).affine(jnp.eye(N, dtype=A.dtype), noise=Diagonal(q))
        return jmmse.posterior(belief, h[None], y[None], noise=r, implementation=implementation)

    last, info = jax.lax.scan(step, Gaussian(jnp.zeros(N, y.dtype), Diagonal(variances)).expand(()), y)
    return info.log_evidence.sum() + last.mmse


def textbook(model, y):
    variances, A, F, q, h, r = model
    mean, P, total = np.zeros(N), np.diag(variances), 0
    for value in y:
        mean, P = A @ mean, A @ P @ A.T + F @ F.T + np.diag(q)
        s, e = h @ P @ h + r, value - h @ mean
        mean, P = mean + P @ h * e / s, P - np.outer(P @ h, P @ h) / s
        total -= (e * e / s + np.log(2 * np.pi * s)) / 2
    return total + np.trace(P)


def exact_slope(model, direction, y):
    """By a complex step, in extended precision."""
    return float(
        textbook([np.clongdouble(a) + 1e-30j * d for a, d in zip(model, direction, strict=True)], y).imag / 1e-30
    )


@functools.cache
def gradient(implementation):
    return jax.jit(jax.grad(functools.partial(log_likelihood, implementation=implementation)))


def arima(phi, theta, variance=1.0):
    A, F = np.array([[1, 1, 0], [0, phi, 1], [0, 0, 0]]), np.array([[0], [1], [theta]])
    return np.full(N, variance), A, F, np.zeros(N), np.array([1.0, 1, 0]), np.float64(0)


@pytest.mark.parametrize("implementation", ["native", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_arima_likelihood(implementation):
    y = np.array([1.0, 3, 2, 4, 7, 6])
    got = jax.grad(lambda model: log_likelihood(model, y, implementation))(arima(0.9, 0.9))
    for place, (i, j) in (1, (1, 1)), (2, (2, 0)):
        direction = [np.zeros_like(a) for a in arima(0, 0)]
        direction[place][i, j] = 1
        assert_allclose(got[place][i, j], exact_slope(arima(0.9, 0.9), direction, y), rtol=1e-10)


@st.composite
def models(draw_from):
    rng = np.random.default_rng(draw_from(st.integers(0, 2**16)))
    vague = draw_from(st.sampled_from([1.0, 1e6]))
    if draw_from(st.booleans()):
        model = arima(*rng.uniform(-0.9, 0.9, 2), vague)
    else:
        variances = vague * (rng.random(N) < draw_from(st.sampled_from([0, 0.5, 1])))
        A = draw(rng, N, N) * (rng.random((N, N)) < draw_from(st.sampled_from([0.5, 1]))) / 2
        q = rng.uniform(0.1, 1, N) * (rng.random(N) < draw_from(st.sampled_from([0, 0.5, 1])))
        F = draw(rng, N, 1)
        h = draw(rng, N) + 2 * F[:, 0] / np.linalg.norm(F)
        model = variances, A, F, q, h * np.sign(h @ F), np.float64(draw_from(st.sampled_from([0, 1e-6, 1])))
    # Every entry moves, the zeros too, and a vague variance by its own size.
    direction = [draw(rng, *np.shape(a)) for a in model]
    direction[0] *= np.maximum(model[0], 1)
    return model, direction, draw(rng, STEPS)


def check(case, real, tolerance, implementation):
    model, direction, y = jax.tree.map(real, case)
    got = gradient(implementation)(model, y)
    terms = np.concatenate([np.ravel(g * d) for g, d in zip(got, direction, strict=True)])
    assert_allclose(terms.sum(dtype=float), exact_slope(model, direction, y), atol=tolerance * (1 + abs(terms).sum()))


@pytest.mark.parametrize("real, tolerance", [(np.float64, 1e-8), (np.float32, 1e-2)])
@settings(max_examples=100)
@given(case=models())
@pytest.mark.slow
def test_gradients_along_chains(real, tolerance, case):
    check(case, real, tolerance, "native")


@pytest.mark.slow
@settings(max_examples=100)
@given(models())
def test_gradients_along_chains_in_plain_jax(case):
    check(case, np.float64, 1e-8, "xla")


@pytest.mark.slow
def test_second_derivatives_of_an_arima_likelihood():
    y, start = np.array([1.0, 3, 2, 4, 7, 6]), arima(0.6, 0.3)
    rng = np.random.default_rng(0)
    direction = [draw(rng, *np.shape(a)) for a in start]

    def moved(t):
        return [a + t * d for a, d in zip(start, direction, strict=True)]

    got = jax.jit(jax.jacfwd(jax.grad(lambda t: log_likelihood(moved(t), y))))(0.0)
    want = (exact_slope(moved(1e-6), direction, y) - exact_slope(moved(-1e-6), direction, y)) / 2e-6
    assert_allclose(got, want, rtol=1e-6)


def test_a_coordinate_whose_spread_is_the_residue_of_a_zero(implementation):
    """As the level of an ARIMA model is, after it has been seen exactly."""
    F = np.array([[1e-32, 0, 0], [0.1, 1, 0], [0, 0.3, 0.02]]) * (1 + 0.1 * draw(np.random.default_rng(0), 50, N, N))
    H, P = np.array([[1.0, 1, 0]]), F @ F.mT

    def total(mean):
        prior = Gaussian(mean, Factor(F))
        return jmmse.posterior(prior, H, np.ones(1), noise=0.0, implementation=implementation)[0].mean.sum()

    want = (np.eye(N) - P @ H.T @ H / (H @ P @ H.T)).sum(-2)
    assert_allclose(jax.jit(jax.grad(total))(np.ones((50, N))), want, atol=1e-7)


def test_the_gradient_in_a_regular_gaussians_own_leaves_is_true():
    start = Gaussian([0.0, 0.0], [[2.0, 0.5], [0.5, 1.0]]).expand(())
    direction = jax.tree.map(lambda a: np.arange(1.0, a.size + 1).reshape(a.shape), start)

    @jax.jit
    def loss(t):
        g = jax.tree.map(lambda a, d: a + t * d, start, direction)
        return jmmse.posterior(g, [[1.0, 0.5]], [3.0], noise=1.0)[1].log_evidence + g.cov.sum() + g.factor.sum()

    assert_allclose(jax.grad(loss)(0.0), (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-7)


def test_a_coordinate_far_below_two_that_are_nearly_equal_keeps_its_digits(implementation):
    F = np.array([[-2e-63, 0, 0, 0], [-6e-16, 0, 5e-21, 1], [0, 0, 0, 8e-6]])
    factor = Gaussian(np.zeros(4), 1.0).affine(F, implementation=implementation).factor
    assert_allclose(np.diagonal(factor), [2e-63, 1, 8e-6 * 5e-21], rtol=1e-9)


def test_an_arima_chain_whose_variance_falls_far_below_rounding():
    rng = np.random.default_rng(0)
    for theta in np.logspace(-8, -2, 40):
        model = arima(rng.uniform(-0.9, 0.9), theta, 1e6)
        check((model, [draw(rng, *np.shape(a)) for a in model], draw(rng, STEPS)), np.float64, 1e-8, "native")
