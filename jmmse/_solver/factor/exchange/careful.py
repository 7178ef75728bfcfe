"""The careful path: solves any problem that has an answer, and says why another has none."""

from collections.abc import Collection

import jax.numpy as jnp
from jax import Array, lax

from ...._base import (
    Results,
    abs2,
    adjoint,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    finite,
    gram,
    log_density,
    matmul,
    norms,
    roundoff,
    row_products,
    stack,
    total,
)
from ...inputs import Noise, observed_noise, with_white_noise
from ...problem import OF_MODEL, Form, Problem, Status, first_fault
from ...rounding import Pull, Response, Rounding, keeps_mean, with_a_digit
from ...thresholds import ARITHMETIC_ROUNDINGS, IMPLAUSIBLE_CHI2, MAX_SD_CHANGE
from .exchange import Estimate, Exchanged, estimate, exchanged
from .orthogonal import triangularize


def solve(p: Problem, wanted: Collection[str]) -> Results:
    """The `wanted` fields of the Solution and the status, with NaN for each failed problem and each failed model."""
    noise = Noise.of(p)
    white = p if noise.factor is None else with_white_noise(p, noise)
    model = exchanged(white)
    gain, precision = _responses(model)
    model, row_error = _without_residue(model, gain)
    response = _response(p, noise, model, gain, precision)
    rounding = Rounding(p, noise, response)
    model_status = _first_model_fault(p, noise, model, response.sd)
    if not p.only_evidence:
        arithmetic_holds = every(matmul(jnp.abs(gain), row_error) <= MAX_SD_CHANGE * response.sd + _excused(response))
        arithmetic_holds &= total(precision * row_error**2) <= 2 * MAX_SD_CHANGE
        model_status = first_fault(
            (model_status != 0, model_status),
            (rounding.status != 0, rounding.status),
            (~arithmetic_holds, Status.ILL_CONDITIONED),
        )

    fit = estimate(model, white)
    pull = _pull(p, noise, model, gain, fit)
    rounding_status, chi2_error, evidence_error = rounding.of_data(pull)
    power, log_sd = density_power(p.H.dtype), model.log_sd + (0 if noise.factor is None else noise.log_sd)
    log_evidence = log_density(fit.chi2, log_sd, model.dof, power)
    faults: list[tuple[Array, int | Array]] = [
        (model_status != 0, model_status),
        (~every(jnp.isfinite(p.mean)), Status.INVALID_PRIOR),
        (~every(jnp.isfinite(noise.masked(p.y))), Status.INVALID_Y),
        (~is_in_range(p, noise, pull), Status.OVERFLOW),
        (~fit.consistent, Status.CONTRADICTORY),
    ]
    if not p.only_evidence:
        faults.append((rounding_status != 0, rounding_status))
        if p.prior_form == Form.DENSE:
            faults.append((_belies_singularity(p, model, fit, chi2_error), Status.IMPRECISE_COVARIANCE))
        if noise.factor is not None:
            faults.append((~_survives_whitening(white, gain, fit.mean, response.sd), Status.ILL_CONDITIONED))
    status = first_fault(*faults)

    chi2, log_evidence = with_a_digit(fit.chi2, chi2_error), with_a_digit(log_evidence, power * evidence_error)
    results = report(wanted, response, pull, model.root, model.dof, chi2, log_evidence)
    # The results of a model that others share do not depend on how one problem's data fared.
    of_model = status if p.batch == p.model_batch else model_status
    return {"status": status} | {
        name: jnp.where((of_model if name in OF_MODEL else status) == 0, a, jnp.nan) for name, a in results.items()
    }


def report(
    wanted: Collection[str], response: Response, pull: Pull, root: Array, dof: Array, chi2: Array, log_evidence: Array
) -> Results:
    """The store stage. `root` is any factor of the posterior covariance."""
    outputs = {
        "mean": lambda: pull.mean,
        "log_evidence": lambda: log_evidence,
        "chi2": lambda: chi2,
        "dof": lambda: dof,
        "multiplier": lambda: pull.multiplier,
        "factor": lambda: triangularize(root),
        "var": lambda: response.sd**2,
        "cov": lambda: gram(root),
        "gain": lambda: response.gain,
        "precision": lambda: response.precision,
    }
    return {name: outputs[name]() for name in wanted if name != "status"}


def is_in_range(p: Problem, noise: Noise, pull: Pull) -> Array:
    """Whether the inputs' type holds the data, and what comes of them."""
    return _fits(p, pull.mean) & _fits(p, pull.chi2) & _fits(p, noise.masked(p.y)) & _fits(p, p.mean)


def is_implausible(chi2: Array, dof: Array) -> Array:
    return chi2 > 2 * dof + IMPLAUSIBLE_CHI2


def _responses(model: Exchanged) -> tuple[Array, Array]:
    """The gain of each of the k rows, Γ (n, k), and its precision, diag Π (k, 1), in the terms of rule.py.

    The whitened residuals of data d are D d, with D = diag(weight) - Y pivots. Then V = QᴴD, and Π = DᴴD - VᴴV.
    """
    Y = model.weight * model.B
    V = adjoint(model.Q) * model.weight.mT - matmul(matmul(adjoint(model.Q), Y), model.pivots)
    gain = matmul(model.basis, model.pivots) + matmul(model.root, V)
    lengths = model.weight**2 + matmul(model.pivots.real.mT, abs2(Y).sum(-2)[..., None])
    return gain, jnp.maximum(lengths - abs2(V).sum(-2)[..., None], 0)


def _without_residue(model: Exchanged, gain: Array) -> tuple[Exchanged, Array]:
    """The model with variance 0 where exact rows leave only the arithmetic's residue, and that error in the others.

    The error of a row is how far it is off across the posterior, in the sense of `rounding.py`. A residue that
    stayed would pass for a variance in the next update.
    """
    sd = norms(model.root)
    defect = (matmul(model.X, model.basis) - model.B) * (model.pivot_sd / diagonal(model.G)).mT
    measured, rounded = norms(defect), roundoff(sd.dtype) * matmul(jnp.abs(model.X), sd)
    row_error = jnp.maximum(rounded, measured)
    exact_row_error = jnp.where(model.sd == 0, ARITHMETIC_ROUNDINGS * rounded + 2 * measured, 0)
    root = jnp.where(sd <= matmul(jnp.abs(gain), exact_row_error), 0, model.root)
    return model._replace(root=root), jnp.where(model.sd == 0, 0, row_error)


def _excused(response: Response) -> Array:
    return jnp.where(response.sd == 0, jnp.inf, 0)


def _response(p: Problem, noise: Noise, model: Exchanged, gain: Array, precision: Array) -> Response:
    """From the k rows of the exchange to the inputs as they were given."""
    m, prior = p.H.shape[-2], model.prior
    response = Response(norms(model.root), gain[..., :m], precision[..., :m, :])
    if noise.factor is not None:  # solve for each y that is a 1 among zeros
        units = noise.whiten(diagonal_matrix(noise.observed).astype(p.H.dtype))
        units = stack(units, jnp.zeros((p.H.shape[-1], m), units.dtype))
        multipliers, means = model.solve(units)
        own = (jnp.conj(units) * multipliers).real.sum(-2)[..., None]
        response = response._replace(gain=means, precision=jnp.maximum(own, 0))
    if p.prior_form == Form.DIAGONAL:
        return response
    gain, counted = gain[..., m:], (prior.sd > 0) | (p.prior_form != Form.DENSE)
    return response._replace(
        prior_gain=matmul(gain, _rounded_rows(p, model)),
        prior_precision=matmul(jnp.abs(prior.Z).mT, jnp.where(counted, jnp.sqrt(precision[..., m:, :]), 0)) ** 2,
        factor_gain=None if prior.root is None else matmul(gain, prior.root),
        dropped_variance=None if prior.dropped is None else row_products(matmul(gain, prior.dropped), gain),
    )


def _pull(p: Problem, noise: Noise, model: Exchanged, gain: Array, fit: Estimate) -> Pull:
    m = p.H.shape[-2]
    of_y, of_prior = jnp.split(fit.multiplier, [m], -2)
    pull, prior = Pull(fit.mean, fit.chi2, of_y if noise.factor is None else noise.unwhiten(of_y)), model.prior
    if p.prior_form == Form.DIAGONAL:
        return pull
    pull = pull._replace(prior_multiplier=matmul(adjoint(_rounded_rows(p, model)), of_prior))
    if p.prior_form != Form.DENSE:
        return pull._replace(factor_multiplier=matmul(adjoint(prior.root), of_prior))
    misfit = matmul(prior.dropped, of_prior)
    return pull._replace(dropped_shift=matmul(gain[..., m:], misfit), dropped_chi2=total(jnp.conj(of_prior) * misfit))


def _rounded_rows(p: Problem, model: Exchanged) -> Array:
    """Z without the null rows of a dense prior that are exact, and no result of rounding.

    A kernel plus a huge constant rounds to a matrix that is singular as it stands. So that alone is not enough: the
    variance must also be a short number, as in [[1, 1], [1, 1]], or exact rows must be there to test the relation.
    """
    prior = model.prior
    if p.prior_form != Form.DENSE:
        return prior.Z
    variances = diagonal(p.prior)
    is_short = lax.reduce_precision(variances, p.limits.nexp, p.limits.nmant // 2) == variances
    has_exact = ~every(model.sd[..., : p.H.shape[-2], :] != 0)
    return jnp.where((prior.sd == 0) & (prior.unresolved_sd == 0) & (is_short | has_exact), 0, prior.Z)


def _belies_singularity(p: Problem, model: Exchanged, fit: Estimate, chi2_error: Array) -> Array:
    """Whether the data misfit a singular dense prior grossly, in a way that its rounding would explain."""
    prior, of_prior = model.prior, fit.multiplier[..., p.H.shape[-2] :, :]
    null_pull = total(jnp.where(prior.sd == 0, matmul(jnp.abs(prior.Z), finite(prior.spread)) * jnp.abs(of_prior), 0))
    return is_implausible(fit.chi2 - chi2_error, model.dof) & (p.input_roundoff * null_pull**2 > fit.chi2)


def _survives_whitening(white: Problem, gain: Array, mean: Array, sd: Array) -> Array:
    """Whitening adds multiples of a precise row to the others, whose own terms may then be lost in the arithmetic."""
    terms = jnp.where(white.mask, jnp.abs(white.y) + matmul(jnp.abs(white.H), jnp.abs(mean)), 0)
    shift = roundoff(sd.dtype) * matmul(jnp.abs(gain[..., : terms.shape[-2]]), terms)
    return every(keeps_mean(shift, sd) | (sd == 0))


def _first_model_fault(p: Problem, noise: Noise, model: Exchanged, sd: Array) -> Array:
    H, spread = noise.masked(p.H), finite(model.prior.spread)
    # An argument beyond the range of float32 arrives at the nearest end of it.
    variances = observed_noise(p) if noise.factor is None else diagonal(observed_noise(p))
    return first_fault(
        (~model.prior.valid, Status.INVALID_PRIOR),
        (~noise.valid, Status.INVALID_NOISE),
        (~every(jnp.isfinite(H)), Status.INVALID_H),
        (~(_fits(p, variances) & _fits(p, spread**2) & _fits(p, H)), Status.OVERFLOW),
        (~every((variances == 0) | (variances > p.limits.tiny)), Status.UNDERFLOW),
        (~model.determined, Status.UNDETERMINED),
        (~_fits(p, sd**2), Status.OVERFLOW),
    )


def _fits(p: Problem, a: Array) -> Array:
    """Whether `a` is inside the range of the inputs' type, by more than a rounding."""
    return every(jnp.abs(a) < p.limits.max * (1 - 2 * p.input_roundoff))
