"""Mixtures as values and as priors."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import dagger, draw, gain_form, outputs, random_cov
from scipy import stats

import jmmse
from jmmse import Diagonal, Gaussian, Isotropic, Mixture, Status

RNG = np.random.default_rng(0)
LOG_WEIGHTS, MEANS, COVS = draw(RNG, 3), draw(RNG, 3, 2), random_cov(RNG, 3, 2)


def bayes(log_weights, means, covs, H, y, R, xp=np):
    """Mean, covariance and log evidence of one problem, a component at a time."""
    means, covs, log_evidence = gain_form(means, covs, H, y, R, xp)
    weights = xp.exp(log_weights + log_evidence) / xp.exp(log_weights).sum()
    evidence, weights = weights.sum(), weights / weights.sum()
    d = (means - weights @ means)[..., None]
    return weights @ means, (weights[:, None, None] * (covs + d @ dagger(d))).sum(0), xp.log(evidence)


@pytest.mark.parametrize("points", [False, True])
def test_complex_components_with_dense_noise_and_masks(points):
    means, H, y = (draw(RNG, *shape, complex_=True) for shape in [(3, 2), (2, 3, 2), (2, 3)])
    covs, R = random_cov(RNG, 3, 2, complex_=True) * (not points), random_cov(RNG, 3, complex_=True)
    y[1, 0] = H[1, 0] = np.nan
    prior = Mixture(LOG_WEIGHTS, Gaussian(means, covs))
    post, info = jmmse.posterior(prior, H, y, noise=R, mask=np.isfinite(y))
    for i in range(2):
        want = bayes(LOG_WEIGHTS, means, covs, H[i, i:], y[i, i:], R[i:, i:])
        chex.assert_trees_all_close(tuple(np.asarray(a)[i] for a in outputs((post, info))), want, atol=1e-12)
        assert_allclose(post.var[i], np.diag(want[1]).real)


def test_a_grid_is_filtered_in_a_scan_with_one_covariance_for_all_points():
    grid, y = np.linspace(-6, 6, 500)[:, None], draw(RNG, 4, 2, 1)
    prior = Mixture(-(grid[:, 0] ** 2) / 2, Gaussian(grid, 0.0))

    @jax.jit
    def run(y):
        return jax.lax.scan(lambda m, y: jmmse.posterior(m, np.eye(1), y, noise=1.0), prior.expand(2), y)[0]

    post = run(y)
    assert_allclose([post.mean, post.var], [y.sum(0) / 5, np.full((2, 1), 0.2)], atol=1e-12)
    assert post.components._cov._batch_shape == (1, 1)


def test_weights_survive_data_that_are_far_from_every_component_in_float32():
    symbol = Mixture(np.zeros(2, "float32"), Gaussian(np.float32([[-1], [1]]), 0.0))
    post, info = jmmse.posterior(symbol, np.float32([[1], [0]]), np.float32([[100, 0], [0, 3000]]), noise=1.0)
    assert_allclose(np.exp(post.log_weights), [[0, 1], [0.5, 0.5]], atol=1e-6)
    assert_allclose(post.log_weights[0, 0], -200, rtol=1e-5)
    assert_allclose(info.log_evidence[0], stats.norm.logpdf([99, 0]).sum() - np.log(2), rtol=1e-6)


def test_exact_data_rule_components_out_and_the_narrowest_that_fit_win():
    # Nothing, the first coordinate, the second, or both are switched on.
    prior = Mixture(np.zeros(4), Gaussian(np.zeros((4, 2)), Diagonal([[0.0, 0], [1, 0], [0, 1], [1, 1]])))
    H, theta = np.array([[1, 0.5], [0.3, 2]]), np.array([[0, 0], [0.7, 0], [0, -1.1], [0.4, 0.2]])
    post, _ = jmmse.posterior(prior, H, theta @ H.T, noise=0.0)
    assert_array_equal(np.exp(post.log_weights), np.eye(4))
    assert_allclose([post.mean, post.var], [theta, 0 * theta], atol=1e-14)
    assert np.isfinite(post.components.cov).all()


def test_each_failure_has_its_status():
    log_weights, H, y, r = np.zeros((6, 2)), np.ones((6, 1, 1)), np.ones((6, 1)), np.ones(6)
    log_weights[1], r[2], H[3], y[4], y[5] = -np.inf, -1, np.nan, np.nan, 0.5
    prior = Mixture(log_weights, Gaussian([[-1.0], [1.0]], 0.0))
    for r[5], last in [(1, Status.OK), (0, Status.CONTRADICTORY)]:  # by the likelihood alone, then by the solver
        post, info = jmmse.posterior(prior, H, y, noise=Isotropic(r), check=False)
        assert_array_equal(info.status, [0, 1, 2, 3, 4, last])
        assert_allclose(post.mean[0], np.tanh(1))
        for a in (*outputs((post, info)), post.var, post.log_weights, post.components.mean):
            assert_array_equal(np.isnan(a).reshape(6, -1).all(1), ~info.ok)
    with pytest.raises(jmmse.EstimationError, match="5 of 6"):
        jmmse.posterior(prior, H, y, noise=Isotropic(r))


@pytest.mark.parametrize("moving", [(0, 1, 2, 3), (0, 1, 2, 3, 4)], ids=["points", "zero variance"])
def test_gradients_beside_a_failure(moving):
    y = np.array([[0.3, -1.0], [np.nan, 0]])

    def ours(log_weights, means, H, r, v):
        result = jmmse.posterior(Mixture(log_weights, Gaussian(means, Isotropic(v))), H, y, noise=r)
        return sum(jnp.where(result[1].ok, jnp.sin(a).reshape(2, -1).sum(1), 0).sum() for a in outputs(result))

    def plain(log_weights, means, H, r, v):
        return sum(jnp.sin(a).sum() for a in bayes(log_weights, means, v * np.eye(2), H, y[0], r * np.eye(2), jnp))

    args = LOG_WEIGHTS, MEANS, draw(RNG, 2, 2), 0.7, 0.0
    chex.assert_trees_all_close(*(jax.jit(jax.grad(f, moving))(*args) for f in (ours, plain)), atol=1e-11)


@pytest.mark.parametrize("cov", [COVS, COVS[0], Diagonal(COVS[..., 0] ** 2)], ids=["own", "shared", "diagonal"])
def test_draws_have_the_moments(cov):
    mixture = Mixture([LOG_WEIGHTS, [0, -np.inf, 1]], Gaussian(MEANS, cov))
    draws = np.asarray(mixture.sample(jax.random.key(0), 100_000) - mixture.mean)
    assert_allclose(draws.mean(0), 0, atol=0.02)
    assert_allclose(np.einsum("sbi,sbj->bij", draws, draws) / 1e5, mixture.cov, atol=0.04)


@pytest.mark.slow
def test_draws_have_a_derivative_and_only_the_chosen_component_counts():
    covs = np.array([COVS[0], np.diag([1, np.inf]), np.full((2, 2), np.nan)])

    def draws(scale):
        components = Gaussian(
            np.zeros((3, 2)), jnp.where(np.isfinite(covs), scale * np.nan_to_num(covs, posinf=0), covs)
        )
        return Mixture(np.where(np.eye(3), 0, -np.inf), components).sample(jax.random.key(0), 4)

    x, slope = jax.jit(lambda: jax.jvp(draws, (4.0,), (1.0,)))()
    assert_array_equal(np.isnan(x), np.broadcast_to([[False, False], [False, True], [True, True]], x.shape))
    assert_allclose(slope[:, 0], x[:, 0] / 8)


@pytest.mark.parametrize(("K", "form"), [(3, np.ones((3, 50, 50))), (100_000, Diagonal(np.ones((100_000, 50))))])
def test_draws_hold_no_matrix_for_each_draw_or_point(K, form):
    mixture = Mixture(np.zeros(K), Gaussian(np.zeros((K, 50)), form))
    memory = jax.jit(lambda m: m.sample(jax.random.key(0), 100_000)).lower(mixture).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * memory.output_size_in_bytes


def test_a_component_of_weight_zero_counts_for_nothing_and_a_flat_one_for_all():
    components = Gaussian([[1.0], [np.nan], [3.0]], Isotropic([2.0, 1.0, np.inf]))
    mixture = Mixture([[5, -np.inf, -np.inf], [0, -np.inf, 0], [0, 0, -np.inf]], components)
    assert_allclose(mixture.mean[:, 0], [1, 2, np.nan])
    assert_allclose([mixture.mmse, mixture.cov[:, 0, 0]], [[2, np.inf, np.nan]] * 2)


def test_the_density_and_its_gradient():
    x = draw(RNG, 4, 2)

    def plain(log_weights, means):
        each = jax.scipy.stats.multivariate_normal.logpdf(x[:, None], means, COVS)
        return jax.nn.logsumexp(jax.nn.log_softmax(log_weights) + each, -1).sum()

    losses = (lambda log_weights, means: Mixture(log_weights, Gaussian(means, COVS)).log_prob(x).sum()), plain
    chex.assert_trees_all_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(LOG_WEIGHTS, MEANS) for f in losses))


def test_the_density_of_a_spike_outweighs_a_slab_as_in_the_evidence():
    mixture = Mixture(np.log([[0.3, 0.7], [1, 1]]) - [[0, 0], [0, np.inf]], Gaussian([0.0], Isotropic([0.0, 1.0])))
    want = [[np.log(0.3), 0], [np.log(0.7) + stats.norm.logpdf(2), -np.inf], [np.nan, np.nan]]
    assert_allclose(mixture.log_prob(np.array([0, 2, np.nan])[:, None, None]), want)


@pytest.mark.slow
@pytest.mark.parametrize("cov", [COVS, 0.0], ids=["Gaussians", "points"])
def test_maps_marginals_and_indices_keep_the_moments(cov):
    mixture, A, b = Mixture(draw(RNG, 4, 3), Gaussian(MEANS, cov)), draw(RNG, 2, 1, 3, 2), draw(RNG, 4, 3)
    mean, C = np.asarray(mixture.mean), np.asarray(mixture.cov)
    mapped = mixture.affine(A, b, Isotropic(np.arange(4.0)))
    assert_allclose(mapped.mean, (A @ mean[..., None])[..., 0] + b)
    assert_allclose(mapped.cov, A @ C @ A.mT + np.arange(4)[:, None, None] * np.eye(3))
    assert_allclose(mapped[1, [3, 0]].var, mapped.var[1, [3, 0]])
    assert_allclose(mixture.marginal([1])[..., 2].cov, C[2, 1:, 1:])
    assert_allclose([each.mean for each in mixture], mean)
    swapped = mixture.affine(np.eye(2)[::-1])
    assert_allclose(swapped.log_prob(MEANS[0, ::-1]), mixture.log_prob(MEANS[0]))


@pytest.mark.parametrize(
    ("log_weights", "components", "error", "message"),
    [
        ([0, 0], [1, 2], TypeError, r"Gaussian\(points, 0.0\)"),
        ([0, 0], Gaussian([-1, 1], 0), ValueError, r"\(K, 1\)"),
        ([0, 0], Gaussian(MEANS, 0), ValueError, r"log_weights must have shape \(\.\.\., 3\)"),
        (np.zeros((2, 3)), Gaussian(np.zeros((4, 3, 1)), 0), ValueError, "do not broadcast"),
    ],
)
def test_misuse_is_named(log_weights, components, error, message):
    with pytest.raises(error, match=message):
        Mixture(log_weights, components)


@pytest.mark.slow
def test_an_update_plans_little_more_memory_than_the_means_of_its_components():
    size, K, n = 4000, 12, 96

    def estimate(means, covs, y):
        return jmmse.posterior(Mixture(jnp.zeros(K, "f"), Gaussian(means, covs)), jnp.eye(n, dtype="f"), y, noise=1.0)[
            0
        ].mean

    shapes = [jax.ShapeDtypeStruct(shape, "f") for shape in ((K, n), (K, n, n), (size, n))]
    assert jax.jit(estimate).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2 * 4 * size * K * n
