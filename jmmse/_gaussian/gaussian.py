"""A batch of Gaussian distributions."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arguments import (
    COORDINATES,
    as_array,
    as_shape,
    broadcast_batches,
    cast,
    check_implementation,
    column_hint,
    labels_at,
    pair_labels,
    selection,
)
from .._base import (
    Pytree,
    describe,
    finite,
    float_type,
    is_traced,
    jit,
    real_type,
    safe_sqrt,
    with_promotion,
    with_rank,
)
from .._covariance import Cholesky, Covariance, Forecast, LeftOut, as_covariance
from .._solver import Form, Problem, Solution, per_problem
from . import maps, moments
from .affine import finite_part
from .arguments import affine_arguments, as_points, iterate, keeps_last_axis, marginal_indices, pickers, tail_of
from .density import draw, drawing_factor, log_prob
from .mapped import Mapped, for_solver
from .precision import Precision, is_penalty

# Forms that the solver does not take, which have draws and a density of their own.
_INDIRECT = (Mapped, Precision)


class Gaussian(Pytree):
    """Gaussian distributions over n coordinates, circular if complex.

    Args:
        mean: Shape ``(..., n)``.
        cov: A number (that variance on every coordinate), `Isotropic`, `Diagonal`, `Factor`, `Precision`, or
            matrices of shape ``(..., n, n)``. It may be singular. A variance of ``inf`` is a flat
            prior on that coordinate.

    The leading axes of the two broadcast against each other, and what is shared is stored once.

    >>> g = jmmse.Gaussian([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]], jmmse.Diagonal([1.0, 4.0]))
    >>> g.batch_shape, g.cov.shape
    ((3,), (3, 2, 2))
    >>> g[1].mean, g[1].mmse
    (Array([2., 3.], dtype=float32), Array(5., dtype=float32))
    """

    # Both are kept at the same batch rank, so that an axis added by scan or vmap lines up.
    _fields = ("_mean", "_cov")
    _mean: Array
    _cov: Covariance
    # None of these is part of the pytree, so a Gaussian that JAX rebuilds has the defaults.
    _is_point = False  # whether the covariance was given as the number 0
    _is_proper = False  # whether it is known to have no flat direction, so that `affine` need not compile their map
    _over_time = False  # whether the last batch axis is the steps of a series, which are not independent
    _summaries: Solution | None = None  # its cov and var, where they cost less than from its factor
    # Of a posterior within a trace: gives that of Aθ by a solve of its own, or None if its factor is the shorter way.
    _view: Callable[[Array], "Gaussian | None"] | None = None

    def __init__(self, mean: Any, cov: Any) -> None:
        vars(self)["_is_point"] = isinstance(cov, numbers.Real) and cov == 0
        given, mean, cov = mean, as_array(mean, "mean"), cov if is_penalty(cov) else as_covariance(cov, "cov")
        if mean.ndim == 0 or mean.shape[-1] == 0:
            raise ValueError(f"mean must have shape (..., n) with n ≥ 1, not {mean.shape}. For a scalar, pass [mean].")
        hint = column_hint("mean", mean.shape, cov._array.shape[-cov._event_rank]) if cov._event_rank else ""
        cov._check_size(mean.shape[-1], "cov", f"mean has {mean.shape[-1]} coordinates", hint)
        rank = len(broadcast_batches(mean=mean.shape[:-1], cov=cov._batch_shape))
        labels = pair_labels(mean=(given, COORDINATES), cov=(cov, COORDINATES)).of(COORDINATES)
        cov = jax.tree.map(lambda a: with_rank(a, rank + cov._event_rank), cov)
        self._set_fields(with_rank(mean, rank + 1), cov, labels=labels)

    @classmethod
    def _from_solution(cls, solution: Solution) -> "Gaussian":
        return cls._from_fields(solution.mean[..., 0], Cholesky.of(solution.factor, solution.slack))

    @classmethod
    def _from_column(cls, mean: Array, cov: Covariance) -> "Gaussian":
        return cls._from_fields(mean[..., 0], cov)

    def _with_summaries(self, summaries: Solution | None) -> "Gaussian":
        vars(self)["_summaries"] = summaries
        return self

    def _with_view(self, view: Callable[[Array], "Gaussian | None"]) -> "Gaussian":
        vars(self)["_view"] = view
        return self

    def _as_proper(self) -> "Gaussian":
        vars(self)["_is_proper"] = True
        return self

    def _with_time(self, over_time: bool) -> "Gaussian":
        vars(self)["_over_time"] = over_time
        return self

    @property
    def _parts(self) -> maps.Parts:
        return self._mean, self._cov

    @property
    def _size(self) -> int:
        return self._mean.shape[-1]

    @property
    def _shape(self) -> tuple[int, ...]:
        return *self.batch_shape, self._size

    @property
    @with_promotion
    def _dtype(self) -> Any:
        return float_type(*jax.tree.leaves(self))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, one distribution for each index."""
        return jax.lax.broadcast_shapes(self._mean.shape[:-1], self._cov._batch_shape)

    @property
    def mean(self) -> Array:
        """Shape ``(..., n)``. Of a posterior, this is the MMSE estimate."""
        return jnp.broadcast_to(self._mean.astype(self._dtype), self._shape)

    @property
    def cov(self) -> Array:
        """Shape ``(..., n, n)``. This and all that is read from it are NaN if it is no covariance.

        A coordinate that a flat direction enters has variance inf, and 0 in the rest of its row and column.
        """
        return _cov(self, self._summaries)

    @property
    @jit
    def factor(self) -> Array:
        """The lower Cholesky factor of the covariance, ``(..., n, n)``.

        A flat direction is a column that is infinite in each coordinate that it enters.

        >>> jmmse.Gaussian([0.0, 0.0], [[4.0, 2.0], [2.0, 10.0]]).factor
        Array([[2., 0.],
               [1., 3.]], dtype=float32)
        """
        g, n = factored(self), self._size
        F, directions = drawing_factor(finite_part(g._cov, n), n, g._dtype), g._cov._directions()
        # A step of an optimiser may have left a pivot negative, which changes no covariance.
        pivots = lax.stop_gradient(finite(jnp.diagonal(F, 0, -2, -1)))[..., None, :]
        F *= jnp.where(pivots == 0, 1, jnp.conj(jnp.sign(pivots)))
        return g._for_each(jnp.where(directions == 0, F, jnp.where(directions.real < 0, -jnp.inf, jnp.inf)))

    @property
    def var(self) -> Array:
        """The variance of each coordinate, ``(..., n)``."""
        return _var(self, self._summaries)

    @property
    def std(self) -> Array:
        """The standard deviation of each coordinate, ``(..., n)``."""
        return _std(self, self._summaries)

    @property
    def mmse(self) -> Array:
        """The trace of the covariance, ``(...)``: the mean square error of the mean."""
        return self.var.sum(-1)

    def affine(self, A: Any, b: Any = None, noise: Any = None, *, implementation: str | None = None) -> "Gaussian":
        """The distribution of Aθ + b + w: a Kalman prediction, or the predictive distribution of data.

        Its mean is Aμ + b and its covariance APAᴴ + Q. Flat directions are mapped too: a row that one enters has
        variance inf. Invalid input gives NaN. With k ≤ n the result has a posterior's structure, so it can be the
        carry of a scan. With k > n and uncorrelated noise, no k x k matrix is formed until ``cov`` or ``factor`` is
        read or the result is used as a prior, so k may be millions.

        Args:
            A: Shape ``(..., k, n)``.
            b: Shape ``(..., k)``.
            noise: Q, the covariance of w, in any form. It may be singular.
            implementation: As in `posterior`. `marginal`, `sample` and `log_prob` take it too.

        >>> jmmse.Gaussian([1.0, 2.0], 1.0).affine([[1.0, 1.0]], [10.0], noise=2.0)
        Gaussian(batch_shape=(),
                 mean=[13.],
                 std=[2.])
        """
        arguments, labels = affine_arguments(self, A, b, noise)
        check_implementation(implementation)
        if isinstance(self._cov, Cholesky) and is_traced((self, arguments)) and arguments[0].shape[-2] <= self._size:
            mapped = _traced_affine(self, *arguments, implementation)
        else:
            mapped = Gaussian._from_fields(*maps.affine(self._parts, *arguments, implementation, self._is_proper))
        return mapped._with_labels(labels)._with_time(self._over_time)

    def marginal(self, indices: Any, *, implementation: str | None = None) -> "Gaussian":
        """The distribution of the coordinates at `indices` (distinct integers, or a slice), in that order.

        >>> jmmse.Gaussian([1.0, 2.0, 3.0], jmmse.Diagonal([4.0, 5.0, 6.0])).marginal([2, 0]).var
        Array([6., 4.], dtype=float32)
        """
        index = marginal_indices(self, indices)
        check_implementation(implementation)
        if isinstance(self._cov, Cholesky) and is_traced(self):
            marginal = _traced_marginal(self, index, implementation)
        else:
            marginal = Gaussian._from_fields(*maps.marginal(self._parts, index, implementation))
        return marginal._with_labels(labels_at(self._labels, index))._with_time(self._over_time)

    def sample(self, key: Array, shape: Any = (), *, implementation: str | None = None) -> Array:
        """Independent draws, of shape ``(*shape, *batch_shape, n)``. A coordinate of variance inf gets NaN.

        The steps of a series are not independent, so this refuses them: see `kalman_sample`.

        >>> jmmse.Gaussian(np.zeros((3, 2)), 1.0).sample(jax.random.key(0), (5,)).shape
        (5, 3, 2)
        """
        check_implementation(implementation)
        if self._over_time and self.batch_shape[-1] > 1:
            raise ValueError(
                "The last batch axis is the steps of a series. Drawn one by one, they would look like a path and be "
                "none. Draw paths with jmmse.kalman_sample, or pick one step first, as in states[..., -1]."
            )
        return _sample(self, key, as_shape(shape), implementation)

    def log_prob(self, x: Any, *, implementation: str | None = None) -> Array:
        """The log density at x, of shape ``(..., n)``: one number per problem.

        As in the evidence, a flat coordinate has density 1, and one that the others determine adds
        nothing where it agrees with them. Where it does not, the result is ``-inf``.

        >>> print(f"{jmmse.Gaussian([0.0], 1.0).log_prob([1.0]):.4f}")
        -1.4189
        """
        check_implementation(implementation)
        return _log_prob(self, as_points(self, x), implementation)

    def interval(self, level: Any) -> tuple[Array, Array]:
        """The bounds, each ``(..., n)``, between which each coordinate lies with probability `level`.

        If complex, they bound the real and the imaginary part, each with that probability.

        >>> low, high = jmmse.Gaussian([10.0], 4.0).interval(0.95)
        >>> print(f"{low[0]:.2f} {high[0]:.2f}")
        6.08 13.92
        """
        return _interval(self, tail_of(level))

    def __getitem__(self, index: Any) -> "Gaussian":
        """Index the batch axes as NumPy would."""
        pick, pick_unless_shared = pickers(self, index)
        mean, cov = pick(self._mean), jax.tree.map(pick_unless_shared, self._cov)
        was_shared = self._cov._batch_shape != self.batch_shape
        if isinstance(cov, (Cholesky, Forecast, LeftOut)) and cov._batch_shape == mean.shape[:-1] and was_shared:
            cov = _blank_failed(cov, mean)
        over_time = self._over_time and keeps_last_axis(self.batch_shape, index)
        return Gaussian._from_fields(mean, cov)._with_labels(self._labels[-1:])._with_time(over_time)

    def __iter__(self) -> Any:
        """Iterate over the first batch axis."""
        return iterate(self)

    def expand(self, batch_shape: Any) -> "Gaussian":
        """The same distributions over `batch_shape`, each with a mean and a Cholesky factor of its own.

        That is the structure of a posterior, which the first carry of a ``lax.scan`` over `posterior` must have.

        >>> jmmse.Gaussian([0.0, 0.0], 1.0).expand((3,)).cov.shape
        (3, 2, 2)
        """
        batch_shape = as_shape(batch_shape)
        if broadcast_batches(the_Gaussian=self.batch_shape, batch_shape=batch_shape) != batch_shape:
            raise ValueError(f"Cannot expand batch axes {self.batch_shape} to the smaller batch_shape {batch_shape}.")
        return _expand(self, batch_shape)._with_labels(self._labels)._with_time(self._over_time)

    def __repr__(self) -> str:
        return describe(self, ("batch_shape",), ("mean", "std"))

    def _column_hint(self, n: int | None = None) -> str:
        """A sentence for an error, if the mean looks like a column of n coordinates, or of any number."""
        rows = self.batch_shape[-1:] if self._size == 1 else ()
        return column_hint("The Gaussian's mean", self._shape, n or rows[0]) if rows else ""

    def _variances(self, summaries: Solution | None) -> Array:
        """(..., n, 1), once for each covariance that the batch shares."""
        return cast(self._cov._variances(self._size) if summaries is None else summaries.var, real_type(self._dtype))

    def _for_each(self, a: Array) -> Array:
        if isinstance(self._cov, (Cholesky, Mapped, Forecast, LeftOut)):
            return per_problem(a, self._mean[..., None])
        return jnp.broadcast_to(a, self.batch_shape + a.shape[-2:])

    def _problem(self, H: Array, y: Array, noise: Array, noise_form: Form, mask: Array | None) -> Problem:
        """This prior with observations, given as the solver takes them."""
        cov, mean = for_solver(self._cov), self._mean[..., None].astype(H.dtype)
        return Problem(mean, *cov._operands(H.dtype), H, y, noise, mask, cov._form, noise_form)


@partial(jit, static_argnames="implementation")
def factored(g: Gaussian, implementation: str | None = None) -> Gaussian:
    """`g` with its covariance in the solver's own form; NaN where it is not a covariance."""
    return Gaussian._from_fields(g._mean.astype(g._dtype), maps.in_own_form(g._cov, g._size, g._dtype, implementation))


@jit
def _cov(g: Gaussian, summaries: Solution | None) -> Array:
    return g._for_each(cast(g._cov._matrix(g._size) if summaries is None else summaries.cov, g._dtype))


@jit
def _var(g: Gaussian, summaries: Solution | None) -> Array:
    return g._for_each(g._variances(summaries))[..., 0]


@jit
def _std(g: Gaussian, summaries: Solution | None) -> Array:
    return g._for_each(safe_sqrt(g._variances(summaries)))[..., 0]


@partial(jit, static_argnames="batch_shape")
def _expand(g: Gaussian, batch_shape: tuple[int, ...]) -> Gaussian:
    g, rank = factored(g), len(g.batch_shape)
    g = Gaussian._from_fields(g._mean, jax.tree.map(g._for_each, g._cov))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch_shape + a.shape[rank:]), g)


@jit
def _blank_failed(cov: Covariance, mean: Array) -> Covariance:
    failed = jnp.expand_dims(jnp.isnan(mean[..., 0]), range(-cov._event_rank, 0))
    return jax.tree.map(lambda a: jnp.where(failed, jnp.nan, a), cov)


def _traced_affine(
    g: Gaussian, A: Array, b: Array | None, noise: Covariance | None, implementation: str | None
) -> Gaussian:
    """`maps.affine` of a factor, with a mean and variances that do not wait for the new one."""
    if (viewed := g._view(A) if g._view else None) is not None:
        like, cov = maps.affine(
            viewed._parts, np.eye(A.shape[-2], dtype=bool), b, noise, implementation, is_proper=True
        )
        unshifted = viewed._mean, viewed._summaries
    else:
        like, cov = maps.affine(g._parts, A, b, noise, implementation, g._is_proper)
        unshifted = moments.mapped(g._mean, g._cov, A, like)
    mean, summaries = moments.shifted(unshifted, b, noise, like)
    return Gaussian._from_fields(mean, cov)._with_summaries(summaries)


def _traced_marginal(g: Gaussian, index: Array, implementation: str | None) -> Gaussian:
    """Likewise."""
    if (viewed := g._view(selection(index, g._size, g._dtype)) if g._view else None) is not None:
        return viewed
    like, cov = maps.marginal(g._parts, index, implementation)
    mean, summaries = moments.picked(g._mean, g._cov, g._summaries, index, like)
    return Gaussian._from_fields(mean, cov)._with_summaries(summaries)


@partial(jit, static_argnames=("shape", "implementation"))
def _sample(g: Gaussian, key: Array, shape: tuple[int, ...], implementation: str | None) -> Array:
    mean = jnp.broadcast_to(g.mean, (*shape, *g._shape))[..., None]
    if isinstance(g._cov, _INDIRECT):
        return g._cov._draw(key, mean)[..., 0]
    return draw(key, mean, g._cov, implementation)[..., 0]


@partial(jit, static_argnames="implementation")
def _log_prob(g: Gaussian, x: Array, implementation: str | None) -> Array:
    dtype = float_type(x, *jax.tree.leaves(g))
    x, mean = x[..., None].astype(dtype), g._mean[..., None].astype(dtype)
    if isinstance(g._cov, Precision):
        return g._cov._log_prob(x, mean)[..., 0, 0]
    if isinstance(g._cov, Mapped):
        return g._cov._log_prob(x, mean, implementation)[..., 0, 0]
    return log_prob(x, mean, g._cov, implementation)[..., 0, 0]


@jit
def _interval(g: Gaussian, tail: Array) -> tuple[Array, Array]:
    width = -jax.scipy.special.ndtri(jnp.where(tail < 0.5, tail, jnp.nan).astype(g.std.dtype))
    reach = jnp.where(jnp.isfinite(g.std), width * finite(g.std), g.std)
    if jnp.iscomplexobj(g.mean):
        reach = jax.lax.complex(*[reach / math.sqrt(2)] * 2)
    return g.mean - reach, g.mean + reach
