"""A density as whitened rows: at θ = centre + F t, its log is -κ|b - At|² plus a constant.

Exact rows and singular priors have no density, so no row is taken as narrower than a tiny share of the
posterior's spread across it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import finite, matmul, roundoff
from .bayes import Density

# A right answer may be the exact one for inputs that are off by this many roundings.
ROUNDINGS = 8.0
# The solver holds a coordinate certain if its sd is under this many roundings of what it is computed from.
CERTAIN_ROUNDINGS = 16.0


class Rows(NamedTuple):
    density: Density
    weight: Array  # (k, 1), 1 / sd after widening
    widened: Array  # (k, 1)
    A: Array  # (k, n), weight Z X F
    b: Array  # (k, 1), weight Z (target - X centre)


def least_width(a: Array) -> float:
    """w = u^(2/3), the least sd of a row as a share of the posterior's spread across it.

    Rounding F changes such a row of A by u / w, which must be well under 1. Widening changes the posterior by w²,
    which is less than a rounding.
    """
    return roundoff(a.dtype) ** (2 / 3)


def whiten(d: Density, centre: Array, scale: Array, exact_scale: Array) -> Rows:
    """The rows for F = diag(scale). Exact ones take their width from `exact_scale`."""
    X = d.Z_times(d.X)
    across = jnp.where(d.sd == 0, matmul(jnp.abs(X), exact_scale), matmul(jnp.abs(X), scale))
    least_sd = jnp.maximum(least_width(X) * across, d.unresolved_sd)
    sd, widened = jnp.maximum(d.sd, least_sd), d.sd < least_sd
    weight = jnp.where(sd > 0, 1 / sd, 0)
    # On a row this narrow, the mere rounding of the centre would pass for a large residual.
    residual = d.Z_times(d.target - matmul(d.X, centre))
    rounding = ROUNDINGS * roundoff(X.dtype) * d.abs_Z_times(d.size(centre))
    residual = jnp.where(widened & (jnp.abs(residual) <= rounding), 0, residual)
    return Rows(d, weight, widened, X * scale.mT * weight, residual * weight)


def positive_scale(sd: Array, data: Density, prior: Density) -> Array:
    """The posterior's `sd`, with a coordinate that it holds certain given what widening will leave it."""
    sd += prior.marginal_sd * column_max(finite(prior.unresolved_sd / prior.marginal_sd))
    # Coordinates are compared by their largest effect on y. `borrowed` is the largest sd, in each one's units.
    effect = column_max(jnp.abs(data.X)).mT
    borrowed = column_max(effect * sd) / jnp.where(effect > 0, effect, jnp.inf)
    certain = sd < CERTAIN_ROUNDINGS * roundoff(sd.dtype) * borrowed
    # If all are certain any scale will do, so take the least whose square does not underflow.
    least = jnp.finfo(sd.dtype).tiny ** 0.5 / jnp.where(effect > 0, effect, 1)
    return jnp.maximum(jnp.where(certain, least_width(sd) * borrowed, sd), least)


def column_max(a: Array) -> Array:
    return a.max(-2, keepdims=True, initial=0)
