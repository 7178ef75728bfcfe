"""Priors that are given by their inverse, singular ones included."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_answer, dagger, draw, gain_form, narrow, outputs, random_cov, slope
from scipy import special

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Isotropic, Mixture, Precision, Status

RNG = np.random.default_rng(0)
D = np.diff(np.eye(6), 2, axis=0)  # second differences
MEAN, H, Y = draw(RNG, 6), draw(RNG, 4, 6), draw(RNG, 4)
FORMS = {"factor": lambda W: Precision(Factor(W)), "dense": lambda W: Precision(W @ dagger(W))}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def information_form(mean, W, H, y, r, rank):
    """Mean, covariance and log evidence under the precision W Wᴴ, which has this rank, and a noise variance r."""
    (m, n), power, Lambda = H.shape, 1 if np.iscomplexobj(W) else 0.5, W @ dagger(W)
    C = np.linalg.inv(Lambda + dagger(H) @ H / r)
    shift = C @ dagger(H) @ (y - H @ mean) / r
    chi2 = (abs(y - H @ (mean + shift)) ** 2).sum() / r + (abs(dagger(W) @ shift) ** 2).sum()
    log_det = m * np.log(r) - np.linalg.slogdet(C)[1] - 2 * np.log(np.linalg.svd(W)[1][:rank]).sum()
    return mean + shift, C, -power * (chi2 + log_det + (m - n + rank) * np.log(np.pi / power))


@each_form
@pytest.mark.parametrize(("real", "tolerance"), [(np.float32, 2e-3), (np.float64, 1e-9)])
@given(seed=st.integers(0, 999), rank=st.integers(0, 4))
def test_any_rank_in_any_units(form, real, tolerance, seed, rank):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-2, 2, 4)
    left, right = (np.linalg.qr(draw(rng, k, 4, complex_=True))[0][:, :rank] for k in (4, 5))
    W = units[:, None] * (left * rng.uniform(0.5, 2, rank)) @ dagger(right)
    mean, H, y = (
        draw(rng, 4, complex_=True) / units,
        draw(rng, 7, 4, complex_=True) * units,
        draw(rng, 7, complex_=True),
    )
    result = jmmse.posterior(*narrow((Gaussian(mean, form(narrow(W, real))), H, y), real), noise=0.5)
    assert_answer(result, information_form(mean, W, H, y, 0.5, rank), tolerance)
    assert result[1].residual_dof == 3 + rank


@each_form
def test_a_batch_of_strengths_with_gaps_dense_noise_and_a_bad_matrix(form):
    W, seen = np.array([0.1, 30, np.nan])[:, None, None] * D.T, np.array([True, False, True, True])
    options = dict(noise=0.5 * np.eye(4), mask=seen, check=False)
    post, info = jmmse.posterior(Gaussian(MEAN, form(W)), H, np.where(seen, Y, np.nan), **options)
    assert_array_equal(info.status, [0, 0, Status.INVALID_PRIOR])
    for i in range(2):
        found = tuple(a[i] for a in outputs((post, info)))
        chex.assert_trees_all_close(found, information_form(MEAN, W[i], H[seen], Y[seen], 0.5, 4), rtol=1e-8)


def test_what_is_no_precision_or_leaves_a_direction_open():
    matrices = np.array([-np.eye(2), [[1, 2], [2, 1]], [[1, 1], [0, 1]], [[1, -1], [-1, 1]], [[1, 1], [1, 1]]], float)
    _, info = jmmse.posterior(Gaussian(np.zeros(2), Precision(matrices)), [[1.0, -1]], [1.0], noise=1.0, check=False)
    assert_array_equal(info.status[:3], Status.INVALID_PRIOR)
    assert info.status[3] in (Status.UNDETERMINED, Status.ILL_CONDITIONED) and info.ok[4]


@pytest.mark.slow
def test_a_rounded_matrix_gives_only_what_it_resolves():
    second = np.diff(np.eye(120), 2, axis=0)
    strengths, y = np.array([4, 0.37, 3.7e6 + 0.3]), 5 * np.sin(np.arange(120) / 20)
    matrices, identity = np.float32(strengths[:, None, None] * (second.T @ second)), np.eye(120, dtype="float32")
    prior = Gaussian(np.zeros(120, "float32"), Precision(matrices))
    post, info = jmmse.posterior(prior, identity, np.float32(y), noise=1.0, check=False)
    want = [information_form(np.zeros(120), s**0.5 * second.T, np.eye(120), y, 1.0, 118) for s in strengths]
    # Small integers are exact. Rounding hides the rank of the second, and moves the posterior of the third.
    assert_array_equal(info.status, [0, 0, Status.IMPRECISE_COVARIANCE])
    assert_allclose(post.mean[:2], [each[0] for each in want[:2]], atol=1e-4)
    assert_allclose(info.log_evidence, [want[0][2], np.nan, np.nan], rtol=1e-5)
    factors = Factor(np.float32(strengths[:, None, None] ** 0.5 * second.T))  # the mend that the message names
    result = jmmse.posterior(Gaussian(np.zeros(120, "float32"), Precision(factors)), identity, np.float32(y), noise=1.0)
    assert_answer(result, tuple(map(np.array, zip(*want, strict=True))), 0.02)


@pytest.mark.slow
def test_a_strong_penalty_is_rounded_about_its_mean():
    W, y = 5432.1 * np.diff(np.eye(60), 2, axis=1), 288 + np.sin(np.arange(60) / 20)
    means = np.repeat([[0.0], [288.0]], 60, 1)
    prior, *arguments = narrow((Gaussian(means, Precision(Factor(W))), np.eye(60), y), np.float32)
    post, info = jmmse.posterior(prior, *arguments, noise=0.01, check=False)
    assert_array_equal(info.status, [Status.ILL_CONDITIONED, 0])
    mean, _, log_evidence = information_form(means[1], W, np.eye(60), y, 0.01, 58)
    assert_allclose(post.mean[1], mean, atol=1e-4)
    assert_allclose(info.log_evidence[1], log_evidence, atol=0.02)


@each_form
def test_derivatives_along_changes_that_keep_the_rank(form):
    def moved(t):  # five columns of rank 4, so that the null space turns
        return (np.eye(6) + t * H.T @ H) @ D.T @ np.c_[np.eye(4), np.ones(4)]

    def ours(t):
        return sum(a.sum() for a in outputs(jmmse.posterior(Gaussian(MEAN, form(moved(t))), H, Y, noise=0.5)))

    want = slope(lambda t: sum(a.sum() for a in information_form(MEAN, moved(t), H, Y, 0.5, 4)))
    assert_allclose(jax.jit(jax.grad(ours))(0.0), want, rtol=1e-6)


def test_the_estimator_has_the_averaging_kernel_of_the_penalty():
    est = jmmse.estimator(Gaussian(MEAN, Precision(Factor(D.T))), H, noise=0.5)
    mean, C, _ = information_form(MEAN, D.T, H, Y, 0.5, 4)
    kernel = C @ H.T @ H / 0.5
    found = est(Y), est.error_cov, est.averaging_kernel, est.dof, est.bias(MEAN + np.arange(6) ** 2), est.information
    want = mean, C, kernel, np.trace(kernel), (kernel - np.eye(6)) @ np.arange(6) ** 2, np.inf
    chex.assert_trees_all_close(found, want, atol=1e-10)


@pytest.mark.slow
@each_form
def test_a_regular_precision_is_its_covariance_in_every_method(form):
    P, A = random_cov(RNG, 2, 3), draw(RNG, 5, 3)
    precision = form(np.linalg.cholesky(np.linalg.inv(P)))

    @jax.jit
    def described(g):
        return g.cov, g.std, g.factor, g.log_prob(Y[:3]), g.affine(A, noise=1.0).var, g.marginal([2, 0]).cov, g[1].var

    chex.assert_trees_all_close(*(described(Gaussian(MEAN[:3], cov)) for cov in (precision, P)), atol=1e-11)
    draws = Gaussian(np.zeros(3), precision).sample(jax.random.key(0), 50_000)
    assert_allclose(np.einsum("sbi,sbj->bij", draws, draws) / 50_000, P, atol=0.04)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(precision)), precision)


@pytest.mark.slow
def test_a_singular_prior_is_proper_in_what_it_penalises():
    W = np.pad(D.T, [(0, 1), (0, 1)]) + np.diag([0] * 6 + [2])[:, 2:]  # and one more coordinate, of variance 1 / 4
    g, x = Gaussian(np.zeros(7), Precision(Factor(W))), np.r_[MEAN, 1]
    assert_allclose(g.var, [np.inf] * 6 + [0.25])
    assert_allclose(g.affine(W.T).cov, np.eye(5), atol=1e-12)
    assert_allclose(2 * g.log_prob(x), np.linalg.slogdet(W.T @ W / (2 * np.pi))[1] - ((x @ W) ** 2).sum())
    assert_array_equal(np.isnan(g.sample(jax.random.key(0))), np.isinf(g.var))
    assert_allclose(g.cov, np.diag(g.var))
    assert_allclose(g.expand(()).log_prob(x), g.log_prob(x))


def test_variances_and_noise_are_simply_inverted():
    weights, R = np.array([2.0, 0, 4, np.inf]), random_cov(RNG, 4)
    assert_array_equal(Gaussian(Y, Precision(Diagonal(weights))).var, [0.5, np.inf, 0.25, 0])
    assert_array_equal(Gaussian([0.0], Precision(Isotropic([4.0, -1]))).var, [[0.25], [np.nan]])
    result = jmmse.posterior(
        Gaussian(MEAN, Precision(4)), H, Y, noise=Precision(np.pad(np.linalg.inv(R[:3, :3]), (0, 1)))
    )
    assert_answer(result, gain_form(MEAN, np.eye(6) / 4, H[:3], Y[:3], R[:3, :3]), 1e-10)


@pytest.mark.slow
def test_a_mixture_weighs_strengths_by_their_evidence_and_verify_agrees():
    W = np.array([0.3, 3])[:, None, None] * D.T
    prior = Mixture(np.zeros(2), Gaussian(MEAN, Precision(Factor(W))))
    post, _ = jmmse.posterior(prior, H, Y, noise=0.5)
    means, _, log_evidence = zip(*(information_form(MEAN, each, H, Y, 0.5, 4) for each in W), strict=True)
    assert_allclose(post.mean, special.softmax(log_evidence) @ means)
    assert_array_equal(jmmse.verify(post.mean + jnp.array([[0], [1e-3]]), prior, H, Y, noise=0.5).ok, [True, False])


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"Precision of cov must be a Factor of shape \(\.\.\., 6, r\)"):
        Gaussian(MEAN, Precision(Factor(D)))
    with pytest.raises(ValueError, match=r"a factor in jmmse\.Factor"):
        Precision(D)
    with pytest.raises(TypeError, match="the form that it was made from"):
        Precision(Precision(1.0))
