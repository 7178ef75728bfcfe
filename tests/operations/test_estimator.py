"""The estimator, on square, tall and wide models."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import Model, dagger, draw, narrow, precise, random_cov

import jmmse
from jmmse import Diagonal, Gaussian, Status

NAMES = ("gain", "error_cov", "error_var", "bmse", "averaging_kernel", "dof", "information")
WIDE = 40


def report(est, y, theta):
    return {name: getattr(est, name) for name in NAMES} | dict(at=est(y), bias=est.bias(theta), mse=est.mse(theta))


def textbook(mean, P, H, R, y, theta, xp=np):
    S = H @ P @ dagger(H) + R
    K = P @ dagger(H) @ xp.linalg.inv(S)
    C, A = P - K @ H @ P, K @ H
    bias, var = (A - np.eye(len(mean))) @ (theta - mean), xp.diag(C).real
    nats = (xp.linalg.slogdet(S)[1] - xp.linalg.slogdet(R)[1]) * (1 if xp.iscomplexobj(H) else 0.5)
    mse = (abs(bias) ** 2).sum() + xp.trace(K @ R @ dagger(K)).real
    results = dict(zip(NAMES, (K, C, var, var.sum(), A, xp.trace(A).real, nats), strict=True))
    return results | dict(at=mean + K @ (y - H @ mean), bias=bias, mse=mse)


@pytest.mark.parametrize(("n", "m"), [(3, 4), (2, 130), (WIDE, 3)], ids=["square", "tall", "wide"])
def test_every_result_for_a_complex_model_with_a_gap(n, m):
    rng = np.random.default_rng(n)
    mean, H, y, theta = (draw(rng, *shape, complex_=True) for shape in [(n,), (m, n), (m,), (n,)])
    v, R = rng.uniform(0.5, 2, n), np.eye(m) if m > 100 else random_cov(rng, m, complex_=True)
    P = np.diag(v) if n == WIDE else random_cov(rng, n, complex_=True)
    want = textbook(mean, P, H[1:], R[1:, 1:], y[1:], theta)
    want["gain"] = np.pad(want["gain"], [(0, 0), (1, 0)])
    H[0] = y[0] = R[0] = np.nan

    @jax.jit
    def run(H, R):
        prior, noise = Gaussian(mean, Diagonal(v) if n == WIDE else P), 1.0 if m > 100 else R
        return report(jmmse.estimator(prior, H, noise=noise, mask=np.arange(m) > 0), y, theta)

    chex.assert_trees_all_close(run(H, R), want, atol=1e-11)


def hard_wide_models():
    rng = np.random.default_rng(1)
    H, v, r = draw(rng, 7, 3, WIDE), np.ones((7, WIDE)), np.ones((7, 3))
    v[0] = v[1] = 1e12
    H[1, :2] = np.eye(WIDE)[[5, 9]]  # a vague coordinate that is seen directly
    v[2, [4, 30]] = 1e12
    v[3, [4, 30]] = np.inf
    v[4] = 10 ** rng.uniform(-6, 6, WIDE)
    v[5, :20], r[5, 0] = 0, 0
    H[6], r[6] = H[6, 0] + 1e-2 * H[6], 1e-6
    y = (H * np.sqrt(np.minimum(v, 1))[:, None]) @ draw(rng, WIDE)
    return narrow((v, H, y, r), np.float32)


@pytest.mark.slow
def test_a_wide_estimator_is_right_in_float32_on_hard_models():
    v, H, y, r = hard_wide_models()

    @jax.jit
    def run(v, H, y, r):
        est = jmmse.estimator(Gaussian(jnp.zeros(WIDE, "float32"), Diagonal(v)), H, noise=Diagonal(r))
        return est(y), est.error_cov, est.error_var, est.information

    mean, cov, var, information = run(v, H, y, r)
    true_mean, true_cov, _ = precise(Model(np.zeros_like(v), np.array([np.diag(row) for row in v]), H, y, r))
    sd = np.sqrt(np.diagonal(true_cov, axis1=1, axis2=2)) + 1e-30
    assert mean.dtype == np.float32
    assert_allclose((mean - true_mean) / sd, 0, atol=1e-3)
    assert_allclose((cov - true_cov) / sd[..., None] / sd[:, None], 0, atol=1e-4)
    assert_allclose(var, sd**2, rtol=1e-4, atol=1e-50)
    assert_array_equal(np.isinf(information), np.isin(range(7), [3, 5]))


def test_a_wide_estimator_builds_no_square_matrix():
    def run(H):
        est = jmmse.estimator(Gaussian(jnp.zeros(2048), 1.0), H, noise=0.1)
        return est(jnp.ones(5)), est.bmse, est.dof, est.information, est.mse(jnp.ones(2048))

    program = jax.jit(run).lower(jnp.ones((5, 2048))).as_text()
    assert "2048x5x" in program and "2048x2048" not in program


@pytest.mark.slow
def test_a_wide_estimator_has_its_derivatives_at_zero_variances():
    rng = np.random.default_rng(2)
    v, y, theta = np.pad(rng.uniform(1, 2, 3), (0, WIDE - 3)), draw(rng, 2), draw(rng, WIDE)

    def loss(results):
        return sum(jnp.sin(results[name]).sum() for name in ("at", "bmse", "information", "mse", "error_cov"))

    def ours(v, H, r):
        return loss(report(jmmse.estimator(Gaussian(np.zeros(WIDE), Diagonal(v)), H, noise=r), y, theta))

    def plain(v, H, r):
        return loss(textbook(np.zeros(WIDE), jnp.diag(v), H, r * np.eye(2), y, theta, jnp))

    args = v, draw(rng, 2, WIDE), 0.5
    chex.assert_trees_all_close(*(jax.jit(jax.grad(f, (0, 1, 2)))(*args) for f in (ours, plain)), atol=1e-9)


@pytest.mark.parametrize("n", [2, WIDE])
def test_each_failure_has_its_status_and_stays_in_its_problem(n):
    H, v, r = draw(np.random.default_rng(3), 6, 2, n), np.ones((6, n)), np.ones((6, 2))
    v[1, -1], r[2, 0], H[3, 1, -1] = -1, -1, np.nan
    v[4, 0], H[4, :, 0] = np.inf, 0
    r[5, 0] = np.finfo(float).tiny
    prior = Gaussian(np.zeros(n), Diagonal(v))
    est = jmmse.estimator(prior, H, noise=Diagonal(r), check=False)
    faults = ["OK", "INVALID_PRIOR", "INVALID_NOISE", "INVALID_H", "UNDETERMINED", "UNDERFLOW"]
    assert [Status(s).name for s in est.status.tolist()] == faults
    got = jax.jit(report)(est, np.ones(2), np.ones(n))
    want = textbook(np.zeros(n), np.eye(n), H[0], np.eye(2), np.ones(2), np.ones(n))
    chex.assert_trees_all_close(jax.tree.map(lambda a: np.asarray(a)[0], got), want, atol=1e-12)
    assert all(np.isnan(a)[1:].all() for a in map(np.asarray, got.values()))
    with pytest.raises(jmmse.EstimationError, match=r"5 of 6.*index 1"):
        jmmse.estimator(prior, H, noise=Diagonal(r))


def test_bad_data_raise_or_give_nan_as_the_estimator_was_told():
    def make(check):
        return jmmse.estimator(Gaussian([0.0], 1.0), np.ones((3, 1)), noise=1.0, check=check)

    y = np.array([[1.0, 1, 2], [1, np.nan, 1]])
    assert_allclose(make(False)(y), [[1], [np.nan]])
    with pytest.raises(jmmse.EstimationError, match=r"index 1.*INVALID_Y"):
        make(True)(y)
    with pytest.raises(ValueError, match=r"y must have shape \(\.\.\., 3\)"):
        make(True)(y.T)
    assert "bmse=0.25" in repr(make(True))


@pytest.mark.parametrize("m", [2, 200])
def test_exact_rows_that_repeat_must_agree_whatever_their_number(m):
    est = jmmse.estimator(Gaussian([0.0], 1.0), np.ones((m, 1)), noise=0.0, check=False)
    assert_allclose(est([np.full(m, 3.0), np.arange(m)]), [[3], [np.nan]])


@pytest.mark.slow
def test_the_gradient_of_a_very_wide_hard_model_needs_no_square_matrix():
    rng, n = np.random.default_rng(0), 600
    H, y, r = rng.normal(size=(4, n)), rng.normal(size=4), np.array([0.0, 1, 1, 2])
    H[2] = H[1]
    inputs = rng.normal(size=n), rng.uniform(0.5, 2, n), H, y

    def ours(mean, variances, H, y):
        prior, noise = jmmse.Gaussian(mean, jmmse.Diagonal(variances)), jmmse.Diagonal(r)
        est, (post, info) = jmmse.estimator(prior, H, noise=noise), jmmse.posterior(prior, H, y, noise=noise)
        return est.gain, est.error_var, post.mean, info.log_evidence

    def textbook(mean, variances, H, y):
        S = (H * variances) @ H.T + np.diag(r)
        K = variances[:, None] * H.T @ jnp.linalg.inv(S)
        evidence = jax.scipy.stats.multivariate_normal.logpdf(y, H @ mean, S)
        return K, variances * (1 - (K * H.T).sum(-1)), mean + K @ (y - H @ mean), evidence

    def gradient(f):
        return jax.jit(jax.grad(lambda inputs: sum(jnp.sin(1 + 9 * a).sum() for a in f(*inputs))))

    program = gradient(ours).lower(inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < n * n * 8
    for got, want in zip(program(inputs), gradient(textbook)(inputs), strict=True):
        assert_allclose(got, want, atol=1e-7 * abs(want).max())


@pytest.mark.parametrize(("count", "complex_"), [(2, False), (40, False), (40, True)])
def test_few_or_many_data_with_gaps_and_a_prior_mean_each(count, complex_):
    rng = np.random.default_rng(count)
    mean, H, y = (draw(rng, *shape, complex_=complex_) for shape in [(count, 3), (5, 3), (count, 5)])
    r, mask = 10.0 ** np.arange(-2, 3), np.arange(5) != 1
    want = [
        textbook(mu, np.eye(3), H[mask], np.diag(r[mask]), row[mask], mu)["at"] for mu, row in zip(mean, y, strict=True)
    ]
    H[1], y[:, 1], y[0, 0], want[0] = 1e300, np.nan, np.inf, np.full(3, np.nan)
    est = jmmse.estimator(Gaussian(mean, 1.0), H, noise=Diagonal(r), mask=mask, check=False)
    assert_allclose(est(y), want, atol=1e-11)


@pytest.mark.parametrize("count", [3, 60])
def test_it_refuses_the_data_that_posterior_does_even_if_it_was_narrowed(count):
    rng = np.random.default_rng(0)
    prior, H = Gaussian(np.zeros(2), np.inf), np.vander(np.arange(6.0), 2)
    y = np.float32(np.logspace(0, 12, count)[:, None] + rng.normal(size=(count, 6)))
    est = jmmse.estimator(prior, H, noise=1.0, check=False)
    est, prior, H = jax.tree.map(lambda a: a.astype("f") if a.dtype == "d" else a, (est, prior, H))
    post, info = jmmse.posterior(prior, H, y, noise=1.0, check=False)
    assert info.ok[0] and not info.ok[-1]
    assert_allclose(est(y) / post.std[0], post.mean / post.std[0], atol=0.1)


def test_applying_it_to_many_data_copies_none_of_them():
    est, y = jmmse.estimator(Gaussian(np.zeros(2), 1.0), np.ones((200, 2)), noise=1.0), np.zeros((50_000, 200))
    assert jax.jit(est).lower(y).compile().memory_analysis().temp_size_in_bytes < y.nbytes / 4
