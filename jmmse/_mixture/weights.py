"""The weights of a mixture's components. The last axis counts components."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._base import adjoint, diagonal, finite, matmul, norms, ratio_or_zero, roundoff
from .._covariance import Covariance, Factor
from .._gaussian import as_cholesky, finite_part, for_solver, root
from .._info import Info
from .._solver import ARITHMETIC_ROUNDINGS, MAX_MEAN_SHIFT, Form, Status, first_fault, flat_slopes

# If float32 may leave the log weights further off than this, their errors are worked out.
MAX_WEIGHT_ERROR = 0.01


def normalise(log_weights: Array) -> tuple[Array, Array, Array]:
    """Log weights that sum to 1, the log of their old sum, and whether it exists. If not, they are made equal."""
    # Shifting first keeps the sum at 1 when the weights are far from 0 and rounding is coarse there.
    shifted, peak, valid = below_peak(log_weights)
    log_sum = jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
    return shifted - log_sum, peak + log_sum, valid


def below_peak(log_weights: Array) -> tuple[Array, Array, Array]:
    """The log weights less the largest, that one, and whether it is finite and none is NaN. If not, they are all 0."""
    fixed = lax.stop_gradient(log_weights)
    peak = fixed.max(-1, keepdims=True)
    valid = jnp.isfinite(peak) & ~jnp.isnan(fixed.sum(-1, keepdims=True))
    return jnp.where(valid, log_weights - finite(peak), 0), finite(peak), valid


class Reweighted(NamedTuple):
    """Each is NaN where the status is not OK. All but the first have a last axis of size 1."""

    log_weights: Array
    log_evidence: Array
    status: Array
    chi2: Array  # this and the next are the components' averages, by their new weights
    dof: Array

    def info(self, is_complex: bool) -> Info:
        return Info(self.log_evidence[..., 0], self.status[..., 0], self.chi2[..., 0], self.dof[..., 0], is_complex)


def is_live(log_prior: Array, status: Array) -> Array:
    """An exact observation that contradicts a component only rules that component out."""
    return (log_prior > -jnp.inf) & (status != Status.CONTRADICTORY)


def narrowest(cov: Covariance, exact_rows: Array, live: Array, implementation: str | None) -> Array:
    """Of the live components, those under which the exact observations could vary in the fewest dimensions.

    Beside them, the others give what was seen no probability at all.
    """
    (cov, exact_rows), n, dtype = (
        lax.stop_gradient((for_solver(cov), exact_rows)),
        exact_rows.shape[-1],
        exact_rows.dtype,
    )
    if cov._form == Form.TRIANGULAR:
        exact_rows += matmul(exact_rows, flat_slopes(cov._array, cov._form))
    reach = root(finite_part(cov, n), n, dtype, exact_rows, implementation).F
    reach = adjoint(ratio_or_zero(reach, jnp.abs(reach).max(-1, keepdims=True, initial=0)))
    F = as_cholesky(Factor._from_fields(reach), reach.shape[-2], dtype, implementation).factor
    # The product with H was rounded in each of its n terms, and so was the factor of each component.
    is_pivot = diagonal(F) > ARITHMETIC_ROUNDINGS * n * roundoff(dtype) * norms(F)
    rank = is_pivot.sum((-2, -1))
    return live & (rank == jnp.where(live, rank, reach.shape[-2]).min(-1, keepdims=True))


def reweight(
    log_prior: Array, live: Array, log_evidence: Array, error: Array, status: Array, chi2: Array, dof: Array
) -> Reweighted:
    """Bayes' rule. `error` is how far rounding the inputs could move each log evidence from the likeliest's."""
    log_prior, _, valid = normalise(log_prior)
    fault = jnp.where(live, status, Status.OK).max(-1, keepdims=True)
    log_weights, log_sum, possible = normalise(jnp.where(live & (status == 0), log_prior + log_evidence, -jnp.inf))
    # To move a share of the weight between components moves the mean by about its root, in standard deviations.
    heaviest = jnp.exp(jnp.minimum(lax.stop_gradient(log_weights) + error, 0))
    moved = (heaviest * jnp.minimum(error, 1) ** 2).sum(-1, keepdims=True)
    outcome = first_fault(
        (~valid, Status.INVALID_PRIOR),
        (fault != 0, fault),
        (~live.any(-1, keepdims=True), Status.CONTRADICTORY),
        (~possible, Status.OVERFLOW),
        (moved > MAX_MEAN_SHIFT**2, Status.IMPRECISE_Y),
    )

    def average(a: Array) -> Array:
        weights = jnp.exp(log_weights)
        return (weights * jnp.where(weights > 0, a, 0)).sum(-1, keepdims=True)

    def or_nan(a: Array) -> Array:
        return jnp.where(outcome == 0, a, jnp.nan)

    most = finite(dof).max(-1, keepdims=True)  # so that a count which all share stays whole
    return Reweighted(
        or_nan(log_weights), or_nan(log_sum), outcome, or_nan(average(chi2)), or_nan(most - average(most - dof))
    )
