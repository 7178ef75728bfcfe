"""One step of iterative refinement, for the problems whose σ turns out to be near the rounding of their data.

The solver took σ for 1, and so may have spent too few digits on them. Their residuals are found in float64, and solved
for again in units of their own size. That leaves the rounding of the data themselves, which is then part of the noise.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Operation,
    Output,
    Outputs,
    Results,
    Target,
    abs2,
    batch_of,
    finite,
    matmul,
    narrow_like,
    norms,
    only_tangent,
    operands,
    total,
    where_flagged,
    widen,
)
from .._penalty import refused
from .._solver import (
    MAX_INFLATION,
    MAX_MEAN_SHIFT,
    PREFER_KERNEL,
    Problem,
    Solution,
    Status,
    observed,
    solve,
    split_flat,
)
from .scale import noise_variances, row_weights

# The solve errs as this many roundings of Hθ would, at most: the margin of its fast path, for both y and H.
SOLVE_ROUNDINGS = 64.0
# The noise is at least this many roundings of y, which is the spacing of the numbers there.
FLOOR_ROUNDINGS = 2.0
# With fewer degrees of freedom than this, some series of a large batch fit to within rounding by chance.
TELLING_DOF = 3


class _First(NamedTuple):
    """What the first solve gave."""

    mean: Array
    misfit: Array  # the root of χ²
    noise_sd: Array
    mean_error: Array  # (n, 1), a bound


def refined(
    p: Problem, s: Solution, unit: Array, earlier_misfit: Array, dof: Array, implementation: str | None
) -> tuple[Solution, Array]:
    """`s` with a mean that is accurate beside σ, and its misfit. Their derivatives are those of `s`."""
    fixed, mean, chi2, var, earlier_misfit = lax.stop_gradient((p.marked(), s.mean, s.chi2, s.var, earlier_misfit))
    lengths, sd, misfit = _column_lengths(fixed), jnp.sqrt(var), unit * jnp.sqrt(finite(chi2))
    noise_sd = jnp.hypot(misfit, earlier_misfit) / jnp.sqrt(lax.stop_gradient(dof))
    # As in the solver's fast path: through the terms of Hθ, and through the pull of the residuals.
    shift = SOLVE_ROUNDINGS * p.input_roundoff * total(lengths * (jnp.abs(mean) + jnp.abs(fixed.mean)))
    shift += p.input_roundoff * total(lengths * sd) * misfit / MAX_MEAN_SHIFT
    doubtful = (s.status == 0) & ~(shift <= noise_sd)

    kept = {"mean": mean, "misfit": misfit, "floored": jnp.zeros_like(doubtful), "status": jnp.zeros_like(s.status)}
    args = operands(((fixed.replace(slack=None), _First(mean, misfit, noise_sd, shift * sd)), doubtful, kept))
    results = _where_doubtful(args, tuple(Output.like(*item) for item in args[-1].items()), implementation)

    misfit, moves = results["misfit"], ~results["floored"] & (results["misfit"] > 0)
    ratio = jnp.where(moves, unit / jnp.where(moves, misfit, 1), 0)
    misfit *= jnp.sqrt(1 + only_tangent(finite(s.chi2)) * ratio * ratio)
    s = s._replace(mean=results["mean"] + only_tangent(finite(s.mean)))
    return refused(s, results["status"] != 0, results["status"], keep_models=True), misfit


def _column_lengths(p: Problem) -> Array:
    """At least those of the whitened H, (n, 1), with no pass over a shared H for each problem."""
    if batch_of([p.H, p.noise, *([] if p.mask is None else [p.mask])]) == batch_of([p.H]):
        return norms((finite(p.H) * row_weights(p)).mT)
    variances = noise_variances(p)
    least = jnp.where(variances > 0, variances, jnp.inf).min(-2, keepdims=True, initial=jnp.inf)
    return norms(finite(p.H).mT) / jnp.sqrt(least)


def _lower(args: Any, _: Outputs, target: Target, implementation: str | None) -> Results:
    problems, doubtful, kept = args
    return where_flagged(
        partial(_refine, target=target, implementation=implementation), problems, doubtful, kept, target
    )


def _refine(args: tuple[Problem, _First], target: Target, implementation: str | None) -> Results:
    narrow, u = args[0], args[0].input_roundoff
    p, first = widen(args) if target.has_float64 else args
    # A coefficient that is only the first solve's error would be rounded out of the residuals, and so never mended.
    start = jnp.where(jnp.abs(first.mean) > first.mean_error, first.mean, 0)
    H, y, weights = jnp.where(observed(p), p.H, 0), jnp.where(observed(p), p.y, 0), row_weights(p)
    residual, terms = y - matmul(H, start), matmul(jnp.abs(H), jnp.abs(first.mean))
    unit = jnp.maximum(((jnp.abs(residual) + u * terms) * weights).max(-2, keepdims=True, initial=0), first.noise_sd)
    unit = jnp.where(unit > 0, unit, 1)
    flat = split_flat(p.prior, p.prior_form, H.shape[-1])[0]
    data = narrow_like({"y": residual / unit, "mean": jnp.where(flat, 0, p.mean - start) / unit}, narrow.H)
    s = solve(narrow.replace(**data), implementation or PREFER_KERNEL, ["precision"])

    def chi2_of_rounding(values: Array) -> Array:
        return total(finite(s.precision) * abs2(FLOOR_ROUNDINGS * u * values / unit))

    # Exact rows that agreed to within their rounding no longer do once that is all there is of them.
    solved = s.status == 0
    chi2 = jnp.where(solved, finite(s.chi2), (first.misfit / unit) ** 2)
    of_y, of_H = chi2_of_rounding(y), chi2_of_rounding(terms)
    # Without headroom, the residuals themselves are only right to a rounding of their terms.
    floor = of_y if p.headroom > 1 else jnp.maximum(of_y, of_H)
    # Where the terms far exceed y, residuals of the size of their rounding measure that, and not the noise.
    drowned = (chi2 < of_H) & (of_H > MAX_INFLATION**2 * of_y) & (s.dof >= TELLING_DOF)
    status = jnp.where(drowned, Status.ILL_CONDITIONED, jnp.where(s.status == Status.CONTRADICTORY, 0, s.status))
    return {
        "mean": jnp.where(solved, start + unit * s.mean, first.mean),
        "misfit": unit * jnp.sqrt(jnp.maximum(chi2, floor)),
        "floored": chi2 <= floor,
        "status": jnp.where(solved & (chi2 <= floor), 0, status),
    }


_where_doubtful = Operation("refine", _lower)
