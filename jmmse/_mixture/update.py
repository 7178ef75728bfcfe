"""The posterior of a mixture prior: update each component, and multiply its weight by its evidence."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Output,
    Outputs,
    Results,
    abs2,
    adjoint,
    anywhere,
    density_power,
    diagonal,
    finite,
    first_largest,
    float_type,
    in_float64,
    jit,
    matmul,
    norms,
    operands,
    pick,
    ratio_or_zero,
    real_type,
    roundoff,
    total,
    with_rank,
)
from .._covariance import Covariance, Factor, Zero
from .._gaussian import Gaussian, as_cholesky, finite_part, for_solver, root
from .._info import Info
from .._observations import Observations
from .._solver import (
    ARITHMETIC_ROUNDINGS,
    MAX_INFLATION,
    PREFER_KERNEL,
    Form,
    Noise,
    Problem,
    Solution,
    Status,
    observed,
    solve,
)
from .mixture import Mixture
from .points import reweight_points
from .weights import MAX_WEIGHT_ERROR, Reweighted, is_live, reweight


@partial(jit, static_argnames="implementation")
def mixture_posterior(prior: Mixture, data: Observations, implementation: str | None) -> tuple[Mixture, Info, Array]:
    """The posterior, its `Info`, and whether no problem failed."""
    p, cov = for_each_component(prior, data), for_solver(prior._components._cov)
    log_prior = prior._log_weights.astype(real_type(p.H.dtype))
    if isinstance(cov, Zero):
        as_columns = jax.tree.map(lambda a: a[..., 0, :, :], p).replace(mean=p.mean[..., 0].mT)
        weights = reweight_points(as_columns, log_prior[..., None, :])
        components = Gaussian._from_fields(p.mean[..., 0], jax.tree.map(lambda a: with_rank(a, len(p.batch)), cov))
    else:
        each = solve(p, implementation)
        weights = _reweight_gaussians(p, cov, each, log_prior, implementation)
        components = _updated(each, p, weights.status[..., None, None] != 0)
    info = weights.info(jnp.iscomplexobj(p.H))
    return Mixture._from_fields(weights.log_weights, components), info, info.ok.all()


def for_each_component(prior: Mixture, data: Observations) -> Problem:
    """The batch with one more axis, the last, along which only the prior varies."""
    dtype = float_type(data.H, data.y, *jax.tree.leaves((prior, data.noise)))
    p = data._replace(H=jnp.asarray(data.H, dtype)).problem(prior._components)
    p = p.replace(**jax.tree.map(lambda a: a[..., None, :, :], dict(H=p.H, y=p.y, noise=p.noise, mask=p.mask)))
    return operands(p)


def _reweight_gaussians(
    p: Problem, cov: Covariance, each: Solution, log_prior: Array, implementation: str | None
) -> Reweighted:
    status, log_evidence, chi2 = (a[..., 0, 0] for a in (each.status, each.log_evidence, each.chi2))
    # A component whose evidence has no correct digit cannot be weighed.
    status = jnp.where((status == 0) & jnp.isnan(log_evidence), jnp.int32(Status.IMPRECISE_Y), status)
    live = is_live(log_prior, status)
    if p.noise_form == Form.DIAGONAL and p.prior.shape[-3] > 1 and p.prior.size:
        has_exact = anywhere(observed(p) & (p.noise == 0))
        live = lax.cond(has_exact, lambda: _narrowest(p, cov, live, implementation), lambda: live)

    # Work relative to the likeliest component, so that a large evidence that all share does not round the rest away.
    log_evidence = finite(log_evidence)
    best = first_largest(jnp.where(live & (status == 0), lax.stop_gradient(log_evidence), -jnp.inf)[..., None])
    common, misfit = (lax.stop_gradient(pick(best, finite(a)[..., None])[..., 0]) for a in (log_evidence, chi2))
    relative, fixed = log_evidence - common, lax.stop_gradient(p.marked().replace(slack=None))
    # The solver's χ² is off by its own rounding, and by that of y times the residual.
    size = total(ratio_or_zero(abs2(finite(fixed.y)), Noise.of(fixed).sd ** 2))[..., 0, 0]
    doubtful = p.input_roundoff * (jnp.sqrt(size * misfit) + MAX_INFLATION * misfit) > MAX_WEIGHT_ERROR

    def corrections() -> tuple[Array, Array]:
        outputs = tuple(Output.like(name, relative[..., None, None]) for name in ("relative", "error"))
        exact = in_float64(_Relative(implementation), (fixed, best[..., None]), outputs)
        correction = exact["relative"][..., 0, 0] - lax.stop_gradient(relative)
        return jnp.where(doubtful, finite(correction), 0), jnp.where(doubtful, finite(exact["error"][..., 0, 0]), 0)

    zero = jnp.zeros_like(lax.stop_gradient(relative))
    correction, error = lax.cond(anywhere(doubtful), corrections, lambda: (zero, zero))
    result = reweight(log_prior, live, relative + correction, error, status, chi2, each.dof[..., 0, 0])
    return result._replace(log_evidence=result.log_evidence + common)


@dataclasses.dataclass(frozen=True)
class _Relative:
    """Each log evidence less that of the best component, and how far rounding the rows could move that."""

    implementation: str | None

    def __call__(self, args: tuple[Problem, Array], _: Outputs) -> Results:
        p, best = args
        s = solve(p, self.implementation or PREFER_KERNEL, ["multiplier"])

        def less_best(a: Array) -> Array:
            return a - jnp.where(best, a, 0).sum(-3, keepdims=True)

        terms = finite(jnp.abs(p.y)) + matmul(finite(jnp.abs(p.H)), finite(jnp.abs(s.mean)))
        error = 2 * density_power(p.H.dtype) * p.input_roundoff * total(jnp.abs(less_best(s.multiplier)) * terms)
        return {"relative": less_best(s.log_evidence), "error": error}


def _narrowest(p: Problem, cov: Covariance, live: Array, implementation: str | None) -> Array:
    """Of the live components, those under which the exact observations could vary in the fewest dimensions.

    Beside them, the others give what was seen no probability at all.
    """
    (p, cov), n, dtype = lax.stop_gradient((p, cov)), p.H.shape[-1], p.H.dtype
    exact_rows = jnp.where(observed(p) & (p.noise == 0), p.H, 0)
    reach = root(finite_part(cov, n), n, dtype, exact_rows, implementation).F
    reach = adjoint(ratio_or_zero(reach, jnp.abs(reach).max(-1, keepdims=True, initial=0)))
    F = as_cholesky(Factor._from_fields(reach), reach.shape[-2], dtype, implementation).factor
    # The product with H was rounded in each of its n terms, and so was the factor of each component.
    is_pivot = diagonal(F) > ARITHMETIC_ROUNDINGS * n * roundoff(dtype) * norms(F)
    rank = is_pivot.sum((-2, -1))
    return live & (rank == jnp.where(live, rank, reach.shape[-2]).min(-1, keepdims=True))


def _updated(each: Solution, p: Problem, failed: Array) -> Gaussian:
    """The updated components. One that is ruled out stays a valid Gaussian, at its prior mean."""
    mean = jnp.where(failed, jnp.nan, jnp.where(each.status == 0, each.mean, p.mean))
    factor = finite(each.factor)
    if factor.shape[:-2] == mean.shape[:-2]:
        factor = jnp.where(failed, jnp.nan, factor)
    return Gaussian._from_solution(each._replace(mean=mean, factor=factor))
