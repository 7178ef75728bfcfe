"""The fast path for all problems, then another for those that it leaves pending."""

import math
from collections.abc import Callable, Collection
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import Results, Target, conformed, sum_to
from ..problem import OF_MODEL, Form, Pending, Problem, describe_output, multiplied_out
from . import careful
from .sides import is_wide, serves_many

# Pending problems are gathered into rounds of this share of the batch, so that a few cost only their own time.
ROUNDS = 32
MIN_ROUND = 64

Solver = Callable[[Problem, Collection[str]], Results]
# Takes problems, the wanted fields and each problem's status, and gives at least the results of those that are pending.
Mend = Callable[[Problem, Collection[str], Array], Results]


def solve(p: Problem, wanted: Collection[str], target: Target, first: Solver, mend: Mend | None = None) -> Results:
    """The `wanted` fields of the Solution and the status. `first` is the fast path. By default `careful` mends."""

    def carefully(p: Problem, wanted: Collection[str], pending: Array) -> Results:
        size = math.prod(p.batch)
        if target.is_one_device and p.batch == p.model_batch and size > MIN_ROUND:
            return _in_rounds(partial(_carefully, wanted=wanted, target=target), p, wanted, pending.ravel() < 0)
        return _carefully(p, wanted, target)

    p, mend = multiplied_out(p), mend or carefully

    def factor_alone() -> Array:
        blank = p.without_data()
        return mend(blank, {"factor"}, jnp.full((*blank.batch, 1, 1), Pending.MODEL, jnp.int32))["factor"]

    shares_factor = "factor" in wanted and serves_many(p)
    if shares_factor and _is_cheaper_without_factor(p):
        return solve(p, set(wanted) - {"factor"}, target, first, mend) | {"factor": factor_alone()}

    results = first(p, wanted)
    status = results["status"] = jnp.broadcast_to(results["status"], (*p.batch, 1, 1))
    if shares_factor and p.prior_form == Form.DENSE:  # the fast path's factor of a singular one is not triangular
        root = results["factor"]
        results["factor"] = lax.cond((jnp.abs(jnp.triu(root, 1)) > 0).any(), factor_alone, lambda: root)

    def mended(state: tuple[Results, Array]) -> tuple[Results, Array]:
        results = state[0]
        # Tied to the state, so that no compiler moves the work out of the loop.
        problems, status = lax.optimization_barrier((p, results["status"]))
        others = mend(problems, wanted, status)
        model_pending = sum_to(status == Pending.MODEL, (*p.model_batch, 1, 1)) > 0
        shared = OF_MODEL if p.batch != p.model_batch else ()
        merged = {k: jnp.where(model_pending if k in shared else status < 0, others[k], a) for k, a in results.items()}
        return merged, ~state[1]

    # A loop of one turn or none, since a `cond` would copy every result.
    return lax.while_loop(lambda state: state[1], mended, (results, (status < 0).any()))[0]


def _is_cheaper_without_factor(p: Problem) -> bool:
    """Whether the fast path could work on fewer than n dimensions, or on a singular prior, but for the factor."""
    return is_wide(p) or (p.prior_form == Form.FACTOR and p.prior.shape[-1] < p.H.shape[-1])


def _carefully(p: Problem, wanted: Collection[str], target: Target) -> Results:
    results = careful.solve(p.in_double() if target.has_float64 else p, wanted)
    return {name: conformed(a, describe_output(name, p), p.batch) for name, a in results.items()}


def _in_rounds(solver: Callable[[Problem], Results], p: Problem, wanted: Collection[str], pending: Array) -> Results:
    width = max(MIN_ROUND, -(-pending.size // ROUNDS))

    def one_round(state: tuple[Results, Array]) -> tuple[Results, Array]:
        results, pending = state
        index = jnp.nonzero(pending, size=width, fill_value=pending.argmax())[0]
        where = jnp.unravel_index(index, p.batch)

        def gather(a: Array) -> Array:
            if math.prod(a.shape[:-2]) == 1:
                return a.reshape(1, *a.shape[-2:])
            return a[tuple(i if k > 1 else 0 for i, k in zip(where, a.shape, strict=False))]

        solved = solver(jax.tree.map(gather, p))
        return {name: a.at[where].set(solved[name]) for name, a in results.items()}, pending.at[index].set(False)

    blank = {name: conformed(jnp.zeros(()), describe_output(name, p), p.batch) for name in {*wanted, "status"}}
    return lax.while_loop(lambda state: state[1].any(), one_round, (blank, pending))[0]
