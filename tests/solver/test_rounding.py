"""Under JAX's defaults, status OK means right for the float64 numbers that the caller meant."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from reference import Model, assert_answer, draw, errors, gain_form, precise

import jmmse
from jmmse import Diagonal, EstimationError, Factor, Gaussian, Mixture, Status


@pytest.fixture(autouse=True)
def _float32(_float64):
    with jax.enable_x64(False):
        yield


def flat(n):
    return Gaussian(np.zeros(n), np.inf)


def line(t):
    return np.stack([np.ones(len(t)), t], -1)


K = np.arange(10.0)
DIFFERENCES = np.diff(np.eye(10), 2, axis=0)
SMOOTH = np.linalg.inv(4 * DIFFERENCES.T @ DIFFERENCES + 1e-8 * np.eye(10))
MONTHS = np.linspace(-3.8e17, 1e18, 10)
# name: the prior, H, y, the noise, the status, and a word of the mend
REFUSED = {
    "Unix times as y": (flat(2), line(K), 1.7e9 + K, 1e-4, Status.IMPRECISE_Y, "Subtract a reference from y"),
    "an hour of Unix times in H": (flat(2), line(1.7e9 + 400 * K), K, 1e-4, Status.ILL_CONDITIONED, "first date"),
    "one huge column": (flat(1), np.ones((10, 1)), 1.7e9 + K, 1e-4, Status.IMPRECISE_Y, "reference from y"),
    "dates in nanoseconds": (flat(2), line(MONTHS), K, 0.01, Status.UNDERFLOW, "units nearer 1"),
    "noise 1e40": (flat(2), line(K), K, 1e40, Status.OVERFLOW, "variance of inf"),
    "noise 1e-38": (flat(2), line(K), K**2, 1e-38, Status.UNDERFLOW, "variance of 0"),
    "a smoothness prior": (
        Gaussian(K * 0, SMOOTH),
        np.eye(10)[::3],
        K[::3],
        0.25,
        Status.IMPRECISE_COVARIANCE,
        "Precision",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_float32_cannot_hold_is_refused_with_its_cause(implementation, name):
    prior, H, y, noise, status, mend = REFUSED[name]
    with pytest.raises(EstimationError, match=f"{status.name}.*{mend}.*float64"):
        jmmse.posterior(prior, H, y, noise=noise, implementation=implementation)


def test_a_subnormal_variance_is_not_taken_for_an_exact_row(implementation):
    noise = Diagonal(jnp.asarray(np.float32([1e-40] * 10)))
    _, info = jmmse.posterior(flat(2), line(K), K**2, noise=noise, check=False, implementation=implementation)
    assert info.status == Status.UNDERFLOW


@pytest.mark.parametrize("first, status", [(6378137.0, Status.IMPRECISE_Y), (6378.0, Status.OK)])
def test_the_order_of_correlated_rows_does_not_matter(implementation, first, status):
    order = np.array([[0, 1], [1, 0]])
    y, R = np.array([first, 1.5])[order], np.array([[1e-4, 5e-3], [5e-3, 1]])[order[:, :, None], order[:, None]]
    post, info = jmmse.posterior(flat(2), np.eye(2)[order], y, noise=R, check=False, implementation=implementation)
    assert_array_equal(info.status, status)
    assert_allclose(post.mean[:, 1], np.nan if status else 1.5, atol=1e-3)


@pytest.mark.parametrize("noise", [0.01, 0.0])
@pytest.mark.parametrize("constant", [1e3, 1e7])
def test_kriging_with_a_constant(constant, noise):
    t = np.array([0, 1, 2, 1.5])
    C = constant + np.exp(-abs(t[:, None] - t))
    rest, info = jmmse.condition(Gaussian(np.zeros(4), C), range(3), [0.3, -0.2, 0.9], noise=noise, check=False)
    want = C[3, 3] - C[3, :3] @ np.linalg.solve(C[:3, :3] + noise * np.eye(3), C[:3, 3])
    assert info.status == (Status.OK if constant < 1e5 else Status.IMPRECISE_COVARIANCE)
    assert_allclose(rest.var[0], want if info.ok else np.nan, rtol=1e-2)


def test_a_constant_that_rounds_the_whole_kernel_away_is_belied_by_the_data():
    t = np.array([0, 1, 2, 1.5])
    with pytest.raises(EstimationError, match=r"IMPRECISE_COVARIANCE.*trend"):
        jmmse.condition(Gaussian(t * 0, 1e9 + np.exp(-abs(t[:, None] - t))), range(3), [0.3, -0.2, 0.9], noise=0.01)


def test_a_constant_that_rounds_the_kernel_away_is_refused_where_the_noise_could_show_it(implementation):
    """Each matrix is singular as it stands, and no data misfit it. The last was not rounded: it is a power of 2."""
    kernel, constants = np.exp(-abs(K[:3, None] - K[:3])), np.array([1e8, 1e8, 2.0**27])[:, None, None]
    prior, noise = (
        Gaussian(np.zeros(3), constants + [[[1]], [[1]], [[0]]] * kernel),
        Diagonal([[0.1], [1e4], [0.1]] * np.ones(2)),
    )
    post, info = jmmse.posterior(
        prior, np.eye(3)[:2], [1.0, 2.0], noise=noise, check=False, implementation=implementation
    )
    assert info.status.tolist() == [Status.IMPRECISE_COVARIANCE, Status.OK, Status.OK]
    assert_allclose([post.mean[1:, 2], post.var[1:, 2]], [[1.5, 1.5], [5e3, 0.05]], rtol=1e-3)


def test_exact_kriging_gives_a_variance_of_0_only_at_its_sites(implementation):
    """A Matérn kernel. Rounding hides the variance at 4, whose weights are large, and the site 15 is listed twice."""
    sites = np.array([[17.0, 18, 15, 4], [1700, 1800, 1500, 400], [1700, 1800, 1500, 1500]])
    d = abs(sites[..., None] - sites[:, None]) / 500
    C, given = np.array([1, 1, 0.37])[:, None, None] * (1 + d) * np.exp(-d), np.eye(4)[:3]
    y = [[1.0], [1], [0]] * np.ones(3)
    post, info = jmmse.posterior(
        Gaussian(np.zeros(4), C), given, y, noise=0.0, check=False, implementation=implementation
    )
    assert info.status.tolist() == [Status.IMPRECISE_COVARIANCE, Status.OK, Status.OK]
    assert_allclose(post.var[1:, 3], [1 / np.linalg.inv(C[1])[3, 3], 0], rtol=1e-3)


@pytest.mark.parametrize("variance", [np.inf, 1e8])
def test_exact_rows_are_rounded_like_any_others(implementation, variance):
    """Two readings of a level that moves by its slope and a small shock. Float32 counts in steps of 0.06 near 1e6."""
    prior, H = Gaussian(np.zeros(3), Diagonal([np.inf, variance, 1e-6])), [[1.0, 0, 0], [1, 1, 1]]
    y = [[1e6, 1e6 + 0.01], [100, 100.01]]
    post, info = jmmse.posterior(prior, H, y, noise=0.0, check=False, implementation=implementation)
    assert info.status.tolist() == [Status.IMPRECISE_Y, Status.OK]
    assert_allclose([post.mean[1, 1], post.std[1, 1]], [0.01, 1e-3], rtol=1e-3)


def test_a_standard_deviation_under_the_spacing_of_its_mean_is_no_failure(implementation):
    prior = Gaussian([0.0, 0.0], Diagonal([np.inf, 1e-6]))
    post, _ = jmmse.posterior(prior, [[1.0, 1.0]], [1e6 + 0.01], noise=0.0, implementation=implementation)
    assert_allclose([post.mean, post.std], [[1e6, 0], [1e-3, 1e-3]], rtol=1e-6)


def test_kriging_with_a_gaussian_kernel_and_noise():
    t = np.random.default_rng(0).uniform(0, 3, 20)
    C, values = np.exp(-((t[:, None] - t) ** 2) / 2), np.sin(3 * t[:16])
    rest, _ = jmmse.condition(Gaussian(t * 0, C), range(16), values, noise=0.01)
    weights = np.linalg.solve(C[:16, :16] + 0.01 * np.eye(16), C[:16, 16:])
    assert_allclose(rest.mean, values @ weights, atol=1e-3)
    assert_allclose(rest.cov, C[16:, 16:] - C[16:, :16] @ weights, atol=1e-5)


def test_an_estimator_of_a_quadratic_in_calendar_years(implementation):
    H = np.arange(2000.0, 2021)[:, None] ** np.arange(3)
    est = jmmse.estimator(flat(3), H, noise=0.01, check=False, implementation=implementation)
    mean = est(np.full((2, 21), [[1000.0], [1e8]]))
    assert_array_less(abs(mean[0] - np.array([1000, 0, 0])), 0.1 * np.sqrt(est.error_var))
    assert np.isnan(mean[1]).all()


@pytest.mark.parametrize("variance", [0.0, 0.1])
def test_an_outlier_that_no_component_explains_leaves_the_weights_alone(variance):
    prior = Mixture([0.0, 0.0], Gaussian([[-1.0], [1.0]], variance))
    post, _ = jmmse.posterior(prior, [[1.0], [0.0]], [1.0, 9999.0], noise=1.0)
    assert_allclose(post.mean, (np.tanh(1 / (1 + variance)) + variance) / (1 + variance), atol=1e-5)


@pytest.mark.parametrize("variance", [0.0, 1e-3])
def test_weights_that_the_rounding_of_y_decides_are_refused(variance):
    prior = Mixture([0.0, 0.0], Gaussian([[-1.0], [1.0]], variance))
    _, info = jmmse.posterior(prior, [[1.0], [1.0]], [[1e7, 0.3 - 1e7], [1e3, 0.3 - 1e3]], noise=1.0, check=False)
    assert info.status.tolist() == [Status.IMPRECISE_Y, Status.OK]


def test_exact_rows_must_agree_to_a_few_roundings(implementation):
    y = [[5400000, 5400008], [5400000, 5400000.5]]
    _, info = jmmse.posterior(flat(1), [[1.0], [1.0]], y, noise=0.0, check=False, implementation=implementation)
    assert info.status.tolist() == [Status.CONTRADICTORY, Status.OK]


def test_an_evidence_with_no_correct_digit_is_nan_while_the_posterior_stands(implementation):
    """Two precise rows pin down a sum. Whether they agree is lost in rounding, and no coordinate depends on it."""
    H, y = [[1.0, 1.0], [1.0, 1.0]], [1000.0, 1000.0]
    post, info = jmmse.posterior(Gaussian([500.0, 500.0], 1e-2), H, y, noise=1e-12, implementation=implementation)
    assert np.isnan(info.log_evidence)
    assert_allclose(post.var, 5e-3, rtol=1e-3)


@pytest.mark.slow
def test_500000_updates_do_not_drift(implementation):
    rows = np.float32(draw(np.random.default_rng(0), 500_000, 1, 4))

    def step(belief, H):
        return jmmse.posterior(belief, H, H[:, 0], noise=1.0, implementation=implementation)[0], None

    last, _ = jax.lax.scan(step, Gaussian(np.zeros(4), 1.0).expand(()), rows)
    wide = np.float64(rows[:, 0])
    assert_allclose(last.var, np.diag(np.linalg.inv(wide.T @ wide + np.eye(4))), rtol=1e-3)


@pytest.mark.parametrize("level", [0.0, 1e4])
def test_a_filter_whose_variance_dies_away_runs_to_the_end(level):
    A, F, h = np.array([[1, 1, 0], [0, 0.6, 1], [0, 0, 0]]), np.array([[0], [1], [0.1]]), np.array([1.0, 1, 0])
    y, start = level + np.round(64 * np.sin(np.arange(150.0))) / 64, np.array([level, 0, 0])

    def step(belief, y):
        return jmmse.posterior(belief.affine(A, noise=Factor(F)), h[None], y[None], noise=0.0)

    _, info = jax.lax.scan(step, Gaussian(start, 1.0).expand(()), y)
    mean, P, want = start, np.eye(3), 0
    for value in y:
        mean, P = A @ mean, A @ P @ A.T + F @ F.T
        s, e = h @ P @ h, value - h @ mean
        mean, P, want = (
            mean + P @ h * e / s,
            P - np.outer(P @ h, P @ h) / s,
            want - (e * e / s + np.log(2 * np.pi * s)) / 2,
        )
    assert info.ok.all()
    assert_allclose(info.log_evidence.sum(), want, rtol=1e-3)


def test_moving_averages_that_are_seen_exactly_run_to_the_end():
    rng = np.random.default_rng(1)
    weight, w = rng.uniform(0.3, 0.8, 64), rng.normal(size=(61, 64))
    shock = Factor(np.c_[np.ones(64), weight][..., None])

    def step(belief, y):
        return jmmse.posterior(belief.affine(np.eye(2, k=1), noise=shock), [[1.0, 0.0]], y[:, None], noise=0.0)

    last, _ = jax.lax.scan(step, Gaussian([0.0, 0.0], 1.0).expand((64,)), w[1:] + weight * w[:-1])
    assert_allclose(last.mean[:, 1], weight * w[-1], atol=1e-4)


@st.composite
def unrounded(draw_from):
    """Problems with offsets in H and in y and a nearly singular prior, none of which float32 holds exactly."""
    rng, size, n, m = np.random.default_rng(draw_from(st.integers(0, 2**16))), 8, 3, 6
    in_H, in_y, constant = (10 ** rng.uniform(0, draw_from(st.sampled_from([0, 4, 8])), (size, 1, 1)) for _ in range(3))
    H = draw(rng, size, m, n) + in_H - 1
    H[..., 0] = 1
    P = np.diag([np.inf] * n) + np.zeros((size, n, n))
    if draw_from(st.booleans()):
        P = np.minimum(constant, 1e7) * rng.uniform(1, 2) + np.eye(n)
    r = 10 ** rng.uniform(-4, 0, (size, m))
    y = in_y[..., 0] + (H - H.mean(1, keepdims=True)) @ draw(rng, n) + np.sqrt(r) * draw(rng, size, m)
    return Model(np.zeros((size, n)), P, H, y, r)


def test_an_answer_is_right_for_the_numbers_that_were_meant(implementation):
    accepted = []

    @settings(max_examples=60)
    @given(unrounded())
    def search(model):
        result = model.posterior(check=False, implementation=implementation)
        accepted.append(ok := np.asarray(result[1].ok))
        in_mean, in_cov, _ = errors(result, precise(model))[:, ok]
        assert_array_less(in_mean, 0.5)
        assert_array_less(in_cov, 0.2)

    search()
    assert 0.4 < np.mean(accepted) < 0.95


@pytest.mark.slow
def test_plain_jax_is_as_accurate_with_the_optimiser_on():
    """The suite compiles without it, to save time. Fusion and fused multiply-adds change the rounding."""
    cases = ["tests/solver/test_hard_problems.py", "-m", "", "-k", "test_regime and xla and float32"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *cases]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    run = subprocess.run(
        command, cwd=root, env=os.environ | {"XLA_FLAGS": "", "PYTEST_ADDOPTS": ""}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("length", [0.1, 1.0])
def test_a_smooth_kernel_at_many_sites_is_as_accurate_as_its_rounding(length):
    rng = np.random.default_rng(0)
    sites, H = rng.random(200), np.eye(100, 200)
    P, y = np.exp(-(((sites[:, None] - sites) / length) ** 2) / 2), np.sin(sites[:100]) + 0.1 * rng.normal(size=100)
    result = jmmse.posterior(Gaussian(np.zeros(200, "f"), np.float32(P)), np.float32(H), np.float32(y), noise=0.01)
    assert_answer(result, gain_form(np.zeros(200), P, H, y, 0.01 * np.eye(100)), 5e-3)


def test_many_exact_rows_with_repeats_on_a_prior_of_low_rank(implementation):
    rng = np.random.default_rng(0)
    F, H, r = rng.normal(size=(100, 40)) / 6, rng.normal(size=(50, 100)) / 10, np.repeat([0, 0.1], [30, 20])
    H[:3] = rng.normal(size=(3, 27)) / 10 @ H[3:30]
    y = H @ F @ rng.normal(size=40) + r**0.5 * rng.normal(size=50)
    prior, noise = Gaussian(np.zeros(100, "f"), jmmse.Factor(np.float32(F))), jmmse.Diagonal(np.float32(r))
    result = jmmse.posterior(prior, np.float32(H), np.float32(y), noise=noise, implementation=implementation)
    assert errors(result, gain_form(np.zeros(100), F @ F.T, H[3:], y[3:], np.diag(r[3:])))[:2].max() < 1e-3


@pytest.mark.slow
def test_a_small_entry_of_nearly_dependent_exact_rows_is_not_taken_for_zero():
    rng, count, n, m = np.random.default_rng(0), 60, 10, 8
    H = rng.normal(size=(count, m, 1)) * rng.normal(size=(count, 1, n)) + 1e-4 * rng.normal(size=(count, m, n))
    H, sd = np.float32(H), np.float32(10 ** rng.uniform(0, 3, (count, n)))
    prior = jmmse.Gaussian(np.zeros(n, "f"), jmmse.Diagonal(sd**2))
    post, info = jmmse.posterior(prior, H, np.zeros(m, "f"), noise=0.0, check=False)
    null = np.linalg.svd(np.float64(H) * sd[:, None])[2][:, m:]
    assert info.ok.mean() > 0.5
    assert_allclose(post.std[info.ok], (sd * np.linalg.norm(null, axis=1))[info.ok], rtol=1e-4)


def test_a_precise_row_that_sees_what_a_dense_prior_cannot_resolve_is_refused(implementation):
    """The prior leaves θ₁ - θ₀ a standard deviation of 3e-4, which is rounding, and θ₀ is seen exactly."""
    prior, y = Gaussian([0.0, 0.0], [[1, 1], [1, 1 + 2.0**-23]]), [0.5, 0.5]
    noise = Diagonal([[0, 1e-12], [0, 1e-2]])
    post, info = jmmse.posterior(prior, np.eye(2), y, noise=noise, check=False, implementation=implementation)
    assert info.status.tolist() == [Status.IMPRECISE_COVARIANCE, Status.OK]
    assert_allclose(post.mean[1], 0.5, atol=1e-6)


def test_a_short_column_of_a_vague_factor_is_rounded_by_little(implementation):
    """The data pull hard along the short column, which a bound from the rows' lengths would take for the long one's."""
    F, y = np.array([[1e8, 0], [0.7e8, 1]]), np.array([1.0, 3.0])
    post, _ = jmmse.posterior(Gaussian([0.0, 0.0], Factor(F)), np.eye(2), y, noise=1.0, implementation=implementation)
    rows = np.vstack([np.eye(2), np.linalg.inv(F)])
    assert_allclose(post.mean, np.linalg.lstsq(rows, [*y, 0, 0])[0], rtol=1e-5)


def test_exact_rows_are_refused_once_their_rounding_decides_the_answer(implementation):
    H = np.array([[[1, 1], [1, 1 + gap]] for gap in (1e-2, 1e-6)])
    post, info = jmmse.posterior(flat(2), H, H @ [0.3, 0.7], noise=0.0, check=False, implementation=implementation)
    assert info.status.tolist() == [Status.OK, Status.ILL_CONDITIONED]
    assert_allclose(post.mean[0], [0.3, 0.7], rtol=1e-4)
    assert abs(np.linalg.solve(np.float32(H[1]), np.float32(H[1] @ [0.3, 0.7]))[0] - 0.3) > 0.01
