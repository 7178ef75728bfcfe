"""Find the n strongest of k rows X, and the basis Θ in which those are the identity: X Θ = B."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...._base import (
    abs2,
    adjoint,
    diagonal,
    every,
    finite,
    first_largest,
    matmul,
    norms,
    over_batch,
    pick,
    pivoted_qr,
    ratio_or_zero,
    roundoff,
    solve_adjoint,
    stack,
    total,
)
from ...thresholds import AGREEMENT_ROUNDINGS, ARITHMETIC_ROUNDINGS, MAX_UNIT_RATIO, MIN_SPREAD_SHARE, RANK_ROUNDINGS
from .innovations import Innovations
from .orthogonal import by_library_if_large


class Eliminated(NamedTuple):
    """Column j belongs to the pivot row of step j."""

    B: Array  # (k, n)
    basis: Array  # Θ, (n, n)
    row_step: Array  # (k, 1), the step at which each row was the pivot, or -1
    log_det: Array  # (1, 1), of the pivot rows
    determined: Array  # (1, 1), whether n pivots were found


class _Rows(NamedTuple):
    X: Array
    exact: Array  # (k, 1)
    unit: Array  # (1, n), of each column
    strength: Array  # (k, 1)
    prior: Innovations


def eliminate(X: Array, sd: Array, prior: Innovations, certain: Array, u: float, differentiated: bool) -> Eliminated:
    """The last n rows are the prior's. A `certain` row adds nothing to those."""
    k, n = X.shape[-2:]
    unit = _column_units(X[..., : k - n, :], prior.spread.mT, MIN_SPREAD_SHARE * differentiated)
    rows = _Rows(X, sd == 0, unit, _row_strengths(jnp.abs(X) * unit, sd, certain, u), prior)
    return by_library_if_large(partial(_by_pivoted_qr, u=u), partial(_by_gauss_jordan, u=u), rows, n)


class _Tableau(NamedTuple):
    """The state of Gauss-Jordan elimination on the columns of X."""

    B: Array  # (k, n), X Θ
    basis: Array  # Θ, (n, n)
    uncertainty: Array  # (k, n), how far rounding the inputs could move each entry of B
    pivot_uncertainty: Array  # (1, n), the length of that for each column's pivot row as it was given, or 0
    row_step: Array  # (k, 1), the step at which each row was the pivot, or -1
    column_step: Array  # (1, n), likewise
    log_det: Array  # (1, 1), of the pivot rows
    determined: Array  # (1, 1)


def _by_gauss_jordan(rows: _Rows, u: float) -> Eliminated:
    (X, exact, unit, strength, prior), (k, n) = rows, rows.X.shape[-2:]
    given_uncertainty = _uncertainty(X, prior, u)
    row_uncertainty, is_observation = norms(given_uncertainty * unit), jnp.arange(k)[:, None] < k - n
    arithmetic_share = min(1, ARITHMETIC_ROUNDINGS * roundoff(X.dtype) / u)

    def without_residue(j: int, t: _Tableau) -> _Tableau:
        """With 0 for the entries of exact rows that rounding could explain."""
        # The bound that each step passes on grows exponentially. Since δB = (δX - B δX_pivots) Θ, this one does not.
        spread = jnp.sqrt(row_uncertainty**2 + matmul(abs2(t.B), t.pivot_uncertainty.mT**2))
        uncertainty = jnp.fmin(t.uncertainty, spread * norms((t.basis / unit.mT).mT).mT)
        is_residue = exact & (jnp.abs(t.B) <= uncertainty)
        # In a row that still counts, an entry may be small by chance. Only the arithmetic's residue is cleared from it.
        size = jnp.where(t.column_step < 0, jnp.abs(t.B) * unit, 0)
        is_spent = size.max(-1, keepdims=True) <= jnp.where(is_residue, size, 0).max(-1, keepdims=True)
        is_harmless = size <= row_uncertainty * jnp.where(is_observation, arithmetic_share, j == 0).astype(size.dtype)
        return t._replace(B=jnp.where(is_residue & (is_spent | is_harmless), 0, t.B), uncertainty=uncertainty)

    def choose_pivot(t: _Tableau) -> tuple[Array, Array, Array]:
        """The row and the column of the largest whitened entry, exact rows first, and whether there is one."""
        size = jnp.where(t.column_step < 0, jnp.abs(t.B) * unit, 0)
        score = size.max(-1, keepdims=True) * strength
        score = jnp.where(exact | every(~exact | (score == 0)), score, 0)
        row = first_largest(score)
        return row, first_largest(pick(row, size).mT).mT, ~every(score == 0)

    def step(j: int, t: _Tableau) -> _Tableau:
        t = without_residue(j, t)
        row, column, found = choose_pivot(t)

        def pivot_column(a: Array) -> Array:
            return pick(column.mT, a.mT).mT

        pivot = pivot_column(pick(row, t.B))
        ratio = pick(row, t.B) / pivot

        def clear(a: Array) -> Array:
            """The column operation that makes the pivot row 1 in the pivot's column, and 0 in the others."""
            return jnp.where(column, pivot_column(a) / pivot, a - pivot_column(a) * ratio)

        multiple = jnp.abs(pivot_column(t.B) / pivot)
        own = t.uncertainty + pivot_column(t.uncertainty) * jnp.abs(ratio)
        return _Tableau(
            B=jnp.where(row, column, clear(t.B)),
            basis=clear(t.basis),
            uncertainty=jnp.where(row | column, 0, own + multiple * pick(row, own)),
            pivot_uncertainty=jnp.where(column, pick(row, row_uncertainty), t.pivot_uncertainty),
            row_step=jnp.where(row, j, t.row_step),
            column_step=jnp.where(column, j, t.column_step),
            log_det=t.log_det + jnp.log(jnp.abs(pivot)),
            determined=t.determined & found,
        )

    zero = jnp.zeros_like(total(strength))
    no_row, no_column = [jnp.full_like(a, -1, jnp.int32) for a in (strength, X[..., :1, :])]
    start = _Tableau(
        X,
        zero + jnp.eye(n, dtype=X.dtype),
        given_uncertainty,
        zero + jnp.zeros_like(unit),
        no_row,
        no_column,
        zero,
        zero == 0,
    )
    end = lax.fori_loop(jnp.int32(0), jnp.int32(n), step, start)
    in_order = (jnp.arange(n) == end.column_step.mT).astype(X.dtype)
    return Eliminated(matmul(end.B, in_order), matmul(end.basis, in_order), end.row_step, end.log_det, end.determined)


def _by_pivoted_qr(rows: _Rows, u: float) -> Eliminated:
    """The same by LAPACK. It takes the row that is longest, once whitened, across those that are already taken."""
    (k, n), exact = rows.X.shape[-2:], rows.exact
    X = finite(rows.X * rows.unit)

    def independent() -> Array:
        """Which exact rows are further from those before them than rounding could put them."""
        weighted = jnp.where(exact, X * rows.strength, 0)
        _, R, order = pivoted_qr(adjoint(weighted))
        share = AGREEMENT_ROUNDINGS * max(RANK_ROUNDINGS * u, ARITHMETIC_ROUNDINGS * roundoff(X.dtype))
        R = R[..., :n]
        return _at_steps(order[..., :n], jnp.abs(diagonal(R)) > share * norms(R.mT), k, False)

    is_new = lax.cond(exact.any(), independent, lambda: jnp.zeros_like(exact & every(X == 0)))
    noisy = jnp.where(exact, 0, finite(rows.strength))
    # However little of a new exact row is left, it is more than all of a noisy one.
    noisy *= ratio_or_zero(u**2, (noisy * norms(X)).max(-2, keepdims=True))
    weight = jnp.where(is_new, rows.strength, noisy)
    Q, R, order = pivoted_qr(adjoint(X * weight))
    lower = ratio_or_zero(adjoint(R[..., :n]), jnp.take_along_axis(weight, order[..., :n, None], -2))
    basis = adjoint(solve_adjoint(lower, adjoint(Q)))

    steps = jnp.zeros_like(diagonal(lower), jnp.int32) + jnp.arange(n, dtype=jnp.int32)[:, None]
    row_step = _at_steps(order[..., :n], steps, k, -1)
    is_exact_step = jnp.take_along_axis(over_batch(exact, [X]), order[..., :n, None], -2).mT
    B = jnp.where(row_step >= 0, row_step == steps.mT, jnp.where(exact & ~is_exact_step, 0, matmul(X, basis)))
    log_det = total(jnp.log(jnp.abs(diagonal(lower)))) - total(jnp.log(rows.unit))
    return Eliminated(B, rows.unit.mT * basis, row_step, log_det, every(diagonal(lower) != 0))


def _at_steps(order: Array, values: Array, k: int, others: bool | int) -> Array:
    """A column over the k rows, with each of `values` at the row that `order` names."""
    is_step = jnp.arange(k)[:, None] == order[..., None, :]
    return jnp.where(is_step.any(-1, keepdims=True), pick(is_step.mT, values).mT.astype(values.dtype), others)


def _uncertainty(X: Array, prior: Innovations, u: float) -> Array:
    """How far rounding could move each entry of X. A null row is a result, and may turn towards any coordinate."""
    spread, m = finite(prior.spread), X.shape[-2] - X.shape[-1]
    share = max(RANK_ROUNDINGS * u, ARITHMETIC_ROUNDINGS * roundoff(X.dtype))
    turning = share * ratio_or_zero(matmul(jnp.abs(prior.Z), spread), spread.mT)
    return RANK_ROUNDINGS * u * jnp.abs(X) + stack(
        jnp.zeros_like(X[..., :m, :].real), jnp.where(prior.sd == 0, turning, 0)
    )


def _column_units(H: Array, spread: Array, least_share: float) -> Array:
    """The units in which columns are compared, (1, n): the prior's spread, or for a flat coordinate its column's size.

    They are capped. The data may narrow a vague coordinate, and a tiny entry in its column would be a poor pivot.
    """
    reach = jnp.abs(H).max(-2, keepdims=True, initial=0)
    spread = jnp.where(spread > 0, jnp.maximum(spread, least_share * finite(spread).max(-1, keepdims=True)), 0)
    effect = reach * spread
    cap = MAX_UNIT_RATIO * jnp.where(effect > 0, effect, jnp.inf).min(-1, keepdims=True)
    unit = jnp.where((spread > 0) & (spread < jnp.inf), spread, 1 / jnp.where(reach > 0, reach, 1))
    return jnp.where(effect > cap, cap / reach, unit)


def _row_strengths(sizes: Array, sd: Array, certain: Array, u: float) -> Array:
    """What each row's largest entry is multiplied by to rank it, (k, 1). For a noisy row it is 1 / sd.

    Of exact rows the prior's go first, so that an observation which repeats them adds no evidence.
    Then come those nearest to one coordinate, which need the least arithmetic.
    """
    (k, n), length = sizes.shape[-2:], sizes.sum(-1, keepdims=True)
    precedence = stack(jnp.where(certain, 0, jnp.ones_like(length[..., : k - n, :])), jnp.full((n, 1), 1 / u, sd.dtype))
    return jnp.where(sd == 0, ratio_or_zero(precedence, length), 1 / sd)
