"""What the rounding of a dense covariance may hide from a series."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from series_reference import LEVEL, TREND, constant_state

from jmmse import Factor, Gaussian, Status, kalman_filter

f32 = np.float32


def test_a_dense_prior_that_rounding_made_singular_is_refused():
    F = np.c_[np.full(2, 1e4), np.eye(2)]
    y, model = np.zeros((5, 1), f32), dict(noise=1.0, transition=np.eye(2, dtype=f32), process_noise=0.0, check=False)
    _, info = kalman_filter(Gaussian(f32([0, 0]), f32(F @ F.T)), f32([[1, 0]]), y, **model)
    assert info.status == Status.IMPRECISE_COVARIANCE
    states, _ = kalman_filter(Gaussian(f32([0, 0]), Factor(f32(F))), f32([[1, 0]]), y, **model)
    assert_allclose(states.var[-1], [0.2, 2.2], rtol=1e-3)


def test_a_dense_prior_is_singular_although_no_pivot_shows_it(implementation):
    """Two coordinates nearly repeat each other, and their difference determines the third."""
    F = np.random.default_rng(6).normal(size=(200, 3, 2))
    F[:, 1] = F[:, 0] + 0.02 * F[:, 1]
    noise, y = 1e-9, np.zeros((1, 2))
    _, std, ok = constant_state(Gaussian(f32([0, 0, 0]), f32(F @ F.mT)), np.eye(2, 3), y, noise, implementation)
    cov = F @ np.linalg.inv(np.eye(2) + F[:, :2].mT @ F[:, :2] / noise) @ F.mT
    assert_allclose(std[ok], np.sqrt(np.diagonal(cov, axis1=1, axis2=2))[ok], rtol=0.1)
    assert constant_state(Gaussian(f32([0, 0, 0]), f32(F @ F.mT)), np.eye(2, 3), y, 0.1, implementation)[2].all()


def test_a_flat_start_is_determined_beside_a_far_more_precise_sensor_with_correlated_noise(implementation):
    """Decorrelation adds 1e6 times its row to the others. Three rows determine the state as H⁻¹y."""
    H, sd = np.random.default_rng(16).normal(size=(100, 1, 3, 3)) + 5 * np.eye(3), np.array([1e-6, 1, 1])
    R = np.where(np.eye(3), 1, 0.9) * np.outer(sd, sd)
    flat, inverse = Gaussian(f32([0, 0, 0]), np.inf), np.linalg.inv(H[:, 0])
    _, std, ok = constant_state(flat, H, np.zeros((1, 3)), f32(R), implementation)
    assert ok.all()
    assert_allclose(std, np.sqrt(np.diagonal(inverse @ R @ inverse.mT, axis1=1, axis2=2)), rtol=0.05)


def test_data_that_take_away_a_variance_which_rounding_made_are_refused(implementation):
    """The same prior, so vague that its rounding alone has more variance than the readings leave."""
    F = np.random.default_rng(6).normal(size=(200, 3, 2))
    F[:, 1] = F[:, 0] + 0.05 * F[:, 1]
    prior = Gaussian(f32([0, 0, 0]), f32(1e10 * F @ F.mT))
    assert not constant_state(prior, np.eye(3), np.zeros((1, 3)), 1.0, implementation)[2].any()


@pytest.mark.parametrize("first", [0, 1e4])
def test_exact_readings_heed_what_a_dense_process_noise_may_hide(implementation, first):
    """They see two shocks whole, and would leave of a third, which rounding hides, all the variance that there is.

    The rounding of a large `first` reading exceeds that standard deviation, but is soon forgotten.
    """
    shocks = np.random.default_rng(7).normal(size=(3, 3)) * [1, 1, 1e-4]
    y, start = np.outer(0.5 ** np.arange(20), [first, 0]), Gaussian(f32([first, 0, 0]), 0.0)

    def run(process_noise):
        model = dict(noise=0.0, transition=f32(np.eye(3) / 2), process_noise=process_noise, check=False)
        return kalman_filter(start, f32(np.eye(2, 3)), f32(y), implementation=implementation, **model)

    assert run(f32(shocks @ shocks.T))[1].status == Status.IMPRECISE_COVARIANCE
    unseen_sd = np.linalg.cholesky(shocks @ shocks.T)[2, 2]
    assert_allclose(run(Factor(f32(shocks)))[0].std[1], [0, 0, unseen_sd], rtol=0.01)


def test_what_a_dense_process_noise_may_hide_adds_up_as_a_noise(implementation):
    """Three shares wander but keep their sum. Errors that all went one way would soon outgrow the filter's sd."""
    Q, y = (np.eye(3) - 1 / 3) / 100, np.zeros((5000, 2), f32)
    model = dict(noise=0.01, transition=np.eye(3, dtype=f32), process_noise=f32(Q), implementation=implementation)
    states, _ = kalman_filter(Gaussian(f32([0, 0, 0]), 0.0), f32(np.eye(2, 3)), y, **model)
    assert_allclose(states.var[-1, 2], states.cov[-1, :2, :2].sum(), rtol=1e-4)


def test_the_evidence_is_nan_if_it_hangs_on_what_a_dense_process_noise_hides(implementation):
    """Two exact sensors see one shock, and perhaps a far smaller one. A true repeat hides nothing."""
    shock, y = f32([[1], [0.3]]), np.arange(5, dtype=f32)[:, None]
    H = f32([np.eye(2), [[1, 0], [1, 0]]])[:, None]
    model = dict(noise=0.0, transition=np.eye(2, dtype=f32), process_noise=shock @ shock.T)
    y = (H @ (y * shock.T)[..., None])[..., 0]
    states, info = kalman_filter(Gaussian(f32([0, 0]), 0.0), H, y, implementation=implementation, **model)
    assert_allclose(states.mean[:, -1], [[4, 1.2]] * 2, rtol=1e-5)
    assert_allclose(info.log_evidence, [np.nan, -2 * (1 + np.log(2 * np.pi))], rtol=1e-5)


def test_a_process_noise_is_judged_beside_the_state(implementation):
    Q = f32([[[-1e-9, 1e-7], [1e-7, 1e-3]], [[0, 0], [0, 1e-3]], [[-1e-2, 0], [0, 1e-3]], [[1, 0.5], [0, 1]]])
    model = dict(noise=1.0, transition=TREND, process_noise=Q[:, None], check=False, implementation=implementation)
    states, info = kalman_filter(Gaussian(f32([0, 0]), 1.0), LEVEL, f32([[1], [3], [4]]), **model)
    assert info.status.tolist() == [0, 0, *[Status.INVALID_PROCESS_NOISE] * 2]
    assert_allclose(states.cov[0], states.cov[1], rtol=1e-5)
