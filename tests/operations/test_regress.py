"""Regression with an unknown noise level, against statsmodels and the conjugate formulas."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from reference import dagger, draw, random_cov, slope
from scipy import special, stats

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Precision, Status

EPS = np.finfo(np.float32).eps


def summary(result):
    post, info = result
    return post.mean, post.stderr, post.noise_scale, post.dof, info.log_evidence


def least_squares(H, y):
    """`summary` of unweighted fits in float64, for y of shape (problems, m)."""
    H, y, dof = H.astype(float), y.astype(float), len(H) - H.shape[1]
    Q, R = np.linalg.qr(H)
    mean = np.linalg.solve(R, Q.T @ y.T).T
    chi2 = ((y - y @ Q @ Q.T) ** 2).sum(-1)
    stderr = np.sqrt(chi2 / dof)[:, None] * np.linalg.norm(np.linalg.inv(R), axis=1)
    log_evidence = special.gammaln(dof / 2) - dof / 2 * np.log(np.pi * chi2) - np.linalg.slogdet(R)[1]
    return mean, stderr, chi2 / dof, dof + 0 * chi2, log_evidence


@given(st.integers(0, 999))
def test_weighted_fits_with_gaps_are_those_of_statsmodels(seed):
    rng = np.random.default_rng(seed)
    H, new, weights = draw(rng, 8, 3), draw(rng, 5, 3), rng.uniform(0.2, 5, 8)
    y = draw(rng, 2, 8) * 10.0 ** rng.integers(-6, 20, (2, 1))
    y[1, rng.permutation(8)[: rng.integers(5)]] = np.nan
    post, info = jmmse.regress(H, y, noise=Diagonal(1 / weights), mask=np.isfinite(y))
    low, high = post.affine(new, noise=0.5).interval(0.8)
    for i in range(2):
        fit = sm.WLS(y[i], H, weights, missing="drop").fit()
        assert_allclose([post.mean[i], post.stderr[i], post.p_value[i]], [fit.params, fit.bse, fit.pvalues], rtol=1e-9)
        assert_allclose([post.noise_scale[i], post.dof[i], info.chi2[i]], [fit.scale, fit.df_resid, fit.ssr])
        assert_allclose(post.cov[i], fit.cov_params())
        assert_allclose(np.transpose(post[i].interval(0.95)), fit.conf_int())
        assert_allclose(np.c_[low[i], high[i]], fit.get_prediction(new, weights=2).conf_int(obs=True, alpha=0.2))


def conjugate(mean, P, H, y, R, xp=np):
    """`summary` of one problem with a proper prior."""
    S, e, power = H @ P @ dagger(H) + R, y - H @ mean, 1 if xp.iscomplexobj(y) else 0.5
    K, m = P @ dagger(H) @ xp.linalg.inv(S), len(y)
    chi2 = (e.conj() @ xp.linalg.solve(S, e)).real
    log_evidence = special.gammaln(power * m) - power * (m * xp.log(np.pi * chi2) + xp.linalg.slogdet(S)[1])
    return mean + K @ e, xp.sqrt(xp.diag(P - K @ H @ P).real * chi2 / m), chi2 / m, m, log_evidence


@pytest.mark.parametrize("implementation", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_complex_data_with_a_prior_and_correlated_noise(implementation):
    rng = np.random.default_rng(0)
    mean, H, y = (draw(rng, *shape, complex_=True) for shape in [(2,), (4, 2), (4,)])
    P, R = (random_cov(rng, k, complex_=True) for k in (2, 4))
    result = jmmse.regress(H, y, prior=Gaussian(mean, P), noise=R, implementation=implementation)
    chex.assert_trees_all_close(summary(result), conjugate(mean, P, H, y, R), rtol=1e-10)


@pytest.mark.slow
def test_a_smoothness_prior_leaves_the_degrees_of_freedom_of_its_null_space():
    D, y = np.diff(np.eye(6), 2, axis=0), draw(np.random.default_rng(1), 6)
    post, info = jmmse.regress(np.eye(6), y, prior=Gaussian(np.zeros(6), Precision(D.T @ D)))
    S = np.eye(4) + D @ D.T  # of Dy, which the flat directions do not reach
    chi2 = D @ y @ np.linalg.solve(S, D @ y)
    log_det = np.linalg.slogdet(S)[1] - np.linalg.slogdet(D @ D.T)[1]
    assert_allclose(
        [post.dof, post.noise_scale, info.log_evidence], [4, chi2 / 4, -2 * np.log(np.pi * chi2) - log_det / 2]
    )
    assert_allclose(post.mean, np.linalg.solve(np.eye(6) + D.T @ D, y))
    same, _ = jmmse.regress(np.eye(6), y, prior=Gaussian(np.zeros(6), Precision(Factor(D.T))))
    assert_allclose(same.stderr, post.stderr)


def test_a_result_is_the_next_prior():
    rng = np.random.default_rng(2)
    H, y = draw(rng, 7, 3), 50 * draw(rng, 2, 7)
    first, before = jmmse.regress(H[:6], y[:, :6])
    *found, after = summary(jmmse.regress(H[6:], y[:, 6:], prior=first))
    chex.assert_trees_all_close((*found, before.log_evidence + after), least_squares(H, y), rtol=1e-10)


YEARS = np.float32(np.c_[np.ones(300), np.arange(1700, 2000), np.sin(np.arange(300))])


def test_float32_is_accurate_at_every_scale_and_offset():
    # More than 64 problems, so that the doubtful ones are gathered.
    sd = np.repeat([1e-17, 1e-8, 1e-2, 1, 1e3, 1e9, 1e15], 10)[:, None]
    offset = np.tile(np.r_[np.geomspace(1, 1e5, 9), 1e6], 7)[:, None]
    y, ok = np.float32(sd * (offset + draw(np.random.default_rng(3), 70, 300))), offset[:, 0] < 1e6
    with jax.enable_x64(False):
        result = jmmse.regress(YEARS, y, check=False)
        mean, stderr, *others = (np.asarray(a)[ok] for a in summary(result))
    assert_array_equal(result[1].status, np.where(ok, Status.OK, Status.IMPRECISE_Y))
    want = least_squares(YEARS, y[ok])
    assert_array_less(abs(mean - want[0]), 0.05 * want[1] + EPS * abs(want[0]))
    assert_allclose(stderr, want[1], rtol=2e-3)
    assert_allclose(others[0], want[2], rtol=4e-3)
    assert_allclose(others[2], want[4], atol=0.5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_series_that_fits_exactly_has_errors_that_cover_its_rounding(dtype):
    level = np.geomspace(1e-6, 1e12, 70)
    y = np.tile(level[:, None], 300)
    y[0], y[1] = 0, 2 * (YEARS[:, 1] - 1850)
    post, info = jmmse.regress(YEARS.astype(dtype), y.astype(dtype))
    rounding = np.finfo(dtype).eps / 2 * level[2:, None]
    assert_allclose(np.sqrt(post.noise_scale[2:, None]), 16 * 300**0.5 * rounding, rtol=0.01)
    assert_array_less(rounding * abs(np.linalg.pinv(np.float64(YEARS))).sum(1), post.stderr[2:] / 2)
    assert_array_less(0.9, np.delete(post.p_value[:, 1:], 1, 0))
    assert_allclose(post.mean[1], [-3700, 2, 0], atol=1e-6, rtol=1e-6)
    assert np.isfinite(info.log_evidence).all() and not np.any(post.mean[0])


def test_the_rounding_of_an_offset_column_is_not_taken_for_noise():
    rng = np.random.default_rng(4)
    seconds = rng.uniform(0, 1e5, 300)
    H, y = np.c_[np.ones(300), 1.7e9 + seconds, YEARS[:, 2]], seconds / 100 + draw(rng, 70, 300) / 100
    y[0] += 1000 * draw(rng, 300)
    _, info = jmmse.regress(np.float32(H), np.float32(y), check=False)
    assert_array_equal(info.status, [0] + [Status.ILL_CONDITIONED] * 69)
    post, _ = jmmse.regress(np.float32(H - [0, 1.7e9, 0]), np.float32(y))  # the mend that the message names
    assert_allclose(post.noise_scale[1:].mean(), 1e-4, rtol=0.05)


def test_a_precise_row_does_not_raise_the_noise_of_the_others():
    y, variances = 300 + draw(np.random.default_rng(5), 20), np.r_[1e-7, 0, np.ones(18)]
    H = np.c_[np.eye(20)[:, :2], np.arange(20) > 1]
    post, _ = jmmse.regress(np.float32(H), np.float32(y), noise=Diagonal(np.float32(variances)))
    assert_allclose(post.noise_scale, y[2:].var(ddof=1), rtol=1e-3)


@pytest.mark.parametrize("sigma", [1e-6, 1.0, 1e6])
def test_precise_rows_get_the_verdict_of_posterior_at_any_noise_level(sigma):
    x, ends = np.linspace(0, 1, 20), np.array([1e-4, 1e-12, 1e-12, 1e-12])[:, None]
    variances = np.where(np.isin(np.arange(20), [0, 19]), ends, 1.0)
    variances[2, 5:15] = 1e-12  # their rounding exceeds all the noise
    noise = np.sqrt(variances) * draw(np.random.default_rng(9), 4, 20)
    H, y = np.c_[np.ones(20), x], sigma * (np.array([[1000.1], [1000.1], [1000.1], [0]]) + 0.3 * x + noise)
    with jax.enable_x64(False):
        post, info = jmmse.regress(H, y, noise=Diagonal(variances), check=False)
        known = jmmse.posterior(Gaussian([0, 0], np.inf), H, y, noise=Diagonal(sigma**2 * variances), check=False)[1]
    assert_array_equal([info.status, known.status], [[0, Status.IMPRECISE_Y, Status.IMPRECISE_Y, 0]] * 2)
    for i in 0, 3:
        fit = sm.WLS(y[i], H, 1 / variances[i]).fit()
        assert_array_less(abs(post.mean[i] - fit.params), 0.1 * fit.bse)


@pytest.mark.parametrize(
    "noise", [Diagonal(np.r_[0, 0, np.ones(6)]), 0.9999 + 1e-4 * np.eye(8)], ids=["exact", "dense"]
)
def test_what_is_accepted_is_accepted_by_posterior_at_the_same_noise_level(noise):
    rng = np.random.default_rng(12)
    H, factor = (
        draw(rng, 200, 8, 3),
        np.linalg.cholesky(noise) if isinstance(noise, np.ndarray) else np.diag(noise.variances),
    )
    H[:, 1] = H[:, 0] + 1e-3 * H[:, 1]
    y = 1e-3 * (np.geomspace(1, 1e8, 200)[:, None] * H.sum(-1) + draw(rng, 200, 8) @ factor.T)
    with jax.enable_x64(False):
        post, info = jmmse.regress(H, 1e-6 * y, noise=noise, check=False)
        in_units = 1e-6 * y / np.sqrt(np.where(info.ok, post.noise_scale, 1))[:, None]
        known = jmmse.posterior(Gaussian(np.zeros(3), np.inf), H, in_units, noise=noise, check=False)[1]
    assert known.ok[info.ok].all() and 0.2 < info.ok.mean() < 0.9


@pytest.mark.parametrize("dof", [3.0, 1e5, 1e9, np.inf])
def test_a_noise_level_that_is_known_ever_better(dof):
    rng = np.random.default_rng(10)
    H, y = draw(rng, 6, 2), 3 * draw(rng, 6)
    with jax.enable_x64(False):
        post, info = jmmse.regress(H, y, prior=jmmse.StudentT(np.zeros(2), 1.0, dof=dof, noise_scale=4.0))
    S = np.eye(6) + H @ H.T
    assert_allclose(info.log_evidence, stats.multivariate_t(np.zeros(6), 4 * S, dof).logpdf(y), atol=1e-4)
    assert_allclose(post.noise_scale, 4 + (y @ np.linalg.solve(S, y) - 4 * 6) / (dof + 6), rtol=1e-5)
    assert post.dof == np.float32(dof + 6)


def test_prices_under_a_unit_noise_are_sent_here():
    rng = np.random.default_rng(11)
    H = np.float32(draw(rng, 6, 2))
    y, prior = np.float32(3e7 * (H @ [1, -2] + draw(rng, 6))), Gaussian(np.zeros(2, "f"), 1.0)
    with pytest.raises(jmmse.EstimationError, match="same prior and noise to regress"):
        jmmse.posterior(prior, H, y, noise=1.0)
    assert_allclose(jmmse.regress(H, y, prior=prior)[0].mean, np.linalg.solve(H.T @ H + np.eye(2), H.T @ y), rtol=1e-5)


def mixed_batch():
    """An ordinary problem, a huge one, a constant one, one with no degree of freedom, and one with a bad value."""
    rng = np.random.default_rng(6)
    H, y, mask = np.c_[np.ones(5), draw(rng, 5)], draw(rng, 5, 5), np.ones((5, 5), bool)
    y[1], y[2], mask[3, 2:], y[4, 0] = 1e17 * y[1], 3, False, np.nan
    return H, y, mask


@pytest.mark.slow
def test_failures_cost_the_others_nothing():
    H, y, mask = mixed_batch()
    result = jmmse.regress(H, y, mask=mask, check=False)
    assert_array_equal(result[1].status, [0, 0, 0, Status.UNDETERMINED, Status.INVALID_Y])
    for got, want in zip(summary(result), least_squares(H, y[:2]), strict=True):
        assert_allclose(got[:2], want)
        assert np.isnan(got[3:]).all()
    post, info = result
    assert np.isnan([post.p_value[3:], post.interval(0.9)[0][3:], post.sample(jax.random.key(0))[3:]]).all()
    assert np.isnan([info.chi2[3:], info.residual_dof[3:]]).all()
    with pytest.raises(jmmse.EstimationError, match=r"index 3.*leave one over to measure the noise"):
        jmmse.regress(H, y, mask=mask)


def test_gradients_beside_failures():
    H, y, mask = mixed_batch()
    change, scale = draw(np.random.default_rng(7), 6, 5), np.array([1, 1e17])[:, None]

    def loss(mean, stderr, noise_scale, dof, log_evidence):
        return (mean[:2] / scale).sum() + (stderr[:2] / scale).sum() + log_evidence[:2].sum()

    def moved(t):
        return H + t * change[:2].T, y + t * jnp.pad(change[2:4] * scale, [(0, 3), (0, 0)])

    found = jax.jit(jax.grad(lambda t: loss(*summary(jmmse.regress(*moved(t), mask=mask)))))(0.0)
    assert_allclose(found, slope(lambda t: loss(*least_squares(moved(t)[0], np.asarray(moved(t)[1][:2])))), rtol=1e-6)


@pytest.mark.slow
def test_second_derivatives_of_p_values_and_intervals():
    rng = np.random.default_rng(8)
    H, y = draw(rng, 6, 2), draw(rng, 6)

    def ours(r):
        post, _ = jmmse.regress(H, y, noise=Diagonal(r ** jnp.arange(6.0)))
        return post.p_value[0] + post.interval(r / 2)[1][1]

    def theirs(r):
        fit = sm.WLS(y, H, r ** -np.arange(6.0)).fit()
        return fit.pvalues[0] + fit.conf_int(1 - r / 2)[1, 1]

    curvature = slope(lambda s: slope(lambda t: theirs(1.3 + s + t), 1e-4), 1e-4)
    assert_allclose(jax.jit(jax.hessian(ours))(1.3), curvature, rtol=1e-5)


def test_vmap_factors_a_shared_model_once():
    H, y, _ = mixed_batch()

    def one(y):
        post, _ = jmmse.regress(H, y)
        return post._unscaled._cov, post.stderr

    assert_allclose(jax.vmap(one, out_axes=(None, 0))(y[:2])[1], least_squares(H, y[:2])[1])


@pytest.mark.slow
@pytest.mark.parametrize("dof, complex_", [(1, False), (2, True), (20, False)])
def test_intervals_and_p_values_are_calibrated_in_float32(dof, complex_):
    rng, theta = np.random.default_rng(dof), np.array([280.0, 0.5, 0])
    H = np.c_[np.ones(dof + 3), 2000 + np.arange(dof + 3), draw(rng, dof + 3)]
    y = H @ theta + rng.uniform(0.1, 10, (200_000, 1)) * draw(rng, 200_000, dof + 3, complex_=complex_)
    with jax.enable_x64(False):
        post, _ = jmmse.regress(H, y)
        low, high = np.real(post.interval(0.9))
        assert stats.kstest(post.p_value[:, 2], "uniform").statistic < 0.005
    assert_allclose(((low < theta) & (theta < high)).mean(0), 0.9, atol=0.003)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jmmse.regress(np.ones(3), np.ones(3)), ValueError, r"H\[:, None\]"),
        (lambda: jmmse.regress(Gaussian([0.0], 1.0), np.ones((3, 1))), TypeError, "H and y come first"),
        (lambda: jmmse.regress(np.ones((3, 1)), np.ones(3), prior=1.0), TypeError, "prior must be"),
        (lambda: jmmse.regress(np.ones((3, 1)), np.ones((3, 2))), ValueError, "Transpose"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
