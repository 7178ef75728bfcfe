"""Derivatives of one problem's f, all in forward mode, where NaN in a row that is masked reaches no other row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base import vary_together
from .newton import times

# Second derivatives are taken along this many pairs of directions at once, which bounds their memory.
PAIRS_AT_ONCE = 64

Function = Callable[[Array], Array]


def linearise(f: Function, theta: Array, directions: Array) -> tuple[Array, Array]:
    """f(θ), and its Jacobian times the matrix of `directions`."""
    theta, directions = vary_together((theta, directions))
    value, slopes = jax.vmap(lambda direction: jax.jvp(f, (theta,), (direction,)), 1, (None, 0))(directions)
    # XLA would otherwise compute the Jacobian again for each reader, and with a stride that it cannot vectorise.
    return value, lax.optimization_barrier(slopes).T


def weighted_hessian(f: Function, theta: Array, directions: Array, weights: Array, observed: Array) -> Array:
    """EᵀSE for the `directions` E and S = Σ wᵢ ∇²fᵢ, summed over the rows that are `observed`."""
    theta, directions = vary_together((theta, directions))

    def along(pair: tuple[Array, Array]) -> Array:
        first, second = (directions[:, i] for i in pair)
        bend = jax.jvp(lambda theta: jax.jvp(f, (theta,), (first,))[1], (theta,), (second,))[1]
        return times(jnp.where(observed, bend, 0), weights)

    pairs = np.tril_indices(directions.shape[1])
    entries = lax.map(along, pairs, batch_size=PAIRS_AT_ONCE)
    position = np.zeros((directions.shape[1],) * 2, np.int32)
    position[pairs] = position[pairs[::-1]] = np.arange(len(entries))
    return entries[position]


def jvp_past_nan(function: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """``jax.jvp``, whose transpose gives 0 for a cotangent of 0 even where `function` met NaN.

    Otherwise one masked row, or one failed problem, would spoil the gradient of all that problems share.
    """
    values, linear = jax.linearize(function, *primals)
    # The leaves of `linear` are the factors and the divisors that it applies to the tangents.
    return values, jax.tree.map(lambda a: jnp.where(a != a, jnp.ones_like(a), a), linear)(*tangents)
