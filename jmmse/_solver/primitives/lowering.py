"""A value, by the steps of its plan."""

from collections.abc import Collection
from functools import partial

import jax.numpy as jnp

from ..._base import Outputs, Results, Target
from ..._native import with_fallback
from .. import native
from ..factor import Request, solve_by
from ..job import guesses_scale
from ..plan import KERNEL, Device, Step
from ..problem import Problem, as_solution_of, spanning_slack
from ..retry import with_pending_solved
from .planning import PREFER_KERNEL, Implementation, named, plan_for, routines_for


def lower_solve(
    p: Problem, outputs: Outputs, target: Target, implementation: Implementation, earlier: Results | None = None
) -> Results:
    """`earlier` has the results of the first step, if that has already run."""
    lower = partial(_solve, p, {o.name for o in outputs}, implementation=implementation, earlier=earlier)
    return with_fallback(lower, target, named(implementation))


def _solve(
    p: Problem, wanted: Collection[str], target: Target, implementation: Implementation, earlier: Results | None = None
) -> Results:
    apart: Results = {"slack": jnp.zeros(())} if "slack" in wanted else {}
    p, wanted = spanning_slack(p).replace(slack=None), set(wanted) - {"slack"}
    (steps, factor_apart), device = plan_for(p, wanted, target, implementation)
    if factor_apart:
        wanted -= {"factor"}
        models = p.without_data().replace(fast_only=False)
        apart["factor"] = (earlier or _solve(models, {"factor"}, target.over(models.batch), implementation))["factor"]
    earlier = earlier and {name: earlier[name] for name in {*wanted, "status"}}
    return _by_steps(steps, device, named(implementation), wanted, p, target, earlier) | as_solution_of(p, apart)


def _by_steps(
    steps: tuple[Step, ...],
    device: Device,
    implementation: str | None,
    wanted: Collection[str],
    p: Problem,
    target: Target,
    results: Results | None = None,
    is_retry: bool = False,
) -> Results:
    def solver(other: Problem, wanted: Collection[str]) -> Results:
        chosen = implementation or (PREFER_KERNEL if is_retry else None)
        return _solve(other.replace(fast_only=False), wanted, target.over(other.batch), chosen)

    first, later = steps[0], steps[1:]
    if first == KERNEL:
        return native.solve(p, wanted, target, device)
    results = results or solve_by(first, p, Request(wanted, routines_for(device, target)), solver)
    # In place, the kernel costs nothing if no problem is pending. It then starts in float64, which after a wrong guess
    # would slow every problem.
    if later == (KERNEL,) and not (first.has_design and guesses_scale(p)):
        return native.solve(p, wanted, target, device, results)
    if not later or p.fast_only:
        return results
    retry = partial(_by_steps, later, device, implementation, wanted, is_retry=True)
    return with_pending_solved(retry, p, results, target, later[0])
