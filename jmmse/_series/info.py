"""What the filter and the smoother report beside the states."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base import jit
from .._info import Info
from .._solver import Status

CAUSES = {
    Status.INVALID_PRIOR: "the prior holds NaN or inf, or its covariance has a negative variance or is not symmetric "
    "and positive semidefinite.",
    Status.INVALID_NOISE: "the noise has a negative or NaN variance, or is a matrix that is not symmetric and, apart "
    "from rows of zeros, positive definite at this precision. Give a table of variances as jmmse.Diagonal.",
    Status.CONTRADICTORY: "an exact observation in y (noise 0) contradicts what the prior and the earlier ones hold "
    "to be certain. Give the noise or the process noise a positive variance.",
    Status.OVERFLOW: "a number in the series or in its states is too large for this precision. Rescale to units "
    "nearer 1, and see whether the transition makes a state grow that no observation holds in check. For a flat "
    "prior or a missing observation, give a variance of inf.",
    Status.ILL_CONDITIONED: "rounding H or the transition could change the answer: a column of H is far from 0 beside "
    "its spread, rows are nearly dependent, or a large state is carried for many steps with next to no process noise. "
    "Or exact readings are too large beside their changes. Subtract a reference from such a column, state or reading, "
    "or make a vague prior flat with a variance of inf.",
    Status.IMPRECISE_COVARIANCE: "the covariance of the prior or of the process noise is so nearly singular that "
    "rounding its entries could change the answer. Give it as jmmse.Factor, or make a coordinate of the prior flat "
    "with a variance of inf in place of a huge one.",
}


class SeriesInfo(Info):
    """The `Info` of each series, which also says where one failed.

    Attributes:
        step: The step at which a series failed, counted from 0, and -1 for one that did not.

    >>> model = dict(noise=1.0, transition=[[1.0]], process_noise=1.0, check=False)
    >>> _, info = jmmse.kalman_filter(jmmse.Gaussian([0.0], 1.0), [[1.0]], [[0.0], [1.0], [np.nan]], **model)
    >>> jmmse.Status(int(info.status)).name, int(info.step)
    ('INVALID_Y', 2)
    """

    _fields = ("step", *Info._fields)  # type: ignore[assignment]
    step: Array

    def __init__(self, step: Array, *args: Any, **kwargs: Any) -> None:
        info = Info(*args, **kwargs)
        self._set_fields(step, *(getattr(info, name) for name in Info._fields))

    def _raise_with(self, causes: Mapping[Status, str]) -> None:
        super()._raise_with({**CAUSES, **causes})

    def _where_it_failed(self, position: int) -> str:
        return f" at step {int(_entry(self.step, position))}"


@jit
def _entry(a: Array, position: int) -> Array:
    """By a reduction, whose result is on every host."""
    return jnp.where(jnp.arange(a.size).reshape(a.shape) == position, a, 0).sum()
