"""The interface of the information form, the gain form and a shared design."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from jax import Array, lax

from ..._base import roundoff, row_squares
from ..bound import Exposure
from ..inputs import Noise
from ..model import Whitened
from ..problem import Problem
from ..thresholds import MAX_INFLATION
from .routines import Routines

# The gain form and a design may lose any digits that leave their errors under this share, since their retries cost 20
# to 1,000 times as much. That is more than MAX_INFLATION allows only for float64 inputs.
NEGLIGIBLE_ERROR = 1e-10


class Request(NamedTuple):
    """What is asked of a method."""

    wanted: Collection[str]  # fields of the Solution
    routines: Routines
    # The inputs in which it is being differentiated. A problem is then accepted only if that is accurate too.
    moving: Collection[str] = ()
    serves_many: bool = False  # whether the model is in float64, and meets its data in two matrix products
    headroom: float = 1.0  # of the arithmetic on the data, whatever the model's
    for_design: bool = False  # whether the model is the reference of a design, which wants an eigenbasis

    def wants(self, *names: str) -> bool:
        return any(name in self.wanted for name in names)


class Fitted(NamedTuple):
    """What a factored model makes of its data."""

    mean: Array
    chi2: Array
    offset: Any  # as in bound.py
    multiplier: Any = None  # (m, 1), if it is wanted
    error: Any = 0.0  # by how many roundings of a standard deviation a solve without refinement may miss the mean
    z: Any = None  # in the information form
    exact_chi2: Any = None  # the function that gives it, if `chi2` is a bound that may be loose


class Factored(Protocol):
    """All of a batch of models that does not depend on the data. Only what is called costs anything."""

    @property
    def is_accurate(self) -> Array:
        """Whether the arithmetic has kept the digits of all that is wanted."""

    @property
    def log_sd(self) -> Array:
        """Half the log determinant of the covariance of b."""

    def fit(self, p: Problem, model: Whitened, request: Request) -> Fitted: ...

    def exposure(self, p: Problem, model: Whitened) -> Exposure: ...

    def factor(self) -> Array: ...

    def cov(self) -> Array: ...

    def var(self) -> Array: ...

    def precision(self, noise: Noise) -> Array:
        """The diagonal of S⁻¹."""


def most_inflation(dtype: Any, headroom: float) -> float:
    """For arithmetic in `dtype`."""
    return max(MAX_INFLATION * headroom, NEGLIGIBLE_ERROR / roundoff(dtype))


def inflation_of(variances: Array, T: Array) -> Array:
    """The largest variance inflation factor of a matrix with this diagonal, whose inverse is T Tᴴ."""
    return (variances * row_squares(T)).max(-2, keepdims=True)


def constant(leaf: Any) -> Any:
    """A leaf of a factored model, with no derivative."""
    return lax.stop_gradient(leaf) if isinstance(leaf, Array) else leaf
