"""Exchange the prior for the n strongest rows, then solve by Cholesky.

With the prior written as observations there are k = m + n independent rows, X θ ≈ d, of standard
deviations sd. Elimination with pivoting finds n *pivot rows*, and a basis Θ in which they are
the identity: X Θ = B. They then act as a diagonal prior that no other row outweighs, so the
normal equations are well conditioned whatever the scales (Peters and Wilkinson, 1970). Rows are
never divided by their sd, so exact and flat ones need no stand-in value.

docs/accuracy.md works through an example.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...._base import (
    abs2,
    adjoint,
    cholesky,
    diagonal,
    every,
    eye_like,
    finite,
    matmul,
    solve_adjoint,
    solve_lower,
    stack,
    total,
)
from ...inputs import observed
from ...problem import Problem
from ...thresholds import AGREEMENT_ROUNDINGS, AGREEMENT_SDS
from .elimination import eliminate
from .innovations import Innovations, as_innovations, is_certain


class Exchanged(NamedTuple):
    """A model with diagonal noise after the exchange. Its k rows are the observations, then the prior's."""

    prior: Innovations
    X: Array  # (k, n), zero where y is not observed
    sd: Array  # (k, 1)
    pivots: Array  # (n, k), a 1 in each line at a pivot row, the strongest first
    pivot_sd: Array  # (n, 1)
    basis: Array  # Θ, (n, n)
    B: Array  # (k, n)
    weight: Array  # (k, 1): 1 / sd, but 0 on pivot rows and exact rows
    G: Array  # (n, n), the Cholesky factor of I + AᴴA, where A = weight B pivot_sd
    Q: Array  # (k, n), A G⁻ᴴ
    root: Array  # (n, n), Θ pivot_sd G⁻ᴴ: a factor of the posterior covariance
    log_sd: Array  # (1, 1), half the log determinant of the covariance of y
    determined: Array  # (1, 1), whether n pivots were found

    @property
    def dof(self) -> Array:
        """The rows, the prior's included, that are neither flat nor repeats of exact ones, less the n that θ uses."""
        return total(self.weight > 0).astype(self.sd.dtype)

    def solve(self, d: Array, pull: Array | float = 0.0) -> tuple[Array, Array]:
        """λ and θ in Σλ + Xθ = d and Xᴴλ = pull, column by column, where Σ = diag(sd²)."""
        at_pivots = matmul(self.pivots, d)
        residual = self.weight * (d - matmul(self.B, at_pivots))
        step = matmul(adjoint(self.Q), residual)
        pivot_multiplier: Array | float = 0.0
        if not isinstance(pull, float):
            step, pivot_multiplier = step - matmul(adjoint(self.root), pull), matmul(adjoint(self.basis), pull)
        theta = matmul(self.basis, at_pivots) + matmul(self.root, step)
        return self.multiplier(residual - matmul(self.Q, step), pivot_multiplier), theta

    def multiplier(self, residual: Array, at_pivots: Array | float = 0.0) -> Array:
        """λ, from the whitened residuals of the other rows. The pivot rows balance their pull: Bᴴλ = `at_pivots`."""
        others = self.weight * residual
        return others + matmul(self.pivots.mT, at_pivots - matmul(adjoint(self.B), others))


class Estimate(NamedTuple):
    """What a model makes of one set of data."""

    mean: Array  # (n, 1)
    multiplier: Array  # λ, (k, 1): each row's residual over its variance
    chi2: Array  # (1, 1)
    consistent: Array  # (1, 1), whether the exact rows that were left out agree with the others


def exchanged(p: Problem, differentiated: bool = False) -> Exchanged:
    """The factor stage: all that does not depend on the data."""
    prior, rows = as_innovations(p, differentiated), observed(p)
    H = jnp.where(rows, p.H, 0)
    sd = stack(jnp.sqrt(jnp.where(rows, p.noise, jnp.inf)), prior.sd)
    X = stack(H, prior.Z) + jnp.zeros_like(sd)
    end = eliminate(X, sd, prior, is_certain(p, prior, H), p.input_roundoff, differentiated)

    B, basis = end.B, end.basis
    pivots = (jnp.arange(X.shape[-1])[:, None] == end.row_step.mT).astype(X.dtype)
    is_pivot = end.row_step >= 0
    weight = jnp.where(is_pivot | (sd == 0), 0, 1 / sd)
    pivot_sd = matmul(pivots.real, jnp.where(is_pivot, sd, 0))
    A = weight * B * pivot_sd.mT
    G = cholesky(matmul(adjoint(A), A) + eye_like(basis))
    solved = adjoint(solve_lower(G, adjoint(stack(A, basis * pivot_sd.mT))))
    Q, root = jnp.split(solved, [X.shape[-2]], -2)
    log_sd = end.log_det + total(jnp.log(diagonal(G))) + total(jnp.log(jnp.where(weight > 0, sd, 1)))
    return Exchanged(prior, X, sd, pivots, pivot_sd, basis, B, weight, G, Q, root, log_sd, end.determined)


def estimate(model: Exchanged, p: Problem) -> Estimate:
    """The apply stage."""
    y = jnp.where(observed(p), p.y, 0)
    H = model.X[..., : y.shape[-2], :]

    def residual_at(theta: Array) -> Array:
        return stack(y - matmul(H, theta), matmul(model.prior.Z, p.mean - theta))

    # Start from the θ that fits the pivot rows, so that what follows works on small numbers.
    start = p.mean + matmul(model.basis, matmul(model.pivots, residual_at(p.mean)))
    residual = residual_at(start)
    at_pivots = matmul(model.pivots, residual)
    residual -= matmul(model.B, at_pivots)
    consistent = every((model.sd > 0) | (jnp.abs(residual) <= _tolerance(model, p, y, start)))

    whitened = model.weight * residual
    step = matmul(adjoint(model.Q), whitened)
    whitened -= matmul(model.Q, step)
    chi2 = total(abs2(whitened)) + total(abs2(solve_adjoint(model.G, step)))
    mean = start + (matmul(model.basis, at_pivots) + matmul(model.root, step))
    return Estimate(mean, model.multiplier(whitened), chi2, consistent)


def _tolerance(model: Exchanged, p: Problem, y: Array, theta: Array) -> Array:
    """By how much each exact row may miss the θ that fits the pivot rows: its own rounding, and theirs."""
    prior, size = model.prior, jnp.abs(theta) + jnp.abs(p.mean)
    terms = matmul(jnp.abs(model.X), size) + stack(jnp.abs(y), matmul(jnp.abs(prior.Z), finite(prior.spread)))
    own = AGREEMENT_ROUNDINGS * p.input_roundoff * terms
    own += stack(jnp.zeros_like(y.real), AGREEMENT_SDS * prior.unresolved_sd)
    own = jnp.where(model.sd == 0, own, 0)
    return own + matmul(jnp.abs(model.B), matmul(model.pivots.real, own))
