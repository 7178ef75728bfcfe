"""A batch taken in parts: in slices, so that temporaries stay small, or only where there is work to do."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import batch_of
from .operation import Operation, Output, Outputs, Results, Target, conformed, operands

# A slice's temporaries take about this much. On a CPU that hides the loop and stays in a large cache. An accelerator
# needs more problems at once to keep it busy.
CPU_TURN_BYTES, ACCELERATOR_TURN_BYTES = 2**23, 2**28
# Flagged problems are gathered into rounds of this share of the batch, so that a few cost only their own time.
ROUNDS, MIN_ROUND = 128, 64
# Or of fewer, if they would take more than this. XLA sets a round's memory aside even when no problem is flagged.
ROUND_BYTES = 2**26

State = TypeVar("State")
Indices = tuple[jax.Array, ...]  # of some problems, along each batch axis


def in_turns(function: Callable[[Any], Results], args: Any, bytes_each: int, target: Target, whole: int = 0) -> Results:
    """`function(args)`, on slices of the longest batch axis.

    A result that does not span that axis is summed over them. The function must then be a pullback, with its
    cotangents last in `args`.

    Args:
        bytes_each: The temporaries of one problem.
        whole: How many of the last batch axes belong to one problem, and are never sliced.
    """
    batch = batch_of(jax.tree.leaves(args))
    batch = batch[: len(batch) - whole]
    turn_bytes = CPU_TURN_BYTES if target.platform == "cpu" else ACCELERATOR_TURN_BYTES
    if not target.is_one_device or math.prod(batch) * bytes_each <= turn_bytes or max(batch, default=1) < 4:
        return function(args)
    axis = batch.index(max(batch))
    least_turns = -(-math.prod(batch) * bytes_each // turn_bytes)
    width = max(2, -(-batch[axis] // least_turns))  # a width of 1 would look shared
    turns, rank = -(-batch[axis] // width), len(batch) + whole + 2
    function = jax.jit(function)  # so that it is traced once

    def slice_at(start: Any) -> Any:
        return jax.tree.map(
            lambda a: a if a.shape[axis] == 1 else lax.dynamic_slice_in_dim(a, start, width, axis), args
        )

    shapes = jax.eval_shape(function, slice_at(0))
    is_summed = {name: a.shape[axis] == 1 for name, a in shapes.items()}
    totals = {
        name: jnp.zeros(a.shape if is_summed[name] else (*a.shape[:axis], batch[axis], *a.shape[axis + 1 :]), a.dtype)
        for name, a in shapes.items()
    }

    def add_slice(turn: jax.Array, totals: Results) -> Results:
        # Slices go from the end, and the first overlaps the next. Its cotangents are 0 there, so that they count once.
        end = (turns - turn) * width
        start = jnp.minimum(end, batch[axis]) - width
        part = slice_at(start)
        if any(is_summed.values()):
            is_own = jnp.expand_dims(start + jnp.arange(width) >= end - width, range(1, rank - axis))
            part = *part[:-1], {name: jnp.where(is_own, a, 0) for name, a in part[-1].items()}
        results = function(part)
        return {
            name: a + results[name]
            if is_summed[name]
            else lax.dynamic_update_slice_in_dim(a, results[name], start, axis)
            for name, a in totals.items()
        }

    return lax.fori_loop(0, turns, add_slice, totals)


def where_flagged(
    function: Callable[[Any], Results], args: Any, flags: jax.Array, kept: Results, target: Target
) -> Results:
    """`function(args)` for the problems that are flagged, and `kept`, which spans the batch, for the others."""
    batch = batch_of(jax.tree.leaves((args, flags, kept)))
    kept = {name: jnp.broadcast_to(a, batch + a.shape[-2:]) for name, a in kept.items()}

    def for_all() -> Results:
        return {name: jnp.where(flags, a.astype(kept[name].dtype), kept[name]) for name, a in function(args).items()}

    gathers = can_gather(batch, target)
    return lax.cond(flags.any(), partial(in_rounds, function, args, flags, kept) if gathers else for_all, lambda: kept)


def can_gather(batch: tuple[int, ...], target: Target, bytes_each: int = 0) -> bool:
    """Whether `in_rounds` takes this batch, and is worth it."""
    return target.is_one_device and math.prod(batch) > _round_width(math.prod(batch), bytes_each)


def _round_width(size: int, bytes_each: int) -> int:
    width = max(MIN_ROUND, size // ROUNDS)
    return min(width, max(2, ROUND_BYTES // bytes_each)) if bytes_each else width  # a width of 1 would look shared


def in_rounds(
    function: Callable[[Any], Results], args: Any, flags: jax.Array, kept: Results, bytes_each: int = 0
) -> Results:
    """`where_flagged`, which runs `function` on the flagged problems alone, each with `bytes_each` of temporaries."""

    def replace(where: Indices, _: jax.Array, results: Results) -> Results:
        found = function(jax.tree.map(partial(_gathered, where), args))
        return {name: a.at[where].set(found[name].astype(a.dtype)) for name, a in results.items()}

    return _over_rounds(replace, flags, batch_of(kept.values()), kept, bytes_each)


def pull_back_in_rounds(pull_back: Callable[[Any], Results], args: Any, flags: jax.Array, others: Results) -> Results:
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
    return _over_rounds(add, flags, batch, start)


def _is_shared(a: jax.Array) -> bool:
    """Whether all the problems have one entry, which a round then leaves so."""
    return math.prod(a.shape[:-2]) == 1


def _over_rounds(
    step: Callable[[Indices, jax.Array, State], State],
    flags: jax.Array,
    batch: tuple[int, ...],
    state: State,
    bytes_each: int = 0,
) -> State:
    """`step` takes the indices of a round's problems, and which of them are repeats that only fill the last round."""
    size, flags = math.prod(batch), jnp.broadcast_to(flags[..., 0, 0], batch).ravel()
    width, count = _round_width(size, bytes_each), flags.sum()
    # The flagged problems first, then the first of them again. `jnp.nonzero` takes longer to compile.
    places = jnp.where(flags, jnp.cumsum(flags) - 1, size + width)
    order = jnp.full(size + width, flags.argmax()).at[places].set(jnp.arange(size), mode="drop")

    def one_round(turn: jax.Array, state: State) -> State:
        where = jnp.unravel_index(lax.dynamic_slice_in_dim(order, turn * width, width), batch)
        return step(where, turn * width + jnp.arange(width)[:, None, None] >= count, state)

    return lax.fori_loop(0, -(-count // width), one_round, state)


def _gathered(where: Indices, a: jax.Array) -> jax.Array:
    """The problems at these indices along one batch axis."""
    return a.reshape(1, *a.shape[-2:]) if _is_shared(a) else a[_within(where, a)]


def _within(where: Indices, a: jax.Array) -> Indices:
    """The same indices for an array that broadcasts against the batch."""
    return tuple(index * (size > 1) for index, size in zip(where, a.shape, strict=False))


def update_if(needed: jax.Array, update: Callable[[State], State], state: State) -> State:
    """`update(state)` if it is `needed`, as a `while_loop` that runs at most once: a `cond` copies the state."""
    return lax.while_loop(lambda both: both[1], lambda both: (update(both[0]), ~both[1]), (state, needed))[0]


# Flags, and the value that stands where they are set.
Case = tuple[jax.Array, jax.Array]


def replace_seldom(usual: jax.Array, *cases: Case) -> jax.Array:
    """`usual` with the value of each case in turn where it holds. If none does, `usual` is neither read nor copied."""
    usual, cases = operands((usual, cases))
    return _replace((usual, cases), (Output.like("replaced", usual),))["replaced"]


def _replaced(usual: jax.Array, cases: Sequence[Case]) -> jax.Array:
    return reduce(lambda a, case: jnp.where(case[0], case[1], a), cases, usual)


def _lower_replace(args: Any, outputs: Outputs, *_: Any) -> Results:
    usual, cases = conformed(args[0], outputs[0], batch_of(jax.tree.leaves(args))), args[1]
    needed = jnp.stack([flags.any() for flags, _ in cases]).any()
    return {"replaced": update_if(needed, lambda usual: _replaced(usual, cases), usual)}


def _replace_jvp(args: Any, tangents: Any, outputs: Outputs, _: None) -> tuple[Results, Results]:
    def or_zero(tangent: jax.Array | None, a: jax.Array) -> jax.Array:
        return jnp.zeros_like(a) if tangent is None else tangent

    cases = [(flags, or_zero(change, value)) for (flags, value), (_, change) in zip(args[1], tangents[1], strict=True)]
    return _replace(args, outputs), {"replaced": _replaced(or_zero(tangents[0], args[0]), cases)}


_replace = Operation("replace_seldom", _lower_replace)
_replace.defjvp(_replace_jvp)
