"""The solve at σ = 1, for data whose σ may be far from that."""

import jax.numpy as jnp
from jax import Array, lax

from .._base import Results, density_power, diagonal, ratio_or_zero
from .._solver import (
    MAX_INFLATION,
    PREFER_KERNEL,
    Form,
    Problem,
    Solution,
    Status,
    fall_back,
    observed,
    row_terms,
    solve,
)


def is_of_scale(status: Array) -> Array:
    """Whether this is a refusal that data can earn by being large beside their noise."""
    refusals = Status.OVERFLOW, Status.ILL_CONDITIONED, Status.IMPRECISE_Y, Status.IMPRECISE_COVARIANCE
    return jnp.stack([status == refusal for refusal in refusals]).any(0)


def at_any_scale(p: Problem, first: Solution, implementation: str | None) -> tuple[Solution, Array]:
    """From the `first` solution: the solution, and the unit of y in which its χ² and evidence were found.

    The solver weighs rounding against a noise of σ = 1, and refuses too much if σ is larger. Such a problem is solved
    again in a unit that σ cannot exceed by much. To rescale every y would cost more than the solve.
    """
    usual = first.as_results() | {"unit": jnp.ones_like(first.chi2)}
    retry = is_of_scale(first.status)
    found = fall_back(usual, retry, _rescaled, p, retry, implementation=implementation or PREFER_KERNEL)
    unit = lax.stop_gradient(found.pop("unit"))
    return Solution(**found), unit


def _rescaled(p: Problem, retry: Array, implementation: str) -> Results:
    fixed = lax.stop_gradient(p)
    largest = (row_terms(fixed, fixed.mean) * row_weights(fixed)).max(-2, keepdims=True, initial=0)
    power_of_two = lax.reduce_precision(largest / 2, p.limits.nexp, mantissa_bits=0)  # to divide by it is exact
    unit = jnp.where(retry & (largest > 2), power_of_two, 1)
    s = solve(p.replace(y=p.y / unit, mean=p.mean / unit), implementation)
    return s._replace(mean=s.mean * unit).as_results() | {"unit": unit}


def log_peak(p: Problem, s: Solution, implementation: str | None) -> Array:
    """The log evidence of a y that fits exactly, which depends on the model alone."""
    peak = s.log_evidence + density_power(p.H.dtype) * s.chi2
    # That sum loses as many digits as χ² exceeds its degrees of freedom by. Elsewhere too, two may go.
    lost = (s.status == 0) & (jnp.isnan(peak) | (s.chi2 > MAX_INFLATION * (s.dof + 1)))
    return fall_back({"peak": peak}, lost, _peak_of_model, p, implementation=implementation or PREFER_KERNEL)["peak"]


def _peak_of_model(p: Problem, implementation: str) -> Results:
    return {"peak": solve(p.without_data(), implementation).log_evidence}


def row_weights(p: Problem) -> Array:
    """One over the standard deviation of each row's noise, (m, 1), and 0 if the row is missing or exact."""
    return jnp.where(observed(p), ratio_or_zero(1.0, jnp.sqrt(noise_variances(p))), 0)


def noise_variances(p: Problem) -> Array:
    return p.noise if p.noise_form == Form.DIAGONAL else diagonal(p.noise)
