"""Which code computes a tangent or a cotangent, once the shapes, the sharing and the device are known."""

import dataclasses
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Outputs,
    Results,
    Target,
    batch_of,
    can_gather,
    conformed,
    finite,
    in_rounds,
    lower_in_float64,
    nan_where_failed,
    own_failures,
    pull_back_around_failures,
    pull_back_in_rounds,
    spanning,
    update_if,
)
from ..._native import with_fallback
from .. import native, plain
from ..problem import EXTRAS, Form, Problem, Solution
from .lowering import PREFER_KERNEL, routines_for, spanning_slack

# The temporaries of a careful derivative, for each entry of a model's stacked rows.
CAREFUL_BYTES = 160
# The solve as JAX sees it, with its derivatives.
Solve = Callable[[Problem, str | None, Collection[str]], Solution]


def lower_tangent(args: Any, outputs: Outputs, target: Target, implementation: str | None, solve: Solve) -> Results:
    (p, at), moving = args
    batch = batch_of(jax.tree.leaves(args))
    reduces = plain.can_reduce(p, [o.name for o in outputs], differentiated=True)

    def carefully() -> Results:
        if reduces:
            reduced = _reduced(p, at, outputs, batch, target, implementation, solve)
            return nan_where_failed(jax.jvp(reduced, (spanning(p, shapes),), (moving,))[1], _failed(at))
        return _widened_in_turns(careful_tangent, args, outputs, target)

    def of_round(args: Any) -> Results:
        return lower_in_float64(
            args, tuple(o._replace(spans=(True,)) for o in outputs), target, (careful_tangent, (0, 0))
        )

    shapes = {name: a.shape for name, a in moving.items()}
    function, primals = _fast_path(p, at, shapes, outputs, batch, target)
    moving = {name: jnp.broadcast_to(a, primals[name].shape) for name, a in moving.items()}
    _, results, pending = jax.jvp(function, (primals,), (moving,), has_aux=True)
    results = nan_where_failed(results, _failed(at))
    if not reduces and _can_mend_each(p, outputs, batch, target):
        return _if_pending(partial(in_rounds, of_round), args, pending, results)
    return lax.cond(pending.any(), carefully, lambda: results)


def lower_cotangent(
    args: Any, outputs: Outputs, target: Target, options: tuple[str | None, Outputs], solve: Solve
) -> Results:
    return with_fallback(partial(_cotangents, args, outputs, options=options, solve=solve), target, options[0])


def _cotangents(
    args: Any, outputs: Outputs, target: Target, options: tuple[str | None, Outputs], solve: Solve
) -> Results:
    (p, at, cotangents), (implementation, given) = args, options
    batch = batch_of(jax.tree.leaves(args))
    shapes = {o.name: o.shape(batch) for o in outputs}
    cotangents = {o.name: conformed(cotangents[o.name], o, batch) for o in given}
    in_kernel = not EXTRAS & cotangents.keys() and native.takes(p, target, implementation)

    reduces = plain.can_reduce(p, cotangents, differentiated=True)

    def for_any_problem() -> Results:
        if reduces:
            _, pull_back = jax.vjp(_reduced(p, at, given, batch, target, implementation, solve), spanning(p, shapes))
            return pull_back_around_failures(lambda cotangents: pull_back(cotangents)[0], cotangents, _failed(at))
        if in_kernel:
            return native.cotangent(spanning_slack(p), at, cotangents, shapes, target)
        return _widened_in_turns(CarefulCotangent(given), (p, at, cotangents), outputs, target)

    def of_round(args: Any) -> Results:
        rule = CarefulCotangent(tuple(o._replace(spans=(True,)) for o in given))
        wanted = tuple(o._replace(spans=(math.prod(shapes[o.name][:-2]) > 1,)) for o in outputs)
        return lower_in_float64(args, wanted, target, (rule, (0, 0)))

    if (
        in_kernel
        and not reduces
        and not native.leaves_products_to_xla(p, set(cotangents), target, implementation, reverse=True)
    ):
        return for_any_problem()
    # Only the closed form can leave a pending problem out of a sum.
    is_summed = any(shape[:-2] != batch for shape in shapes.values())
    mends_each = not (in_kernel or reduces) and _can_mend_each(p, given, batch, target)
    mends_each &= not is_summed or _has_closed_form(p, shapes, given)
    function, primals = _fast_path(p, at, shapes, given, batch, target, in_kernel, mends_each and is_summed)
    _, pull_back, pending = jax.vjp(function, primals, has_aux=True)
    of_others = {name: jnp.where(pending, 0, a) if mends_each and is_summed else a for name, a in cotangents.items()}
    results = pull_back_around_failures(lambda cotangents: pull_back(cotangents)[0], of_others, _failed(at))
    if mends_each:
        return _if_pending(partial(pull_back_in_rounds, of_round), (p, at, cotangents), pending, results)
    return lax.cond(pending.any(), for_any_problem, lambda: results)


def _can_mend_each(p: Problem, outputs: Outputs, batch: tuple[int, ...], target: Target) -> bool:
    """Whether the careful rule can take the pending problems alone. Otherwise one sends the whole batch there."""
    return p.model_batch == batch and can_gather(batch, target) and all(o.shape(batch)[:-2] == batch for o in outputs)


def _if_pending(mend: Callable[[Any, Array, Results], Results], args: Any, pending: Array, results: Results) -> Results:
    def update(results: Results) -> Results:
        return mend(*lax.optimization_barrier((args, pending, results)))  # tied, so that no work leaves the loop

    return update_if(pending.any(), update, results)


def _widened_in_turns(rule: Callable[[Any, Outputs], Results], args: Any, outputs: Outputs, target: Target) -> Results:
    """The memory of a branch is planned whether it runs or not, so a careful rule takes a few models at a time."""
    p = jax.tree.leaves(args, lambda node: isinstance(node, Problem))[0]
    (m, n), own_models = p.H.shape[-2:], p.model_batch == batch_of(jax.tree.leaves(args))
    entries = (m + n) * (n + m * (p.noise_form == Form.DENSE))
    return lower_in_float64(args, outputs, target, (rule, (own_models * CAREFUL_BYTES * entries, 0)))


def careful_tangent(args: Any, outputs: Outputs) -> Results:
    """For any problem, as a function that JAX can differentiate again."""
    (p, at), moving = args
    return nan_where_failed(_linear(p, at, moving, outputs, batch_of(jax.tree.leaves(args))), _failed(at))


@dataclasses.dataclass(frozen=True)
class CarefulCotangent:
    """The transpose of `careful_tangent`, for cotangents of the outputs `given`."""

    given: Outputs

    def __call__(self, args: Any, outputs: Outputs) -> Results:
        p, at, cotangents = args
        batch = batch_of(jax.tree.leaves(args))
        cotangents = {o.name: jnp.broadcast_to(cotangents[o.name], o.shape(batch)) for o in self.given}
        zeros = {o.name: jnp.zeros_like(getattr(p, o.name), shape=o.shape(batch)) for o in outputs}
        _, pull_back = jax.vjp(lambda moving: _linear(p, at, moving, self.given, batch), zeros)
        return pull_back_around_failures(lambda cotangents: pull_back(cotangents)[0], cotangents, _failed(at))


def _linear(p: Problem, at: Solution, moving: Results, outputs: Outputs, batch: tuple[int, ...]) -> Results:
    dp = jax.tree.map(jnp.zeros_like, p).replace(**moving)
    results = plain.tangent(spanning_slack(p), at, dp, [o.name for o in outputs])
    return {o.name: jnp.broadcast_to(results[o.name], o.shape(batch)) for o in outputs}


def _fast_path(
    p: Problem,
    at: Solution,
    shapes: dict[str, Any],
    outputs: Outputs,
    batch: tuple[int, ...],
    target: Target,
    has_kernel: bool = False,
    is_summed: bool = False,
) -> tuple[Callable[[Results], tuple[Results, Array]], Results]:
    """A function with the fast path's derivatives in the inputs that `shapes` names, and where it has them.

    The function also flags the problems that it leaves pending. `is_summed` is as in `linearise`.
    """
    wanted, primals = _with_factor(outputs), spanning(p, shapes)

    def as_outputs(results: Results) -> Results:
        return {o.name: conformed(results[o.name], o, batch) for o in outputs}

    if _has_closed_form(p, shapes, outputs):
        routines, fixed = routines_for(target, has_kernel), spanning_slack(p).replace(slack=None)
        linear, pending = plain.linearise(fixed, wanted, routines, at.status != 0, is_summed)
        return lambda changes: (as_outputs(linear(changes)), pending), jax.tree.map(jnp.zeros_like, primals)

    def stages(values: Results) -> tuple[Results, Array]:
        routines = routines_for(target, has_kernel, differentiated=True)
        results = plain.fast_solve(_moved(p, at, values), wanted, routines, set(values))
        return as_outputs(results), results["status"] != 0

    return stages, primals


def _has_closed_form(p: Problem, shapes: dict[str, Any], outputs: Outputs) -> bool:
    return plain.has_closed_form(p.replace(**{"slack": None} | spanning(p, shapes)), _with_factor(outputs))


def _with_factor(outputs: Outputs) -> set[str]:
    """The names of the outputs. The slack's derivative goes with the factor's."""
    names = {o.name for o in outputs}
    return names | {"factor"} if "slack" in names else names


def _reduced(
    p: Problem, at: Solution, outputs: Outputs, batch: Any, target: Target, implementation: str | None, solve: Solve
) -> Callable[[Results], Results]:
    """The outputs as a function of some inputs, whose derivatives need no n x n matrix."""

    def solver(small: Problem, wanted: Collection[str]) -> Results:
        results = solve(small, implementation or PREFER_KERNEL, wanted)
        # What a failed problem holds must not reach an input that others share.
        return {name: finite(getattr(results, name)) for name in wanted}

    def function(values: Results) -> Results:
        moved = _moved(p, at, values)
        results = plain.solve_reduced(
            moved.in_double() if target.has_float64 else moved, [o.name for o in outputs], solver, True
        )
        return {o.name: conformed(results[o.name], o, batch) for o in outputs}

    return function


def _moved(p: Problem, at: Solution, values: Results) -> Problem:
    """`p` with these inputs, and harmless data for each problem that failed."""
    moved = p.replace(**{"slack": None} | values)
    data = {name: getattr(moved, name) for name in ("mean", "y")}
    return moved.replace(**{name: jnp.where(own_failures(at.status != 0, a), 0, finite(a)) for name, a in data.items()})


def _failed(at: Solution) -> Results:
    """A problem that failed has a derivative of none of its results."""
    return dict.fromkeys(Solution._fields, at.status != 0)
