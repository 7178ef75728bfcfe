"""Cross-validation in closed form, against fitting again without each row."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from reference import dagger, draw, narrow, random_cov
from sklearn.linear_model import RidgeCV

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Isotropic, Precision, Status
from jmmse._observations import observations
from jmmse._solver import solve


def refitted(mean, S, y, xp=np):
    """The mean and the variance of each entry of y ~ N(mean, S), given the others."""
    means, variances = [], []
    for i in range(len(y)):
        rest = np.delete(np.arange(len(y)), i)
        weights = xp.linalg.solve(S[rest][:, rest], S[rest, i]).conj()
        means.append(mean[i] + weights @ (y - mean)[rest])
        variances.append((S[i, i] - weights @ S[rest, i]).real)
    return xp.array(means), xp.array(variances)


def least_squares_without(i, H, y):
    """The same for row i under a flat prior and unit noise, with y of shape (..., m)."""
    weights = H[i] @ np.linalg.pinv(np.delete(H, i, 0))
    return np.delete(y, i, -1) @ weights, 1 + weights @ weights


@given(st.integers(0, 999))
def test_complex_rows_with_correlated_noise_and_a_gap(seed):
    rng = np.random.default_rng(seed)
    mean, H, y = (draw(rng, *shape, complex_=True) for shape in [(2,), (5, 2), (5,)])
    (P, R), seen = (random_cov(rng, k, complex_=True) for k in (2, 5)), np.arange(5) != seed % 5
    left_out, info = jmmse.leave_one_out(Gaussian(mean, P), H, np.where(seen, y, np.nan), noise=R, mask=seen)
    want = refitted((H @ mean)[seen], (H @ P @ dagger(H) + R)[seen][:, seen], y[seen])
    chex.assert_trees_all_close((left_out.mean[seen], left_out.var[seen]), want, rtol=1e-9)
    assert left_out.var[~seen] == np.inf and left_out.mean[~seen] == 0 and info.residual_dof == 4


@pytest.mark.parametrize("implementation", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_the_errors_of_ridge_regression_are_those_of_scikit_learn(implementation):
    rng, alphas = np.random.default_rng(0), np.geomspace(0.01, 100, 3)
    X, Y = draw(rng, 12, 4), draw(rng, 12, 20)
    prior = Gaussian(np.zeros(5), Diagonal(np.c_[np.outer(1 / alphas, np.ones(4)), [np.inf] * 3][:, None]))
    left_out, _ = jmmse.leave_one_out(prior, np.c_[X, np.ones(12)], Y.T, noise=1.0, implementation=implementation)
    assert_allclose(((Y.T - left_out.mean) ** 2).T, RidgeCV(alphas, store_cv_results=True).fit(X, Y).cv_results_)
    assert left_out._cov._batch_shape == (3, 1)


@pytest.mark.slow
def test_a_grid_of_ridges_with_an_intercept_and_more_features_than_rows():
    rng, alphas, (m, n) = np.random.default_rng(0), np.geomspace(0.01, 1e4, 6), (200, 400)
    X, y = narrow((1 + draw(rng, m, n), 3 + draw(rng, 500, m)), np.float32)

    def errors(X, y):
        variances = np.float32(np.c_[np.outer(1 / alphas, np.ones(n)), np.full(6, np.inf)])
        prior = Gaussian(np.zeros(n + 1, np.float32), Diagonal(variances[:, None]))
        return y - jmmse.leave_one_out(prior, jnp.c_[X, np.ones(m, np.float32)], y, noise=1.0)[0].mean

    compiled = jax.jit(errors).lower(X, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**29  # a copy of H for each problem would take 2 GB
    want = RidgeCV(alphas, store_cv_results=True).fit(np.float64(X), np.float64(y.T)).cv_results_.T
    assert_allclose(abs(compiled(X, y)), want**0.5, atol=1e-3)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_with_few_rows_too_one_that_alone_determines_a_direction_is_flat(real):
    """The second column is a multiple of the first, in all rows but one."""
    rng = np.random.default_rng(0)
    H, y = draw(rng, 6, 40), draw(rng, 6)
    H[1:, 1] = 0.3 * H[1:, 0]
    prior = Gaussian(np.zeros(40, real), Diagonal(real(np.r_[np.inf, np.inf, np.ones(38)])))
    var = jmmse.leave_one_out(prior, real(H), real(y), noise=1.0)[0].var
    S = H[1:, 2:] @ H[1:, 2:].T + np.eye(5) + 1e8 * np.outer(H[1:, 0], H[1:, 0])
    assert_allclose(var, [np.inf, *refitted(np.zeros(5), S, y[1:])[1]], rtol=1e-4)


def test_kriging_is_validated_with_exact_values_and_repeats_are_refused():
    rng = np.random.default_rng(1)
    sites, z = rng.uniform(0, 3, (2, 6, 1)), draw(rng, 6)
    sites[1, 0], z[0] = sites[1, 1], z[1]
    K = np.exp(-abs(sites - sites.mT))
    left_out, info = jmmse.leave_one_out(Gaussian(np.zeros(6), K), np.eye(6), z, noise=0.0, check=False)
    assert_allclose([left_out.mean[0], left_out.var[0]], refitted(np.zeros(6), K[0], z))
    assert_array_equal(info.status, [0, Status.ILL_CONDITIONED])
    assert np.isnan([left_out.mean[1], left_out.var[1]]).all()
    with pytest.raises(jmmse.EstimationError, match="Mask the repeats"):
        jmmse.leave_one_out(Gaussian(np.zeros(6), K), np.eye(6), z, noise=0.0)


def test_a_smoother_is_validated_by_its_hat_matrix():
    D, y = 3 * np.diff(np.eye(7), 2, axis=0), draw(np.random.default_rng(2), 7)
    left_out, _ = jmmse.leave_one_out(Gaussian(np.zeros(7), Precision(Factor(D.T))), np.eye(7), y, noise=1.0)
    hat = np.linalg.inv(np.eye(7) + D.T @ D)
    assert_allclose([left_out.mean, left_out.var], [y - (y - hat @ y) / (1 - np.diag(hat)), 1 / (1 - np.diag(hat))])


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("noise", [1.0, np.eye(8)], ids=["diagonal", "dense"])
def test_a_row_that_alone_determines_a_direction_is_flat_in_any_basis(real, noise):
    rng = np.random.default_rng(3)
    H, y = draw(rng, 30, 8, 3), draw(rng, 30, 8)
    H[:, 1:, 0] *= np.repeat([0, 1e-3], 15)[:, None]  # the second half only come near it
    H = H @ (np.eye(3) + (np.arange(30) % 15 > 0)[:, None, None] * draw(rng, 30, 3, 3) / 3)
    H, y, noise = narrow((H, y, np.asarray(noise)), real)
    left_out, _ = jmmse.leave_one_out(Gaussian(np.zeros(3, real), np.inf), H, y, noise=noise)
    assert_array_equal(np.isinf(left_out.var), (np.arange(30) < 15)[:, None] & (np.arange(8) == 0))
    want = np.array([least_squares_without(0, H[i].astype(float), y[i]) for i in range(15, 30)]).T
    assert_allclose([left_out.mean[15:, 0], left_out.var[15:, 0]], want, rtol=1e-3)
    assert np.isfinite(left_out.log_prob(y)).all()


def test_a_row_of_high_leverage_in_a_shared_float32_model():
    rng = np.random.default_rng(4)
    H = np.float32(np.c_[np.ones(200), np.r_[1, 1e-6 * draw(rng, 199)], draw(rng, 200)])
    y = np.float32(300 + draw(rng, 50, 200))
    prior = Gaussian(np.zeros(3, "float32"), np.inf)
    left_out, _ = jmmse.leave_one_out(prior, H, y, noise=1.0)
    mean, var = least_squares_without(0, H.astype(float), y)
    assert_allclose(left_out.var[:, 0], var, rtol=0.01)
    assert_array_less(abs(left_out.mean[:, 0] - mean), 0.1 * np.sqrt(var))


def test_a_row_of_high_leverage_in_an_ill_conditioned_model_keeps_its_precision():
    """Its leverage and the normal equations each cost eight digits, which float64 cannot pay twice."""
    H, prior = np.ones((16, 3, 2), "float32"), Gaussian(np.zeros(2, "f"), 1e16)
    H[:, 1, 1] += np.linspace(1e-4, 2e-4, 16)
    p = observations(2, (), H, np.zeros(3, "f"), 1.0, None).problem(prior)
    assert_allclose(1 / solve(p, None, ["precision"]).precision[:, 1, 0], (H[:, 1, 1] - 1) ** 2 * 1e16 / 2, rtol=1e-3)
    # If rounding parted the other two rows, they would say something of it.
    assert_array_equal(
        jmmse.leave_one_out(prior, H, H[0, :, 0], noise=1.0, check=False)[1].status, Status.ILL_CONDITIONED
    )


def test_a_precise_row_with_an_offset_hides_nothing_that_the_others_say():
    x = np.array([[0, 3, 5, 7], [7, 0, 0.25, 0.5], [7, 0, 0.05, 0.1], [7, 0, 0, 0]])
    H, variances = np.stack([x**0, 60000 + x], -1), np.array([1e-2, 1, 1e-4, 1])
    with jax.enable_x64(False):
        flat, noise = Gaussian([0, 0], np.inf), Diagonal(variances)
        left_out, info = jmmse.leave_one_out(flat, H, np.zeros(4), noise=noise, check=False)
    # Float32 counts in steps of 0.004 there, which is too coarse for the third slope.
    assert_array_equal(info.status, [0, 0, Status.ILL_CONDITIONED, 0])
    white = np.stack([x**0, x], -1) / np.sqrt(variances)[:, None]
    want = [variances[0] * least_squares_without(0, each, np.zeros(4))[1] for each in white[:2]]
    assert_allclose(left_out.var[np.array([0, 1, 3]), 0], [*want, np.inf], rtol=0.01)


def test_a_vague_prior_gets_the_verdict_of_a_flat_one():
    x = np.array([[7, 0, 0.25, 0.5], [7, 0, 0.05, 0.1]])
    with jax.enable_x64(False):
        H, noise = np.stack([x**0, 60000 + x], -1), Diagonal([1e-2, 1, 1e-4, 1])
        _, info = jmmse.leave_one_out(Gaussian([0, 0], 1e16), H, np.zeros(4), noise=noise, check=False)
    assert_array_equal(info.status, [0, Status.ILL_CONDITIONED])


@pytest.mark.slow
def test_gradients_beside_a_failure_in_a_shared_model():
    rng = np.random.default_rng(5)
    H, y = draw(rng, 4, 2), np.array([draw(rng, 4), [np.nan, 0, 0, 0]])

    def left_out(v, r, H):
        return jmmse.leave_one_out(Gaussian(np.zeros(2), Isotropic(v)), H, y, noise=r, check=False)[0]

    def plain(v, r, H):
        mean, var = refitted(np.zeros(4), v * H @ H.T + r * np.eye(4), y[0], jnp)
        return jax.scipy.stats.norm.logpdf(y[0], mean, jnp.sqrt(var)).sum()

    losses = (lambda *args: left_out(*args).log_prob(np.nan_to_num(y))[0]), plain
    chex.assert_trees_all_close(*(jax.jit(jax.grad(f, (0, 1, 2)))(2.0, 0.5, H) for f in losses), rtol=1e-9)
    found = left_out(2.0, 0.5, H)
    assert np.isnan([found.mean[1], found.var[1], found[1].var]).all() and np.isfinite(found[0].var).all()


def test_a_mixture_is_told_what_to_do():
    with pytest.raises(TypeError, match="leaves out each in turn"):
        jmmse.leave_one_out(jmmse.Mixture([0.0], Gaussian([[0.0]], 1.0)), [[1.0]], [1.0], noise=1.0)
