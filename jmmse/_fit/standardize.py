"""The batch in units that suit the search: θ = centre + basis θ′ and y = H centre + unit y′.

The stacked H′ then has orthogonal columns, least squares on the stacked y′ gives θ′ = 0, and the entries
of both have mean square 1. A prior that is held keeps its coordinates, and only the unit changes.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import Output, Outputs, Results, abs2, finite, in_float64, matmul, roundoff, sum_to, total
from .._solver import Problem, observed
from .faults import Fault
from .identifiability import undetermined
from .pooling import pooled_inner, whitener
from .scoring import Point, Unknowns

# Columns of unit length count as collinear if a combination of them is within this many roundings of 0.
COLLINEAR_ROUNDINGS = 16.0


class Standardized(NamedTuple):
    """The batch in both units, and the way back."""

    given: Problem
    problem: Problem  # with a y′ for every problem
    held_variances: Any  # (m, 1), of the noise in y′, or None if it is learned
    unit: Array  # (1, 1)
    centre: Any  # (n, 1), or None if the prior is held
    basis: Any  # (n, n), or None
    fault: Any  # what the designs leave undetermined, or 0

    def prior(self, point: Point) -> tuple[Array, Array]:
        """The mean of θ, and a factor of its covariance."""
        return self.centre + matmul(self.basis, point.mean), matmul(self.basis, point.frame) * point.sd.mT

    def noise(self, point: Point) -> Array:
        return point.noise * self.unit * self.unit

    def theta(self, point: Point, z: Array) -> Array:
        """θ, from the solver's coordinates at `point`."""
        return z if self.basis is None else self.prior(point)[0] + matmul(matmul(self.basis, point.frame), z)


class _Batch(NamedTuple):
    H: Array
    y: Array
    observed: Array  # (m, 1), over the axes on which the designs differ
    sound: Array  # (1, 1), whether a problem's inputs are all valid
    least_noise: Array  # (1, 1), of the variances that are held, or 0


def standardize(p: Problem, unknowns: Unknowns, held_variances: Array | None) -> Standardized:
    """`p` must have a y for every problem, and the same number of batch axes in every array."""
    rows = observed(p)
    valid = jnp.isfinite(p.y) & jnp.isfinite(p.H).all(-1, keepdims=True)
    least_noise = jnp.zeros((1, 1), p.y.real.dtype)
    if held_variances is not None:
        held_variances = held_variances.astype(least_noise.dtype)
        valid &= held_variances >= 0
        least_noise += finite(jnp.where(rows & valid, held_variances, jnp.inf).min())
    batch = _Batch(p.H, p.y, rows, total(rows & ~valid) == 0, least_noise)

    n, dtype, one = p.H.shape[-1], p.H.dtype, (1,) * (p.y.ndim - 2)
    shared: Outputs = (Output.over("unit", one, (1, 1), least_noise.dtype),)
    if unknowns.prior:
        shared += (Output.over("centre", one, (n, 1), dtype), Output.over("basis", one, (n, n), dtype))
        shared += (Output.over("fault", one, (1, 1), "int32"),)
    outputs = (Output.like("H", p.H), Output.like("y", p.y), *shared)
    # Float64 keeps a large offset from adding rounding of its own. Sums must not run over the axis of a vmap.
    results = jax.custom_batching.sequential_vmap(partial(in_float64, _change_of_units(unknowns), outputs=outputs))(
        batch
    )
    whole = {o.name: results[o.name].reshape(o.event) for o in shared}
    unit, fault = whole["unit"], whole["fault"][0, 0] if unknowns.prior else 0
    standard = p.replace(H=results["H"], y=results["y"], noise=p.noise / unit / unit)
    held_variances = None if held_variances is None else held_variances / unit / unit
    return Standardized(p, standard, held_variances, unit, whole.get("centre"), whole.get("basis"), fault)


@cache
def _change_of_units(unknowns: Unknowns) -> Callable[[_Batch, Outputs], Results]:
    """The same object at each call, as `in_float64` wants."""
    return partial(_change_units, unknowns)


def _change_units(unknowns: Unknowns, batch: _Batch, outputs: Outputs) -> Results:
    u, used = roundoff(outputs[0].dtype), batch.observed & batch.sound
    rows = jnp.maximum(used.sum(dtype=batch.least_noise.dtype), 1)

    def unit_of(residual: Array) -> Array:
        # The last two terms keep a y that is fitted exactly from sending the noise out of the type's range.
        square = jnp.where(used, abs2(residual) + abs2(u * batch.y), 0).sum() / rows + batch.least_noise
        return jnp.where(square > 0, jnp.sqrt(square), 1)

    if not unknowns.prior:
        unit = unit_of(batch.y)
        return {"H": batch.H / unit, "y": batch.y / unit, "unit": unit}

    # A row of H that problems share is taken once, weighted by its share of all the rows.
    shape = (*batch.H.shape[:-1], 1)
    share = sum_to(used.astype(rows.dtype), shape) / rows
    H = jnp.where(share > 0, batch.H, 0)
    basis, collinear = _orthogonalize(H, share, u)
    orthogonal = matmul(H, basis)
    centre = matmul(basis, pooled_inner(orthogonal, sum_to(jnp.where(used, batch.y, 0), shape) / rows))
    residual = batch.y - matmul(batch.H, centre)
    unit = unit_of(residual)

    A = _grams(orthogonal, batch.observed.astype(rows.dtype) / rows)
    copies = sum_to(batch.sound.astype(rows.dtype), (*A.shape[:-2], 1, 1))
    fault = jnp.where(collinear, Fault.COLLINEAR, undetermined(A, copies, rows if unknowns.noise else None))
    results = {"H": matmul(batch.H, basis), "y": residual / unit, "centre": centre, "basis": basis * unit}
    return results | {"unit": unit, "fault": fault}


def _orthogonalize(H: Array, share: Array, u: float) -> tuple[Array, Array]:
    """A basis in which the columns of H, weighted by `share`, are orthonormal, and whether they are collinear."""
    largest = jnp.abs(H).max(range(H.ndim - 1))
    largest = jnp.where(largest > 0, largest, 1)

    def refine(_: int, basis: Array) -> Array:
        columns = matmul(H, basis)
        return matmul(basis, whitener(pooled_inner(columns * share, columns))[0])

    # A Gram matrix squares the condition number, so a second pass corrects what the first could not see.
    basis = lax.fori_loop(0, 2, refine, jnp.diag(1 / largest).astype(H.dtype))
    # Rounding moves each column by u of its length, and the basis magnifies that.
    lengths = largest * jnp.sqrt((abs2(H / largest) * share).sum(range(H.ndim - 1)))
    magnification = jnp.abs(jnp.where(lengths > 0, lengths, jnp.inf)[:, None] * basis).max()
    collinear = ~(COLLINEAR_ROUNDINGS * u * magnification < 1)
    return jnp.where(collinear, 0, basis), collinear


def _grams(H: Array, weights: Array) -> Array:
    """Hᴴ diag(weights) H for each problem."""
    if all(size == 1 for size in H.shape[:-2]):
        # Weighting H itself would copy it for every problem.
        H = H.reshape(H.shape[-2:])
    return jnp.einsum("...i,...ij,...ik->...jk", weights[..., 0], jnp.conj(H), H, precision=lax.Precision.HIGHEST)
