"""The product of two batches of matrices.

XLA's CPU back end is slow on two kinds. It calls a library for each pair of tiny matrices, which takes 50 times as long
as their terms written out. And from JAX 0.12, asking for the full precision that a CPU has anyway takes the SIMD out of
a matrix times a vector. Only a lowering knows the platform, so those two are a primitive.
"""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .arrays import SHORT_SUM, batch_of
from .unstable import (
    Site,
    Unknown,
    batch_type,
    new_primitive,
    on_auto_axes,
    over_batch,
    set_jvp,
    set_transpose,
    vary_together,
)

# XLA writes out a real product itself if all its sides are shorter than this.
LEAST_LIBRARY_SIDE = 4
# A matrix times a vector gains from SIMD if a side is longer than this.
SHORT_VECTOR = 16


def matmul(a: Array, b: Array) -> Array:
    """a @ b at full precision: a GPU would otherwise round float32 to 10 bits."""
    dtype = jnp.result_type(a, b)
    if _is_slow_on_cpu(a.shape[-2], a.shape[-1], b.shape[-1], dtype):
        if b.shape[-1] == 1 and batch_of([a, b]) == a.shape[:-2] != b.shape[:-2]:
            b = over_batch(b, [a])  # a shared vector is small beside the matrices
        if a.shape[:-2] == b.shape[:-2]:
            return _pairwise(*vary_together((jnp.asarray(a, dtype), jnp.asarray(b, dtype))))
    if b.ndim > 2 and batch_of([a, b]) != a.shape[:-2]:
        # With a shared matrix on the left, XLA would transpose the whole batch.
        return jnp.matmul(b.mT, a.mT, precision=lax.Precision.HIGHEST).mT
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _is_slow_on_cpu(rows: int, inner: int, columns: int, dtype: Any) -> bool:
    if not all(isinstance(side, int) and side > 0 for side in (rows, inner, columns)) or inner == 1:
        return False
    longest = max(rows, inner, columns)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return longest <= SHORT_SUM
    return longest > SHORT_VECTOR if 1 in (rows, columns) else LEAST_LIBRARY_SIDE <= longest <= SHORT_SUM


def _pairwise(a: Array, b: Array) -> Array:
    """For two batches of one shape."""
    return _primitive.bind(a, b, outputs=("product",))[0]


def _result_types(a: Any, b: Any, **_: Any) -> list[Any]:
    return [batch_type([a, b], (*batch_of([a, b]), a.shape[-2], b.shape[-1]), a.dtype)]


def _lower(site: Site, avals: Any, **_: Any) -> Any:
    def product(a: Array, b: Array) -> list[Array]:
        is_cpu, is_tiny = site.platform == "cpu", max(*a.shape[-2:], b.shape[-1]) <= SHORT_SUM
        if is_cpu and is_tiny and math.prod(a.shape[:-2]) != 1:
            return [reduce(jnp.add, (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1])))]
        return [jnp.matmul(a, b, precision=lax.Precision.DEFAULT if is_cpu and not is_tiny else lax.Precision.HIGHEST)]

    return on_auto_axes(product, avals, _result_types(*avals))


def _batch(arrays: Any, axes: Any, **_: Any) -> tuple[list[Array], list[int]]:
    a, b = (a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True))
    return [matmul(a, b)], [0]


def _jvp(primals: Any, tangents: Any, **_: Any) -> tuple[list[Array], list[Array]]:
    (a, b), (da, db) = primals, tangents
    terms = [_pairwise(*pair) for pair in ((da, b), (a, db)) if all(x is not None for x in pair)]
    return [_pairwise(a, b)], [reduce(jnp.add, terms)]


def _transpose(cotangents: Any, arguments: Any, **_: Any) -> list[Any]:
    (cotangent,), (a, b) = cotangents, arguments
    if cotangent is None:
        return [None, None]
    if isinstance(a, Unknown):
        return [matmul(cotangent, b.mT), None]
    return [None, matmul(a.mT, cotangent)]


_primitive = new_primitive("jmmse_product", _result_types, _lower, _batch)
set_jvp(_primitive, _jvp)
set_transpose(_primitive, _transpose)
