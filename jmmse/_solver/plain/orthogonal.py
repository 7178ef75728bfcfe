"""Gram-Schmidt on the rows of a factor, which is how factors are compared and made triangular."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import adjoint, diagonal_matrix, first_largest, matmul, norms, pick, ratio_or_zero, roundoff
from .thresholds import ARITHMETIC_ROUNDINGS


class Orthogonal(NamedTuple):
    """The rows of L, (n, r), each less its projections on those that were taken before it."""

    rows: Array  # (n, r)
    lengths: Array  # (n, 1), 0 for a row that depends on the earlier ones
    step_of: Array  # (n, 1), when each row was taken, or -1 while it is left
    transform: Any  # (n, n), with rows = transform L
    # Column j is the length that step j took from each later row. Projecting L afterwards would give the
    # same, less the digits of its short directions.
    shares: Array  # (n, n)

    @property
    def directions(self) -> Array:
        return ratio_or_zero(self.rows, self.lengths)


def orthogonalize(L: Array, order: Array | None = None, with_transform: bool = False) -> Orthogonal:
    """`order` is the step at which to take each row. By default the longest goes first, so that no slope is over 1."""
    n, spread = L.shape[-2], norms(L)
    # A second projection leaves this little of a row that the earlier ones span entirely.
    negligible = ARITHMETIC_ROUNDINGS * n * roundoff(L.dtype) ** 2 * spread

    def step(j: int, state: Orthogonal) -> Orthogonal:
        left = state.step_of < 0
        chosen = first_largest(jnp.where(left, norms(state.rows), -1)) if order is None else order == j
        # Projecting a second time keeps a short row accurate beside long ones.
        row = pick(chosen, state.rows)
        again = ratio_or_zero(matmul(jnp.conj(state.directions), row.mT), state.lengths).mT
        row -= matmul(again, state.rows)
        length = norms(row)
        length = jnp.where(length <= pick(chosen, negligible), 0, length)
        row = jnp.where(length == 0, 0, row)
        share = jnp.where(left & ~chosen, matmul(state.rows, adjoint(ratio_or_zero(row, length))), 0)
        slope, transform = ratio_or_zero(share, length), state.transform
        if with_transform:
            combination = pick(chosen, transform) - matmul(again, transform)
            transform = jnp.where(chosen, combination, transform - slope * combination)
        return Orthogonal(
            rows=jnp.where(chosen, row, state.rows - slope * row),
            lengths=jnp.where(chosen, length, state.lengths),
            step_of=jnp.where(chosen, j, state.step_of),
            transform=transform,
            shares=jnp.where(jnp.arange(n) == j, share, state.shares),
        )

    identity = jnp.zeros_like(spread) + jnp.eye(n, dtype=L.dtype)
    untaken = jnp.full_like(spread, -1, jnp.int32)
    start = Orthogonal(
        L, jnp.zeros_like(spread), untaken, identity if with_transform else None, jnp.zeros_like(identity)
    )
    return lax.fori_loop(jnp.int32(0), jnp.int32(n), step, start)


def triangularize(F: Array) -> Array:
    """The lower Cholesky factor of F Fᴴ, with a zero column for each zero pivot."""
    in_order = orthogonalize(F, jnp.arange(F.shape[-2])[:, None])
    return in_order.shares + diagonal_matrix(in_order.lengths)


def rotation(F: Array, W: Array) -> Array:
    """Q with W = F Q and no singular value over 1, for two factors of one covariance.

    F may be singular, so this is no solve. With its rows taken longest first, a factor is T times
    orthonormal directions, and T is the same for both, wherever it is not negligible.
    """
    of_F = orthogonalize(F)
    return matmul(adjoint(of_F.directions), orthogonalize(W, of_F.step_of).directions)
