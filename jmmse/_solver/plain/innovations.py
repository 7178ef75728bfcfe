"""A prior as n independent observations: Z(θ - μ) ~ N(0, diag(sd²)), with det Z = 1.

Each row of Z is one coordinate less its regression on those taken before it. A singular prior
has rows with sd = 0, and a flat coordinate has sd = inf.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import abs2, adjoint, diagonal, diagonal_matrix, every, hermitian, matmul, norms, roundoff, total
from ..problem import Form, Problem
from .inputs import is_symmetric, split_flat

# In an exact row, a number is zero once it is within this many roundings of what it came from.
RANK_ROUNDINGS = 32.0


class Innovations(NamedTuple):
    Z: Array  # (n, n)
    sd: Array  # (n, 1)
    spread: Array  # (n, 1), the prior standard deviation of each coordinate
    root: Any  # Z L, for a prior given as a factor L
    play: Array  # (n, 1), the largest sd that rounding could have hidden in a row with sd = 0
    valid: Array  # (1, 1)


def as_innovations(p: Problem) -> Innovations:
    flat, prior = split_flat(p)
    n, dtype = p.H.shape[-1], p.H.dtype
    valid = every(jnp.isfinite(prior))
    root, hidden = None, 0.0
    if p.prior_form == Form.DIAGONAL:
        sd = spread = jnp.sqrt(prior)
        Z, valid = jnp.eye(n, dtype=dtype), valid & every(prior >= 0)
    elif p.prior_form == Form.DENSE:
        spread, hidden = jnp.sqrt(diagonal(prior)), (_null_pivot(prior)) ** 0.5
        Z, sd, semidefinite = _eliminate(hermitian(prior))
        valid = valid & is_symmetric(prior) & semidefinite
    else:
        spread = norms(prior)
        Z, sd, root, _ = _orthogonalize(prior, pivoting=True)
    sd, play = jnp.where(flat, jnp.inf, sd), hidden * spread
    return Innovations(Z, sd, jnp.where(flat, jnp.inf, spread), root, play, valid)


def is_certain(p: Problem, prior: Innovations, H: Array) -> Array:
    """Which rows of H a singular prior leaves no variance beyond rounding, (m, 1).

    Z cannot tell: rounding turns its exact rows towards any direction of small variance.
    """
    if p.prior_form == Form.DIAGONAL:
        return jnp.bool(False)
    flat, P = split_flat(p)
    HP, size = matmul(H, P), matmul(jnp.abs(H), jnp.where(flat, 0, prior.spread))
    if p.prior_form == Form.DENSE:
        variance, share = (HP * jnp.conj(H)).real, _null_pivot(P)
    else:
        variance, share = abs2(HP), (RANK_ROUNDINGS * roundoff(H.dtype)) ** 2
    bounded = ~((H != 0) & flat.mT).any(-1, keepdims=True)
    return bounded & ~every(prior.sd != 0) & (variance.sum(-1, keepdims=True) < share * size**2)


def triangularize(F: Array) -> Array:
    """The lower Cholesky factor of F Fᴴ, with a zero column for each zero pivot."""
    _, sd, _, shares = _orthogonalize(F, pivoting=False)
    return shares + diagonal_matrix(sd)


def rotation(F: Array) -> Array:
    """Q in F = triangularize(F) Q."""
    _, sd, rows, _ = _orthogonalize(F, pivoting=False)
    return _divide(rows, sd)


def largest(score: Array) -> Array:
    """True at the first largest entry of each column."""
    return jnp.arange(score.shape[-2])[:, None] == jnp.argmax(score, -2, keepdims=True)


def pick(rows: Array, a: Array) -> Array:
    """The row of `a` where the column `rows` is true. Unlike a gather, this shards like a sum."""
    return jnp.where(rows, a, 0).sum(-2, keepdims=True)


def _divide(a: Array, b: Array) -> Array:
    return jnp.where(b > 0, a / b, 0)


def _null_pivot(P: Array) -> float:
    return (2 + P.shape[-1]) * roundoff(P.dtype)


def _eliminate(P: Array) -> tuple[Array, Array, Array]:
    """Semidefinite Cholesky elimination, taking first the coordinate that is least explained."""
    variance = diagonal(P)
    spread = jnp.sqrt(variance)

    def step(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        S, Z, sd, left, valid = state
        chosen = largest(jnp.where(left, _divide(diagonal(S), variance), -jnp.inf))
        row, pivot = pick(chosen, S), pick(chosen, diagonal(S))
        alive = pivot > _null_pivot(P) * pick(chosen, variance)
        # What remains of an indefinite matrix is not small.
        small = jnp.abs(row.mT) <= roundoff(P.dtype) ** 0.5 * spread * pick(chosen, spread)
        valid &= alive | every(small | ~left)
        left &= ~chosen
        slope = jnp.where(left & alive, adjoint(row) / pivot, 0)
        sd = jnp.where(chosen & alive, jnp.sqrt(pivot), sd)
        return S - slope * row, Z - slope * pick(chosen, Z), sd, left, valid

    n = P.shape[-1]
    Z = jnp.zeros_like(P) + jnp.eye(n, dtype=P.dtype)
    start = P, Z, jnp.zeros_like(spread), jnp.ones_like(spread, bool), every(variance >= 0)
    _, Z, sd, _, valid = lax.fori_loop(0, n, step, start)
    return Z, sd, valid


def _orthogonalize(L: Array, pivoting: bool) -> tuple[Array, ...]:
    """Gram-Schmidt on the rows of L: Z, the norms of the orthogonal rows Z L, those rows, and `shares`.

    Column j of `shares` is what step j took from each row. Projecting L afterwards would give the
    same, less the digits of its short directions.
    """
    n, spread = L.shape[-2], norms(L)
    negligible = 16 * n * roundoff(L.dtype) ** 2 * spread

    def step(j: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        Y, Z, sd, shares, left = state
        chosen = jnp.arange(n)[:, None] == j
        if pivoting:
            chosen = largest(jnp.where(left, _divide(norms(Y), spread), -1))
        # Projecting a second time keeps a short row accurate beside long ones.
        y = pick(chosen, Y)
        again = _divide(matmul(_divide(jnp.conj(Y), sd), y.mT), sd).mT
        y, z = y - matmul(again, Y), pick(chosen, Z) - matmul(again, Z)
        norm = jnp.sqrt(total(abs2(y)))
        norm = jnp.where(norm <= pick(chosen, negligible), 0, norm)
        y = jnp.where(norm == 0, 0, y)
        left &= ~chosen
        share = jnp.where(left, matmul(Y, adjoint(_divide(y, norm))), 0)
        slope = _divide(share, norm)
        Y, Z = jnp.where(chosen, y, Y - slope * y), jnp.where(chosen, z, Z - slope * z)
        return Y, Z, jnp.where(chosen, norm, sd), jnp.where(jnp.arange(n) == j, share, shares), left

    Z = jnp.zeros_like(spread) + jnp.eye(n, dtype=L.dtype)
    start = L, Z, jnp.zeros_like(spread), jnp.zeros_like(Z), jnp.ones_like(spread, bool)
    Y, Z, sd, shares, _ = lax.fori_loop(0, n, step, start)
    return Z, sd, Y, shares
