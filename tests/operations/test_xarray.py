"""Labelled and out-of-core arrays."""

import dask
import dask.array
import distributed
import jax
import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, gain_form, random_cov

import jmmse
import jmmse.xarray

SITES, DAYS, TERMS = list("abcdef"), [10, 20, 30, 40, 50], ["level", "trend"]
MEAN, P = np.array([0.1, -0.7]), np.array([[1.3, 0.4], [0.4, 0.9]])  # none of them is a float32


def inputs(seed=0, complex_=False):
    rng = np.random.default_rng(seed)
    y = xr.DataArray(draw(rng, 6, 5, complex_=complex_), {"site": SITES, "day": DAYS})
    H = xr.DataArray(draw(rng, 5, 2, complex_=complex_), {"day": DAYS, "term": TERMS})
    y[1, 2] = y[4, :2] = np.nan
    return H, y, y.copy(data=rng.uniform(0.3, 3, (6, 5)))


def solve(H, y, noise, prior=None, **options):
    options = {"obs_dim": "day", "param_dim": "term", "cov": True} | options
    return jmmse.xarray.posterior(jmmse.Gaussian(MEAN, P) if prior is None else prior, H, y, noise=noise, **options)


def assert_textbook(result, H, y, R, tolerance=1e-12):
    """Against each site's own rows, with the missing ones struck out. R holds variances, or is one matrix."""
    for site in SITES:
        values, found = y.sel(site=site).values, result.sel(site=site)
        observed = ~np.isnan(values)
        noise = np.diag(R.broadcast_like(y).sel(site=site)) if isinstance(R, xr.DataArray) else R
        mean, cov, log_evidence = gain_form(MEAN, P, H.values[observed], values[observed], noise[observed][:, observed])
        assert_allclose(found.posterior_mean, mean, atol=tolerance, rtol=0)
        assert_allclose(found.posterior_cov, cov, atol=tolerance, rtol=0)
        assert_allclose(found.posterior_std, np.sqrt(cov.diagonal().real), atol=tolerance, rtol=0)
        assert_allclose(found.log_evidence, log_evidence, atol=10 * tolerance, rtol=0)
        e = values[observed] - H.values[observed] @ MEAN
        S = H.values[observed] @ P @ H.values[observed].conj().T + noise[observed][:, observed]
        assert_allclose(found.chi2, (e.conj() @ np.linalg.solve(S, e)).real, atol=20 * tolerance, rtol=0)
        assert found.status == 0 and found.residual_dof == observed.sum()


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_dimensions_and_labels_does_not_matter(seed):
    H, y, R = inputs(seed)
    rng = np.random.default_rng(seed)

    def shuffled(a):
        return a.isel({dim: rng.permutation(a.sizes[dim]) for dim in a.dims if dim != "term"}).T

    mixed = shuffled(y)
    result = solve(shuffled(H), mixed, shuffled(R))
    assert_textbook(result, H, y, R)
    assert_array_equal(result.site, mixed.site)


@pytest.mark.parametrize("fixed", [{"site": 0}, {"day": 0}, {"site": 0, "day": 0}], ids=str)
def test_noise_variances_broadcast_by_name(fixed):
    H, y, R = inputs()
    assert_textbook(solve(H, y, R.isel(fixed)), H, y, R.isel(fixed, drop=True))


def covariance():
    return xr.DataArray(random_cov(np.random.default_rng(1), 5), {"day": DAYS, "day_2": DAYS})


@pytest.mark.parametrize(
    "held",
    [
        lambda R: R[[4, 2, 0, 1, 3], ::-1].T,
        lambda R: R[::-1, ::-1].drop_vars("day_2"),
        lambda R: R[::-1, ::-1].drop_vars("day"),
        lambda R: R.drop_vars(["day", "day_2"]),
        lambda R: R[:, ::-1].chunk(2),
    ],
    ids=["shuffled", "labelled rows", "labelled columns", "unlabelled", "lazy"],
)
def test_noise_over_obs_dim_and_its_copy_is_a_covariance_matrix(held):
    H, y, _ = inputs()
    result = solve(H, y, held(covariance())).compute()
    assert set(result.dims) == {"site", "term", "term_2"}
    assert_textbook(result, H, y, covariance().values)


def test_noise_matrices_broadcast_by_name():
    H, y, _ = inputs()
    result = solve(H, y, covariance() * xr.DataArray([1.0, 3.0], {"scale": [1, 3]}))
    assert_textbook(result.sel(scale=3), H, y, 3 * covariance().values)


@pytest.mark.parametrize(
    "held",
    [
        lambda y: y.copy(data=np.where(y.isnull(), pd.NA, y)),
        lambda y: y.copy(data=np.where(y.isnull(), None, y)).chunk(),
        lambda y: y.copy(data=dask.array.ma.masked_equal(y.fillna(-999).chunk().data, -999)),
        lambda y: y.assign_coords(status=("day", list("ggbgg")), term="level"),
    ],
    ids=["NA", "lazy objects", "masked", "coordinates that do not reach the result"],
)
def test_y_as_it_is_held(held):
    H, y, _ = inputs()
    assert_textbook(solve(H, held(y), 0.3).compute(), H, y, 0.3 * np.eye(5))


def test_nullable_columns():
    H, y, R = inputs()
    y, R = y.sel(site="b"), R.sel(site="b")
    table = pd.DataFrame({"y": y.to_series(), "R": R.to_series()}, dtype="Float64").to_xarray()
    xr.testing.assert_allclose(solve(H, table.y, table.R), solve(H, y, R).drop_vars("site"), rtol=1e-12)


def test_complex_data_and_a_noise_matrix_in_the_order_of_y():
    H, y, _ = inputs(complex_=True)
    R = random_cov(np.random.default_rng(1), 5, complex_=True)
    assert_textbook(solve(H[::-1], y.chunk(site=6), R).compute(), H, y, R)


def test_a_dimension_of_H_alone_counts_problems_too():
    H, y, R = inputs()
    result = solve(xr.DataArray([1.0, 3.0], {"gain": [1, 3]}) * H, y, R)
    assert result.posterior_mean.dims == ("site", "gain", "term")
    assert_textbook(result.sel(gain=3), 3 * H, y, R)


def test_a_mixture_prior():
    H, y, _ = inputs()
    binary = jmmse.Mixture(np.zeros(2), jmmse.Gaussian([[-1.0], [1.0]], 0.0))
    result = solve(H[:, :1], y.chunk(), 2.0, binary)
    assert_allclose(result.posterior_mean, np.tanh((y * H[:, :1]).sum("day") / 2), atol=1e-12)


def test_coordinates_are_kept_and_the_variables_described():
    H, y, R = inputs()
    y = y.assign_attrs(units="K").assign_coords(height=("site", np.arange(6), {"units": "m"}), hour=("day", range(5)))
    result = solve(H, y, R)
    assert set(result.coords) == {"site", "height", "term", "term_2"}
    assert result.height.attrs == {"units": "m"}
    assert "units" not in result.log_evidence.attrs
    assert result.posterior_cov.sel(term="level", term_2="trend").dims == ("site",)
    flags = dict(zip(result.status.flag_values, result.status.flag_meanings.upper().split(), strict=True))
    assert flags == {status.value: status.name for status in jmmse.Status}
    assert result.status.flag_values.dtype == result.status.dtype
    assert set(solve(H.chunk(), y, R, cov=False)) == set(result) - {"posterior_cov"}
    assert set(result) == {
        "posterior_mean",
        "posterior_std",
        "posterior_cov",
        "log_evidence",
        "chi2",
        "residual_dof",
        "status",
    }
    assert result.posterior_mean.ancillary_variables == "posterior_std status"


def test_repeated_labels_in_one_order_and_unlabelled_rows_match_by_position():
    H, y, R = inputs()
    days = [1, 1, 2, 2, 3]
    assert_textbook(solve(H.assign_coords(day=days), y.assign_coords(day=days), R.drop_vars("day")), H, y, R)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda H, y, R: solve(H[1:], y, R), ValueError, r"y and H have different labels along 'day'.*\[10\]"),
        (lambda H, y, R: solve(H, y[:, 1:], 1.0), ValueError, r"y and H have different labels along 'day'.*\[10\]"),
        (lambda H, y, R: solve(H, y, R[:1]), ValueError, "y and noise .* along 'site'.* and 2 more"),
        (lambda H, y, R: solve(H[[0, 0, 1]], y[:, [0, 1, 0]], 1.0), ValueError, "Labels repeat along 'day'"),
        (lambda H, y, R: solve(H[1:].drop_vars("day"), y, R), ValueError, "'day'"),
        (lambda H, y, R: solve(H.values, y, R), TypeError, "H must be an xarray.DataArray"),
        (lambda H, y, R: solve(H, y.to_dataset(name="t"), R), TypeError, "one variable of a Dataset"),
        (lambda H, y, R: solve(H, y, R, obs_dim="time"), ValueError, "obs_dim is 'time', but the dimensions of y"),
        (lambda H, y, R: solve(H, y, R, param_dim="k"), ValueError, "param_dim is 'k', but the dimensions of H"),
        (lambda H, y, R: solve(H, y, R, param_dim="day"), ValueError, "two different dimensions"),
        (lambda H, y, R: solve(H, y, H**2), ValueError, "Only H may have param_dim"),
        (lambda H, y, R: solve(H, y, jmmse.Diagonal(R)), ValueError, r"batch axes \(6,\)"),
        (lambda H, y, R: solve(H, y, R, jmmse.Gaussian(np.zeros((6, 2)), 1.0)), ValueError, r"batch axes \(6,\)"),
        (lambda H, y, R: solve(H, y, covariance().rename(day_2="d")), ValueError, r"rename\({'d': 'day_2'}\)"),
        (lambda H, y, R: solve(H, y, covariance()[0]), ValueError, "has the dimensions 'day' and 'day_2'"),
        (lambda H, y, R: solve(H, y, covariance()[:, 1:]), ValueError, "of one size"),
        (lambda H, y, R: solve(H, y, covariance().assign_coords(day_2=range(5))), ValueError, "rows and the columns"),
        (lambda H, y, R: solve(H, y, covariance().to_pandas().iloc[::-1, ::-1]), ValueError, "H and noise .* orders"),
        (lambda H, y, R: solve(H, y, R, jmmse.Gaussian(H[0, ::-1], 1.0)), ValueError, "prior and H .* orders"),
        (lambda H, y, R: solve(H, y.assign_coords(status=y.site), R), ValueError, r"y.rename\({'status'"),
        (lambda H, y, R: solve(H, y, R.expand_dims("term_2")), ValueError, "noise has .* named 'term_2'"),
        (lambda H, y, R: solve(H, y.copy(data=pint.Quantity(y.chunk().data, "m")), R), TypeError, "y has units"),
        (lambda H, y, R: solve(H.astype(int).astype("M8[s]"), y, R), TypeError, "H holds dates"),
        (lambda H, y, R: solve(H, y, R, "flat"), TypeError, "prior must be a jmmse.Gaussian"),
        (lambda H, y, R: solve(H[:, :1], y.chunk(), R), ValueError, "a column for each coordinate of the prior"),
        (lambda H, y, R: solve(H, y.astype(str).chunk(), R), TypeError, "y must be an array of numbers"),
        (lambda H, y, R: solve(H, y.chunk(), R, implementation="fast"), ValueError, "implementation must be"),
    ],
)
def test_mistakes_raise_at_the_call(change, error, message):
    with pytest.raises(error, match=message):
        change(*inputs())


def test_a_failure_is_named_by_its_labels_and_costs_no_other_problem():
    H, y, R = inputs()
    good = solve(H, y, R)
    R[1, 2] = np.nan  # where y is missing, so never used
    R[3, 0] = -1
    with pytest.raises(jmmse.EstimationError, match=r"1 of 6 .*INVALID_NOISE.*site=d"):
        solve(H, y, R)
    for result in solve(H, y, R, check=False), solve(H, y.chunk(), R).compute():
        assert result.status.sel(site="d") == jmmse.Status.INVALID_NOISE
        assert result.posterior_mean.sel(site="d").isnull().all()
        xr.testing.assert_identical(result.drop_sel(site="d"), good.drop_sel(site="d"))


def test_nothing_is_read_until_it_is_asked_for_and_chunks_need_not_agree():
    H, y, R = inputs()
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        result = solve(H.chunk(day=2, term=1)[::-1], y.chunk(site=2), R.chunk(site=4))
    assert result.chunksizes["site"] == (2, 2, 2)
    assert_textbook(result.compute(), H, y, R)


def test_an_array_stored_a_day_at_a_time_does_not_become_one_chunk():
    y = xr.DataArray(dask.array.zeros((5, 10**8), chunks=(1, -1)), {"day": DAYS}, ("day", "site"))
    assert max(solve(inputs()[0], y, 1.0).chunksizes["site"]) < 10**7


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("of_H", "of_y", "expected"), [("f8", "f8", "f8"), ("f4", "f4", "f4"), ("f8", "f4", "f8")])
def test_the_precision_is_that_of_the_data(x64, of_H, of_y, expected):
    H, y, _ = inputs()
    H, y, prior = H.astype(of_H), y.astype(of_y), jmmse.Gaussian(MEAN, P)
    with jax.enable_x64(x64):
        lazy = solve(H, y.chunk(), 0.3, prior)
    with jax.enable_x64(not x64):
        result = lazy.compute(scheduler="threads")
    assert lazy.posterior_mean.dtype == result.posterior_mean.dtype == result.log_evidence.dtype == expected
    assert_textbook(result, H, y, 0.3 * np.eye(5), 50 * np.finfo(expected).eps)


def test_whole_seconds_since_1970_keep_their_digits_beside_float32():
    H = xr.DataArray(np.vander(1_700_000_000 + np.arange(5), 2), {"day": DAYS, "term": TERMS[::-1]})
    y = xr.DataArray(np.float32([1, 3, 5, 7, 9]), {"day": DAYS})
    with jax.enable_x64(False):
        result = solve(H, y, 1.0, jmmse.Gaussian([0.0, 0.0], np.inf))
    assert_allclose(result.posterior_mean.sel(term="trend"), 2, rtol=1e-5)


@pytest.mark.slow
def test_zarr_to_zarr_on_a_cluster_in_the_precision_of_the_data(tmp_path):
    H, y, _ = inputs()
    store = {"zarr_format": 2, "consolidated": False}
    y.chunk(site=2).to_dataset(name="y").to_zarr(tmp_path / "in", **store)
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, env={"JAX_ENABLE_X64": "0"}, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        solve(H, xr.open_zarr(tmp_path / "in", **store).y, 0.3).to_zarr(tmp_path / "out", **store)
        assert list(client.run(lambda: jax.config.jax_enable_x64).values()) == [False, False]
        for worker in client.nthreads():  # nor is it left on in the thread that runs the tasks
            assert client.submit(lambda: jax.numpy.zeros(1).dtype, workers=worker, pure=False).result() == "float32"
    result = xr.open_zarr(tmp_path / "out", **store).compute()
    assert_textbook(result, H, y, 0.3 * np.eye(5))
    assert result.status.flag_meanings.startswith("ok ")
