"""The weights of points, which are components of zero covariance. There is nothing to solve.

They are found in float64: an outlier that no point explains would swamp the differences between their χ² in float32.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Output,
    Outputs,
    Results,
    abs2,
    batch_of,
    density_power,
    every,
    finite,
    first_largest,
    in_float64,
    log_density,
    matmul,
    operands,
    pick,
    total,
)
from .._solver import AGREEMENT_ROUNDINGS, IMPLAUSIBLE_CHI2, Noise, Problem, Status, first_fault, observed_noise
from .weights import MAX_WEIGHT_ERROR, Reweighted, is_live, reweight

# Temporaries for each row of each point.
BYTES_PER_ROW = 32


def reweight_points(p: Problem, log_prior: Array) -> Reweighted:
    """`p` has the K points as the columns of its mean, (n, K), and `log_prior` is (1, K)."""
    p, log_prior = operands((p.marked(), log_prior))
    batch, (m, _), K = batch_of([*jax.tree.leaves(p), log_prior]), p.H.shape[-2:], log_prior.shape[-1]
    outputs = (
        Output.over("log_weights", batch, (1, K), log_prior.dtype),
        *(Output.over(name, batch, (1, 1), log_prior.dtype) for name in ("log_evidence", "chi2", "dof")),
        Output.over("status", batch, (1, 1), jnp.int32),
    )
    results = in_float64(_reweight, (p, log_prior), outputs, BYTES_PER_ROW * (m + 1) * K)
    return Reweighted(**{name: a[..., 0, :] for name, a in results.items()})


def _reweight(args: tuple[Problem, Array], _: Outputs) -> Results:
    p, log_prior = args
    noise, u, power = Noise.of(p), p.input_roundoff, density_power(p.H.dtype)
    H, y, variances = noise.masked(p.H), noise.masked(p.y), lax.stop_gradient(noise.sd) ** 2
    exact = variances == 0
    if noise.factor is None:
        noise = noise._replace(sd=jnp.sqrt(jnp.where(variances > 0, observed_noise(p), 1)))
    predicted = matmul(finite(H), finite(p.mean))
    terms = lax.stop_gradient(jnp.abs(finite(y)) + matmul(jnp.abs(finite(H)), jnp.abs(finite(p.mean))))

    white_y, white_predicted = (jnp.where(exact, 0, noise.whiten(a)) for a in (finite(y), predicted))
    chi2 = abs2(white_y - white_predicted).sum(-2, keepdims=True)
    dof = total(noise.observed & ~exact).astype(chi2.dtype)
    log_evidence = log_density(chi2, noise.log_sd, dof, power)

    def contradicted() -> Array:
        return (exact & (jnp.abs(y - predicted) > AGREEMENT_ROUNDINGS * u * terms)).any(-2, keepdims=True)

    status = first_fault(
        (~jnp.isfinite(p.mean).all(-2, keepdims=True), Status.INVALID_PRIOR),
        (~noise.valid, Status.INVALID_NOISE),
        (~every(jnp.isfinite(H)), Status.INVALID_H),
        (~every(jnp.isfinite(y)), Status.INVALID_Y),
        (~every(variances < p.limits.max / 2), Status.OVERFLOW),
        (~every(exact | (variances > 2 * p.limits.tiny)), Status.UNDERFLOW),
        (lax.cond(exact.any(), contradicted, lambda: jnp.zeros_like(chi2, bool)), Status.CONTRADICTORY),
    )
    live = is_live(log_prior, status)
    fits = lax.stop_gradient(jnp.where(live, chi2, jnp.inf))

    def errors() -> Array:
        """(y - a)² - (y - b)² = (b - a)(2y - a - b), and rounding y, or H at either point, changes both factors."""
        best = first_largest(-fits.mT)
        reference = pick(best, white_predicted.mT).mT
        apart, sizes = jnp.abs(reference - white_predicted), terms / noise.sd
        of_H = jnp.where(apart == 0, 0, sizes - jnp.abs(white_y) * (noise.factor is None))
        shifts = apart * sizes + 2 * jnp.abs(white_y - reference) * jnp.abs(of_H)
        return lax.stop_gradient(2 * power * u * shifts.sum(-2, keepdims=True))

    # A point that keeps any weight has a residual within a few standard deviations of the best one's.
    reach = u * jnp.sqrt(total(abs2(white_y))) * (jnp.sqrt(finite(fits.min(-1, keepdims=True))) + IMPLAUSIBLE_CHI2**0.5)
    error = lax.cond((lax.stop_gradient(reach) > MAX_WEIGHT_ERROR).any(), errors, lambda: jnp.zeros_like(fits))
    log_evidence = jnp.where(chi2 < p.limits.max, log_evidence, -jnp.inf)
    return reweight(log_prior, live, log_evidence, error, status, chi2, dof)._asdict()
