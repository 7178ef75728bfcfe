"""The recursion of the covariance, which needs no data. It carries a lower triangular factor L.

For the smoother, each step writes its predicted state as mean + L z, and appends the rows of z to those of L. The
rotations then leave z = G z⁺ + Σ gain e + E ξ, where z⁺ is the next step's z, e the innovations, and ξ is independent
of all later data. That is the form of Rauch, Tung and Striebel, but it inverts nothing and subtracts no covariance.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import diagonal, diagonal_matrix, every, eye_like, matmul, norms, ratio_or_zero, roundoff, stack, total
from ..._gaussian import FlatPart, with_slopes
from ..._solver import MAX_SD_CHANGE, Status, first_fault
from ..problem import Series
from .inputs import Rows, Spread, faint_tolerance, zero_tolerance
from .rotation import (
    Columns,
    Lead,
    Tolerance,
    finite_columns,
    product_without_residue,
    rescaled,
    sweep,
    triangularize,
    without_residue,
)
from .thresholds import MAX_LEAK, RESIDUE_ROUNDINGS, VAGUE


class Gain(NamedTuple):
    """What the update knows of one row. A scan stacks those of a step."""

    gain: Array  # (n, 1), and below it that of z
    variance: Array  # (1, 1), of the innovation: see problem.py
    precision: Array  # its inverse, or 0
    log_sd: Array  # for a diffuse row, without κ
    ignored: Array  # (n, 1), see `shown`
    fault: Array


class Link(NamedTuple):
    """From one step's z to the next."""

    G: Array
    E: Columns  # lower triangular


def tolerance_for(s: Series, columns: Columns, has_exact: Array) -> Tolerance:
    """Beside what is flat, vague or exact, the residue of a zero would pass for a variance."""
    is_vague = ~every(~columns.flat) | (total(jnp.square(columns.matrix)) > VAGUE)
    return tolerance_where(s, has_exact | is_vague)


def tolerance_where(s: Series, is_needed: Array) -> Tolerance:
    """A finite column loses only the arithmetic's residue. What precise rows leave of it may be far under u."""
    residue = min(RESIDUE_ROUNDINGS * roundoff(s.y.dtype), zero_tolerance(s))
    return Tolerance(jnp.where(is_needed, residue, 0).astype(s.y.dtype), zero_tolerance(s))


def with_z(columns: Columns) -> Columns:
    return columns._replace(matrix=stack(columns.matrix, eye_like(columns.matrix)))


def shares_of(
    s: Series, H: Array, H_size: Array, H_correlated: Array, columns: Columns, tolerance: Tolerance
) -> tuple[Array, ...]:
    """Each row's share in each column, and the size of its terms. A row that barely sees the flat columns sees none.

    In a flat column they are those of the caller's row. Decorrelation adds multiples of the earlier rows, which have no
    share in what is still flat, and whose terms may be large enough to make any share look faint.

    Last comes the share of its terms that each row has lost.
    """
    shares, sizes = matmul(H, columns.matrix), matmul(H_size, jnp.abs(columns.matrix))
    if s.options.dense_noise:
        shares = jnp.where(columns.flat, matmul(H_correlated, columns.matrix), shares)
        sizes = jnp.where(columns.flat, matmul(jnp.abs(H_correlated), jnp.abs(columns.matrix)), sizes)
    shares = without_residue(shares, sizes, tolerance.of(columns.flat))
    largest = jnp.where(columns.flat, ratio_or_zero(jnp.abs(shares), sizes), 0).max(-1, keepdims=True)
    is_faint = largest <= faint_tolerance(s)
    return jnp.where(columns.flat & is_faint, 0, shares), sizes, jnp.where(is_faint, largest, 0)


def update(s: Series, columns: Columns, rows: Rows, tolerance: Tolerance) -> tuple[Columns, Gain]:
    """Take in the rows one by one."""

    def one_row(columns: Columns, i: Any) -> tuple[Columns, Gain]:
        h, h_size, h_correlated = row_of((rows.H, rows.H_size, rows.H_correlated), i)
        sd, observed = row_of((rows.sd, rows.observed), i)
        of_state = columns._replace(matrix=columns.matrix[..., : s.n, :])
        shares, sizes, faint = shares_of(s, h, h_size, h_correlated, of_state, tolerance.loosened(sd == 0))
        noise = Lead(jnp.zeros_like(columns.matrix[..., :1]), sd, jnp.zeros_like(sd))
        turned, lead = sweep(columns, shares, noise, tolerance)
        variance = jnp.where(lead.flat, jnp.inf, jnp.where(observed, lead.share**2, 0))
        inverse = ratio_or_zero(1.0, lead.share)
        # The innovation's sd must not be what cancellation left. With an exact row it must keep a third of its digits.
        # A smoother does not need the digits of a diffuse row, which later rows supersede.
        terms = total(jnp.where((shares != 0) & (columns.flat == lead.flat), sizes**2, 0))
        allowed = jnp.where(sd == 0, s.input_roundoff ** (2 / 3), MAX_LEAK)
        has_digits = (terms * (inverse * s.input_roundoff) ** 2 <= allowed) | (lead.flat & (sd != 0) & s.options.smooth)
        has_digits |= tolerance.finite == 0
        return turned, Gain(
            gain=lead.column * inverse,
            variance=variance,
            precision=ratio_or_zero(1.0, variance),
            log_sd=jnp.where(variance == 0, 0, jnp.log(lead.share) - jnp.where(lead.flat, lead.flag - 1, 0)),
            ignored=(faint * h_size.mT) ** 2 * ratio_or_zero(1.0, jnp.where(sd == 0, variance, sd**2)),
            fault=first_fault((lead.share == jnp.inf, Status.OVERFLOW), (~has_digits, Status.ILL_CONDITIONED)),
        )

    return lax.scan(one_row, columns, jnp.arange(s.m))


def predict(s: Series, columns: Columns, A: Array, process: Spread, tolerance: Tolerance) -> tuple[Columns, Link]:
    """The factor of A L Lᵀ Aᵀ + Q, and what became of the rows of z."""
    L, z_rows = jnp.split(columns.matrix, [s.n], -2)
    moved = columns._replace(matrix=stack(product_without_residue(A, columns._replace(matrix=L), tolerance), z_rows))
    start = finite_columns(stack(process.factor, jnp.zeros(z_rows.shape[-2:], L.dtype)))
    factor, left = triangularize(start, moved, tolerance)
    predicted, scales = rescaled(factor._replace(matrix=factor.matrix[..., : s.n, :]))
    return predicted, Link(factor.matrix[..., s.n :, :] * scales, left._replace(matrix=left.matrix[..., s.n :, :]))


def lasting_through_rows(s: Series, lasting: Array, rows: Rows, gains: Gain) -> Array:
    """The weights, (n, 1), of the combination of the state's errors that the filter forgets last.

    They are the leading left eigenvector of A (I - K H), by power iteration. This is the half of a step for the rows.
    """

    def one_row(lasting: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        return lasting - row_of(rows.H, row[0]).mT * total(row[1][..., : s.n, :] * lasting), None

    return lax.scan(one_row, lasting, (jnp.arange(s.m), gains.gain))[0]


def lasting_through_transition(lasting: Array, A: Array) -> Array:
    """The other half. A rounding is added, so that no combination is lost for good."""
    lasting = matmul(A.mT, lasting)
    return lasting * ratio_or_zero(1.0, total(jnp.abs(lasting))) + roundoff(A.dtype)


def smoothed_z(link: Link, later: Columns, tolerance: Tolerance) -> Columns:
    """The factor of z given all data, from that of z⁺."""
    moved = later._replace(matrix=product_without_residue(link.G, later, tolerance))
    return rescaled(triangularize(link.E, moved, tolerance)[0], backwards=True)[0]


def is_resolved(s: Series, unresolved: Array, rows: Rows, gains: Gain, variances: Array) -> tuple[Array, Array]:
    """Whether what a dense process noise may hide is small beside the step's innovations, and then its `variances`.

    Also whether an exact row sees it that was taken for a repeat. The evidence then has no correct digit.
    """
    if not s.options.dense_process:
        return jnp.bool(True), jnp.bool(False)

    def one_row(hidden: Array, row: tuple[Array, Gain]) -> tuple[Array, Any]:
        (h, h_size), gain = row_of((rows.H, rows.H_size), row[0]), row[1]
        shares = matmul(h, hidden)
        is_missed = (gain.variance == 0) & ~every(
            jnp.abs(shares) <= zero_tolerance(s) * matmul(h_size, jnp.abs(hidden))
        )
        return hidden - gain.gain[..., : s.n, :] * shares, (total(shares**2) * gain.precision, is_missed)

    hidden, (seen, is_missed) = lax.scan(one_row, diagonal_matrix(unresolved), (jnp.arange(s.m), gains))
    is_small = (seen.sum(0) <= 2 * MAX_SD_CHANGE) & every(norms(hidden) ** 2 <= 2 * MAX_SD_CHANGE * variances)
    return is_small, is_missed.any(0)


def shown(columns: Columns, ignored: Array) -> Columns:
    """The filtered factor as the results have it: a direction stays flat until the data have resolved it.

    The faint shares that rows have lost act as errors in H, and `ignored` is the most information that those leak on
    each coordinate. A column on which that still matters is shown as flat, with the density that it has at its centre.
    """
    leak = (ignored * jnp.square(columns.matrix)).sum(-2, keepdims=True)
    flag = 1 - math.log(2 * math.pi) / 2
    return columns._replace(flags=jnp.where(~columns.flat & (leak > MAX_LEAK), flag, columns.flags))


def is_open(columns: Columns) -> Array:
    """Which coordinates a flat column enters, (n, 1)."""
    return (columns.flat & (columns.matrix != 0)).any(-1, keepdims=True)


def finite_variances(columns: Columns) -> Array:
    return jnp.square(jnp.where(columns.flat, 0, columns.matrix)).sum(-1, keepdims=True)


def variances(columns: Columns) -> Array:
    return jnp.where(is_open(columns), jnp.inf, finite_variances(columns))


def as_stored(s: Series, columns: Columns) -> tuple[Array, Array]:
    """A triangular factor as the `factor` and the `log_scale` of a `Cholesky`."""
    L, is_flat = columns.matrix, columns.flat.mT
    pivots = jnp.where(is_flat, diagonal(L), 1)

    def with_flat() -> tuple[Array, Array]:
        entries = with_slopes(jnp.where(columns.flat, L / pivots.mT, 0), is_flat, zero_tolerance(s))
        flat = FlatPart(is_flat, entries, jnp.where(is_flat, jnp.log(pivots) - (columns.flags.mT - 1), 0))
        F = flat.reduced(jnp.where(columns.flat, 0, L))
        return flat.beside(F, F).factor, flat.log_scale

    return lax.cond(is_flat.any(), with_flat, lambda: (L, jnp.zeros_like(pivots)))


def row_of(a: Any, i: Any) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, i, 1, -2), a)
