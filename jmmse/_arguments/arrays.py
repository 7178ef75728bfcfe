"""Arrays as users hold them, turned into arrays that JAX takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import is_traced, with_promotion
from .containers import unpack
from .precision import cast, within_range


def split_mask(value: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """A numeric array and, if it came with masked entries, where it is not masked.

    The array may be the caller's own, so pass it to a computation and do not keep it.
    """
    return _read(value, name, np.nan, copy=False)


def as_array(value: Any, name: str) -> Array:
    """A floating-point JAX array. Masked entries become NaN, and so fail wherever they are used."""
    array, present = _read(value, name, np.nan, copy=True)
    if present is not None:
        array = np.where(present, array, np.nan)
        array = cast(array, _jax_type(array.dtype))
    array = jax.device_put(array) if isinstance(array, np.ndarray) else jnp.asarray(array)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else _weakly_typed(array)


def as_mask(value: Any, observed: str) -> Any:
    """A boolean array that says where the argument named `observed` is. A gap in it is false."""
    mask, present = _read(value, "mask", False, copy=False)
    if getattr(mask, "dtype", None) != np.bool:
        raise TypeError(f"mask must be boolean, True where {observed} is observed. For zeros and ones, pass mask != 0.")
    return mask if present is None else mask & present


def _read(value: Any, name: str, gap: float | bool, copy: bool) -> tuple[Any, np.ndarray | None]:
    if isinstance(value, jax.Array):
        return value, None
    if type(value) in (int, float, complex):
        number = float(value) if type(value) is int else value  # a Python number keeps its weak type
        return within_range(number, jax.dtypes.canonicalize_dtype(float)), None
    if isinstance(value, (list, tuple)) and is_traced(value):
        return _stack_traced(value, name), None
    array, masked = unpack(value, name, gap)
    if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        given = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be an array of numbers, not {given}.")
    return cast(array, _jax_type(array.dtype), copy), ~masked if masked.any() else None


def _jax_type(dtype: np.dtype) -> np.dtype:
    """The type in which JAX, as it is now set, can hold these numbers."""
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.type in (np.longdouble, np.clongdouble):
        dtype = np.dtype(complex if dtype.kind == "c" else float)
    held = jax.dtypes.canonicalize_dtype(dtype)
    # Narrowing to 32-bit integers would wrap around.
    return np.dtype(np.float32) if dtype.kind in "iu" and held != dtype else held


@with_promotion
def _weakly_typed(integers: Array) -> Array:
    """As floats that never widen float32."""
    return integers * 1.0


@with_promotion
def _stack_traced(items: Any, name: str) -> Array:
    def entry(item: Any) -> Any:
        array, present = split_mask(item, name)
        return array if present is None else as_array(item, name)

    return jnp.asarray(jax.tree.map(entry, items))
