"""`affine` and `marginal` for each form of covariance. A Gaussian is here its mean, (..., n), and its covariance."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arguments import selection, take
from .._base import float_type, jit, product, real_type, with_rank
from .._covariance import Cholesky, Covariance, Dense, Diagonal
from .._solver import Form
from .affine import as_cholesky, map_gaussian
from .mapped import Mapped, for_solver
from .precision import Precision

Parts = tuple[Array, Covariance]


def in_own_form(cov: Covariance, n: int, dtype: Any, implementation: str | None) -> Cholesky:
    """`cov` as the solver gives one; NaN where it is not a covariance."""
    cov = for_solver(cov)
    if isinstance(cov, Cholesky):
        return jax.tree.map(lambda a: a.astype(dtype), cov)
    return as_cholesky(cov, n, dtype, implementation)


@partial(jit, static_argnames=("implementation", "is_proper"))
def affine(
    g: Parts, A: Array, b: Array | None, noise: Covariance | None, implementation: str | None, is_proper: bool
) -> Parts:
    if A.shape[-2] > A.shape[-1] and (noise is None or noise._form == Form.DIAGONAL):
        return lazy_affine(g, A, b, noise, implementation)
    mean, A, inner = _mapped_parts(g, A, b, noise)
    mean, cov = map_gaussian(mean, for_solver(inner), A, noise, implementation, is_proper)
    return mean[..., 0], cov


def lazy_affine(g: Parts, A: Array, b: Array | None, noise: Covariance | None, implementation: str | None) -> Parts:
    """`affine` for uncorrelated noise, with the covariance kept in parts."""
    mean, A, inner = _mapped_parts(g, A, b, noise)
    variances = jnp.zeros((1, 1), real_type(A.dtype)) if noise is None else noise._operands(A.dtype)[0]
    cov = Mapped._from_fields(A, in_own_form(inner, A.shape[-1], A.dtype, implementation), variances)
    rank = max(a.ndim for a in jax.tree.leaves((mean, cov)))
    mean, cov = jax.tree.map(lambda a: with_rank(a, rank), (mean, cov))
    return mean[..., 0], cov


def _mapped_parts(g: Parts, A: Array, b: Array | None, noise: Covariance | None) -> tuple[Array, Array, Covariance]:
    """The mean of Aθ + b, and a matrix and a covariance that it maps to that of Aθ."""
    (mean, cov), A = g, A.astype(float_type(*jax.tree.leaves((g, A, b, noise))))
    mean = product(A, mean[..., None].astype(A.dtype))
    mean = mean if b is None else mean + b[..., None]
    return mean, *(cov._through(A) if isinstance(cov, Precision) else (A, cov))


@partial(jit, static_argnames="implementation")
def marginal(g: Parts, index: Array, implementation: str | None) -> Parts:
    mean, cov, n, dtype = take(g[0], index, -1), g[1], g[0].shape[-1], float_type(*jax.tree.leaves(g))
    if isinstance(cov, Precision):
        cov = cov._as_mapped(dtype)
    if isinstance(cov, Mapped):
        return mean, cov._rows(index)
    if isinstance(cov, Cholesky):  # some rows of a triangular factor are no longer one
        mean, cov = map_gaussian(mean[..., None].astype(dtype), cov, selection(index, n, dtype), None, implementation)
        return mean[..., 0], cov
    if isinstance(cov, Dense):
        cov = Dense._from_fields(cov._matrix(n))
    if isinstance(cov, Diagonal):
        cov = Diagonal._from_fields(cov._variances(n)[..., 0])
    for axis in range(-cov._event_rank, 0)[: 2 if isinstance(cov, Dense) else 1]:
        cov = cov._from_fields(take(cov._array, index, axis))
    return mean, cov
