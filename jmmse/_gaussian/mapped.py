"""The covariance of a prediction at more points than there are coordinates, in time and memory linear in the points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arguments import take
from .._base import (
    abs2,
    adjoint,
    batch_of,
    diagonal_matrix,
    every,
    finite,
    gram,
    hermitian,
    lower_in_value,
    matmul,
    product,
    real_type,
    row_products,
    vanishing,
)
from .._covariance import Cholesky, Covariance, Diagonal, Isotropic, with_open
from .._solver import Form, Problem
from .affine import map_gaussian
from .density import draw, draw_finite, evidence
from .flat import open_rows

# Up to this many coordinates the variances are written out term by term, which XLA fuses into one pass.
MAX_UNROLLED = 8


class Mapped(Covariance):
    """A P Aᴴ + diag(noise), kept in those three parts. A row that a flat direction enters has variance inf."""

    _fields = ("A", "inner", "noise")
    _event_rank = 2
    _form = Form.FACTOR
    A: Array  # (..., k, n)
    inner: Cholesky  # P
    noise: Array  # (..., k or 1, 1)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return batch_of(jax.tree.leaves(self))

    def _variances(self, k: int) -> Array:
        flat_rows, A, F, slack = self._parts()
        variances = _row_variances(A, F, slack) + finite(self.noise)
        return jnp.where(self._is_valid(), jnp.where(flat_rows, jnp.inf, variances), jnp.nan)

    def _finite_variances(self) -> Array:
        """The same, where every number is known to be finite."""
        factor, slack = self.inner._operands(self.inner.factor.dtype)
        return _row_variances(self.A, lower_in_value(factor), slack) + self.noise

    def _matrix(self, k: int) -> Array:
        flat_rows, A, F, slack = self._parts()
        matrix = gram(matmul(A, F)) + vanishing(lambda A, S: hermitian(matmul(matmul(A, S), adjoint(A))), A, slack)
        matrix += diagonal_matrix(finite(self.noise) * jnp.ones((k, 1), self.noise.dtype))
        return jnp.where(every(self._is_valid()), with_open(matrix, flat_rows), jnp.nan)

    def _log_flat_density(self) -> Array:
        return self._factored()._log_flat_density()

    def _noise_form(self) -> Covariance:
        if self.noise.shape[-2] == 1:
            return Isotropic._from_fields(self.noise[..., 0, 0])
        return Diagonal._from_fields(self.noise[..., 0])

    def _factored(self) -> Cholesky:
        """In the solver's own form, at a cost of k³."""
        return map_gaussian(jnp.zeros((self.A.shape[-2], 1), self.A.dtype), self.inner, self.A, self._noise_form())[1]

    def _rows(self, index: Array) -> "Mapped":
        noise = self.noise if self.noise.shape[-2] == 1 else take(self.noise, index, -2)
        return Mapped._from_fields(take(self.A, index, -2), self.inner, noise)

    def _draw(self, key: Array, mean: Array) -> Array:
        """As `draw`."""
        for_inner, for_noise = jax.random.split(key)
        n, (flat_rows, *_) = self.A.shape[-1], self._parts()
        theta = draw_finite(for_inner, jnp.zeros_like(mean, shape=(*mean.shape[:-2], n, 1)), self.inner)
        x = draw(for_noise, mean + product(self.A, theta), self._noise_form())
        return jnp.where(flat_rows, jnp.nan, x)

    def _log_prob(self, x: Array, mean: Array, implementation: str | None = None) -> Array:
        """As `log_prob`: the evidence of x as data."""
        A, (F, slack) = self.A.astype(x.dtype), self.inner._operands(x.dtype)
        zero, noise = jnp.zeros((A.shape[-1], 1), x.dtype), self.noise.astype(real_type(x.dtype))
        p = Problem(zero, F, slack, A, x - mean, noise, None, Form.TRIANGULAR, Form.DIAGONAL)
        return evidence(p, implementation) + self.inner._log_flat_density()

    def _parts(self) -> tuple[Array, Array, Array, Array]:
        """Which rows are flat, and A, the factor and the slack with nothing but finite numbers."""
        F, slack = self.inner._parts(self.A.shape[-1])
        return open_rows(self.A, self.inner) | (self.noise == jnp.inf), finite(self.A), finite(F), slack

    def _is_valid(self) -> Any:
        F, _ = self.inner._parts(self.A.shape[-1])
        return every(jnp.isfinite(F)) & every(self.noise >= 0) & jnp.isfinite(self.A).all(-1, keepdims=True)


def _row_variances(A: Array, F: Array, slack: Array) -> Array:
    n = A.shape[-1]
    if n <= MAX_UNROLLED:
        columns = (sum(A[..., j : j + 1] * F[..., j : j + 1, c : c + 1] for j in range(n)) for c in range(n))
        variances: Any = sum(map(abs2, columns))  # type: ignore[arg-type]
    else:
        variances = abs2(matmul(A, F)).sum(-1, keepdims=True)
    return variances + vanishing(lambda A, S: row_products(matmul(A, S), A), A, slack)


def for_solver(cov: Covariance) -> Covariance:
    """`cov` in a form that the solver takes."""
    return cov._factored()
