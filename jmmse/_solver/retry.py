"""The fast path for all problems, then another for those that it leaves pending."""

from collections.abc import Callable, Collection
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import Results, Target, can_gather, in_rounds, update_if, with_rank
from .problem import OF_MODEL, Form, Pending, Problem, as_solution_of, multiplied_out, status_of_models
from . import careful
from .orthogonal import is_large
from .sides import is_wide, serves_many

Solver = Callable[[Problem, Collection[str]], Results]
# Takes problems, the wanted fields and the results so far, which hold the status. It gives at least the results of the
# problems that are pending.
Mend = Callable[[Problem, Collection[str], Results], Results]
# The temporaries of a mend in float64, for each entry of a model's stacked rows.
MEND_BYTES = 64


def solve(
    p: Problem, wanted: Collection[str], target: Target, first: Solver, mend: Mend | None = None, in_place: bool = False
) -> Results:
    """The `wanted` fields of the Solution and the status. `first` is the fast path. By default `careful` mends.

    A mend that works `in_place` keeps the other problems' results, and is quick if none is pending.
    """

    def carefully(p: Problem, wanted: Collection[str], _: Results) -> Results:
        return as_solution_of(p, careful.solve(p.in_double() if target.has_float64 else p, wanted))

    p, mend = multiplied_out(p), mend if mend and in_place else partial(_for_pending_alone, mend or carefully, target)

    def factor_alone() -> Array:
        blank = p.without_data().replace(fast_only=False)
        return mend(blank, {"factor"}, as_solution_of(blank, {"status": jnp.int32(Pending.MODEL)}))["factor"]

    shares_factor = "factor" in wanted and serves_many(p)
    if shares_factor and _is_cheaper_without_factor(p):
        return solve(p, set(wanted) - {"factor"}, target, first, mend, in_place) | {"factor": factor_alone()}

    results = first(p, wanted)
    status = results["status"] = jnp.broadcast_to(results["status"], (*p.batch, 1, 1))
    if shares_factor and p.prior_form == Form.DENSE:  # the fast path's factor of a singular one is not triangular
        root = results["factor"]
        results["factor"] = lax.cond((jnp.abs(jnp.triu(root, 1)) > 0).any(), factor_alone, lambda: root)
    if in_place:
        return mend(p, wanted, results)
    if p.fast_only:
        return results

    def mended(results: Results) -> Results:
        # Tied to the state, so that no compiler moves the work out of the loop.
        problems, status = lax.optimization_barrier((p, results["status"]))
        others = mend(problems, wanted, {"status": status})
        model_pending = status_of_models(p, status) < 0
        shared = OF_MODEL if p.batch != p.model_batch else ()
        return {k: jnp.where(model_pending if k in shared else status < 0, others[k], a) for k, a in results.items()}

    if is_large(p):  # XLA would move its n x n constants out of a loop, and make them in every call
        return lax.cond((status < 0).any(), mended, lambda results: results, results)
    return update_if((status < 0).any(), mended, results)


def _for_pending_alone(mend: Mend, target: Target, p: Problem, wanted: Collection[str], earlier: Results) -> Results:
    """`mend` on the pending problems, gathered a few at a time. Shared models and sharded batches go whole."""
    if p.batch != p.model_batch or not target.is_one_device:
        return mend(p, wanted, earlier)
    (m, n), rank = p.H.shape[-2:], p.H.ndim
    bytes_each = MEND_BYTES * (m + n) * (n + m * (p.noise_form == Form.DENSE))
    if not can_gather(p.batch, target, bytes_each):
        return mend(p, wanted, earlier)

    def of_round(args: tuple[Problem, Results]) -> Results:
        few, statuses = jax.tree.map(lambda a: with_rank(a, rank), args)  # the rank that `target` describes
        return {name: a.reshape(-1, *a.shape[-2:]) for name, a in mend(few, wanted, statuses).items()}

    blank = as_solution_of(p, dict.fromkeys([*wanted, "status"], jnp.zeros(())))
    return in_rounds(of_round, (p, earlier), earlier["status"] < 0, blank, bytes_each)


def _is_cheaper_without_factor(p: Problem) -> bool:
    """Whether the mean needs only a matrix smaller than n x n, so that the shared factor is best found apart."""
    return is_wide(p) or (p.prior_form == Form.FACTOR and p.prior.shape[-1] < p.H.shape[-1])
