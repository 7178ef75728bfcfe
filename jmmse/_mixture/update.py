"""The posterior of a mixture prior: update each component, and multiply its weight by its evidence."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    abs2,
    adjoint,
    anywhere,
    density_power,
    diagonal,
    every,
    finite,
    float_type,
    jit,
    log_density,
    matmul,
    over_batch,
    roundoff,
    safe_sqrt,
    total,
    vary_together,
    with_rank,
)
from .._covariance import Covariance, Factor
from .._gaussian import Gaussian, as_cholesky, finite_part, root
from .._info import Info
from .._observations import Observations
from .._solver import (
    AGREEMENT_ROUNDINGS,
    Form,
    Problem,
    Solution,
    Status,
    first_fault,
    observed,
    solve,
    whiten_dense_noise,
)
from .mixture import Mixture, normalise


@partial(jit, static_argnames="implementation")
def mixture_posterior(prior: Mixture, seen: Observations, implementation: str | None) -> tuple[Mixture, Info, Array]:
    """The posterior, its `Info`, and whether no problem failed."""
    p = for_each_component(prior, seen)
    exact = jnp.bool(False) if p.noise_form == Form.DENSE else anywhere(observed(p) & (p.noise == 0))
    needs_solver = exact | anywhere(_has_spread(p.prior, p.slack) > 0)
    each = lax.cond(needs_solver, partial(solve, implementation=implementation), _at_points, p)
    status, log_evidence = each.status[..., 0, 0], each.log_evidence[..., 0, 0]

    log_prior, _, valid = normalise(prior._log_weights.astype(log_evidence.dtype))
    # An exact observation that contradicts a component only rules that component out.
    live = (log_prior > -jnp.inf) & (status != Status.CONTRADICTORY)
    fault = jnp.where(live, status, Status.OK).max(-1, keepdims=True)
    if p.noise_form == Form.DIAGONAL and p.prior.shape[-3] > 1 and p.prior.size:
        live = lax.cond(exact, lambda: _narrowest(p, prior.components._cov, live, implementation), lambda: live)
    log_weights, log_sum, possible = normalise(jnp.where(live & (status == 0), log_prior + log_evidence, -jnp.inf))
    outcome = first_fault(
        (~valid, Status.INVALID_PRIOR),
        (fault != 0, fault),
        (~live.any(-1, keepdims=True), Status.CONTRADICTORY),
        (~possible, Status.OVERFLOW),
    )

    failed = outcome != 0
    log_weights, log_sum = (jnp.where(failed, jnp.nan, a) for a in (log_weights, log_sum))
    post = Mixture._from_fields(log_weights, _components(each, p, failed[..., None, None]))
    return post, Info(log_sum[..., 0], outcome[..., 0]), ~failed.any()


def for_each_component(prior: Mixture, seen: Observations) -> Problem:
    """The batch with one more axis, the last, along which only the prior varies."""
    dtype = float_type(seen.H, seen.y, *jax.tree.leaves((prior, seen.noise)))
    p = seen._replace(H=jnp.asarray(seen.H, dtype)).problem(prior.components)
    p = p.replace(**jax.tree.map(lambda a: a[..., None, :, :], dict(H=p.H, y=p.y, noise=p.noise, mask=p.mask)))
    return vary_together(jax.tree.map(lambda a: with_rank(a, len(p.batch) + 2), p))


@jax.custom_jvp
def _has_spread(cov: Array, slack: Array | None) -> Array:
    """Positive where a covariance is not zero, or is being differentiated: points would drop that derivative."""
    return jnp.abs(cov)


@_has_spread.defjvp
def _has_spread_jvp(primals: tuple[Array, Any], _: Any) -> tuple[Array, Array]:
    return jnp.ones_like(primals[0].real), jnp.zeros_like(primals[0].real)


def _at_points(p: Problem) -> Solution:
    """The solution for priors of zero covariance and no exact observation: only the likelihood is to be found."""
    n, dtype = p.H.shape[-1], p.H.dtype
    zero = over_batch(jnp.zeros((n, n), dtype), p.model)
    p, log_scale = whiten_dense_noise(p) if p.noise_form == Form.DENSE else (p, 0.0)
    seen = observed(p)
    H, y, sd = jnp.where(seen, p.H, 0), jnp.where(seen, p.y, 0), safe_sqrt(jnp.where(seen, p.noise, 1))
    status = first_fault(
        (~every(p.prior == 0) | ~every(jnp.isfinite(p.mean)), Status.INVALID_PRIOR),
        (~every(sd > 0), Status.INVALID_NOISE),
        (~every(jnp.isfinite(H)), Status.INVALID_H),
        (~every(jnp.isfinite(y)), Status.INVALID_Y),
    )
    sd = jnp.where(sd > 0, sd, 1)
    misfit = total(abs2((finite(y) - matmul(finite(H), finite(p.mean))) * (1 / sd)))
    log_evidence = log_density(misfit, total(jnp.log(sd)), total(seen), density_power(dtype)) + log_scale
    return Solution(over_batch(p.mean, [status]), zero, zero, over_batch(log_evidence, [status]), status)


def _narrowest(p: Problem, cov: Covariance, live: Array, implementation: str | None) -> Array:
    """Of the live components, those that confine the exact observations to the fewest dimensions.

    Beside them, the others give what was seen no probability at all.
    """
    (p, cov), n, dtype = lax.stop_gradient((p, cov)), p.H.shape[-1], p.H.dtype
    exact_rows = jnp.where(observed(p) & (p.noise == 0), p.H, 0)
    reach = root(finite_part(cov, n), n, dtype, exact_rows, implementation).F
    size = jnp.abs(reach).max(-1, keepdims=True, initial=0)
    reach = adjoint(reach / jnp.where(size > 0, size, 1))
    factored = as_cholesky(Factor._from_fields(reach), reach.shape[-2], dtype, implementation)
    is_pivot = diagonal(factored.factor) > AGREEMENT_ROUNDINGS * roundoff(dtype) * jnp.sqrt(diagonal(factored.matrix))
    rank = is_pivot.sum((-2, -1))
    return live & (rank == jnp.where(live, rank, reach.shape[-2]).min(-1, keepdims=True))


def _components(each: Solution, p: Problem, failed: Array) -> Gaussian:
    """The updated components. One that is ruled out stays a valid Gaussian, at its prior mean."""
    mean = jnp.where(failed, jnp.nan, jnp.where(each.status == 0, each.mean, p.mean))
    factor, cov = finite(each.factor), finite(each.cov)
    if cov.shape[:-2] == mean.shape[:-2]:
        factor, cov = (jnp.where(failed, jnp.nan, a) for a in (factor, cov))
    return Gaussian._from_solution(each._replace(mean=mean, factor=factor, cov=cov))
