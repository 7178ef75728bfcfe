"""A prior that is given as a `Precision` DᴴD, posed as the solver takes it: flat, with rows Dθ = Dμ of unit noise.

Those r rows have the prior's exponent. Their density has r factors of √(2π) where the prior's has one for each
direction that is not flat, and it lacks the prior's determinant. `Posed.corrected` makes up for both.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ._base import (
    Results,
    as_result_of,
    block_diagonal,
    density_power,
    every,
    finite,
    float_type,
    matmul,
    operands,
    product,
    stack,
)
from ._covariance import Covariance
from ._gaussian import Precision, rounding_of
from ._solver import (
    OF_MODEL,
    PREFER_KERNEL,
    RANK_ROUNDINGS,
    Form,
    GainBound,
    Problem,
    Solution,
    Status,
    clearly_survives_precision_error,
    fall_back,
    is_precise_enough,
    row_terms,
    solve,
    solve_pending,
    survives_precision_error,
)


class Posed(NamedTuple):
    """A batch of problems under any prior. The added rows are those of a `Precision`."""

    problem: Problem
    added_rows: int = 0
    log_constant: Any = 0.0  # what the problem's log evidence lacks
    nullity: Any = 0.0  # how many directions are flat
    repeats: Any = 0.0  # how many of the added rows depend on the others
    dense: Array | None = None  # Λ, if it is its entries that were rounded, and not those of D

    def solve(self, implementation: str | None, extras: Collection[str] = ()) -> Solution:
        """As the solver's `solve`, for the rows that were given."""
        return self.corrected(self.solve_problem(implementation, extras), implementation)

    def solve_problem(self, implementation: str | None, extras: Collection[str] = ()) -> Solution:
        """The solution of `problem`, with all its rows.

        The solver takes the rounding of D to act on θ, though it acts on θ - μ. What it refuses for that is solved
        for θ - μ, unless y is imprecise, which it can then no longer see.
        """
        p, first = self.problem, solve(self.problem, implementation, extras)
        if not self.added_rows:
            return first
        retry = ((first.status == Status.ILL_CONDITIONED) | (first.status == Status.IMPRECISE_Y)) & ~every(p.mean == 0)
        options = dict(added_rows=self.added_rows, implementation=implementation or PREFER_KERNEL, extras=tuple(extras))
        return Solution(**fall_back(first.as_results(), retry, _about_the_mean, p, retry, **options))

    def solve_pending(self, earlier: Solution, implementation: str | None) -> Solution:
        """As the solver's `solve_pending`. The problems that `earlier` has settled are already corrected."""
        earlier = earlier._replace(log_evidence=earlier.log_evidence - self.log_constant)
        return self.corrected(solve_pending(self.problem, earlier, implementation), implementation)

    def corrected(self, s: Solution, implementation: str | None, noise_sd: Any = 1.0) -> Solution:
        """From a solution of `problem`, whose covariances are in units of `noise_sd` squared."""
        if self.added_rows:
            m = self.problem.H.shape[-2] - self.added_rows
            s = s._replace(
                dof=s.dof - self.repeats,
                gain=None if s.gain is None else s.gain[..., :m],
                multiplier=None if s.multiplier is None else s.multiplier[..., :m, :],
                precision=None if s.precision is None else s.precision[..., :m, :],
            )
        if isinstance(self.log_constant, Array):
            s = s._replace(log_evidence=s.log_evidence + self.log_constant.astype(s.log_evidence.dtype))
        return s if self.dense is None else self._refused_if_imprecise(s, implementation, noise_sd)

    def _refused_if_imprecise(self, s: Solution, implementation: str | None, noise_sd: Any) -> Solution:
        """Where rounding the entries of a dense precision could change the answer."""
        assert self.dense is not None
        distance = jnp.abs(s.mean - self.problem.mean) / noise_sd
        p, precision, var, distance = lax.stop_gradient((self.problem, self.dense, s.var, distance))
        is_clear = clearly_survives_precision_error(_error_of(precision), var, distance)
        found = fall_back(
            {"survives": is_clear}, ~is_clear, _entry_by_entry, p, precision, distance, implementation=implementation
        )
        return as_results_of(self.problem, refused(s, ~found["survives"], Status.IMPRECISE_COVARIANCE))

    def gain_bound(self, var: Array) -> GainBound:
        """For the rows that were given, from the posterior's variances."""
        bound = GainBound.of(self.problem, var, None if self.dense is None else _error_of(self.dense))
        return bound._replace(weights=bound.weights[..., : self.problem.H.shape[-2] - self.added_rows, :])


def pose(p: Problem, cov: Covariance) -> Posed:
    """`p`, whose prior has the covariance `cov`. As rows, a `Precision` needs no inverse, and keeps its digits."""
    if not isinstance(cov, Precision):
        return Posed(p, log_constant=cov._log_flat_density())
    (m, n), (D, log_det, nullity) = p.H.shape[-2:], cov._penalty(p.H.dtype)
    p, D = operands((p.replace(slack=None), D))
    r, valid, D = D.shape[-2], every(jnp.isfinite(D)), finite(D)
    if p.noise_form == Form.DIAGONAL:
        noise = _extended(jnp.broadcast_to(p.noise, (*p.noise.shape[:-2], m, 1)), r, 1)
    else:
        noise = block_diagonal(p.noise, r, 1)
    problem = p.replace(
        prior=jnp.where(valid, jnp.inf, jnp.nan).astype(log_det.dtype),
        prior_form=Form.DIAGONAL,
        H=stack(p.H, D),
        y=stack(p.y, product(D, p.mean)),
        noise=noise,
        mask=None if p.mask is None else _extended(p.mask, r, True),
        fast_only=False,  # a solution that has been corrected cannot be taken up again
    )
    power, repeats = density_power(D.dtype), r - (n - nullity)
    log_constant = power * (log_det + repeats * math.log(math.pi / power))
    dense = cov._array.astype(float_type(cov._array)) if cov._is_dense else None
    return Posed(operands(problem), r, log_constant, nullity, repeats, dense)


def refused(s: Solution, where: Array, status: Status | Array, keep_models: bool = False) -> Solution:
    """`s` with this `status` and NaN for more of its problems. A model that others share keeps its results.

    With `keep_models` every model does, and so stays shared under ``vmap``.
    """
    where &= s.status == 0

    def blank(name: str, a: Array | None) -> Array | None:
        kept = a is None or name == "slack" or (name in OF_MODEL and (keep_models or a.shape[:-2] != where.shape[:-2]))
        return a if kept else jnp.where(where, jnp.int32(status) if name == "status" else jnp.nan, a)  # type: ignore[arg-type]

    return Solution(*map(blank, s._fields, s))


def as_results_of(inputs: Any, s: Solution) -> Solution:
    """`s`, with `as_result_of` on each problem's own results."""
    return s._replace(**{name: as_result_of(inputs, getattr(s, name)) for name in ("mean", "log_evidence", "chi2")})


def _extended(column: Array, count: int, value: Any) -> Array:
    return jnp.pad(column, [(0, 0)] * (column.ndim - 2) + [(0, count), (0, 0)], constant_values=value)


def _about_the_mean(p: Problem, retry: Array, added_rows: int, implementation: str, extras: Collection[str]) -> Results:
    fixed, is_given = lax.stop_gradient(p), jnp.arange(p.H.shape[-2])[:, None] < p.H.shape[-2] - added_rows
    moved = retry & is_precise_enough(fixed, jnp.where(is_given, row_terms(fixed, fixed.mean), 0))
    origin = jnp.where(moved, p.mean, 0)
    y = jnp.where(moved & ~is_given, 0, p.y - matmul(finite(p.H), origin))
    s = solve(p.replace(y=y, mean=p.mean - origin), implementation, extras)
    return s._replace(mean=s.mean + origin).as_results()


def _entry_by_entry(p: Problem, precision: Array, distance: Array, implementation: str | None) -> Results:
    cov = solve(p.without_data(), implementation or PREFER_KERNEL).cov
    return {"survives": survives_precision_error(_error_of(precision), cov, distance)}


def _error_of(precision: Array) -> Array:
    return RANK_ROUNDINGS * rounding_of(precision, precision.dtype) * jnp.abs(precision)
