"""The solve as JAX sees it: its value, its tangent and its cotangent, each in terms of the next."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from . import derivatives, native, xla
from .inputs import whiten_dense_noise
from .linalg import every
from .mapping import multiplied_out
from .operation import Operation, Output, Outputs, Target, on_auto_axes, vary_together
from .problem import Form, Problem, Solution, batch_of

NOTHING = Solution(None, None, None, None, None)
INPUTS = ("mean", "prior", "slack", "H", "y", "noise")


def solve(p: Problem, implementation: str | None) -> Solution:
    """The posteriors of a batch. Shared models are factored once, and unused outputs not written."""
    rank = max(a.ndim for a in jax.tree.leaves(p))
    p = vary_together(jax.tree.map(lambda a: jnp.expand_dims(a, range(rank - a.ndim)), p))
    n, dtype = p.H.shape[-1], p.H.dtype
    data, model = (tuple(size != 1 for size in batch) for batch in (p.batch, p.model_batch))
    outputs = (
        Output("mean", data, (n, 1), dtype),
        Output("factor", model, (n, n), dtype),
        Output("cov", model, (n, n), dtype),
        Output("log_evidence", data, (1, 1), jnp.finfo(dtype).dtype),
        Output("status", data, (1, 1), jnp.dtype("int32")),
    )
    return Solution(**_solve(p, outputs, implementation))


def per_problem(shared: Array, mean: Array) -> Array:
    """A model's result for each of its problems, NaN where `mean` is. Free if no model is shared."""
    output = Output("each", (True,) * (mean.ndim - 2), shared.shape[-2:], shared.dtype)
    return _per_problem(vary_together((shared, mean)), (output,), None)["each"]


# Lowerings


def _lower_solve(p: Problem, outputs: Outputs, target: Target) -> dict[str, Array]:
    p = _spanning_slack(p).replace(slack=None)
    if native.takes(p, target):
        return native.solve(p, [o.name for o in outputs], target)
    return xla.solve(multiplied_out(p), may_gather=target.devices == 1 and not target.exporting)._asdict()


def _lower_tangent(
    args: tuple[Problem, Solution, dict[str, Array]], outputs: Outputs, _: Any = None
) -> dict[str, Array]:
    at = args[1]
    batch = batch_of(jax.tree.leaves(args))
    results = _linear(*args, {o.name: o.shape(batch) for o in outputs})
    return {name: jnp.where(_failed(at, a), jnp.nan, a) for name, a in results.items()}


def _lower_cotangent(
    args: tuple[Problem, Solution, dict[str, Array]], outputs: Outputs, target: Target | None = None
) -> dict[str, Array]:
    p, at, cotangents = args
    batch = batch_of(jax.tree.leaves(args))
    shapes = {o.name: o.shape(batch) for o in outputs}
    if target is not None and p.model_batch == batch and native.takes(p, target, reverse=True):
        each = native.cotangent(p, at, cotangents, list(shapes), target)
        return {name: _sum_to(each[name], shape) for name, shape in shapes.items()}

    # A loss that leaves a failed problem out gives it a cotangent of 0, or NaN if it uses `where`.
    # Any other asks for a derivative that does not exist.
    asked = jnp.zeros_like(at.status, bool)
    for a in cotangents.values():
        asked |= _failed(at, a) & ~every(~jnp.isfinite(a) | (a == 0))
    cotangents = {name: jnp.where(_failed(at, a), 0, a) for name, a in cotangents.items()}
    zeros = {o.name: jnp.zeros_like(getattr(p, o.name), shape=shapes[o.name]) for o in outputs}
    _, pull_back = jax.vjp(lambda dp: _linear(p, at, dp, {name: a.shape for name, a in cotangents.items()}), zeros)
    (results,) = pull_back(cotangents)
    return {name: jnp.where(_sum_to(asked, (*a.shape[:-2], 1, 1)), jnp.nan, a) for name, a in results.items()}


def _lower_per_problem(args: tuple[Array, Array], _: Outputs, target: Target) -> dict[str, Array]:
    shared, mean = args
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
    result = derivatives.tangent(_spanning_slack(p), at, dp)
    return {name: jnp.broadcast_to(getattr(result, name), shape) for name, shape in shapes.items()}


def _spanning_slack(p: Problem) -> Problem:
    if p.slack is None:
        return p
    return p.replace(prior=jnp.broadcast_to(p.prior, batch_of([p.prior, p.slack]) + p.prior.shape[-2:]))


def _failed(at: Solution, a: Array) -> Array:
    """Which problems failed, or none if `a` belongs to models that several share."""
    return at.status != 0 if batch_of([a, at.status]) == a.shape[:-2] else jnp.bool(False)


def _sum_to(a: Array, shape: tuple[int, ...]) -> Array:
    return a.sum([axis for axis, size in enumerate(shape) if size == 1 and a.shape[axis] != 1], keepdims=True)


# Batching


def _vmap_solve(p: Problem, mapped: Problem, _: int) -> tuple[Problem, tuple[str, ...]]:
    return p, () if any(mapped.model) else ("factor", "cov")


def _vmap_cotangent(args: Any, _: Any, size: int) -> tuple[Any, tuple[str, ...]]:
    p, at, cotangents = args
    return (p, at, {name: jnp.broadcast_to(a, (size, *a.shape[1:])) for name, a in cotangents.items()}), ()


_solve = Operation("solve", _lower_solve, _vmap_solve)
_tangent = Operation("tangent", _lower_tangent)
_cotangent = Operation("cotangent", _lower_cotangent, _vmap_cotangent)
_per_problem = Operation("per_problem", _lower_per_problem)


# Derivatives


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _jvp_of(function: Callable[[Any], list[Array]], primals: Any, tangents: Any, tree: Any, outputs: Outputs) -> Any:
    """Differentiate a plain JAX `function` with respect to the leaves that move."""
    moving = {i: t for i, t in enumerate(tangents) if not _is_zero(t)}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return function(tree.unflatten([values.get(i, a) for i, a in enumerate(primals)]))

    values, changes = jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))
    return values, [
        _no_change(v) if o.name == "status" else t for o, v, t in zip(outputs, values, changes, strict=True)
    ]


def _no_change(value: Array) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _solve_jvp(primals: Any, tangents: Any, *, tree: Any, outputs: Outputs, implementation: str | None) -> Any:
    p, dp = tree.unflatten(primals), tree.unflatten(tangents)
    if p.map is not None:

        def unfused(p: Problem) -> list[Array]:
            solution = solve(multiplied_out(p), implementation)
            return [getattr(solution, o.name) for o in outputs]

        return _jvp_of(unfused, primals, tangents, tree, outputs)

    if p.noise_form == Form.DENSE:

        def whitened(p: Problem) -> list[Array]:
            white, log_scale = whiten_dense_noise(p)
            solution = solve(white, implementation)
            solution = solution._replace(log_evidence=solution.log_evidence + log_scale)
            return [getattr(solution, o.name) for o in outputs]

        return _jvp_of(whitened, primals, tangents, tree, outputs)

    solution = solve(p, implementation)
    moving = {name: t for name in INPUTS if (t := getattr(dp, name)) is not None and not _is_zero(t)}
    constant = {"status"} if moving.keys() - {"mean", "y"} else {"status", "factor", "cov"}
    changes: dict[str, Array] = {}
    if wanted := tuple(o for o in outputs if o.name not in constant):
        factor = solution.factor if any(o.name == "factor" for o in wanted) else None
        changes = _tangent((p, NOTHING._replace(factor=factor, status=solution.status), moving), wanted, implementation)
    values = [getattr(solution, o.name) for o in outputs]
    return values, [changes.get(o.name, _no_change(v)) for o, v in zip(outputs, values, strict=True)]


def _tangent_transpose(cotangents: Any, *leaves: Any, tree: Any, outputs: Outputs, implementation: str | None) -> Any:
    p, at, moving = tree.unflatten(leaves)
    given = {o.name: a for o, a in zip(outputs, cotangents, strict=True) if not _is_zero(a)}
    avals = {name: a.aval for name, a in moving.items() if ad.is_undefined_primal(a)}
    results: dict[str, Array] = {}
    if given:
        at = at if "factor" in given else at._replace(factor=None)
        results = _cotangent((p, at, given), tuple(Output.like(*item) for item in avals.items()), implementation)
        results = {name: _sharded_as(a, avals[name]) for name, a in results.items()}
    return [None] * (len(leaves) - len(moving)) + [results.get(name) for name in sorted(moving)]


def _sharded_as(a: Array, aval: Any) -> Array:
    same = jax.typeof(a).sharding.spec == aval.sharding.spec
    return a if same else jax.sharding.reshard(a, jax.typeof(a).sharding.update(spec=aval.sharding.spec))


def _higher_order(plain: Callable[[Any, Outputs], dict[str, Array]]) -> Callable[..., Any]:
    def rule(primals: Any, tangents: Any, *, tree: Any, outputs: Outputs, **_: Any) -> Any:
        def listed(args: Any) -> list[Array]:
            results = plain(args, outputs)
            return [results[o.name] for o in outputs]

        function = on_auto_axes(listed, [jax.typeof(a) for a in primals], outputs)
        return _jvp_of(function, primals, tangents, tree, outputs)

    return rule


def _per_problem_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    (value,) = _per_problem.primitive.bind(*primals, **params)
    if _is_zero(tangents[0]):
        return [value], [_no_change(value)]
    return [value], _per_problem.primitive.bind(tangents[0], primals[1], **params)


def _per_problem_transpose(cotangents: Any, shared: Any, mean: Array, **_: Any) -> Any:
    (a,) = cotangents
    if _is_zero(a):
        return [None, None]
    if a.shape != shared.aval.shape:
        a = _sum_to(jnp.where(jnp.isnan(mean[..., :1, :]), 0, a), shared.aval.shape)
    return [_sharded_as(a, shared.aval), None]


ad.primitive_jvps[_solve.primitive] = _solve_jvp
ad.primitive_jvps[_tangent.primitive] = _higher_order(_lower_tangent)
ad.primitive_jvps[_cotangent.primitive] = _higher_order(_lower_cotangent)
ad.primitive_jvps[_per_problem.primitive] = _per_problem_jvp
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
ad.primitive_transposes[_per_problem.primitive] = _per_problem_transpose
