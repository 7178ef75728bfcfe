"""What status OK means for a series, against the textbook in 300 digits."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from series_reference import hard_series, precise

from jmmse import Diagonal, Factor, Gaussian, Status, kalman_filter, kalman_smoother

f32 = np.float32


def as_held(a):
    return a.astype(f32).astype(a.dtype)


def run_batch(run, cases, real, implementation):
    *numbers, seen = (np.stack(a) for a in zip(*cases, strict=True))
    mean, variances, H, y, r, A, F = (a.astype(real) for a in numbers)
    model = dict(noise=Diagonal(r[:, None]), transition=A[:, None], process_noise=Factor(F[:, None]), mask=seen)
    return run(Gaussian(mean, Diagonal(variances)), H, y, check=False, implementation=implementation, **model)


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_an_answer_in_float32_is_right_for_the_numbers_that_were_meant(count):
    cases = [hard_series(np.random.default_rng(seed)) for seed in range(count)]
    # Exact rows are taken at their word, so a series that has any may also be right for what float32 holds of it.
    readings = [[case] if case[4].all() else [case, jax.tree.map(as_held, case)] for case in cases]
    answers = [[precise(*case) for case in each] for each in readings]

    def is_right(got_mean, got_sd, case, mean, var):
        # The reference takes the last bit of a float64 for information, and exact rows need only be nearly right.
        sd = np.sqrt(var)
        judged = np.isfinite(got_sd) & (sd > 1e-5 * abs(mean) * (case[4][0] == 0) + 1e-15)
        carried = 2**-23 * abs(mean) * (case[0] != 0)  # from the prior mean
        close = (abs(got_mean - mean) <= 0.5 * sd + carried) & np.isclose(got_sd, sd, rtol=0.1, atol=0)
        return close[judged].all(), judged.sum()

    for which, run in enumerate([kalman_filter, kalman_smoother]):
        states, info = run_batch(run, cases, f32, "native")
        means, sds, compared = np.asarray(states.mean), np.asarray(states.std), 0
        for i in np.flatnonzero(info.ok):
            right, judged = max(is_right(means[i], sds[i], cases[i], *answer[which]) for answer in answers[i])
            assert right, i
            compared += judged
        assert compared > 0.6 * means.size


@pytest.mark.slow
@pytest.mark.parametrize("run, real", [(kalman_filter, np.float64), (kalman_smoother, f32)])
def test_the_kernel_and_the_definition_agree_on_hard_series(run, real):
    cases = [hard_series(np.random.default_rng(seed)) for seed in range(400)]
    (ours, info), (plain, plain_info) = (run_batch(run, cases, real, name) for name in ("native", "xla"))
    assert (info.status == plain_info.status).mean() > 0.99 and (info.step == plain_info.step).mean() > 0.98
    both = np.asarray(info.ok & plain_info.ok)
    sd, other_sd = np.asarray(ours.std)[both], np.asarray(plain.std)[both]
    assert (np.isinf(sd) == np.isinf(other_sd)).mean() > 0.999
    judged = np.isfinite(sd + other_sd) & (sd > 1e-6 * abs(ours.mean[both]) + 1e-9)
    assert (abs(ours.mean - plain.mean)[both][judged] <= 0.05 * sd[judged]).all()
    assert_allclose(sd[judged], other_sd[judged], rtol=0.02)


def level(y, q, variance=np.inf, a=1.0):
    model = dict(noise=1.0, transition=f32([[a]]), process_noise=q, check=False)
    return kalman_smoother(Gaussian(f32([0]), variance), f32([[1]]), f32(y)[:, None], **model)


def test_an_offset_is_judged_by_how_much_the_filter_remembers():
    y = 1e5 + np.random.default_rng(0).normal(size=20_000)
    assert level(y, 1.0)[1].ok
    assert level(y, 0.0)[1].status == Status.IMPRECISE_Y
    states, _ = level(y - 1e5, 0.0, 100.0)
    assert_allclose(states.mean, y.mean() - 1e5, atol=1e-4)
    assert_allclose(states.var, 1 / 20_000, rtol=1e-3)


def test_a_large_state_that_is_carried_too_long_is_refused():
    steps, a = np.arange(20_000), 1 - 1e-6
    y = 100 * a**steps + np.random.default_rng(1).normal(size=20_000)
    assert level(y, 0.0, a=a)[1].status == Status.ILL_CONDITIONED
    assert level(y, 1e-3, a=a)[1].ok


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


def test_a_dense_prior_that_rounding_made_singular_is_refused():
    F = np.c_[np.full(2, 1e4), np.eye(2)]
    y, model = np.zeros((5, 1), f32), dict(noise=1.0, transition=np.eye(2, dtype=f32), process_noise=0.0, check=False)
    _, info = kalman_filter(Gaussian(f32([0, 0]), f32(F @ F.T)), f32([[1, 0]]), y, **model)
    assert info.status == Status.IMPRECISE_COVARIANCE
    states, _ = kalman_filter(Gaussian(f32([0, 0]), Factor(f32(F))), f32([[1, 0]]), y, **model)
    assert_allclose(states.var[-1], [0.2, 2.2], rtol=1e-3)
