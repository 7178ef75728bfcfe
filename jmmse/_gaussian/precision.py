"""A covariance that is given by its inverse, which may be singular."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base import (
    Output,
    Results,
    abs2,
    adjoint,
    batch_of,
    density_power,
    diagonal_matrix,
    every,
    finite,
    float_type,
    in_float64,
    jit,
    log_density,
    matmul,
    operands,
    real_type,
    total,
)
from .._covariance import Cholesky, Covariance, as_covariance
from .._solver import Form, flat_slopes
from .mapped import Mapped
from .spectrum import Spectrum


class Precision(Covariance):
    """The inverse of any form of covariance: a penalty, or weights.

    As a prior, ``Precision(Factor(D.T))`` penalises ‖D(θ - μ)‖². It may be singular, and is then flat, with density 1,
    along orthonormal directions of its null space. Derivatives hold its rank fixed. As a noise, it may be singular
    only by rows and columns of zeros, which are missing observations.

    Args:
        form: A number, `Isotropic`, `Diagonal`, `Factor`, or matrices of shape ``(..., k, k)``. A `Factor` keeps
            twice the digits of its matrix.

    A penalty on second differences leaves every straight line free:

    >>> D = np.diff(np.eye(5), 2, axis=0)
    >>> prior = jmmse.Gaussian(np.zeros(5), jmmse.Precision(jmmse.Factor(D.T)))
    >>> post, info = jmmse.posterior(prior, np.eye(5)[[0, 4]], [1.0, 9.0], noise=0.1)
    >>> np.round(post.mean.tolist(), 3).tolist(), float(info.residual_dof)
    ([1.0, 3.0, 5.0, 7.0, 9.0], 0.0)
    """

    _fields = ("_inverse",)
    _form = Form.TRIANGULAR  # once it is `_factored`
    _inverse: Covariance

    def __init__(self, form: Any) -> None:
        if isinstance(form, Precision):
            raise TypeError("The inverse of a Precision is the form that it was made from: pass that.")
        inverse = as_covariance(form, "The form in Precision")
        self._set_fields(inverse._with_labels(()), labels=inverse._labels)

    def __repr__(self) -> str:
        return f"Precision({self._array if self._is_dense else self._inverse!r})"

    @property
    def _event_rank(self) -> int:  # type: ignore[override]
        return self._inverse._event_rank

    @property
    def _array(self) -> Array:
        return self._inverse._array

    @property
    def _is_dense(self) -> bool:
        return self._inverse._form == Form.DENSE

    def _check_size(self, k: int, name: str, counted: str, hint: str = "") -> None:
        self._inverse._check_size(k, f"The form in the Precision of {name}", counted, hint)

    def _inverted(self) -> Covariance:
        return _inverted(self)._with_labels(self._labels)

    # The rest is for a matrix or a factor, which is all that a Gaussian keeps as a Precision.

    def _factored(self) -> Cholesky:
        return self._as_mapped()._factored()

    def _log_flat_density(self) -> Array:
        return self._as_mapped()._log_flat_density()

    def _variances(self, k: int) -> Array:
        return self._as_mapped()._variances(k)

    def _matrix(self, k: int) -> Array:
        return self._as_mapped()._matrix(k)

    def _draw(self, key: Array, mean: Array) -> Array:
        return self._as_mapped(mean.dtype)._draw(key, mean)

    def _log_prob(self, x: Array, mean: Array) -> Array:
        D, log_det, nullity = self._penalty(x.dtype)
        misfit, usable = total(abs2(matmul(finite(D), finite(x - mean)))), every(jnp.isfinite(x - mean))
        value = log_density(misfit, -log_det / 2, x.shape[-2] - nullity, density_power(x.dtype))
        return jnp.where(usable, value, jnp.nan)

    def _penalty(self, dtype: Any) -> tuple[Array, Array, Array]:
        """D with DᴴD = Λ, the log of the product of the eigenvalues that are not 0, and how many are."""
        n, real = self._array.shape[-2], real_type(dtype)
        outputs = {"log_det": ((1, 1), real), "nullity": ((1, 1), real)}
        results = self._spectrum(None, **outputs, **({"rows": ((n, n), dtype)} if self._is_dense else {}))
        D = results["rows"] if self._is_dense else adjoint(self._array).astype(dtype)
        return D, results["log_det"], results["nullity"]

    def _through(self, A: Array) -> tuple[Array, Cholesky]:
        """A(θ - μ) as a map of independent coordinates, which are standard normal or flat, and their covariance."""
        results = self._spectrum(finite(A), map=(A.shape[-2:], A.dtype), is_null=((A.shape[-1], 1), bool))
        factor = diagonal_matrix(jnp.where(results["is_null"], jnp.inf, 1)).astype(A.dtype)
        return jnp.where(jnp.isfinite(A), results["map"], jnp.nan), Cholesky.of(factor)

    def _as_mapped(self, dtype: Any = None) -> Mapped:
        A, inner = self._through(jnp.eye(self._array.shape[-2], dtype=dtype or float_type(self._array)))
        return Mapped._from_fields(A, inner, jnp.zeros((1,) * A.ndim, real_type(A.dtype)))

    def _spectrum(self, A: Array | None, **outputs: tuple[tuple[int, ...], Any]) -> Results:
        """The outputs of `Spectrum` that are named, each with its event shape and its type."""
        matrix, A = operands((self._array.astype(float_type(self._array)), A))
        batches = {name: batch_of([matrix, A] if name == "map" else [matrix]) for name in outputs}
        wanted = tuple(Output.over(name, batches[name], *kind) for name, kind in outputs.items())
        return in_float64(Spectrum(not self._is_dense, matrix.dtype), (matrix, A), wanted)


def is_penalty(cov: Any) -> bool:
    """Whether `cov` is the Precision of a matrix or a factor. Variances are simply inverted."""
    return isinstance(cov, Precision) and cov._inverse._form != Form.DIAGONAL


@jit
def _inverted(precision: Precision) -> Covariance:
    def reciprocal(a: Array) -> Array:
        return jnp.where(a == 0, jnp.inf, 1 / jnp.where(a == 0, 1, a))

    if not is_penalty(precision):
        return jax.tree.map(reciprocal, precision._inverse)
    # A noise is flat only where an observation is missing.
    cov = precision._factored()
    return Cholesky.of(jnp.where(every(flat_slopes(cov.factor, cov._form) == 0), cov.factor, jnp.nan), cov.slack)
