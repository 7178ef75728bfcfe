"""A shared model's result, spread over its problems."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._base import Operation, Output, Outputs, Results, Target, batch_of, operands, sum_to


def per_problem(shared: Array, mean: Array) -> Array:
    """A model's result for each of its problems, NaN where `mean` is. Free if no model is shared."""
    output = Output("each", (True,) * (mean.ndim - 2), shared.shape[-2:], shared.dtype)
    return _per_problem(operands((mean, {"shared": shared})), (output,))["each"]


def _lower(args: Any, _: Outputs, target: Target, __: None) -> Results:
    mean, shared = args[0], args[1]["shared"]
    batch = batch_of([mean, shared])
    if batch == shared.shape[:-2]:
        return {"each": shared}
    failed = jnp.isnan(mean[..., :1, :])
    broadcast = partial(jnp.broadcast_to, shape=batch + shared.shape[-2:])
    if target.platform != "cpu" or target.devices > 1 or shared.shape[-1] == 1:
        return {"each": jnp.where(failed, jnp.nan, broadcast(shared))}
    # On a CPU a plain broadcast is three times as fast as a select.
    return {"each": lax.cond(failed.any(), partial(jnp.where, failed, jnp.nan), broadcast, shared)}


def _jvp(args: Any, tangents: Any, outputs: Outputs, _: None) -> tuple[Results, Results]:
    moves = tangents[1]["shared"] is not None
    return _per_problem(args, outputs), _per_problem((args[0], tangents[1]), outputs) if moves else {}


def _transpose(mean: Array, cotangents: Results, wanted: Outputs, _: None) -> Results:
    each = cotangents["each"]
    shape = wanted[0].shape(each.shape[:-2])
    return {"shared": each if each.shape == shape else sum_to(jnp.where(jnp.isnan(mean[..., :1, :]), 0, each), shape)}


_per_problem = Operation("per_problem", _lower)
_per_problem.defjvp(_jvp)
_per_problem.deftranspose(_transpose)
