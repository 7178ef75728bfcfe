"""Posterior moments from the prior density times the likelihood, by Laplace's method, which is exact for a Gaussian.

The solver only proposes coordinates, θ = centre + F t. In them the log of that product is -κ|b - At|², where A and b
stack the whitened rows of both densities. Its curvature AᴴA and its slope Aᴴb are computed here, from the inputs:

1. A right F has AᴴA = I. One that is far from that could hide an error along a direction that it barely spans,
   and is not trusted. One that is near is corrected, and the posterior covariance is then FFᴴ.
2. A right centre has Aᴴb = 0. From any other, Newton's step t = Aᴴb goes to the posterior mean.
3. The evidence is the product at that mean, times the posterior's volume.

Residuals are taken at the centre, so no large numbers are subtracted.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import (
    abs2,
    adjoint,
    cholesky,
    density_power,
    diagonal,
    every,
    eye_like,
    gram,
    log_density,
    matmul,
    norms,
    over_batch,
    roundoff,
    solve_lower,
    stack,
    total,
)
from .._solver import Form, Problem, solve
from . import bounds
from .bayes import likelihood, prior_density
from .rows import ROUNDINGS, Rows, column_max, positive_scale, whiten

# F is trusted while ‖AᴴA - I‖ is under this. It then has every standard deviation right to within about 15%.
MAX_CURVATURE_ERROR = 0.25
# The first step would be exact but for rounding, which narrow rows magnify. Each further one refines it.
NEWTON_STEPS = 3


class Moments(NamedTuple):
    """Of each component's posterior. The last batch axis counts components."""

    shift: Array  # (n, 1), the mean less the proposed centre
    var: Array  # (n, 1)
    log_evidence: Array  # (1, 1)
    shift_error: Array  # (n, 1), how far rounding could move the mean
    log_evidence_error: Array  # (1, 1)
    trusted: Array  # (1, 1)


def moments(p: Problem, centre: Array, claimed_sd: Array, implementation: str | None) -> Moments:
    """`centre` and `claimed_sd`, both (n, 1), are the means and standard deviations that the solver gave."""
    n, u = p.H.shape[-1], roundoff(p.H.dtype)
    densities = likelihood(p), prior_density(p)
    scale = positive_scale(claimed_sd, *densities)
    # Exact observations get widths that differ between components by one factor, which `_redundant` takes out.
    widest = scale.max(-3, keepdims=True)
    narrowing = column_max(scale / widest)
    data, prior = whiten(densities[0], centre, scale, narrowing * widest), whiten(densities[1], centre, scale, scale)

    # 1. The factor.
    proposed = _proposed_factor(data, prior, implementation)
    data, prior = _in_coordinates(proposed, data, prior)
    curvature = gram(adjoint(data.A)) + gram(adjoint(prior.A))
    trusted = total(abs2(curvature - eye_like(curvature))) <= MAX_CURVATURE_ERROR**2
    correction = adjoint(solve_lower(cholesky(curvature), eye_like(curvature)))
    data, prior = _in_coordinates(correction, data, prior)
    F = scale * matmul(proposed, correction)
    log_det_F = total(jnp.log(scale) + jnp.log(diagonal(proposed) * diagonal(correction)))
    # A claimed sd far too large would have widened rows that are not narrow. Rounding a dense prior explains some.
    trusted &= every(claimed_sd <= 2 * norms(F) + ROUNDINGS * u**0.5 * prior.density.marginal_sd)

    # 2. The mean.
    t = jnp.zeros_like(centre)
    for _ in range(NEWTON_STEPS):
        step = matmul(adjoint(data.A), data.b) + matmul(adjoint(prior.A), prior.b)
        data, prior = (r._replace(b=r.b - matmul(r.A, step)) for r in (data, prior))
        t += step

    # 3. The evidence.
    log_sd = bounds.log_sd(data) + bounds.log_sd(prior) - log_det_F - _redundant(data) * jnp.log(narrowing)
    count = total(data.weight > 0) + total(prior.weight > 0) - n
    log_evidence = log_density(bounds.misfit(data) + bounds.misfit(prior), log_sd, count, density_power(p.H.dtype))

    (from_data, in_likelihood), (from_prior, in_prior) = (bounds.from_residual(r, F, centre) for r in (data, prior))
    shift_error = from_data + from_prior + bounds.from_design(data, F, centre)
    shift, var = matmul(F, t), norms(F) ** 2
    # The solver is the more accurate, so its answer stands unless it is shown wrong. Widening adds variance.
    shift = jnp.where(jnp.abs(shift) <= shift_error, 0, shift)
    var = jnp.where(every(~data.widened) & every(~prior.widened), var, jnp.minimum(var, claimed_sd**2))
    return Moments(shift, var, log_evidence, shift_error, in_likelihood + in_prior, trusted)


def _proposed_factor(data: Rows, prior: Rows, implementation: str | None) -> Array:
    """The solver's triangular F with AF orthonormal: the posterior's factor for rows A and a flat prior."""
    A = stack(over_batch(data.A, [prior.A]), over_batch(prior.A, [data.A]))
    one, (y, mean) = jnp.ones((1, 1), A.real.dtype), (jnp.zeros((k, 1), A.dtype) for k in A.shape[-2:])
    flat = Problem(mean, jnp.inf * one, None, A, y, one, None, Form.DIAGONAL, Form.DIAGONAL)
    return solve(flat, implementation).factor


def _in_coordinates(F: Array, *densities: Rows) -> list[Rows]:
    """The rows as a function of t′, where t = F t′."""
    return [r._replace(A=matmul(r.A, F)) for r in densities]


def _redundant(data: Rows) -> Array:
    """How many exact observations only repeat what is known. The evidence of each is inverse to its width.

    A row's leverage ‖Aᵢ‖² is the share of a direction that it alone fixes.
    """
    return jnp.round(total(jnp.where(data.widened & (data.density.sd == 0), 1 - norms(data.A) ** 2, 0)))
