"""The gain form for a hard problem, under the exact test of rounding, at a fraction of the exchange's cost.

Exact rows, precise rows and a vague prior all leave S = HPHᴴ + R well conditioned, unless rows nearly repeat each
other. So the textbook's gain K = PHᴴS⁻¹ is accurate, and it is all that rounding.py needs to ask its question. With
P = L Lᴴ, R = N Nᴴ and S = G Gᴴ, a factor of the posterior covariance is L - K G (G + N)⁻¹ H L (Andrews, 1968).

A flat coordinate is one of variance 1 plus a flat shift. The shifts are then a least squares fit to the whitened
innovation, as in universal kriging.

It refuses nothing: whatever is in doubt stays pending.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    abs2,
    adjoint,
    beside,
    density_power,
    diagonal_matrix,
    every,
    eye_like,
    hermitian,
    log_density,
    matmul,
    norms,
    ratio_or_zero,
    roundoff,
    row_products,
    row_squares,
    solve_adjoint,
    total,
)
from ..inputs import Noise, in_range, is_slanted, split_prior
from ..model import load
from ..problem import Form, Pending, Problem, first_fault
from ..roots import prior_root
from ..rounding import Pull, Response, Rounding, prior_spread, with_a_digit
from ..thresholds import FAST_MARGIN, MAX_INFLATION, MAX_MEAN_SHIFT
from .exchange import as_innovations, is_implausible, is_in_range, report, rounded_variance, triangularize
from .form import Request
from .gain import Gain
from .routines import Routines
from .slots import Orthonormal, Slots


class _Prior(NamedTuple):
    """With variance 1 on each flat coordinate."""

    L: Array  # (n, r), or the diagonal (n, 1)
    spread: Array  # (n, 1)
    flat: Array  # (n, 1)
    dropped: Any  # (n, n), what a dense prior has beyond L Lᴴ
    is_singular: Array  # (1, 1), and dense
    usable: Array  # (1, 1), whether it is valid and well within the type's range


class _Factored(NamedTuple):
    """All that does not depend on the data."""

    gain: Array  # K, (n, m)
    root: Array  # of the posterior covariance
    whitener: Array  # W, (m, m), with S⁻¹ = WᴴW
    log_sd: Array  # (1, 1), half the log determinant of S
    inflation: Array  # (1, 1), by how much the factorisations multiply the arithmetic's errors

    @property
    def precision(self) -> Array:
        """The diagonal of S⁻¹, (m, 1)."""
        return row_squares(self.whitener.mT)


def solve(p: Problem, request: Request) -> Results:
    """The wanted fields of the Solution, and a status that is OK or `Pending`."""
    noise, prior = Noise.of(p), _prior(p)
    H = noise.masked(p.H)
    model = unshifted = _factor(p, prior, noise, request.routines)
    if p.prior_form != Form.FACTOR:
        model = lax.cond(
            prior.flat.any(), partial(_with_flat_shifts, H, prior.flat, request.routines), lambda model: model, model
        )

    # An exact row with one entry *pins* its coordinate. The formulas would leave a residue of the prior's spread.
    pins = (noise.sd == 0) & (H != 0) & ((H != 0).sum(-1, keepdims=True) == 1)
    is_pinned = pins.any(-2)[..., None]
    gain, root = jnp.where(is_pinned, jnp.where(pins, 1 / H, 0).mT, model.gain), jnp.where(is_pinned, 0, model.root)
    response = Response(norms(root), gain, noise.masked(model.precision))

    innovation = noise.masked(p.y) - matmul(H, p.mean)
    white_innovation = matmul(model.whitener, innovation)
    multiplier = matmul(adjoint(model.whitener), white_innovation)
    pull = Pull(p.mean + matmul(gain, innovation), total(abs2(white_innovation)), multiplier)
    if p.prior_form != Form.DIAGONAL:
        response, pull = _through_prior(prior, H, model.whitener, response, pull)

    # The arithmetic errs by the inflation times the prior's spread, however far the data narrow that. In the mean,
    # that error is multiplied by the signal.
    narrowing = jnp.where(is_pinned | (prior.spread == 0), 1, prior.spread / response.sd).max(-2, keepdims=True)
    lost_roundings = model.inflation * jnp.maximum(narrowing, 1)
    signal = jnp.sqrt(total(abs2(matmul(unshifted.whitener, innovation))))
    accepted = is_in_range(p, noise, pull) & (
        FAST_MARGIN * roundoff(H.dtype) * lost_roundings * signal <= MAX_MEAN_SHIFT
    )

    dof = (total(noise.observed) - total(prior.flat)).astype(response.sd.dtype)
    trusted = prior.usable & _is_usable(p, noise) & _exact_rows_are_new(p, noise, prior, unshifted.precision)
    trusted &= (dof >= 0) & (lost_roundings <= MAX_INFLATION * p.headroom) & every(response.sd**2 < in_range(p)[0])
    if request.wants("precision"):  # a row that alone determines a shift has a residue here, in place of 0
        trusted &= every(noise.masked(unshifted.precision) <= MAX_INFLATION * p.headroom * response.precision)

    rounding = Rounding(p, noise, response)
    data_status, chi2_error, evidence_error = rounding.of_data(pull)
    if not p.only_evidence:
        trusted &= rounding.status == 0
        accepted &= (data_status == 0) & ~(prior.is_singular & is_implausible(pull.chi2, dof))

    power = density_power(p.H.dtype)
    log_evidence = with_a_digit(log_density(pull.chi2, model.log_sd, dof, power), power * evidence_error)
    results = report(request.wanted, response, pull, root, dof, with_a_digit(pull.chi2, chi2_error), log_evidence)
    return results | {"status": first_fault((~trusted, Pending.MODEL), (~accepted, Pending.DATA))}


def _prior(p: Problem) -> _Prior:
    flat, prior = split_prior(p)
    spread = prior_spread(prior, p.prior_form)
    usable = every(spread**2 < in_range(p)[0]) & ~is_slanted(p)
    if p.prior_form != Form.DENSE:
        return _Prior(spread if p.prior_form == Form.DIAGONAL else prior, spread, flat, None, jnp.bool(False), usable)
    L, is_regular = prior_root(p, flat, prior, True, ())

    def with_pivoting() -> _Prior:
        rows = as_innovations(p.replace(prior=prior))
        root = matmul(hermitian(prior), adjoint(rows.Z)) * ratio_or_zero(1.0, rows.sd).mT
        return _Prior(root, spread, flat, rows.dropped, ~every(rows.sd > 0), usable & rows.valid)

    regular = _Prior(L, spread, flat, jnp.zeros_like(L), ~is_regular, usable)
    return lax.cond(is_regular.all(), lambda: regular, with_pivoting)


def _factor(p: Problem, prior: _Prior, noise: Noise, routines: Routines) -> _Factored:
    """In the gain form's terms G = T⁻ᴴ, and N is the identity less its exact rows, which are left unscaled."""
    exact, is_diagonal = noise.sd == 0, p.prior_form == Form.DIAGONAL
    scaling = noise._replace(sd=jnp.where(exact, 1, noise.sd))
    L, by_root = (
        prior.L,
        p.replace(prior=prior.L**2) if is_diagonal else p.replace(prior=prior.L, prior_form=Form.FACTOR),
    )
    model = load(by_root, scaling)
    form = Gain.of(by_root, model, Request((), routines), exact=exact)
    (T, KG), A = form.projection(), model.white_H * L.mT if is_diagonal else adjoint(form.cross)
    shrinkage = matmul(KG, solve_adjoint(eye_like(T) + jnp.where(exact, 0, T), matmul(adjoint(T), A)))
    whitener, root = adjoint(scaling.unwhiten(T)), (diagonal_matrix(L) if is_diagonal else L) - shrinkage
    inflation = jnp.where(every(jnp.isfinite(T)), form.inflation, jnp.inf)
    return _Factored(matmul(KG, whitener), root, whitener, form.log_sd + scaling.log_sd, inflation)


def _with_flat_shifts(H: Array, flat: Array, routines: Routines, model: _Factored) -> _Factored:
    slots = Slots(flat, H.shape[-2])
    flat_H = slots.columns_of(H)
    Q, T, log_det, inflation = Orthonormal.of(matmul(model.whitener, flat_H), slots, routines)
    # How the mean responds to each whitened shift, and that shift to the data.
    response = slots.to_coordinates(T) - matmul(model.gain, matmul(flat_H, T))
    estimate = matmul(adjoint(Q), model.whitener)
    return _Factored(
        gain=model.gain + matmul(response, estimate),
        root=triangularize(beside(model.root, response)),
        whitener=model.whitener - matmul(Q, estimate),
        log_sd=model.log_sd + log_det,
        inflation=model.inflation * inflation,
    )


def _through_prior(prior: _Prior, H: Array, whitener: Array, response: Response, pull: Pull) -> tuple[Response, Pull]:
    """With what rounding.py needs of a prior that is not diagonal."""
    KH, beta = matmul(response.gain, H), matmul(adjoint(H), pull.multiplier)
    J = eye_like(KH) - KH
    response = response._replace(prior_gain=J, prior_precision=row_squares(matmul(whitener, H).mT))
    pull = pull._replace(prior_multiplier=beta)
    if prior.dropped is None:
        factor_gain, factor_multiplier = matmul(J, prior.L), matmul(adjoint(prior.L), beta)
        return response._replace(factor_gain=factor_gain), pull._replace(factor_multiplier=factor_multiplier)
    misfit = matmul(prior.dropped, beta)
    dropped_variance = row_products(matmul(J, prior.dropped), J)
    pull = pull._replace(dropped_shift=matmul(J, misfit), dropped_chi2=total(jnp.conj(beta) * misfit))
    return response._replace(dropped_variance=dropped_variance), pull


def _is_usable(p: Problem, noise: Noise) -> Array:
    """Whether the noise is valid, and it and H are well within the type's range."""
    (largest, smallest), variances = in_range(p), noise.sd**2
    noise_fits = every((variances == 0) | ((variances > smallest) & (variances < largest)))
    return noise.valid & noise_fits & every(abs2(noise.masked(p.H)) < largest)


def _exact_rows_are_new(p: Problem, noise: Noise, prior: _Prior, precision: Array) -> Array:
    """Whether the prior and the other rows leave each exact row more variance than rounding could."""
    return every((noise.sd > 0) | (FAST_MARGIN * rounded_variance(p, p.H, prior.spread) * precision < 1))
