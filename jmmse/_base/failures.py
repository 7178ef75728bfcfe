"""Derivatives in a batch where some problems have none. `failed` flags those, (1, 1), for each result."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from .arrays import batch_of, every, finite, sum_to
from .operation import Results


def own_failures(failed: Array, result: Array) -> Array:
    """`failed`, or no problem at all if `result` belongs to models that several share."""
    return failed if batch_of([result, failed]) == result.shape[:-2] else jnp.bool(False)


def nan_where_failed(tangents: Results, failed: Mapping[str, Array]) -> Results:
    return {name: jnp.where(own_failures(failed[name], a), jnp.nan, a) for name, a in tangents.items()}


def pull_back_around_failures(
    pull_back: Callable[[Results], Results], cotangents: Results, failed: Mapping[str, Array]
) -> Results:
    """A loss that leaves a failed problem out gives it a cotangent of 0, or NaN if it uses `where`.

    Any other asks for a derivative that does not exist, and gets NaN.
    """
    flags = {name: own_failures(failed[name], a) for name, a in cotangents.items()}
    asked = jnp.zeros_like(failed["status"])
    for name, a in cotangents.items():
        asked |= flags[name] & ~every(finite(a) == 0)
    results = pull_back({name: jnp.where(flags[name], 0, a) for name, a in cotangents.items()})
    return {name: jnp.where(sum_to(asked, (*a.shape[:-2], 1, 1)), jnp.nan, a) for name, a in results.items()}


def spanning(problems: Any, shapes: dict[str, Any]) -> Results:
    """The fields of `problems` that `shapes` names, broadcast against those."""
    inputs = {name: getattr(problems, name) for name in shapes}
    return {name: jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape, shapes[name])) for name, a in inputs.items()}
