"""The kernel's versions of some steps of the fast path, for the CPU."""

import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._base import Results, Target, batch_of, matmul, narrow_like, with_rank
from ..factor import Products, Residuals, Routines, SharedModel
from ..plan import LAPACK_MATRICES, SMALL_PRODUCT
from . import products
from .products import run_routine


class KernelRoutines(Routines):
    """`differentiated` keeps the products in plain JAX, since the kernel has no derivative for them."""

    def __init__(self, target: Target, differentiated: bool = False) -> None:
        super().__init__(target.has_float64)
        self.target, self.differentiated = target, differentiated

    def products(
        self, model: SharedModel, mean: Array, y: Array, rows: Any = None, extras: Collection[str] = ()
    ) -> Products:
        if not self._takes(rows):
            return super().products(model, mean, y, rows, extras)
        (m, n), k = model.H.shape[-2:], model.projection.shape[-2]
        columns = {"product": n if model.gives_mean else k}
        columns |= {name: {"projected": k, "residual": m}[name] for name in extras}
        results = self._apply(model, mean, y, rows, columns)
        return Products(results.pop("product"), **results)

    def squared_lengths(self, model: SharedModel, mean: Array, y: Array, rows: Any = None) -> tuple[Array, Array]:
        if not self._takes(rows):
            return super().squared_lengths(model, mean, y, rows)
        results = self._apply(model.without_mean(), mean, y, rows, {})
        return results["signal"], results["explained"]

    def _misfit_of_dense(self, model: SharedModel, theta: Array, y: Array) -> Array:
        if self.differentiated:
            return super()._misfit_of_dense(model, theta, y)
        return self.squared_lengths(model._replace(projection=model.whitener), theta, y)[1]

    def _takes(self, rows: Any) -> bool:
        return not self.differentiated and (rows is None or rows.dtype == bool)

    def _apply(self, model: SharedModel, mean: Array, y: Array, rows: Any, columns: dict[str, int]) -> Results:
        """The `Products` that are numbers, and the `columns` of these lengths."""
        matrices = "weights", "projection", "basis", "gain", "lengths"
        of_model = {name: a for name in matrices if (a := getattr(model, name)) is not None}
        models = batch_of([model.H, *of_model.values()])
        mean_is_shared = jnp.broadcast_shapes(models, mean.shape[:-2]) == models
        of_model |= {"predicted": matmul(model.H, mean)} if mean_is_shared else {}
        of_model |= {"H": model.H} if "residual" in columns or not mean_is_shared else {}
        of_data = {"prior_mean": mean, "y": y} | ({} if rows is None else {"mask": rows})
        return products.run_products(self.target, of_model | of_data, columns)

    def residuals(self, weights: Array, y: Array, X: Array, t: Array) -> Array:
        if self.differentiated:
            return super().residuals(weights, y, X, t)
        model = SharedModel(X, weights, True, X.mT[..., :0, :])
        return self._apply(model, t, y, None, {"residual": X.shape[-2]})["residual"]

    def weighted_sums(self, terms: Array, rows: Array) -> Array:
        if not self._takes(rows):
            return super().weighted_sums(terms, rows)
        return products.times(self.target, terms, rows)

    def on_data(self, matrix: Array, data: Array | Residuals) -> Array:
        columns = data.y if isinstance(data, Residuals) else data
        is_one = math.prod(matrix.shape[:-2]) == 1 < math.prod(columns.shape[:-2])
        if not (is_one and self.target.is_one_device and matrix.size) or jnp.iscomplexobj(columns):
            return super().on_data(matrix, data)
        return products.on_data(self.target, with_rank(narrow_like(matrix, columns), columns.ndim), data)

    def matmul(self, a: Array, b: Array, adjoint_b: bool = False) -> Array:
        sides, count = (*a.shape[-2:], b.shape[-2 if adjoint_b else -1]), math.prod(a.shape[:-2])
        is_small = min(sides) > 1 and math.prod(sides) <= SMALL_PRODUCT and count >= LAPACK_MATRICES
        if not is_small or a.shape[:-2] != b.shape[:-2] or a.dtype != b.dtype or jnp.iscomplexobj(a):
            return super().matmul(a, b, adjoint_b)
        if adjoint_b and a is b:
            return products.own_gram(self.target, a)
        return products.of_own_matrices(self.target, adjoint_b, a, b)

    def _inverse_root(self, M: Array) -> Array:
        if math.prod(M.shape[:-2]) < LAPACK_MATRICES or not M.size:
            return super()._inverse_root(M)
        return run_routine(self.target, {"information": M}, {"product": (M.shape, M.dtype)}, M, n=M.shape[-1])[
            "product"
        ]
