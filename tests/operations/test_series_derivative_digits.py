"""The digits of a hard series' derivatives, and of the left-out readings that come from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmmse import Diagonal, Factor, Gaussian, Status, kalman_filter, kalman_leave_one_out, kalman_smoother

f32 = np.float32


@pytest.mark.slow
def test_forward_mode_beside_nearly_parallel_exact_rows():
    """The rows determine each state, so the evidence is that of its steps, and no mean moves."""
    rng = np.random.default_rng(10)
    H = np.concatenate([np.ones((20, 6, 3, 1)), 1e4 + rng.normal(size=(20, 6, 3, 2))], -1)
    theta = rng.normal(size=(20, 6, 3)).cumsum(1)
    y = (H @ theta[..., None])[..., 0]

    def run(variance):
        model = dict(noise=0.0, transition=np.eye(3), process_noise=variance, check=False)
        states, info = kalman_smoother(Gaussian(np.zeros(3), 1.0), H, y, **model)
        return (info.log_evidence, states.mean), info.ok

    _, (slope, shift), ok = jax.jvp(run, (1.0,), (1.0,), has_aux=True)
    assert ok.mean() > 0.3
    assert_allclose(slope[ok], ((np.diff(theta, axis=1) ** 2 - 1) / 2).sum((1, 2))[ok], atol=0.02)
    assert_allclose(shift[ok], 0, atol=1e-3)


def test_the_gradient_in_a_vague_prior(implementation):
    def evidence(log_variance):
        model = dict(
            noise=1e-6, transition=f32([[0.8, 0.6], [-0.6, 0.8]]), process_noise=0.0, implementation=implementation
        )
        return kalman_filter(
            Gaussian(f32([0, 0]), jnp.exp(log_variance)), f32([[1, 0.3]]), np.zeros((50, 1), f32), **model
        )[1].log_evidence

    assert_allclose(jax.jit(jax.grad(evidence))(f32(np.log(1e12))), -1, rtol=1e-3)


def test_the_gradient_in_one_shock_that_two_precise_sensors_see(implementation):
    """They tell each shock, so in the log of its size the evidence has the slope Σ (shock² - 1)."""
    shocks, F = np.random.default_rng(13).normal(size=50), np.array([[0.3], [0.7]])
    y = f32(np.r_[0, shocks.cumsum()][:, None] * F.T)

    def evidence(size):
        model = dict(noise=1e-8, transition=np.eye(2, dtype=f32), process_noise=Factor(size * f32(F)))
        start = Gaussian(f32([0, 0]), 0.0)
        return kalman_filter(start, np.eye(2, dtype=f32), y, implementation=implementation, **model)[1].log_evidence

    differentiate = jax.jacfwd if implementation == "xla" else jax.grad
    assert_allclose(jax.jit(differentiate(evidence))(f32(1)), (shocks**2 - 1).sum(), atol=0.02)


@pytest.mark.parametrize("n, wrap", [(2, Diagonal), (9, Factor)])
def test_the_gradient_in_a_process_noise_beside_more_precise_sensors_than_states(n, wrap):
    """They tell each state of a random walk, so a shock's variance has the slope Σ (shock² - 1) / 2."""
    rng = np.random.default_rng(15)
    H, shocks = rng.normal(size=(n + 1, n)), rng.normal(size=(20, n))
    y = shocks.cumsum(0) @ H.T + 1e-9 * rng.normal(size=(20, n + 1))

    def evidence(variances):
        process_noise = wrap(variances if wrap is Diagonal else jnp.diag(variances**0.5))
        model = dict(noise=1e-18, transition=np.eye(n), process_noise=process_noise)
        return kalman_filter(Gaussian(np.zeros(n), 1.0), H, y, **model)[1].log_evidence

    assert_allclose(jax.jit(jax.grad(evidence))(np.ones(n)), (shocks[1:] ** 2 - 1).sum(0) / 2, atol=1e-4)


@pytest.mark.parametrize("together", [False, True])
def test_a_left_out_reading_beside_far_more_precise_ones(together):
    """Three sensors of one level: in turn, or at once with correlated noise."""
    sd = 10 ** np.random.default_rng(9).uniform(-5, 0, (300, 3))
    R = np.where(np.eye(3), 1, 0.9 * together) * sd[:, None] * sd[..., None]
    steps, m = (1, 3) if together else (3, 1)
    noise = f32(R[:, None]) if together else Diagonal(f32(sd[..., None] ** 2))
    model = dict(noise=noise, transition=f32([[1]]), process_noise=0.0)
    y = np.zeros((300, steps, m), f32)
    left_out, _ = kalman_leave_one_out(Gaussian(f32([0]), 1.0), np.ones((m, 1), f32), y, **model)
    assert_allclose(left_out.var.reshape(300, 3), 1 / np.linalg.inv(R + 1).diagonal(0, 1, 2), rtol=0.02)


def test_a_left_out_reading_is_refused_if_the_others_tell_it_to_within_its_rounding():
    """The state is known, so the filter has nothing to get wrong. Two sensors have nearly the same noise."""
    levels, R = np.array([[1.1], [1.1e3]]), 1e-6 * np.array([[1, 0.9999], [0.9999, 1]])
    y = levels[:, None] * [1, 1.7] + np.random.default_rng(14).multivariate_normal([0, 0], R, 5)
    arguments = Gaussian(f32(levels), 0.0), f32([[1], [1.7]]), f32(y)
    model = dict(noise=f32(R), transition=f32([[1]]), process_noise=0.0, check=False)
    left_out, info = kalman_leave_one_out(*arguments, **model)
    assert kalman_filter(*arguments, **model)[1].ok.all() and info.status.tolist() == [0, Status.IMPRECISE_Y]
    expected = 1.1 * np.array([1, 1.7]) + 0.9999 * (y[0] - 1.1 * np.array([1, 1.7]))[:, ::-1]
    assert (abs(left_out.mean[0] - expected) < 0.5 * left_out.std[0]).all()


@pytest.mark.parametrize("offset, variance", [(3e3, 1.0), (0.0, 1e9)])
def test_the_gradient_of_a_variance_that_the_rows_shrink_far(offset, variance):
    """A regression on an offset column, or from a vague start. The last covariance is C = (I / P + HᵀH)⁻¹."""
    H = f32(np.c_[np.ones(20), offset + np.random.default_rng(10).normal(size=(20, 2))])

    def last_variances(P):
        model = dict(noise=1.0, transition=np.eye(3, dtype=f32), process_noise=0.0)
        return kalman_filter(Gaussian(np.zeros(3, f32), P), H[:, None], np.zeros((20, 1), f32), **model)[0].var[-1]

    C = np.linalg.inv(np.eye(3) / variance + np.float64(H).T @ H)
    slopes = variance * jax.jit(jax.jacrev(last_variances))(f32(variance))
    assert_allclose(slopes / np.diag(C), np.diag(C @ C) / np.diag(C) / variance, atol=1e-3)
