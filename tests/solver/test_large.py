"""Large hard problems, whose careful path runs on LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, gain_form, narrow

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Status
from jmmse._condition.routes import start
from jmmse._observations import Observations
from jmmse._solver.plan import LARGE

pytestmark = pytest.mark.slow
N, M = LARGE + 6, 150


def assert_posterior(result, answer, tolerance):
    (post, info), (mean, cov, log_evidence) = result, answer
    scale = np.sqrt(abs(np.diagonal(cov, 0, -2, -1)).max())
    assert_allclose(post.mean, mean, atol=tolerance * scale)
    assert_allclose(post.cov, cov, atol=tolerance * scale**2)
    assert_array_equal(np.triu(post.factor, 1), 0)
    assert_allclose(info.log_evidence, log_evidence, rtol=tolerance)


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_a_singular_prior_with_exact_rows_of_which_one_repeats_others(form):
    rng = np.random.default_rng(0)
    F, H = draw(rng, N, 100, complex_=form == "factor") / 10, draw(rng, M, N) / 20
    H[0], r = H[1] - 0.5 * H[2], np.where(np.arange(M) < 20, 0, 0.1)
    H[0] *= 0.1
    y = H @ F @ draw(rng, 100) + r**0.5 * draw(rng, M)

    def posterior(y):
        cov, rows, values, variances = narrow((F @ F.T if form == "dense" else F, H + 0 * F[0, 0], y, r), np.float32)
        prior = Gaussian(np.zeros(N, "f"), cov if form == "dense" else Factor(cov))
        return jmmse.posterior(prior, rows, values, noise=Diagonal(variances), check=False)

    post, info = posterior(y)
    assert info.ok
    # Which of the three rows counts as the repeat decides the evidence, but not the posterior.
    mean, cov, _ = gain_form(np.zeros(N), F @ F.conj().T, H[1:], y[1:], np.diag(r[1:]))
    assert_posterior((post, info), (mean, cov, info.log_evidence), 1e-3)
    assert posterior(y + np.eye(M)[0])[1].status == Status.CONTRADICTORY


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_a_vague_prior_and_coordinates_that_are_seen_exactly(real):
    rng = np.random.default_rng(0)
    H, y, r = draw(rng, M, N), draw(rng, M), np.where(np.arange(M) < 3, 0, 1.0)
    H[:3] = np.eye(N)[[5, 77, 300]]
    H, y, r = narrow((H, y, r), real)
    result = jmmse.posterior(Gaussian(np.zeros(N, real), 1e8), H, y, noise=Diagonal(r))
    assert_posterior(result, gain_form(np.zeros(N), 1e8 * np.eye(N), H, y, np.diag(r)), 1e-5)
    assert_array_equal(result[0].var[np.array([5, 77, 300])], 0)
    _, info = jmmse.posterior(Gaussian(np.zeros(N, real), np.inf), H, y, noise=Diagonal(r), check=False)
    assert info.status == Status.UNDETERMINED


def test_kriging_from_many_sites_with_gaps_a_failure_and_a_gradient():
    rng, n, k = np.random.default_rng(0), N, 250
    sites, order = rng.random((n, 2)), rng.permutation(n)
    C = np.exp(-5 * np.linalg.norm(sites[:, None] - sites, axis=-1))
    mask, values = rng.random(k) < 0.9, rng.normal(size=(3, k))
    values[2, mask.argmax()] = np.nan
    x, z = order[:k][mask], np.sort(order[k:])

    def textbook(noise):
        S = C[np.ix_(x, x)] + noise * np.eye(len(x))
        K, e = np.linalg.solve(S, C[np.ix_(x, z)]).T, values[:2, mask] - 1
        evidence = -((e * np.linalg.solve(S, e.T).T).sum(-1) + np.linalg.slogdet(2 * np.pi * S)[1]) / 2
        return 1 + e @ K.T, C[np.ix_(z, z)] - K @ C[np.ix_(x, z)], evidence

    def loss(noise):
        joint = jmmse.Gaussian(np.ones(n, "f"), np.float32(C))
        rest, info = jmmse.condition(joint, order[:k], np.float32(values), noise=noise, mask=mask)
        results = rest.mean[:2], rest[0].cov, info.log_evidence[:2]
        return sum(a.sum() for a in results), (results, info.status)

    slope, (results, status) = jax.jit(jax.grad(loss, has_aux=True))(np.float32(0.1))
    assert status.tolist() == [0, 0, jmmse.Status.INVALID_Y]
    for got, want in zip(results, textbook(0.1), strict=True):
        assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    ahead, behind = (sum(a.sum() for a in textbook(0.1 + step)) for step in (1e-6, -1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-3)


def test_an_eager_call_falls_back_when_a_large_joint_is_singular():
    rng, k = np.random.default_rng(0), 20
    F, values = rng.integers(-3, 4, (N, 30)).astype(float), draw(rng, k)
    F[0] = 0
    for lift, noise in (1.0, np.full(k, 0.5)), (0.0, np.r_[0, np.full(k - 1, 0.5)]):
        C, values[0] = F @ F.T + lift * np.eye(N), 0
        rest, info = jmmse.condition(Gaussian(np.zeros(N), C), range(k), values, noise=jmmse.Diagonal(noise))
        seen = np.flatnonzero(noise)
        mean, cov, log_evidence = gain_form(np.zeros(N), C, np.eye(N)[seen], values[seen], np.diag(noise[seen]))
        assert_posterior((rest, info), (mean[k:], cov[k:, k:], log_evidence), 1e-8)


def test_kriging_with_a_smooth_kernel_needs_no_fallback():
    """Its Schur complement has eigenvalues just below 0. One that is further below is no covariance."""
    rng, k = np.random.default_rng(0), 100
    x = rng.random(N)
    values, squares = np.sin(9 * x[:k]), (x[:, None] - x) ** 2

    def textbook(scale):
        K = jnp.exp(-squares / scale)
        gain = jnp.linalg.solve(K[:k, :k] + 0.1 * np.eye(k), K[:k, k:]).T
        return gain @ values, jnp.diag(K[k:, k:] - gain @ K[:k, k:])

    def quickly(scale, lift=0.0):
        K = (jnp.exp(-squares / scale) + lift * np.diag(np.arange(N) >= k)).astype("f")
        data = Observations(np.empty((k, 0), bool), values.astype("f"), jmmse.Isotropic(np.float32(0.1)), ())
        return start(Gaussian(np.zeros(N, "f"), K), np.arange(k), data, None, False, None, fast_only=True)[:2]

    def ours(scale):
        rest = quickly(scale)[0]
        return rest.mean, rest.var

    assert quickly(0.02)[1].ok and not quickly(0.02, -1e-4)[1].ok
    for found, expected in zip(*(jax.tree.leaves(jax.jvp(f, (0.02,), (0.02,))) for f in (ours, textbook)), strict=True):
        assert_allclose(found, expected, rtol=2e-3, atol=2e-5)


def test_hard_problems_among_many_large_ones_plan_little_memory():
    rng = np.random.default_rng(0)
    H, y, scales = draw(rng, M, N) / 20, draw(rng, 2, 500, M), np.geomspace(0.1, 10, 1000).reshape(2, 500)
    scales[0, 5], scales[1, 3], scales[1, 7] = 1e30, 0, -1

    def ridge(H, y, scales):
        post, info = jmmse.posterior(Gaussian(np.zeros(N, "f"), jmmse.Isotropic(scales)), H, y, noise=1.0)
        return post.mean, info.status

    args = narrow((H, y, scales), np.float32)
    compiled = jax.jit(ridge).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28  # a matrix for each would take gigabytes
    mean, status = map(np.asarray, compiled(*args))
    assert np.argwhere(status).tolist() == [[1, 7]]
    for i in (0, 5), (0, 6), (1, 3):
        assert_allclose(mean[i], scales[i] * H.T @ np.linalg.solve(scales[i] * H @ H.T + np.eye(M), y[i]), atol=1e-4)
