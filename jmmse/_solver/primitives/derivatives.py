"""A tangent or a cotangent, by the steps of its plan.

The information form and the exchange feed the rule of derivatives/rule.py, and the kernel has that rule's transpose.
JAX differentiates the other methods, whose sharing the rule would lose.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Outputs,
    Results,
    Target,
    batch_of,
    conformed,
    finite,
    lower_in_float64,
    nan_where_failed,
    own_failures,
    pull_back_around_failures,
    ratio_or_zero,
    spanning,
    sum_to,
    where_flagged,
)
from ..._native import with_fallback
from .. import native, retry
from ..derivatives import ExchangeCotangent, exchange_tangent, failures, linearise
from ..factor import Request, solve_by
from ..job import Job
from ..plan import EXCHANGE, KERNEL, Device, Method, Step
from ..problem import EXTRAS, Problem, Solution, spanning_slack
from .planning import PREFER_KERNEL, Forced, Implementation, named, plan_for, routines_for

# The solve as JAX sees it, with its derivatives.
Solve = Callable[[Problem, Implementation, Collection[str]], Results]
Shapes = dict[str, tuple[int, ...]]


class _Derivative(NamedTuple):
    """What stays the same from one step of a plan to the next."""

    solve: Solve
    implementation: str | None
    device: Device
    results: Outputs  # of the solve, those that are differentiated
    is_retry: bool = False

    def of_round(self) -> "_Derivative":
        return self._replace(results=tuple(o._replace(spans=(True,)) for o in self.results), is_retry=True)


def lower_tangent(args: Any, outputs: Outputs, target: Target, implementation: Implementation, solve: Solve) -> Results:
    (p, _), moving = args
    in_xla = implementation._replace(implementation="xla") if isinstance(implementation, Forced) else "xla"
    shapes = {name: a.shape for name, a in moving.items()}
    (steps, _), device = plan_for(_spanning(p, shapes), [o.name for o in outputs], target, in_xla, differentiated=True)
    return _tangents(steps, _Derivative(solve, named(implementation), device, outputs), args, target)


def _tangents(steps: tuple[Step, ...], d: _Derivative, args: Any, target: Target) -> Results:
    ((p, at), moving), batch = args, batch_of(jax.tree.leaves(args))
    if steps[0] == EXCHANGE:
        return retry.in_slices(partial(_widened, exchange_tangent, d.results, target), args, EXCHANGE, p, target)
    function, primals = _differentiable(
        steps[0], d, p, at, {name: a.shape for name, a in moving.items()}, batch, target
    )
    moving = {name: jnp.broadcast_to(a, primals[name].shape) for name, a in moving.items()}
    _, results, pending = jax.jvp(function, (primals,), (moving,), has_aux=True)
    results = nan_where_failed(results, failures(at))
    if steps[0].is_final:
        return results
    if width := _width_of_round(steps[1], p, d.results, batch, target):
        push = partial(_tangents, steps[1:], d.of_round(), target=retry.for_a_round(target))
        return where_flagged(push, args, pending, results, width)
    return lax.cond(
        pending.any(), lambda: _tangents(steps[1:], d._replace(is_retry=True), args, target), lambda: results
    )


def lower_cotangent(
    args: Any, outputs: Outputs, target: Target, options: tuple[Implementation, Outputs], solve: Solve
) -> Results:
    (p, at, cotangents), (implementation, given), batch = args, options, batch_of(jax.tree.leaves(args))
    cotangents = {o.name: conformed(cotangents[o.name], o, batch) for o in given}
    spanned = _spanning(p, {o.name: o.shape(batch) for o in outputs})

    def lower(target: Target) -> Results:
        (steps, _), device = plan_for(spanned, cotangents, target, implementation, differentiated=True)
        d = _Derivative(solve, named(implementation), device, given)
        return _cotangents(steps, d, outputs, (p, at, cotangents), target)

    return with_fallback(lower, target, named(implementation))


def _cotangents(steps: tuple[Step, ...], d: _Derivative, inputs: Outputs, args: Any, target: Target) -> Results:
    (p, at, cotangents), batch = args, batch_of(jax.tree.leaves(args))
    shapes = {o.name: o.shape(batch) for o in inputs}
    if steps[0] == KERNEL:
        return native.cotangent(spanning_slack(p), at, cotangents, shapes, target)
    if steps[0] == EXCHANGE:
        return _exchange_cotangents(d.results, inputs, args, target)
    function, primals = _differentiable(steps[0], d, p, at, shapes, batch, target)
    _, pull_back, pending = jax.vjp(function, primals, has_aux=True)
    width = None if steps[0].is_final else _width_of_round(steps[1], p, d.results, batch, target)
    of_others = {name: jnp.where(pending, 0, a) for name, a in cotangents.items()} if width else cotangents
    results = pull_back_around_failures(lambda cotangents: pull_back(cotangents)[0], of_others, failures(at))
    if steps[0].is_final:
        return results
    if width:
        gathered = tuple(o._replace(spans=(any(size > 1 for size in shapes[o.name][:-2]),)) for o in inputs)
        pull = partial(_cotangents, steps[1:], d.of_round(), gathered)
        return retry.with_pending_cotangents(pull, args, pending, results, width, target)
    later = partial(_cotangents, steps[1:], d._replace(is_retry=True), inputs, args, target)
    return lax.cond(pending.any(), later, lambda: results)


def _width_of_round(step: Step, p: Problem, results: Outputs, batch: tuple[int, ...], target: Target) -> int | None:
    """Only a problem whose results are all its own can be taken apart from the others."""
    are_own = p.model_batch == batch and all(o.shape(batch)[:-2] == batch for o in results)
    return retry.width_of_round(step, p, batch, target, retry.DERIVATIVE_BYTES) if are_own else None


def _exchange_cotangents(given: Outputs, inputs: Outputs, args: Any, target: Target) -> Results:
    """The cotangent of a shared model's result counts once, so each slice takes its problems' share of it."""
    (p, at, cotangents), batch = args, batch_of(jax.tree.leaves(args))
    count = jnp.ones((*batch, 1, 1), p.H.real.dtype)

    def served(count: Array, a: Array) -> Array:
        return sum_to(count, (*a.shape[:-2], 1, 1))

    def of_slice(args: Any) -> Results:
        p, at, shares, of_data = args
        of_model = {name: a * served(of_data["count"], a) for name, a in shares.items()}
        return _widened(ExchangeCotangent(given), inputs, target, (p, at, of_data | of_model))

    of_data = {name: a for name, a in cotangents.items() if a.shape[:-2] == batch} | {"count": count}
    shares = {name: ratio_or_zero(a, served(count, a)) for name, a in cotangents.items() if name not in of_data}
    return retry.in_slices(of_slice, (p, at, shares, of_data), EXCHANGE, p, target, is_pullback=True)


def _widened(rule: Any, outputs: Outputs, target: Target, args: Any) -> Results:
    return lower_in_float64(rule, args, outputs, target)


def _differentiable(
    step: Step, d: _Derivative, p: Problem, at: Solution, shapes: Shapes, batch: tuple[int, ...], target: Target
) -> tuple[Callable[[Results], tuple[Results, Array]], Results]:
    """A function with the step's derivatives in the inputs that `shapes` names, and where it has them.

    The function also flags the problems that it leaves pending.
    """
    primals, wanted = spanning(p, shapes), {o.name for o in d.results}
    wanted |= {"factor"} if "slack" in wanted else set()  # their derivatives go together

    def as_outputs(results: Results, pending: Array) -> tuple[Results, Array]:
        return {o.name: conformed(results[o.name], o, batch) for o in d.results}, jnp.broadcast_to(
            pending, (*batch, 1, 1)
        )

    if step.method == Method.INFORMATION and not (step.has_design or EXTRAS & wanted or Job.of(p, ()).has_low_rank):
        request = Request(wanted, routines_for(d.device, target), shapes.keys())
        linear, pending = linearise(spanning_slack(p).replace(slack=None), step, request, at.status != 0)
        return lambda changes: as_outputs(linear(changes), pending), jax.tree.map(jnp.zeros_like, primals)

    def solver(other: Problem, wanted: Collection[str]) -> Results:
        solution = d.solve(other, d.implementation or (PREFER_KERNEL if d.is_retry else None), wanted)
        # What a failed problem holds must not reach an input that others share.
        return jax.tree.map(finite, solution)

    def by_jax(values: Results) -> tuple[Results, Array]:
        request = Request(wanted, routines_for(d.device, target, differentiated=True), shapes.keys())
        results = solve_by(step, _moved(p, at, values), request, solver)
        return as_outputs(results, results["status"] < 0)

    return by_jax, primals


def _spanning(p: Problem, shapes: Shapes) -> Problem:
    """`p` as its derivatives see it: an input is not shared if its tangent is not."""
    return p.replace(**{"slack": None} | spanning(p, shapes))


def _moved(p: Problem, at: Solution, values: Results) -> Problem:
    """`p` with these inputs, and harmless data for each problem that failed."""
    moved = p.replace(**{"slack": None} | values)
    data = {name: getattr(moved, name) for name in ("mean", "y")}
    return moved.replace(**{name: jnp.where(own_failures(at.status != 0, a), 0, finite(a)) for name, a in data.items()})
