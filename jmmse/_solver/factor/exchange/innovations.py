"""A prior as n independent observations: Z(θ - μ) ~ N(0, diag(sd²)), with det Z = 1.

Each row of Z is one coordinate less its regression on those taken before it. A singular prior
has *null* rows, with sd = 0, and a flat coordinate has sd = inf. No other row sees a flat direction.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...._base import (
    abs2,
    adjoint,
    beside,
    diagonal,
    every,
    eye_like,
    finite,
    first_largest,
    hermitian,
    matmul,
    norms,
    pick,
    ratio_or_zero,
    real_type,
    roundoff,
)
from ...inputs import flat_slopes, is_symmetric, split_prior
from ...plan import LARGE
from ...problem import Form, Problem
from ...thresholds import ARITHMETIC_ROUNDINGS, RANK_ROUNDINGS
from .orthogonal import decorrelating_transform

# Enough steps to make the update a good matrix product, and few enough for a step to stay in the cache.
PANEL = 64


class Innovations(NamedTuple):
    Z: Array  # (n, n)
    sd: Array  # (n, 1)
    spread: Array  # (n, 1), the prior standard deviation of each coordinate
    root: Any  # Z L, for a prior given as a factor L
    # A dense matrix cannot resolve a variance under its own rounding. For a null row, this is the sd that it
    # may have. It is 0 if the matrix is singular as it stands, since rounding does not make a matrix so by chance.
    unresolved_sd: Array  # (n, 1)
    dropped: Any  # (n, n), for a dense prior: the covariance that it gives those null rows, which is taken as 0
    valid: Array  # (1, 1)


def as_innovations(p: Problem, differentiated: bool = False) -> Innovations:
    """Values are right in each coordinate's own unit. Derivatives are in that of the largest, as tangents are."""
    flat, prior = split_prior(p)
    n, dtype = p.H.shape[-1], p.H.dtype
    valid = every(jnp.isfinite(prior))
    root, dropped, unresolved_sd = None, None, jnp.zeros((n, 1), real_type(dtype))
    if p.prior_form == Form.DIAGONAL:
        sd = spread = jnp.sqrt(prior)
        Z, valid = jnp.eye(n, dtype=dtype), valid & every(prior >= 0)
    elif p.prior_form == Form.DENSE:
        spread = jnp.sqrt(diagonal(prior))
        Z, sd, unresolved_sd, dropped, semidefinite = _decorrelate(hermitian(prior), spread, p)
        valid = valid & is_symmetric(prior) & semidefinite
    else:
        spread, (Z, sd, root) = norms(prior), decorrelating_transform(prior, relative=not differentiated)
    if p.prior_form == Form.TRIANGULAR:
        S = flat_slopes(p.prior, p.prior_form)
        Z, valid = Z - matmul(Z, S), valid & every(jnp.isfinite(S))
    sd, spread = (jnp.where(flat, jnp.inf, a) for a in (sd, spread))
    return Innovations(Z, sd, spread, root, unresolved_sd, dropped, valid)


def is_certain(p: Problem, prior: Innovations, H: Array) -> Array:
    """Which rows of H a singular prior leaves no variance beyond rounding, (m, 1).

    Z cannot tell: rounding turns its null rows towards any direction of small variance.
    """
    if p.prior_form == Form.DIAGONAL:
        return jnp.bool(False)
    flat, P = split_prior(p)
    HP = matmul(H, P + flat_slopes(p.prior, p.prior_form) if p.prior_form == Form.TRIANGULAR else P)
    variance = ((HP * jnp.conj(H)).real if p.prior_form == Form.DENSE else abs2(HP)).sum(-1, keepdims=True)
    bounded = p.prior_form == Form.FACTOR or ~((HP != 0) & flat.mT).any(-1, keepdims=True)
    return bounded & ~every(prior.sd != 0) & (variance < rounded_variance(p, H, finite(prior.spread)))


def rounded_variance(p: Problem, H: Array, spread: Array) -> Array:
    """The prior variance, (m, 1), that rounding alone could give each row of H."""
    rounding = RANK_ROUNDINGS * p.input_roundoff
    return (rounding if p.prior_form == Form.DENSE else rounding**2) * matmul(jnp.abs(H), spread) ** 2


class _Cholesky(NamedTuple):
    """The state of a Cholesky factorisation with pivoting.

    The rows [covariance of the rows of Z | Z] are `rows` - `slopes` `pivot_rows`. That product is subtracted only after
    a panel of steps, so that a step costs n times the panel and not n².
    """

    rows: Array  # (n, 2n)
    slopes: Array  # (n, panel)
    pivot_rows: Array  # (panel, 2n)
    variances: Array  # (n, 1), what is left of each
    sd: Array
    left: Array  # (n, 1), the coordinates that have not been pivots
    has_rank: Array  # (1, 1), whether every pivot so far was more than rounding


def _decorrelate(P: Array, spread: Array, p: Problem) -> tuple[Array, Array, Array, Array, Array]:
    """Z, sd, the unresolved sd, what is dropped, and whether P is semidefinite. The least explained goes first."""
    n = P.shape[-1]
    panel = min(n, PANEL)

    def row_of(chosen: Array, a: Array) -> Array:
        return pick(chosen, a) if n < LARGE else jnp.take_along_axis(a, chosen.argmax(-2, keepdims=True), -2)

    def step(j: Array, state: _Cholesky) -> _Cholesky:
        chosen = first_largest(jnp.where(state.left, ratio_or_zero(state.variances, spread**2), -jnp.inf))
        row = row_of(chosen, state.rows) - matmul(row_of(chosen, state.slopes), state.pivot_rows)
        covariances, z = jnp.split(row, 2, -1)
        variance = pick(chosen, covariances.real.mT)
        # This is the likely size of the rounding, not its bound: to drop more would cost a smooth kernel its digits.
        rounding = 2 * RANK_ROUNDINGS * p.input_roundoff * matmul(abs2(z), spread**2)
        has_rank = state.has_rank & ~every(~state.left) & (variance > rounding)
        chosen &= has_rank
        left = state.left & ~chosen
        slope = jnp.where(left & has_rank, adjoint(covariances) / variance, 0)
        return _Cholesky(
            rows=state.rows,
            slopes=jnp.where(jnp.arange(panel) == j, slope, state.slopes),
            pivot_rows=jnp.where(jnp.arange(panel)[:, None] == j, row, state.pivot_rows),
            variances=state.variances - (slope * covariances.mT).real,
            sd=jnp.where(chosen, jnp.sqrt(variance), state.sd),
            left=left,
            has_rank=has_rank,
        )

    def one_panel(_: Array, state: _Cholesky) -> _Cholesky:
        state = lax.fori_loop(0, panel, step, state)
        rows = state.rows - matmul(state.slopes, state.pivot_rows)
        return state._replace(rows=rows, slopes=jnp.zeros_like(state.slopes))

    rows, everywhere = beside(P, eye_like(P)), jnp.ones_like(spread, bool)
    slopes, pivot_rows = jnp.zeros_like(rows[..., :panel]), jnp.zeros_like(rows[..., :panel, :])
    start = _Cholesky(rows, slopes, pivot_rows, diagonal(P), jnp.zeros_like(spread), everywhere, every(everywhere))
    end = lax.fori_loop(0, -(-n // max(panel, 1)), one_panel, start)
    remainder, Z = jnp.split(end.rows, 2, -1)

    # What remains between the null rows is dropped. If P is semidefinite but for rounding, it is small.
    dropped = jnp.where(end.left & end.left.mT, remainder, 0)
    semidefinite = every(jnp.abs(dropped) <= p.input_roundoff**0.5 * spread * spread.mT)
    size = matmul(jnp.abs(Z), spread)  # rounding P moves each row's variance by up to u times its square
    share = ratio_or_zero(jnp.abs(dropped), size * size.mT).max(-1, keepdims=True)
    # Without headroom, the arithmetic's own residue looks like the rounding of P.
    is_rounded = share > (ARITHMETIC_ROUNDINGS * roundoff(P.dtype) if p.headroom > 1 else 0)
    unresolved_sd = jnp.where(is_rounded, jnp.sqrt(share + p.input_roundoff) * size, 0)
    return Z, end.sd, unresolved_sd, jnp.where(is_rounded & is_rounded.mT, dropped, 0), semidefinite
