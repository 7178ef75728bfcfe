"""The kernel's versions of some steps of the fast path, for the CPU."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._base import Results, Target, batch_of, matmul, operands, real_type
from ..._native import Layout, call
from ..factor import Products, Routines, SharedModel
from ..plan import LAPACK_MATRICES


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
        columns = {"product": k if model.basis is None else n}
        columns |= {name: {"projected": k, "residual": m}[name] for name in extras}
        results = self._apply(model, mean, y, rows, columns)
        return Products(results.pop("product"), **results)

    def squared_lengths(self, model: SharedModel, mean: Array, y: Array, rows: Any = None) -> tuple[Array, Array]:
        if not self._takes(rows):
            return super().squared_lengths(model, mean, y, rows)
        results = self._apply(model._replace(basis=None), mean, y, rows, {})
        return results["signal"], results["explained"]

    def _takes(self, rows: Any) -> bool:
        return not self.differentiated and (rows is None or rows.dtype == bool)

    def _apply(self, model: SharedModel, mean: Array, y: Array, rows: Any, columns: dict[str, int]) -> Results:
        """The `Products` that are numbers, and the `columns` of these lengths."""
        (m, n), k = model.H.shape[-2:], model.projection.shape[-2]
        of_model = {"weights": model.weights, "projection": model.projection}
        if model.basis is not None:
            of_model |= {"basis": model.basis, "lengths": model.lengths}
        models = batch_of([model.H, *of_model.values()])
        mean_is_shared = jnp.broadcast_shapes(models, mean.shape[:-2]) == models
        of_model |= {"predicted": matmul(model.H, mean)} if mean_is_shared else {}
        of_model |= {"H": model.H} if "residual" in columns or not mean_is_shared else {}
        args = operands(of_model | {"prior_mean": mean, "y": y} | ({} if rows is None else {"mask": rows}))

        numbers = ["signal", "explained"] + ["offset"] * (model.basis is not None)
        batch = batch_of(args.values())
        shapes = {name: ((*batch, size, 1), y.dtype) for name, size in columns.items()}
        shapes |= {name: ((*batch, 1, 1), real_type(y.dtype)) for name in numbers}
        return self._call(args, shapes, y, n=n, m=m, projected=k, shared=True)

    def residuals(self, weights: Array, y: Array, X: Array, t: Array) -> Array:
        if self.differentiated:
            return super().residuals(weights, y, X, t)
        model = SharedModel(X, weights, True, X.mT[..., :0, :])
        return self._apply(model, t, y, None, {"residual": X.shape[-2]})["residual"]

    def weighted_sums(self, terms: Array, rows: Array) -> Array:
        if not self._takes(rows):
            return super().weighted_sums(terms, rows)
        (count, m), args = terms.shape[-2:], operands({"projection": terms, "mask": rows})
        shapes = {"product": ((*batch_of(args.values()), count, 1), terms.dtype)}
        return self._call(args, shapes, terms, m=m, projected=count, shared=True)["product"]

    def _inverse_root(self, M: Array) -> Array:
        if math.prod(M.shape[:-2]) < LAPACK_MATRICES or not M.size:
            return super()._inverse_root(M)
        return self._call({"information": M}, {"product": (M.shape, M.dtype)}, M, n=M.shape[-1])["product"]

    def _call(
        self,
        args: dict[str, Array],
        shapes: dict[str, Any],
        like: Array,
        n: int = 0,
        m: int = 0,
        projected: int = 0,
        shared: bool = False,
    ) -> Results:
        is_single = jnp.finfo(like.dtype).bits == 32
        layout = Layout(is_single, is_single, jnp.iscomplexobj(like), n, m, shared, prior_cols=projected)
        batch = jnp.broadcast_shapes(*(shape[:-2] for shape, _ in shapes.values()))
        parts = tuple(count if size != 1 else 1 for count, size in zip(self.target.parts, batch, strict=True))
        return call(layout, args, shapes, dataclasses.replace(self.target, parts=parts))
