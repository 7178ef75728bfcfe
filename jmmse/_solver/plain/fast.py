"""The fast path: a Cholesky solve in whitened coordinates, and a test of whether to trust it."""

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Solver,
    abs2,
    adjoint,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    hermitian,
    log_density,
    matmul,
    roundoff,
    total,
)
from ..problem import Form, Problem, Solution
from .inputs import is_symmetric, observed, split_flat

# Forming and factoring M multiplies rounding errors by about max M_jj (M⁻¹)_jj.
MAX_INFLATION = 100.0
# A Cholesky pivot of the prior under this share of its variance has lost as many digits.
MIN_PRIOR_PIVOT = 1e-2
# With u |b|² over this, rounding in the residual shows in the evidence.
MAX_SIGNAL = 16.0


def ridge(A: Array, G: Array, b: Array, penalty: Array | float, solver: Solver) -> tuple[Array, Array, Array]:
    """Minimise |b - Az|² + penalty |z|², given G Gᴴ = AᴴA + penalty: z, b - Az and the minimum."""

    def newton_step(gradient: Array) -> Array:
        return solver.solve_adjoint(G, solver.solve_lower(G, gradient))

    z = newton_step(matmul(adjoint(A), b))
    residual = b - matmul(A, z)
    z += newton_step(matmul(adjoint(A), residual) - penalty * z)
    residual = b - matmul(A, z)
    return z, residual, total(abs2(residual)) + total(penalty * abs2(z))


def solve(p: Problem) -> tuple[Solution, Array, Array]:
    """The posteriors, whether each model is accepted, and whether each whole problem is."""
    n, dtype = p.H.shape[-1], p.H.dtype
    solver = Solver.fastest(n)
    flat, prior = split_flat(p)
    L, trusted = _prior_factor(prior.astype(dtype), p.prior_form, solver)
    # Factoring from the last column makes F = L G⁻ᴴ the Cholesky factor of the posterior.
    L, penalty = L[..., ::-1], (~flat[..., ::-1, :]).astype(p.noise.dtype)

    seen = observed(p)
    noise_sd = jnp.sqrt(jnp.where(seen, p.noise, 1))
    H = jnp.where(seen, p.H, 0) if p.mask is not None else p.H
    weight = jnp.where(seen, 1 / noise_sd, 0)
    A = matmul(H, L) * weight
    M = matmul(adjoint(A), A) + diagonal_matrix(penalty)
    G = solver.cholesky(M)
    factor = jnp.tril(adjoint(solver.solve_lower(G, adjoint(L)))[..., ::-1])
    cov = gram(factor)
    trusted = trusted & _is_well_conditioned(M, G, penalty, solver) & every(jnp.isfinite(diagonal(cov)))

    b = (jnp.where(seen, p.y, 0) - matmul(H, p.mean)) * weight
    z, _, misfit = ridge(A, G, b, penalty, solver)
    mean = p.mean + matmul(L, z)
    log_sd = total(jnp.log(noise_sd)) + total(jnp.log(diagonal(G)))
    log_evidence = log_density(misfit, log_sd, total(seen) - total(flat), density_power(dtype))
    accepted = (total(abs2(b)) * roundoff(dtype) <= MAX_SIGNAL) & every(jnp.isfinite(mean))
    status = jnp.zeros_like(log_evidence, jnp.int32)
    return Solution(mean, factor, cov, log_evidence, status), trusted, trusted & accepted


def _is_well_conditioned(M: Array, G: Array, penalty: Array, solver: Solver) -> Array:
    # With no flat coordinate M ≥ I, so (M⁻¹)_jj ≤ 1 and a small diagonal settles it.
    size = diagonal(M)
    settled = every(size <= MAX_INFLATION * penalty)

    def measure() -> Array:
        inflation = size * abs2(solver.solve_lower(G, eye_like(G))).sum(-2)[..., None]
        return settled | every(inflation <= MAX_INFLATION)

    return lax.cond(settled.all(), lambda: settled, measure)


def _prior_factor(prior: Array, form: Form, solver: Solver) -> tuple[Array, Array]:
    if form == Form.DIAGONAL:
        return diagonal_matrix(jnp.sqrt(prior.real)).astype(prior.dtype), jnp.bool(True)
    if form == Form.TRIANGULAR:
        return prior, jnp.bool(True)
    P = gram(prior) if form == Form.FACTOR else prior
    L = solver.cholesky(hermitian(P))
    return L, is_symmetric(P) & every(diagonal(L) ** 2 > MIN_PRIOR_PIVOT * diagonal(P))
