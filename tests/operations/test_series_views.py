"""Predicted readings, left-out readings and paths, against the joint Gaussian of all states."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import dagger, gain_form
from series_reference import random_series

import jmmse
from jmmse import Diagonal, Gaussian, Status, kalman_leave_one_out, kalman_predict, kalman_sample, kalman_smoother

slow = pytest.mark.slow
KINDS = [("native", False), pytest.param("native", True, marks=slow), pytest.param("xla", False, marks=slow)]
WALK = dict(noise=1.0, transition=[[1.0]], process_noise=1.0)
KEY = jax.random.key(0)


def example(complex_=False):
    """With a flat coordinate, dense noise, gaps and a forecast."""
    series = random_series(np.random.default_rng(0), 5, 2, 2, complex_, flat=(1,))
    series.seen[:] = [[True, True], [True, False], [False, True], [True, True], [False, False]]
    return series


def predicted(series, t):
    mean, cov, *_ = series.until(t - 1).smoothed()
    return series.H[t] @ mean[t], series.H[t] @ cov[t] @ dagger(series.H[t]) + series.R[t]


def left_out(series, t, i):
    """The mean and the variance of one entry, from the curvature of the evidence in it."""
    unit = np.zeros(series.y.shape).reshape(-1)
    unit[t * series.y.shape[1] + i] = 1

    def chi2(step):
        return series._replace(y=series.y + step * unit.reshape(series.y.shape)).smoothed()[3]

    precision, slope = (chi2(1) + chi2(-1)) / 2 - chi2(0), (chi2(1) - chi2(-1)) / 4
    slope += 1j * (chi2(1j) - chi2(-1j)) / 4 if np.iscomplexobj(series.y) else 0
    return series.y[t, i] - slope / precision, 1 / precision


@pytest.mark.parametrize("implementation, complex_", KINDS)
def test_predictions(implementation, complex_):
    series = example(complex_)
    readings, info = series.run(kalman_predict, implementation=implementation)
    assert_array_equal(readings.cov[0], np.diag([np.inf, np.inf]))
    for t, (mean, cov) in zip((1, 4), jax.jit(lambda: [predicted(series, 1), predicted(series, 4)])(), strict=True):
        assert_allclose(readings.mean[t], mean, atol=1e-9)
        assert_allclose(readings.cov[t], cov, atol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(readings)).var, readings.var)
    assert info.residual_dof == 5


@pytest.mark.parametrize("implementation, complex_", KINDS)
def test_left_out_readings(implementation, complex_):
    series = example(complex_)
    found, _ = series._replace(y=np.where(series.seen, series.y, np.nan)).run(
        kalman_leave_one_out, implementation=implementation
    )
    assert_array_equal(np.isinf(found.var), ~series.seen)
    assert_array_equal(found.mean[~series.seen], 0)
    for where, want in zip(
        [(0, 0), (2, 1)], jax.jit(lambda: [left_out(series, 0, 0), left_out(series, 2, 1)])(), strict=True
    ):
        assert_allclose([found.mean[where], found.var[where]], want, atol=1e-8)


@pytest.mark.parametrize(
    "view, implementation",
    [
        (kalman_predict, "native"),
        pytest.param(kalman_predict, "xla", marks=slow),
        pytest.param(kalman_leave_one_out, "native", marks=slow),
    ],
)
def test_their_gradients(view, implementation):
    series = example()

    def ours(numbers):
        found = series._replace(**numbers).run(view, implementation=implementation)[0]
        return found.mean[2, 1] + found.var[2, 1] + found.cov[2, 0, 1]

    def reference(numbers):
        if view is kalman_leave_one_out:
            return sum(left_out(series._replace(**numbers), 2, 1))
        mean, cov = predicted(series._replace(**numbers), 2)
        return mean[1] + cov[1, 1] + cov[0, 1]

    got, want = (jax.jit(jax.grad(f))(series.numbers) for f in (ours, reference))
    want["R"] = (want["R"] + want["R"].mT) / 2
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), got, want)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_gradient_of_predictions_is_that_of_the_evidence(real):
    """The series share a model, start flat, and have NaN in H where they are masked."""
    rng = np.random.default_rng(2)
    y, seen = rng.normal(size=(9, 40, 1)).cumsum(1).astype(real), np.arange(40)[:, None] % 7 != 3
    counts = seen & (np.arange(40)[:, None] >= 2)
    start = dict(H=np.where(seen[..., None], [[1, 0.3]], np.nan), A=[[1, 1], [0, 0.8]], q=0.2, r=0.5, drift=[0.1, 0])

    def run(view, p, y):
        model = dict(noise=p["r"], transition=p["A"], process_noise=p["q"], drift=p["drift"], mask=seen[: y.shape[1]])
        return view(Gaussian(np.zeros(2, real), np.inf), p["H"][: y.shape[1]], y, **model)

    def of_predictions(p):
        readings = run(kalman_predict, p, y)[0]
        mean, var = jnp.where(counts, readings.mean, y), jnp.where(counts, readings.var, 1)
        return -((y - mean) ** 2 / var + jnp.log(var)).sum() / 2

    def of_evidence(p):
        whole, diffuse = (run(jmmse.kalman_filter, p, part)[1].log_evidence.sum() for part in (y, y[:, :2]))
        return whole - diffuse

    start = {name: np.asarray(a, real) for name, a in start.items()}
    got, want = (jax.jit(jax.grad(f))(start) for f in (of_predictions, of_evidence))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e3 * np.finfo(real).eps * abs(b).max()), got, want)


@given(st.integers(0, 2**32 - 1))
def test_the_predictions_multiply_to_the_evidence_and_the_last_is_left_out(seed):
    series = random_series(np.random.default_rng(seed), 19, 3, 1)
    (readings, info), (others, _) = series.run(kalman_predict), series.run(kalman_leave_one_out)
    seen, last = series.seen[:, 0], np.flatnonzero(series.seen)[-1]
    assert_allclose(np.asarray(readings.log_prob(series.y))[seen].sum(), info.log_evidence)
    assert (np.asarray(others.var <= readings.var * (1 + 1e-9))[seen]).all()
    assert_allclose(np.asarray(others.mean)[last], np.asarray(readings.mean)[last], atol=1e-9)


def test_a_huge_outlier_among_exact_readings_in_float32():
    y = np.float32([[0], [1], [999_999], [2], [2]])
    model = dict(noise=0.0, transition=np.float32([[1]]), process_noise=2.0)
    found, _ = kalman_leave_one_out(Gaussian(np.float32([0]), np.inf), np.float32([[1]]), y, **model)
    assert_allclose(found.var[:, 0], [2, 1, 1, 1, 2], rtol=1e-5)
    assert_allclose(found.mean[:, 0], [1, 499_999.5, 1.5, 500_000.5, 2], atol=0.2)


def test_a_reading_that_alone_determines_a_direction_is_flat(implementation):
    """A level, and a step that only the fourth reading has. The second series has no reading to spare."""
    H = np.stack([np.full(6, 0.3), 0.7 * (np.arange(6) == 3)], -1)[:, None] @ np.array([[0.6, 0.8], [-0.8, 0.6]])
    mask = np.array([[1, 1, 1, 1, 1, 1], [1, 0, 0, 1, 0, 0]], bool)[..., None]
    model = dict(noise=1.0, transition=np.eye(2), process_noise=0.0, mask=mask, implementation=implementation)
    found, _ = kalman_leave_one_out(Gaussian(np.zeros(2), np.inf), H, np.ones((6, 1)), **model)
    assert_allclose(found.var[..., 0], [[1.25, 1.25, 1.25, np.inf, 1.25, 1.25], [np.inf] * 6])


def test_exact_readings_that_repeat_are_refused_and_spare_their_neighbours():
    model = dict(noise=0.0, transition=[[1.0]], process_noise=jmmse.Isotropic([[0.0], [1.0]]))
    found, info = kalman_leave_one_out(Gaussian([0.0], 1.0), [[1.0]], np.ones((3, 1)), check=False, **model)
    assert info.status.tolist() == [Status.ILL_CONDITIONED, 0] and info.step.tolist() == [1, -1]
    assert np.isnan(found.var[0]).all() and np.isfinite(found.var[1]).all()
    with pytest.raises(jmmse.EstimationError, match="at step 1: an exact reading"):
        kalman_leave_one_out(Gaussian([0.0], 1.0), [[1.0]], np.ones((3, 1)), **model)


@pytest.mark.parametrize("implementation, complex_", KINDS)
def test_paths_have_the_joint_posterior(implementation, complex_):
    series = example(complex_)._replace(flat=())
    series.R[1, 1, :] = np.nan  # under the mask

    def draw(*args, **options):
        return kalman_sample(KEY, *args, shape=(2, 20_000), implementation=implementation, **options)

    paths, info = series.run(draw)
    assert paths.shape == (2, 20_000, 5, 2) and info.ok
    mean, cov = series.joint_prior()
    rows = np.flatnonzero(series.seen)
    H, R = (np.asarray(jax.scipy.linalg.block_diag(*a))[rows] for a in (series.H, series.R))
    mean, cov, _ = gain_form(np.asarray(mean), np.asarray(cov), H, series.y.ravel()[rows], R[:, rows])
    errors, sd = np.asarray(paths).reshape(-1, 10) - mean, np.diag(cov).real ** 0.5
    assert (abs(errors.mean(0)) < 0.02 * sd).all()
    assert (abs(errors.T @ errors.conj() / len(errors) - cov) < 0.03 * np.outer(sd, sd)).all()


@pytest.mark.parametrize("start", [np.inf, 1e10])
def test_paths_from_a_vague_start_in_float32_and_a_series_that_fails(start):
    y = np.float32([[[1], [2], [4], [4]], [[1], [2], [np.nan], [4]]])
    model = dict(noise=1.0, transition=np.float32([[1, 1], [0, 0.9]]), process_noise=0.1, check=False)
    args = Gaussian(np.float32([0, 0]), start), np.float32([[1, 0]]), y
    (paths, info), (states, _) = kalman_sample(KEY, *args, 4000, **model), kalman_smoother(*args, **model)
    assert info.status.tolist() == [0, Status.INVALID_Y] and info.step.tolist() == [-1, 2]
    assert paths.dtype == np.float32 and np.isnan(paths[:, 1]).all()
    assert_allclose(paths[:, 0].std(0), states.std[0], rtol=0.05)


def test_the_gradient_of_a_path():
    @jax.jit
    def total(p):
        model = dict(noise=p[0], transition=p[1] * jnp.eye(1), process_noise=Diagonal(p[2:3]))
        return (kalman_sample(KEY, Gaussian([0.0], p[3]), [[1.0]], np.arange(20.0)[:, None], 3, **model)[0] ** 2).sum()

    p = np.array([0.5, 0.8, 2.0, 1.5])
    assert_allclose(jax.grad(total)(p), [(total(p + h) - total(p - h)) / 2e-6 for h in 1e-6 * np.eye(4)], rtol=1e-5)


@pytest.mark.parametrize(
    "pick, keeps_time",
    [
        (lambda s: s.affine([[2.0]]).marginal([0]), True),
        (lambda s: s[0], True),
        (lambda s: s[:, 1:], True),
        (lambda s: s[0, np.array([1, 2])], True),
        (lambda s: s[..., -1], False),
        (lambda s: s[1][2], False),
        (lambda s: s[:, -1:], False),
        (lambda s: s[np.arange(3), np.array([3, 1, 2])], False),
    ],
)
def test_the_steps_of_a_series_are_not_drawn_one_by_one(pick, keeps_time):
    picked = pick(kalman_smoother(Gaussian([0.0], 1.0), [[1.0]], np.ones((3, 4, 1)), **WALK)[0])
    if keeps_time:
        with pytest.raises(ValueError, match="kalman_sample"):
            picked.sample(KEY)
    else:
        assert picked.sample(KEY).shape == picked.mean.shape


def test_readings_keep_their_labels_and_keywords_are_checked():
    y = pd.DataFrame(np.ones((3, 2)), columns=["north", "south"])
    readings, _ = kalman_predict(Gaussian([0.0], 1.0), np.ones((2, 1)), y, **WALK)
    with pytest.raises(ValueError, match="south"):
        readings.log_prob(y[["south", "north"]])
    with pytest.raises(TypeError, match="process_noise"):
        kalman_predict(Gaussian([0.0], 1.0), np.ones((2, 1)), y, noise=1.0, transition=[[1.0]])


def test_predictions_keep_no_history_of_matrices():
    def innovations(y):
        model = dict(noise=1.0, transition=0.9 * jnp.eye(12), process_noise=1.0, mask=y == y)
        readings, _ = kalman_predict(Gaussian(jnp.zeros(12), 1.0), jnp.ones((1, 12)), y, **model)
        return (y - readings.mean) / readings.std

    y = jax.ShapeDtypeStruct((100, 5000, 1), float)
    assert jax.jit(innovations).lower(y).compile().memory_analysis().temp_size_in_bytes < 4 * 8 * y.size
