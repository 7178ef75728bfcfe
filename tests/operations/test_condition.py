"""A joint Gaussian given some of its coordinates."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_answer, dagger, draw, gain_form, narrow, outputs, random_cov
from scipy import special

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Status

INDEX = [3, 0, 2]


def joints(seed, complex_=False):
    rng = np.random.default_rng(seed)
    mean, values = (draw(rng, 4, size, complex_=complex_) for size in (5, 3))
    return mean, random_cov(rng, 4, 5, complex_=complex_), values


def schur(mean, C, values, R=0.0, index=INDEX, xp=np):
    rest = np.setdiff1d(range(5), index)
    mean, cov, log_evidence = gain_form(mean, C, np.eye(5)[list(index)], values, R, xp)
    return mean[..., rest], cov[..., rest, :][..., rest], log_evidence


def conditioned(mean, C, values, **options):
    return jmmse.condition(Gaussian(mean, C), INDEX, values, **options)


@given(st.permutations(range(5)), st.integers(0, 99))
def test_any_coordinates_in_any_order(order, seed):
    mean, C, values = joints(seed)
    assert_answer(jmmse.condition(Gaussian(mean, C), order[:3], values), schur(mean, C, values, index=order[:3]), 1e-12)


def test_complex_float32_with_noise_and_a_mask_over_padding():
    mean, C, values = joints(1, complex_=True)
    r, mask = np.array([0.5, 0.0, 2.0]), np.array([[1, 1, 1], [1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)
    answers = [
        schur(mean[i], C[i], values[i, seen], np.diag(r[seen]), np.array(INDEX)[seen]) for i, seen in enumerate(mask)
    ]
    kept = [np.isin(np.setdiff1d(range(5), np.array(INDEX)[seen]), [1, 4]) for seen in mask]
    want = zip(*((m[k], c[k][:, k], e) for (m, c, e), k in zip(answers, kept, strict=True)), strict=True)
    values[~mask] = mean[1, 0] = C[1, 0] = C[1, :, 0] = np.nan
    mean, C, values, r = narrow((mean, C, values, r), np.float32)
    result = conditioned(mean, C, np.ma.array(values, mask=~mask), noise=Diagonal(r))
    assert result[0].mean.dtype == np.complex64
    assert_answer(result, tuple(map(np.array, want)), 2e-5)


def test_a_factor_joint_and_dense_noise(implementation):
    mean, _, values = joints(2)
    F, R = draw(np.random.default_rng(2), 4, 5, 2), random_cov(np.random.default_rng(3), 3)
    result = conditioned(mean, Factor(F), values, noise=R, implementation=implementation)
    assert_answer(result, schur(mean, F @ F.mT, values, R), 1e-11)


def mixed_batch():
    """A regular joint, a singular one, a bad value, and one that is no covariance."""
    mean, C, values = joints(4)
    F = draw(np.random.default_rng(5), 5, 4)
    C[1], C[3, 1, 1], values[2, 0] = F @ F.T, -1, np.nan
    return mean, C, values


def test_singular_and_failed_problems_cost_the_others_nothing():
    mean, C, values = mixed_batch()
    result = conditioned(mean, C, values, check=False)
    assert_array_equal(result[1].status, [0, 0, Status.INVALID_Y, Status.INVALID_PRIOR])
    clean = outputs(conditioned(*joints(4)))
    for got, want, alone in zip(outputs(result), schur(mean[:2], C[:2], values[:2]), clean, strict=True):
        assert_allclose(got[:2], want, atol=1e-11)
        assert_array_equal(got[0], alone[0])
        assert np.isnan(got[2:]).all()
    with pytest.raises(jmmse.EstimationError, match=r"2 of 4.*index 2.*mask=np.isfinite\(values\)"):
        conditioned(mean, C, values)


def test_gradients_on_both_routes_beside_failures():
    def loss(solve, mean, C, values, r):
        return sum(jnp.sin(a[:2]).sum() for a in solve(mean, (C + C.mT) / 2, values, r))

    def ours(mean, C, values, r):
        return outputs(conditioned(mean, C, values, noise=r))

    def plain(mean, C, values, r):
        return schur(mean[:2], C[:2], values[:2], r * np.eye(3), xp=jnp)

    got, want = (jax.jit(jax.grad(lambda args, f=f: loss(f, *args)))((*mixed_batch(), 0.0)) for f in (ours, plain))
    chex.assert_trees_all_close(got, want, atol=1e-9)


@pytest.mark.slow
def test_second_derivatives_in_the_joint_and_the_noise():
    def loss(solve, logs, mean, C, values):
        scale, noise = jnp.exp(logs)
        return sum(jnp.sin(a).sum() for a in solve(mean, scale * C, values, noise))

    def ours(mean, C, values, r):
        return outputs(conditioned(mean, C, values, noise=r))

    def plain(mean, C, values, r):
        return schur(mean, C, values, r * np.eye(3), xp=jnp)

    got, want = (jax.jit(jax.hessian(partial(loss, f))) for f in (ours, plain))
    for batch, noise in (joints(5), 0.3), (mixed_batch(), 1e-15):  # the second needs the fallback
        args = np.log([1.5, noise]), *(a[:2] for a in batch)
        assert_allclose(got(*args), want(*args), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("trend", [None, np.ones((5, 1))], ids=["no trend", "level"])
def test_a_loss_that_uses_invalid_values_has_no_gradient(trend):
    mean, C, values = joints(5)
    values[1, 0] = np.nan

    def loss(C, used):
        return (conditioned(mean, C, values, noise=0.1, trend=trend)[0].mean[:, 0] * used).sum()

    gradient = jax.jit(jax.grad(loss))
    assert_array_equal(np.isnan(gradient(C, np.ones(4))).any((1, 2)), [False, True, False, False])
    assert np.isfinite(gradient(C, np.array([1.0, 0, 1, 1]))).all()


def test_a_site_listed_twice_must_agree_with_itself():
    mean, C, values = joints(6)
    twice = [0, 1, 0, 3, 4]
    mean, C = mean[:, twice], C[:, twice][..., twice]
    values[:2, 2] = values[:2, 1]
    rest, info = conditioned(mean, C, values, check=False)
    assert_array_equal(info.status, [0, 0, Status.CONTRADICTORY, Status.CONTRADICTORY])
    assert_allclose(rest.mean[:2], schur(mean, C, values[:, :2], index=[3, 0])[0][:2, ::2])


def test_noise_is_not_lost_in_a_vague_joint_and_negative_noise_fails():
    C, r = np.float32([1e5, 2**40, 1])[:, None, None] * np.ones((3, 3), "float32"), np.float32([1.1, 1.1, -0.01])
    C[2] += np.eye(3)
    joint = Gaussian(np.zeros(3, "float32"), C)
    rest, info = jmmse.condition(joint, slice(2), np.float32([1, 2]), noise=jmmse.Isotropic(r), check=False)
    assert_allclose([rest.mean[:2, 0], rest.var[:2, 0]], [[1.5, 1.5], [0.55, 0.55]], rtol=1e-4)
    assert info.status[2] == Status.INVALID_NOISE


def test_traced_indices_under_vmap_factor_a_shared_joint_once():
    mean, C, values = joints(7)

    def one(index):
        return jax.vmap(lambda v: jmmse.condition(Gaussian(mean[0], C[0]), index, v)[0]._cov, out_axes=None)(values)

    jax.eval_shape(one, np.array(INDEX))  # raises if the covariance is mapped
    run = jax.jit(lambda index: jmmse.condition(Gaussian(mean[0], C[0]), index, values))
    assert_answer(run(np.array(INDEX)), schur(mean[0], C[0], values), 1e-12)
    assert_array_equal(run(np.array([3, 0, 3]))[1].status, Status.INVALID_H)


def universal_kriging(mean, C, values, F, r, xp=np):
    """One problem, from the kriging system, whose inverse and determinant also give the evidence."""
    given, rest, q = np.array(INDEX), np.array([1, 4]), F.shape[-1]
    system = xp.block([[C[given][:, given] + r * np.eye(3), F[given]], [dagger(F[given]), np.zeros((q, q))]])
    right, e = xp.vstack([C[given][:, rest], dagger(F[rest])]), xp.pad(values - mean[given], (0, q))
    weights, power = dagger(xp.linalg.solve(system, right)), 1 if xp.iscomplexobj(C) else 0.5
    exponent = (e.conj() @ xp.linalg.solve(system, e)).real + xp.linalg.slogdet(system)[1]
    return (
        mean[rest] + weights @ e,
        C[rest][:, rest] - weights @ right,
        -power * (exponent + (3 - q) * np.log(np.pi / power)),
    )


@pytest.mark.parametrize("form", ["dense", "factor", "precision", "diagonal"])
def test_a_trend_under_a_joint_of_any_form(form):
    (mean, C, values), F = joints(8, complex_=True), draw(np.random.default_rng(8), 4, 5, 2, complex_=True)
    C = C * np.eye(5) if form == "diagonal" else C
    forms = {"factor": Factor(np.linalg.cholesky(C)), "precision": jmmse.Precision(np.linalg.inv(C))}
    cov = (forms | {"dense": C, "diagonal": Diagonal(C.diagonal(0, 1, 2).real)})[form]
    result = conditioned(mean, cov, values, trend=F, noise=0.3)
    want = zip(*(universal_kriging(*each, 0.3) for each in zip(mean, C, values, F, strict=True)), strict=True)
    assert_answer(result, tuple(map(np.array, want)), 1e-10)
    assert_array_equal(result[1].residual_dof, 1)


@pytest.mark.slow
def test_a_trend_beside_failures_with_gradients():
    (mean, C, values), F = mixed_batch(), np.c_[np.ones(5), np.arange(5.0) ** 2]

    def ours(C, F):
        return sum(jnp.sin(a[:2]).sum() for a in outputs(conditioned(mean, (C + C.mT) / 2, values, trend=F)))

    def plain(C, F):
        each = (universal_kriging(mean[i], (C[i] + C[i].T) / 2, values[i], F, 0, jnp) for i in range(2))
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(list(each)))

    chex.assert_trees_all_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(C, F) for f in (ours, plain)), atol=1e-9)


def test_ordinary_kriging_in_float32_and_what_leaves_a_trend_open():
    (mean, C, values), F = joints(9), np.ones((4, 5, 1))
    values, mask, F[3, 1] = values + 1000, np.arange(3) < np.array([[3], [1], [0], [3]]), np.nan
    arguments = narrow((0 * mean, C, values), np.float32)
    rest, info = conditioned(*arguments, trend=np.float32(F), mask=mask, check=False)
    assert_array_equal(info.status, [0, 0, Status.UNDETERMINED, Status.INVALID_H])
    assert_allclose(
        [rest.mean[0], rest.mean[1]],
        [universal_kriging(0 * mean[0], C[0], values[0], F[0], 0)[0], [values[1, 0]] * 2],
        rtol=1e-6,
    )
    with pytest.raises(jmmse.EstimationError, match="Drop columns of trend"):
        conditioned(*arguments, trend=np.float32(F), mask=mask)
    with pytest.raises(ValueError, match=r"trend must have shape \(\.\.\., 5, q\)"):
        conditioned(*arguments, trend=np.ones((3, 1)))


def test_a_singular_precision_interpolates():
    walk = Gaussian(np.zeros(5), jmmse.Precision(Factor(np.diff(np.eye(5), axis=0).T)))
    rest, _ = jmmse.condition(walk, [0, 4], [1.0, 9.0])
    assert_allclose([rest.mean, rest.var], [[3, 5, 7], [0.75, 1, 0.75]])  # a Brownian bridge


@pytest.mark.parametrize("trend", [None, np.ones((5, 1))], ids=["no trend", "level"])
def test_a_mixture_is_conditioned_a_component_at_a_time(trend):
    mean, C, values = joints(10)
    rest, info = jmmse.condition(jmmse.Mixture(np.arange(4.0), Gaussian(mean, C)), INDEX, values[:2], trend=trend)
    F = np.zeros((5, 0)) if trend is None else trend
    means, covs, log_evidence = map(
        np.array, zip(*(universal_kriging(*g, values[1], F, 0) for g in zip(mean, C, strict=True)), strict=True)
    )
    joint = special.log_softmax(np.arange(4.0)) + log_evidence
    found = rest[1].components.mean, rest[1].components.cov, rest[1].log_weights, info.log_evidence[1]
    chex.assert_trees_all_close(found, (means, covs, special.log_softmax(joint), special.logsumexp(joint)), atol=1e-11)


@pytest.mark.parametrize(
    ("indices", "count", "error", "message"),
    [
        ([1, 1], 2, ValueError, "coordinate 1 is repeated"),
        ([0, 5], 2, ValueError, "5, which is out of range for 5"),
        ([0.0, 1.0], 2, TypeError, "integers"),
        ([[0, 1]], 2, ValueError, "vmap"),
        (range(5), 5, ValueError, "log_prob"),
        ([0, 1], 3, ValueError, "values must have shape.*indices has 2"),
    ],
)
def test_misuse_is_named(indices, count, error, message):
    with pytest.raises(error, match=message):
        jmmse.condition(Gaussian(np.zeros(5), 1.0), indices, np.zeros(count))
