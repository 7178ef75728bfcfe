"""A joint covariance matrix with the noise of the given coordinates on its diagonal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._base import diagonal, diagonal_matrix, finite, only_tangent
from .._covariance import Dense
from .._gaussian import Gaussian


class NoisyJoint(NamedTuple):
    """The quick route factors `cov`. The other restores the joint from it, so a batch of matrices is stored once."""

    mean: Array  # (n, 1)
    cov: Array  # (n, n)
    noise: Array | None = None  # (n, 1), what was added
    variances: Array | None = None  # (n, 1), the joint's own, whose digits the sum may have lost

    @classmethod
    def of(cls, mean: Array, cov: Array, noise: Array) -> "NoisyJoint":
        return cls(mean, cov + diagonal_matrix(noise), noise, lax.stop_gradient(diagonal(cov)))

    def without_noise(self) -> Gaussian:
        cov = self.cov
        if self.noise is not None and self.variances is not None:
            variances = self.variances + only_tangent(finite(diagonal(cov) - self.noise))
            real = jnp.where(jnp.eye(cov.shape[-1], dtype=bool), variances, cov.real)
            cov = lax.complex(real, cov.imag) if jnp.iscomplexobj(cov) else real
        return Gaussian._from_column(self.mean, Dense._from_fields(cov))
