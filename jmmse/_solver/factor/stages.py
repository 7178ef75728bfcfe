"""The fast path: a Cholesky solve in whitened coordinates, and a cheap test of whether to trust it.

It has four stages, which fast.h has too. `load` whitens the model. `factor` does all the work that does not depend on
the data, on the side of the unknowns or on that of the observations. `apply` gives the mean and χ² of each set of
data. `store` forms the outputs that are wanted.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import Results, abs2, adjoint, density_power, log_density, matmul, narrow_like, real_type, roundoff, total
from ..problem import Form, Pending, Problem, as_solution_of, first_fault
from .designs import Side, Variations, VariedSide, apply_varied, as_each_model, is_rescaled, is_reweighted
from .observations_side import UNKNOWNS_PER_ROW, ObservationsSide
from .routines import Routines, offset_of
from .sides import Fitted, Whitened, inflation_by_data, is_wide, load, serves_many
from ..thresholds import FAST_MARGIN, MAX_MEAN_SHIFT, MAX_SD_CHANGE
from .unknowns_side import UnknownsSide, least_squares_chi2


class Stages(NamedTuple):
    """What the first three stages give."""

    model: Whitened
    side: Side | VariedSide
    fitted: Fitted
    status: Array


def solve(p: Problem, wanted: Collection[str], routines: Routines, moving: Collection[str] = ()) -> Results:
    """The `wanted` fields of the Solution, and a status that is OK or `Pending`.

    `moving` names the inputs in which it is being differentiated: a problem is then accepted only if that is
    accurate too.
    """
    is_varied = is_rescaled(p, wanted) or is_reweighted(p, wanted)
    model, side, fitted, status = (_stages_of_variations if is_varied else stages)(p, wanted, routines, moving)
    return store(p, model, side, fitted, wanted) | {"status": status}


def stages(p: Problem, wanted: Collection[str], routines: Routines, moving: Collection[str]) -> Stages:
    many = serves_many(p)
    of_model = p.in_double() if many and routines.has_float64 else p
    model = load(of_model)
    side = factor(of_model, model, wanted, moving, routines)
    if isinstance(side, UnknownsSide) and ("multiplier" in wanted or moving):
        # The residuals have the precision of the data, whatever the model's.
        side = side._replace(is_accurate=side.is_accurate & side.leaves_residuals(model.noise, p.headroom))
    fitted = apply_to_many(p, model, side, wanted, routines) if many else apply(p, model, side)
    return Stages(model, side, fitted, _vouch(p, of_model, model, side, fitted))


def _stages_of_variations(p: Problem, wanted: Collection[str], routines: Routines, moving: Collection[str]) -> Stages:
    """For models that share H: see designs.py."""
    varied = Variations.of(p, wanted)
    reference = varied.reference.in_double() if routines.has_float64 else varied.reference
    model = load(reference)
    side = factor(reference, model, wanted, varied.moving(p, moving) | {"y"} if moving else (), routines)
    model = as_each_model(p, varied, model, routines)
    each_side = VariedSide.of(p, varied, model, side, wanted, moving, routines)
    fitted = apply_varied(p, model, each_side, wanted, routines)
    return Stages(model, each_side, fitted, _vouch(p, reference, model, each_side, fitted))


def factor(p: Problem, model: Whitened, wanted: Collection[str], moving: Collection[str], routines: Routines) -> Side:
    m, n = p.H.shape[-2:]
    if is_wide(p) and ("factor" not in wanted or (m * UNKNOWNS_PER_ROW <= n and not moving)):
        return ObservationsSide.of(p, model, wanted, routines)
    return UnknownsSide.of(p, model, wanted, moving, routines)


def apply(p: Problem, model: Whitened, side: Side) -> Fitted:
    b = model.noise.whiten(model.noise.masked(p.y)) - matmul(model.white_H, p.mean)
    return side.update(p.mean, b)


def apply_to_many(p: Problem, model: Whitened, side: Side, wanted: Collection[str], routines: Routines) -> Fitted:
    """Two matrix products for all the data of a model: t = Qᴴb, and the mean μ + V t.

    The columns of Q are orthonormal, or part of such, so neither product magnifies an error, or needs refinement.
    """
    Q, V = side.projection()
    shared = model.for_products(Q, p, basis=V, lengths=model.column_lengths)
    is_white, is_least_squares = model.noise.factor is None, isinstance(side, UnknownsSide)
    with_residual = "multiplier" in wanted or (is_least_squares and not is_white)
    mean, signal, explained, offset, t, residual = routines.products(shared, p.mean, p.y, None, with_residual)
    if isinstance(side, ObservationsSide):
        return Fitted(mean, explained, matmul(narrow_like(Q, t), t) if with_residual else None, offset)

    T, penalty = narrow_like((side.T, side.penalty), p.H)
    z: Any = matmul(T, t) if with_residual else None
    if not is_white:
        residual = narrow_like(model.noise, p.H).whiten(residual)
        chi2 = jnp.where(jnp.isfinite(signal), total(abs2(residual)) + total(penalty * abs2(z)), jnp.nan)
        return Fitted(mean, chi2, residual, offset, z=z)

    def from_residuals() -> Array:
        to_z = shared._replace(projection=matmul(penalty * T, shared.projection))
        return routines.misfit(shared, mean, p.y) + routines.squared_lengths(to_z, p.mean, p.y)[1]

    return Fitted(mean, least_squares_chi2(signal, explained, from_residuals, p, wanted), residual, offset, z=z)


def store(p: Problem, model: Whitened, side: Any, fitted: Fitted, wanted: Collection[str]) -> Results:
    real = real_type(p.H.dtype)
    dof = (model.rows - total(model.flat)).astype(real)
    log_sd = (model.noise.log_sd + side.log_sd).astype(real)
    outputs = {
        "mean": lambda: fitted.mean,
        "chi2": lambda: fitted.chi2,
        "dof": lambda: dof,
        "log_evidence": lambda: log_density(fitted.chi2, log_sd, dof, density_power(p.H.dtype)),
        "multiplier": lambda: narrow_like(model.noise, p.H).unwhiten(fitted.residual),
        "factor": lambda: side.root,
        "slack": lambda: jnp.zeros((p.H.shape[-1],) * 2, p.H.dtype),
        "cov": side.cov,
        "var": side.var,
        "gain": lambda: matmul(side.projection()[1], adjoint(model.noise.unwhiten(side.projection()[0]))),
        "precision": lambda: side.precision(model.noise),
    }
    return as_solution_of(p, {name: outputs[name]() for name in wanted if name != "status"})


def _vouch(p: Problem, of_model: Problem, model: Whitened, side: Side | VariedSide, fitted: Fitted) -> Array:
    """The status, from a bound on what rounding.py computes exactly.

    In standard deviations, the mean moves by no more than the whitened rows do. With c_j the length of column j of
    the whitened H, rounding changes those by u Σ c_j |θ_j| through H, and as much through y. Each standard deviation
    changes by u times the model's *amplification*, which also scales how far the residuals can pull the mean.
    """
    model, side, fitted, mean = jax.tree.map(_constant, (model, side, fitted, p.mean))
    u, margin = p.input_roundoff, FAST_MARGIN if of_model.headroom == 1 else 1
    noise_inflation = total(model.noise.sd**2 * model.noise.precision()) if model.noise.factor is not None else 1.0
    amplification = side.amplification(of_model, model, jnp.sqrt(noise_inflation)) + noise_inflation
    trusted = model.usable & side.is_accurate & (u * margin * amplification <= MAX_SD_CHANGE)

    noise_gain, amplification = narrow_like((jnp.sqrt(noise_inflation), margin * amplification), p.H)
    offset = fitted.offset
    if offset is None:
        offset = offset_of(narrow_like(model.column_lengths, p.H), fitted.mean, mean)
    shift = u * (
        2 * noise_gain * offset * (FAST_MARGIN if p.headroom == 1 else 1) + amplification * jnp.sqrt(fitted.chi2)
    )
    shift += FAST_MARGIN * roundoff(p.H.dtype) * fitted.error
    return first_fault((~trusted, Pending.MODEL), (~(shift <= 2 * MAX_MEAN_SHIFT), Pending.DATA))


def _constant(leaf: Any) -> Any:
    return lax.stop_gradient(leaf) if isinstance(leaf, Array) else leaf


def is_clearly_right(p: Problem, var: Array, innovation: Array, mean: Array) -> Array:
    """The bound of `_vouch` for a `mean` that was computed as μ + K `innovation`, from the variances `var` alone."""
    model = load(p)
    noise_gain = 1.0 if model.noise.factor is None else jnp.sqrt(total(model.noise.sd**2 * model.noise.precision()))
    amplification = noise_gain * total(model.column_lengths * jnp.sqrt(var)) + noise_gain**2
    if p.prior_form != Form.DIAGONAL:
        amplification += inflation_by_data(model, jnp.asarray(noise_gain))
    signal = noise_gain * jnp.sqrt(total(abs2(innovation / model.noise.sd)))  # at least the root of χ²
    offset = noise_gain * total(model.column_lengths * (jnp.abs(mean) + jnp.abs(p.mean)))
    return p.input_roundoff * (FAST_MARGIN * (2 * offset + signal) + amplification * signal) <= 2 * MAX_MEAN_SHIFT
