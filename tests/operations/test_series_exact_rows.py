"""What status OK means for a series whose exact readings leave a state no variance."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from series_reference import LEVEL, TREND, constant_state

from jmmse import Diagonal, Factor, Gaussian, Status, kalman_filter, kalman_smoother

f32 = np.float32


@pytest.mark.parametrize("real", [f32, np.float64])
@pytest.mark.parametrize("run", [kalman_filter, kalman_smoother])
def test_a_variance_may_die_away(run, real):
    """ARIMA seen exactly, on a walk, on a constant and on zeros, for long enough that the variances underflow."""
    y = np.random.default_rng(2).normal(size=(3, 3000, 1)).cumsum(1) * [[[1]], [[0]], [[0]]] + [[[50]], [[50]], [[0]]]
    A, F = real([[1, 1, 0], [0, 0.6, 1], [0, 0, 0]]), real([[0], [1], [0.4]])
    prior = Gaussian(np.zeros(3, real), Diagonal(real([np.inf, 1, 1])))
    states, info = run(prior, real([[1, 1, 0]]), real(y), noise=0.0, transition=A, process_noise=F @ F.T)
    assert_allclose(states.mean[..., :2].sum(-1), y[..., 0], atol=1e-4)
    assert (states.var[:, -1] < 1e-6).all() and np.isfinite(info.log_evidence).all()


def test_exact_readings_are_rounded_like_any_others(implementation):
    """A trend on 0 and on 1e6. Then a moving average from a known start, which is invertible or not."""
    w = np.r_[0, np.random.default_rng(3).normal(size=79)]
    y = [offset + 0.01 * np.arange(80) for offset in (0, 1e6)] + [w + k * np.r_[0, w[:-1]] for k in (0.8, 1.2)]
    A, F = [TREND] * 2 + [np.eye(2, k=1)] * 2, [np.diag([1e-3, 1e-4])] * 2 + [[[1, 0], [k, 0]] for k in (0.8, 1.2)]
    model = dict(noise=0.0, transition=f32(A)[:, None], process_noise=Factor(f32(F)[:, None]), check=False)
    prior = Gaussian(f32([0, 0]), Diagonal(f32([[np.inf], [np.inf], [0], [0]]) * np.ones(2, f32)))

    def run(y):
        states, info = kalman_filter(prior, LEVEL, y, implementation=implementation, **model)
        return states.mean[::2, -1, 1], info.status

    for last, status in run(f32(y)[..., None]), jax.jit(run)(f32(y)[..., None]):  # the second reads no variance
        assert status.tolist() == [0, Status.ILL_CONDITIONED] * 2
        assert_allclose(last, [0.01, 0.8 * w[-1]], rtol=1e-4)


@pytest.mark.parametrize("prior_var", [4.0, 1e8, np.inf])
def test_nearly_dependent_exact_rows_leave_a_coordinate_its_own_digits(implementation, prior_var):
    rng = np.random.default_rng(4)
    H = np.stack([np.ones((60, 2)), np.geomspace(1, 3000, 60)[:, None] + rng.normal(size=(60, 2))], -1)[:, :, None]
    mean, _, ok = constant_state(Gaussian(f32([0, 0]), f32(prior_var)), H, H @ [1.1, 2.3], 0.0, implementation)
    assert ok[:15].all()
    assert_allclose(mean[ok], np.broadcast_to([1.1, 2.3], (ok.sum(), 2)), rtol=2**-8)


def test_exact_rows_of_one_step_may_be_rounded_in_opposite_ways(implementation):
    """Two readings at each step soon determine a wandering intercept and two constants. One column is far from 0."""
    rng, offsets = np.random.default_rng(9), np.geomspace(30, 3000, 4000)[:, None, None, None] * [1, 0]
    H = np.concatenate([np.ones((4000, 10, 2, 1)), offsets + rng.normal(size=(4000, 10, 2, 2))], -1)
    theta = 1 + (rng.normal(size=(4000, 10, 3)) * [1, 0, 0]).cumsum(1)
    y, shocks = (H @ theta[..., None])[..., 0], Diagonal(f32([1, 0, 0]))
    model = dict(noise=0.0, transition=np.eye(3, dtype=f32), process_noise=shocks, implementation=implementation)
    states, info = kalman_filter(Gaussian(f32([0, 0, 0]), 1e10), f32(H), f32(y), check=False, **model)
    errors = abs(states.mean[:, -1] - theta[:, -1]) / abs(theta).max((1, 2))[:, None]
    assert info.ok[:400].mean() > 0.5 and errors[info.ok].max() < 2**-7


def test_exact_rows_may_be_rounded_in_any_way(implementation):
    """Two readings at each step soon determine a wandering intercept and three constants, on columns far from 0."""
    rng, size = np.random.default_rng(9), 6000
    offsets = np.geomspace(10, 1000, size)[:, None, None, None] * [1, 1, 0]
    H = np.concatenate([np.ones((size, 6, 2, 1)), offsets + rng.normal(size=(size, 6, 2, 3))], -1)
    theta = 1 + (rng.normal(size=(size, 6, 4)) * np.eye(1, 4)).cumsum(1)
    y, shocks = (H @ theta[..., None])[..., 0], Diagonal(np.eye(4, dtype=f32)[0])
    model = dict(noise=0.0, transition=np.eye(4, dtype=f32), process_noise=shocks, implementation=implementation)
    states, info = kalman_filter(Gaussian(np.zeros(4, f32), 1e10), f32(H), f32(y), check=False, **model)
    errors = abs(states.mean[:, -1] - theta[:, -1]) / abs(theta).max((1, 2))[:, None]
    assert info.ok[:600].mean() > 0.5 and errors[info.ok].max() < 2**-8


def test_the_mean_of_an_open_coordinate_excuses_no_later_error(implementation):
    """The first of two exact rows reads a moving average that is not invertible, so errors grow by 1.8 at each step.

    The first state starts at 1e6. While they are open, the others' means are of that size too.
    """
    H, w, steps = np.array([[0.9, 0.5, -1.1], [-0.2, 0.4, -0.4]]), np.sin(np.arange(40.0)), np.arange(4, 40)
    theta, seen = np.c_[np.r_[1e6, w[:-1]], w, 0 * w], np.dstack([np.arange(40) < steps[:, None]] * 2)
    model = dict(noise=0.0, transition=np.eye(3, k=1, dtype=f32), process_noise=Diagonal(f32([0, 1, 0])), mask=seen)
    start = Gaussian(f32([0, 0, 0]), np.inf)
    states, info = kalman_filter(start, f32(H), f32(theta @ H.T), check=False, implementation=implementation, **model)
    errors = abs(states.mean[np.arange(len(steps)), steps - 1] - theta[steps - 1])
    assert info.ok[:3].all() and errors[info.ok].max() < 2**-8


def test_a_start_that_only_the_smoother_determines_has_digits_of_its_own(implementation):
    """The second state passes to the first, and is then 0 for good."""
    model = dict(noise=0.0, transition=np.eye(2, k=1), process_noise=0.0, implementation=implementation)
    states, _ = kalman_smoother(Gaussian(np.zeros(2), np.inf), [[0.3, 0.7]], [[1.1], [0.4], [0.0]], **model)
    assert_allclose(states.mean[0], np.linalg.solve([[0.3, 0.7], [0, 0.3]], [1.1, 0.4]))


def test_a_season_with_a_known_zero_is_not_refused_for_its_residue(implementation):
    """With no process noise, the zero comes round as the residue of a sum, and so does its variance."""
    A, size = np.vstack([-np.ones(5), np.eye(4, 5)]), 40
    rng = np.random.default_rng(15)
    start = Gaussian(np.zeros(5), Diagonal(rng.uniform(1, 9, (size, 5)) * [1, 0, 1, 0, 1]))
    model = dict(noise=0.01, transition=A, process_noise=0.0, implementation=implementation)
    y = np.tile(rng.normal(size=(size, 6, 1)) * 3, (1, 20, 1))
    assert kalman_filter(start, np.eye(1, 5), y, check=False, **model)[1].ok.all()
