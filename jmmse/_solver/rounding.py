"""The one question behind a refusal: how far could rounding the inputs move the answer?

With K the gain, J = I - KH, λ = S⁻¹(y - Hμ), β = Hᴴλ, θ the posterior mean and C its covariance,

    δθ = K(δy - δH θ - δR λ) + J δP β + C δHᴴλ,
    δC = K δR Kᴴ + J δP Jᴴ - K δH C - (K δH C)ᴴ.

Each entry of δy, δH and a factor's change is bounded by u times the entry. Those of δP and δR are bounded by u times
their two standard deviations, which for a diagonal matrix is harmless. The prior mean's own rounding is allowed.

One term of second order matters. Rounding turns each row of H a little, and it then *leaks* information about a
direction that it should not see.

Exact rows are rounded like any others, but they may leave a coordinate no standard deviation to measure against:
see `Rounding._allowance`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._base import abs2, batch_of, diagonal, every, matmul, norms, ratio_or_zero, row_products, total
from .inputs import Noise, split_prior
from .problem import Form, Problem, Status, first_fault
from .thresholds import AGREEMENT_ROUNDINGS, MAX_INFLATION, MAX_MEAN_SHIFT, MAX_SD_CHANGE


class Response(NamedTuple):
    """How the posterior of a model responds to its inputs."""

    sd: Array  # (n, 1), the posterior's
    gain: Array  # K, (n, m)
    precision: Array  # (m, 1), the diagonal of S⁻¹
    # The rest is for a prior that is not diagonal.
    prior_gain: Any = None  # J, (n, n). This and β leave out the null rows of a dense prior that are exact.
    prior_precision: Any = None  # (n, 1), at least the diagonal of HᴴS⁻¹H
    factor_gain: Any = None  # J L, for a prior factor L
    dropped_variance: Any = None  # (n, 1), the diagonal of J δP Jᴴ, for the δP that was dropped from a dense prior


class Pull(NamedTuple):
    """How hard one set of data pulls on each row."""

    mean: Array  # θ, (n, 1)
    chi2: Array
    multiplier: Array  # λ, (m, 1)
    prior_multiplier: Any = None  # β, (n, 1)
    factor_multiplier: Any = None  # Lᴴβ, for a prior factor L
    dropped_shift: Any = None  # J δP β, for the δP that was dropped from a dense prior
    dropped_chi2: Any = None  # βᴴ δP β


class RoundedMatrix(NamedTuple):
    """The terms in δP or δR of a dense covariance, were there no cancellation."""

    u: float
    sd: Array  # its own standard deviations
    reach: Array  # (n, 1), |gain| sd, where the gain is J or K

    @property
    def variance_change(self) -> Array:
        return self.u * self.reach**2

    def shift(self, multiplier: Array) -> Array:
        """Of the mean, for the multiplier β or λ."""
        return self.u * self.reach * total(self.sd * jnp.abs(multiplier))

    def chi2_error(self, multiplier: Array) -> Array:
        return self.u * total(self.sd * jnp.abs(multiplier)) ** 2

    def log_det_error(self, precision: Array) -> Array:
        return self.u * total(self.sd**2 * precision)


def chi2_error_of_rows(u: float, multiplier: Array, terms: Array) -> Array:
    """To first order, where `terms` are |y| + |H| |θ|."""
    return 2 * u * total(jnp.abs(multiplier) * terms)


def keeps_mean(shift: Array, sd: Array) -> Array:
    """Whether a coordinate's mean may be off by `shift` under status OK."""
    return shift <= MAX_MEAN_SHIFT * sd


def keeps_variance(change: Array, sd: Array) -> Array:
    """Likewise for its variance."""
    return change <= 2 * MAX_SD_CHANGE * sd**2


def survives_precision_error(error: Array, cov: Array, distance: Array) -> Array:
    """If a prior precision Λ is off by up to `error`, δθ = C δΛ (μ - θ) and δC = -C δΛ C. `distance` is |θ - μ|."""
    reach, sd = matmul(jnp.abs(cov), error), jnp.sqrt(diagonal(cov))
    return every(keeps_mean(matmul(reach, distance), sd) & keeps_variance(row_products(reach, jnp.abs(cov)), sd))


class Rounding:
    """The answer to the question for a model, and then for each set of data.

    Attributes:
        status: Of the model.
    """

    def __init__(self, p: Problem, noise: Noise, response: Response) -> None:
        self.p, self.noise, self.response, self.u = p, noise, response, p.input_roundoff
        self.H, self.K, self.exact = jnp.abs(noise.masked(p.H)), jnp.abs(response.gain), noise.sd == 0
        self.exact_share = p.input_roundoff ** (1 / 3)
        flat, self.prior = split_prior(p)
        self.spread = jnp.where(flat, 0, prior_spread(self.prior, p.prior_form))
        sd, u = response.sd, self.u

        # A row's terms vary by this much across the posterior, and rounding changes it by u times that.
        self.row_spread = matmul(self.H, sd)
        tilt = matmul(self.K, u * self.row_spread)
        leak = total(response.precision * (u * self.row_spread) ** 2)
        self.is_known = sd == 0
        is_set_by_noise = abs2(self.K * noise.sd.mT).sum(-1, keepdims=True) > MAX_SD_CHANGE * sd**2
        self.may_die = ~every(~self.exact) & ~is_set_by_noise
        rows_hold = tilt <= self._allowance(MAX_SD_CHANGE, self._exact_scale(self.row_spread), 0.0)

        self.variance_change: Any = 0.0
        if noise.factor is not None:
            self.dense_noise = RoundedMatrix(u, noise.sd, matmul(self.K, noise.sd))
            self.variance_change += self.dense_noise.variance_change
        if p.prior_form == Form.DENSE:
            self.dense_prior = RoundedMatrix(u, self.spread, matmul(jnp.abs(response.prior_gain), self.spread))
            self.variance_change += self.dense_prior.variance_change + jnp.abs(response.dropped_variance)
        elif p.prior_form != Form.DIAGONAL:
            self.prior_reach = matmul(jnp.abs(response.prior_gain), jnp.abs(self.prior))
            overlap = (self.prior_reach * jnp.abs(response.factor_gain)).sum(-1, keepdims=True)
            # Beside exact rows a variance may die away, and need then only be right to a few roundings of the prior's.
            excused = jnp.where(every(~self.exact), 0, AGREEMENT_ROUNDINGS * u * self.spread * sd)
            self.variance_change += 2 * jnp.maximum(u * overlap - excused, 0)
        covariances_hold = self.is_known | keeps_variance(self.variance_change, sd)
        if p.prior_form == Form.DENSE:
            # A coordinate may be known only up to the prior's rounding. The gain must not amplify that, as it does in
            # extrapolating a smooth kernel, and no noisy row must see it.
            covariances_hold &= ~self.is_known | (self.variance_change <= MAX_INFLATION * u * self.spread**2)
            unresolved = matmul(self.H, jnp.sqrt(jnp.where(self.is_known, self.variance_change, 0)))
            covariances_hold &= total(jnp.where(self.exact, 0, response.precision * unresolved**2)) <= 2 * MAX_SD_CHANGE

        self.status = first_fault(
            (~every(rows_hold) | ~(leak <= 2 * MAX_SD_CHANGE), Status.ILL_CONDITIONED),
            (~every(covariances_hold), Status.IMPRECISE_COVARIANCE),
            # A variance that merely dies away may pass below the type's range, but not one that noise sets.
            (~every((sd**2 >= p.limits.tiny) | ~is_set_by_noise | self.is_known), Status.UNDERFLOW),
        )

    def of_data(self, pull: Pull) -> tuple[Array, Array, Array]:
        """The status that rounding gives these data, and bounds on the errors of χ² and of -log evidence / κ."""
        p, r, u = self.p, self.response, self.u
        y, multiplier = jnp.abs(self.noise.masked(p.y)), jnp.abs(pull.multiplier)
        terms = y + matmul(self.H, jnp.abs(pull.mean))
        row_shift = matmul(self.K, u * terms) + r.sd * u * total(multiplier * self.row_spread)  # the second is C δHᴴλ
        chi2_error = chi2_error_of_rows(u, multiplier, terms) + total(r.precision * (u * terms) ** 2)
        log_det_error = 2 * u * total(self.K * self.H.mT)

        covariance_shift: Any = 0.0
        if self.noise.factor is not None:
            covariance_shift += self.dense_noise.shift(multiplier)
            chi2_error += self.dense_noise.chi2_error(multiplier)
            log_det_error += self.dense_noise.log_det_error(r.precision)
        if p.prior_form == Form.DENSE:
            covariance_shift += self.dense_prior.shift(pull.prior_multiplier) + jnp.abs(pull.dropped_shift)
            chi2_error += self.dense_prior.chi2_error(pull.prior_multiplier) + jnp.abs(pull.dropped_chi2)
            log_det_error += self.dense_prior.log_det_error(r.prior_precision)
        elif p.prior_form != Form.DIAGONAL:
            # δP = δL Lᴴ + L δLᴴ, column by column, since a short column is rounded by little.
            factor_pull = jnp.abs(pull.factor_multiplier)
            column_pull = matmul(jnp.abs(self.prior).mT, jnp.abs(pull.prior_multiplier))
            covariance_shift += u * (
                matmul(self.prior_reach, factor_pull) + matmul(jnp.abs(r.factor_gain), column_pull)
            )
            chi2_error += 2 * u * total(column_pull * factor_pull)
            log_det_error += u**2 * total(self.spread**2 * r.prior_precision)

        scale = self._exact_scale(terms + self.row_spread)
        allowance = self._allowance(MAX_MEAN_SHIFT, scale, jnp.abs(pull.mean))
        rows_hold, all_holds = row_shift <= allowance, row_shift + covariance_shift <= allowance
        all_holds &= ~self.is_known | (self.variance_change <= u**0.5 * scale**2)
        # Where y is the sum of terms of its own size, those round as it does. Larger terms are an offset in H.
        y_dominates = every(rows_hold | (~self.is_known & (matmul(self.K, terms) <= 8 * matmul(self.K, y))))
        status = first_fault(
            (~every(rows_hold), jnp.where(y_dominates, Status.IMPRECISE_Y, Status.ILL_CONDITIONED)),
            (~every(all_holds), Status.IMPRECISE_COVARIANCE),
        )
        return status, chi2_error, chi2_error + log_det_error

    def _allowance(self, share: float, scale: Array, size: Array | float) -> Array:
        """How far each coordinate may move: by `share` of its standard deviation, unless exact rows leave it none.

        One that they determine must keep a third of its digits, at the `scale` of their terms. Where the variance has
        only died away, it may move by a few roundings of its own `size`. In a chain of updates, whose priors are
        factors, that may be the rounding of the data too, if it leaves a third of the digits of the prior's spread.
        """
        least = AGREEMENT_ROUNDINGS * self.u * size
        if self.p.prior_form in (Form.FACTOR, Form.TRIANGULAR):
            of_data = MAX_INFLATION * self.u * (scale + size)
            least = jnp.maximum(least, jnp.minimum(of_data, self.exact_share * self.spread))
        allowed = jnp.maximum(share * self.response.sd, jnp.where(self.may_die, least, 0))
        return jnp.where(self.is_known, self.exact_share * scale, allowed)

    def _exact_scale(self, terms: Array) -> Array:
        """How large each coordinate would have to be to make up the `terms` of an exact row, (n, 1).

        One that is not in the row is as many of its prior standard deviations as the row's terms are of theirs.
        """
        coefficient = jnp.where(self.H > 0, self.H, ratio_or_zero(matmul(self.H, self.spread), self.spread.mT))
        scale = _largest_ratios(jnp.where(self.exact, terms, 0), coefficient)
        return jnp.maximum(scale, jnp.where(self.is_known, self.u / self.exact_share * self.spread, 0))


def _largest_ratios(column: Array, matrix: Array) -> Array:
    """Of `column` to each column of `matrix`, (n, 1). If problems share the matrix, XLA would give each a copy."""
    m = matrix.shape[-2]
    if batch_of([column, matrix]) == matrix.shape[:-2] or m == 0:
        return ratio_or_zero(column, matrix).max(-2, initial=0)[..., None]

    def ratios_in(i: Any) -> Array:
        return ratio_or_zero(*(lax.dynamic_slice_in_dim(a, i, 1, -2) for a in (column, matrix))).mT

    return lax.fori_loop(1, m, lambda i, largest: jnp.maximum(largest, ratios_in(i)), ratios_in(0))


def prior_spread(prior: Array, form: Form) -> Array:
    """The standard deviation of each coordinate, (n, 1)."""
    if form in (Form.FACTOR, Form.TRIANGULAR):
        return norms(prior)
    return jnp.sqrt(prior if form == Form.DIAGONAL else diagonal(prior))


def with_a_digit(value: Array, error: Array) -> Array:
    """`value`, or NaN if it has no correct digit. One near 0 needs only to be right to within 1."""
    return jnp.where(error <= jnp.maximum(jnp.abs(value) / 2, 1), value, jnp.nan)
