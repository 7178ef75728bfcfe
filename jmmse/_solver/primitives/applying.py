"""The apply stage alone, for matrices that an operation has made itself. Many data take one pass, in the kernel."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ... import _native
from ..._base import (
    Output,
    Outputs,
    Results,
    Staged,
    Target,
    abs2,
    batch_of,
    finite,
    matmul,
    operands,
    ratio_or_zero,
    real_type,
    run_conformed,
    total,
)
from .. import native
from ..bound import offset_of
from ..factor import Products
from ..plan import DATA_FOR_LANES


class Linear(NamedTuple):
    """Maps of the innovation e = y - expected. A row of weight 0 is not observed."""

    expected: Array  # (m, 1)
    weights: Array  # (m, 1), with b = weights e
    projection: Any = None  # (k, m), if the squared length of projection b is wanted
    # If the estimate mean + gain e is wanted: those two, and the lengths for its offset.
    mean: Any = None
    gain: Any = None
    lengths: Any = None


def apply(linear: Linear, y: Array, implementation: str | None) -> Products:
    """Only the result and what is explained have derivatives. If y is not finite, nor is the signal."""
    linear, y = operands((linear, y))
    batch, real = batch_of(jax.tree.leaves((linear, y))), real_type(y.dtype)
    numbers = ["signal", "explained"] + ["offset"] * (linear.gain is not None)
    outputs = [Output.over(name, batch, (1, 1), real) for name in numbers]
    if linear.gain is not None:
        outputs.append(Output.over("product", batch, linear.mean.shape[-2:], y.dtype))
    found: Any = _applied(_products, (linear, y), tuple(outputs), implementation)
    return Products(found.pop("product", None), **found)


def _products(args: tuple[Linear, Array], _: Outputs) -> Results:
    (expected, weights, projection, mean, gain, lengths), y = args
    innovation = jnp.where(weights > 0, y - expected, 0)
    signal, innovation = lax.stop_gradient(total(abs2(weights * innovation))), finite(innovation)
    explained = jnp.zeros(()) if projection is None else total(abs2(matmul(projection * weights.mT, innovation)))
    if gain is None:
        return {"signal": signal, "explained": explained}
    result = mean + matmul(gain, innovation)
    offset = lax.stop_gradient(offset_of(lengths, result, mean))
    return {"signal": signal, "explained": explained, "product": result, "offset": offset}


def _lower(function: Any, args: Any, outputs: Outputs, target: Target, implementation: str | None) -> Results:
    arrays = jax.tree.leaves(args)
    is_on_cpu = function is _products and target.platform == "cpu"
    if is_on_cpu and _native.takes(implementation, target, arrays, lambda: None) and all(a.size for a in arrays):
        linear, y = args
        if math.prod(batch_of(arrays)) >= DATA_FOR_LANES * math.prod(batch_of(jax.tree.leaves(linear))):
            return _in_kernel(linear, y, target)
    return run_conformed(function, outputs, args)


def _in_kernel(linear: Linear, y: Array, target: Target) -> Results:
    no_rows = jnp.zeros((0, y.shape[-2]), y.dtype)
    model = {
        "predicted": linear.expected,
        "weights": linear.weights,
        "projection": no_rows,
        "prior_mean": no_rows[:, :1],
    }
    if linear.projection is not None:
        model["projection"] = linear.projection
    if linear.gain is not None:
        white_gain = linear.gain * ratio_or_zero(1.0, linear.weights).mT
        model |= {"prior_mean": linear.mean, "gain": white_gain, "lengths": linear.lengths}
    columns = {} if linear.gain is None else {"product": linear.mean.shape[-2]}
    return native.run_products(target, model | {"y": y}, columns)


_applied = Staged("apply", _lower)
