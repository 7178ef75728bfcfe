"""Draws from a Gaussian and its density. Means and points are columns, (..., n, 1)."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    abs2,
    adjoint,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    finite,
    lower_half,
    matmul,
    over_batch,
    product,
    roundoff,
    safe_sqrt,
    solve_lower,
    total,
    with_promotion,
)
from .._covariance import Covariance
from .._solver import Form, Problem, Status, solve
from .affine import finite_part, flat_coordinates, root


def draw(key: Array, mean: Array, cov: Covariance) -> Array:
    """One draw for each mean; NaN on a flat coordinate, which has no distribution to draw from."""
    n, dtype = mean.shape[-2], mean.dtype
    flat, cov = flat_coordinates(cov, n), finite_part(cov, n)
    if cov._form == Form.DIAGONAL:
        offset = safe_sqrt(cov._operands(dtype)[0]) * jax.random.normal(key, mean.shape, dtype)
    else:
        F = drawing_factor(cov, n, dtype)
        offset = product(F, over_batch(jax.random.normal(key, (*mean.shape[:-2], F.shape[-1], 1), dtype), [F]))
    x = mean + offset
    return jnp.where(flat | jnp.isnan(x), jnp.nan, x)


def drawing_factor(cov: Covariance, n: int, dtype: jnp.dtype) -> Array:
    """F with F Fᴴ = cov, which has no flat coordinate. F alone carries the derivative."""
    F, slack = root(cov, n, dtype)
    return F if slack is None else _moving_factor(F, slack)


def log_prob(x: Array, mean: Array, cov: Covariance) -> Array:
    """The evidence of observing x exactly, (..., 1, 1); -inf where a singular covariance rules x out."""
    n, dtype = mean.shape[-2], mean.dtype
    prior, slack = cov._operands(dtype)
    if cov._form == Form.DIAGONAL:
        return _independent_log_density(x - mean, prior)
    exact = jnp.zeros((1, 1), jnp.finfo(dtype).dtype)
    s = solve(Problem(mean, prior, slack, jnp.eye(n, dtype=dtype), x, exact, None, cov._form, Form.DIAGONAL), None)
    return jnp.where(s.status == Status.CONTRADICTORY, -jnp.inf, s.log_evidence)


def _independent_log_density(error: Array, variances: Array) -> Array:
    power, spread = density_power(error.dtype), (variances > 0) & (variances < jnp.inf)
    sd = jnp.sqrt(jnp.where(spread, variances, 1))
    terms = abs2(finite(error) / sd) + 2 * jnp.log(sd) + math.log(math.pi / power)
    value = jnp.where(every((variances != 0) | (error == 0)), -power * total(jnp.where(spread, terms, 0)), -jnp.inf)
    return jnp.where(every(jnp.isfinite(error) & (variances >= 0)), value, jnp.nan)


@jax.custom_jvp
def _moving_factor(F: Array, slack: Array) -> Array:
    """A Cholesky factor that follows its slack's derivative, as long as its zero pivots stay zero."""
    return F


@_moving_factor.defjvp
@with_promotion
def _moving_factor_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # dF = G Φ(G⁻¹ dP G⁻ᴴ) on the columns that are not zero, where G is F with 1 for its zero pivots.
    F = _moving_factor(*primals)
    size = jnp.sqrt(abs2(finite(lax.stop_gradient(F))).sum(-1, keepdims=True))
    null = ~(diagonal(F) > 8 * roundoff(F.dtype) * size)
    G = jnp.where(null.mT, diagonal_matrix(null), finite(F))
    moved = matmul(G, lower_half(solve_lower(G, adjoint(solve_lower(G, tangents[1])))))
    return F, tangents[0] + jnp.where(null.mT, 0, moved)
