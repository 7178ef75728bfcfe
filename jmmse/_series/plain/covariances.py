"""The recursion of the covariance, which needs no data. It carries a lower triangular factor L.

For the smoother, each step writes its predicted state as mean + L z, and appends the rows of z to those of L. The
rotations then leave z = G z⁺ + Σ gain e + E ξ, where z⁺ is the next step's z, e the innovations, and ξ is independent
of all later data. That is the form of Rauch, Tung and Striebel, but it inverts nothing and subtracts no covariance.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import diagonal_matrix, every, eye_like, matmul, ratio_or_zero, stack, total
from ..._solver import Status, first_fault
from ..problem import Series
from .inputs import Rows, Spread, zero_tolerance
from .rotation import (
    Columns,
    finite_columns,
    lower_factor,
    product_without_residue,
    sweep,
    triangularize,
    without_residue,
)
from .thresholds import MAX_LEAK, VAGUE


class Gain(NamedTuple):
    """What the update knows of one row. A scan stacks those of a step."""

    gain: Array  # (n, 1), and below it that of z
    variance: Array  # (1, 1), of the innovation: see problem.py
    precision: Array  # its inverse, or 0
    log_sd: Array  # for a diffuse row, without κ
    fault: Array


class Link(NamedTuple):
    """From one step's z to the next."""

    G: Array
    E: Array  # lower triangular


def tolerance_for(s: Series, columns: Columns, has_exact: Array) -> Array:
    """The share of its terms under which a sum is zero.

    Beside what is flat, vague or exact, the residue of a zero would pass for a variance. Elsewhere it is harmless.
    """
    is_vague = ~every(~columns.flat) | (total(jnp.square(columns.matrix)) > VAGUE)
    return jnp.where(has_exact | is_vague, zero_tolerance(s), 0).astype(s.y.dtype)


def with_z(columns: Columns) -> Columns:
    return columns._replace(matrix=stack(columns.matrix, eye_like(columns.matrix)))


def update(s: Series, columns: Columns, rows: Rows, tolerance: Array) -> tuple[Columns, Gain]:
    """Take in the rows one by one."""

    def one_row(columns: Columns, i: Any) -> tuple[Columns, Gain]:
        h, h_size, sd, observed = (row_of(a, i) for a in (rows.H, rows.H_size, rows.sd, rows.observed))
        L = columns.matrix[..., : s.n, :]
        sizes = matmul(h_size, jnp.abs(L))
        shares = without_residue(matmul(h, L), sizes, tolerance)
        turned, lead = sweep(columns, shares, jnp.zeros_like(columns.matrix[..., :1]), sd, tolerance)
        variance = jnp.where(lead.flat, jnp.inf, jnp.where(observed, lead.share**2, 0))
        inverse = ratio_or_zero(1.0, lead.share)
        # The innovation's sd must not be what cancellation left. With an exact row it must keep a third of its digits.
        # A smoother does not need the digits of a diffuse row, which later rows supersede.
        terms = total(jnp.where((shares != 0) & (columns.flat == lead.flat), sizes**2, 0))
        allowed = jnp.where(sd == 0, s.input_roundoff ** (2 / 3), MAX_LEAK)
        has_digits = (terms * (inverse * s.input_roundoff) ** 2 <= allowed) | (lead.flat & (sd != 0) & s.options.smooth)
        has_digits |= tolerance == 0
        return turned, Gain(
            gain=lead.column * inverse,
            variance=variance,
            precision=ratio_or_zero(1.0, variance),
            log_sd=jnp.where(variance == 0, 0, jnp.log(lead.share)),
            fault=first_fault((lead.share == jnp.inf, Status.OVERFLOW), (~has_digits, Status.ILL_CONDITIONED)),
        )

    return lax.scan(one_row, columns, jnp.arange(s.m))


def predict(s: Series, columns: Columns, A: Array, process: Spread, tolerance: Array) -> tuple[Columns, Link]:
    """The factor of A L Lᵀ Aᵀ + Q, and what became of the rows of z."""
    L, z_rows = jnp.split(columns.matrix, [s.n], -2)
    moved = Columns(stack(product_without_residue(A, L, tolerance), z_rows), columns.flat)
    factor, left = triangularize(stack(process.factor, jnp.zeros(z_rows.shape[-2:], L.dtype)), moved, tolerance)
    return factor._replace(matrix=factor.matrix[..., : s.n, :]), Link(factor.matrix[..., s.n :, :], left[..., s.n :, :])


def smoothed_z(link: Link, later: Array) -> Array:
    """The factor of z given all data, from that of z⁺."""
    return triangularize(link.E, finite_columns(matmul(link.G, later)), 0.0)[0].matrix


def is_open(columns: Columns) -> Array:
    """Which coordinates a flat column enters, (n, 1)."""
    return (columns.flat & (columns.matrix != 0)).any(-1, keepdims=True)


def variances(columns: Columns) -> Array:
    return jnp.where(is_open(columns), jnp.inf, jnp.square(columns.matrix).sum(-1, keepdims=True))


def finite_factor(columns: Columns) -> Array:
    """The Cholesky factor of the coordinates that are not open, and zero for those that are."""
    left_out = is_open(columns)
    L = jnp.where(left_out, 0, columns.matrix)
    return lax.cond(left_out.any(), lambda: jnp.where(every(~left_out), L, lower_factor(L)), lambda: L)


def marked_open(matrix: Array, variances: Array, marker: Array | float = jnp.inf) -> Array:
    return jnp.where(diagonal_matrix(variances == jnp.inf), marker, matrix)


def factor_marker(columns: Columns) -> Array:
    """As `Cholesky` has it: -inf if more coordinates are open than directions are flat, so that they are dependent."""
    return jnp.where(total(is_open(columns)) > total(columns.flat), -jnp.inf, jnp.inf).astype(columns.matrix.dtype)


def row_of(a: Any, i: Any) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, i, 1, -2), a)
