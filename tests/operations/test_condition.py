"""A joint Gaussian given some of its coordinates."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_answer, draw, gain_form, narrow, outputs, random_cov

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


def test_a_site_listed_twice_must_agree_with_itself():
    mean, C, values = joints(6)
    twice = [0, 1, 0, 3, 4]
    mean, C = mean[:, twice], C[:, twice][..., twice]
    values[:2, 2] = values[:2, 1]
    rest, info = conditioned(mean, C, values, check=False)
    assert_array_equal(info.status, [0, 0, Status.CONTRADICTORY, Status.CONTRADICTORY])
    assert_allclose(rest.mean[:2], schur(mean, C, values[:, :2], index=[3, 0])[0][:2, ::2])


def test_noise_is_not_lost_in_a_vague_joint_and_negative_noise_fails():
    C, r = np.float32([1e5, 1e12, 1])[:, None, None] * np.ones((3, 3), "float32"), np.float32([1.1, 1.1, -0.01])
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
