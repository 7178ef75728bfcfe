"""A Gaussian that is flat along a slant, against generalised least squares."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import dagger, draw, outputs, random_cov

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Mixture, Precision, Status

RNG = np.random.default_rng(0)
MEAN, A, Q, H, Y = draw(RNG, 4), draw(RNG, 4, 4), random_cov(RNG, 4), draw(RNG, 6, 4), draw(RNG, 6)
VARIANCES = np.array([np.inf, 2.0, np.inf, 0.5])
IS_FLAT = np.isinf(VARIANCES)


def slanted(A=A, mean=MEAN):
    return Gaussian(mean, Diagonal(VARIANCES)).affine(A, noise=Q)


def by_least_squares(A=A, mean=MEAN, H=H, y=Y):
    """The posterior under `slanted` and a noise variance of 0.5, with the flat coefficients estimated by GLS."""
    N, P = A[:, IS_FLAT], (A * np.where(IS_FLAT, 0, VARIANCES)) @ dagger(A) + Q
    W, X, e = jnp.linalg.inv(H @ P @ dagger(H) + 0.5 * np.eye(len(H))), H @ N, y - H @ A @ mean
    M, K, power = dagger(X) @ W @ X, P @ dagger(H) @ W, 1 if jnp.iscomplexobj(A) else 0.5
    beta, left = jnp.linalg.solve(M, dagger(X) @ W @ e), N - K @ X
    chi2 = ((e - X @ beta).conj() @ W @ (e - X @ beta)).real
    log_det = jnp.linalg.slogdet(M)[1] - jnp.linalg.slogdet(W)[1] + (len(H) - 2) * np.log(np.pi / power)
    cov = P - K @ H @ P + left @ jnp.linalg.solve(M, dagger(left))
    return A @ mean + K @ e + left @ beta, cov, -power * (chi2 + log_det)


@pytest.mark.parametrize(
    "implementation, complex_",
    [("native", False), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("native", True), ("xla", False)])],
)
def test_it_is_a_prior_with_derivatives(implementation, complex_):
    def ours(A, mean):
        return outputs(jmmse.posterior(slanted(A, mean), H, Y, noise=0.5, implementation=implementation))

    def with_gradient(f):
        return jax.jit(lambda *a: (f(*a), jax.grad(lambda *a: sum(jnp.sin(x).real.sum() for x in f(*a)), (0, 1))(*a)))

    args = (A + 1j * A.T, MEAN + 1j) if complex_ else (A, MEAN)
    chex.assert_trees_all_close(with_gradient(ours)(*args), with_gradient(by_least_squares)(*args), atol=1e-9)


def test_only_what_a_flat_direction_enters_is_open():
    g = slanted()
    blind = np.linalg.inv(A)[~IS_FLAT]  # these rows undo A on the finite coordinates
    want = np.diag(VARIANCES[~IS_FLAT]) + blind @ Q @ blind.T
    assert np.isinf(g.var).all() and np.isnan(g.sample(jax.random.key(0))).all()
    assert_allclose(g.affine(blind).cov, want)
    many = g.affine(np.r_[blind, H])  # more rows than coordinates
    assert_allclose(many.var, np.r_[np.diag(want), [np.inf] * 6])
    assert_allclose(np.cov(np.asarray(many.sample(jax.random.key(0), 50_000))[:, :2].T), want, rtol=0.05)
    assert_allclose(g.log_prob(H[0]), Gaussian(MEAN[~IS_FLAT], want).log_prob(blind @ H[0]) - np.linalg.slogdet(A)[1])
    _, info = jmmse.posterior(g, np.r_[blind, H[:1]], Y[:3], noise=0.5, check=False)
    assert info.status in (Status.UNDETERMINED, Status.ILL_CONDITIONED)


@pytest.mark.slow
def test_a_map_of_a_slant_has_its_derivatives():
    def results(t):
        g = (
            slanted(A + t * H[:4])
            .affine(A.T + t * H[2:])
            .marginal([3, 0, 1])
            .affine(np.ones((3, 3)) + t * np.diag([0, 0, 1]), noise=Q[1:, 1:])
        )
        return jmmse.posterior(g, H[:, :3], Y, noise=0.5)[1].log_evidence + jnp.sin(g._cov.log_scale).sum()

    values = jax.jit(jax.vmap(jax.value_and_grad(results)))(0.3 + np.array([0, -1e-5, 1e-5]))
    assert_allclose(values[1][0], (values[0][2] - values[0][1]) / 2e-5, rtol=1e-6)


def test_a_long_chain_of_damped_maps_keeps_the_evidence_in_float32():
    step, f = np.float32([[1, 1], [0, 0.3]]), np.float32

    @jax.jit
    def evidence(count):
        g = jax.lax.fori_loop(0, count, lambda _, g: g.affine(step, noise=1.0), Gaussian(f([0, 0]), np.inf).expand(()))
        return jmmse.posterior(g, np.eye(2, dtype=f), f([1, 2]), noise=1.0)[1].log_evidence

    assert_allclose([evidence(0), evidence(500)], [0, -500 * np.log(0.3)], rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_every_operation_takes_it():
    g, (mean, cov, log_evidence) = slanted(), by_least_squares()
    chex.assert_trees_all_close(outputs(jmmse.posterior(g, H, Y, noise=0.5)), (mean, cov, log_evidence))
    far = slanted(mean=MEAN + 1e3 * IS_FLAT)
    assert_allclose(jmmse.regress(H, Y, prior=far, noise=0.5)[0].mean, mean)
    est = jmmse.estimator(g, H, noise=0.5)
    chex.assert_trees_all_close((est(Y), est.averaging_kernel, est.information), (mean, cov @ H.T @ H / 0.5, np.inf))
    assert_allclose(jmmse.leave_one_out(g, H, Y, noise=0.5)[0].mean[0], H[0] @ by_least_squares(H=H[1:], y=Y[1:])[0])
    assert jmmse.verify([mean, mean + 1e-3], g, H, Y, noise=0.5).ok.tolist() == [True, False]
    found = jmmse.laplace(g, lambda theta: H @ theta, Y, noise=0.5, start=np.ones(4))
    chex.assert_trees_all_close(outputs(found), (mean, cov, log_evidence), atol=1e-6)
    rest, info = jmmse.condition(g, range(3), Y[:3], noise=0.5)
    given = by_least_squares(H=np.eye(3, 4), y=Y[:3])
    assert_allclose([*rest.mean, *rest.var, info.log_evidence], [given[0][3], given[1][3, 3], given[2]])
    post, _ = jmmse.posterior(Mixture([0.0, 0.0], slanted(np.stack([A, A.T]))), H, Y, noise=0.5)
    assert_allclose(post.log_weights[0] - post.log_weights[1], log_evidence - by_least_squares(A.T)[2])


@pytest.mark.slow
def test_a_singular_precision_is_expanded_and_held_in_a_fit():
    D, y = np.diff(np.eye(4), 2, axis=0) * [1, 2, 3, 50], draw(RNG, 30, 6)

    def result(strength, expand):
        prior = Gaussian(MEAN, Precision(Factor(strength * D.T)))
        return outputs(jmmse.posterior(prior.expand(()) if expand else prior, H, Y, noise=0.5))

    both = (jax.jit(lambda s, expand=expand: jax.jvp(lambda s: result(s, expand), (s,), (1.0,))) for expand in (0, 1))
    chex.assert_trees_all_close(*(run(2.0) for run in both), atol=1e-9)
    prior = Gaussian(MEAN, Precision(Factor(D.T)))
    fitted = jmmse.fit(H, y, prior=prior)
    near = [jmmse.posterior(prior, H, y, noise=fitted.noise * k)[1].log_evidence.sum() for k in (1, 0.98, 1.02)]
    assert_allclose(fitted.log_evidence, near[0])
    assert near[0] == max(near)


def test_a_noise_cannot_be_flat_along_a_slant():
    noise = Precision(np.array([[1.0, -1], [-1, 1]]))
    _, info = jmmse.posterior(Gaussian([0.0, 0.0], 1.0), np.eye(2), [1.0, 2.0], noise=noise, check=False)
    assert_array_equal(info.status, Status.INVALID_NOISE)
