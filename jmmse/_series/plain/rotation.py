"""Givens rotations of a factor's columns, which is all that a square-root filter does.

A state is its mean plus Σ column[k] z[k], for independent standard normal z. A *flat* column stands for √κ times
itself, with κ → ∞. Rotations have limits as κ grows, so a flat start needs no large number and no method of its own.
A column's *flag* is 0 if it is finite. A flat one has the flag 1 + w, and stands for exp(-w) times its entries, so that
they never underflow.

One `sweep` turns the columns against a *lead* until only the lead has a share in some linear function of the state.
With the noise as the lead and an observation as the function, that is Carlson's update. With a column of the process
noise's factor as the lead and a coordinate as the function, it is one step of the prediction.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import beside, diagonal, matmul, ratio_or_zero
from .thresholds import UNDERFLOW_MARGIN


class Columns(NamedTuple):
    matrix: Array  # (rows, k)
    flags: Array  # (1, k)

    @property
    def flat(self) -> Array:
        return self.flags != 0

    @property
    def step(self) -> float:
        """What `rescaled` multiplies a flat column by."""
        return 2.0 ** (jnp.finfo(self.matrix.dtype).maxexp * 100 // 1024)

    @property
    def is_rescaled(self) -> Array:
        return self.flags > math.log(self.step) + 0.5


class Lead(NamedTuple):
    column: Array  # (rows, 1)
    share: Array  # (1, 1), never negative
    flag: Array  # (1, 1)

    @property
    def flat(self) -> Array:
        return self.flag != 0


class Tolerance(NamedTuple):
    """The share of its terms under which a sum is zero, in a column of either kind."""

    finite: Any = 0.0
    flat: float = 0.0

    def of(self, is_flat: Array) -> Array:
        return jnp.where(is_flat, self.flat, self.finite)

    def loosened(self, is_exact: Array) -> "Tolerance":
        """Where a row, or a transition, that keeps something exact to within its own rounding is to keep it exact."""
        return self._replace(finite=self.of(is_exact))


def without_residue(total: Array, size: Array, tolerance: Any) -> Array:
    """`total`, or 0 where it is within `tolerance` of the `size` of its terms."""
    return jnp.where(jnp.abs(total) < tolerance * size, 0, total)


def product_without_residue(a: Array, b: Columns, tolerance: Tolerance) -> Array:
    return without_residue(matmul(a, b.matrix), matmul(jnp.abs(a), jnp.abs(b.matrix)), tolerance.of(b.flat))


def sweep(columns: Columns, shares: Array, first: Lead, tolerance: Tolerance) -> tuple[Columns, Lead]:
    """Rotate each column, from the last to the first, against the lead `first`, which takes their `shares`.

    The lead is at each turn the average of all that it has met, weighted by their shares. So running sums give every
    rotation at once. Once it has met a flat column, only flat ones count.
    """
    column, share, _ = first
    turns = ~(shares**2 <= UNDERFLOW_MARGIN * jnp.finfo(shares.dtype).tiny)
    shares = jnp.where(turns, shares, 0)
    flat_shares = jnp.where(columns.flat, shares, 0)
    lead_is_flat = (_from_the_last(jnp.abs(flat_shares)) > 0) | first.flat

    def met(of_columns: Any, of_lead: Array) -> Array:
        """Entry k sums the lead and the columns from k on, or only the flat columns among those if there are any."""
        of_flat, of_finite = _from_the_last(jnp.stack([of_columns(flat_shares), of_columns(shares - flat_shares)]))
        return jnp.where(lead_is_flat, of_flat + jnp.where(first.flat, of_lead, 0), of_finite + of_lead)

    length = jnp.sqrt(met(jnp.square, share**2))
    lead = jnp.where(length == 0, column, met(lambda p: p * columns.matrix, share * column) / length)
    size = ratio_or_zero(met(lambda p: jnp.abs(p * columns.matrix), jnp.abs(share * column)), length)
    lead = without_residue(lead, size, tolerance.of(lead_is_flat))

    cos = jnp.where(turns, length[..., 1:] / length[..., :-1], 1)
    sin = jnp.where(turns, shares / length[..., :-1], 0)
    kept, taken = cos * columns.matrix, sin * lead[..., 1:]
    stays_flat = columns.flat & lead_is_flat[..., 1:]
    turned = without_residue(kept - taken, jnp.abs(kept) + jnp.abs(taken), tolerance.of(stays_flat))
    # The lead trades flags with a flat column that outweighs it.
    trades = (flat_shares != 0) & (~lead_is_flat[..., 1:] | (jnp.abs(shares) > length[..., 1:]))
    flags = _last_traded(trades, columns.flags, first.flag)
    return Columns(turned, jnp.where(trades, flags[..., 1:], columns.flags)), Lead(
        lead[..., :1], length[..., :1], flags[..., :1]
    )


def _last_traded(trades: Array, flags: Array, first: Array) -> Array:
    """Entry k is the flag of the first column from k on that trades, or else `first`."""
    index = jnp.arange(trades.shape[-1] + 1)
    can_give = beside(trades, jnp.ones((1, 1), bool)) & (index >= index[:, None])
    return jnp.where(index == can_give.argmax(-1, keepdims=True), beside(flags, first), 0).sum(-1)[..., None, :]


def rescaled(columns: Columns, backwards: bool = False) -> tuple[Columns, Array]:
    """A triangular factor with the pivots of its flat columns within range, and what each was multiplied by.

    The filter shrinks only a column that it has enlarged, since unequal weights can cost the evidence. The smoother
    undoes the damping in whichever column the rotations put it, so `backwards` any may shrink.
    """
    step, pivots = columns.step, diagonal(columns.matrix).mT
    may_shrink = columns.flat if backwards else columns.is_rescaled
    up, down = columns.flat & (pivots < 1 / step), may_shrink & (pivots > step)
    factors = jnp.where(up, step, jnp.where(down, 1 / step, 1)).astype(pivots.dtype)
    return Columns(columns.matrix * factors, columns.flags + jnp.log(factors)), factors


def triangularize(start: Columns, columns: Columns, tolerance: Tolerance) -> tuple[Columns, Columns]:
    """The lower triangular factor of [start, columns], and what is left of the columns.

    `start` is lower triangular, with n columns. Rows after the first n are only carried along.
    """
    rows, n = start.matrix.shape[-2:]

    def pivot(j: Any, state: tuple[Columns, Columns]) -> tuple[Columns, Columns]:
        factor, left = state
        column, flag = (lax.dynamic_slice_in_dim(a, j, 1, -1) for a in factor)
        share, shares = (lax.dynamic_slice_in_dim(a, j, 1, -2) for a in (column, left.matrix))
        left, lead = sweep(left, shares, Lead(column, share, flag), tolerance)
        factor = Columns(*(jnp.where(jnp.arange(n) == j, *pair) for pair in zip(lead[::2], factor, strict=True)))
        return factor, left._replace(matrix=jnp.where(jnp.arange(rows)[:, None] == j, 0, left.matrix))

    zero = sum(jnp.zeros_like(a[..., :1, :1]) for a in (*start, *columns))
    return lax.fori_loop(0, n, pivot, jax.tree.map(lambda a: a + zero, (start, columns)))


def finite_columns(matrix: Array) -> Columns:
    return Columns(matrix, jnp.zeros_like(matrix[..., :1, :]))


def lower_factor(F: Array, tolerance: float = 0.0) -> Array:
    """The Cholesky factor of F Fᵀ, with a zero column for each zero pivot."""
    n = F.shape[-2]
    return triangularize(finite_columns(jnp.zeros((n, n), F.dtype)), finite_columns(F), Tolerance(tolerance))[0].matrix


def _from_the_last(a: Array) -> Array:
    """Each column plus those after it, and then a column of zeros."""
    return lax.cumsum(jnp.concatenate([a, jnp.zeros_like(a[..., :1])], -1), a.ndim - 1, reverse=True)
