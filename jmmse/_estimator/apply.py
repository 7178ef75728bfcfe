"""The estimate μ + K(y - Hμ) in one pass over y, and whether rounding clearly leaves it right."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _native
from .._base import (
    Operation,
    Output,
    Outputs,
    Results,
    Target,
    abs2,
    batch_of,
    finite,
    matmul,
    operands,
    ratio_or_zero,
    real_type,
    total,
    vanishing,
)
from .._solver import GainBound, KernelRoutines, SharedModel, offset_of

# From this many y for each model, they fill enough of the kernel's lanes.
MANY_DATA = 8


class Linear(NamedTuple):
    """An estimator's part in the estimate. The bound's weights are 0 where y is not observed."""

    mean: Array  # μ, (n, 1)
    H: Array
    expected: Array  # Hμ, (m, 1)
    gain: Array  # K, (n, m)
    bound: GainBound


def estimate(linear: Linear, y: Array, u: float, implementation: str | None) -> tuple[Array, Array]:
    """The mean, with no derivative, and whether it is clearly right if the model was rounded by a share `u`."""
    linear, y = operands(lax.stop_gradient((linear, y)))
    batch, real = batch_of(jax.tree.leaves((linear, y))), real_type(y.dtype)
    numbers = (Output.over(name, batch, (1, 1), real) for name in ("signal", "offset"))
    found = _applied(
        (linear, y), (Output.over("mean", batch, linear.mean.shape[-2:], y.dtype), *numbers), implementation
    )
    return found["mean"], linear.bound.holds(u, found["signal"], found["offset"])


def change_of_estimate(linear: Linear, y: Array) -> Array:
    """Zeros that have the derivatives of the mean."""

    def formula(mean: Array, expected: Array, gain: Array, y: Array, weights: Array) -> Array:
        return mean + matmul(gain, finite(jnp.where(weights > 0, y - expected, 0)))

    return vanishing(formula, linear.mean, linear.expected, linear.gain, y, linear.bound.weights)


def _lower(args: Any, _: Outputs, target: Target, implementation: str | None) -> Results:
    (mean, H, expected, gain, (weights, lengths, *_)), y = args
    has_kernel = target.platform == "cpu" and _native.takes(implementation, target, jax.tree.leaves(args), lambda: None)
    models, problems = (math.prod(batch_of(arrays)) for arrays in ([H, gain, weights], [mean, H, gain, weights, y]))
    if has_kernel and gain.size and problems >= MANY_DATA * models:
        white_gain = gain * ratio_or_zero(1.0, weights).mT
        shared = SharedModel(H, weights, True, gain[..., :0, :], gain=white_gain, lengths=lengths)
        products = KernelRoutines(target).products(shared, mean, y)
        return {"mean": products.result, "signal": products.signal, "offset": products.offset}
    innovation = jnp.where(weights > 0, y - expected, 0)
    estimate = mean + matmul(gain, innovation)
    return {"mean": estimate, "signal": total(abs2(weights * innovation)), "offset": offset_of(lengths, estimate, mean)}


_applied = Operation("estimate", _lower)
