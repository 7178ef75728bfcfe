"""A batch of Gaussian distributions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._arrays import as_array, broadcast_batches, float_type, with_rank
from ._covariance import Cholesky, Covariance, as_covariance
from ._pytree import Pytree
from ._solver import Form, Problem, Solution, per_problem, solve
from ._solver.inputs import split_flat
from ._solver.linalg import diagonal_matrix


class Gaussian(Pytree):
    """Gaussian distributions over n coordinates, circular if complex.

    Args:
        mean: Shape ``(..., n)``.
        cov: A number (that variance on every coordinate), `Isotropic`, `Diagonal`, `Factor`, or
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

    def __init__(self, mean: Any, cov: Any) -> None:
        mean, cov = as_array(mean, "mean"), as_covariance(cov, "cov")
        if mean.ndim == 0 or mean.shape[-1] == 0:
            raise ValueError(f"mean must have shape (..., n) with n ≥ 1, not {mean.shape}. For a scalar, pass [mean].")
        cov._check_size(mean.shape[-1], "cov", f"mean has {mean.shape[-1]} coordinates")
        rank = len(broadcast_batches(mean=mean.shape[:-1], cov=cov._batch_shape))
        self._set_fields(with_rank(mean, rank + 1), jax.tree.map(lambda a: with_rank(a, rank + cov._event_rank), cov))

    @classmethod
    def _from_solution(cls, solution: Solution) -> "Gaussian":
        return cls._from_fields(solution.mean[..., 0], Cholesky._from_fields(solution.factor, solution.cov))

    @property
    def _size(self) -> int:
        return self._mean.shape[-1]

    @property
    def _dtype(self) -> Any:
        return float_type(*jax.tree.leaves(self))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, one distribution for each index."""
        return jnp.broadcast_shapes(self._mean.shape[:-1], self._cov._batch_shape)

    @property
    def mean(self) -> Array:
        """Shape ``(..., n)``. Of a posterior, this is the MMSE estimate."""
        return jnp.broadcast_to(self._mean.astype(self._dtype), (*self.batch_shape, self._size))

    @property
    def cov(self) -> Array:
        """Shape ``(..., n, n)``."""
        return self._for_each(self._cov._matrix(self._size).astype(self._dtype))

    @property
    def var(self) -> Array:
        """The variance of each coordinate, ``(..., n)``."""
        return self._for_each(self._cov._variances(self._size).astype(jnp.finfo(self._dtype).dtype))[..., 0]

    @property
    def std(self) -> Array:
        """The standard deviation of each coordinate, ``(..., n)``."""
        return _sqrt(self.var)

    @property
    def mmse(self) -> Array:
        """The trace of the covariance, ``(...)``: the mean square error of the mean."""
        return self.var.sum(-1)

    def __getitem__(self, index: Any) -> "Gaussian":
        """Index the batch axes as NumPy would."""
        batch = self.batch_shape
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(jnp.asarray(i) if isinstance(i, list) else i for i in index)

        def take(a: Array) -> Array:
            event = a.shape[len(batch) :]
            return jnp.broadcast_to(a, batch + event)[*index, *[slice(None)] * len(event)]

        # Indexing the batch alone raises for too many indices, and gives the new rank.
        rank = jnp.broadcast_to(False, batch)[index].ndim
        if math.prod(self._cov._batch_shape) == 1:
            cov = jax.tree.map(lambda a: a.reshape((1,) * rank + a.shape[len(batch) :]), self._cov)
        else:
            cov = jax.tree.map(take, self._cov)
        mean = take(self._mean)
        if isinstance(cov, Cholesky) and cov._batch_shape == mean.shape[:-1] and self._cov._batch_shape != batch:
            cov = jax.tree.map(lambda a: jnp.where(jnp.isnan(mean[..., :1, None]), jnp.nan, a), cov)
        return Gaussian._from_fields(mean, cov)

    def __iter__(self) -> Any:
        """Iterate over the first batch axis. JAX clamps indices, so indexing would never stop."""
        if not self.batch_shape:
            raise TypeError("A Gaussian without batch axes cannot be iterated or unpacked: use .mean and .cov.")
        return (self[i] for i in range(self.batch_shape[0]))

    def expand(self, batch_shape: Any) -> "Gaussian":
        """The same distributions over `batch_shape`, laid out as a posterior is.

        Use it for the first carry of a ``lax.scan`` whose step calls `posterior`.

        >>> jmmse.Gaussian([0.0, 0.0], 1.0).expand((3,)).cov.shape
        (3, 2, 2)
        """
        batch_shape = tuple(batch_shape) if isinstance(batch_shape, (tuple, list)) else (batch_shape,)
        if broadcast_batches(the_Gaussian=self.batch_shape, batch_shape=batch_shape) != batch_shape:
            raise ValueError(f"Cannot expand batch axes {self.batch_shape} to the smaller batch_shape {batch_shape}.")
        factored, rank = _factored(self), len(self.batch_shape)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, batch_shape + a.shape[rank:]), factored)

    def __repr__(self) -> str:
        return f"Gaussian(mean={self._mean!r}, cov={self._cov!r})"

    def _for_each(self, a: Array) -> Array:
        if isinstance(self._cov, Cholesky):
            return per_problem(a, self._mean[..., None])
        return jnp.broadcast_to(a, self.batch_shape + a.shape[-2:])

    def _problem(self, H: Array, y: Array, noise: Array, noise_form: Form, mask: Array | None) -> Problem:
        """This prior with observations, given as the solver takes them."""
        prior, slack = self._cov._operands(H.dtype)
        mean = self._mean[..., None].astype(H.dtype)
        return Problem(mean, prior, slack, H, y, noise, mask, self._cov._form, noise_form)

    def _unobserved(self) -> Problem:
        """This prior with no observations. Solving it factors the covariance."""
        H = jnp.zeros((0, self._size), self._dtype)
        return self._problem(H, H[:, :1], jnp.ones((1, 1), H.real.dtype), Form.DIAGONAL, None)


@jax.jit
def _factored(g: Gaussian) -> Gaussian:
    """`g` with its covariance in the solver's own form; NaN where it is not a covariance."""
    mean = g._mean.astype(g._dtype)
    if isinstance(g._cov, Cholesky):
        matrix = g._for_each(g._cov.matrix)
        return Gaussian._from_fields(mean, Cholesky._from_fields(g._cov.factor, matrix))
    p = g._unobserved()
    flat, prior = split_flat(p)
    solution = solve(p.replace(mean=jnp.zeros((g._size, 1), mean.dtype), prior=prior), None)
    factor, matrix = (jnp.where(diagonal_matrix(flat), jnp.inf, a) for a in (solution.factor, solution.cov))
    return Gaussian._from_fields(mean, Cholesky._from_fields(factor, matrix))


def _sqrt(variance: Array) -> Array:
    """A square root whose gradient stays 0, not NaN, where a failed problem is left out."""
    failed = jnp.isnan(variance)
    return jnp.where(failed, jnp.nan, jnp.sqrt(jnp.where(failed, 1, variance)))
