"""Checks on the arguments of the methods that every distribution has. `d` is a Gaussian, a Mixture or a StudentT."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arguments import (
    COORDINATES,
    as_array,
    as_indices,
    broadcast_batches,
    check_index,
    check_vectors,
    indexable,
    is_pandas,
    pair_labels,
)
from .._base import Labels, is_traced
from .._covariance import Covariance, as_covariance

_ROWS = "rows of A"


def affine_arguments(
    d: Any, A: Any, b: Any, noise: Any
) -> tuple[tuple[Array, Array | None, Covariance | None], Labels]:
    """A, b and the noise, and the labels of the result."""
    given: dict[str, Any] = {_name(d): (d, COORDINATES), "A": (A, _ROWS, COORDINATES), "b": (b, _ROWS)}
    A, n = as_array(A, "A"), d._size
    if A.ndim < 2 or A.shape[-1] != n or A.shape[-2] == 0:
        hint = d._column_hint(A.shape[-1]) if A.ndim > 1 else ""
        hint = f" For one row pass {indexable('A', given['A'][0])}[None]." if A.shape == (n,) else hint
        raise ValueError(f"A must have shape (..., k, {n}), a column for each coordinate, not {A.shape}.{hint}")
    k, batches = A.shape[-2], {_name(d): d.batch_shape, "A": A.shape[:-2]}
    if b is not None:
        b = as_array(b, "b")
        check_vectors("b", b.shape, k, f"since A has {k} rows")
        batches["b"] = b.shape[:-1]
    if noise is not None:
        noise = as_covariance(noise, "noise")
        noise._check_size(k, "noise", f"A has {k} rows")
        batches["noise"] = noise._batch_shape
    broadcast_batches(**batches)
    return (A, b, noise), pair_labels(**given, noise=(noise, _ROWS)).of(_ROWS)


def marginal_indices(d: Any, indices: Any) -> Array:
    index = as_indices(indices, d._size, d._column_hint())
    if not len(index):
        raise ValueError("indices must name at least one coordinate.")
    return index


def as_points(d: Any, x: Any) -> Array:
    points = as_array(x, "x")
    hint = d._column_hint(points.shape[-1]) if points.ndim else ""
    check_vectors("x", points.shape, d._size, "an entry for each coordinate", hint)
    broadcast_batches(**{_name(d): d.batch_shape}, x=points.shape[:-1])
    pair_labels(**{_name(d): (d, COORDINATES)}, x=(x, COORDINATES))
    return points


def tail_of(level: Any) -> Any:
    """The probability beyond each end of an interval."""
    if not is_traced(level):
        level = np.asarray(level, float)
        if not ((level > 0) & (level < 1)).all():
            raise ValueError(f"level must be a probability strictly between 0 and 1, such as 0.95, not {level}.")
    if level.ndim:
        raise ValueError(f"level must be one number, not of shape {level.shape}. For several, use jax.vmap.")
    return (1 - level) / 2


def pickers(d: Any, index: Any) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """Two functions that index the batch axes of a leaf as NumPy would. The second keeps once what all share."""
    batch = d.batch_shape
    index = index if isinstance(index, tuple) else (index,)
    check_index(index, batch, type(d).__name__)
    if len(index) == 1 and is_pandas(index[0]) and index[0].shape == batch and np.asarray(index[0]).dtype == bool:
        pair_labels(**{_name(d): (d, COORDINATES)}, index=(index[0],))
    index = tuple(jnp.asarray(i, None if len(i) else int) if isinstance(i, list) or is_pandas(i) else i for i in index)
    rank = jnp.broadcast_to(False, batch)[index].ndim

    def pick(a: Array) -> Array:
        event = a.shape[len(batch) :]
        return jnp.broadcast_to(a, batch + event)[*index, *[slice(None)] * len(event)]

    def pick_unless_shared(a: Array) -> Array:
        return pick(a) if math.prod(a.shape[: len(batch)]) != 1 else a.reshape((1,) * rank + a.shape[len(batch) :])

    return pick, pick_unless_shared


def keeps_last_axis(batch: tuple[int, ...], index: Any) -> bool:
    """Whether `index` may pick several entries along the last batch axis for one entry of the others."""
    entries = [i for i in (index if isinstance(index, tuple) else (index,)) if i is not None]
    arrays = [jnp.asarray(i) for i in entries if i is not Ellipsis and not isinstance(i, slice)]
    if not entries or entries[-1] is Ellipsis or isinstance(entries[-1], slice):
        return True
    indexed = len(entries) + sum(a.ndim - 1 for a in arrays if a.dtype == bool)
    if indexed < len(batch) and not any(i is Ellipsis for i in entries):
        return True
    return arrays[-1].size > 1 and all(a.shape[-1:] in ((), (1,)) for a in arrays[:-1])


def iterate(d: Any) -> Any:
    """Over the first batch axis."""
    if not d.batch_shape:
        raise TypeError(f"A {type(d).__name__} without batch axes cannot be iterated or unpacked: use .mean and .cov.")
    return (d[i] for i in range(d.batch_shape[0]))


def _name(d: Any) -> str:
    return f"the_{type(d).__name__}"
