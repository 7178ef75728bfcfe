"""Narrowing that keeps what a number means: a variance of inf is a gap or a flat prior, and one of 0 is exact."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def cast(a: Any, dtype: DTypeLike, copy: bool = False) -> Any:
    """A NumPy or JAX array as `dtype`. A number out of that type's range becomes the nearest normal number."""
    dtype = jnp.dtype(dtype)
    if a.dtype == dtype or a.dtype.kind not in "fc" or jnp.finfo(a.dtype).bits <= jnp.finfo(dtype).bits:
        return a.astype(dtype, copy=copy)
    if isinstance(a, np.ndarray) and a.ndim:
        try:
            # The processor's flags say whether anything left the range, so ordinary data take one pass.
            with np.errstate(over="raise", under="raise", invalid="ignore"):
                return a.astype(dtype)
        except FloatingPointError:
            pass
    return _saturate(a, dtype).astype(dtype)


def _saturate(a: Any, dtype: np.dtype) -> Any:
    if a.dtype.kind == "c":
        real, imag = _saturate(a.real, dtype), _saturate(a.imag, dtype)
        return _namespace(a).stack([real, imag], axis=-1).view(a.dtype)[..., 0]  # 1j * inf would give NaN
    xp, limits, size = _namespace(a), jnp.finfo(dtype), abs(a)
    smallest, largest = float(limits.smallest_normal), float(limits.max)
    outside = ((size > 0) & (size < smallest)) | ((size > largest) & (size < np.inf))
    return xp.where(outside, xp.sign(a) * xp.where(size < 1, smallest, largest), a)


def _namespace(a: Any) -> Any:
    return np if isinstance(a, np.ndarray) else jnp
