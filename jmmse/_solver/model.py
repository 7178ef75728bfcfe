"""The load stage of the information form and the gain form: a model in whitened coordinates.

With the prior P = L Lᴴ and the noise R = N Nᴴ, put θ = μ + Lz, A = N⁻¹HL and b = N⁻¹(y - Hμ). Then z minimises
|b - Az|² + |z|², and the minimum is χ². That takes the Cholesky factor of I + AᴴA in the information form, or of
I + AAᴴ in the gain form.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._base import column_norms, every, matmul, total
from .inputs import Noise, in_range, is_slanted, split_prior
from .problem import Problem
from .rounding import prior_spread


class Whitened(NamedTuple):
    noise: Noise
    rows: Array  # how many are observed
    H: Array  # (m, n), 0 where y is not observed
    white_H: Array  # N⁻¹H
    column_lengths: Array  # (n, 1), of H over the noise's standard deviations
    flat: Array  # (n, 1)
    prior: Array  # with variance 1 where it is flat
    spread: Array  # (n, 1), the prior's standard deviations, and 0 where it is flat
    usable: Array  # (1, 1), whether the noise is valid and every square is well within the type's range
    headroom: float  # of the arithmetic in which it is factored

    def innovation(self, p: Problem) -> Array:
        """b, for the data of `p`."""
        if self.noise.factor is None:  # which needs no whitened copy of H
            return self.noise.whiten(self.noise.masked(p.y) - matmul(self.H, p.mean))
        return self.noise.whiten(self.noise.masked(p.y)) - matmul(self.white_H, p.mean)


def load(p: Problem, noise: Noise | None = None) -> Whitened:
    """`noise` whitens the rows in place of that of `p`."""
    noise, (flat, prior) = noise or Noise.of(p), split_prior(p)
    H = noise.masked(p.H)
    sd, fixed_H, fixed_prior = lax.stop_gradient((noise.sd, H, prior))
    lengths, spread = column_norms(fixed_H * (1 / sd)), jnp.where(flat, 0, prior_spread(fixed_prior, p.prior_form))
    largest, smallest = in_range(p)
    usable = (
        noise.valid & every((sd**2 > smallest) & (sd**2 < largest)) & every(jnp.maximum(lengths, spread) ** 2 < largest)
    )
    usable &= ~is_slanted(p)
    return Whitened(noise, total(noise.observed), H, noise.whiten(H), lengths, flat, prior, spread, usable, p.headroom)
