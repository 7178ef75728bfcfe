"""A dense covariance that serves many data meets them in one pass, with the answers and the verdicts of each alone."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_answer, draw, gain_form, narrow, outputs, random_cov

import jmmse
from jmmse import Gaussian, Status

COUNT, GIVEN, REST = 300, [3, 0, 2], np.array([1, 4])


def conditioned(mean, C, y, **options):
    return jmmse.condition(Gaussian(mean, C), GIVEN, y, noise=0.5, **options)


def by_formula(mean, C, y, rows=slice(None), xp=np):
    H = np.eye(5)[GIVEN][rows]
    mean, cov, log_evidence = gain_form(mean, C, H, y[:, rows], 0.5 * np.eye(len(H)), xp)
    return mean[:, REST], xp.broadcast_to(cov[..., REST, :][..., REST], (len(y), 2, 2)), log_evidence


def kernel(n, length, nugget):
    x = np.linspace(0, 1, n)
    return np.exp(-((x[:, None] - x) ** 2) / length**2) + nugget * np.eye(n)


@pytest.mark.parametrize("complex_", [False, True])
def test_condition_with_a_gap_and_an_invalid_value(complex_):
    rng = np.random.default_rng(0)
    mean, y = (draw(rng, *shape, complex_=complex_) for shape in [(5,), (COUNT, 3)])
    C, mask = random_cov(rng, 5, complex_=complex_), np.array([True, False, True])
    want = by_formula(mean, C, y, mask)
    y[:, 1], y[0, 0] = np.nan, np.inf
    result = conditioned(mean, C, y, mask=mask, check=False)
    assert_array_equal(result[1].status, [Status.INVALID_Y] + [0] * (COUNT - 1))
    for got, each in zip(outputs(result), want, strict=True):
        assert np.isnan(got[0]).all()
        assert_allclose(got[1:], each[1:], atol=1e-11)


@pytest.mark.slow
def test_derivatives_of_a_conditional_and_a_density_leave_out_an_invalid_value():
    rng = np.random.default_rng(1)
    mean, C, y = draw(rng, 5), random_cov(rng, 5), draw(rng, COUNT, 3)

    def ours(mean, C, y):
        y = y.at[0, 0].add(jnp.nan)
        log_prob = Gaussian(mean[:3], C[:3, :3]).log_prob(y)
        return sum(jnp.sin(a[1:]).sum() for a in (*outputs(conditioned(mean, C, y)), log_prob))

    def textbook(mean, C, y):
        C = (C + C.T) / 2
        log_prob = jax.scipy.stats.multivariate_normal.logpdf(y, mean[:3], C[:3, :3])
        return sum(jnp.sin(a[1:]).sum() for a in (*by_formula(mean, C, y, xp=jnp), log_prob))

    def derivatives(loss, real):
        args = jax.tree.map(jnp.asarray, narrow((mean, C, y), real))
        return jax.jit(lambda *args: (jax.grad(loss, (0, 1, 2))(*args), jax.jvp(loss, args, args)))(*args)

    chex.assert_trees_all_close(derivatives(ours, np.float32), derivatives(textbook, float), atol=2e-3)


@pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])
def test_dense_noise_over_more_rows_than_a_block_of_the_kernel_sums(implementation):
    rng = np.random.default_rng(2)
    H, y, R, mask = draw(rng, 270, 2), draw(rng, 20, 270), kernel(270, 0.02, 0.1), np.arange(270) != 5
    want = gain_form(np.ones(2), np.eye(2), H[mask], y[:, mask], R[mask][:, mask])
    y[:, 5] = np.nan

    def solved(y):
        return jmmse.posterior(Gaussian(np.ones(2), 1.0), H, y, noise=R, mask=mask, implementation=implementation)

    assert_answer(solved(y), (want[0], np.broadcast_to(want[1], (20, 2, 2)), want[2]), 1e-9)
    assert_allclose(jax.jit(lambda y: solved(y)[0].mean)(y), want[0], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("nugget", [1e-1, 1e-3, 1e-4])
def test_in_float32_each_has_the_verdict_that_it_has_alone(nugget):
    rng, n = np.random.default_rng(3), 12
    C, H = kernel(n, 0.3, nugget), np.vander(np.linspace(0, 1, n), 2)
    y = np.logspace(0, 6, COUNT)[:, None] * draw(rng, COUNT, n) @ np.linalg.cholesky(C).T

    @jax.jit
    def run(C, H, y):
        joint = Gaussian(jnp.zeros(n, y.dtype), C)
        rest, _ = jmmse.condition(joint, slice(0, n, 2), y[:, ::2])
        post, _ = jmmse.posterior(Gaussian(jnp.zeros(2, y.dtype), 1.0), H, y, noise=C)
        return (rest.mean, post.mean, joint.log_prob(y)), (rest.std, post.std, 0.1 + 0.01 * abs(joint.log_prob(y)))

    shared, alone = (run(*narrow((each, H, y), np.float32))[0] for each in (C, np.tile(C, (COUNT, 1, 1))))
    for got, own, true, scale in zip(shared, alone, *run(C, H, y), strict=True):
        assert_array_equal(np.isnan(got), np.isnan(own))
        assert np.nanmax(abs(got - true) / scale) < 0.5
    assert np.isnan(shared[0][-1]).all() and not np.isnan(shared[0][0]).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense noise", "log_prob"])
def test_no_copy_is_made_of_the_data(name):
    def run(C, y):
        if name == "log_prob":
            return Gaussian(jnp.zeros(64), C).log_prob(y)
        return jmmse.posterior(Gaussian(jnp.zeros(2), 1.0), C[:, :2], y, noise=C)[1].log_evidence

    y = jax.ShapeDtypeStruct((200_000, 64), float)
    assert jax.jit(run).lower(np.eye(64), y).compile().memory_analysis().temp_size_in_bytes < 8 * y.size / 2
