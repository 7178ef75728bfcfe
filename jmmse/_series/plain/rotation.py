"""Givens rotations of a factor's columns, which is all that a square-root filter does.

A state is its mean plus Σ column[k] z[k], for independent standard normal z. A *flat* column stands for √κ times
itself, with κ → ∞. Rotations have limits as κ grows, so a flat start needs no large number and no method of its own.

One `sweep` turns the columns against a *lead* until only the lead has a share in some linear function of the state.
With the noise as the lead and an observation as the function, that is Carlson's update. With a column of the process
noise's factor as the lead and a coordinate as the function, it is one step of the prediction.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import matmul, ratio_or_zero
from .thresholds import UNDERFLOW_MARGIN


class Columns(NamedTuple):
    matrix: Array  # (rows, k)
    flat: Array  # (1, k)


class Lead(NamedTuple):
    column: Array  # (rows, 1)
    share: Array  # (1, 1), never negative
    flat: Array  # (1, 1)


def without_residue(total: Array, size: Array, tolerance: Any) -> Array:
    """`total`, or 0 where it is within `tolerance` of the `size` of its terms."""
    return jnp.where(jnp.abs(total) < tolerance * size, 0, total)


def product_without_residue(a: Array, b: Array, tolerance: Any) -> Array:
    return without_residue(matmul(a, b), matmul(jnp.abs(a), jnp.abs(b)), tolerance)


def sweep(columns: Columns, shares: Array, column: Array, share: Array, tolerance: Any) -> tuple[Columns, Lead]:
    """Rotate each column, from the last to the first, against a finite lead `column`, which takes their `shares`.

    The lead is at each turn the average of all that it has met, weighted by their shares. So running sums give every
    rotation at once. Once it has met a flat column, only flat ones count.
    """
    turns = ~(shares**2 <= UNDERFLOW_MARGIN * jnp.finfo(shares.dtype).tiny)
    shares = jnp.where(turns, shares, 0)
    flat_shares = jnp.where(columns.flat, shares, 0)
    lead_is_flat = _from_the_last(jnp.abs(flat_shares)) > 0

    def met(of_columns: Any, of_lead: Array) -> Array:
        """Entry k sums the lead and the columns from k on, or only the flat columns among those if there are any."""
        of_flat, of_finite = _from_the_last(jnp.stack([of_columns(flat_shares), of_columns(shares - flat_shares)]))
        return jnp.where(lead_is_flat, of_flat, of_finite + of_lead)

    length = jnp.sqrt(met(jnp.square, share**2))
    lead = jnp.where(length == 0, column, met(lambda p: p * columns.matrix, share * column) / length)
    size = ratio_or_zero(met(lambda p: jnp.abs(p * columns.matrix), jnp.abs(share * column)), length)
    lead = without_residue(lead, size, tolerance)

    cos = jnp.where(turns, length[..., 1:] / length[..., :-1], 1)
    sin = jnp.where(turns, shares / length[..., :-1], 0)
    kept, taken = cos * columns.matrix, sin * lead[..., 1:]
    turned = without_residue(kept - taken, jnp.abs(kept) + jnp.abs(taken), tolerance)
    # The first flat column to turn gives the lead its flatness.
    still_flat = columns.flat & (~turns | lead_is_flat[..., 1:])
    return Columns(turned, still_flat), Lead(lead[..., :1], length[..., :1], lead_is_flat[..., :1])


def triangularize(start: Array, columns: Columns, tolerance: Any) -> tuple[Columns, Array]:
    """The lower triangular factor of [start, columns], and what is left of the columns.

    `start` is lower triangular, with n columns. Rows after the first n are only carried along.
    """
    n = start.shape[-1]
    rows, index = jnp.arange(start.shape[-2])[:, None], jnp.arange(n)

    def pivot(j: Any, state: tuple[Columns, Columns]) -> tuple[Columns, Columns]:
        factor, left = state
        column = lax.dynamic_slice_in_dim(factor.matrix, j, 1, -1)
        share, shares = (lax.dynamic_slice_in_dim(a, j, 1, -2) for a in (column, left.matrix))
        left, lead = sweep(left, shares, column, share, tolerance)
        factor = Columns(*(jnp.where(index == j, *pair) for pair in zip(lead[::2], factor, strict=True)))
        return factor, left._replace(matrix=jnp.where(rows == j, 0, left.matrix))

    zero = jnp.zeros_like(columns.matrix[..., :1, :1]) + jnp.zeros_like(start[..., :1, :1])
    factor = Columns(start + zero, (zero != 0) & (index < 0))
    factor, left = lax.fori_loop(0, n, pivot, (factor, Columns(columns.matrix + zero, columns.flat | (zero != 0))))
    return factor, left.matrix


def finite_columns(matrix: Array) -> Columns:
    return Columns(matrix, jnp.zeros_like(matrix[..., :1, :], bool))


def lower_factor(F: Array, tolerance: Any = 0.0) -> Array:
    """The Cholesky factor of F Fᵀ, with a zero column for each zero pivot."""
    n = F.shape[-2]
    return triangularize(jnp.zeros((n, n), F.dtype), finite_columns(F), tolerance)[0].matrix


def _from_the_last(a: Array) -> Array:
    """Each column plus those after it, and then a column of zeros."""
    return lax.cumsum(jnp.concatenate([a, jnp.zeros_like(a[..., :1])], -1), a.ndim - 1, reverse=True)
