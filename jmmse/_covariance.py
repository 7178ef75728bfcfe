"""The forms in which a covariance can be declared."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arguments import COORDINATES, as_array, cast, indexable, pair_labels
from ._base import (
    Pytree,
    abs2,
    adjoint,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    finite,
    float_type,
    gram,
    hermitian,
    keeping_rule,
    lower_in_value,
    mapped_with,
    product,
    real_type,
    row_squares,
    total,
    vanishing,
    with_promotion,
)
from ._solver import REGULAR_PIVOT, Form, flat_slopes, is_regular, split_flat, without_observations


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
        """(..., k, k), and NaN if it is no covariance."""
        raise NotImplementedError

    def _flat(self, k: int) -> Array:
        """The coordinates that stand for the flat directions, (..., k, 1). This and the next need a solver's form."""
        return split_flat(self._operands(float_type(self._array))[0], self._form, k)[0]

    def _open(self, k: int) -> Array:
        """The coordinates that a flat direction enters, whose variance is inf."""
        return self._flat(k)

    def _log_flat_density(self) -> Any:
        """What the log density gains, (..., 1, 1), over the solver's, which is 1 on each flat coordinate."""
        return 0.0

    def _factored(self) -> "Covariance":
        """The same in a form that the solver takes."""
        return self

    def _inverted(self) -> "Covariance":
        """The same, and no longer given by its inverse."""
        return self


class _Variances(Covariance):
    _form = Form.DIAGONAL

    def _column(self) -> Array:
        return self._array.reshape(*self._batch_shape, *(self._array.shape[-1:] if self._event_rank else [1]), 1)

    def _operands(self, dtype: Any) -> tuple[Array, None]:
        # With float64 on, a Python number is narrowed only here, where it meets float32 arrays.
        return cast(self._column(), real_type(dtype)), None

    def _variances(self, k: int) -> Array:
        column = self._column()
        return jnp.broadcast_to(jnp.where(every(column >= 0), column, jnp.nan), (*self._batch_shape, k, 1))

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


class Zero(Isotropic):
    """The covariance of points, known to be 0 before there are any values. Its leaf only holds the batch's rank."""

    def _column(self) -> Array:
        return jnp.zeros_like(super()._column())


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


class LeftOut(Diagonal):
    """Variances that the solver found. Where problems share them, a failed one gets NaN only as they are read."""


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
            hint = f"For rank 1, pass {indexable('F', factor)}[..., None]."
            raise ValueError(f"Factor takes shape (..., k, r), not {array.shape}. {hint}")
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
    matrix: Array

    def _matrix(self, k: int) -> Array:
        _, finite_part = split_flat(lax.stop_gradient(self.matrix).astype(float_type(self.matrix)), Form.DENSE, k)
        mean = jnp.zeros((k, 1), finite_part.dtype)
        return jnp.where(without_observations(mean, finite_part, None, Form.DENSE).status == 0, self.matrix, jnp.nan)


class Forecast(Dense):
    """A matrix that a filter found, so that it needs no check. Failed problems are treated as in `LeftOut`."""

    def _matrix(self, k: int) -> Array:
        return self.matrix


class Cholesky(Covariance):
    """What the solver returns: F Fᴴ, for the lower triangle F of ``factor``.

    The factor keeps the digits that rounding the matrix loses, so the next solve starts from it. It alone is the
    distribution. A factor that is singular, or nearly so, cannot follow every change in its covariance, so the
    derivatives of its upper triangle and of ``slack`` then count too: see of_exchange.py. Their values never do.

    A column with inf on the diagonal is flat, and so is that coordinate. The flat columns stand for (I + S) T D β,
    where β has density 1. Their entries are the slopes S in the rows of the other coordinates, and the unit triangle T
    in those of the flat ones, where no finite column has any. D is exp(``log_scale``), which a damped transition would
    soon take out of range. Only the evidence depends on T and D.
    """

    _fields = ("factor", "slack", "log_scale")
    _version = 3
    _event_rank = 2
    _form = Form.TRIANGULAR
    factor: Array
    slack: Array
    log_scale: Array  # (..., k, 1), of the factor's type

    @classmethod
    def of(cls, factor: Array, slack: Array | None = None) -> "Cholesky":
        """With density 1 on each flat coordinate."""
        slack = jnp.zeros_like(factor) if slack is None else slack
        return cls._from_fields(factor, slack, jnp.zeros_like(factor[..., :1]))

    @classmethod
    def _from_stored(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        if version >= 3:
            return fields
        # Version 2 had no slopes, and wrote -inf for each coordinate that a flat direction with slopes entered.
        factor = fields["factor"]
        xp = jnp if isinstance(factor, Array) else np
        slack = fields.get("slack", xp.zeros_like(factor))
        return dict(
            factor=xp.where(factor == -np.inf, np.inf, factor), slack=slack, log_scale=xp.zeros_like(factor[..., :1])
        )

    def _operands(self, dtype: Any) -> tuple[Array, Array]:
        factor, slack = _route_derivative(self.factor, self.slack)
        return factor.astype(dtype), slack.astype(dtype)

    def _flat(self, k: int) -> Array:
        return split_flat(self.factor, Form.TRIANGULAR, k)[0]

    def _open(self, k: int) -> Array:
        return jnp.tril(self._flat(k).mT & (self.factor != 0)).any(-1, keepdims=True)

    def _log_flat_density(self) -> Array:
        return -2 * density_power(self.factor.dtype) * total(self._log_scale())

    def _directions(self) -> Array:
        """I + S in the flat columns, and 0 in the others."""
        return diagonal_matrix(self._flat(self.factor.shape[-1])) + flat_slopes(self.factor, Form.TRIANGULAR)

    def _mixing(self) -> Array:
        """T."""
        flat = self._flat(self.factor.shape[-1])
        return jnp.tril(jnp.where(flat & flat.mT, self.factor, 0), -1) + eye_like(self.factor)

    def _log_scale(self) -> Array:
        return jnp.where(diagonal(self.factor) == jnp.inf, self.log_scale.real, 0)

    def _parts(self, k: int) -> tuple[Array, Array]:
        """The finite columns, and the slack."""
        (factor, slack), flat = self._operands(self.factor.dtype), self._flat(k)
        return lower_in_value(jnp.where(flat | flat.mT, 0, factor)), slack

    def _variances(self, k: int) -> Array:
        F, slack = self._parts(k)
        variances = row_squares(lax.stop_gradient(F))
        change = vanishing(lambda F, slack: abs2(finite(F)).sum(-1, keepdims=True) + diagonal(slack), F, slack)
        return jnp.where(jnp.isfinite(variances), jnp.where(self._open(k), jnp.inf, variances + change), jnp.nan)

    def _matrix(self, k: int) -> Array:
        F, slack = self._parts(k)
        return with_open(hermitian(product(F, adjoint(F))) + vanishing(hermitian, slack), self._open(k))


def with_open(matrix: Array, is_open: Array) -> Array:
    """A covariance matrix shows a coordinate that a flat direction enters as flat, and as independent of the others."""
    return jnp.where(is_open | is_open.mT, diagonal_matrix(jnp.where(is_open, jnp.inf, 0)), matrix)


def as_covariance(value: Any, name: str) -> Covariance:
    """The form that `value` declares. A `Precision` is inverted."""
    if isinstance(value, Covariance):
        return value._inverted()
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


def carries_derivative(factor: Array) -> Array:
    """Whether a `Cholesky` has all of its derivative in the lower triangle of this factor."""
    return is_regular(jnp.tril(lax.stop_gradient(factor)), 2 * REGULAR_PIVOT)


@jax.custom_jvp
def _route_derivative(factor: Array, slack: Array) -> tuple[Array, Array]:
    """The factor and a zero slack. Where the factor is regular, only its lower triangle has a derivative."""
    return factor, mapped_with(jnp.zeros_like(slack), factor, slack)


@_route_derivative.defjvp
@with_promotion
def _route_derivative_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    n = primals[0].shape[-1]
    regular = carries_derivative(primals[0])
    counts = jnp.tri(n, dtype=bool) | ~regular
    values = keeping_rule(_route_derivative, *primals)
    return values, (jnp.where(counts, tangents[0], 0), jnp.where(regular, 0, tangents[1]))
