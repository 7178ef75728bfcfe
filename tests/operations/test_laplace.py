"""`laplace` against SciPy's least squares, closed forms and `posterior`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import least_squares, minimize
from scipy.stats import norm

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Precision, Status

# Most tests share this function and one batch's shapes, and so one compilation.
SIZE, TIMES = 100, np.linspace(0.25, 3, 8)
MEAN, SD, NOISE = np.array([4.0, 1.0]), np.array([3.0, 1.0]), 0.01


def decay(theta, t=TIMES, xp=jnp):
    return theta[0] * xp.exp(-theta[1] * t)


def curves(seed, size=SIZE):
    rng = np.random.default_rng(seed)
    truth, t = rng.uniform([2, 0.2], [8, 2], (size, 2)), TIMES * rng.uniform(0.5, 1.5, (size, 1))
    return decay(truth.T[..., None], t, np) + NOISE**0.5 * rng.normal(size=t.shape), t


def fit(y, t, mean=MEAN, sd=SD, noise=NOISE, start=None, mask=True, **options):
    start = np.broadcast_to(mean if start is None else start, (SIZE, 2))
    options |= dict(noise=Diagonal(noise * np.ones(8)), mask=np.broadcast_to(mask, y.shape), start=start, args=(t,))
    return jmmse.laplace(Gaussian(mean, Diagonal(sd**2)), decay, y, **{"check": False} | options)


def assert_at_minimum(post, info, residuals):
    """SciPy, started from the answer, stays there, and finds the same covariance and χ²."""
    mean, std = np.asarray(post.mean), np.asarray(post.std)
    best = least_squares(lambda u: residuals(mean + std * u), np.zeros(2), jac="3-point", xtol=1e-12, ftol=1e-12)
    assert info.ok and np.linalg.norm(best.jac @ best.x) < 0.01
    assert_allclose(np.diag(np.linalg.inv(best.jac.T @ best.jac)), 1, rtol=0.02)
    assert_allclose(info.chi2, 2 * best.cost, atol=1e-3)


def each(results, i):
    return jax.tree.map(lambda a: a[i], results)


@given(seed=st.integers(0, 2**32), unit=st.integers(-8, 8), time_unit=st.integers(-8, 8), is_flat=st.booleans())
def test_ok_is_a_minimum_in_any_units(seed, unit, time_unit, is_flat):
    (y, t), units = curves(seed), 10.0 ** np.array([unit, -time_unit])
    y, t, mean, sd = y * units[0], t / units[1], MEAN * units, SD * units * (np.inf if is_flat else 1)
    results = fit(y, t, mean, sd, NOISE * units[0] ** 2)
    assert results[1].ok.all()
    for i in (0, SIZE - 1):
        assert_at_minimum(
            *each(results, i),
            lambda x, i=i: np.r_[(decay(x, t[i], np) - y[i]) / NOISE**0.5 / units[0], (x - mean) / sd],
        )


def test_a_start_at_which_an_unknown_has_no_effect():
    y, t = curves(0)
    (post, info), (expected, _) = (fit(y, t, sd=SD * np.inf, start=start) for start in ([0.0, 0.0], MEAN))
    assert info.ok.all() and (abs(post.mean - expected.mean) < 0.01 * post.std).all()


def test_what_is_masked_is_never_used():
    (y, t), seen = curves(1), np.random.default_rng(1).random((SIZE, 8)) < 0.6
    results = fit(np.where(seen, y, np.nan), np.where(seen, t, np.nan), mask=seen)
    assert (results[1].residual_dof == seen.sum(1)).all()
    for i in range(3):
        rows = seen[i]
        assert_at_minimum(
            *each(results, i),
            lambda x, i=i, rows=rows: np.r_[(decay(x, t[i], np) - y[i])[rows] / NOISE**0.5, (x - MEAN) / SD],
        )


def test_an_exact_row_is_a_constraint():
    y, t = curves(2)
    post, info = fit(y, t, noise=NOISE * (np.arange(8) != 1))
    assert info.ok.all()
    for i in range(3):

        def on_the_row(rate, i=i):
            return np.r_[y[i, 1] * np.exp(rate * t[i, 1]), rate]

        def chi2(rate, i=i):
            x = on_the_row(rate)
            return ((decay(x, t[i], np) - y[i]) ** 2).sum() / NOISE + (((x - MEAN) / SD) ** 2).sum()

        best = minimize(chi2, [1.0], method="Nelder-Mead", options={"xatol": 1e-8})
        assert (abs(post.mean[i] - on_the_row(best.x)) < 0.01 * post.std[i]).all()
        assert_allclose(info.chi2[i], best.fun, atol=1e-3)


def test_an_unknown_with_no_prior_variance_stays_whatever_the_start():
    post, info = fit(*curves(3), sd=np.array([0.0, 1.0]), start=[7.0, 2.0])
    assert info.ok.all() and (post.mean[:, 0] == MEAN[0]).all() and (post.std[:, 0] == 0).all()


def test_a_failure_costs_no_other_problem_its_answer():
    y, t = curves(4)
    expected, start = fit(y, t, sd=SD * np.inf)[0], np.tile(MEAN, (SIZE, 1))
    y[3, 0], t[5, 1], t[7], start[9] = np.nan, np.nan, 0.0, [1, -1e3]
    y[11] = 1e15 * decay(MEAN, t[11], np)
    post, info = fit(y, t, sd=SD * np.inf, start=start)
    faults = {3: "INVALID_Y", 5: "INVALID_H", 7: "UNDETERMINED", 9: "INVALID_H", 11: "IMPRECISE_Y"}
    assert {i: Status(int(info.status[i])).name for i in faults} == faults
    assert np.isnan(post.mean[np.array([*faults])]).all() and info.ok.sum() == SIZE - 5
    assert_allclose(post.mean[info.ok], expected.mean[info.ok], rtol=1e-9)
    with pytest.raises(jmmse.EstimationError, match=r"at index 5, has status INVALID_H: f or its derivative"):
        fit(curves(4)[0], t, check=True)


def test_a_search_that_runs_out_of_steps_can_be_restarted():
    y, t = curves(5)
    short, info = fit(y, t, start=[20.0, 4.0], max_steps=1)
    assert (info.status == Status.NOT_CONVERGED).all()
    x = np.asarray(short.mean)
    chi2 = ((decay(x.T[..., None], t, np) - y) ** 2).sum(1) / NOISE + (((x - MEAN) / SD) ** 2).sum(1)
    assert_allclose(info.chi2, chi2, rtol=1e-9)
    (post, info), (expected, _) = fit(y, t, start=x), fit(y, t)
    assert info.ok.all() and (abs(post.mean - expected.mean) < 0.01 * post.std).all()
    with pytest.raises(jmmse.EstimationError, match=r"NOT_CONVERGED: .* max_steps"):
        fit(y, t, max_steps=0, check=True)


def test_a_saddle_is_no_mode_and_a_step_to_nan_is_too_long():
    """In float32. The first unknown starts where the gradient is 0, and the second far above a logarithm's pole."""
    y = np.float32([[4.0, -6.0], [1.0, 0.0]])
    prior = Gaussian(np.float32([0, 5]), Diagonal(np.float32([1, np.inf])))
    post, _ = jmmse.laplace(prior, lambda x: jnp.stack([x[0] ** 2, jnp.log(x[1])]), y, noise=0.01)
    assert post.mean.dtype == np.float32
    assert_allclose(abs(post.mean), np.c_[(y[:, 0] - 0.005) ** 0.5, np.exp(y[:, 1])], rtol=1e-4)


@pytest.mark.slow
def test_a_global_that_has_changed_is_seen():
    times = TIMES.copy()

    def f(theta):
        return decay(theta, times)

    for rate in (0.5, 0.25):
        post, _ = jmmse.laplace(Gaussian(MEAN, np.inf), f, 3 * np.exp(-0.5 * TIMES), noise=NOISE)
        assert_allclose(post.mean, [3, rate], rtol=1e-5)
        times = 2 * times


RNG = np.random.default_rng(0)
ROOT = RNG.normal(size=(6, 6))
LINEAR = {
    "singular": (Factor(ROOT[:3, :2]), ROOT @ ROOT.T),
    "penalty": (Precision(Factor(np.diff(np.eye(3), axis=0).T)), Diagonal([1, 0, 2, np.inf, 1, 1])),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LINEAR)
def test_a_linear_model_gives_the_posterior(case):
    """Over two batch axes, which the arguments span differently."""
    rng, (cov, noise) = np.random.default_rng(1), LINEAR[case]
    prior, H, y = Gaussian(rng.normal(size=(2, 1, 3)), cov), rng.normal(size=(1, 40, 6, 3)), rng.normal(size=(40, 6))
    options = dict(noise=noise, mask=rng.random((2, 40, 6)) < 0.9)
    post, info = jmmse.laplace(prior, lambda x, H: H @ x, y, args=(H,), start=rng.normal(size=3), **options)
    expected, same = jmmse.posterior(prior, H, y, **options)
    assert_allclose(post.mean, expected.mean, atol=1e-8)
    assert_allclose(post.cov, expected.cov, atol=1e-8)
    assert_allclose(*([i.log_evidence, i.chi2, i.residual_dof] for i in (info, same)), atol=1e-8)


@pytest.mark.slow
def test_each_component_of_a_mixture_finds_its_own_mode():
    means, weights = np.array([-2.0, 1.5]), np.array([0.25, 0.75])
    prior = jmmse.Mixture(np.log(weights), Gaussian(means[:, None], 0.25))
    post, info = jmmse.laplace(prior, jnp.square, [4.0], noise=1e-3)
    x = np.linspace(0, 4, 20_001) * np.array([[-1], [1]])
    mass = weights * (norm.pdf(x, means[:, None], 0.5) * norm.pdf(4, x**2, 1e-3**0.5)).sum(1) * 2e-4
    assert_allclose(post.components.mean[:, 0], [-2, 2], atol=1e-3)
    assert_allclose(np.exp([*post.log_weights, info.log_evidence]), [*mass / mass.sum(), mass.sum()], rtol=1e-3)


@pytest.mark.slow
def test_derivatives_are_those_of_the_answer():
    """With large residuals, so that f's own curvature counts, beside a failed problem and NaN under a mask."""
    y, t = curves(6, 3)
    y, t[0, 0], t[2] = y + np.random.default_rng(6).normal(size=y.shape), np.nan, np.nan
    seen = np.arange(8) > 0

    def loss(p):
        prior = Gaussian(p[0] * MEAN, Diagonal(p[1] * SD**2))
        options = dict(noise=p[2], args=(t,), mask=seen)
        post, info = jmmse.laplace(prior, lambda x, t: decay(x, p[3] * t), p[4] * y, **options)
        return post.mean[:2].sum() + jnp.log(post.var[:2]).sum() + (info.log_evidence + 0.3 * info.chi2)[:2].sum()

    values = jax.jit(jax.vmap(loss))(1 + 0.01 * np.r_[np.eye(5), -np.eye(5)])
    gradient = jax.jit(jax.grad(loss))(np.ones(5))
    assert_allclose(gradient, (values[:5] - values[5:]) / 0.02, rtol=0.002, atol=0.015)
    assert_allclose(jax.jit(lambda p: jax.jvp(loss, (p,), (p,))[1])(np.ones(5)), gradient.sum(), rtol=1e-8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(prior=MEAN), TypeError, "prior must be a jmmse.Gaussian"),
        (dict(f=np.eye(2)), TypeError, "f must be a function"),
        (dict(f=lambda x: x), ValueError, r"f must return shape \(8,\), since y has 8 entries, not \(2,\)"),
        (dict(f=lambda x: [x[0]] * 8), TypeError, "f must return one array"),
        (dict(f=lambda x: 1j * decay(x)), TypeError, "What f returns must be real"),
        (dict(y=np.ones(8, complex)), TypeError, "y must be real"),
        (dict(y=1.0), ValueError, r"y must have shape \(\.\.\., m\)"),
        (dict(noise=Diagonal(np.ones(3))), ValueError, "since y has 8 entries"),
        (dict(start=np.ones(3)), ValueError, r"start must have shape \(\.\.\., 2\)"),
        (dict(start=np.ones((4, 2))), ValueError, r"start has \(4,\), y has \(5,\)"),
        (dict(args=TIMES), TypeError, "args must be a tuple"),
        (dict(args=(TIMES,)), ValueError, r"args\[0\] has shape \(8,\), but must start with the batch's axes \(5,\)"),
        (dict(max_steps=-1), ValueError, "max_steps must be a whole number"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        jmmse.laplace(**dict(prior=Gaussian(MEAN, 1.0), f=decay, y=np.ones((5, 8)), noise=1.0) | changes)
