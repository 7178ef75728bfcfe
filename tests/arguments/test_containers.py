"""Whatever holds an array gives the clean answer, or an error whose mend works."""

import datetime
import decimal

import dask.array
import jax
import netCDF4
import numpy as np
import pandas as pd
import pint
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jmmse
from jmmse import Diagonal, Gaussian
from jmmse._arguments import as_array, split_mask

H = np.vander([0.0, 1, 3, 4, 7], 2, increasing=True)
Y = np.array([[2.0, 3, 3, 5, 6], [1, 0, 4, 4, 9]])
OBSERVED = np.array([[True, True, False, True, True], [False, True, True, True, True]])
FITS = [np.linalg.lstsq(H[rows], y[rows])[0] for y, rows in zip(Y, OBSERVED, strict=True)]
MASKED = np.ma.array(np.where(OBSERVED, Y, -999), mask=~OBSERVED)
UNITS = pint.UnitRegistry()


def line(H=H, y=Y, noise=1.0, **options):
    return jmmse.posterior(Gaussian(np.zeros(2), np.inf), H, y, noise=noise, **options)[0].mean


@pytest.mark.parametrize(
    "y",
    [
        dask.array.from_array(MASKED, (1, 3)),
        list(MASKED),
        (MASKED[0], dask.array.from_array(MASKED[1])),
        [list(row) for row in MASKED],
        MASKED.astype(object),
    ],
    ids=["Dask", "list", "mixed tuple", "masked constants", "objects"],
)
def test_a_mask_survives_whatever_holds_it(y):
    assert_allclose(line(y=y), FITS)
    assert_array_equal(as_array(y, "y"), np.where(OBSERVED, Y, np.nan))


def test_a_variable_of_a_netcdf_file_keeps_its_mask_and_may_name_its_units(tmp_path):
    with netCDF4.Dataset(tmp_path / "y.nc", "w") as file:
        dims = [file.createDimension(*dim) for dim in (("site", 2), ("time", 5))]
        y = file.createVariable("y", "f8", dims, fill_value=-999)
        y[:], y.units = MASKED, "K"
        assert_allclose(line(y=y), FITS)


@given(st.lists(st.booleans(), min_size=8, max_size=8), st.lists(st.integers(0, 3), min_size=2, max_size=2))
def test_lists_of_any_depth_hold_the_same_entries(masked, depths):
    def as_lists(a, depth):
        return [as_lists(item, depth - 1) for item in a] if depth and a.ndim else a

    whole = np.ma.array(np.arange(8.0), mask=masked).reshape(2, 2, 2)
    array, present = split_mask([as_lists(*pair) for pair in zip(whole, depths, strict=True)], "y")
    assert_array_equal(True if present is None else present, ~whole.mask)
    assert_array_equal(array[~whole.mask], whole.compressed())


def test_a_list_may_mix_traced_numbers_with_masked_ones():
    stacked = jax.jit(lambda x: as_array([[x, 1], np.ma.array([2, 3], mask=[True, False])], "A"))(0.5)
    assert_array_equal(stacked, [[0.5, 1], [np.nan, 3]])


@pytest.mark.parametrize("dtype", ["Float64", "Int32", object])
def test_gaps_in_pandas_raise_until_they_are_masked(dtype):
    y = pd.DataFrame(Y).astype(dtype).where(OBSERVED, pd.NA)
    with pytest.raises(jmmse.EstimationError, match=r"2 of 2 .* INVALID_Y"):
        line(y=y)
    assert_allclose(line(y=y, mask=y.notna()), FITS)
    if dtype is not object:
        assert_allclose(line(y=y, mask=np.isfinite(y)), FITS)


@pytest.mark.parametrize(
    "mask",
    [
        pd.DataFrame(OBSERVED, dtype="boolean").where(OBSERVED),
        pd.DataFrame(OBSERVED).where(OBSERVED),
        np.where(OBSERVED, True, pd.NA),
        np.where(OBSERVED, True, None).tolist(),
        [pd.array(row, "boolean") for row in np.where(OBSERVED, True, None)],
        pl.DataFrame(np.where(OBSERVED, True, None).tolist(), orient="row"),
        np.ma.array(np.ones((2, 5), bool), mask=~OBSERVED),
    ],
    ids=["nullable", "NaN", "NA", "None", "pandas arrays", "polars", "masked"],
)
def test_a_gap_in_a_mask_is_not_observed(mask):
    assert_allclose(line(y=MASKED.data, mask=mask), FITS)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"units": True, "unit": H[:, 1]}),
        pd.DataFrame({"one": pd.array([1] * 5), "t": H[:, 1]}),
        pd.DataFrame({"one": 1, "t": map(decimal.Decimal, H[:, 1])}),
        pl.DataFrame({"one": [1] * 5, "t": H[:, 1]}),
    ],
    ids=["boolean", "nullable", "decimal", "polars"],
)
def test_a_frame_may_have_columns_of_several_types(frame):
    assert_allclose(line(frame, MASKED), FITS)


def test_nullable_float32_stays_float32():
    assert as_array(pd.Series([1, None], dtype="Float32"), "y").dtype == np.float32


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("y", Y * UNITS.m),
        ("y", list(Y * UNITS.m)),
        ("y", [[entry * UNITS.m for entry in Y[0]]]),
        ("y", pd.Series([entry * UNITS.m for entry in Y[0]], dtype=object)),
        ("y", xr.DataArray(Y * UNITS.m)),
        ("noise", 4 * UNITS.cm**2),
        ("H", H * UNITS.percent),
    ],
    ids=["array", "rows", "numbers", "objects", "xarray", "number", "percent"],
)
def test_units_are_never_stripped(name, value):
    with pytest.raises(TypeError, match=rf"{name} has units .*m_as"):
        line(**{name: value})


DAYS = np.datetime64("2020-01-01", "ns") + H[:, 1].astype("m8[D]")
DATES = DAYS.astype("M8[D]").tolist()


@pytest.mark.parametrize(
    "H",
    [
        np.stack([DAYS, DAYS], -1),
        [[1.0, day] for day in DAYS],
        [[1.0, day - DAYS[0]] for day in DAYS],
        [[1.0, date] for date in DATES],
        [[1, datetime.timedelta(1)]] * 5,
        [np.ones(2), DAYS[:2]] * 2 + [np.ones(2)],
        pd.DataFrame({"one": 1.0, "t": DAYS}),
        pd.DataFrame({"one": 1.0, "t": pd.DatetimeIndex(DAYS, tz="UTC")}),
        pd.DataFrame({"one": 1.0, "t": pd.DatetimeIndex(DAYS).to_period("D")}),
        pl.DataFrame({"one": [1.0] * 5, "t": DAYS}),
        pl.DataFrame({"one": [1.0] * 5, "t": DATES}),
        pl.DataFrame({"one": [1.0] * 5, "t": DAYS - DAYS[0]}),
    ],
    ids=lambda H: type(H).__module__.partition(".")[0],
)
def test_dates_are_never_read_as_ticks(H):
    with pytest.raises(TypeError, match=r"H holds dates .*timedelta64"):
        line(H)


@pytest.mark.parametrize("dates", [DAYS, DATES, pd.Series(DAYS), pl.Series(DATES)], ids=lambda d: type(d).__name__)
def test_the_advice_for_dates_works(dates):
    t = np.asarray(dates, "datetime64[us]")
    assert_array_equal((t - t[0]) / np.timedelta64(1, "D"), H[:, 1])


def test_a_value_does_not_follow_later_changes_to_its_array():
    variances = np.ones(1024)
    covariance = Diagonal(variances)
    variances[:] = 2
    assert (covariance.variances == 1).all()


COLUMN = Gaussian([[1.0], [0.5]], 9.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jmmse.posterior(COLUMN, H, Y, noise=1.0),
        lambda: jmmse.posterior(COLUMN, H[:1], [[2.0]], noise=1.0),
        lambda: jmmse.estimator(COLUMN, H, noise=1.0),
        lambda: jmmse.condition(COLUMN, [0], [1.0]),
        lambda: jmmse.condition(COLUMN, [1], [1.0]),
        lambda: COLUMN.affine(H),
        lambda: COLUMN.log_prob([1.0, 2.0]),
        lambda: Gaussian(COLUMN.mean, np.eye(2)),
        lambda: Gaussian(COLUMN.mean, Diagonal([1.0, 2.0])),
        lambda: line(y=Y[0, :, None]),
        lambda: line(mask=OBSERVED[0, :, None]),
    ],
)
def test_a_column_vector_is_called_one(call):
    with pytest.raises(ValueError, match=r"column vector.*\[\.\.\., 0\]") as error:
        call()
    assert "transposed" not in str(error.value)
