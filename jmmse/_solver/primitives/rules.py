"""The solve as JAX sees it: its value, its tangent and its cotangent, each in terms of the next."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Operation,
    Output,
    Outputs,
    Results,
    Target,
    batch_of,
    every,
    jvp_in_float64,
    operands,
    real_type,
    sum_to,
)
from .. import native, plain
from ..plain import whiten_dense_noise
from ..problem import Form, Problem, Solution, multiplied_out

NOTHING = Solution(None, None, None, None, None)
INPUTS = ("mean", "prior", "slack", "H", "y", "noise")


def solve(p: Problem, implementation: str | None) -> Solution:
    """The posteriors of a batch. Shared models are factored once, and unused outputs not written."""
    p = operands(p)
    n, dtype = p.H.shape[-1], p.H.dtype
    outputs = (
        Output.over("mean", p.batch, (n, 1), dtype),
        Output.over("factor", p.model_batch, (n, n), dtype),
        Output.over("cov", p.model_batch, (n, n), dtype),
        Output.over("log_evidence", p.batch, (1, 1), real_type(dtype)),
        Output.over("status", p.batch, (1, 1), "int32"),
    )
    return Solution(**_solve(p, outputs, implementation))


def per_problem(shared: Array, mean: Array) -> Array:
    """A model's result for each of its problems, NaN where `mean` is. Free if no model is shared."""
    output = Output("each", (True,) * (mean.ndim - 2), shared.shape[-2:], shared.dtype)
    return _per_problem(operands((mean, {"shared": shared})), (output,))["each"]


# Lowerings


def _lower_solve(p: Problem, outputs: Outputs, target: Target, implementation: str | None) -> dict[str, Array]:
    p = _spanning_slack(p).replace(slack=None)
    if native.takes(p, target, implementation):
        return native.solve(p, [o.name for o in outputs], target)
    return plain.solve(multiplied_out(p), may_gather=target.is_one_device)._asdict()


def _lower_tangent(args: Any, outputs: Outputs, *_: Any) -> dict[str, Array]:
    (p, at), moving = args
    batch = batch_of(jax.tree.leaves(args))
    results = _linear(p, at, moving, {o.name: o.shape(batch) for o in outputs})
    return {name: jnp.where(_failed(at, a), jnp.nan, a) for name, a in results.items()}


def _lower_cotangent(args: Any, outputs: Outputs, target: Target | None, options: Any) -> Results:
    p, at, cotangents = args
    batch = batch_of(jax.tree.leaves(args))
    cotangents = {o.name: jnp.broadcast_to(cotangents[o.name], o.shape(batch)) for o in options[1]}
    implementation = options[0]
    shapes = {o.name: o.shape(batch) for o in outputs}
    if target is not None and p.model_batch == batch and native.takes(p, target, implementation, reverse=True):
        each = native.cotangent(p, at, cotangents, list(shapes), target)
        return {name: sum_to(each[name], shape) for name, shape in shapes.items()}

    # A loss that leaves a failed problem out gives it a cotangent of 0, or NaN if it uses `where`.
    # Any other asks for a derivative that does not exist.
    asked = jnp.zeros_like(at.status, bool)
    for a in cotangents.values():
        asked |= _failed(at, a) & ~every(~jnp.isfinite(a) | (a == 0))
    cotangents = {name: jnp.where(_failed(at, a), 0, a) for name, a in cotangents.items()}
    zeros = {o.name: jnp.zeros_like(getattr(p, o.name), shape=shapes[o.name]) for o in outputs}
    _, pull_back = jax.vjp(lambda dp: _linear(p, at, dp, {name: a.shape for name, a in cotangents.items()}), zeros)
    (results,) = pull_back(cotangents)
    return {name: jnp.where(sum_to(asked, (*a.shape[:-2], 1, 1)), jnp.nan, a) for name, a in results.items()}


def _lower_per_problem(both: Any, _: Outputs, target: Target, __: None) -> dict[str, Array]:
    args = shared, mean = both[1]["shared"], both[0]
    if batch_of(args) == shared.shape[:-2]:
        return {"each": shared}
    failed = jnp.isnan(mean[..., :1, :])
    each = jnp.broadcast_to(shared, batch_of(args) + shared.shape[-2:])
    if target.platform != "cpu" or target.devices > 1 or shared.shape[-1] == 1:
        return {"each": jnp.where(failed, jnp.nan, each)}
    # On a CPU a plain broadcast is three times as fast as a select.
    plain = partial(jnp.broadcast_to, shape=each.shape)
    return {"each": lax.cond(failed.any(), partial(jnp.where, failed, jnp.nan), plain, shared)}


def _linear(p: Problem, at: Solution, given: dict[str, Array], shapes: dict[str, Any]) -> dict[str, Array]:
    dp = jax.tree.map(jnp.zeros_like, p).replace(**given)
    result = plain.tangent(_spanning_slack(p), at, dp)
    return {name: jnp.broadcast_to(getattr(result, name), shape) for name, shape in shapes.items()}


def _spanning_slack(p: Problem) -> Problem:
    if p.slack is None:
        return p
    return p.replace(prior=jnp.broadcast_to(p.prior, batch_of([p.prior, p.slack]) + p.prior.shape[-2:]))


def _failed(at: Solution, a: Array) -> Array:
    """Which problems failed, or none if `a` belongs to models that several share."""
    return at.status != 0 if batch_of([a, at.status]) == a.shape[:-2] else jnp.bool(False)


_solve = Operation("solve", _lower_solve, lambda mapped: () if any(mapped.model) else ("factor", "cov"))
_tangent = Operation("tangent", _lower_tangent)
_cotangent = Operation("cotangent", _lower_cotangent)
_per_problem = Operation("per_problem", _lower_per_problem)


# Derivatives


def _jvp_of(function: Callable[[Problem], Solution], p: Problem, dp: Problem) -> tuple[Results, Results]:
    """Differentiate a plain JAX `function` with respect to the fields that move."""
    moving = {name: t for name in (*INPUTS, "map", "added") if (t := getattr(dp, name)) is not None}
    primals = {name: getattr(p, name) for name in moving}
    values, changes = jax.jvp(lambda values: function(p.replace(**values)), (primals,), (moving,))
    return values._asdict(), changes._replace(status=None)._asdict()


def _solve_jvp(p: Problem, dp: Problem, outputs: Outputs, implementation: str | None) -> tuple[Results, Results]:
    if p.map is not None:
        return _jvp_of(lambda p: solve(multiplied_out(p), implementation), p, dp)

    if p.noise_form == Form.DENSE:

        def whitened(p: Problem) -> Solution:
            white, log_scale = whiten_dense_noise(p)
            solution = solve(white, implementation)
            return solution._replace(log_evidence=solution.log_evidence + log_scale)

        return _jvp_of(whitened, p, dp)

    solution = solve(p, implementation)
    moving = {name: t for name in INPUTS if (t := getattr(dp, name)) is not None}
    constant = {"status"} if moving.keys() - {"mean", "y"} else {"status", "factor", "cov"}
    changes: Results = {}
    if wanted := tuple(o for o in outputs if o.name not in constant):
        factor = solution.factor if any(o.name == "factor" for o in wanted) else None
        at = NOTHING._replace(factor=factor, status=solution.status)
        changes = _tangent(((p, at), moving), wanted, implementation)
    return solution._asdict(), changes


def _tangent_transpose(fixed: Any, cotangents: Results, wanted: Outputs, implementation: str | None) -> Results:
    p, at = fixed
    at = at if "factor" in cotangents else at._replace(factor=None)
    given = tuple(Output.like(*item) for item in cotangents.items())
    return _cotangent((p, at, cotangents), wanted, (implementation, given))


def _tangent_jvp(args: Any, tangents: Any, outputs: Outputs, options: Any) -> tuple[Results, Results]:
    return _tangent(args, outputs, options), jvp_in_float64(_lower_tangent, args, tangents, outputs)


def _cotangent_jvp(args: Any, tangents: Any, outputs: Outputs, options: Any) -> tuple[Results, Results]:
    function = partial(_lower_cotangent, target=None, options=options)
    return _cotangent(args, outputs, options), jvp_in_float64(function, args, tangents, outputs)


def _per_problem_jvp(args: Any, tangents: Any, outputs: Outputs, _: None) -> tuple[Results, Results]:
    moved = tangents[1]["shared"] is not None
    return _per_problem(args, outputs), _per_problem((args[0], tangents[1]), outputs) if moved else {}


def _per_problem_transpose(mean: Array, cotangents: Results, wanted: Outputs, _: None) -> Results:
    a = cotangents["each"]
    shape = wanted[0].shape(a.shape[:-2])
    return {"shared": a if a.shape == shape else sum_to(jnp.where(jnp.isnan(mean[..., :1, :]), 0, a), shape)}


_solve.defjvp(_solve_jvp)
_tangent.defjvp(_tangent_jvp)
_tangent.deftranspose(_tangent_transpose)
_cotangent.defjvp(_cotangent_jvp)
_per_problem.defjvp(_per_problem_jvp)
_per_problem.deftranspose(_per_problem_transpose)
