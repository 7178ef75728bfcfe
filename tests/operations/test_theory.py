"""Each result in docs/theory.md, against its closed form, an integral or a simulation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, random_cov
from scipy import stats

import jmmse
from jmmse import Gaussian, Mixture

RNG = np.random.default_rng(0)
MU, P, H, R, Y = draw(RNG, 2), random_cov(RNG, 2), draw(RNG, 4, 2), random_cov(RNG, 4), draw(RNG, 4)
GAIN = P @ H.T @ np.linalg.inv(H @ P @ H.T + R)
DRAWS = 100_000

# A scalar with two humps, seen once in unit noise.
LINE = np.linspace(-12, 12, 4001)
HUMPS = 0.3 * stats.norm(-2, 0.5).pdf(LINE) + 0.7 * stats.norm(1, 1).pdf(LINE)


def humps():
    return Mixture(np.log([0.3, 0.7]), Gaussian([[-2.0], [1.0]], jmmse.Isotropic([0.25, 1.0])))


def given_y(f, y):
    """The integral of f(θ) p(θ) p(y given θ)."""
    return np.trapezoid(f * HUMPS * stats.norm(LINE).pdf(y), LINE)


def simulate(theta):
    rng = np.random.default_rng(1)
    return theta @ H.T + rng.multivariate_normal(np.zeros(4), R, DRAWS)


@pytest.fixture
def post():
    return jmmse.posterior(Gaussian(MU, P), H, Y, noise=R)[0]


@pytest.fixture
def est():
    return jmmse.estimator(Gaussian(MU, P), H, noise=R)


def test_1_the_conditional_mean_minimises_the_posterior_cost():
    mean = given_y(LINE, 0.5) / given_y(1, 0.5)
    u = np.array([[mean], [mean + 0.3]])
    cost = jmmse.posterior_cost(u, humps(), [[1.0]], [0.5], noise=1.0)
    assert_allclose(cost, given_y((u - LINE) ** 2, 0.5) / given_y(1, 0.5))
    report = jmmse.verify(u, humps(), [[1.0]], [0.5], noise=1.0)
    assert_allclose(report.gradient, [[0], [0.6]], atol=1e-9)
    assert report.ok.tolist() == [True, False]


def test_2_the_bayesian_mse_averages_over_theta_and_y(est, post):
    theta = np.random.default_rng(2).multivariate_normal(MU, P, DRAWS)
    squared = (np.asarray(est(simulate(theta))) - theta) ** 2
    assert_allclose([est.error_var, post.var], [squared.mean(0)] * 2, rtol=0.02)
    assert_allclose([est.bmse, post.mmse], squared.sum(1).mean(), rtol=0.02)


def test_3_the_classical_mse_depends_on_theta_and_averages_to_the_bayesian(est):
    theta = np.array([2.0, -3.0])
    error = np.asarray(est(simulate(theta))) - theta
    assert_allclose(est.bias(theta), error.mean(0), atol=0.01)
    assert_allclose(est.mse(theta), (error**2).sum(1).mean(), rtol=0.01)
    # These four points average any quadratic over the prior exactly.
    offsets = np.sqrt(2) * np.linalg.cholesky(P).T
    assert_allclose(est.mse(MU + np.concatenate([offsets, -offsets])).mean(), est.bmse)


def test_4_the_linear_model(post):
    assert_allclose(post.mean, MU + GAIN @ (Y - H @ MU))
    assert_allclose(post.cov, P - GAIN @ H @ P)


def test_5_the_information_form(est):
    C = np.linalg.inv(np.linalg.inv(P) + H.T @ np.linalg.solve(R, H))
    assert_allclose(est.error_cov, C)
    assert_allclose(est.gain, C @ np.linalg.solve(R, H).T)


def test_6_the_estimate_is_affine_in_y_and_the_covariance_is_free_of_it(est):
    y = np.stack([Y, 100 * Y + 3])
    both, _ = jmmse.posterior(Gaussian(MU, P), H, y, noise=R)
    assert_allclose(both.mean[1] - both.mean[0], est.gain @ (y[1] - y[0]))
    assert_allclose(both.cov, [est.error_cov] * 2)


def test_7_conditioning_shrinks_the_variance_by_one_less_the_squared_correlation():
    rho = np.array([-1, -0.3, 0, 0.8])
    rest, _ = jmmse.condition(Gaussian([1.0, 2.0], [[[1, 2 * r], [2 * r, 4]] for r in rho]), [0], [1.5])
    assert_allclose([rest.mean[:, 0], rest.var[:, 0]], [2 + rho, 4 * (1 - rho**2)], atol=1e-14)


def test_8_a_constant_in_white_noise():
    mu, v, s, N = 1.0, 2.0, 3.0, np.arange(5)
    prior, ones, mask = Gaussian([mu], v), np.ones((4, 1)), N[:4] < N[:, None]
    alpha, average = N * v / (N * v + s), (mask * Y).sum(1) / np.maximum(N, 1)
    joint = Gaussian(np.full(5, mu), v + np.diag([s, s, s, s, 0]))
    for post, _ in jmmse.posterior(prior, ones, Y, noise=s, mask=mask), jmmse.condition(joint, N[:4], Y, mask=mask):
        assert_allclose(post.mean[:, 0], alpha * average + (1 - alpha) * mu)
        assert_allclose(post.mmse, [v, *(alpha[1:] * s / N[1:])])
    assert_allclose(jmmse.estimator(prior, ones, noise=s, mask=mask).averaging_kernel[:, 0, 0], alpha)


def test_9_a_flat_prior_gives_weighted_least_squares_and_the_cramer_rao_bound():
    bound = np.linalg.inv(H.T @ np.linalg.solve(R, H))
    est = jmmse.estimator(Gaussian(MU, jmmse.Isotropic([np.inf, 1e12, 1.0])), H, noise=R)
    assert_allclose(est(Y)[:2], [bound @ H.T @ np.linalg.solve(R, Y)] * 2)
    assert_allclose(est.error_cov[:2], [bound] * 2)
    assert_allclose([est.mse([5.0, 7.0])[0], *est.bias([5.0, 7.0])[0]], [np.trace(bound), 0, 0])
    assert est.bmse[2] < np.trace(bound)


def test_10_the_estimate_commutes_with_affine_maps(post):
    A, b = np.array([[1.0, 2.0], [-1.0, 0.5]]), np.array([3.0, 4.0])
    back = H @ np.linalg.inv(A)
    direct, _ = jmmse.posterior(Gaussian(A @ MU + b, A @ P @ A.T), back, Y + back @ b, noise=R)
    mapped = post.affine(A, b)
    assert_allclose([mapped.mean, direct.mean], [A @ (MU + GAIN @ (Y - H @ MU)) + b] * 2)
    assert_allclose(mapped.cov, direct.cov)


def test_11_data_sets_add_their_corrections_or_follow_one_another():
    halves = np.array([[True, True, False, False], [False, False, True, True]])
    # H P Hᵀ is block diagonal here, so the halves are independent of each other.
    apart = np.array([[1.0, 0], [2, 0], [0, 1], [0, -1]]) @ np.linalg.inv(np.linalg.cholesky(P))

    @jax.jit
    def run(H):
        each, _ = jmmse.posterior(Gaussian(MU, P), H, Y, noise=1.0, mask=halves)
        return each.mean, jmmse.posterior(each, H, Y, noise=1.0, mask=~halves)[0].mean

    def correction(H):
        return P @ H.T @ np.linalg.solve(H @ P @ H.T + np.eye(4), Y - H @ MU)

    assert_allclose((run(apart)[0] - MU).sum(0), correction(apart))
    assert_allclose(run(H)[1] - MU, [correction(H)] * 2)


def test_12_each_estimate_is_the_mean_of_its_marginal(post):
    plane = np.stack(np.meshgrid(*[np.linspace(-8, 8, 201)] * 2, indexing="ij"), -1)
    density = stats.multivariate_normal(MU, P).pdf(plane) * stats.multivariate_normal(Y, R).pdf(plane @ H.T)
    line, weights = plane[0, :, 1], density.sum(0) / density.sum()
    second = post.marginal([1])
    assert_allclose([second.mean[0], second.var[0]], [weights @ line, weights @ line**2 - (weights @ line) ** 2])


def test_13_bayes_rule_for_a_prior_that_is_not_gaussian():
    y = np.array([[-3.0], [-0.7], [2.0]])
    post, info = jmmse.posterior(humps(), [[1.0]], y, noise=1.0)
    evidence, first, second = (given_y(LINE**power, y) for power in range(3))
    assert_allclose(info.log_evidence, np.log(evidence))
    assert_allclose([post.mean[:, 0], post.mmse], [first / evidence, second / evidence - (first / evidence) ** 2])
