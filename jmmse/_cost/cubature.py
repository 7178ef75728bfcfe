"""Posterior expectations by Bayes' rule, on cubature nodes that the solver proposes but does not weigh.

The nodes lie at ±√n along each column of a factor F (and at ±i√n, if complex). Each is weighted
by the prior density times the likelihood. For the true posterior the weights come out equal and
the rule is exact; any other centre tilts them. With A the whitened rows times F, the true factor
has AᴴA = I, which is checked, since nodes that miss a direction could not see a tilt along it.

Densities are taken relative to the centre, from its whitened residuals b, so that no large
numbers are subtracted: the log weight of the node F t is -κ|b - At|².
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import (
    abs2,
    adjoint,
    density_power,
    diagonal,
    every,
    eye_like,
    gram,
    log_density,
    matmul,
    norms,
    roundoff,
    total,
)
from .._solver import Form, Problem, solve
from .bayes import Density, likelihood, prior_density

# A right answer may be the exact one for inputs that are off by this many roundings.
ROUNDINGS = 8.0
# Nodes are trusted while |AᴴA - I| is under this.
MAX_MISFIT = 0.25


class Moments(NamedTuple):
    """Of each component's posterior. The last batch axis counts components."""

    shift: Array  # (n, 1), the mean less the proposed centre
    var: Array  # (n, 1)
    log_evidence: Array  # (1, 1)
    shift_error: Array  # (n, 1), how far rounding could move the mean
    log_evidence_error: Array  # (1, 1)
    trusted: Array  # (1, 1)


class _Rows(NamedTuple):
    """A density whitened, at the nodes."""

    density: Density
    weight: Array  # (k, 1), 1 / sd
    widened: Array  # (k, 1), where sd was too narrow
    A: Array  # (k, n)
    b: Array  # (k, 1)


def moments(p: Problem, centre: Array, spread: Array, implementation: str | None) -> Moments:
    """`centre` and `spread`, both (n, 1), are the means and standard deviations that the solver claims."""
    n, u, power = p.H.shape[-1], roundoff(p.H.dtype), density_power(p.H.dtype)
    data, prior = likelihood(p), prior_density(p)
    scale = _scale(spread, data, prior)
    # The widths of exact observations differ between components by one factor, which is taken out below.
    widest = scale.max(-3, keepdims=True)
    narrowing = _largest(scale / widest)
    rows = [_whiten(data, centre, scale, narrowing * widest), _whiten(prior, centre, scale, scale)]

    F = _factor([r.A for r in rows], implementation)
    rows = [r._replace(A=matmul(r.A, F)) for r in rows]
    curvature = gram(adjoint(rows[0].A)) + gram(adjoint(rows[1].A))
    trusted = total(abs2(curvature - eye_like(curvature))) <= MAX_MISFIT**2
    length = jnp.sqrt(diagonal(curvature))
    rows = [r._replace(A=r.A / length.mT) for r in rows]
    log_volume = total(jnp.log(diagonal(F) / length) + jnp.log(scale))
    F = scale * F / length.mT
    # A claimed spread far too large would have widened rows that are not narrow.
    trusted &= every(spread <= 2 * norms(F) + 8 * math.sqrt(u) * prior.spread)

    # A steep tilt would put all the weight on one node, so first follow its slope to the top.
    t = jnp.zeros_like(centre)
    for _ in range(3):
        tilt = _tilt(rows)
        t, rows = t + tilt, [r._replace(b=r.b - matmul(r.A, tilt)) for r in rows]
    phases = jnp.array([1, -1, 1j, -1j] if jnp.iscomplexobj(F) else [1, -1], F.dtype) * math.sqrt(n)
    weights = jax.nn.softmax(2 * power * (jnp.conj(phases) * _tilt(rows)).real, (-2, -1))
    off_centre = (weights * phases).sum(-1, keepdims=True)
    var = matmul(abs2(F), n * weights.sum(-1, keepdims=True)) - abs2(matmul(F, off_centre))

    terms = jax.tree.map(jnp.add, *(_terms(r, F, centre) for r in rows))
    misfit, log_sd, count, shift_error, log_evidence_error = terms
    shift_error += _error_from_H(rows[0], F, centre)
    redundant = total(jnp.where(rows[0].widened & (data.sd == 0), 1 - norms(rows[0].A) ** 2, 0))
    log_sd -= log_volume + jnp.round(redundant) * jnp.log(narrowing)
    log_evidence = log_density(misfit, log_sd, count - n, power)
    shift = matmul(F, t + off_centre)
    return Moments(shift, jnp.maximum(var, 0), log_evidence, shift_error, log_evidence_error, trusted)


def _tilt(rows: list[_Rows]) -> Array:
    """The slope of the log posterior along each column of F, over 2κ."""
    first, second = (matmul(adjoint(r.A), r.b) for r in rows)
    return first + second


def _scale(spread: Array, data: Density, prior: Density) -> Array:
    """The spread of the nodes. A coordinate that the solver holds certain gets what widening will give it."""
    u, reach = roundoff(spread.dtype), _largest(jnp.abs(data.X)).mT
    spread += prior.spread * _largest(jnp.where(prior.play > 0, prior.play / prior.spread, 0))
    others = _largest(reach * spread) / jnp.where(reach > 0, reach, jnp.inf)
    least = jnp.finfo(spread.dtype).tiny ** 0.5 / jnp.where(reach > 0, reach, 1)
    return jnp.maximum(jnp.where(spread < 16 * u * others, u ** (2 / 3) * others, spread), least)


def _largest(a: Array) -> Array:
    """In each column."""
    return a.max(-2, keepdims=True, initial=0)


def _whiten(d: Density, centre: Array, scale: Array, exact_scale: Array) -> _Rows:
    """The rows as a function of (θ - centre) / scale."""
    X, u = d.rows(d.X), roundoff(d.X.dtype)
    # Nodes are rounded, by u of their spread, so no row counts as narrower than many such roundings.
    # That gives exact rows and singular priors a density too.
    narrowest = u ** (2 / 3) * jnp.where(d.sd == 0, matmul(jnp.abs(X), exact_scale), matmul(jnp.abs(X), scale))
    narrowest = jnp.maximum(narrowest, d.play)
    sd, widened = jnp.maximum(d.sd, narrowest), d.sd < narrowest
    weight = jnp.where(sd > 0, 1 / sd, 0)
    # On a row this narrow, the mere rounding of the centre would pass for a strong pull.
    residual, size = d.rows(d.target - matmul(d.X, centre)), d.absolute().rows(d.size(centre))
    residual = jnp.where(widened & (jnp.abs(residual) <= ROUNDINGS * u * size), 0, residual)
    return _Rows(d, weight, widened, X * scale.mT * weight, residual * weight)


def _factor(blocks: list[Array], implementation: str | None) -> Array:
    """The solver's F with AF orthonormal, for the stacked blocks A."""
    zero = jnp.zeros_like(total(blocks[0]) + total(blocks[1]))
    A = jnp.concatenate([a + zero for a in blocks], -2)
    one, (y, mean) = jnp.ones((1, 1), A.real.dtype), (jnp.zeros((k, 1), A.dtype) for k in A.shape[-2:])
    return solve(
        Problem(mean, jnp.inf * one, None, A, y, one, None, Form.DIAGONAL, Form.DIAGONAL), implementation
    ).factor


def _terms(r: _Rows, F: Array, centre: Array) -> tuple[Array, ...]:
    """One density's share of the misfit, the log sd, the row count, and the errors in the mean and the evidence.

    The errors are first-order bounds, from rounding the residual and the covariance, and from widening.
    """
    d, rounding = r.density, ROUNDINGS * roundoff(F.dtype)
    white_gain = matmul(F, adjoint(r.A))

    def pull(b: Array) -> Array:
        return jnp.abs(d.columns(adjoint(b * r.weight))).mT

    # What an exact row leaves over is rounding, and no evidence.
    inexact = jnp.where(d.sd > 0, r.b, 0)
    misfit, moved = total(abs2(inexact)), rounding * d.size(centre)
    error = 2 * matmul(jnp.abs(white_gain), jnp.where(r.widened, jnp.abs(r.b), 0))
    strain = total(rounding * d.spread * pull(jnp.where(d.spread > 0, r.b, 0)))
    if d.form == Form.DENSE:
        moved += d.spread * strain
    elif d.form != Form.DIAGONAL:
        moved += rounding * d.spread * jnp.sqrt(misfit)
        error += norms(white_gain) * strain
    error += matmul(jnp.abs(d.columns(white_gain * r.weight.mT)), moved)

    counted = r.weight > 0
    log_sd = -total(jnp.log(jnp.where(counted, r.weight, 1)))
    evidence_error = 2 * total(pull(inexact) * moved) + rounding * (misfit + jnp.abs(log_sd))
    return misfit, log_sd, total(counted), error, evidence_error


def _error_from_H(r: _Rows, F: Array, centre: Array) -> Array:
    """How far the mean moves when the rows of H, decorrelated, are rounded: they pull askew, and miss their target."""
    d = r.density.absolute()
    lever = matmul(jnp.abs(gram(F)), (d.rows(jnp.abs(d.X)) * r.weight).mT)
    error = matmul(lever, jnp.abs(r.b))
    if d.Z is not None:
        error += matmul(jnp.abs(matmul(F, adjoint(r.A))), r.weight * d.rows(d.size(jnp.abs(centre) + norms(F))))
    return ROUNDINGS * roundoff(F.dtype) * error
