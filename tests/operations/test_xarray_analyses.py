"""Regression, prediction and results as priors, on labelled arrays."""

import dask
import jax
import numpy as np
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jmmse
import jmmse.xarray

DIMS = {"obs_dim": "day", "param_dim": "term"}
RNG = np.random.default_rng(0)


def design(days):
    return xr.DataArray(np.vander(days, 2, True), {"day": days, "term": ["level", "trend"]})


H, NEW = design(np.arange(8.0)), design(np.array([-1.0, 3.5, 12]))
Y = xr.DataArray(RNG.normal(size=(8, 3)), {"day": H.day, "site": list("abc")})
Y[1, 1] = Y[6, 2] = np.nan


def regress(H=H, y=Y, **options):
    return jmmse.xarray.regress(H, y, **DIMS, cov=True, **options)


def posterior(prior, H=H, y=Y):
    return jmmse.xarray.posterior(prior, H, y, noise=0.5, **DIMS, cov=True)


def predict(result, H=NEW, **options):
    return jmmse.xarray.predict(result, H, param_dim="term", **options)


def test_fits_and_bands_are_those_of_statsmodels_and_stay_lazy():
    noise = xr.DataArray([0.0, 1.0], {"of": ["curve", "data"]})
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")), jax.enable_x64(False):
        result = regress(H[::-1], Y.chunk())
        band = predict(result, NEW[:, ::-1], level=0.9, noise=noise)
    result, band = dask.compute(result, band)
    assert set(band) == {"predicted_mean", "lower", "upper"} and band.lower.dims == ("site", "day", "of")
    for site in "abc":
        fit, found = sm.OLS(Y.sel(site=site).values, H.values, missing="drop").fit(), result.sel(site=site)
        assert_allclose([found.posterior_mean, found.stderr, found.p_value], [fit.params, fit.bse, fit.pvalues])
        assert_allclose([found.noise_scale, found.dof, found.status], [fit.scale, fit.df_resid, 0])
        frame = fit.get_prediction(NEW.values).summary_frame(0.1)
        assert_allclose(band.predicted_mean.sel(site=site, of="data"), frame["mean"])
        assert_allclose(band.lower.sel(site=site), frame[["mean_ci_lower", "obs_ci_lower"]])
        assert_allclose(band.upper.sel(site=site), frame[["mean_ci_upper", "obs_ci_upper"]])


def test_the_band_of_a_posterior_is_gaussian():
    result = posterior(jmmse.Gaussian([0.0, 0.0], 1.0))
    band = predict(result, noise=0.5)
    var = (NEW * result.posterior_cov * NEW.rename(term="term_2")).sum(["term", "term_2"]) + 0.5
    xr.testing.assert_allclose(band.upper - band.predicted_mean, stats.norm.ppf(0.975) * np.sqrt(var.T))


@pytest.mark.parametrize("store", ["zarr", "netcdf"])
@pytest.mark.slow
def test_a_stored_result_is_the_next_prior(store, tmp_path):
    def through_a_file(result, name):
        if store == "zarr":
            result.to_zarr(tmp_path / name, zarr_format=2)
        else:
            result.to_netcdf(tmp_path / name)
        return xr.open_dataset(tmp_path / name, engine=store.replace("cdf", "cdf4"), chunks={})

    prior = jmmse.Gaussian([0.1, 0.2], 2.0)
    for name, operation in {"regress": lambda p, H, y: regress(H, y, prior=p), "posterior": posterior}.items():
        first, whole = operation(prior, H[:4], Y[:4]), operation(prior, H, Y)
        with through_a_file(first, name) as stored:
            xr.testing.assert_identical(stored.compute(), first)
            shuffled = stored.isel(site=[2, 0, 1], term=[1, 0])
            second = operation(shuffled, H[4:], Y[4:]).compute()
        for summed in {"log_evidence", "chi2", "residual_dof"} & set(whole):
            second[summed] += first[summed]
        xr.testing.assert_allclose(second, whole)


def test_a_failed_pixel_is_named_once_and_then_stays_nan():
    y = Y.where((Y.site != "b") | (Y.day > 5))
    with pytest.raises(jmmse.EstimationError, match=r"measure the noise.*site=b"):
        regress(y=y)
    result = regress(y=y, check=False)
    assert_array_equal(predict(result).lower.isnull().any("day"), [False, True, False])
    assert_array_equal(regress(prior=result, check=False).status, [0, jmmse.Status.INVALID_PRIOR, 0])


@pytest.mark.slow
def test_a_band_that_the_stored_covariance_cannot_give_is_refused():
    years, y = (H * [1, 1] + [0, 6000]).astype("f4"), Y.astype("f4")
    result = regress(years, y)
    assert {a.dtype for a in result.drop_vars("status").values()} == {np.dtype("f4")}
    with pytest.raises(jmmse.EstimationError, match=r"subtract a reference.*float64"):
        predict(result, years)
    assert predict(regress(years.astype(float), Y), years).lower.notnull().all()
    with pytest.raises(jmmse.EstimationError, match=r"^(?!.*float64).*subtract a reference"):
        predict(regress(H + np.array([0, 1e9]), Y), H + np.array([0, 1e9]))
    band = predict(result, years, check=False)
    assert band.lower.isnull().any() and band.predicted_mean.notnull().all()


def test_a_precision_that_was_rounded_to_float32_keeps_its_rank_beside_float64_data():
    W = np.array([[0.3], [0.7]])
    with jax.enable_x64(False):
        prior = jmmse.Gaussian([0.0, 0.0], jmmse.Precision(W @ W.T))
        assert_array_equal(posterior(prior).residual_dof, [7, 6, 6])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: predict(r.drop_vars("posterior_cov")), ValueError, "cov=True"),
        (lambda r: predict(r.drop_vars("dof")), ValueError, "has no dof"),
        (lambda r: predict(r.posterior_mean), TypeError, "must be the Dataset"),
        (lambda r: predict(r, NEW[:, :1]), ValueError, "different labels along 'term'"),
        (lambda r: predict(r.sel(term="trend")), ValueError, "param_dim is 'term'"),
        (lambda r: predict(r, level=95), ValueError, "between 0 and 1"),
        (lambda r: predict(r, noise=-1), ValueError, "must be a variance"),
        (lambda r: predict(r, noise=[1, 2, 3]), ValueError, "or a DataArray"),
        (lambda r: regress(prior=r.expand_dims("day")), ValueError, "counts observations"),
        (lambda r: regress(prior="flat"), TypeError, "prior must be"),
    ],
)
def test_mistakes_raise_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(regress())
