"""The multiplier λ = (y - Hθ) / R of many data that share a model with one noise variance R.

It is as large as y, and to write it would cost more than all the rest of a gradient. Only its products are formed.
"""

from typing import NamedTuple

from jax import Array

from ..._base import adjoint, finite, narrow_like
from ..factor import Residuals
from ..model import Whitened
from ..problem import Problem
from ..thresholds import MAX_INFLATION
from .rule import Sensitivity


class Implied(NamedTuple):
    residuals: Residuals
    weight: Array  # 1 / R
    misfit: Array  # R |λ|²

    @classmethod
    def of(cls, p: Problem, model: Whitened, s: Sensitivity, misfit: Array, offset: Array, counts: Array) -> "Implied":
        y = p.y if p.mask is None else model.noise.masked(p.y)
        is_quiet = (offset**2).sum() <= MAX_INFLATION**2 * misfit.sum()
        return cls(
            Residuals(y, finite(model.H), s.mean, counts, is_quiet), finite(1 / narrow_like(p.noise, s.cov)), misfit
        )

    @property
    def values(self) -> Array:
        return self.residuals.formed() * narrow_like(self.weight, self.misfit)

    def pull(self, s: Sensitivity, dH: Array) -> Array:
        return s.on_data(adjoint(dH * self.weight), self.residuals)

    def through_noise(self, s: Sensitivity, dR: Array) -> tuple[Array, Array]:
        """K = C Hᴴ / R, the prior's gain is C Zᴴ, and Hᴴλ balances Zᴴ times the prior's multiplier."""
        share = narrow_like(dR * self.weight, self.misfit)
        return s.on_data(s.prior_gain * share, s.prior_multiplier), share * self.misfit
