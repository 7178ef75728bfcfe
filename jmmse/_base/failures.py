"""Derivatives in a batch where some problems have none. `failed` flags those, (1, 1), for each result."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .arrays import batch_of, every, finite, sum_to
from .operation import Operation, Output, Outputs, Results, operands


def own_failures(failed: Array, result: Array) -> Array:
    """`failed`, or no problem at all if `result` belongs to models that several share."""
    return failed if batch_of([result, failed]) == result.shape[:-2] else jnp.bool(False)


def nan_where_failed(tangents: Results, failed: Mapping[str, Array]) -> Results:
    return {name: jnp.where(own_failures(failed[name], a), jnp.nan, a) for name, a in tangents.items()}


def pull_back_around_failures(
    pull_back: Callable[[Results], Results], cotangents: Results, failed: Mapping[str, Array]
) -> Results:
    """A loss that leaves a failed problem out gives it a cotangent of 0, or NaN if it uses `where`.

    Any other asks for a derivative that does not exist, and gets NaN.
    """
    flags = {name: own_failures(failed[name], a) for name, a in cotangents.items()}
    asked = jnp.zeros_like(failed["status"])
    for name, a in cotangents.items():
        asked |= flags[name] & ~every(finite(a) == 0)
    results = pull_back({name: jnp.where(flags[name], 0, a) for name, a in cotangents.items()})
    return {name: jnp.where(sum_to(asked, (*a.shape[:-2], 1, 1)), jnp.nan, a) for name, a in results.items()}


def spanning(problems: Any, shapes: dict[str, Any]) -> Results:
    """The fields of `problems` that `shapes` names, broadcast against those."""
    inputs = {name: getattr(problems, name) for name in shapes}
    return {name: jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape, shapes[name])) for name, a in inputs.items()}


def as_result_of(inputs: Any, result: Array) -> Array:
    """`result`, whose derivative in all of `inputs` is NaN for each problem where it holds NaN itself.

    Code that keeps a failure out of the other problems' gradients also drops the failed problem's own cotangent.
    This marks the result of such code, so that a loss that uses a failed problem still gets NaN.
    """
    args = operands((result, jax.tree.leaves(inputs)))
    return _marked(args, (Output.like("result", args[0]),))["result"].reshape(result.shape)


def _has_nan(result: Array) -> Array:
    return ~every(~jnp.isnan(result))


def _marked_jvp(args: Any, tangents: Any, outputs: Outputs, _: None) -> tuple[Results, Results]:
    moving = {"result": tangents[0]} | {f"input {i}": a for i, a in enumerate(tangents[1])}
    return _marked(args, outputs), _change_of_marked(args[0], moving, outputs)


def _change_of_marked(result: Array, moving: dict[str, Array | None], outputs: Outputs) -> Results:
    moving = {name: a for name, a in moving.items() if a is not None}
    return _marked_tangent((result, moving), outputs) if moving else {}


def _lower_tangent(args: Any, *_: Any) -> Results:
    return {"result": jnp.where(_has_nan(args[0]), jnp.nan, args[1].get("result", 0.0))}


def _transpose(result: Array, cotangents: Results, wanted: Outputs, _: None) -> Results:
    like, failed = cotangents["result"], _has_nan(result)

    def pull_back(cotangents: Results) -> Results:
        return {o.name: cotangents.get(o.name, jnp.zeros(o.shape(like.shape[:-2]), o.dtype)) for o in wanted}

    return pull_back_around_failures(pull_back, cotangents, dict.fromkeys(("result", "status"), failed))


_marked = Operation("marked", lambda args, *_: {"result": args[0]})
_marked_tangent = Operation("marked_tangent", _lower_tangent)
_marked.defjvp(_marked_jvp)
_marked_tangent.defjvp(
    lambda args, tangents, outputs, _: (
        _marked_tangent(args, outputs),
        _change_of_marked(args[0], tangents[1], outputs),
    )
)
_marked_tangent.deftranspose(_transpose)
