"""A noise that is given as a factor keeps the digits that its matrix loses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, slope

import jmmse
from jmmse import Factor, Gaussian, Precision, Status

RNG = np.random.default_rng(0)
H, Y, L = draw(RNG, 4, 2), draw(RNG, 3, 4), np.array([[2.0, 0], [1, 1]])
# An ordinary factor, one with a short column, and a singular one.
FACTORS = draw(RNG, 4, 4) * np.array([[1, 1, 1, 1], [1, 1, 1, 1e-5], [1, 1, 1, 0]])[:, None]


def gain_form(N, y, xp=np):
    S = H @ L @ L.T @ H.T + N @ N.T
    K = xp.linalg.solve(S, H @ L @ L.T).T
    log_evidence = -(y @ xp.linalg.solve(S, y) + xp.linalg.slogdet(2 * np.pi * S)[1]) / 2
    return K @ y, (np.eye(2) - K @ H) @ L @ L.T, log_evidence


@pytest.mark.parametrize("form", ["dense", "precision", pytest.param("factor", marks=pytest.mark.slow)])
def test_short_columns_in_float32(form):
    with jax.enable_x64(False):
        cov = {"dense": L @ L.T, "precision": Precision(np.linalg.inv(L @ L.T)), "factor": Factor(L)}[form]
        post, info = jmmse.posterior(Gaussian(np.zeros(2), cov), H, Y[:, None], noise=Factor(FACTORS))
        found = jax.device_get((post.mean, post.cov, info.log_evidence))
    for i, j in np.ndindex(3, 3):
        for got, want in zip(found, gain_form(FACTORS[j], Y[i]), strict=True):
            assert_allclose(got[i, j], want, rtol=1e-4, atol=1e-5)


def test_failures_keep_their_causes():
    N, y = np.array([[[1.0], [1]], [[1], [1]], [[1], [np.nan]]]), [[1.0, 1], [1, 2], [1, 1]]
    post, info = jmmse.posterior(Gaussian([0.0], 1.0), np.ones((2, 1)), y, noise=Factor(N), check=False)
    assert_array_equal(info.status, [0, Status.CONTRADICTORY, Status.INVALID_NOISE])
    assert_allclose([post.mean[:, 0], post.var[:, 0]], [[0.5, np.nan, np.nan]] * 2)


@pytest.mark.slow
def test_leave_one_out_and_regress_take_a_singular_factor():
    N, prior = FACTORS[2], Gaussian(np.zeros(2), L @ L.T)
    inverse = np.linalg.inv(H @ L @ L.T @ H.T + N @ N.T)
    assert_allclose(jmmse.leave_one_out(prior, H, Y[0], noise=Factor(N))[0].var, 1 / np.diag(inverse))
    assert_allclose(jmmse.regress(H, Y[0], prior=prior, noise=Factor(N))[0].noise_scale, Y[0] @ inverse @ Y[0] / 4)


@pytest.mark.slow
def test_gradients_of_a_batch_that_takes_both_routes():
    change = draw(np.random.default_rng(1), 3, 4, 4)

    def ours(t):
        post, info = jmmse.posterior(Gaussian(np.zeros(2), L @ L.T), H, Y, noise=Factor(FACTORS + t * change))
        return post.mean.sum() + post.affine(jnp.ones((1, 2))).var.sum() + info.log_evidence.sum()

    def theirs(t):
        return sum(a.sum() for N, y in zip(FACTORS + t * change, Y, strict=True) for a in gain_form(N, y))

    assert_allclose(jax.jit(jax.grad(ours))(0.0), slope(theirs), rtol=1e-6)
