"""The load stage of the fast path, and the choice of a side on which to factor.

With the prior P = L Lᴴ and the noise R = N Nᴴ, put θ = μ + Lz, A = N⁻¹HL and b = N⁻¹(y - Hμ). Then z minimises
|b - Az|² + |z|², and the minimum is χ². That takes the Cholesky factor of I + AᴴA, on the side of the unknowns, or of
I + AAᴴ, on that of the observations.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import adjoint, column_norms, every, narrow_like, total
from ..problem import Form, Problem
from .inputs import Noise, in_range, is_slanted, split_prior
from .rounding import prior_spread
from .routines import SharedModel

# From this many problems for each model, and as many as its smaller side, it is worth float64 and two more products.
MANY = 8


def is_many(p: Problem, batch: tuple[int, ...], shared: tuple[int, ...]) -> bool:
    """Whether `batch` has many entries for each of the batch `shared`."""
    sizes = [size for size, own in zip(batch, shared, strict=True) if own != size]
    return any(map(jax.export.is_symbolic_dim, sizes)) or math.prod(sizes) >= max(MANY, min(p.H.shape[-2:]))


def serves_many(p: Problem) -> bool:
    return is_many(p, p.batch, p.model_batch)


def is_wide(p: Problem) -> bool:
    """Whether the observations are the smaller side, by enough to make up for what it cannot do."""
    m, n = p.H.shape[-2:]
    return 0 < 3 * m <= 2 * (min(n, p.prior.shape[-1]) if p.prior_form == Form.FACTOR else n)


class Fitted(NamedTuple):
    """What the apply stage makes of the data."""

    mean: Array
    chi2: Array
    residual: Any  # (m, 1), whitened, if it was needed
    offset: Any = None  # as in `Products`, if they have it
    error: Any = 0.0  # by how many roundings of a standard deviation a solve without refinement may miss the mean
    z: Any = None  # on the side of the unknowns


class Whitened(NamedTuple):
    """A model as it is loaded."""

    noise: Noise
    rows: Array  # how many are observed
    H: Array  # (m, n), 0 where y is not observed
    white_H: Array  # N⁻¹H
    column_lengths: Array  # (n, 1), of H over the noise's standard deviations
    flat: Array  # (n, 1)
    prior: Array  # with variance 1 where it is flat
    spread: Array  # (n, 1), the prior's standard deviations, and 0 where it is flat
    usable: Array  # (1, 1), whether the noise is valid and every square is well within the type's range
    headroom: float

    def for_products(self, Q: Array, p: Problem, **more: Array) -> SharedModel:
        """What gives Qᴴb for the data of `p`. Dense noise is undone within the projection."""
        noise, Q = self.noise, self.noise.masked(Q)
        weights = noise.masked(1 / noise.sd if noise.factor is None else jnp.ones_like(noise.sd))
        projection = adjoint(Q if noise.factor is None else noise.unwhiten(Q))
        H, weights, projection, more = narrow_like((self.H, weights, projection, more), p.H)
        return SharedModel(H, weights, p.mask is not None, projection, **more)


def load(p: Problem) -> Whitened:
    noise, (flat, prior) = Noise.of(p), split_prior(p)
    H = noise.masked(p.H)
    sd, fixed_H, fixed_prior = lax.stop_gradient((noise.sd, H, prior))
    lengths, spread = column_norms(fixed_H * (1 / sd)), jnp.where(flat, 0, prior_spread(fixed_prior, p.prior_form))
    largest, smallest = in_range(p)
    usable = (
        noise.valid & every((sd**2 > smallest) & (sd**2 < largest)) & every(jnp.maximum(lengths, spread) ** 2 < largest)
    )
    usable &= ~is_slanted(p)
    return Whitened(noise, total(noise.observed), H, noise.whiten(H), lengths, flat, prior, spread, usable, p.headroom)


def inflation_by_data(model: Whitened, noise_gain: Array) -> Array:
    """A bound on (|I - KH| spread / sd)², by how much the data magnify a change in the prior: see rounding.py."""
    return 1 + 4 * noise_gain**2 * total((model.column_lengths * model.spread) ** 2)
