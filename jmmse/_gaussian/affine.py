"""Covariances of linear maps, kept as factors: A P Aᴴ + Q is the Gram matrix of [A √P, √Q]."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Results,
    adjoint,
    anywhere,
    beside,
    diagonal_matrix,
    finite,
    lower_in_value,
    matmul,
    product,
    safe_sqrt,
    vanishing,
)
from .._covariance import Cholesky, Covariance
from .._solver import Form, Solution, run_in_slices, split_flat, without_observations
from .flat import FlatPart, flat_image

# Up to this many coordinates, the solver forms A F itself, which saves three passes over the batch.
MAX_FUSED = 16


class Root(NamedTuple):
    """The covariance F Fᴴ + slack. The slack is zero, and carries the derivatives that a singular F cannot."""

    F: Array
    slack: Array | None


def flat_coordinates(cov: Covariance, k: int) -> Array:
    """The coordinates that stand for the flat directions, (..., k, 1)."""
    return cov._flat(k)


def finite_part(cov: Covariance, k: int) -> Covariance:
    """`cov` with variance 1 on its flat coordinates, and no slopes."""
    if cov._form == Form.DIAGONAL:
        return jax.tree.map(lambda a: jnp.where(a == jnp.inf, 1, a), cov)
    flat, array = split_flat(cov._array, cov._form, k)
    if isinstance(cov, Cholesky):
        return Cholesky.of(array, jnp.where(flat | flat.mT, 0, cov.slack))
    return cov._from_fields(array)


def as_cholesky(cov: Covariance, k: int, dtype: jnp.dtype, implementation: str | None = None) -> Cholesky:
    """`cov` in the solver's own form, if it is not yet; NaN if it is no covariance."""
    flat = diagonal_matrix(flat_coordinates(cov, k))
    s = without_observations(jnp.zeros((k, 1), dtype), *finite_part(cov, k)._operands(dtype), cov._form, implementation)
    return Cholesky.of(jnp.where(flat & (s.status == 0), jnp.inf, s.factor), s.slack)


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
    mean: Array,
    cov: Covariance,
    A: Array,
    noise: Covariance | None,
    implementation: str | None = None,
    is_proper: bool = False,
) -> tuple[Array, Cholesky]:
    """`map_finite` for any covariances: the mean, which is NaN if the rest is, and the covariance."""
    k, n = A.shape[-2:]
    cov = as_cholesky(cov, n, A.dtype, implementation) if cov._form == Form.DENSE else cov
    noise = as_cholesky(noise, k, A.dtype, implementation) if noise is not None and noise._form == Form.DENSE else noise
    has_flat = jnp.bool(False) if is_proper else anywhere(flat_coordinates(cov, n))
    has_flat |= anywhere(_flat_noise(noise, k))

    def without_flat() -> Results:
        s = map_finite(mean, cov, A, noise, implementation)
        return {"mean": s.mean, "factor": s.factor, "slack": s.slack, "log_scale": jnp.zeros_like(s.factor[..., :1])}

    def with_flat() -> Results:
        column, square = jnp.zeros((k, 1), A.dtype), jnp.zeros((k, k), A.dtype)
        like = {"mean": column, "factor": square, "slack": square, "log_scale": column}
        model = A, _with_two_event_axes(cov), _with_two_event_axes(noise)
        return run_in_slices(like, _map_flat, model, (mean,), implementation=implementation, is_proper=is_proper)

    found = lax.cond(has_flat, with_flat, without_flat)
    return found["mean"], Cholesky._from_fields(found["factor"], found["slack"], found["log_scale"])


def _map_flat(A: Array, cov: Any, noise: Any, mean: Array, implementation: str | None, is_proper: bool) -> Results:
    (k, n), cov, noise = A.shape[-2:], _with_own_event_axes(cov), _with_own_event_axes(noise)
    flat_noise = _flat_noise(noise, k)
    image = FlatPart.of_coordinates(flat_noise, A.dtype) if is_proper else flat_image(A, cov, flat_noise)
    on_finite = jnp.where(flat_coordinates(cov, n).mT & jnp.isfinite(A), 0, A)
    finite_noise = None if noise is None else finite_part(noise, k)
    F, slack = _mapped_root(finite_part(cov, n), on_finite, finite_noise, implementation)
    F = beside(image.reduced(F), diagonal_matrix(image.is_flat))
    slack = None if slack is None else image.reduced_slack(slack)
    s = without_observations(mean, F, slack, Form.FACTOR, implementation)
    mapped = image.beside(s.factor, s.slack)
    return {"mean": s.mean, "factor": mapped.factor, "slack": mapped.slack, "log_scale": mapped.log_scale}


def _flat_noise(noise: Covariance | None, k: int) -> Array:
    return jnp.zeros((k, 1), bool) if noise is None else flat_coordinates(noise, k)


def _with_two_event_axes(cov: Any) -> Any:
    return jax.tree.map(lambda a: jnp.expand_dims(a, range(cov._event_rank - 2, 0)), cov)


def _with_own_event_axes(cov: Any) -> Any:
    return jax.tree.map(lambda a: jnp.squeeze(a, range(cov._event_rank - 2, 0)), cov)


def _mapped_root(cov: Covariance, A: Array, noise: Covariance | None, implementation: str | None) -> Root:
    k, n = A.shape[-2:]
    mapped = root(cov, n, A.dtype, A, implementation)
    if noise is None:
        return mapped
    added = root(noise, k, A.dtype, None, implementation)
    slacks = [a for a in (mapped.slack, added.slack) if a is not None]
    return Root(beside(mapped.F, added.F), sum(slacks[1:], slacks[0]) if slacks else None)
