"""A prior as n independent observations: Z(θ - μ) ~ N(0, diag(sd²)), with det Z = 1.

Each row of Z is one coordinate less its regression on those taken before it. A singular prior
has *null* rows, with sd = 0, and a flat coordinate has sd = inf.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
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
from ..problem import Form, Problem
from .inputs import is_symmetric, split_prior
from .orthogonal import orthogonalize
from .thresholds import ARITHMETIC_ROUNDINGS, RANK_ROUNDINGS


class Innovations(NamedTuple):
    Z: Array  # (n, n)
    sd: Array  # (n, 1)
    spread: Array  # (n, 1), the prior standard deviation of each coordinate
    root: Any  # Z L, for a prior given as a factor L
    # A dense matrix cannot resolve a variance under its own rounding. For a null row, this is the sd that it
    # may have. It is 0 if the matrix is singular as it stands, since rounding does not make a matrix so by chance.
    unresolved_sd: Array  # (n, 1)
    valid: Array  # (1, 1)


def as_innovations(p: Problem) -> Innovations:
    flat, prior = split_prior(p)
    n, dtype = p.H.shape[-1], p.H.dtype
    valid = every(jnp.isfinite(prior))
    root, unresolved_sd = None, jnp.zeros((n, 1), real_type(dtype))
    if p.prior_form == Form.DIAGONAL:
        sd = spread = jnp.sqrt(prior)
        Z, valid = jnp.eye(n, dtype=dtype), valid & every(prior >= 0)
    elif p.prior_form == Form.DENSE:
        spread = jnp.sqrt(diagonal(prior))
        Z, sd, unresolved_sd, semidefinite = _decorrelate(hermitian(prior), spread, p)
        valid = valid & is_symmetric(prior) & semidefinite
    else:
        spread, rows = norms(prior), orthogonalize(prior, with_transform=True)
        Z, sd, root = rows.transform, rows.lengths, rows.rows
    sd, spread = (jnp.where(flat, jnp.inf, a) for a in (sd, spread))
    return Innovations(Z, sd, spread, root, unresolved_sd, valid)


def is_certain(p: Problem, prior: Innovations, H: Array) -> Array:
    """Which rows of H a singular prior leaves no variance beyond rounding, (m, 1).

    Z cannot tell: rounding turns its null rows towards any direction of small variance.
    """
    if p.prior_form == Form.DIAGONAL:
        return jnp.bool(False)
    flat, P = split_prior(p)
    HP, size = matmul(H, P), matmul(jnp.abs(H), finite(prior.spread))
    rounding = RANK_ROUNDINGS * p.input_roundoff
    variance, share = ((HP * jnp.conj(H)).real, rounding) if p.prior_form == Form.DENSE else (abs2(HP), rounding**2)
    bounded = ~((H != 0) & flat.mT).any(-1, keepdims=True)
    return bounded & ~every(prior.sd != 0) & (variance.sum(-1, keepdims=True) < share * size**2)


class _Cholesky(NamedTuple):
    """The state of a Cholesky factorisation with pivoting."""

    remainder: Array  # (n, n), the covariance of the rows of Z that are left
    Z: Array
    sd: Array
    left: Array  # (n, 1), the coordinates that have not been pivots
    has_rank: Array  # (1, 1), whether every pivot so far was more than rounding


def _decorrelate(P: Array, spread: Array, p: Problem) -> tuple[Array, Array, Array, Array]:
    """Z, sd, the unresolved sd, and whether P is semidefinite. The pivot is the coordinate that is least explained."""

    def size_of(rows: Array) -> Array:
        """Rounding P moves the variance of these rows by up to u times the square of this."""
        return matmul(jnp.abs(rows), spread)

    def step(_: int, state: _Cholesky) -> _Cholesky:
        unexplained = ratio_or_zero(diagonal(state.remainder), spread**2)
        chosen = first_largest(jnp.where(state.left, unexplained, -jnp.inf))
        covariances, z = pick(chosen, state.remainder), pick(chosen, state.Z)
        variance = pick(chosen, covariances.real.mT)
        has_rank = state.has_rank & (variance > RANK_ROUNDINGS * p.input_roundoff * size_of(z) ** 2)
        chosen &= has_rank
        left = state.left & ~chosen
        slope = jnp.where(left & has_rank, adjoint(covariances) / variance, 0)
        sd = jnp.where(chosen, jnp.sqrt(variance), state.sd)
        return _Cholesky(state.remainder - slope * covariances, state.Z - slope * z, sd, left, has_rank)

    everywhere = jnp.ones_like(spread, bool)
    start = _Cholesky(P, jnp.zeros_like(P) + eye_like(P), jnp.zeros_like(spread), everywhere, every(everywhere))
    end = lax.fori_loop(0, P.shape[-1], step, start)

    # What remains between the null rows is dropped. If P is semidefinite but for rounding, it is small.
    size, dropped = size_of(end.Z), jnp.where(end.left & end.left.mT, jnp.abs(end.remainder), 0)
    semidefinite = every(dropped <= p.input_roundoff**0.5 * spread * spread.mT)
    share = ratio_or_zero(dropped, size * size.mT).max(-1, keepdims=True)
    # Without headroom, the arithmetic's own residue looks like the rounding of P.
    residue = ARITHMETIC_ROUNDINGS * roundoff(P.dtype) if p.headroom > 1 else 0
    unresolved_sd = jnp.where(share > residue, jnp.sqrt(share + p.input_roundoff) * size, 0)
    return end.Z, end.sd, unresolved_sd, semidefinite
