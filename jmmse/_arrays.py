"""Arrays as users hold them, turned into arrays that JAX takes."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap


def split_mask(value: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """A numeric array and, if it came with masked entries, where it is not masked."""
    if isinstance(value, jax.Array):
        return value, None
    if type(value) in (int, float, complex):
        return value * 1.0, None  # a Python number keeps its weak type
    if isinstance(value, (list, tuple)) and any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(value)):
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


def check_labels(**arguments: Any) -> None:
    """Raise if two pandas arguments have the same labels in different orders: entries pair up by position."""
    axes = [(name, axis) for name, value in arguments.items() if is_pandas(value) for axis in value.axes]
    for (name, axis), (other_name, other) in itertools.combinations(axes, 2):
        if name != other_name and len(axis) == len(other) and not axis.equals(other) and set(axis) == set(other):
            raise ValueError(
                f"{name} and {other_name} have the same labels in different orders, and jmmse pairs entries by "
                "position. Reindex one like the other or, if the positions are right, pass it with .to_numpy()."
            )


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def float_type(*arrays: Any) -> np.dtype:
    """The type to compute in: JAX's promotion, and at least float32."""
    return jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32)


def with_rank(a: Array, rank: int) -> Array:
    """`a` with leading axes of size 1 added."""
    return a if a.ndim == rank else jnp.expand_dims(a, range(rank - a.ndim))


def over_batch(a: Array, others: Iterable[Array]) -> Array:
    """`a` broadcast against the batch axes of `others`, and sharded as they are. All have two event axes."""
    for other in others:
        a = jnp.where(jnp.ones_like(other.any((-2, -1), keepdims=True)), a, a)
    return a


def broadcast_batches(**batches: tuple[int, ...]) -> tuple[int, ...]:
    """The common batch shape, or an error that lists each argument's."""
    try:
        return jnp.broadcast_shapes(*batches.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in batches.items() if shape)
        raise ValueError(f"The batch axes (the leading ones) do not broadcast: {listed}.") from None


def as_shape(shape: Any) -> tuple[int, ...]:
    """A shape, from a sequence or from one length."""
    return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)


def finite(a: Array) -> Array:
    """`a` with 0 for NaN and inf. Compute with this and write NaN last, or a failure reaches every gradient."""
    return jnp.where(jnp.isfinite(a), a, 0)


def safe_sqrt(variance: Array) -> Array:
    """A square root whose gradient is 0, not NaN, at a variance that is zero or invalid."""
    positive = variance > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, variance, 1)), jnp.where(variance == 0, 0, jnp.nan))


@custom_vmap
def anywhere(flags: Array) -> Array:
    """Whether any flag is set, across ``vmap`` too, so that a ``lax.cond`` on it still runs one branch."""
    return flags.any()


@anywhere.def_vmap
def _anywhere_vmap(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def check_index(index: tuple[Any, ...], batch: tuple[int, ...]) -> None:
    """Raise as NumPy would for an index that is known: JAX clamps one that is out of range."""
    if not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(index)):
        try:
            np.broadcast_to(False, batch)[index]
        except IndexError as error:
            raise IndexError(
                f"A Gaussian is indexed over its batch axes, {batch}: {error}. For coordinates, use marginal."
            ) from None
