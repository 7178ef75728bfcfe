"""A cheap bound on what rounding.py computes exactly. A problem that it does not clear stays pending. See bound.h.

In standard deviations, the mean moves by no more than the whitened rows do. With c_j the length of column j of the
whitened H, rounding changes those by u times the *offset* Σ c_j |θ_j| through H, and by as much through y. Each
standard deviation changes by u times the model's *amplification*, which also says how far residuals can pull the mean.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import abs2, every, finite, matmul, narrow_like, roundoff, total
from .inputs import Noise
from .model import Whitened, load
from .problem import Form, Pending, Problem, first_fault
from .thresholds import FAST_MARGIN, MAX_MEAN_SHIFT, MAX_SD_CHANGE


class Exposure(NamedTuple):
    """What a method knows of how rounding reaches a model's posterior."""

    sd: Array  # (n, 1), at least the posterior's standard deviations
    through_prior: Any  # (1, 1), by how many roundings those of the prior may change a standard deviation


def noise_inflation(model: Whitened) -> Any:
    """The sum of the noise's variance inflation factors, R_ii (R⁻¹)_ii. For diagonal noise, 1 will do."""
    return 1.0 if model.noise.factor is None else total(model.noise.sd**2 * model.noise.precision())


def inflation_by_data(model: Whitened) -> Array:
    """A bound on (|I - KH| spread / sd)², by how much the data magnify a change in the prior: see rounding.py."""
    return 1 + 4 * noise_inflation(model) * total((model.column_lengths * model.spread) ** 2)


def through_prior(form: Form, inflation: Array) -> Any:
    """For a prior that is used in this form. A factor keeps twice the digits of its matrix."""
    return {Form.DIAGONAL: 0.0, Form.DENSE: inflation}.get(form, 2 * jnp.sqrt(inflation))


def offset_of(lengths: Array, *means: Array) -> Array:
    """Σ lengths |θ| over the `means`, with a modulus that is within √2 and needs no square root."""
    parts = [part for mean in means for part in ([mean.real, mean.imag] if jnp.iscomplexobj(mean) else [mean])]
    return total(narrow_like(lengths, means[0]) * sum(map(jnp.abs, parts)))


def verdict(p: Problem, model: Whitened, exposure: Exposure, offset: Array, chi2: Array, error: Any) -> Array:
    """OK or `Pending`. The arithmetic may miss the mean by `error` roundings of a standard deviation."""
    sd_change, shift = _changes(p, model, exposure, offset * _margin(p.headroom), jnp.sqrt(chi2))
    shift += FAST_MARGIN * roundoff(p.H.dtype) * error
    trusted = model.usable & (sd_change <= MAX_SD_CHANGE)
    return first_fault((~trusted, Pending.MODEL), (~(shift <= 2 * MAX_MEAN_SHIFT), Pending.DATA))


def _changes(p: Problem, model: Whitened, exposure: Exposure, offset: Array, misfit: Array) -> tuple[Array, Array]:
    """The most that rounding changes a standard deviation, as a share, and the mean, in standard deviations."""
    u, noise_gain = p.input_roundoff, jnp.sqrt(noise_inflation(model))
    amplification = noise_gain * total(model.column_lengths * exposure.sd) + exposure.through_prior + noise_gain**2
    sd_change = u * amplification * _margin(model.headroom)
    return sd_change, 2 * u * narrow_like(noise_gain, p.H) * offset + narrow_like(sd_change, p.H) * misfit


def largest_shift(p: Problem, lengths: Array, sd: Array, offset: Array, misfit: Array) -> Array:
    """How far rounding could move a solve's mean, where `lengths` bound those of the whitened columns."""
    # A mask can only lower the noise's inflation, and would unshare its matrix.
    model = load(p.replace(mask=None))._replace(column_lengths=lengths, headroom=jnp.inf)
    shift = _changes(p, model, Exposure(sd, through_prior(p.prior_form, inflation_by_data(model))), offset, misfit)[1]
    return jnp.where(model.noise.valid if p.noise_form == Form.DENSE else every(p.noise != 0), shift, jnp.inf)


class GainBound(NamedTuple):
    """The bound for a mean μ + K e, where the gain K comes from a solve. It is in roundings, and linear in the data."""

    weights: Array  # (m, 1), which whiten e. They are 0 on a row that is not observed, and 1 if no bound holds.
    lengths: Array  # (n, 1), for the offset
    amplification: Array  # (1, 1), of the length of the whitened e

    @classmethod
    def of(cls, p: Problem, var: Array, precision_error: Array | None) -> "GainBound":
        """`var` are the solve's variances. It has judged its own arithmetic, and a dense precision's part in them."""
        model, sd, u = load(p)._replace(headroom=jnp.inf), jnp.sqrt(var), p.input_roundoff
        form = Form.DIAGONAL if p.prior_form == Form.DIAGONAL else Form.DENSE
        exposure = Exposure(sd, through_prior(form, inflation_by_data(model)))
        sd_change, lengths = _changes(p, model, exposure, model.column_lengths * FAST_MARGIN, jnp.zeros(()))
        lengths += 0 if precision_error is None else 2 * matmul(precision_error, sd)
        amplification = (sd_change / u + FAST_MARGIN) * jnp.sqrt(noise_inflation(model))
        is_usable = model.usable & every(jnp.isfinite(lengths / u + amplification))
        weights = model.noise.masked(jnp.where(is_usable, 1 / model.noise.sd, 1))
        return cls(weights, jnp.where(is_usable, lengths / u, 0), jnp.where(is_usable, amplification, p.limits.max))

    def holds(self, u: float, signal: Array, offset: Array) -> Array:
        """For the squared length of the whitened e. The least misfit keeps the standard deviations right too."""
        misfit = jnp.maximum(jnp.sqrt(signal), 2 * MAX_MEAN_SHIFT / MAX_SD_CHANGE)
        return u * offset + u * self.amplification * misfit <= 2 * MAX_MEAN_SHIFT


def clearly_survives_precision_error(error: Array, var: Array, distance: Array) -> Array:
    """As in rounding.py, with sd_i sd_j for each |C_ij|, which takes no n³. A problem that has failed passes."""
    sd = jnp.sqrt(var)
    reach = matmul(error, sd)
    return ~((total(reach * distance) > MAX_MEAN_SHIFT) | (total(reach * sd) > 2 * MAX_SD_CHANGE))


def row_terms(p: Problem, mean: Array) -> Array:
    """|y| + |H| |θ| at this `mean`, (m, 1): the size of what rounds in each row. What is not finite counts as 0."""
    return finite(jnp.abs(p.y)) + matmul(finite(jnp.abs(p.H)), finite(jnp.abs(mean)))


def is_precise_enough(p: Problem, terms: Array) -> Array:
    """Whether rounding these `terms` of each noisy row is harmless, for a route that hides them from the solve."""
    noise = Noise.of(p)
    return total(finite(noise.precision()) * abs2(p.input_roundoff * noise.masked(terms))) <= MAX_MEAN_SHIFT**2


def _margin(headroom: float) -> float:
    return FAST_MARGIN if headroom == 1 else 1
