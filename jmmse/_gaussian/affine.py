"""Covariances of linear maps, kept as factors: A P Aᴴ + Q is the Gram matrix of [A √P, √Q]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    abs2,
    adjoint,
    anywhere,
    beside,
    cholesky,
    diagonal,
    diagonal_matrix,
    every,
    finite,
    float_type,
    gram,
    lower_in_value,
    matmul,
    product,
    roundoff,
    safe_sqrt,
    vanishing,
)
from .._covariance import Cholesky, Covariance
from .._solver import Form, Solution, split_flat, without_observations

# Up to this many coordinates, the solver forms A F itself, which saves three passes over the batch.
MAX_FUSED = 16


class Root(NamedTuple):
    """The covariance F Fᴴ + slack. The slack is zero, and carries the derivatives that a singular F cannot."""

    F: Array
    slack: Array | None


def flat_coordinates(cov: Covariance, k: int) -> Array:
    """Where the variance is infinite, (..., k, 1)."""
    return split_flat(cov._operands(float_type(cov._array))[0], cov._form, k)[0]


def for_reading(cov: Covariance) -> tuple[Covariance, Array]:
    """`cov` with every open coordinate marked as flat, and whether they were marked as dependent."""
    if not isinstance(cov, Cholesky):
        return cov, jnp.bool(False)
    return cov._for_reading(), ~every(cov.factor != -jnp.inf)


def finite_part(cov: Covariance, k: int) -> Covariance:
    """`cov` with variance 1 on its flat coordinates."""
    if cov._form == Form.DIAGONAL:
        return jax.tree.map(lambda a: jnp.where(a == jnp.inf, 1, a), cov)
    flat, array = split_flat(cov._array, cov._form, k)
    if isinstance(cov, Cholesky):
        return Cholesky._from_fields(array, jnp.where(flat | flat.mT, 0, cov.slack))
    return cov._from_fields(array)


def as_cholesky(cov: Covariance, k: int, dtype: jnp.dtype, implementation: str | None = None) -> Cholesky:
    """`cov` in the solver's own form, with inf on the diagonal where it is flat; NaN if it is no covariance."""
    flat = diagonal_matrix(flat_coordinates(cov, k))
    s = without_observations(jnp.zeros((k, 1), dtype), *finite_part(cov, k)._operands(dtype), cov._form, implementation)
    return Cholesky._from_fields(jnp.where(flat & (s.status == 0), jnp.inf, s.factor), s.slack)


def root(cov: Covariance, k: int, dtype: jnp.dtype, A: Array | None = None, implementation: str | None = None) -> Root:
    """A root of a k x k covariance P with no flat coordinate, or of A P Aᴴ. NaN if P is no covariance."""
    F, slack = (as_cholesky(cov, k, dtype, implementation) if cov._form == Form.DENSE else cov)._operands(dtype)
    if cov._form in (Form.DENSE, Form.TRIANGULAR):
        F = lower_in_value(F)
    if cov._form == Form.DIAGONAL:
        variances = jnp.broadcast_to(F, (*F.shape[:-2], k, 1))
        sd, slack = safe_sqrt(variances), jnp.where(variances == 0, variances, 0)
        if A is None:
            return Root(diagonal_matrix(sd).astype(dtype), diagonal_matrix(slack).astype(dtype))
        scaled = jnp.where(jnp.isfinite(A) & (sd.mT >= 0), finite(A) * finite(sd.mT), jnp.nan)
        return Root(scaled, matmul(finite(A) * slack.mT, adjoint(finite(A))))
    if A is None:
        return Root(F, slack)
    return Root(product(A, F), None if slack is None else vanishing(_sandwich, finite(A), slack))


def _sandwich(A: Array, P: Array) -> Array:
    return matmul(matmul(A, P), adjoint(A))


def map_finite(
    mean: Array, cov: Covariance, A: Array, noise: Covariance | None, implementation: str | None
) -> Solution:
    """The Gaussian of this mean, (..., k, 1), and covariance A cov Aᴴ + noise, where neither is flat."""
    k, n = A.shape[-2:]
    F, slack = _mapped_root(cov, A, noise, implementation)
    if not isinstance(cov, Cholesky) or n > MAX_FUSED:
        return without_observations(mean, F, slack, Form.FACTOR, implementation)
    added = A[..., :0] if noise is None else root(noise, k, A.dtype, None, implementation).F
    unmapped = root(cov, n, A.dtype).F
    return without_observations(mean, unmapped, slack, Form.FACTOR, implementation, map=A, added=added)


def map_gaussian(
    mean: Array, cov: Covariance, A: Array, noise: Covariance | None, implementation: str | None = None
) -> Solution:
    """`map_finite` for any covariances. A row that a flat coordinate enters is flat."""
    k, n = A.shape[-2:]
    cov = as_cholesky(cov, n, A.dtype, implementation) if cov._form == Form.DENSE else cov
    noise = as_cholesky(noise, k, A.dtype, implementation) if noise is not None and noise._form == Form.DENSE else noise
    cov, was_dependent = for_reading(cov)
    flat = flat_coordinates(cov, n)
    flat_noise = jnp.zeros((k, 1), bool) if noise is None else flat_coordinates(noise, k)

    def with_flat() -> Solution:
        entering = jnp.where(flat.mT & ~flat_noise, finite(lax.stop_gradient(A)), 0)
        flat_rows = flat_noise | (entering != 0).any(-1, keepdims=True)
        F, slack = _mapped_root(
            finite_part(cov, n), A, None if noise is None else finite_part(noise, k), implementation
        )
        # A flat row is independent of the others. It gets variance 1 while they are factored.
        alone = diagonal_matrix(flat_rows)
        F = beside(jnp.where(flat_rows & jnp.isfinite(F), 0, F), alone)
        slack = None if slack is None else jnp.where(flat_rows | flat_rows.mT, 0, slack)
        s = without_observations(mean, F, slack, Form.FACTOR, implementation)
        # Two rows that one flat coordinate enters are flat, yet their difference is not. No factor can state that.
        are_independent = _has_independent_rows(entering) & (~was_dependent | every(entering == 0))
        marker = jnp.where(are_independent, jnp.inf, -jnp.inf).astype(s.factor.dtype)
        return _as_result(s._replace(factor=jnp.where(alone & jnp.isfinite(s.factor), marker, s.factor)))

    return lax.cond(
        anywhere(flat) | anywhere(flat_noise),
        with_flat,
        lambda: _as_result(map_finite(mean, cov, A, noise, implementation)),
    )


def _as_result(s: Solution) -> Solution:
    return Solution(mean=s.mean, factor=s.factor, slack=s.slack)


def _mapped_root(cov: Covariance, A: Array, noise: Covariance | None, implementation: str | None) -> Root:
    k, n = A.shape[-2:]
    mapped = root(cov, n, A.dtype, A, implementation)
    if noise is None:
        return mapped
    added = root(noise, k, A.dtype, None, implementation)
    slacks = [a for a in (mapped.slack, added.slack) if a is not None]
    return Root(beside(mapped.F, added.F), sum(slacks[1:], slacks[0]) if slacks else None)


def _has_independent_rows(a: Array) -> Array:
    """Whether the rows that are not zero are linearly independent, whatever their units and the columns'."""
    for axis in (-2, -1):
        size = jnp.abs(a).max(axis, keepdims=True)
        a = a / jnp.where(size > 0, size, 1)
    products = gram(a) + diagonal_matrix(abs2(a).sum(-1, keepdims=True) == 0)
    return every(diagonal(cholesky(products)) ** 2 > 16 * a.shape[-2] * roundoff(a.dtype) * diagonal(products))
