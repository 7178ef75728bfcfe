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
    anywhere,
    as_result_of,
    density_power,
    finite,
    first_largest,
    float_type,
    in_float64,
    jit,
    operands,
    over_batch,
    pick,
    ratio_or_zero,
    real_type,
    replace_seldom,
    total,
    with_rank,
)
from .._covariance import Covariance, Zero
from .._gaussian import Gaussian, is_penalty
from .._info import Info
from .._observations import Observations
from .._penalty import Posed, pose
from .._solver import (
    MAX_INFLATION,
    PREFER_KERNEL,
    Form,
    Noise,
    Problem,
    Solution,
    Status,
    chi2_error_of_rows,
    observed,
    row_terms,
    solve,
)
from .mixture import Mixture
from .points import reweight_points
from .weights import MAX_WEIGHT_ERROR, Reweighted, is_live, narrowest, reweight

# The temporaries of `_Relative`, for each row and each coordinate of each component.
BYTES_PER_ENTRY = 32


@partial(jit, static_argnames="implementation")
def mixture_posterior(prior: Mixture, data: Observations, implementation: str | None) -> tuple[Mixture, Info, Array]:
    """The posterior, its `Info`, and whether no problem failed."""
    p, cov = for_each_component(prior, data), prior._components._cov
    log_prior = prior._log_weights.astype(real_type(p.H.dtype))
    if isinstance(cov, Zero):
        as_columns = jax.tree.map(lambda a: a[..., 0, :, :], p).replace(mean=p.mean[..., 0].mT)
        weights = reweight_points(as_columns, log_prior[..., None, :])
        components = Gaussian._from_fields(p.mean[..., 0], jax.tree.map(lambda a: with_rank(a, len(p.batch)), cov))
    else:
        posed = pose(p, cov)
        each = posed.solve(implementation)
        weights = reweight_gaussians(posed, cov, each, log_prior, implementation)
        components = updated_components(each, p, weights.status[..., None, None] != 0)
    evidence = over_batch(weights.log_evidence[..., None, None], [p.mean, *p.model])  # once for each component
    weights = weights._replace(log_evidence=as_result_of((p, log_prior[..., None, None]), evidence)[..., :1, 0, 0])
    info = weights.info(jnp.iscomplexobj(p.H))
    return Mixture._from_fields(weights.log_weights, components), info, info.ok.all()


def for_each_component(prior: Mixture, data: Observations) -> Problem:
    """The batch with one more axis, the last, along which only the prior varies."""
    dtype = float_type(data.H, data.y, *jax.tree.leaves((prior, data.noise)))
    p = data._replace(H=jnp.asarray(data.H, dtype)).problem(prior._components)
    p = p.replace(**jax.tree.map(lambda a: a[..., None, :, :], dict(H=p.H, y=p.y, noise=p.noise, mask=p.mask)))
    return operands(p)


def reweight_gaussians(
    posed: Posed, cov: Covariance, each: Solution, log_prior: Array, implementation: str | None
) -> Reweighted:
    p, constant = posed.problem, lax.stop_gradient(posed.log_constant) + jnp.zeros((1, 1), each.chi2.dtype)
    status, log_evidence, chi2 = (a[..., 0, 0] for a in (each.status, each.log_evidence, each.chi2))
    # A component whose evidence has no correct digit cannot be weighed.
    at_fault = jnp.where(jnp.isnan(constant[..., 0, 0]), Status.IMPRECISE_COVARIANCE, Status.IMPRECISE_Y)
    status = jnp.where((status == 0) & jnp.isnan(log_evidence), at_fault.astype(jnp.int32), status)
    live = is_live(log_prior, status)
    if p.noise_form == Form.DIAGONAL and p.prior.shape[-3] > 1 and p.prior.size and not is_penalty(cov):
        is_exact = observed(p) & (p.noise == 0)
        live = lax.cond(
            anywhere(is_exact), lambda: narrowest(cov, jnp.where(is_exact, p.H, 0), live, implementation), lambda: live
        )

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
        bytes_each = BYTES_PER_ENTRY * sum(p.H.shape[-2:]) * relative.shape[-1]
        exact = in_float64(_Relative(implementation), (fixed, best[..., None], constant), outputs, bytes_each, whole=1)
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

    def __call__(self, args: tuple[Problem, Array, Array], _: Outputs) -> Results:
        p, best, constant = args
        s = solve(p, self.implementation or PREFER_KERNEL, ["multiplier"])

        def less_best(a: Array) -> Array:
            return a - jnp.where(best, a, 0).sum(-3, keepdims=True)

        chi2_error = chi2_error_of_rows(p.input_roundoff, less_best(s.multiplier), row_terms(p, s.mean))
        return {"relative": less_best(s.log_evidence + constant), "error": density_power(p.H.dtype) * chi2_error}


def updated_components(each: Solution, p: Problem, failed: Array) -> Gaussian:
    """The updated components. One that is ruled out stays a valid Gaussian, at its prior mean."""
    mean = replace_seldom(each.mean, (each.status != 0, p.mean), (failed, jnp.full((1, 1), jnp.nan, p.mean.dtype)))
    factor = finite(each.factor)
    if factor.shape[:-2] == mean.shape[:-2]:
        factor = jnp.where(failed, jnp.nan, factor)
    return Gaussian._from_solution(each._replace(mean=mean, factor=factor))
