"""Lists of coordinates, as `Gaussian.marginal` and `condition` take them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import is_traced


def as_indices(indices: Any, n: int, hint: str = "") -> Any:
    """Distinct coordinates from 0 to n - 1, shape (k,). If traced ones are not, they all become n."""
    if isinstance(indices, slice):
        indices = range(n)[indices]
    traced = is_traced(indices)
    index = jnp.atleast_1d(jnp.asarray(indices)) if traced else np.atleast_1d(indices)
    if index.size and not jnp.issubdtype(index.dtype, jnp.integer):
        hint = " For the positions where a mask is true, pass np.flatnonzero(mask)." if index.dtype == bool else ""
        raise TypeError(f"indices must be integers or a slice, not {index.dtype}.{hint}")
    if index.ndim != 1:
        raise ValueError(f"indices must have shape (k,), not {index.shape}. For a list per problem, use jax.vmap.")
    if traced:
        index = index.astype(int)
        valid = ((index >= -n) & (index < n)).all() & (jnp.diff(jnp.sort(index % n)) > 0).all()
        return jnp.where(valid, index % n, n).astype(jnp.int32)
    if (outside := (index < -n) | (index >= n)).any():
        raise ValueError(f"indices holds {index[outside][0]}, which is out of range for {n} coordinates.{hint}")
    index = (index.astype(int) % n).astype(np.int32)
    if (counts := np.bincount(index, minlength=1)).max() > 1:
        raise ValueError(f"indices must be distinct, but coordinate {counts.argmax()} is repeated.")
    return index


def selection(index: Array, n: int, dtype: Any) -> Array:
    """The rows of the identity that pick these coordinates, (k, n); NaN if they are not valid."""
    return jnp.where(index[:, None] < n, index[:, None] == jnp.arange(n), jnp.nan).astype(dtype)


def take(a: Array, index: Array, axis: int) -> Array:
    """The entries at these coordinates; NaN if they are not valid."""
    return jnp.take(a, index, axis, mode="fill", fill_value=np.nan)


def check_index(index: tuple[Any, ...], batch: tuple[int, ...], kind: str) -> None:
    """Raise as NumPy would for an index that is known: JAX clamps one that is out of range."""
    if not is_traced(index):
        try:
            np.broadcast_to(False, batch)[index]
        except IndexError as error:
            raise IndexError(
                f"A {kind} is indexed over its batch axes, {batch}: {error}. For coordinates, use marginal."
            ) from None
