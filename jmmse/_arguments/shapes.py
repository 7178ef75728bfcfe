"""Batch shapes and options as users give them."""

from typing import Any

import jax.numpy as jnp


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


def check_implementation(implementation: Any) -> None:
    if not (implementation is None or (isinstance(implementation, str) and implementation in ("xla", "native"))):
        raise ValueError(f'implementation must be "xla", "native" or None, not {implementation!r}.')
