"""A batch taken in slices, so that temporaries stay small however many problems there are."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import batch_of
from .operation import Results, Target

# A slice's temporaries take about this much: enough to hide the loop, and little enough to stay in a large cache.
TURN_BYTES = 2**25


def in_turns(function: Callable[[Any], Results], args: Any, bytes_each: int, target: Target) -> Results:
    """`function(args)`, on slices of the longest batch axis. A result that does not span that axis is summed over them.

    Args:
        bytes_each: The temporaries of one problem.
    """
    batch = batch_of(jax.tree.leaves(args))
    if not target.is_one_device or math.prod(batch) * bytes_each <= TURN_BYTES or max(batch, default=1) < 4:
        return function(args)
    axis = batch.index(max(batch))
    width = max(2, TURN_BYTES * batch[axis] // (math.prod(batch) * bytes_each))  # a width of 1 would look shared

    def add_slice(totals: Results, start: Any, width: int) -> Results:
        def part(a: jax.Array) -> jax.Array:
            return a if a.shape[axis] == 1 else lax.dynamic_slice_in_dim(a, start, width, axis)

        results = function(jax.tree.map(part, args))
        return {
            name: a + results[name]
            if a.shape[axis] == 1
            else lax.dynamic_update_slice_in_dim(a, results[name], start, axis)
            for name, a in totals.items()
        }

    totals = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(function, args))
    turns, rest = divmod(batch[axis], width)
    if rest == 1:
        turns, rest = turns - 1, rest + width
    totals = lax.fori_loop(0, turns, lambda turn, totals: add_slice(totals, turn * width, width), totals)
    return add_slice(totals, turns * width, rest) if rest else totals
