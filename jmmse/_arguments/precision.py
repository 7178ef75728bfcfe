"""Narrowing that keeps what a number means: a variance of inf is a gap or a flat prior, and one of 0 is exact.

A number out of the narrower type's range becomes the nearest normal number of that type.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# XLA on a CPU reads an array in place if it starts at a multiple of this many bytes, and otherwise copies it.
ALIGNMENT = 64


def cast(a: Any, dtype: DTypeLike, copy: bool = False) -> Any:
    """A NumPy or JAX array as `dtype`. With `copy`, a NumPy array is never returned itself."""
    dtype = np.dtype(dtype)
    if not isinstance(a, np.ndarray):
        narrows = jnp.issubdtype(a.dtype, jnp.inexact) and jnp.finfo(a.dtype).bits > jnp.finfo(dtype).bits
        return (_saturate(a, dtype, jnp) if narrows else a).astype(dtype)
    # NumPy copies several times faster than XLA would, since it asks for huge pages.
    if a.dtype == dtype and not copy and not (a.flags.c_contiguous and a.ctypes.data % ALIGNMENT):
        return a
    result = _aligned_empty(a.shape, dtype)
    try:
        # The processor's flags say whether anything left the range, so ordinary data take one pass.
        with np.errstate(over="raise", under="raise", invalid="ignore"):
            np.copyto(result, a, "unsafe")
    except FloatingPointError:
        np.copyto(result, _saturate(a, dtype, np), "unsafe")
    return result


def within_range(number: float | complex, dtype: DTypeLike) -> float | complex:
    """A Python number that JAX can narrow to `dtype`."""
    if isinstance(number, complex):
        return complex(within_range(number.real, dtype), within_range(number.imag, dtype))
    if number == 0 or not math.isfinite(number):
        return number
    smallest, largest = _normal_range(dtype)
    return math.copysign(min(max(abs(number), smallest), largest), number)


def _saturate(a: Any, dtype: np.dtype, xp: Any) -> Any:
    if a.dtype.kind == "c":
        parts = xp.stack([_saturate(a.real, dtype, xp), _saturate(a.imag, dtype, xp)], axis=-1)
        return parts.view(np.result_type(parts.dtype, 1j))[..., 0]  # 1j * inf would give NaN
    (smallest, largest), size = _normal_range(dtype), abs(a)
    outside = ((size > 0) & (size < smallest)) | ((size > largest) & (size < np.inf))
    return xp.where(outside, xp.sign(a) * xp.where(size < 1, smallest, largest), a)


def _normal_range(dtype: DTypeLike) -> tuple[float, float]:
    limits = np.finfo(np.dtype(dtype))
    return float(limits.smallest_normal), float(limits.max)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)
