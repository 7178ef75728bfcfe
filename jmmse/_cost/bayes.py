"""The two factors of Bayes' rule, the prior and the likelihood, each as independent Gaussian rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import diagonal_matrix, finite, matmul, roundoff
from .._solver import Form, Problem, as_innovations, observed


class Density(NamedTuple):
    """target - Xθ ~ N(0, Σ), written so that the k entries of Z(target - Xθ) are independent, with det Z = 1."""

    X: Array  # (k, n)
    target: Array  # (k, 1)
    Z: Any  # (k, k), or None for the identity
    sd: Array  # (k, 1), of those entries: 0 for one that is exact, inf for one that is flat or missing
    marginal_sd: Array  # (k, 1), the root of the diagonal of Σ, with 0 for inf
    unresolved_sd: Array  # (k, 1), where sd is too small to tell from the rounding of Σ: how large it could be
    form: Form  # in which Σ was given, and so rounded

    def Z_times(self, a: Array) -> Array:
        return a if self.Z is None else matmul(self.Z, a)

    def times_Z(self, a: Array) -> Array:
        return a if self.Z is None else matmul(a, self.Z)

    def abs_Z_times(self, a: Array) -> Array:
        return a if self.Z is None else matmul(jnp.abs(self.Z), a)

    def size(self, theta: Array) -> Array:
        """|target| + |X||θ|. Rounding moves the residual target - Xθ by a share of this."""
        return jnp.abs(self.target) + matmul(jnp.abs(self.X), jnp.abs(theta))


def prior_density(p: Problem) -> Density:
    """p(θ)."""
    n = p.H.shape[-1]
    return _density(jnp.eye(n, dtype=p.H.dtype), p.mean, p.prior, p.prior_form, p)


def likelihood(p: Problem) -> Density:
    """p(y given θ)."""
    rows = observed(p)
    missing = jnp.where(rows, 0, jnp.inf)
    if p.noise_form == Form.DENSE:
        noise = jnp.where(rows & rows.mT, p.noise, diagonal_matrix(missing))
    else:
        noise = jnp.where(rows, p.noise, missing)
    return _density(jnp.where(rows, p.H, 0), jnp.where(rows, p.y, 0), noise, p.noise_form, p)


def _density(X: Array, target: Array, cov: Array, form: Form, p: Problem) -> Density:
    if form == Form.DIAGONAL:
        sd = jnp.sqrt(cov) * jnp.ones((X.shape[-2], 1), cov.dtype)
        return Density(X, target, None, sd, finite(sd), jnp.zeros_like(sd), form)
    split = as_innovations(p.replace(prior=cov, prior_form=form, H=X.mT))
    marginal_sd = finite(split.spread)
    # Even a factor is rounded: a row of it, less its regression on the others, by u on each side.
    unresolved = jnp.maximum(split.unresolved_sd, 2 * roundoff(cov.dtype) * marginal_sd)
    return Density(X, target, split.Z, split.sd, marginal_sd, jnp.where(split.sd < unresolved, unresolved, 0), form)
