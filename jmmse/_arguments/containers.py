"""What holds an array: lists, masked arrays, pandas, polars, xarray, Dask and the variables of netCDF files.

None of those libraries is imported. ``np.asarray`` takes them all, but drops masks and units, and reads dates as ticks.
"""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

Unpacked = tuple[np.ndarray, Any]  # the entries, and which are masked or `np.ma.nomask`


def unpack(value: Any, name: str, gap: float | bool) -> Unpacked:
    """The entries of `value`, with `gap` for None and ``pd.NA``. Raises for dates and for quantities with units."""
    if isinstance(value, (list, tuple)) and _holds_arrays(value):
        array, masked = _stack([unpack(item, name, gap) for item in value], name)
    else:
        value = value if type(value) is np.ndarray else _as_numpy(value, name, gap)
        array, masked = np.asarray(value), np.ma.getmask(value)
    if array.dtype.kind in "mM":
        raise _times_error(name)
    return _from_objects(array, name, gap) if array.dtype == object and array.ndim else array, masked


def check_no_units(value: Any, name: str) -> None:
    """Raise for a quantity of pint, astropy or unyt. A unit that is only text, as in a file, is a mere note."""
    for attribute in ("units", "unit"):
        unit = getattr(value, attribute, None)
        if unit is not None and not np.isscalar(unit):
            raise TypeError(
                f"{name} has units ({unit}), which jmmse does not convert. Pass plain numbers in one system of units, "
                "with variances in their squares: q.m_as(unit) for pint, q.to_value(unit) for astropy or unyt, and "
                "a.pint.to(unit).pint.magnitude for a column or a DataArray."
            )


def _as_numpy(value: Any, name: str, gap: float | bool) -> np.ndarray:
    """An array that may be masked, and may hold objects."""
    if hasattr(type(value), "dims") and hasattr(type(value), "data"):  # xarray
        value = value.data
    if not hasattr(type(value), "iloc"):  # pandas would take "unit" for the name of a column
        check_no_units(value, name)
    if hasattr(type(value), "__dask_graph__"):
        value = value.compute()
    columns = _column_types(value)
    for column in columns:
        check_no_units(column, name)
        if hasattr(column, "is_temporal") and column.is_temporal():  # polars
            raise _times_error(name)

    # NumPy would get nullable or mixed columns from pandas as objects, which is a hundred times slower.
    plain = [getattr(column, "numpy_dtype", column) for column in columns]
    if plain and all(isinstance(column, np.dtype) and column.kind in "biufc" for column in plain):
        if any(hasattr(column, "numpy_dtype") for column in columns):
            return value.to_numpy(np.result_type(*plain, gap), na_value=gap)
        if len(plain) > 1:
            return value.to_numpy(np.result_type(*plain))
    with _as_numbers(name):
        return np.asanyarray(value)


def _column_types(value: Any) -> set[Any]:
    if hasattr(type(value), "columns"):
        return set(getattr(value, "dtypes", ()))
    return {getattr(value, "dtype", None)}


def _holds_arrays(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, jax.tree.leaves(items)))
    return any(hasattr(kind, "__array__") and not issubclass(kind, np.generic) for kind in kinds)


def _stack(parts: list[Unpacked], name: str) -> Unpacked:
    with _as_numbers(name):
        array = np.array([part for part, _ in parts])
    if all(masked is np.ma.nomask for _, masked in parts):
        return array, np.ma.nomask
    return array, np.array([np.broadcast_to(masked, part.shape) for part, masked in parts])


def _from_objects(objects: np.ndarray, name: str, gap: float | bool) -> np.ndarray:
    items = [gap if _is_gap(item) else item for item in objects.flat]
    for item in {type(item): item for item in items}.values():
        if hasattr(item, "strftime") or isinstance(item, (datetime.timedelta, np.datetime64, np.timedelta64)):
            raise _times_error(name)
        check_no_units(item, name)
    with _as_numbers(name):
        array = np.array(items)
        return (array if array.dtype.kind in "bc" else np.array(items, float)).reshape(objects.shape)


def _is_gap(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType" or (isinstance(item, float) and item != item)


@contextlib.contextmanager
def _as_numbers(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers, with NaN for gaps: {error}") from None


def _times_error(name: str) -> TypeError:
    return TypeError(
        f"{name} holds dates or durations, and must be an array of numbers. Choose an origin near the data and a unit: "
        'for days, t = np.asarray(dates, "datetime64[us]"), and then (t - t[0]) / np.timedelta64(1, "D").'
    )
