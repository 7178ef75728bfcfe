"""Which code computes a value, once the shapes, the sharing and the device are known."""

from collections.abc import Collection
from functools import partial

import jax.numpy as jnp

from ..._base import Outputs, Results, Target, batch_of
from ..._native import with_fallback
from .. import native, plain
from ..problem import Problem, as_solution_of

# An `implementation` for code that seldom runs, and should be quick to compile: the kernel alone, if it is a default.
PREFER_KERNEL = "prefer kernel"


def lower_solve(
    p: Problem, outputs: Outputs, target: Target, implementation: str | None, earlier: Results | None = None
) -> Results:
    """`earlier` has the fast path's results, if that has already run."""
    p, wanted = spanning_slack(p).replace(slack=None), {o.name for o in outputs} - {"slack"}
    lower = partial(_values, p, wanted, implementation=implementation, earlier=earlier)
    return with_fallback(lower, target, implementation) | {"slack": jnp.zeros(())}


def _values(
    p: Problem, wanted: Collection[str], target: Target, implementation: str | None, earlier: Results | None = None
) -> Results:
    def in_fewer_coordinates(p: Problem, wanted: Collection[str], _: Results) -> Results:
        solver = partial(_values, target=target, implementation=implementation or PREFER_KERNEL)
        return as_solution_of(p, plain.solve_reduced(p.in_double() if target.has_float64 else p, wanted, solver))

    def in_kernel(p: Problem, wanted: Collection[str], earlier: Results) -> Results:
        return native.solve(p, wanted, target, earlier)

    def by_gain(p: Problem, wanted: Collection[str], _: Results) -> Results:
        def first(p: Problem, wanted: Collection[str]) -> Results:
            return as_solution_of(p, plain.solve_by_gain(p.in_double(), wanted))

        return plain.solve(p, wanted, target, first, in_double if is_single else None)

    def in_double(p: Problem, wanted: Collection[str], _: Results) -> Results:
        # The gain form has already failed on these. Asking for the factor selects the information form, which also
        # takes flat coordinates.
        wanted = {*wanted, "factor"} if plain.is_wide(p) else wanted
        return as_solution_of(p, plain.solve(p.in_double(), wanted, target, fast_path))

    def fast_path(p: Problem, wanted: Collection[str]) -> Results:
        if not (in_kernel_too and "factor" in wanted and plain.is_rescaled(p, wanted)):
            return plain.fast_solve(p, wanted, routines)
        factor = native.solve(plain.with_few_rows(p), {"factor"}, target)["factor"]
        return plain.fast_solve(p, set(wanted) - {"factor"}, routines) | {"factor": factor}

    def first_step(p: Problem, wanted: Collection[str]) -> Results:
        return fast_path(p, wanted) if earlier is None else {name: earlier[name] for name in wanted}

    reduces, is_single = plain.can_reduce(p, wanted), p.H.real.dtype == jnp.float32
    in_kernel_too = native.takes(p, target, None if reduces and implementation == "native" else implementation)
    routines = routines_for(target, in_kernel_too)
    if reduces:
        return plain.solve(p, wanted, target, first_step, in_fewer_coordinates)
    if in_kernel_too and (
        implementation == PREFER_KERNEL or not native.leaves_products_to_xla(p, wanted, target, implementation)
    ):
        return native.solve(p, wanted, target)
    if plain.is_large(p) and target.has_float64:
        m, n = p.H.shape[-2:]
        return plain.solve(p, wanted, target, first_step, by_gain if 0 < m <= n else in_double if is_single else None)
    return plain.solve(p, wanted, target, first_step, in_kernel if in_kernel_too else None, in_place=in_kernel_too)


def routines_for(target: Target, has_kernel: bool, differentiated: bool = False) -> plain.Routines:
    if has_kernel and target.platform == "cpu":
        return native.KernelRoutines(target, differentiated)
    return plain.Routines(target.has_float64)


def spanning_slack(p: Problem) -> Problem:
    if p.slack is None:
        return p
    return p.replace(prior=jnp.broadcast_to(p.prior, batch_of([p.prior, p.slack]) + p.prior.shape[-2:]))
