"""Reverse mode in the kernel, which gives each problem cotangents of its own."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..._base import Results, Target, batch_of, in_turns, sum_to
from ..._native import call, input_slot, output_slot
from ..problem import Problem, Solution
from .slots import inputs_of, layout_of

Shapes = dict[str, tuple[int, ...]]


def cotangent(p: Problem, at: Solution, cotangents: Results, shapes: Shapes, target: Target) -> Results:
    """The cotangents, of these `shapes`, of the inputs that they name."""
    batch = batch_of(jax.tree.leaves((p, at, cotangents)))
    of_model = {name: a for name, a in cotangents.items() if a.shape[:-2] != batch}
    of_data = {name: a for name, a in cotangents.items() if name not in of_model}
    results = {name: jnp.zeros(shape, getattr(p, name).dtype) for name, shape in shapes.items()}
    if of_data:
        results = _in_turns(p, Solution(status=at.status) if of_model else at, of_data, shapes, target)
    model_shapes = {name: shape for name, shape in shapes.items() if name not in ("mean", "y")}
    if of_model and model_shapes:
        # The cotangent of a covariance that problems share counts once. It has failed if all of them have.
        all_failed = sum_to(at.status == 0, (*p.model_batch, 1, 1)) == 0
        at, target = at._replace(status=all_failed.astype(jnp.int32)), target.over(batch_of(of_model.values()))
        for name, a in _in_turns(p.without_data(), at, of_model, model_shapes, target).items():
            results[name] += a
    return results


def _in_turns(p: Problem, at: Solution, cotangents: Results, shapes: Shapes, target: Target) -> Results:
    """`_summed`, in memory that does not grow with the cotangents that are to be summed."""
    batch = batch_of(jax.tree.leaves((p, at, cotangents)))
    entries = sum(math.prod(_own_shape(p, name)) for name, shape in shapes.items() if shape[:-2] != batch)

    def of_slice(args: tuple[Problem, Solution, Results]) -> Results:
        sizes = batch_of(jax.tree.leaves(args))
        return _summed(*args, {name: (*map(min, shape, sizes), *shape[-2:]) for name, shape in shapes.items()}, target)

    return in_turns(of_slice, (p, at, cotangents), entries * p.H.dtype.itemsize, target)


def _summed(p: Problem, at: Solution, cotangents: Results, shapes: Shapes, target: Target) -> Results:
    batch = batch_of(jax.tree.leaves((p, at, cotangents)))
    given = inputs_of(p) | {"status": at.status} | ({} if at.factor is None else {"posterior_factor": at.factor})
    given |= {f"{output_slot(name)}_bar": a for name, a in cotangents.items()}
    slots = {name: f"{input_slot(name)}_bar" for name in shapes}
    types: dict[str, Any] = {
        slot: (batch + _own_shape(p, name), getattr(p, name).dtype) for name, slot in slots.items()
    }
    each = call(layout_of(p, reverse=True), given, types | {"reverse_status": ((*batch, 1, 1), jnp.int32)}, target)
    return {name: sum_to(each[slot], shapes[name]) for name, slot in slots.items()}


def _own_shape(p: Problem, name: str) -> tuple[int, int]:
    """The event shape of one problem's cotangent, which has a row for each variance even if they are all one."""
    m, n = p.H.shape[-2:]
    return m if name in ("H", "y", "noise") else n, getattr(p, name).shape[-1]
