"""The one escalation: each later step of a plan takes the problems that those before it have left pending.

XLA sets memory aside for every branch, whether it runs or not. So the pending problems are gathered, and go a bounded
number at a time. Where that would factor a shared model again for every problem, the whole batch goes in slices. A
sharded batch must stay in place, and goes whole.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import ROUND_BYTES, Results, Target, batch_of, every, in_rounds, in_turns, pull_back_in_rounds, round_width
from .plan import Method, Step
from .problem import OF_MODEL, Form, Problem, status_of_models

# The temporaries of a retry in float64, for each entry of the stacked rows: of a value, and of a derivative.
VALUE_BYTES, DERIVATIVE_BYTES = 64, 160


def width_of_round(step: Step, p: Problem, batch: tuple[int, ...], target: Target, bytes_per_entry: int) -> int | None:
    """How many problems to gather at a time, or None if they are to stay in place."""
    if not target.is_one_device or step.has_design:  # a design is cheap because it is shared
        return None
    (m, n), size = p.H.shape[-2:], math.prod(batch)
    if p.model_batch == batch:
        width = round_width(size, bytes_of_model(step, p, bytes_per_entry))
    elif math.prod(p.model_batch) == 1:  # each round factors the model again, which n sets of data repay
        width = max(n, 2, ROUND_BYTES // (bytes_per_entry * (m + n)))
    else:
        return None
    return width if width < size else None


def bytes_of_model(step: Step, p: Problem, bytes_per_entry: int) -> int:
    m, n = p.H.shape[-2:]
    rows = m + (0 if p.view is None else p.view.shape[-2])
    columns = rows if step.method in (Method.GAIN, Method.REDUCTION) else n  # those two hold no n x n matrix
    return bytes_per_entry * (m + n) * (columns + m * (p.noise_form == Form.DENSE))


def in_slices(
    function: Callable[[Any], Results], args: Any, step: Step, p: Problem, target: Target, is_pullback: bool = False
) -> Results:
    """`function(args)`, which runs `step` on `p` or on its derivative, a slice of the batch at a time."""
    (m, n), batch = p.H.shape[-2:], batch_of(jax.tree.leaves(args))
    if not target.is_one_device or step.has_design or not batch:
        return function(args)
    bytes_each = DERIVATIVE_BYTES * (m + n)
    if p.model_batch[batch.index(max(batch))] == 1:  # each slice factors the models again, which n sets of data repay
        return in_turns(function, args, bytes_each, target, least_width=max(n, 2), is_pullback=is_pullback)
    bytes_each += bytes_of_model(step, p, DERIVATIVE_BYTES) * math.prod(p.model_batch) // max(math.prod(batch), 1)
    return in_turns(function, args, bytes_each, target, is_pullback=is_pullback)


def with_pending_solved(
    solve: Callable[[Problem, Target], Results], p: Problem, results: Results, target: Target, step: Step
) -> Results:
    """`results`, with those of `solve` for each problem whose status is pending. `solve` starts with `step`."""
    # With rounds as wide as its derivative's, what the two have in common is traced and compiled once.
    bytes_per_entry = DERIVATIVE_BYTES if p.differentiated else VALUE_BYTES
    pending, width = results["status"] < 0, width_of_round(step, p, p.batch, target, bytes_per_entry)
    of_models = OF_MODEL if p.batch != p.model_batch else ()

    def retry() -> Results:
        if width is None:
            found = in_slices(lambda part: solve(part, target), p, step, p, target)
        else:
            found = in_rounds(lambda few: solve(few, for_a_round(target)), p, pending, results, width)
            if not of_models:
                return found
        model_pending = status_of_models(p, results["status"]) < 0
        return {k: jnp.where(model_pending if k in of_models else pending, found[k], a) for k, a in results.items()}

    return lax.cond(pending.any(), retry, lambda: results)


def with_pending_cotangents(
    pull: Callable[[tuple, Target], Results], args: tuple, pending: Array, others: Results, width: int, target: Target
) -> Results:
    """The cotangents from the `others`, and those of `pull(args)` for the pending problems."""

    def retry() -> Results:
        # A pending problem had cotangents of 0, but may have left NaN in a sum. Then all the problems are retried.
        sums = [a for a in others.values() if a.shape[:-2] != pending.shape[:-2]]
        is_spoiled = ~jnp.array([every(jnp.isfinite(a)).all() for a in sums], bool).all()
        start = {name: jnp.where(is_spoiled, 0, a) for name, a in others.items()}
        return pull_back_in_rounds(lambda few: pull(few, for_a_round(target)), args, pending | is_spoiled, start, width)

    return lax.cond(pending.any(), retry, lambda: others)


def for_a_round(target: Target) -> Target:
    return dataclasses.replace(target, parts=(1,))
