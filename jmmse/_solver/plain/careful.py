"""The careful path: exchange the prior for the n most telling rows, then solve by Cholesky.

With the prior written as observations there are m + n independent rows, X θ ≈ d, of standard
deviations sd. Elimination with complete pivoting finds n of them and a basis Θ in which they are
the identity, X Θ = B. They then act as a diagonal prior that no other row outweighs, so the
normal equations are well conditioned whatever the scales (Peters and Wilkinson, 1970). Rows are
never divided by their sd, so exact and flat ones need no stand-in value.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Solver,
    adjoint,
    cholesky,
    density_power,
    diagonal,
    every,
    gram,
    log_density,
    matmul,
    norms,
    roundoff,
    solve_lower,
    stack,
    total,
)
from ..problem import Form, Problem, Solution, Status, first_fault
from .fast import ridge
from .innovations import RANK_ROUNDINGS, Innovations, as_innovations, is_certain, largest, pick, triangularize
from .inputs import observed

# The rows of Z carry about this many roundings.
PRIOR_ROUNDINGS = 16.0
# Redundant exact rows agree if they differ by no more than this many roundings.
AGREEMENT_ROUNDINGS = 256.0
# Refuse a model when rounding its inputs could change the covariance by this share.
MAX_ROUNDING_EFFECT = 0.25
# Exact rows fix a coordinate only if rounding them moves it by less than this share of its prior
# spread, and rounding the other rows by less than this share of that.
MAX_FIXED_SHARE = 0.01
# See _leans. Data contradict a softened row if they move it by more standard deviations than the second.
MAX_LEANING, MAX_SOFTENED_RESIDUAL = 4.0, 16.0
# When a pivot is chosen, no column counts for more than this many times another.
MAX_UNIT_RATIO = 100.0


class Exchanged(NamedTuple):
    """A model after the exchange. Its k = m + n rows are the observations, then the prior."""

    prior: Innovations
    softened: Array  # (1, 1), see _leans
    seen: Array  # (m, 1)
    H: Array  # (m, n), zero where not seen
    X: Array  # (k, n)
    sd: Array  # (k, 1)
    pivots: Array  # (n, k), a 1 in each line at a pivot row, the most telling first
    basis: Array  # Θ, (n, n)
    B: Array  # (k, n)
    weight: Array  # (k, 1): 1 / sd, but 0 on pivot rows and exact rows
    pivot_sd: Array  # (n, 1)
    A: Array  # (k, n), B whitened on both sides
    G: Array  # (n, n), the Cholesky factor of I + AᴴA
    root: Array  # (n, n), a factor of the posterior covariance
    log_sd: Array  # (1, 1), half the log determinant of the covariance of y
    status: Array  # (1, 1)


def solve(p: Problem) -> Solution:
    """The posteriors, with NaN for each failed problem and in each failed model's covariance."""
    model = exchange(p)
    mean, _, log_evidence, status = estimate(model, p)
    factor = jnp.where(model.status == 0, triangularize(model.root), jnp.nan)
    mean, log_evidence = (jnp.where(status == 0, a, jnp.nan) for a in (mean, log_evidence))
    return Solution(mean, factor, gram(factor), log_evidence, status)


def exchange(p: Problem) -> Exchanged:
    """All that does not depend on the data."""
    prior, seen = as_innovations(p), observed(p)
    H, variance = jnp.where(seen, p.H, 0), jnp.where(seen, p.noise, jnp.inf)
    sd = stack(jnp.sqrt(variance), prior.sd)
    X = stack(H, prior.Z) + jnp.zeros_like(sd)
    certain = is_certain(p, prior, H)

    def attempt(softened: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        row_sd = stack(jnp.sqrt(variance), jnp.where(softened & (prior.sd == 0), prior.play, prior.sd))
        results = _eliminate(X, row_sd, prior, certain & ~softened)
        return _leans(prior, row_sd, *results[1:3]), (softened, row_sd, *results)

    never = jnp.zeros_like(total(X), bool)
    if p.prior_form == Form.DENSE:
        outcome = tuple(a[-1] for a in lax.scan(attempt, never, length=2)[1])
    else:
        outcome = attempt(never, None)[1]
    softened, sd, B, basis, pivots, log_det, determined = outcome

    is_pivot = (pivots != 0).any(-2)[..., None]
    weight = jnp.where(is_pivot | (sd == 0), 0, 1 / sd)
    pivot_sd = matmul(pivots.real, jnp.where(is_pivot, sd, 0))
    A = B * pivot_sd.mT * weight
    G = cholesky(matmul(adjoint(A), A) + jnp.eye(A.shape[-1], dtype=A.dtype))
    root = adjoint(solve_lower(G, adjoint(basis * pivot_sd.mT)))
    log_sd = log_det + total(jnp.log(diagonal(G))) + total(jnp.log(jnp.where(weight > 0, sd, 1)))

    # Rounding X, or eliminating it, moves each row by about `wobble` across the posterior. On a pivot
    # row that tilts the basis; on any other it is false information.
    spread = norms(root)
    error = (matmul(X, basis) - B) * (pivot_sd / diagonal(G)).mT
    wobble = jnp.maximum(roundoff(X.dtype) * matmul(jnp.abs(X), spread), norms(error))
    at_pivots = matmul(pivots.real, wobble)
    tilt, exact_tilt = (matmul(jnp.abs(basis), jnp.where(rows, at_pivots, 0)) for rows in (pivot_sd > 0, pivot_sd == 0))
    # A spread that exact rows leave only by rounding is zero, or a later update would take it as real.
    fixed = exact_tilt > MAX_ROUNDING_EFFECT * spread
    root = jnp.where(fixed, 0, root)
    negligible = (exact_tilt <= MAX_FIXED_SHARE * prior.spread) & (tilt <= MAX_FIXED_SHARE * exact_tilt)
    stable = every(jnp.where(fixed, negligible, tilt <= MAX_ROUNDING_EFFECT * spread))
    stable &= total((wobble * weight) ** 2) <= MAX_ROUNDING_EFFECT**2
    status = first_fault(
        (~prior.valid, Status.INVALID_PRIOR),
        (~every(variance >= 0), Status.INVALID_NOISE),
        (~every(jnp.isfinite(H)), Status.INVALID_H),
        (~determined, Status.UNDETERMINED),
        (~every(jnp.isfinite(spread)), Status.OVERFLOW),
        (~stable, Status.ILL_CONDITIONED),
    )
    return Exchanged(prior, softened, seen, H, X, sd, pivots, basis, B, weight, pivot_sd, A, G, root, log_sd, status)


def estimate(model: Exchanged, p: Problem) -> tuple[Array, Array, Array, Array]:
    """The posterior mean, the whitened residual of each row, the log evidence and the status."""
    y = jnp.where(model.seen, p.y, 0)

    def residual_at(theta: Array) -> Array:
        return stack(y - matmul(model.H, theta), matmul(model.prior.Z, p.mean - theta))

    # Start from the θ that fits the pivot rows, so that what follows works on small numbers.
    start = p.mean + matmul(model.basis, matmul(model.pivots, residual_at(p.mean)))
    residual = residual_at(start)
    at_pivots = matmul(model.pivots, residual)
    residual -= matmul(model.B, at_pivots)
    z, whitened, misfit = ridge(model.A, model.G, residual * model.weight, 1.0, Solver())
    mean = start + matmul(model.basis, at_pivots + model.pivot_sd * z)
    log_evidence = log_density(misfit, model.log_sd, total(model.weight > 0), density_power(y.dtype))

    size = matmul(jnp.abs(model.X), jnp.abs(start) + jnp.abs(p.mean))
    play = stack(jnp.zeros_like(y.real), 4 * model.prior.play)
    play += AGREEMENT_ROUNDINGS * roundoff(y.dtype) * size
    play += matmul(jnp.abs(model.B), matmul(model.pivots.real, play))
    allowed = AGREEMENT_ROUNDINGS * roundoff(y.dtype) * matmul(jnp.abs(model.prior.Z), jnp.abs(mean))
    kept = jnp.abs(matmul(model.prior.Z, p.mean - mean)) <= allowed + MAX_SOFTENED_RESIDUAL * model.prior.play
    status = first_fault(
        (model.status != 0, model.status),
        (~every(jnp.isfinite(p.mean)), Status.INVALID_PRIOR),
        (~every(jnp.isfinite(y)), Status.INVALID_Y),
        (~every(jnp.isfinite(mean) & jnp.isfinite(log_evidence)), Status.OVERFLOW),
        (~every((model.sd > 0) | (jnp.abs(residual) <= play)), Status.CONTRADICTORY),
        (model.softened & ~every((model.prior.sd != 0) | kept), Status.CONTRADICTORY),
    )
    return mean, whitened, log_evidence, status


def _leans(prior: Innovations, sd: Array, basis: Array, pivots: Array) -> Array:
    """Whether the answer magnifies the variance that rounding may have hidden in a singular dense prior.

    Kriging exact data with a smooth kernel does: taken as exact, a row of Z that is mostly rounding
    would fix the unknowns at wild values. Such rows are then given the sd that they could have.
    """
    play = stack(jnp.zeros_like(sd[..., : sd.shape[-2] - basis.shape[-1], :]), prior.play)
    hidden, spread = (
        matmul(jnp.abs(basis), matmul(pivots.real, a))
        for a in (jnp.where(sd == 0, play, 0), jnp.where(sd < jnp.inf, sd, 0))
    )
    return ~every(~(hidden > jnp.maximum(MAX_LEANING * prior.play, MAX_FIXED_SHARE * spread)))


def _eliminate(X: Array, sd: Array, prior: Innovations, certain: Array) -> tuple[Array, ...]:
    """Gauss-Jordan on columns: B, Θ, the pivot rows, log |det| of those, and whether n were found."""
    k, n = X.shape[-2:]
    m, exact = k - n, sd == 0
    u, spread = roundoff(X.dtype), prior.spread.mT
    # Columns are compared in units of the prior's spread, capped: the data may narrow a vague one,
    # and a tiny entry in it would then be a poor pivot.
    reach = jnp.abs(X[..., :m, :]).max(-2, keepdims=True, initial=0)
    effect = reach * spread
    cap = MAX_UNIT_RATIO * jnp.where(effect > 0, effect, jnp.inf).min(-1, keepdims=True)
    unit = jnp.where((spread > 0) & (spread < jnp.inf), spread, 1 / jnp.where(reach > 0, reach, 1))
    unit = jnp.where(effect > cap, cap / reach, unit)
    # Of exact rows the prior's go first, so that an observation which repeats them adds no evidence.
    # Then come those nearest to one coordinate, which need the least arithmetic.
    size = (jnp.abs(X) * unit).sum(-1, keepdims=True)
    rank = stack(jnp.where(certain, 0, jnp.ones_like(size[..., :m, :])), jnp.full((n, 1), 1 / u, size.dtype))
    strength = jnp.where(exact, jnp.where(size > 0, rank / size, 0), 1 / sd)
    origin = stack(jnp.abs(X[..., :m, :]), PRIOR_ROUNDINGS * jnp.abs(prior.Z))

    def step(j: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        B, origin, basis, row_step, column_step, log_det, determined = state
        B = jnp.where(exact & (jnp.abs(B) <= RANK_ROUNDINGS * u * origin), 0, B)
        score = jnp.where(column_step < 0, jnp.abs(B) * unit, 0)
        best = score.max(-1, keepdims=True) * strength
        best = jnp.where(exact | every(~exact | (best == 0)), best, 0)  # exact rows go first
        row = largest(best)
        column = largest(pick(row, score).mT).mT

        def take(a: Array) -> Array:
            return pick(column.mT, a.mT).mT

        pivot = take(pick(row, B))
        ratio = pick(row, B) / pivot
        inherited = jnp.maximum(take(origin) * jnp.abs(ratio), jnp.abs(take(B) / pivot) * pick(row, origin))
        origin = jnp.where(row | column, 0, jnp.maximum(origin, inherited))
        B, basis = (jnp.where(column, take(a) / pivot, a - take(a) * ratio) for a in (B, basis))
        B = jnp.where(row, column, B)
        log_det += jnp.log(jnp.abs(pivot))
        determined &= ~every(best == 0)
        return B, origin, basis, jnp.where(row, j, row_step), jnp.where(column, j, column_step), log_det, determined

    zero = jnp.zeros_like(total(size))
    unused = [jnp.full_like(a, -1, jnp.int32) for a in (size, X[..., :1, :])]
    start = X, origin, zero + jnp.eye(n, dtype=X.dtype), *unused, zero, zero == 0
    B, _, basis, row_step, column_step, log_det, determined = lax.fori_loop(jnp.int32(0), jnp.int32(n), step, start)
    order, pivots = ((jnp.arange(n)[:, None] == a).astype(X.dtype) for a in (column_step, row_step.mT))
    return matmul(B, order.mT), matmul(basis, order.mT), pivots, log_det, determined
