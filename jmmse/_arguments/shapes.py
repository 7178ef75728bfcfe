"""Batch shapes and options as users give them."""

from typing import Any

import numpy as np
from jax import Array, lax


def broadcast_batches(**batches: tuple[int, ...]) -> tuple[int, ...]:
    """The common batch shape, or an error that lists each argument's."""
    try:
        return lax.broadcast_shapes(*batches.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in batches.items() if shape)
        raise ValueError(f"The batch axes (the leading ones) do not broadcast: {listed}.") from None


def check_vectors(name: str, shape: tuple[int, ...], size: int, reason: str, hint: str = "") -> None:
    """Raise unless the last axis has this size."""
    if shape[-1:] != (size,):
        transposed = " Transpose it: vectors lie along the last axis." if size in shape else ""
        hint = hint or column_hint(name, shape, size) or transposed
        raise ValueError(f"{name} must have shape (..., {size}), {reason}, not {shape}.{hint}")


def column_hint(name: str, shape: tuple[int, ...], size: int) -> str:
    """A sentence for an error, if what should be vectors of this size are columns."""
    if shape[-2:] != (size, 1):
        return ""
    return (
        f" {name} is a column vector, of shape {shape}, but vectors lie along the last axis: index it with [..., 0], "
        "or with .iloc[:, 0] for pandas."
    )


def indexable(name: str, value: Any) -> str:
    """For a hint, the argument in a form that takes a new axis by indexing, which a table or a list does not."""
    return name if isinstance(value, (np.ndarray, Array)) else f"np.asarray({name})"


def as_shape(shape: Any) -> tuple[int, ...]:
    """A shape, from a sequence or from one length."""
    return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)


def check_implementation(implementation: Any) -> None:
    if not (implementation is None or (isinstance(implementation, str) and implementation in ("xla", "native"))):
        raise ValueError(f'implementation must be "xla", "native" or None, not {implementation!r}.')
