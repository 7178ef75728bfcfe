"""Arrays as users hold them, turned into arrays that JAX takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import is_traced
from .labels import is_pandas


def split_mask(value: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """A numeric array and, if it came with masked entries, where it is not masked."""
    if isinstance(value, jax.Array):
        return value, None
    if type(value) in (int, float, complex):
        return value * 1.0, None  # a Python number keeps its weak type
    if isinstance(value, (list, tuple)) and is_traced(value):
        return jnp.asarray(value), None
    try:
        masked = np.ma.asarray(value if isinstance(value, (np.ndarray, list, tuple)) else np.asarray(value))
        array = np.asarray(masked.data)
        if array.dtype == object and array.ndim:
            typed = np.array(array.tolist())
            objects = value if is_pandas(value) else array  # only pandas can turn its NA into NaN
            array = typed if typed.dtype.kind in "bc" else np.asarray(objects.astype(float))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers, with NaN for gaps: {error}") from None
    if not (array.dtype == bool or (jnp.issubdtype(array.dtype, jnp.number) and array.dtype.kind != "m")):
        given = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be an array of numbers, not {given}.")
    dtype = array.dtype.newbyteorder("=") if array.dtype.kind != "V" else array.dtype
    if dtype.kind in "iu" and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        dtype = np.dtype(float)  # narrowing to 32-bit integers would wrap around
    if dtype in (np.longdouble, np.clongdouble):
        dtype = np.dtype(complex if dtype.kind == "c" else float)
    return array.astype(dtype, copy=False), ~np.ma.getmaskarray(masked) if np.ma.is_masked(masked) else None


def as_array(value: Any, name: str) -> Array:
    """A floating-point JAX array. Masked entries become NaN, and so fail wherever they are used."""
    array, present = split_mask(value, name)
    array = jnp.asarray(array)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        array = array * 1.0  # weakly typed, so that integers never widen float32
    return array if present is None else jnp.where(present, array, jnp.nan)
