"""Telling the noise from the rounding of the inputs.

Rounding moves a row by up to u times its size, |y| + |H||θ|, and looks just like noise. So a noise near that level
cannot be measured, and one that is held there does not describe the data. If the level is negligible beside the
changes of y within a problem, the data are as good as free of noise. If not, an offset has used up their digits.
"""

import jax.numpy as jnp
from jax import Array

from .._base import finite, roundoff, total
from .scoring import Unknowns

# The least standard deviation, in roundings of a row's size. Rounding adds under 1% to a noise this large.
NOISE_ROUNDINGS = 8.0
# A standard deviation is negligible under this many roundings of the range of y. That allows y an offset of
# some 50 times its range, and no more.
NEGLIGIBLE_ROUNDINGS = 1000.0


def noise_floor(size: Array, rows: Array) -> Array:
    """The least variance that can be told from rounding, for each problem. `rows` is true where y is observed."""
    mean_square = finite(total(jnp.where(rows, size**2, 0)) / total(rows))
    return (NOISE_ROUNDINGS * roundoff(size.dtype)) ** 2 * mean_square


def lost_to_offset(unknowns: Unknowns, variance: Array, floor: Array, y: Array, rows: Array) -> Array:
    """For each problem, whether its noise `variance` is down at a `floor` that is not negligible."""
    highest, lowest = (
        extreme(y.real, (-2, -1), keepdims=True, where=rows, initial=none)
        for extreme, none in ((jnp.max, -jnp.inf), (jnp.min, jnp.inf))
    )
    negligible = (NEGLIGIBLE_ROUNDINGS * roundoff(y.dtype) * finite(highest - lowest)) ** 2
    if unknowns.noise_per_problem:
        # One constant series among others is no failure.
        negligible = jnp.where(highest > lowest, negligible, jnp.inf)
    elif unknowns.noise:
        count = jnp.where(total(rows) > 0, 1, 0).astype(floor.dtype)
        variance, floor, negligible = (unknowns.per_variance(count * a) for a in (variance, floor, negligible))
    return (variance > 0) & (variance <= floor) & (floor > negligible) & (total(rows) > 0)
