"""The multiplier λ = (y - Hθ) / R of many data that share a model with one noise variance R.

It is as large as y, and to write it would cost more than all the rest of a gradient. Only its products are formed.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import linear_call

from ..._base import Results, Target, adjoint, finite, in_turns, matmul, narrow_like
from ..model import Whitened
from ..problem import Problem
from ..thresholds import MAX_INFLATION
from .rule import Sensitivity, on_data


class _Residuals(NamedTuple):
    """y - Hθ, in parts."""

    y: Array  # 0 where it is not observed
    H: Array
    theta: Array
    is_left_out: Array  # (1, 1), for a problem that has no derivative here

    def formed(self) -> Array:
        return jnp.where(self.is_left_out, 0, self.y - on_data(self.H, self.theta))


class Implied(NamedTuple):
    residuals: _Residuals
    weight: Array  # 1 / R
    misfit: Array  # R |λ|²
    # Whether a product with y, less the same with Hθ, keeps all but two digits and holds no problem that is left out.
    may_cancel_late: Array
    sensitivity: Sensitivity
    target: Target

    @classmethod
    def of(
        cls, p: Problem, model: Whitened, s: Sensitivity, misfit: Array, offset: Array, left_out: Array, target: Target
    ) -> "Implied":
        residuals = _Residuals(p.y if p.mask is None else model.noise.masked(p.y), finite(model.H), s.mean, left_out)
        is_quiet = ((offset**2).sum() <= MAX_INFLATION**2 * misfit.sum()) & ~left_out.any()
        return cls(residuals, finite(1 / narrow_like(p.noise, s.cov)), misfit, is_quiet, s, target)

    @property
    def values(self) -> Array:
        return self.residuals.formed() * narrow_like(self.weight, self.misfit)

    def pull(self, dH: Array) -> Array:
        weighted = narrow_like(dH * self.weight, self.misfit)

        def by_slices(r: _Residuals, bar: Array) -> Array:
            def of_slice(args: tuple[_Residuals, Results]) -> Results:
                return {"H": _summed_outer(args[0].formed(), args[1]["pull"], weighted.shape)}

            return in_turns(of_slice, (r, {"pull": bar}), 2 * r.y.shape[-2] * r.y.dtype.itemsize, self.target)["H"]

        def from_y(r: _Residuals, bar: Array) -> Array:
            of_y, of_theta = (_summed_outer(a, bar, weighted.shape) for a in (r.y, r.theta))
            return of_y - narrow_like(matmul(r.H, narrow_like(of_theta, r.H)), of_y)

        return linear_call(
            lambda fixed, dH: matmul(adjoint(dH), fixed[1].formed()),
            lambda fixed, bar: jnp.conj(lax.cond(fixed[0], from_y, by_slices, fixed[1], bar)),
            (self.may_cancel_late, self.residuals),
            weighted,
        )

    def through_noise(self, K: Array, dR: Array) -> tuple[Array, Array]:
        """K = C Hᴴ / R, the prior's gain is C Zᴴ, and Hᴴλ balances Zᴴ times the prior's multiplier."""
        share, s = narrow_like(dR * self.weight, self.misfit), self.sensitivity
        return -on_data(s.prior_gain * share, s.prior_multiplier), share * self.misfit


def _summed_outer(a: Array, b: Array, like: tuple[int, ...]) -> Array:
    """a bᵀ for two columns, summed over the batch axes along which the shape `like` has size 1."""
    a, axes = jnp.broadcast_to(a, b.shape[:-2] + a.shape[-2:]), list(range(b.ndim - 2))
    kept, row, column = [axis for axis in axes if like[axis] != 1], len(axes), len(axes) + 1
    # XLA's CPU back end is up to three times as fast with the long side last.
    product = jnp.einsum(b[..., 0], [*axes, column], a[..., 0], [*axes, row], [*kept, column, row], precision="highest")
    return lax.optimization_barrier(product).mT.reshape(*like[:-2], a.shape[-2], b.shape[-2])
