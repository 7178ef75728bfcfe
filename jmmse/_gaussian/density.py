"""Draws from a Gaussian and its density. Means and points are columns, (..., n, 1)."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    abs2,
    as_factor_of,
    density_power,
    every,
    finite,
    gram,
    hermitian,
    over_batch,
    product,
    real_type,
    safe_sqrt,
    total,
)
from .._covariance import Covariance
from .._solver import Form, Problem, Status, solve
from .affine import finite_part, root


def draw(key: Array, mean: Array, cov: Covariance, implementation: str | None = None) -> Array:
    """One draw for each mean; NaN where a flat direction enters, which has no distribution to draw from."""
    n, dtype = mean.shape[-2], mean.dtype
    is_open, cov = cov._open(n), finite_part(cov, n)
    if cov._form == Form.DIAGONAL:
        offset = safe_sqrt(cov._operands(dtype)[0]) * jax.random.normal(key, mean.shape, dtype)
    else:
        F = drawing_factor(cov, n, dtype, implementation)
        offset = product(F, over_batch(jax.random.normal(key, (*mean.shape[:-2], F.shape[-1], 1), dtype), [F]))
    x = mean + offset
    return jnp.where(is_open | jnp.isnan(x), jnp.nan, x)


def draw_finite(key: Array, zeros: Array, cov: Covariance, implementation: str | None = None) -> Array:
    """Draws of the finite part alone, in the shape of `zeros`. They are right in whatever no flat direction enters."""
    n = zeros.shape[-2]
    return jnp.where(cov._flat(n), 0, draw(key, zeros, finite_part(cov, n), implementation))


def drawing_factor(cov: Covariance, n: int, dtype: jnp.dtype, implementation: str | None = None) -> Array:
    """F with F Fᴴ = cov, which has no flat coordinate. F alone carries the derivative."""
    F, slack = root(cov, n, dtype, None, implementation)
    if slack is None:
        return F
    return as_factor_of(lax.stop_gradient(F), gram(finite(F)) + hermitian(slack))


def log_prob(x: Array, mean: Array, cov: Covariance, implementation: str | None = None) -> Array:
    """The evidence of observing x exactly, (..., 1, 1); -inf where a singular covariance rules x out."""
    n, dtype = mean.shape[-2], mean.dtype
    prior, slack = cov._operands(dtype)
    if cov._form == Form.DIAGONAL:
        return _independent_log_density(x - mean, prior)
    exact = jnp.zeros((1, 1), real_type(dtype))
    p = Problem(mean, prior, slack, jnp.eye(n, dtype=dtype), x, exact, None, cov._form, Form.DIAGONAL)
    return evidence(p, implementation) + cov._log_flat_density()


def evidence(p: Problem, implementation: str | None = None) -> Array:
    """log p(y), which is -inf for a y that is impossible."""
    s = solve(p.replace(only_evidence=True), implementation)
    return jnp.where(s.status == Status.CONTRADICTORY, -jnp.inf, s.log_evidence)


def _independent_log_density(error: Array, variances: Array) -> Array:
    power, spread = density_power(error.dtype), (variances > 0) & (variances < jnp.inf)
    sd = jnp.sqrt(jnp.where(spread, variances, 1))
    terms = abs2(finite(error) / sd) + 2 * jnp.log(sd) + math.log(math.pi / power)
    value = jnp.where(every((variances != 0) | (error == 0)), -power * total(jnp.where(spread, terms, 0)), -jnp.inf)
    return jnp.where(every(jnp.isfinite(error) & (variances >= 0)), value, jnp.nan)
