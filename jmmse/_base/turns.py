"""A batch taken in parts: in slices, so that temporaries stay small, or only where there is work to do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import batch_of
from .operation import Results, Target

# A slice's temporaries take about this much. On a CPU that hides the loop and stays in a large cache. An accelerator
# needs more problems at once to keep it busy.
CPU_TURN_BYTES, ACCELERATOR_TURN_BYTES = 2**23, 2**28
# Flagged problems are gathered into rounds of this share of the batch, so that a few cost only their own time.
ROUNDS, MIN_ROUND = 128, 64
# Or of fewer, if they would take more than this. XLA sets a round's memory aside even when no problem is flagged.
ROUND_BYTES = 2**25

State = TypeVar("State")
Indices = tuple[jax.Array, ...]  # of some problems, along each batch axis


def in_turns(
    function: Callable[[Any], Results],
    args: Any,
    bytes_each: int,
    target: Target,
    among: tuple[int, ...] | None = None,
    least_width: int = 2,
    is_pullback: bool = True,
) -> Results:
    """`function(args)`, on slices of the longest batch axis.

    A pullback has its cotangents last in `args`, and a result that does not span that axis is summed over the slices.
    That of any other function must be the same in all of them.

    Args:
        bytes_each: The temporaries of one problem.
        among: The batch, with 1 for each axis that belongs to one problem, and is never sliced.
        least_width: Of a slice. One of 1 would look shared.
    """
    batch = batch_of(jax.tree.leaves(args)) if among is None else among
    turn_bytes = CPU_TURN_BYTES if target.platform == "cpu" else ACCELERATOR_TURN_BYTES
    if not target.is_one_device or math.prod(batch) * bytes_each <= turn_bytes:
        return function(args)
    if max(batch, default=1) < 2 * least_width:
        return function(args)
    axis = batch.index(max(batch))
    least_turns = -(-math.prod(batch) * bytes_each // turn_bytes)
    width = max(least_width, -(-batch[axis] // least_turns))
    turns, rank = -(-batch[axis] // width), len(batch) + 2
    function = jax.jit(function)  # so that it is traced once

    def slice_at(start: Any) -> Any:
        return jax.tree.map(
            lambda a: a if a.shape[axis] == 1 else lax.dynamic_slice_in_dim(a, start, width, axis), args
        )

    shapes = jax.eval_shape(function, slice_at(0))
    is_shared = {name: a.shape[axis] == 1 for name, a in shapes.items()}
    totals = {
        name: jnp.zeros(a.shape if is_shared[name] else (*a.shape[:axis], batch[axis], *a.shape[axis + 1 :]), a.dtype)
        for name, a in shapes.items()
    }

    def add_slice(turn: jax.Array, totals: Results) -> Results:
        # Slices go from the end, and the first overlaps the next. Its cotangents are 0 there, so that they count once.
        end = (turns - turn) * width
        start = jnp.minimum(end, batch[axis]) - width
        part = slice_at(start)
        if is_pullback and any(is_shared.values()):
            is_own = jnp.expand_dims(start + jnp.arange(width) >= end - width, range(1, rank - axis))
            part = *part[:-1], {name: jnp.where(is_own, a, 0) for name, a in part[-1].items()}
        results = function(part)
        return {
            name: a + results[name]
            if is_pullback and is_shared[name]
            else lax.dynamic_update_slice_in_dim(a, results[name], 0 if is_shared[name] else start, axis)
            for name, a in totals.items()
        }

    return lax.fori_loop(0, turns, add_slice, totals)


def where_flagged(
    function: Callable[[Any], Results], args: Any, flags: jax.Array, kept: Results, width: int | None
) -> Results:
    """`function(args)` for the problems that are flagged, and `kept`, which spans the batch, for the others.

    They are gathered `width` at a time. With None the batch goes whole.
    """

    def for_all() -> Results:
        return {name: jnp.where(flags, a.astype(kept[name].dtype), kept[name]) for name, a in function(args).items()}

    return lax.cond(
        flags.any(), partial(in_rounds, function, args, flags, kept, width) if width else for_all, lambda: kept
    )


def round_width(size: int, bytes_each: int = 0) -> int:
    """How many of `size` problems to gather at a time, if each has `bytes_each` of temporaries."""
    width = max(MIN_ROUND, size // ROUNDS)
    return min(width, max(2, ROUND_BYTES // bytes_each)) if bytes_each else width  # a width of 1 would look shared


def in_rounds(function: Callable[[Any], Results], args: Any, flags: jax.Array, kept: Results, width: int) -> Results:
    """`where_flagged`, which runs `function` on `width` of the flagged problems at a time."""

    def replace(where: Indices, _: jax.Array, results: Results) -> Results:
        found = function(jax.tree.map(partial(_gathered, where), args))
        found = {name: found[name].astype(a.dtype) for name, a in results.items()}
        return {
            name: found[name].reshape(a.shape) if _is_shared(a) else a.at[where].set(found[name])
            for name, a in results.items()
        }

    return _over_rounds(replace, flags, batch_of(kept.values()), kept, width)


def pull_back_in_rounds(
    pull_back: Callable[[Any], Results], args: Any, flags: jax.Array, others: Results, width: int
) -> Results:
    """`pull_back(args)` for the flagged problems, beside the cotangents of the `others`.

    The cotangents to pull back are last in `args`. A result that problems share is summed over them.
    """
    batch = batch_of(jax.tree.leaves((args, flags)))

    def add(where: Indices, is_repeat: jax.Array, totals: Results) -> Results:
        *fixed, cotangents = jax.tree.map(partial(_gathered, where), args)
        found = pull_back((*fixed, {name: jnp.where(is_repeat, 0, a) for name, a in cotangents.items()}))
        return {
            name: a + found[name] if _is_shared(a) else a.at[_within(where, a)].add(found[name])
            for name, a in totals.items()
        }

    start = {name: jnp.where(flags, 0, a) if a.shape[:-2] == batch else a for name, a in others.items()}
    return _over_rounds(add, flags, batch, start, width)


def _is_shared(a: jax.Array) -> bool:
    """Whether all the problems have one entry, which a round then leaves so."""
    return math.prod(a.shape[:-2]) == 1


def _over_rounds(
    step: Callable[[Indices, jax.Array, State], State],
    flags: jax.Array,
    batch: tuple[int, ...],
    state: State,
    width: int,
) -> State:
    """`step` takes the indices of a round's problems, and which of them are repeats that only fill the last round."""
    size, flags = math.prod(batch), jnp.broadcast_to(flags[..., 0, 0], batch).ravel()
    count, index = flags.sum(), jnp.arange(size, dtype=jnp.int32)
    # The flagged problems first. A sort compiles in a quarter of the time that a running sum and a scatter take.
    order = lax.sort(jnp.where(flags, index, index + size), is_stable=False)

    def one_round(turn: jax.Array, state: State) -> State:
        places = turn * width + jnp.arange(width)
        chosen = order[jnp.where(places < count, places, 0)]
        where = (chosen,) if len(batch) == 1 else jnp.unravel_index(chosen, batch)
        return step(where, places[:, None, None] >= count, state)

    return lax.fori_loop(0, -(-count // width), one_round, state)


def _gathered(where: Indices, a: jax.Array) -> jax.Array:
    """The problems at these indices along one batch axis."""
    return a.reshape(1, *a.shape[-2:]) if _is_shared(a) else a[_within(where, a)]


def _within(where: Indices, a: jax.Array) -> Indices:
    """The same indices for an array that broadcasts against the batch."""
    return tuple(index * (size > 1) for index, size in zip(where, a.shape, strict=False))
