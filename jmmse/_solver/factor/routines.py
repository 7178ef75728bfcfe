"""The steps of the fast path that a device may do in its own way, and their definitions."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._base import abs2, adjoint, cholesky, eye_like, gram, lower_half, matmul, narrow_like, solve_lower, total
from ..bound import offset_of
from ..model import Whitened
from ..problem import Problem


class SharedModel(NamedTuple):
    """A model as the apply stage takes it, in its data's precision: b = weights (y - Hμ), and t = projection b."""

    H: Array  # (m, n), 0 where y is not observed
    weights: Array  # (m, 1), likewise
    is_masked: bool  # if not, a NaN under a weight of 0 may leave its problem pending
    projection: Array  # (k, m)
    basis: Any = None  # (n, k), if the mean μ + basis t is wanted in place of t
    gain: Any = None  # (n, m), likewise for μ + gain b
    lengths: Any = None  # (n, 1), with either
    whitener: Any = None  # (m, m), for dense noise, whose b the weights only standardise

    @classmethod
    def of(cls, model: Whitened, Q: Array, p: Problem, basis: Any = None, gain: Any = None) -> "SharedModel":
        """What gives t = Qᴴb for the data of `p`. Dense noise is undone within the projection and the gain."""
        noise = model.noise

        def from_rows(Q: Array) -> Array:
            return adjoint(noise.masked(Q) if noise.factor is None else noise.sd * noise.unwhiten(noise.masked(Q)))

        gain = None if gain is None else from_rows(adjoint(gain))
        lengths = None if basis is None and gain is None else model.column_lengths
        whitener = None if noise.factor is None else noise.whiten(eye_like(noise.factor)) * noise.sd.mT
        arrays = model.H, noise.masked(1 / noise.sd), from_rows(Q), basis, gain, lengths, whitener
        H, weights, *rest = narrow_like(arrays, p.H)
        return cls(H, weights, p.mask is not None, *rest)

    @property
    def gives_mean(self) -> bool:
        return self.lengths is not None

    def without_mean(self) -> "SharedModel":
        return self._replace(basis=None, gain=None, lengths=None)


class Products(NamedTuple):
    result: Array  # the mean, or t
    signal: Array  # |b|²
    explained: Array  # |t|²
    offset: Any = None  # Σ lengths (|mean| + |μ|)
    projected: Any = None  # t, beside the mean
    residual: Any = None  # weights (y - H mean), or 0 if its squared length is not finite


class Residuals(NamedTuple):
    """y - Hθ, in parts. They are constants: no derivative reaches them."""

    y: Array
    H: Array
    theta: Array
    counts: Array  # (1, 1), false for a problem whose residuals are taken as 0
    may_cancel_late: Array  # whether a sum of products with y, less the same with Hθ, keeps all but two digits

    def formed(self) -> Array:
        return jnp.where(self.counts, self.y - matmul(narrow_like(self.H, self.y), self.theta), 0)


class Routines:
    """In plain JAX, which can differentiate them."""

    def __init__(self, has_float64: bool) -> None:
        self.has_float64 = has_float64

    def products(
        self, model: SharedModel, mean: Array, y: Array, rows: Any = None, extras: Collection[str] = ()
    ) -> Products:
        """`rows`, (m, 1), are each problem's own mask, or its own weights for the squares of b.

        Of the last two fields, only the `extras` need be given.
        """
        y = jnp.where(model.weights != 0, y, 0) if model.is_masked else y
        # The weights go into the small matrices, so that y is used as it lies.
        projection, innovation = model.projection * model.weights.mT, y - matmul(model.H, mean)
        if rows is None:
            t = matmul(projection, y) - matmul(matmul(projection, model.H), mean)
            signal = total(abs2(model.weights * innovation))
        else:
            innovation = jnp.where(rows != 0, innovation, 0)
            t, signal = matmul(projection, rows * innovation), total(rows * abs2(model.weights * innovation))
        if not model.gives_mean:
            return Products(t, signal, total(abs2(t)))
        shift = matmul(model.basis, t) if model.gain is None else matmul(model.gain * model.weights.mT, innovation)
        residual = None
        if "residual" in extras:
            residual = model.weights * (innovation - matmul(model.H, shift))
            residual = jnp.where(jnp.isfinite(total(abs2(residual))), residual, 0)
        return Products(mean + shift, signal, total(abs2(t)), offset_of(model.lengths, mean + shift, mean), t, residual)

    def squared_lengths(self, model: SharedModel, mean: Array, y: Array, rows: Any = None) -> tuple[Array, Array]:
        """|b|² and |t|² alone, for which t need not be stored."""
        products = self.products(model.without_mean(), mean, y, rows)
        return products.signal, products.explained

    def misfit(self, model: SharedModel, theta: Array, y: Array, rows: Any = None) -> Array:
        """The squared length of the whitened residual at θ."""
        if model.whitener is not None:
            return self._misfit_of_dense(model, theta, y)
        return self.squared_lengths(model._replace(projection=model.projection[..., :0, :]), theta, y, rows)[0]

    def _misfit_of_dense(self, model: SharedModel, theta: Array, y: Array) -> Array:
        return total(abs2(matmul(model.whitener, self.residuals(model.weights, y, model.H, theta))))

    def residuals(self, weights: Array, y: Array, X: Array, t: Array) -> Array:
        """weights (y - X t), where many t share each X and its weights."""
        return jnp.where(weights == 0, 0, weights * (y - matmul(X, t)))

    def weighted_sums(self, terms: Array, rows: Array) -> Array:
        """`terms` (c, m), which problems share, summed under each one's own mask or weights."""
        return matmul(terms, rows.astype(terms.dtype))

    def on_data(self, matrix: Array, data: Array | Residuals) -> Array:
        """A model's matrix times a column of each of its problems, in the precision of those."""
        columns = data.formed() if isinstance(data, Residuals) else data
        return matmul(narrow_like(matrix, columns), columns)

    def matmul(self, a: Array, b: Array, adjoint_b: bool = False) -> Array:
        """a b or a bᴴ, which may be small and each model's own."""
        return gram(a) if adjoint_b and a is b else matmul(a, adjoint(b) if adjoint_b else b)

    def inverse_root(self, M: Array) -> Array:
        """The lower triangular T with T Tᴴ M = I, which is not finite unless M is positive definite."""
        return _with_derivative(self._inverse_root, M)

    def _inverse_root(self, M: Array) -> Array:
        # Factoring from the last row makes T lower triangular.
        G = cholesky(M[..., ::-1, ::-1])
        return adjoint(solve_lower(G, eye_like(G)))[..., ::-1, ::-1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(inverse_root: Callable[[Array], Array], M: Array) -> Array:
    return inverse_root(M)


@_with_derivative.defjvp
def _inverse_root_jvp(inverse_root: Any, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    T = _with_derivative(inverse_root, *primals)
    return T, -matmul(T, lower_half(matmul(matmul(adjoint(T), tangents[0]), T)))
