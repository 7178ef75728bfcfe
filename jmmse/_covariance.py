"""The forms in which a covariance can be declared."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._arguments import COORDINATES, as_array, cast, pair_labels
from ._base import Pytree, abs2, diagonal, diagonal_matrix, every, gram, real_type, with_promotion
from ._solver import Form


class Covariance(Pytree):
    """A batch of k x k covariances. Every child has the batch axes, then ``_event_rank`` more.

    Whatever the form, its labels are those of the batch axes and of the k coordinates.
    """

    _event_rank: ClassVar[int]
    _form: ClassVar[Form]

    @property
    def _array(self) -> Array:
        return getattr(self, self._fields[0])

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._array.shape[: self._array.ndim - self._event_rank]

    def _check_size(self, k: int, name: str, counted: str, hint: str = "") -> None:
        """Raise unless this is a covariance of the k things that `counted` describes."""
        shape = self._array.shape
        if self._event_rank and shape[-self._event_rank] != k:
            expected = {Form.DIAGONAL: f"Diagonal of shape (..., {k})", Form.FACTOR: f"Factor of shape (..., {k}, r)"}
            raise ValueError(
                f"{name} must be a {expected.get(self._form, f'matrix of shape (..., {k}, {k})')}, "
                f"since {counted}, but has shape {shape}.{hint}"
            )

    def _operands(self, dtype: Any) -> tuple[Array, Array | None]:
        """The array for the solver, in the form ``_form``, and its slack."""
        return self._array.astype(dtype), None

    def _variances(self, k: int) -> Array:
        """(..., k, 1)."""
        return diagonal(self._matrix(k))

    def _matrix(self, k: int) -> Array:
        """(..., k, k)."""
        return self._array


class _Variances(Covariance):
    _form = Form.DIAGONAL

    def _column(self) -> Array:
        return self._array.reshape(*self._batch_shape, *(self._array.shape[-1:] if self._event_rank else [1]), 1)

    def _operands(self, dtype: Any) -> tuple[Array, None]:
        # With float64 on, a Python number is narrowed only here, where it meets float32 arrays.
        return cast(self._column(), real_type(dtype)), None

    def _variances(self, k: int) -> Array:
        return jnp.broadcast_to(self._column(), (*self._batch_shape, k, 1))

    def _matrix(self, k: int) -> Array:
        return diagonal_matrix(self._variances(k))


class Isotropic(_Variances):
    """One variance per problem, the same on every coordinate.

    Args:
        variance: Real, of shape ``(...)``: batch axes only.

    >>> jmmse.Gaussian([0.0, 0.0], jmmse.Isotropic([1.0, 4.0, 9.0])).std[2]
    Array([3., 3.], dtype=float32)
    """

    _fields = ("variance",)
    _event_rank = 0
    variance: Array

    def __init__(self, variance: Any) -> None:
        array = _real(variance, "The variance in Isotropic")
        self._set_fields(array, labels=pair_labels(variance=(variance,)).of(COORDINATES))


class Diagonal(_Variances):
    """One variance per coordinate, and no correlation.

    Args:
        variances: Real, of shape ``(..., k)``.

    >>> jmmse.Gaussian([0.0, 0.0], jmmse.Diagonal([1.0, 4.0])).std
    Array([1., 2.], dtype=float32)
    """

    _fields = ("variances",)
    _event_rank = 1
    variances: Array

    def __init__(self, variances: Any) -> None:
        array = _real(variances, "The variances in Diagonal")
        if array.ndim < 1:
            raise ValueError("Diagonal takes shape (..., k). For one variance, pass the number itself.")
        self._set_fields(array, labels=pair_labels(variances=(variances, COORDINATES)).of(COORDINATES))


class Factor(Covariance):
    """The covariance F Fᴴ, which is positive semidefinite whatever F holds.

    Args:
        factor: F, of shape ``(..., k, r)`` for any r.

    >>> jmmse.Gaussian([0.0, 0.0], jmmse.Factor([[1.0], [2.0]])).cov
    Array([[1., 2.],
           [2., 4.]], dtype=float32)
    """

    _fields = ("factor",)
    _event_rank = 2
    _form = Form.FACTOR
    factor: Array

    def __init__(self, factor: Any) -> None:
        array = as_array(factor, "The matrix in Factor")
        if array.ndim < 2:
            raise ValueError(f"Factor takes shape (..., k, r), not {array.shape}. For rank 1, pass F[..., None].")
        self._set_fields(array, labels=pair_labels(factor=(factor, COORDINATES, "columns")).of(COORDINATES))

    def _variances(self, k: int) -> Array:
        return abs2(self.factor).sum(-1, keepdims=True)

    def _matrix(self, k: int) -> Array:
        return gram(self.factor)


class Dense(Covariance):
    """What a bare matrix becomes."""

    _fields = ("matrix",)
    _event_rank = 2
    _form = Form.DENSE


class Cholesky(Covariance):
    """What the solver returns: the lower Cholesky factor, and the matrix that it multiplies out to.

    The factor keeps the digits that rounding the matrix loses, so the next solve starts from it.
    """

    _fields = ("factor", "matrix")
    _event_rank = 2
    _form = Form.TRIANGULAR
    factor: Array
    matrix: Array

    def _operands(self, dtype: Any) -> tuple[Array, Array]:
        return _route_derivative(self.factor.astype(dtype), self.matrix.astype(dtype))

    def _matrix(self, k: int) -> Array:
        return self.matrix


def as_covariance(value: Any, name: str) -> Covariance:
    """The form that `value` declares."""
    if isinstance(value, Covariance):
        return value
    array = as_array(value, name)
    if array.ndim == 0:
        return Isotropic._from_fields(_real(array, name))
    if array.ndim == 1 or array.shape[-1] != array.shape[-2]:
        raise ValueError(
            f"{name} has shape {array.shape}, which is not that of a covariance matrix. Wrap variances in "
            "jmmse.Diagonal (one per coordinate) or jmmse.Isotropic (one per problem), and a factor in jmmse.Factor."
        )
    labels = pair_labels(**{name: (value, COORDINATES, COORDINATES)}).of(COORDINATES)
    return Dense._from_fields(array)._with_labels(labels)


def _real(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, for complex problems too: a variance is E|w|².")
    return array


@jax.custom_jvp
def _route_derivative(factor: Array, matrix: Array) -> tuple[Array, Array]:
    """The factor and a zero slack. A singular factor has no derivative, so the slack takes the matrix's."""
    return factor, jnp.zeros_like(matrix)


@_route_derivative.defjvp
@with_promotion
def _route_derivative_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    regular = every(diagonal(lax.stop_gradient(primals[0])) > 0)
    return _route_derivative(*primals), (jnp.where(regular, tangents[0], 0), jnp.where(regular, 0, tangents[1]))
