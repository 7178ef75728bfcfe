"""A call to a kernel, which keeps a sharded batch in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base import Results, Target, call_in_parts
from . import cuda, self_check
from .layout import Layout


def call(
    layout: Layout, args: Results, types: Mapping[str, Any], target: Target, reused: Mapping[str, str] | None = None
) -> Results:
    """The results, from a shape and a type for each. The keys are slots, and all arrays have the same batch rank.

    `reused` gives, for each result that takes the memory of an argument, that argument.
    """
    reused = reused or {}
    args = {slot: args[slot] for slot in reused.values()} | args
    results = {slot: jax.ShapeDtypeStruct(*types[slot]) for slot in (*reused, *types)}
    layout = layout._replace(slots=(*args, *results))
    attributes: dict[str, Any] = {"fields": layout.fields, "reused": len(reused)}
    if target.platform == "cuda":
        if target.checks_kernels:
            self_check.require(layout, list(args.values()), list(results.values()), len(reused))
        attributes |= cuda.attributes(layout, target.exporting)
    outputs = _in_parts(f"jmmse_{target.platform}", [*args.values()], [*results.values()], target.parts, attributes)
    return dict(zip(results, outputs, strict=True))


def _in_parts(
    handler: str, args: Sequence[Array], results: Sequence[Any], parts: Sequence[int], attributes: dict[str, Any]
) -> list[Array]:
    """Run a handler on each device's own part of the batch.

    Each batch axis may be divided among devices into up to its number of `parts`. XLA divides every array
    of a call alike, and would leave a shared one on the first device only. So the parts become leading
    axes, which all arrays span. Along an axis in several parts, the results must not be shared.

    For a batch (6, 20) in parts (1, 4), with the event axes left out:

        own     (6, 20) -> cut (6, 4, 5) -> parts first (4, 6, 5)
        shared  (6, 1)  -> cut (6, 1, 1) -> parts first (1, 6, 1) -> broadcast (4, 6, 1)
    """
    divided = [axis for axis, count in enumerate(parts) if count > 1]
    leading = tuple(parts[axis] for axis in divided)
    # Once cut, a divided axis is its parts and then their length. Each cut moves the later axes along by one.
    places = [axis + earlier_cuts for earlier_cuts, axis in enumerate(divided)]
    front = range(len(places))

    def one_part(shape: Sequence[int]) -> tuple[int, ...]:
        return *(1 if size == 1 else size // count for size, count in zip(shape, parts, strict=False)), *shape[-2:]

    def parts_first(a: Array) -> Array:
        cut = list(one_part(a.shape))
        for axis, place in zip(divided, places, strict=True):
            cut.insert(place, 1 if a.shape[axis] == 1 else parts[axis])
        return jnp.broadcast_to(jnp.moveaxis(a.reshape(cut), places, front), leading + one_part(a.shape))

    types = [(leading + one_part(a.shape), a.dtype) for a in results]
    outputs = call_in_parts(handler, [parts_first(a) for a in args], types, len(leading), **attributes)
    return [jnp.moveaxis(a, front, places).reshape(like.shape) for a, like in zip(outputs, results, strict=True)]
