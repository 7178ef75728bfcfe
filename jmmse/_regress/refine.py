"""Refinement and a second verdict, for the problems whose σ turns out to be near the rounding of their data.

The solver took σ for 1, and so may have spent too few digits on them, and judged their rounding too kindly. Their
residuals are found in float64, and solved for again in units of their own size. The solver then judges the data at the
σ that this gives, as it would for `posterior`.

Two kinds of problem would fail that test through no fault of their rounding: one that fits exactly, and one with so few
degrees of freedom that its residuals may be small by chance. Their σ is raised to a *floor* that covers the rounding
which shows in residuals. The rounding of a precise row of high leverage never shows there, and is still refused.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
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
    column_norms,
    finite,
    matmul,
    narrow_like,
    norms,
    only_tangent,
    operands,
    ratio_or_zero,
    round_width,
    total,
    where_flagged,
    widen,
)
from .._penalty import Posed, refused
from .._solver import (
    AGREEMENT_ROUNDINGS,
    MAX_INFLATION,
    MAX_MEAN_SHIFT,
    PREFER_KERNEL,
    Problem,
    Solution,
    Status,
    first_fault,
    is_slanted,
    largest_shift,
    observed,
    solve,
    split_flat,
)
from .._tails import MAX_DOF
from .scale import is_of_scale, noise_variances, row_weights

# The solve errs as this many roundings of Hθ would, at most: the margin of its fast path, for both y and H.
SOLVE_ROUNDINGS = 64.0
# The spacing of the numbers, in roundings: a residual of this size may be nothing else.
SPACING = 2.0
# With fewer degrees of freedom than this, some series of a large batch fit to within rounding by chance.
TELLING_DOF = 3
# The floor, in lengths of the whitened rounding: twice what the solver asks.
FLOOR = 2 / MAX_MEAN_SHIFT


class Doubt(NamedTuple):
    """What the first solve gave, with no derivatives."""

    mean: Array
    misfit: Array  # the root of χ²
    earlier_misfit: Array
    dof: Array  # of both
    mean_error: Array  # (n, 1), a bound
    doubtful: Array

    @classmethod
    def of(cls, p: Problem, s: Solution, unit: Array | float, earlier_misfit: Array, dof: Array) -> "Doubt":
        p, s, earlier_misfit, dof = lax.stop_gradient((p, s, earlier_misfit, dof))
        lengths, sd, misfit = _column_lengths(p), jnp.sqrt(s.var), unit * jnp.sqrt(finite(s.chi2))
        noise_sd = jnp.hypot(misfit, earlier_misfit) / jnp.sqrt(dof)
        # As in the solver's fast path: through the terms of Hθ, and through the pull of the residuals.
        offset, u = total(lengths * (jnp.abs(s.mean) + jnp.abs(p.mean))), p.input_roundoff
        shift = u * (SOLVE_ROUNDINGS * offset + total(lengths * sd) * misfit / MAX_MEAN_SHIFT)
        # The first verdict holds for any σ from `unit` up.
        keeps_verdict = (noise_sd >= unit) | (
            largest_shift(p, lengths, sd, offset, misfit) <= MAX_MEAN_SHIFT * noise_sd
        )
        doubtful = (s.status == 0) & ~((shift <= noise_sd) & keeps_verdict)
        return cls(s.mean, misfit, earlier_misfit, dof, shift * sd, doubtful)

    def noise_sd(self, misfit: Array) -> Array:
        return jnp.hypot(misfit, self.earlier_misfit) / jnp.sqrt(self.dof)


def refined(posed: Posed, s: Solution, unit: Array, first: Doubt, implementation: str | None) -> tuple[Solution, Array]:
    """`s` with a mean that is accurate beside σ, and its misfit. Their derivatives are those of `s`."""
    fixed = lax.stop_gradient(posed.problem.marked().replace(slack=None))
    kept = {"mean": first.mean, "misfit": first.misfit}
    kept |= {"floored": jnp.zeros_like(first.doubtful), "status": jnp.zeros_like(s.status)}
    args = operands(((fixed, first), first.doubtful, kept))
    outputs = tuple(Output.like(*item) for item in args[-1].items())
    results = _where_doubtful(args, outputs, (posed.added_rows, implementation or PREFER_KERNEL))

    misfit, moves = results["misfit"], ~results["floored"] & (results["misfit"] > 0)
    ratio = jnp.where(moves, unit / jnp.where(moves, misfit, 1), 0)
    misfit *= jnp.sqrt(1 + only_tangent(finite(s.chi2)) * ratio * ratio)
    s = s._replace(mean=results["mean"] + only_tangent(finite(s.mean)))
    return refused(s, results["status"] != 0, results["status"], keep_models=True), misfit


def _column_lengths(p: Problem) -> Array:
    """At least those of the whitened H, (n, 1), with no pass over a shared H for each problem."""
    if batch_of([p.H, p.noise, *([] if p.mask is None else [p.mask])]) == batch_of([p.H]):
        return column_norms(jnp.where(observed(p), p.H, 0) * row_weights(p))
    variances = noise_variances(p)
    least = jnp.where(variances > 0, variances, jnp.inf).min(-2, keepdims=True, initial=jnp.inf)
    return column_norms(finite(p.H)) / jnp.sqrt(least)


def _lower(args: Any, _: Outputs, target: Target, options: tuple[int, str]) -> Results:
    problems, doubtful, kept = args
    batch = batch_of(jax.tree.leaves(args))
    kept, size = {name: jnp.broadcast_to(a, batch + a.shape[-2:]) for name, a in kept.items()}, math.prod(batch)
    width = round_width(size) if target.is_one_device and size > round_width(size) else None
    return where_flagged(partial(_refine, target, *options), problems, doubtful, kept, width)


def _refine(target: Target, added_rows: int, implementation: str, args: tuple[Problem, Doubt]) -> Results:
    narrow, u = args[0], args[0].input_roundoff
    p, first = widen(args) if target.has_float64 else args

    def in_units(unit: Array, y: Array, mean: Array) -> Problem:
        return narrow.replace(**narrow_like({"y": y / unit, "mean": mean / unit}, narrow.H))

    # The residuals are taken from `start`, and narrowed for the second solve. If y is constant, its first slope is pure
    # error, and the residuals that this leaves are too small to survive beside those of the level. So it starts at 0.
    start = jnp.where(jnp.abs(first.mean) > first.mean_error, first.mean, 0)
    H, y, weights = jnp.where(observed(p), p.H, 0), jnp.where(observed(p), p.y, 0), row_weights(p)
    residual, terms = y - matmul(H, start), matmul(jnp.abs(H), jnp.abs(first.mean))
    largest = ((jnp.abs(residual) + u * terms) * weights).max(-2, keepdims=True, initial=0)
    unit = _positive(jnp.maximum(largest, first.noise_sd(first.misfit)))
    flat = split_flat(p.prior, p.prior_form, H.shape[-1])[0] & ~is_slanted(p)
    s = solve(in_units(unit, residual, jnp.where(flat, 0, p.mean - start)), implementation, ["precision"])

    def chi2_of_rounding(values: Array) -> Array:
        return total(finite(s.precision) * abs2(SPACING * u * values / unit))

    # The residuals of repeated exact rows are pure rounding, so the second solve may call them contradictory. The first
    # estimate then stands.
    solved = s.status == 0
    mean = jnp.where(solved, start + unit * s.mean, first.mean)
    chi2 = jnp.where(solved, finite(s.chi2), (first.misfit / unit) ** 2)
    of_y, of_H = chi2_of_rounding(y), chi2_of_rounding(terms)
    of_both = jnp.maximum(of_y, of_H)

    # Precise rows can hide the others' residuals under their own rounding, so the unweighted ones must be small too.
    is_rounding = norms((y - matmul(H, mean)).mT) <= AGREEMENT_ROUNDINGS * u * norms((jnp.abs(y) + terms).mT)
    # Where the terms of Hθ far exceed y, their rounding may have drowned a noise that y itself shows.
    drowned = (of_H > MAX_INFLATION**2 * of_y) & (chi2 > of_y) & (p.headroom > 1)
    has_floor = (((chi2 <= of_both) & is_rounding & ~drowned) | (first.dof < TELLING_DOF)) & (first.dof < MAX_DOF)
    residual_share = total(finite(s.precision) * noise_variances(p).clip(max=p.limits.max)) / total(observed(p))
    floor = jnp.where(has_floor, FLOOR**2 * finite(s.dof) * ratio_or_zero(of_both, residual_share), 0)
    misfit = unit * jnp.sqrt(jnp.maximum(chi2, floor))

    at_sigma = in_units(_positive(first.noise_sd(misfit)), p.y, p.mean)
    verdict = Posed(at_sigma, added_rows).solve_problem(implementation).status
    status = first_fault(
        (~solved & (s.status != Status.CONTRADICTORY), s.status),
        (is_of_scale(verdict), verdict),
    )
    return {"mean": mean, "misfit": misfit, "floored": chi2 <= floor, "status": status}


def _positive(unit: Array) -> Array:
    """1 in place of the unit of data that are all 0."""
    return jnp.where(unit > 0, unit, 1)


_where_doubtful = Operation("refine", _lower)
