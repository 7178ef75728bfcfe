"""The series kernel alone, once for each build of it that the `kernel` fixture selects."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulated_gpu import ON_GPU
from numpy.testing import assert_allclose, assert_array_equal
from reference import narrow
from series_reference import Series, random_series, stacked

from jmmse import Diagonal, Factor, Gaussian, Status, kalman_filter, kalman_predict, kalman_smoother

STEPS, COPIES = 19, 7  # the batch then fills one warp and a part of another
ORDINARY, FLAT, EXACT, VAGUE, FAILED = range(5)


class Case(NamedTuple):
    n: int
    m: int
    real: type

    def __str__(self):
        return f"{self.n} {self.m} {self.real.__name__}"

    @property
    def tolerance(self):
        return 5e-4 if self.real == np.float32 else 1e-8


# On a GPU a small model's workspace is the thread's own, and a larger one's is in global memory.
CASES = [Case(3, 2, np.float32), Case(3, 2, np.float64), Case(9, 2, np.float32)]


@functools.cache
def kinds(n, m):
    """A series of each kind, with every argument varying in time. In a large model most of the transition is zero."""
    rng = np.random.default_rng(n)
    series = [random_series(rng, STEPS, n, m, flat=(1,) if kind == FLAT else ()) for kind in range(5)]
    for one in series:
        one.seen[:] = series[FLAT].seen
        if n > 6:
            one.A[:, 1:] = 0.9 * np.eye(n, k=-1)[1:]
            one.Q[:] *= np.outer(*[np.arange(n) < 3] * 2)
    series[EXACT].R[:, 0], series[EXACT].R[:, :, 0] = 0, 0
    series[VAGUE].P[:] *= 1e6
    return series


def batch_of_kinds(case):
    batch = stacked(kinds(case.n, case.m) * COPIES)
    batch.P[FLAT::5, 1, 1] = np.inf
    batch.y[FAILED::5, 11], batch.seen[FAILED::5, 11] = np.nan, True
    return batch.narrow(case.real)


def loss(evidence, chi2):
    return evidence + 0.3 * chi2


def of_states(mean, cov):
    """A loss that weighs every entry differently."""
    return sum((jnp.cos(np.arange(a.size, dtype=a.dtype)).reshape(a.shape) * a).sum() for a in (mean, cov))


LOSSES = ("evidence", "smoothed", "filtered", "predicted")


@functools.cache
def answers(n, m):
    """For each kind that has them: the smoothed results, the last but one filtered, and the gradient of each loss."""

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def answer(flat, numbers, seen):
        def losses(numbers):
            one = Series(**numbers, seen=np.frombuffer(seen, bool).reshape(STEPS, m), flat=flat)
            whole, so_far = one.smoothed(), one.until(STEPS - 2).smoothed()
            (mean, cov, *_), H, R = so_far, one.H[-1], (one.R[-1] + one.R[-1].T) / 2
            moments = whole[:2], (mean[-2], cov[-2]), (H @ mean[-1], H @ cov[-1] @ H.T + R)
            return jnp.stack([loss(*whole[2:]), *(of_states(*each) for each in moments)]), (whole, so_far)

        gradients, results = jax.jacrev(losses, has_aux=True)(numbers)
        return *results, gradients

    return [jax.device_get(answer(one.flat, one.numbers, one.seen.tobytes())) for one in kinds(n, m)[:FAILED]]


def assert_each_copy(got, kind, want, tolerance):
    for copy in np.asarray(got)[kind::5]:
        assert_allclose(copy, want, atol=tolerance * max(1, abs(want).max()))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_smoother_and_the_filter(kernel, case):
    batch, options = batch_of_kinds(case), dict(implementation="native", check=False)
    (smoothed, info), (filtered, same) = batch.run(kalman_smoother, **options), batch.run(kalman_filter, **options)
    assert smoothed.mean.dtype == case.real
    for states, verdict in (smoothed, info), (filtered, same):
        assert_array_equal(verdict.status, [0, 0, 0, 0, Status.INVALID_Y] * COPIES)
        assert_array_equal(verdict.step, [-1, -1, -1, -1, 11] * COPIES)
        assert np.isnan(states.mean[FAILED::5]).all() and np.isnan(states.cov[FAILED::5]).all()
    for kind, (whole, so_far, _) in enumerate(answers(case.n, case.m)):
        got = smoothed.mean, smoothed.cov, info.log_evidence, info.chi2, same.log_evidence
        got += filtered.mean[:, -2], filtered.cov[:, -2]
        for a, want in zip(got, (*whole, whole[2], so_far[0][-2], so_far[1][-2]), strict=True):
            assert_each_copy(a, kind, want, max(case.tolerance, 1e-5 * (kind == VAGUE)))


@functools.partial(jax.jit, static_argnums=2)
@jax.grad
def gradient(numbers, seen, name):
    run = {"smoothed": kalman_smoother, "predicted": kalman_predict}.get(name, kalman_filter)
    states, info = Series(**numbers, seen=seen).run(run, implementation="native")
    if name == "evidence":
        return jnp.where(info.ok, loss(info.log_evidence, info.chi2), 0).sum()
    steps = {"smoothed": slice(None), "filtered": -2, "predicted": -1}[name]
    return jnp.where(info.ok, jax.vmap(of_states)(states.mean[:, steps], states.cov[:, steps]), 0).sum()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients(kernel, case, name):
    batch = batch_of_kinds(case)
    got = gradient(batch.numbers, batch.seen, name)
    for kind, (*_, want) in enumerate(answers(case.n, case.m)):
        for field, a in got.items():
            assert_each_copy(a, kind, want[field][LOSSES.index(name)], max(2 * case.tolerance, 1e-4 * (kind == VAGUE)))
    assert all((a[FAILED::5] == 0).all() for a in got.values())


def test_predicted_readings(kernel):
    case = CASES[0]
    readings, _ = batch_of_kinds(case).run(kalman_predict, implementation="native", check=False)
    assert np.isnan(readings.mean[FAILED::5]).all() and np.isinf(readings.var[FLAT::5, 0]).all()
    for kind, (_, (mean, cov, *_), _) in enumerate(answers(case.n, case.m)):
        H, R = kinds(case.n, case.m)[kind].H[-1], kinds(case.n, case.m)[kind].R[-1]
        assert_each_copy(readings.mean[:, -1], kind, H @ mean[-1], case.tolerance)
        assert_each_copy(readings.cov[:, -1], kind, H @ cov[-1] @ H.T + R, case.tolerance)


@pytest.mark.parametrize("run", [kalman_filter, kalman_smoother, kalman_predict])
def test_exact_readings_from_a_flat_start_stay_in_single_precision(kernel, run):
    """An ARIMA(1, 1, 1) with gaps. The careful path would give the answer in float64, rounded."""
    rng = np.random.default_rng(1)
    y, seen = np.float32(rng.normal(size=(8, 40, 1)).cumsum(1)), np.arange(40)[:, None] % 11 != 7
    A, shock = np.float32([[1, 1, 0], [0, 0.6, 1], [0, 0, 0]]), np.float32([[0], [1], [0.4]])

    def moments(real):
        prior = Gaussian(np.zeros(3, real), Diagonal(real([np.inf, 1, 1])))
        model = dict(noise=0.0, transition=real(A), process_noise=Factor(real(shock)), implementation="native")
        result = run(prior, real([[1, 1, 0]]), real(y), mask=seen, **model)[0]
        return np.float32(result.mean[:, 2:]), np.float32(result.var[:, 2:])

    (mean, var), (wide_mean, wide_var) = moments(np.float32), moments(np.float64)
    assert (mean != wide_mean).any((1, 2)).all() or kernel == "scalar"  # which has no fast path
    assert_allclose(mean, wide_mean, atol=1e-5)
    assert_allclose(var, wide_var, rtol=1e-4, atol=1e-28)  # zeros are exact, and dying variances keep their digits


@jax.jit
def walks(y, q):
    model = dict(noise=1.0, transition=np.float32([[1]]), process_noise=Diagonal(q), implementation="native")
    states, info = kalman_smoother(Gaussian(np.float32([0]), 1.0), np.float32([[1]]), y, **model)
    return states.mean[..., 0], states.var[..., 0], info.status


def test_more_series_than_a_gpu_takes_at_once_share_two_models(kernel):
    y = np.random.default_rng(0).normal(size=(2, 150_000 if ON_GPU else 130, 11, 1))
    y[1, 0, 4], q = np.nan, np.reshape([0.5, 2.0], (2, 1, 1, 1))
    mean, var, status = map(np.asarray, walks(*narrow((y, q), np.float32)))
    C = 1 + q * np.minimum.outer(np.arange(11), np.arange(11))
    gain = C @ np.linalg.inv(C + np.eye(11))
    assert np.argwhere(status).tolist() == [[1, 0]]
    assert_allclose(mean, (gain @ y)[..., 0], atol=1e-5)
    assert_allclose(var[:, 1:], np.broadcast_to(np.diagonal(gain, 0, -2, -1), var[:, 1:].shape), atol=1e-5)


def test_a_long_likelihood_keeps_its_digits(kernel):
    """Every step adds the same to χ², so a running sum would round the same way each time."""
    y, model = (
        np.full((2, 30_000, 1), 1.1, np.float32),
        dict(noise=1.0, transition=np.float32([[0]]), process_noise=1.0),
    )
    info = kalman_filter(Gaussian(np.float32([0]), 1.0), np.float32([[1]]), y, implementation="native", **model)[1]
    assert_allclose(info.chi2, 30_000 * 1.1**2 / 2, rtol=2e-6)
