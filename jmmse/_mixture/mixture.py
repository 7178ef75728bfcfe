"""A batch of mixtures of Gaussians, of which grids and constellations are the case of zero covariance."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arguments import COMPONENTS, COORDINATES, as_array, as_shape, broadcast_batches, cast, labels_at, pair_labels
from .._base import (
    Pytree,
    abs2,
    adjoint,
    anywhere,
    describe,
    finite,
    float_type,
    hermitian,
    jit,
    matmul,
    real_type,
    safe_sqrt,
    vary_together,
    with_promotion,
    with_rank,
)
from .._covariance import Covariance, Isotropic, Zero
from .._gaussian import (
    Gaussian,
    Precision,
    affine_arguments,
    as_points,
    drawing_factor,
    factored,
    finite_part,
    for_solver,
    is_penalty,
    iterate,
    marginal_indices,
    pickers,
)
from .._solver import Form
from .weights import below_peak, narrowest, normalise


class Mixture(Pytree):
    """Weighted sums of K Gaussians over n coordinates. As a prior, it gives a `Mixture` posterior.

    Args:
        log_weights: Shape ``(..., K)``. They are normalised for you, and ``-inf`` is a weight of 0.
        components: A `Gaussian` whose last batch axis has size K. With a covariance of 0 the
            components are points: a grid or a constellation.

    A symbol of ±1 in noise of variance s is estimated by tanh(y / s):

    >>> symbol = jmmse.Mixture([0.0, 0.0], jmmse.Gaussian([[-1.0], [1.0]], 0.0))
    >>> post, info = jmmse.posterior(symbol, [[1.0]], [0.25], noise=0.5)
    >>> print(f"{post.mean[0]:.4f} {np.tanh(0.5):.4f} {post.mmse:.4f}")
    0.4621 0.4621 0.7864
    """

    # Both are kept at the same batch rank, so that an axis added by scan or vmap lines up.
    _fields = ("_log_weights", "_components")
    _log_weights: Array
    _components: Gaussian

    def __init__(self, log_weights: Any, components: Gaussian) -> None:
        if not isinstance(components, Gaussian):
            raise TypeError(
                "components must be one jmmse.Gaussian with means of shape (..., K, n), not "
                f"{type(components).__name__}. For K points, pass jmmse.Gaussian(points, 0.0)."
            )
        given, log_weights, batch = log_weights, as_array(log_weights, "log_weights"), components.batch_shape
        if jnp.iscomplexobj(log_weights):
            raise TypeError("log_weights must be real.")
        if not batch or batch[-1] == 0:
            raise ValueError(
                f"components must have a last batch axis that counts K ≥ 1 components, but its batch_shape is {batch}. "
                "For K scalars, give them means of shape (K, 1)."
            )
        if log_weights.shape[-1:] != batch[-1:]:
            raise ValueError(
                f"log_weights must have shape (..., {batch[-1]}), since the last batch axis of components has "
                f"size {batch[-1]}, not {log_weights.shape}."
            )
        rank = len(broadcast_batches(log_weights=log_weights.shape[:-1], components=batch[:-1])) + 1
        labels = pair_labels(log_weights=(given, COMPONENTS), components=(components, COMPONENTS, COORDINATES))
        if components._is_point:
            components = Gaussian._from_fields(components._mean, Zero._from_fields(components._cov._array))
        components = jax.tree.map(lambda a: with_rank(a, a.ndim + rank - len(batch)), components)
        self._set_fields(with_rank(log_weights, rank), components, labels=labels.of(COORDINATES))

    @property
    def _size(self) -> int:
        return self._components._size

    @property
    @with_promotion
    def _dtype(self) -> Any:
        return float_type(*jax.tree.leaves(self))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, one mixture for each index. The axis of components is not among them."""
        return jnp.broadcast_shapes(self._log_weights.shape, self._components.batch_shape)[:-1]

    @property
    def components(self) -> Gaussian:
        """The Gaussians, with the components on their last batch axis."""
        components = _blank_failed(self) if isinstance(self._components._cov, Zero) else self._components
        return components._with_labels(self._labels[-1:])

    @property
    def log_weights(self) -> Array:
        """Normalised, of shape ``(..., K)``. Of a posterior, the log probability of each component given y."""
        return _log_weights(self)

    @property
    def mean(self) -> Array:
        """Shape ``(..., n)``. Of a posterior, this is the MMSE estimate."""
        return _mean(self)

    @property
    def cov(self) -> Array:
        """The covariance within the components plus that between them, ``(..., n, n)``."""
        return _cov(self)

    @property
    def var(self) -> Array:
        """The variance of each coordinate, ``(..., n)``."""
        return _var(self)

    @property
    @jit
    def std(self) -> Array:
        """The standard deviation of each coordinate, ``(..., n)``."""
        return safe_sqrt(self.var)

    @property
    @jit
    def mmse(self) -> Array:
        """The trace of the covariance, ``(...)``: the mean square error of the mean."""
        return self.var.sum(-1)

    def log_prob(self, x: Any) -> Array:
        """The log density at x, of shape ``(..., n)``: one number per problem.

        As in the evidence, components that are singular and allow x outweigh all that are wider. So on a grid this is
        the log weight of the point x.

        >>> print(f"{jmmse.Mixture([0.0, 0.0], jmmse.Gaussian([[-1.0], [1.0]], 1.0)).log_prob([0.0]):.4f}")
        -1.4189
        """
        return _log_prob(self, as_points(self, x))

    def affine(self, A: Any, b: Any = None, noise: Any = None) -> "Mixture":
        """The distribution of Aθ + b + w: `Gaussian.affine` of each component, with the same weights.

        >>> jmmse.Mixture([0.0, 0.0], jmmse.Gaussian([[-1.0], [1.0]], 0.0)).affine([[2.0]], noise=1.0).var
        Array([5.], dtype=float32)
        """
        arguments, labels = affine_arguments(self, A, b, noise)
        return _affine(self, *arguments)._with_labels(labels)

    def marginal(self, indices: Any) -> "Mixture":
        """The distribution of the coordinates at `indices` (distinct integers, or a slice), in that order.

        >>> jmmse.Mixture([0.0, 0.0], jmmse.Gaussian([[0.0, 2.0], [1.0, 4.0]], 1.0)).marginal([1]).mean
        Array([3.], dtype=float32)
        """
        index = marginal_indices(self, indices)
        components = self._components.marginal(index)
        return Mixture._from_fields(self._log_weights, components)._with_labels(labels_at(self._labels, index))

    def __getitem__(self, index: Any) -> "Mixture":
        """Index the batch axes as NumPy would. For one component, index `components`."""
        pick, pick_unless_shared = pickers(self, index)
        picked = Mixture._from_fields(pick(self._log_weights), jax.tree.map(pick_unless_shared, self._components))
        return picked._with_labels(self._labels[-1:])

    def __iter__(self) -> Any:
        """Iterate over the first batch axis."""
        return iterate(self)

    def sample(self, key: Array, shape: Any = ()) -> Array:
        """Independent draws, of shape ``(*shape, *batch_shape, n)``. They have no derivative in the weights.

        >>> coin = jmmse.Mixture([0.0, 0.0], jmmse.Gaussian([[0.0], [1.0]], 0.0))
        >>> np.unique(coin.sample(jax.random.key(0), 100))
        array([0., 1.], dtype=float32)
        """
        return _sample(self, key, as_shape(shape))

    def expand(self, batch_shape: Any) -> "Mixture":
        """The same mixtures, stored once for each problem of `batch_shape`: the first carry of a ``lax.scan``.

        >>> jmmse.Mixture([0.0, 0.0], jmmse.Gaussian([[0.0], [1.0]], 1.0)).expand(3).log_weights.shape
        (3, 2)
        """
        batch_shape = as_shape(batch_shape)
        if broadcast_batches(the_Mixture=self.batch_shape, batch_shape=batch_shape) != batch_shape:
            raise ValueError(f"Cannot expand batch axes {self.batch_shape} to the smaller batch_shape {batch_shape}.")
        return _expand(self, batch_shape)._with_labels(self._labels)

    def __repr__(self) -> str:
        return describe(self, ("batch_shape",), ("log_weights", "mean", "std"))

    def _column_hint(self, n: int | None = None) -> str:
        """Unlike a Gaussian's, its means are rightly a column when there is one coordinate."""
        return ""


def _normalised(m: Mixture) -> tuple[Array, Array]:
    log_weights, _, valid = normalise(m._log_weights.astype(jnp.finfo(m._dtype).dtype))
    return log_weights, valid


def _average(m: Mixture, values: Array) -> Array:
    """The weighted sum of (..., K or 1, d) values, as (..., d). What has weight 0 may hold anything."""
    shifted, _, valid = below_peak(m._log_weights.astype(real_type(m._dtype)))
    if values.shape[-2] == 1:
        average = values[..., 0, :]
    else:
        weights = jnp.exp(shifted)[..., None, :]
        average = _weighted_sum(weights, values) / weights.sum(-1)
    return jnp.broadcast_to(jnp.where(valid, average, jnp.nan), (*m.batch_shape, values.shape[-1]))


@jax.custom_jvp
def _weighted_sum(weights: Array, values: Array) -> Array:
    """(..., 1, K) times (..., K, d)."""

    def around_unusual_values() -> Array:
        def add_component(k: Array, result: Array) -> Array:
            weight, value = lax.dynamic_slice_in_dim(weights, k, 1, -1), lax.dynamic_slice_in_dim(values, k, 1, -2)
            unusual = jnp.where(value == jnp.inf, jnp.inf, jnp.nan).astype(value.dtype)
            return result + jnp.where(jnp.isfinite(value), weight * value, jnp.where(weight > 0, unusual, 0))

        return lax.fori_loop(0, weights.shape[-1], add_component, jnp.zeros_like(plain))

    plain = matmul(weights, values)
    return lax.cond(anywhere(~jnp.isfinite(plain)), around_unusual_values, lambda: plain)[..., 0, :]


_weighted_sum.defjvps(
    with_promotion(lambda change, _, weights, values: matmul(change, finite(values))[..., 0, :]),
    with_promotion(lambda change, _, weights, values: matmul(weights, change)[..., 0, :]),
)


@jit
def _log_weights(m: Mixture) -> Array:
    log_weights, valid = _normalised(m)
    return jnp.broadcast_to(jnp.where(valid, log_weights, jnp.nan), (*m.batch_shape, log_weights.shape[-1]))


@jit
def _blank_failed(m: Mixture) -> Gaussian:
    """Points are shared by all problems, and become NaN in one that failed only when they are read."""
    mean = jnp.where(jnp.isnan(m._log_weights[..., :1, None]), jnp.nan, m._components._mean)
    return Gaussian._from_fields(mean, Isotropic._from_fields(jnp.zeros_like(m._components._cov._array)))


@jit
def _mean(m: Mixture) -> Array:
    return _average(m, m._components._mean.astype(m._dtype))


def _deviations(m: Mixture) -> tuple[Array, Array, Array]:
    """The weights (..., K, 1), each component's mean less the mixture's (..., K, n), and where that exists."""
    mean, weights = _mean(m), jnp.exp(_normalised(m)[0])[..., None]
    return weights, finite(m._components._mean) - finite(mean)[..., None, :], jnp.isfinite(mean).all(-1, keepdims=True)


@jit
def _var(m: Mixture) -> Array:
    weights, deviations, ok = _deviations(m)
    within = _average(m, cast(m._components._cov._variances(m._size)[..., 0], weights.dtype))
    return jnp.where(ok, within + (weights * abs2(deviations)).sum(-2), jnp.nan)


@jit
def _cov(m: Mixture) -> Array:
    n, (weights, deviations, ok) = m._size, _deviations(m)
    matrices = cast(m._components._cov._matrix(n), m._dtype)
    within = _average(m, matrices.reshape(*matrices.shape[:-2], n * n)).reshape(*m.batch_shape, n, n)
    between = hermitian(matmul((weights * deviations).mT, adjoint(deviations.mT)))
    return jnp.where(ok[..., None], within + between, jnp.nan)


@jit
def _log_prob(m: Mixture, x: Array) -> Array:
    (log_weights, valid), g = _normalised(m), _promoted(m)
    each = g.log_prob(x[..., None, :])
    live = (log_weights > -jnp.inf) & (each != -jnp.inf)
    if g._cov._batch_shape[-1] > 1 and not is_penalty(g._cov):
        live = narrowest(g._cov, jnp.eye(m._size, dtype=m._dtype), live, None)
    _, log_sum, possible = normalise(jnp.where(live, log_weights + finite(each), -jnp.inf))
    failed = ~valid | ((log_weights > -jnp.inf) & jnp.isnan(each)).any(-1, keepdims=True)
    return jnp.where(failed, jnp.nan, jnp.where(possible, log_sum, -jnp.inf))[..., 0]


@jit
def _affine(m: Mixture, A: Array, b: Array | None, noise: Covariance | None) -> Mixture:
    if noise is not None:
        noise = jax.tree.map(partial(jnp.expand_dims, axis=len(noise._batch_shape)), noise)
    g = _promoted(m).affine(A[..., None, :, :], None if b is None else b[..., None, :], noise)
    rank = len(g.batch_shape)
    if isinstance(m._components._cov, Zero) and noise is None:  # points stay points
        g = Gaussian._from_fields(g._mean, jax.tree.map(lambda a: with_rank(a, rank), m._components._cov))
    return Mixture._from_fields(with_rank(m._log_weights, rank), g)


@partial(jit, static_argnames="shape")
def _sample(m: Mixture, key: Array, shape: tuple[int, ...]) -> Array:
    (log_weights, valid), (for_choice, for_draw) = _normalised(m), jax.random.split(key)
    batch, K = m.batch_shape, log_weights.shape[-1]
    # Unlike `categorical`, `choice` needs no array of draws times components.
    weights = jnp.broadcast_to(jnp.exp(log_weights), (*batch, K)).reshape(-1, K)
    choose = jax.vmap(lambda key, p: jax.random.choice(key, K, shape, p=p), out_axes=-1)
    chosen = choose(jax.random.split(for_choice, math.prod(batch)), weights).reshape(shape + batch)
    return jnp.where(valid, _draw_from(_promoted(m), chosen, for_draw), jnp.nan)


def _draw_from(components: Gaussian, chosen: Array, key: Array) -> Array:
    """One draw from each chosen component, in memory that holds no matrix for each draw."""
    n, cov, axis = components._size, components._cov, chosen.ndim
    cov = cov if is_penalty(cov) else for_solver(cov)
    draw_axes = axis + 1 - len(components.batch_shape)

    def pick(a: Array) -> Array:
        a = with_rank(a, a.ndim + draw_axes)
        if a.shape[axis] > 1:
            a = jnp.take_along_axis(a, jnp.expand_dims(chosen, range(axis, a.ndim)), axis)
        return a.squeeze(axis)

    mean = jnp.broadcast_to(pick(components._mean), (*chosen.shape, n))
    if cov._form == Form.DIAGONAL or cov._batch_shape[-1] == 1:
        return Gaussian._from_fields(mean, jax.tree.map(pick, cov)).sample(key)

    # Fz is the sum of the columns of F, each times a standard normal number.
    def add_column(offset: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        column, z = term
        return offset + pick(column) * z[..., None], None

    if isinstance(cov, Precision):
        mapped = cov._as_mapped(mean.dtype)
        flat, F = mapped._parts()[0], mapped.A
    else:
        flat, F = cov._open(n), drawing_factor(finite_part(cov, n), n, mean.dtype)
    z = jax.random.normal(key, (F.shape[-1], *chosen.shape), mean.dtype)
    zero = jnp.zeros_like(mean + pick(F.sum(-1)))  # a carry must start out sharded as it will end
    start, terms = vary_together((zero, (jnp.moveaxis(F, -1, 0), z)))
    x = mean + lax.scan(add_column, start, terms)[0]
    return jnp.where(pick(flat[..., 0]) | jnp.isnan(x), jnp.nan, x)


@partial(jit, static_argnames="batch_shape")
def _expand(m: Mixture, batch_shape: tuple[int, ...]) -> Mixture:
    g, rank = _promoted(m), len(m.batch_shape)
    if isinstance(g._cov, Zero):  # data do not move points, so every posterior shares them
        g = jax.tree.map(lambda a: with_rank(a, a.ndim + len(batch_shape) - rank), g)
        return Mixture._from_fields(jnp.broadcast_to(m.log_weights, batch_shape + m.log_weights.shape[-1:]), g)
    # A covariance that all components share stays shared in every posterior.
    cov = factored(Gaussian._from_fields(jnp.zeros_like(g._mean[..., :1, :]), g._cov))._cov
    m = Mixture._from_fields(m.log_weights, Gaussian._from_fields(g.mean, cov))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch_shape + a.shape[rank:]), m)


def _promoted(m: Mixture) -> Gaussian:
    """The components at the precision of the whole mixture."""
    return Gaussian._from_fields(m._components._mean.astype(m._dtype), m._components._cov)
