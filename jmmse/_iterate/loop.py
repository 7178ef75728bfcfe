"""One loop for every iteration, in which a problem that has finished stops costing.

Problems need very different numbers of steps, so under ``vmap`` most of the work would go to finished ones. Here a
block of them takes each step together, and the place of one that leaves goes to the next in the queue.

An iteration has *stages*, such as cheap steps and a costly test. Each is a function of one problem, from its state and
its data to its next state, whose `stage` says which function is to run next. Each stage has its own queue, so that a
block never runs a function for the sake of a few.
"""

import dataclasses
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import Operation, Output, Outputs, Results, Target, anywhere, batch_of, vary_together
from .batches import of_one_problem, over_problems, with_axes
from .traced import Traced, trace

DONE = -1  # in place of a stage
# The last problems leave most of a block idle, so it holds no more than this share of the batch.
MAX_SHARE = 1 / 64
# On a CPU, a block gives each core at least the kernel's widest vector of problems, and otherwise stays in the cache.
LANES, CACHE_BYTES = 16, 2**19
# An accelerator takes as long over fewer problems than this, and has this much memory to spare.
DEVICE_LANES, DEVICE_BYTES = 2**15, 2**30

State = TypeVar("State", bound=tuple)
Stage = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Iteration:
    """All about an iteration but its arrays."""

    stages: tuple[Traced, ...]
    events: tuple[tuple[int, ...], ...]  # the shape that each leaf has in one problem
    bytes_each: int


def iterate(stages: tuple[Stage, ...], state: State, data: Any, rank: int, bytes_each: int = 0) -> State:
    """The state in which each problem is `DONE`. It has no derivative.

    Args:
        stages: Each takes one problem's state and data, and gives its next state.
        state, data: A named tuple of arrays, and a pytree. Each leaf has `rank` batch axes, which broadcast.
        bytes_each: What a stage needs for one problem, beside those.
    """
    state, data = lax.stop_gradient((vary_together((state, data))[0], data))
    programs, constants = zip(*(trace(stage, *of_one_problem((state, data), rank)) for stage in stages), strict=True)
    args = state, (with_axes(constants, rank), data)
    events = tuple(a.shape[rank:] for a in jax.tree.leaves(args))
    columns = jax.tree.map(lambda a: a.reshape(*a.shape[:rank], math.prod(a.shape[rank:]), 1), args)
    batch = batch_of(jax.tree.leaves(columns))
    outputs = tuple(Output.over(i, batch, a.shape[-2:], a.dtype) for i, a in enumerate(columns[0]))
    results = _iterate(columns, outputs, _Iteration(programs, events, bytes_each))
    return type(state)(*(a.reshape(batch + event) for a, event in zip(results.values(), events, strict=False)))


def _lower(args: Any, _: Outputs, target: Target, iteration: _Iteration) -> Results:
    """Only here is the batch known that every ``vmap`` leaves, and how it may be divided among devices."""
    batch, rank = batch_of(jax.tree.leaves(args)), len(target.parts)
    state, data = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[-2:]), args[0]), args[1]
    if 0 in batch:
        return dict(enumerate(state))

    def in_parts(a: Array) -> Array:
        """The axes that count parts come first."""
        sizes = zip(target.parts, a.shape[:rank], strict=True)
        a = a.reshape(
            *(k for parts, size in sizes for k in ((1, 1) if size == 1 else (parts, size // parts))), *a.shape[-2:]
        )
        return jnp.moveaxis(a, range(0, 2 * rank, 2), range(rank))

    def whole(a: Array) -> Array:
        return jnp.moveaxis(a, range(rank), range(0, 2 * rank, 2)).reshape(batch + a.shape[-2:])

    run = over_problems(partial(_run, iteration, target.platform), rank)
    return dict(enumerate(map(whole, run(*jax.tree.map(in_parts, (state, data))))))


def _run(iteration: _Iteration, platform: str | None, state: Any, data: Any) -> Any:
    """The problems of one device, through all their stages."""
    batch, (leaves, tree) = state.stage.shape[:-2], jax.tree.flatten((state, data))
    count = math.prod(batch)
    own_bytes = sum(a.shape[-2] * a.dtype.itemsize for a in leaves if math.prod(a.shape[:-2]) != 1)
    width = _block_size(count, own_bytes + iteration.bytes_each, platform)
    shaped = [a.reshape(a.shape[:-2] + event) for a, event in zip(leaves, iteration.events, strict=True)]
    table, data = jax.tree.unflatten(tree, shaped)
    table = jax.tree.map(lambda a: a.reshape(count, *a.shape[len(batch) :]), table)

    def data_of(problems: Array) -> Any:
        def gather(a: Array) -> Array:
            sizes, event = a.shape[: len(batch)], a.shape[len(batch) :]
            if math.prod(sizes) == 1:
                return a.reshape(1, *event)
            if sizes == batch:
                return jnp.take(a.reshape(count, *event), problems, 0, mode="clip")
            where = (
                jnp.minimum(i, size - 1) for i, size in zip(jnp.unravel_index(problems, batch), sizes, strict=True)
            )
            return a[tuple(where)]

        return jax.tree.map(gather, data)

    def one_round(table: Any) -> Any:
        for number, stage in enumerate(iteration.stages):
            step = over_problems(lambda state, data, i=number, stage=stage: stage(data[0][i], state, data[1]), 1)
            table = _drain(number, step, table, data_of, width)
        return table

    table = lax.while_loop(lambda table: anywhere(table.stage != DONE), one_round, table)
    return jax.tree.map(lambda a, like: a.reshape(like.shape), table, state)


def _drain(number: int, stage: Stage, table: Any, data_of: Callable[[Array], Any], width: int) -> Any:
    """Run this stage until no problem is in it. An idle place in the block holds the index just past the batch."""
    count = table.stage.shape[0]
    (queue,) = jnp.nonzero(table.stage == number, size=count + width, fill_value=count)

    def step(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        table, block, taken = carry
        # An idle place repeats a problem that is running, which is no harder than the others.
        problems = jnp.where(block < count, block, block.min())
        states = stage(jax.tree.map(lambda a: jnp.take(a, problems, 0, mode="clip"), table), data_of(problems))
        table = jax.tree.map(lambda a, new: a.at[block].set(new, mode="drop"), table, states)
        leaving = (states.stage != number) & (block < count)
        following = jnp.take(queue, taken + jnp.cumsum(leaving) - 1, mode="clip")
        return table, jnp.where(leaving, following, block), taken + leaving.sum()

    return lax.while_loop(
        lambda carry: anywhere(carry[1] < count), step, vary_together((table, queue[:width], jnp.asarray(width)))
    )[0]


def _block_size(count: int, bytes_each: int, platform: str | None) -> int:
    least, room = (LANES * (os.cpu_count() or 1), CACHE_BYTES) if platform == "cpu" else (DEVICE_LANES, DEVICE_BYTES)
    fitting = max(room // max(bytes_each, 1), least if platform == "cpu" else 1)
    if jax.export.is_symbolic_dim(count):
        return min(least, fitting)
    width = min(max(least, int(count * MAX_SHARE)), fitting)
    return min(count, LANES * -(-width // LANES))


_iterate = Operation("iterate", _lower)
