"""The fast path: a Cholesky solve in whitened coordinates, and a cheap test of whether to trust it.

It has four stages, which fast.h has too. `load` whitens the model. `factor` does all the work that does not depend on
the data, on the side of the unknowns or on that of the observations. `apply` gives the mean and χ² of each set of
data. `store` forms the outputs that are wanted. JAX differentiates these stages as they stand.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    abs2,
    adjoint,
    conformed,
    density_power,
    log_density,
    matmul,
    narrow_like,
    real_type,
    roundoff,
    total,
)
from ..problem import Form, Pending, Problem, describe_output, first_fault
from .designs import Variations, VariedSide, apply_varied, as_each_model, is_rescaled, is_reweighted
from .sides import (
    UNKNOWNS_PER_ROW,
    Fitted,
    ObservationsSide,
    Side,
    UnknownsSide,
    Whitened,
    inflation_by_data,
    is_wide,
    least_squares_chi2,
    load,
    serves_many,
)
from .thresholds import FAST_MARGIN, MAX_MEAN_SHIFT, MAX_SD_CHANGE


def solve(p: Problem, wanted: Collection[str], has_float64: bool, moving: Collection[str] = ()) -> Results:
    """The `wanted` fields of the Solution, and a status that is OK or `Pending`.

    `moving` names the inputs in which it is being differentiated: a problem is then accepted only if that is
    accurate too.
    """
    if is_rescaled(p, wanted) or is_reweighted(p, wanted):
        return _solve_variations(p, wanted, has_float64, moving)
    many = serves_many(p)
    of_model = p.in_double() if many and has_float64 else p
    model = load(of_model)
    side = factor(of_model, model, wanted, moving)
    fitted = apply_to_many(p, model, side, wanted) if many else apply(p, model, side)
    return store(p, model, side, fitted, wanted) | {"status": _vouch(p, of_model, model, side, fitted)}


def _solve_variations(p: Problem, wanted: Collection[str], has_float64: bool, moving: Collection[str]) -> Results:
    """The same stages for models that share H: see designs.py."""
    varied = Variations.of(p, wanted)
    reference = varied.reference.in_double() if has_float64 else varied.reference
    model = load(reference)
    side = factor(reference, model, wanted, varied.moving(p, moving) | {"y"} if moving else ())
    each_side = VariedSide.of(p, varied, model, side, wanted, moving)
    model = as_each_model(p, varied, model)
    fitted = apply_varied(p, model, each_side, wanted)
    return store(p, model, each_side, fitted, wanted) | {"status": _vouch(p, reference, model, each_side, fitted)}


def factor(p: Problem, model: Whitened, wanted: Collection[str], moving: Collection[str]) -> Side:
    m, n = p.H.shape[-2:]
    if is_wide(p) and ("factor" not in wanted or (m * UNKNOWNS_PER_ROW <= n and not moving)):
        return ObservationsSide.of(p, model, wanted)
    return UnknownsSide.of(p, model, wanted, moving)


def apply(p: Problem, model: Whitened, side: Side) -> Fitted:
    b = model.noise.whiten(model.noise.masked(p.y) - matmul(model.H, p.mean))
    shift, chi2, residual = side.update(b)
    return Fitted(p.mean + shift, chi2, residual)


def apply_to_many(p: Problem, model: Whitened, side: Side, wanted: Collection[str]) -> Fitted:
    """Two matrix products for all the data of a model: t = Qᴴb, and the mean μ + V t.

    The columns of Q are orthonormal, or part of such, so neither product magnifies an error, or needs refinement.
    """
    Q, V = side.projection()
    t = model.projected(Q, p)
    V, H, noise = narrow_like((V, model.H, model.noise), p.H)
    mean = p.mean + matmul(V, t)

    def residual_at(theta: Array) -> Array:
        return noise.whiten(noise.masked(p.y) - matmul(H, theta))

    if isinstance(side, ObservationsSide):
        return Fitted(mean, total(abs2(t)), matmul(narrow_like(Q, t), t) if "multiplier" in wanted else None)

    def from_residuals() -> Array:
        return total(abs2(residual_at(mean))) + total(abs2(matmul(narrow_like(side.penalty * side.T, t), t)))

    residual = residual_at(mean) if "multiplier" in wanted else None
    if noise.factor is not None:
        return Fitted(mean, jax.checkpoint(from_residuals)(), residual)
    signal = total(abs2(residual_at(p.mean)))
    return Fitted(mean, least_squares_chi2(signal, total(abs2(t)), from_residuals, p, wanted), residual)


def store(p: Problem, model: Whitened, side: Any, fitted: Fitted, wanted: Collection[str]) -> Results:
    real = real_type(p.H.dtype)
    dof = (total(model.noise.observed) - total(model.flat)).astype(real)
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
    return {name: conformed(outputs[name](), describe_output(name, p), p.batch) for name in wanted if name != "status"}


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

    lengths, amplification = narrow_like(
        (jnp.sqrt(noise_inflation) * model.column_lengths, margin * amplification), p.H
    )
    offset = total(lengths * jnp.abs(fitted.mean)) + total(lengths * jnp.abs(mean))
    shift = u * (2 * offset * (FAST_MARGIN if p.headroom == 1 else 1) + amplification * jnp.sqrt(fitted.chi2))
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
