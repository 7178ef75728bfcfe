"""A batch of Student's t distributions: what is known of θ when the noise level was estimated too."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._arguments import COORDINATES, as_array, as_shape, broadcast_batches, cast, labels_at, pair_labels
from ._base import Pytree, abs2, density_power, describe, finite, float_type, jit, real_type, safe_sqrt, with_rank
from ._covariance import Covariance
from ._gaussian import Gaussian, affine_arguments, iterate, marginal_indices, pickers, tail_of
from ._tails import log_t_tails, t_quantile, t_tails, usable_dof


class StudentT(Pytree):
    """Gaussians whose covariance has an unknown factor σ², with that factor integrated out. `regress` returns one.

    Args:
        mean: Shape ``(..., n)``.
        cov: The covariance at σ = 1, in any form that `Gaussian` takes.
        dof: The degrees of freedom of the estimate of σ², ``(...)``. With ``inf``, σ² is known and t is normal.
        noise_scale: That estimate, ``(...)``.

    If complex, each degree of freedom counts as two real ones.

    >>> low, high = jmmse.StudentT([10.0], 1.0, dof=4, noise_scale=4.0).interval(0.95)
    >>> print(f"{low[0]:.2f} {high[0]:.2f}")
    4.45 15.55
    """

    # All are kept at the same batch rank. The standard deviation stays in range where σ² would not.
    _fields = ("_unscaled", "_noise_sd", "_dof")
    _unscaled: Gaussian  # at σ = 1
    _noise_sd: Array
    _dof: Array

    def __init__(self, mean: Any, cov: Any, dof: Any, noise_scale: Any = 1.0) -> None:
        unscaled, arrays = Gaussian(mean, cov), {"dof": as_array(dof, "dof")}
        arrays["noise_scale"] = as_array(noise_scale, "noise_scale")
        if any(map(jnp.iscomplexobj, arrays.values())):
            raise TypeError("dof and noise_scale must be real.")
        broadcast_batches(**{"mean or cov": unscaled.batch_shape}, **{name: a.shape for name, a in arrays.items()})
        labels = pair_labels(mean=(unscaled, COORDINATES), dof=(dof,), noise_scale=(noise_scale,)).of(COORDINATES)
        self._set_fields(*_parts(unscaled, **arrays), labels=labels)

    @classmethod
    def _scaled(cls, g: Gaussian, dof: Array) -> "StudentT":
        """The one whose `stderr` is the `std` of `g`."""
        return cls._from_fields(*_at_one_rank(g, jnp.ones_like(dof), dof))

    @property
    def _size(self) -> int:
        return self._unscaled._size

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, one distribution for each index."""
        return jnp.broadcast_shapes(self._unscaled.batch_shape, self._noise_sd.shape, self._dof.shape)

    @property
    @jit
    def mean(self) -> Array:
        """The estimate, ``(..., n)``."""
        return jnp.broadcast_to(self._unscaled.mean, (*self.batch_shape, self._size))

    @property
    def stderr(self) -> Array:
        """The standard error of each coordinate, ``(..., n)``: the scale of its t distribution."""
        return _stderr(self, self._unscaled._summaries)

    @property
    def cov(self) -> Array:
        """The estimated covariance that least squares reports, ``(..., n, n)``, with `stderr` squared on its diagonal.

        That of the t distribution is larger by dof / (dof - 2).
        """
        return _cov(self, self._unscaled._summaries)

    @property
    @jit
    def dof(self) -> Array:
        """The degrees of freedom, ``(...)``."""
        return jnp.broadcast_to(cast(self._dof, self._sd.dtype), self.batch_shape)

    @property
    @jit
    def noise_scale(self) -> Array:
        """The estimate of σ², ``(...)``: χ² over its degrees of freedom."""
        return _times(self._sd, self._sd)

    @property
    def p_value(self) -> Array:
        """For each coordinate, the probability of an estimate this far from 0, either way, if the truth were 0."""
        return _p_value(self, as_log=False)

    @property
    def log_p_value(self) -> Array:
        """The natural logarithm of `p_value`. It still ranks the strongest effects, whose p-values underflow to 0.

        >>> strong = jmmse.StudentT([15.0, 30.0], 1.0, dof=1000)
        >>> strong.p_value.tolist(), np.round(strong.log_p_value.tolist()).tolist()
        ([0.0, 0.0], [-104.0, -324.0])
        """
        return _p_value(self, as_log=True)

    def interval(self, level: Any) -> tuple[Array, Array]:
        """The bounds, each ``(..., n)``, between which each coordinate lies with probability `level`.

        If complex, they bound the real and the imaginary part, each with that probability.
        """
        return _interval(self, self.stderr, t_quantile(*_tails_and_dof(self, tail_of(level))))

    def affine(self, A: Any, b: Any = None, noise: Any = None) -> "StudentT":
        """The distribution of Aθ + b + w: a contrast, a fitted curve or, with noise, new data.

        As in `Gaussian.affine`, it takes time and memory in proportion to the k rows of A, if they are more than n.

        Args:
            A: Shape ``(..., k, n)``.
            b: Shape ``(..., k)``.
            noise: The covariance of w in units of σ², in any form. 1 is the noise of an unweighted fit.

        >>> level, _ = jmmse.regress(np.ones((4, 1)), [1.0, 2.0, 4.0, 5.0])
        >>> low, high = level.affine([[1.0]], noise=1.0).interval(0.95)
        >>> print(f"{low[0]:.1f} {high[0]:.1f}")
        -3.5 9.5
        """
        arguments, labels = affine_arguments(self, A, b, noise)
        return _affine(self, *arguments)._with_labels(labels)

    def marginal(self, indices: Any) -> "StudentT":
        """The distribution of the coordinates at `indices` (distinct integers, or a slice), in that order."""
        index = marginal_indices(self, indices)
        picked = StudentT._from_fields(self._unscaled.marginal(index), self._noise_sd, self._dof)
        return picked._with_labels(labels_at(self._labels, index))

    def sample(self, key: Array, shape: Any = ()) -> Array:
        """Independent draws, of shape ``(*shape, *batch_shape, n)``. The coordinates of one draw share their σ."""
        return _sample(self, key, as_shape(shape))

    def __getitem__(self, index: Any) -> "StudentT":
        """Index the batch axes as NumPy would."""
        pick, pick_unless_shared = pickers(self, index)
        unscaled = jax.tree.map(pick_unless_shared, self._unscaled)
        return StudentT._from_fields(unscaled, pick(self._noise_sd), pick(self._dof))._with_labels(self._labels[-1:])

    def __iter__(self) -> Any:
        """Iterate over the first batch axis."""
        return iterate(self)

    def __repr__(self) -> str:
        return describe(self, ("batch_shape",), ("mean", "stderr", "dof"))

    def _column_hint(self, n: int | None = None) -> str:
        return self._unscaled._column_hint(n)

    @property
    def _sd(self) -> Array:
        """The estimate of σ over the whole batch, and NaN where there is none."""
        sd = cast(self._noise_sd, real_type(self._unscaled._dtype))
        return jnp.broadcast_to(jnp.where(self._dof > 0, sd, jnp.nan), self.batch_shape)

    def _as_prior(self) -> tuple[Gaussian, Array, Array]:
        """The Gaussian at σ = 1, which is NaN where this is, the estimate of σ, and its degrees of freedom."""
        valid, g = jnp.isfinite(self._sd), self._unscaled
        sd, dof = (jnp.where(valid, a, 1)[..., None, None] for a in (self._sd, self.dof))
        return Gaussian._from_fields(jnp.where(valid[..., None], g._mean, jnp.nan), g._cov), sd, dof


def _times(a: Array, factor: Array) -> Array:
    """A product in which NaN and inf reach no gradient. What is flat stays so."""
    value = jnp.where(jnp.isfinite(a), finite(a) * finite(factor), a)
    return jnp.where(jnp.isnan(factor), jnp.nan, value)


@jit
def _stderr(t: StudentT, summaries: Any) -> Array:
    return _times(t._unscaled._with_summaries(summaries).std, t._sd[..., None])


@jit
def _cov(t: StudentT, summaries: Any) -> Array:
    sd = t._sd[..., None, None]
    return _times(_times(t._unscaled._with_summaries(summaries).cov, sd), sd)


def _p_value(t: StudentT, as_log: bool) -> Array:
    """The tail is a step apart, so that it need not be compiled for each shape."""
    if jnp.issubdtype(t._unscaled._dtype, jnp.complexfloating):
        return _complex_tail(*_statistic(t, t.stderr), as_log)
    return (log_t_tails if as_log else t_tails)(*_statistic(t, t.stderr))


@jit
def _statistic(t: StudentT, stderr: Array) -> tuple[Array, Array]:
    """|t|, or its square if it is complex, and the degrees of freedom."""
    mean = t.mean
    spread = (stderr > 0) & (stderr < jnp.inf)
    ratio = finite(mean) / jnp.where(spread, stderr, 1)
    size = abs2(ratio) if jnp.iscomplexobj(ratio) else jnp.abs(ratio)
    size = jnp.where(spread, size, jnp.where((stderr > 0) | (mean == 0), 0, jnp.inf))
    return jnp.where(jnp.isnan(stderr) | jnp.isnan(mean), jnp.nan, size), t.dof[..., None]


@partial(jit, static_argnames="as_log")
def _complex_tail(square: Array, dof: Array, as_log: bool) -> Array:
    """|t|² follows F on 2 and 2 dof degrees."""
    log_p = -usable_dof(dof) * jnp.log1p(square / usable_dof(dof))
    return log_p if as_log else jnp.exp(log_p)


def _at_one_rank(unscaled: Gaussian, noise_sd: Array, dof: Array) -> tuple[Gaussian, Array, Array]:
    own = len(unscaled.batch_shape)
    rank = max(own, noise_sd.ndim, dof.ndim)
    unscaled = jax.tree.map(lambda a: with_rank(a, a.ndim + rank - own), unscaled)
    return unscaled, with_rank(noise_sd, rank), with_rank(dof, rank)


@jit
def _parts(unscaled: Gaussian, dof: Array, noise_scale: Array) -> tuple[Gaussian, Array, Array]:
    mean = unscaled._mean.astype(float_type(*jax.tree.leaves(unscaled), noise_scale))
    return _at_one_rank(Gaussian._from_fields(mean, unscaled._cov), safe_sqrt(noise_scale), dof)


@jit
def _affine(t: StudentT, A: Array, b: Array | None, noise: Covariance | None) -> StudentT:
    return StudentT._from_fields(*_at_one_rank(t._unscaled.affine(A, b, noise), t._noise_sd, t._dof))


@jit
def _tails_and_dof(t: StudentT, tail: Array) -> tuple[Array, Array]:
    tails = jnp.where(tail < 0.5, 2 * tail, jnp.nan).astype(t._sd.dtype)
    return tails, 2 * density_power(t._unscaled._dtype) * t._dof


@jit
def _interval(t: StudentT, stderr: Array, quantile: Array) -> tuple[Array, Array]:
    mean, parts = t.mean, 2 * density_power(t._unscaled._dtype)
    reach = _times(stderr, quantile[..., None] / math.sqrt(parts))
    reach = jax.lax.complex(reach, reach) if jnp.iscomplexobj(mean) else reach
    return mean - reach, mean + reach


@partial(jit, static_argnames="shape")
def _sample(t: StudentT, key: Array, shape: tuple[int, ...]) -> Array:
    (for_offset, for_scale), mean = jax.random.split(key), t.mean
    offset = Gaussian._from_fields(jnp.zeros_like(mean), t._unscaled._cov).sample(for_offset, shape)
    half = density_power(mean.dtype) * jnp.where((t.dof > 0) & (t.dof < jnp.inf), t.dof, 1)
    share = jax.random.gamma(for_scale, half, offset.shape[:-1], half.dtype) / half  # χ² over its degrees
    return mean + _times(offset, _times(t._sd, jnp.where(t.dof == jnp.inf, 1, share**-0.5))[..., None])
