"""Telling the noise from the rounding of the inputs.

Rounding moves a row by up to u times its size, |y| or |H||θ|, and looks just like noise. So a noise near that floor
cannot be measured. One that is held there does not describe the data either, which is harmless only if the floor is
negligible beside the changes of y within a problem.

Variances and sizes here are in the unit of the standardized y. `rows` is true where y is observed.
"""

import jax.numpy as jnp
from jax import Array

from .._base import finite, matmul, roundoff, total
from .._solver import observed
from .scoring import Unknowns
from .search import Climb
from .standardize import Standardized

# The least standard deviation, in roundings of a row's size. Rounding adds under 1% to a noise this large.
NOISE_ROUNDINGS = 8.0
# A standard deviation is negligible under this many roundings of the range of y. That allows y an offset of
# some 100 times its range, and no more.
NEGLIGIBLE_ROUNDINGS = 1000.0


def noise_floors(standard: Standardized) -> Array:
    """For each problem, the least variance that can be told from the rounding of y."""
    return _floor(_size_of_y(standard), observed(standard.given))


def lost_to_rounding(unknowns: Unknowns, standard: Standardized, end: Climb, rows: Array) -> Array:
    """For each problem, whether its noise is down at the floor, and that leaves it no fit."""
    terms = matmul(jnp.abs(standard.given.H), jnp.abs(standard.theta(end.point, end.score.posterior_mean)))
    floor = _floor(jnp.maximum(_size_of_y(standard), terms / standard.unit), rows)
    y = standard.given.y / standard.unit
    highest = jnp.where(rows, y.real, -jnp.inf).max(-2, keepdims=True)
    lowest = jnp.where(rows, y.real, jnp.inf).min(-2, keepdims=True)
    if standard.held_variances is not None:
        negligible = (NEGLIGIBLE_ROUNDINGS * roundoff(y.dtype) * finite(highest - lowest)) ** 2
        variance = _mean(standard.held_variances, rows)
        return (variance > 0) & (variance < floor) & (floor > negligible)

    observes = total(rows) > 0
    if unknowns.noise_per_problem:
        observes &= highest > lowest  # one constant series among others is no failure
    else:
        floor = jnp.mean(floor, where=observes)
    observes &= (rows & (y != 0)).any()  # zeros are not rounded
    # The search may have had to stop higher, and need not have landed on its floor exactly.
    floor = jnp.maximum(floor, 1.1 * end.floor)
    # A noise that falls to 0 because the prior explains every row, and leaves it none, has no rounding in it.
    return observes & (end.point.noise < floor) & (end.score.dof > 0.5)


def _size_of_y(standard: Standardized) -> Array:
    """y is rounded as it is given, and again once it is standardized."""
    return jnp.maximum(jnp.abs(standard.given.y) / standard.unit, jnp.abs(standard.problem.y))


def _floor(size: Array, rows: Array) -> Array:
    mean_square = finite(_mean(size**2, rows))
    # A y of zeros has no rounding, and would let its noise fall for ever.
    return (NOISE_ROUNDINGS * roundoff(size.dtype)) ** 2 * jnp.where(mean_square > 0, mean_square, 1)


def _mean(a: Array, rows: Array) -> Array:
    return total(jnp.where(rows, a, 0)) / total(rows)
