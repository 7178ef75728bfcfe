"""Any prior in one form: θ = μ + Fz, where the coordinates of z are independent, and standard normal or flat."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import diagonal, diagonal_matrix, eye_like, matmul, norms, roundoff, solve_lower
from .._gaussian import Gaussian, Precision, factored
from .._solver import ARITHMETIC_ROUNDINGS, Form, flat_slopes, split_flat


class Coordinates(NamedTuple):
    """Vectors are columns."""

    F: Array
    is_flat: Array
    theta: Array  # the start, moved to where a singular prior allows
    z: Array  # the same point. Its flat coordinates mean nothing.


def coordinates(prior: Gaussian, start: Array | None, dtype: Any, implementation: str | None) -> Coordinates:
    n, cov, mean = prior._size, prior._cov, prior._mean.astype(dtype)[..., None]
    if isinstance(cov, Precision):
        F, inner = cov._through(jnp.eye(n, dtype=dtype))
        is_flat = diagonal(inner.factor) == jnp.inf
    elif cov._form == Form.DIAGONAL:
        is_flat, variances = split_flat(cov._operands(dtype)[0], Form.DIAGONAL, n)
        F = diagonal_matrix(jnp.sqrt(variances))
    else:
        factor = factored(prior, implementation)._cov._array.astype(dtype)
        is_flat, F = split_flat(factor, Form.TRIANGULAR, n)
        F = jnp.tril(F) + flat_slopes(factor, Form.TRIANGULAR)
    if start is None:
        return Coordinates(F, is_flat, mean, jnp.zeros_like(mean))
    theta = start.astype(dtype)[..., None]
    if isinstance(cov, Precision):  # the columns of DF that are not flat are orthonormal
        D = cov._penalty(dtype)[0]
        return Coordinates(F, is_flat, theta, matmul(matmul(D, F).mT, matmul(D, theta - mean)))
    # A coordinate that the earlier ones determine takes the value that they give it.
    is_fixed = jnp.abs(diagonal(F)) <= ARITHMETIC_ROUNDINGS * n * roundoff(dtype) * norms(F)
    offset = jnp.where(is_fixed, 0, theta - mean)
    z = offset / jnp.where(is_fixed, 1, diagonal(F))
    if cov._form != Form.DIAGONAL:
        z = solve_lower(jnp.where(is_fixed, eye_like(F), F), offset)
    return Coordinates(F, is_flat, jnp.where(is_fixed, mean + matmul(F, z), theta), z)
