"""The prior and the likelihood, each as independent Gaussian rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import diagonal_matrix, matmul, roundoff
from .._solver import Form, Problem, as_innovations, observed


class Density(NamedTuple):
    """One factor of Bayes' rule: the k entries of Z(target - Xθ) are independent, each N(0, sd²), and det Z = 1."""

    X: Array  # (k, n)
    target: Array  # (k, 1)
    Z: Any  # (k, k), or None for the identity
    sd: Array  # (k, 1): 0 for a row that is exact, inf for one that is flat or missing
    spread: Array  # (k, 1), the standard deviations before Z, and 0 for inf
    play: Array  # (k, 1), the largest sd that rounding could have hidden in a row
    form: Form

    def rows(self, a: Array) -> Array:
        """Z a."""
        return a if self.Z is None else matmul(self.Z, a)

    def columns(self, a: Array) -> Array:
        """a Z."""
        return a if self.Z is None else matmul(a, self.Z)

    def absolute(self) -> "Density":
        """The same with |Z|, which bounds rounding."""
        return self if self.Z is None else self._replace(Z=jnp.abs(self.Z))

    def size(self, theta: Array) -> Array:
        """How large the terms of target - Xθ are."""
        return jnp.abs(self.target) + matmul(jnp.abs(self.X), jnp.abs(theta))


def prior_density(p: Problem) -> Density:
    """p(θ)."""
    n = p.H.shape[-1]
    return _density(jnp.eye(n, dtype=p.H.dtype), p.mean, p.prior, p.prior_form, p)


def likelihood(p: Problem) -> Density:
    """p(y given θ)."""
    seen = observed(p)
    missing = jnp.where(seen, 0, jnp.inf)
    if p.noise_form == Form.DENSE:
        noise = jnp.where(seen & seen.mT, p.noise, diagonal_matrix(missing))
    else:
        noise = jnp.where(seen, p.noise, missing)
    return _density(jnp.where(seen, p.H, 0), jnp.where(seen, p.y, 0), noise, p.noise_form, p)


def _density(X: Array, target: Array, cov: Array, form: Form, p: Problem) -> Density:
    if form == Form.DIAGONAL:
        sd = jnp.sqrt(cov) * jnp.ones((X.shape[-2], 1), cov.dtype)
        return Density(X, target, None, sd, jnp.where(sd < jnp.inf, sd, 0), jnp.zeros_like(sd), form)
    split = as_innovations(p.replace(prior=cov, prior_form=form, H=X.mT))
    spread = jnp.where(split.spread < jnp.inf, split.spread, 0)
    play = jnp.maximum(split.play, 2 * roundoff(cov.dtype) * spread)
    return Density(X, target, split.Z, split.sd, spread, jnp.where(split.sd < play, play, 0), form)
