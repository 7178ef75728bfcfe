"""Gram-Schmidt on the rows of a factor, which is how factors are compared and made triangular."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ...._base import (
    adjoint,
    diagonal,
    diagonal_matrix,
    eye_like,
    finite,
    first_largest,
    matmul,
    norms,
    pick,
    pivoted_qr,
    qr_triangle,
    ratio_or_zero,
    roundoff,
    solve_lower,
)
from ...plan import LARGE
from ...thresholds import ARITHMETIC_ROUNDINGS

T = TypeVar("T")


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


def orthogonalize(
    L: Array, order: Array | None = None, with_transform: bool = False, relative: bool = False
) -> Orthogonal:
    """`order` is the step at which to take each row. By default the longest goes first, so that no slope is over 1.

    If `relative`, the row with the largest share of its length left goes first. Slopes are then under 1 once each row
    is scaled to length 1, so a short row keeps its digits.
    """
    n, spread = L.shape[-2], norms(L)
    # A second projection leaves this little of a row that the earlier ones span entirely.
    negligible = ARITHMETIC_ROUNDINGS * n * roundoff(L.dtype) ** 2 * spread

    def step(j: int, state: Orthogonal) -> Orthogonal:
        left = state.step_of < 0
        score = ratio_or_zero(norms(state.rows), jnp.where(relative & (j > 0), spread, 1))
        chosen = first_largest(jnp.where(left, score, -1)) if order is None else order == j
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

    def in_order(F: Array) -> Array:
        rows = orthogonalize(F, jnp.arange(F.shape[-2])[:, None])
        return rows.shares + diagonal_matrix(rows.lengths)

    return by_library_if_large(_triangularize_by_qr, in_order, F, F.shape[-2])


def decorrelating_transform(L: Array, relative: bool) -> tuple[Array, Array, Array]:
    """The transform, the lengths and the rows of `orthogonalize`."""

    def by_loop(L: Array) -> tuple[Array, Array, Array]:
        rows = orthogonalize(L, with_transform=True, relative=relative)
        return rows.transform, rows.lengths, rows.rows

    def by_library(L: Array) -> tuple[Array, Array, Array]:
        exponent = jnp.frexp(norms(finite(L)))[1] if relative else jnp.zeros((L.shape[-2], 1), jnp.int32)
        unit = jnp.ldexp(jnp.ones((), L.real.dtype), exponent)  # a power of 2, so that scaling is exact
        transform, lengths, rows = _transform_by_qr(L / unit)
        return transform * (unit / unit.mT), lengths * unit, rows * unit

    return by_library_if_large(by_library, by_loop, L, L.shape[-2])


def by_library_if_large(library: Callable[[Any], T], loop: Callable[[Any], T], args: Any, n: int) -> T:
    """On a CPU, n passes over a large matrix are bound by memory, and LAPACK works in blocks."""
    return lax.platform_dependent(args, cpu=library, default=loop) if n >= LARGE else loop(args)


def _square(L: Array) -> Array:
    """With columns of zeros added, if it has fewer than rows."""
    return jnp.pad(L, [(0, 0)] * (L.ndim - 1) + [(0, max(L.shape[-2] - L.shape[-1], 0))])


def _triangularize_by_qr(F: Array) -> Array:
    """The column under a pivot that rounding leaves near zero need not be small."""
    order = jnp.argsort(norms(F) == 0, -2)  # rows of zeros go last, so that their columns stay zero
    lower = adjoint(qr_triangle(adjoint(jnp.take_along_axis(_square(F), order, -2))))
    lower *= jnp.where(diagonal(lower) < 0, -1, 1).astype(lower.real.dtype).mT
    back = jnp.argsort(order, -2)
    return jnp.take_along_axis(jnp.take_along_axis(lower, back, -2), back.mT, -1)


def _transform_by_qr(L: Array) -> tuple[Array, Array, Array]:
    Q, R, order = pivoted_qr(adjoint(_square(finite(L))))
    lower, back = adjoint(R), jnp.argsort(order[..., None], -2)
    pivots = diagonal(lower)
    pivots = jnp.where(jnp.abs(pivots) > ARITHMETIC_ROUNDINGS * roundoff(L.dtype) * norms(lower), pivots, 0)
    slopes = jnp.tril(lower, -1) * ratio_or_zero(pivots, pivots**2).mT
    transform = jnp.take_along_axis(solve_lower(slopes + eye_like(lower), eye_like(lower)), back.mT, -1)
    rows = (pivots * adjoint(Q))[..., : L.shape[-1]]
    return tuple(jnp.take_along_axis(a, back, -2) for a in (transform, jnp.abs(pivots), rows))  # type: ignore[return-value]


def rotation(F: Array, W: Array) -> Array:
    """Q with W = F Q and no singular value over 1, for two factors of one covariance.

    F may be singular, so this is no solve. With its rows taken longest first, a factor is T times
    orthonormal directions, and T is the same for both, wherever it is not negligible.
    """
    of_F = orthogonalize(F)
    return matmul(adjoint(of_F.directions), orthogonalize(W, of_F.step_of).directions)
