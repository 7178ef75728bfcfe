"""`fit_each` against closed forms, SciPy and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import jmmse
from jmmse import Gaussian, Status

SIZE, GROUPS, EACH = 50, 6, 4
Z = np.repeat(np.eye(GROUPS, dtype=np.float32), EACH, 0)


def groups(x, y, is_log):
    """Random effects in float32. The variances are exps or squares, and the third parameter has no effect."""
    between, within = jnp.where(is_log, jnp.exp(is_log * x[:2]), x[:2] ** 2)
    return jmmse.posterior(Gaussian(jnp.zeros(GROUPS, x.dtype), between), Z, y, noise=within)[1]


def draw(seed):
    """A fifth or so of the problems have their best variance between groups at 0."""
    rng = np.random.default_rng(seed)
    effects = rng.uniform(0, 1.5, (SIZE, 1)) * rng.normal(size=(SIZE, GROUPS))
    return np.float32(effects @ Z.T + rng.normal(size=(SIZE, GROUPS * EACH)))


def fit(y, start, is_log, **options):
    start = np.float32(np.broadcast_to(start, (SIZE, 3)))
    return jmmse.fit_each(groups, start, args=(y, np.full(SIZE, is_log)), **{"check": False} | options)


def analysis_of_variance(y):
    """The two best variances, and the log evidence there."""
    y = np.float64(y).reshape(-1, GROUPS, EACH)
    of_means, within = EACH * (y.mean(2) ** 2).mean(1), y.var(2, ddof=1).mean(1)
    of_means, within = np.where(of_means > within, [of_means, within], (y**2).mean((1, 2)))
    log_det = GROUPS * (np.log(of_means) + (EACH - 1) * np.log(within))
    return (of_means - within) / EACH, within, -(log_det + GROUPS * EACH * (1 + np.log(2 * np.pi))) / 2


@given(seed=st.integers(0, 2**32), is_log=st.booleans(), unit=st.floats(-3, 3))
def test_it_finds_the_maximum_from_any_start_in_any_units(seed, is_log, unit):
    y, start = draw(seed) * np.float32(10**unit), np.random.default_rng(seed).normal(size=(SIZE, 3))
    params, info = fit(y, 3 * start if is_log else start, is_log)
    assert info.ok.all() and params.mean.dtype == np.float32
    assert_allclose(info.log_evidence, analysis_of_variance(y)[2], atol=0.05**2 / 2)


def test_the_covariance_is_the_inverse_curvature_and_flat_where_there_is_none():
    params, _ = fit(y := draw(0), [0.0, 0.0, 7.0], True)
    between, within, _ = analysis_of_variance(y)
    clear, of_means = between > within / 4, within + EACH * between
    # The two mean squares are independent, each with the variance 2σ⁴ / dof.
    var_within, var_means = 2 * within**2 / (GROUPS * (EACH - 1)), 2 * of_means**2 / GROUPS
    assert_allclose(params.var[clear, 1], (var_within / within**2)[clear], rtol=0.06)
    assert_allclose(params.var[clear, 0], (var_within + var_means)[clear] / (EACH * between[clear]) ** 2, rtol=0.06)
    assert (between == 0).sum() > 3 and (params.std[between == 0, 0] > 10).all()
    assert (params.var[:, 2] == np.inf).all() and (params.mean[:, 2] == 7).all()


@pytest.mark.parametrize(("start", "is_log"), [([0.0, 1.0, 0.0], False), ([-20.0, 0.0, 0.0], True)])
def test_a_variance_that_starts_at_0_can_leave_it(start, is_log):
    _, info = fit(y := draw(1), start, is_log)
    assert info.ok.all()
    assert_allclose(info.log_evidence, analysis_of_variance(y)[2], atol=0.05**2 / 2)


def test_a_failure_costs_no_other_problem_its_answer():
    y, start = draw(2), np.ones((SIZE, 3))
    expected, _ = fit(y, start, False)
    y[3, 0], start[5, 1] = np.nan, np.nan
    params, info = fit(y, start, False)
    assert info.status[np.array([3, 5])].tolist() == [Status.INVALID_Y, Status.INVALID_NOISE]
    assert np.isnan(params.mean[~info.ok]).all() and info.ok.sum() == SIZE - 2
    assert_allclose(params.mean[info.ok], expected.mean[info.ok], atol=1e-3)
    with pytest.raises(jmmse.EstimationError, match="at index 3, has status INVALID_Y"):
        fit(y, start, False, check=True)


def test_a_search_that_runs_out_of_steps_can_be_restarted():
    short, info = fit(y := draw(3), 5.0, True, max_steps=2)
    assert (info.status == Status.NOT_CONVERGED).all() and np.isfinite(info.log_evidence).all()
    assert (short.mean[:, 1] < 5).all()
    assert_allclose(fit(y, short.mean, True)[1].log_evidence, analysis_of_variance(y)[2], atol=2e-3)
    with pytest.raises(jmmse.EstimationError, match=r"NOT_CONVERGED: .* start again from params\.mean"):
        fit(y, 5.0, True, max_steps=2, check=True)


def test_a_step_on_which_the_model_fails_is_too_long_and_a_ridge_is_flat():
    """The variance is the sum of two parameters, and is a thousandth of the first step."""
    y = np.array([0.01, -0.02, 0.03])

    def model(x):
        return jmmse.posterior(Gaussian([0.0], np.inf), np.ones((3, 1)), y, noise=x.sum())[1]

    params, _ = jmmse.fit_each(model, [0.5, 0.25])
    assert_allclose(params.mean.sum(), y.var(ddof=1), rtol=0.03)
    assert (params.std > 100 * y.var(ddof=1)).all()


@pytest.mark.slow
def test_a_series_model_agrees_with_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    rng = np.random.default_rng(0)
    y = rng.normal(size=(3, 80)).cumsum(1) * [[1.0], [0.2], [0.0]] + rng.normal(size=(3, 80))
    y[:, 20:25] = np.nan

    def model(sd, y):
        walk = dict(transition=[[1.0]], process_noise=sd[1] ** 2, mask=~jnp.isnan(y))
        return jmmse.kalman_filter(Gaussian([0.0], np.inf), [[1.0]], y, noise=sd[0] ** 2, **walk)[1]

    params, info = jmmse.fit_each(model, np.ones((3, 2)), args=(y[..., None],))
    assert isinstance(info, jmmse.SeriesInfo)
    for series, sd in zip(y, np.asarray(params.mean), strict=True):
        peer = sm.tsa.UnobservedComponents(series, "local level", use_exact_diffuse=True)
        assert peer.loglike(sd**2) > peer.fit(disp=False, method="nm", maxiter=2000).llf - 2e-3


@pytest.mark.slow
def test_the_parameters_of_a_kernel_agree_with_scipy():
    distances = abs(np.arange(21.0)[:, None] - np.arange(21))

    def kernel(x, xp):
        return xp.exp(x[0] - distances / xp.exp(x[1]))

    def model(x, z):
        return jmmse.condition(Gaussian(np.zeros(21), kernel(x, jnp)), range(20), z)[1]

    z = np.random.default_rng(0).multivariate_normal(np.zeros(21), kernel([1, 1.5], np))[:20]
    params, info = jmmse.fit_each(model, [0.0, 0.0], args=(z,))
    best = minimize(lambda x: -multivariate_normal.logpdf(z, cov=kernel(x, np)[:20, :20]), [0, 0], method="Nelder-Mead")
    assert (abs(params.mean - best.x) < 0.05 * params.std).all()
    assert_allclose(info.log_evidence, -best.fun, atol=2e-3)


@pytest.mark.slow
def test_derivatives_are_those_of_the_answer():
    """With noise c sd², the best sd is √(Σy² / 4c), and its variance sd² / 8. The second problem fails."""
    y = np.array([[1.0, -2.0, 0.5, 3.0], [np.nan] * 4])

    def found(c, y):
        def model(sd, y):
            return jmmse.posterior(Gaussian([0.0], 0.0), np.ones((4, 1)), y, noise=c * sd[0] ** 2)[1]

        params, info = jmmse.fit_each(model, np.ones((2, 1)), args=(y,))
        return params.mean[0, 0] + params.var[0, 0] + info.log_evidence[0] + info.chi2[0]

    def exact(c, y):
        variance = (y[0] ** 2).mean()
        return (variance / c) ** 0.5 + variance / c / 8 - 2 * jnp.log(variance)

    for got, expected in zip(*(jax.jit(jax.grad(f, (0, 1)))(2.0, y) for f in (found, exact)), strict=True):
        assert_allclose(got, expected, rtol=0.03, atol=0.01)


@pytest.mark.slow
def test_the_point_of_a_problem_that_failed_has_the_derivative_nan():
    y = np.array([[1.0, -2.0], [np.nan] * 2])

    def points(c):
        def model(sd, y):
            return jmmse.posterior(Gaussian([0.0], 0.0), np.ones((2, 1)), y, noise=c * sd[0] ** 2)[1]

        mode, _ = jmmse.laplace(Gaussian([0.0], np.inf), lambda x: c * x * jnp.ones(2), y, noise=1.0)
        return jnp.c_[jmmse.fit_each(model, np.ones((2, 1)), args=(y,))[0].mean, mode.mean]

    assert_allclose(jax.jit(jax.jacrev(points))(1.0), [[-(2.5**0.5) / 2, 0.5], [np.nan] * 2], rtol=0.03)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(model=None), TypeError, "model must be a function"),
        (dict(model=lambda x, y: x.sum()), TypeError, "model must return an Info"),
        (dict(model=lambda x, y: groups(x, draw(0), True)), ValueError, r"has the batch axes \(50,\)"),
        (dict(start=1.0), ValueError, r"start must have shape \(\.\.\., p\)"),
        (dict(start=np.ones((SIZE, 3), complex)), TypeError, "start must be real"),
        (dict(start=np.ones((7, 3))), ValueError, r"args\[0\] has shape \(50, 24\), .* axes \(7,\)"),
        (dict(max_steps=1.5), ValueError, "max_steps must be a whole number"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    given = dict(model=lambda x, y: groups(x, y, True), start=np.ones((SIZE, 3)), args=(draw(0),))
    with pytest.raises(error, match=message):
        jmmse.fit_each(**given | changes)
