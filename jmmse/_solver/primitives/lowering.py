"""Which code computes a value, a tangent or a cotangent, once the shapes, the sharing and the device are known."""

import dataclasses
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
    conformed,
    finite,
    lower_in_float64,
    nan_where_failed,
    own_failures,
    pull_back_around_failures,
    spanning,
)
from .. import native, plain
from ..problem import EXTRAS, Form, Problem, Solution, as_solution_of

INPUTS = ("mean", "prior", "slack", "H", "y", "noise")
# An `implementation` for code that seldom runs, and should be quick to compile: the kernel alone, if it is a default.
PREFER_KERNEL = "prefer kernel"
# The temporaries of a careful derivative, for each entry of a model's stacked rows.
CAREFUL_BYTES = 160
# The solve as JAX sees it, with its derivatives.
Solve = Callable[[Problem, str | None, Collection[str]], Solution]


def lower_solve(
    p: Problem, outputs: Outputs, target: Target, implementation: str | None, earlier: Results | None = None
) -> Results:
    """`earlier` has the fast path's results, if that has already run."""
    p, wanted = _spanning_slack(p).replace(slack=None), {o.name for o in outputs} - {"slack"}
    return _values(p, wanted, target, implementation, earlier) | {"slack": jnp.zeros(())}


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
        # The gain form has had its turn, and only the side that gives a factor takes flat coordinates.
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
    routines = _routines(target, in_kernel_too)
    if reduces:
        return plain.solve(p, wanted, target, first_step, in_fewer_coordinates)
    if in_kernel_too and (implementation == PREFER_KERNEL or not native.leaves_products_to_xla(p, wanted, target)):
        return native.solve(p, wanted, target)
    if plain.is_large(p) and target.has_float64:
        m, n = p.H.shape[-2:]
        return plain.solve(p, wanted, target, first_step, by_gain if 0 < m <= n else in_double if is_single else None)
    return plain.solve(p, wanted, target, first_step, in_kernel if in_kernel_too else None, in_place=in_kernel_too)


def _routines(target: Target, has_kernel: bool, differentiated: bool = False) -> plain.Routines:
    if has_kernel and target.platform == "cpu":
        return native.KernelRoutines(target, differentiated)
    return plain.Routines(target.has_float64)


def lower_tangent(args: Any, outputs: Outputs, target: Target, implementation: str | None, solve: Solve) -> Results:
    (p, at), moving = args
    batch = batch_of(jax.tree.leaves(args))

    def carefully() -> Results:
        if plain.can_reduce(p, [o.name for o in outputs], differentiated=True):
            reduced = _reduced(p, at, outputs, batch, target, implementation, solve)
            return nan_where_failed(jax.jvp(reduced, (spanning(p, shapes),), (moving,))[1], _failed(at))
        return _widened_in_turns(careful_tangent, args, outputs, target)

    shapes = {name: a.shape for name, a in moving.items()}
    function, primals = _fast_path(p, at, shapes, outputs, batch, target, has_kernel=False)
    moving = {name: jnp.broadcast_to(a, primals[name].shape) for name, a in moving.items()}
    _, results, accepted = jax.jvp(function, (primals,), (moving,), has_aux=True)
    return lax.cond(accepted, lambda: nan_where_failed(results, _failed(at)), carefully)


def lower_cotangent(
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
            return native.cotangent(_spanning_slack(p), at, cotangents, shapes, target)
        return _widened_in_turns(CarefulCotangent(given), (p, at, cotangents), outputs, target)

    if in_kernel and not reduces and not native.leaves_products_to_xla(p, set(cotangents), target, reverse=True):
        return for_any_problem()
    function, primals = _fast_path(p, at, shapes, given, batch, target, in_kernel)
    _, pull_back, accepted = jax.vjp(function, primals, has_aux=True)
    results = pull_back_around_failures(lambda cotangents: pull_back(cotangents)[0], cotangents, _failed(at))
    return lax.cond(accepted, lambda: results, for_any_problem)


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
    results = plain.tangent(_spanning_slack(p), at, dp, [o.name for o in outputs])
    return {o.name: jnp.broadcast_to(results[o.name], o.shape(batch)) for o in outputs}


def _fast_path(
    p: Problem,
    at: Solution,
    shapes: dict[str, Any],
    outputs: Outputs,
    batch: tuple[int, ...],
    target: Target,
    has_kernel: bool,
) -> tuple[Callable[[Results], tuple[Results, Array]], Results]:
    """A function with the fast path's derivatives in the inputs that `shapes` names, and where it has them.

    The function also says whether it accepts every problem that has not failed.
    """
    wanted = {o.name for o in outputs}
    wanted |= {"factor"} if "slack" in wanted else set()

    def as_outputs(results: Results) -> Results:
        return {o.name: conformed(results[o.name], o, batch) for o in outputs}

    primals = spanning(p, shapes)
    if plain.has_closed_form(p.replace(**{"slack": None} | primals), wanted):
        routines, fixed = _routines(target, has_kernel), _spanning_slack(p).replace(slack=None)
        linear, accepted = plain.linearise(fixed, wanted, routines, at.status != 0)
        return lambda changes: (as_outputs(linear(changes)), accepted), jax.tree.map(jnp.zeros_like, primals)

    def stages(values: Results) -> tuple[Results, Array]:
        routines = _routines(target, has_kernel, differentiated=True)
        results = plain.fast_solve(_moved(p, at, values), wanted, routines, set(values))
        return as_outputs(results), (results["status"] == 0).all()

    return stages, primals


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


def _spanning_slack(p: Problem) -> Problem:
    if p.slack is None:
        return p
    return p.replace(prior=jnp.broadcast_to(p.prior, batch_of([p.prior, p.slack]) + p.prior.shape[-2:]))
