"""The product of two batches of matrices.

XLA's CPU back end calls a library for each pair of a batch, which for tiny ones takes 50 times as long as their terms
written out. JAX would transpose those terms into slow reductions, so a tiny product is a primitive.
"""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .arrays import SHORT_SUM, batch_of, sum_to
from .unstable import Site, Unknown, batch_type, new_primitive, on_auto_axes, set_jvp, set_transpose, vary_together

# XLA writes out a product itself if all its sides are shorter than this.
LEAST_LIBRARY_SIDE = 4


def matmul(a: Array, b: Array) -> Array:
    """a @ b at full precision: a GPU would otherwise round float32 to 10 bits."""
    sides, dtype = (*a.shape[-2:], b.shape[-1]), jnp.result_type(a, b)
    is_tiny = all(isinstance(side, int) and 1 < side <= SHORT_SUM for side in sides)
    if is_tiny and max(sides) >= LEAST_LIBRARY_SIDE and a.shape[:-2] == b.shape[:-2]:
        return _tiny_product(*vary_together((jnp.asarray(a, dtype), jnp.asarray(b, dtype))))
    return _by_xla(a, b)


def _by_xla(a: Array, b: Array) -> Array:
    if b.ndim > 2 and batch_of([a, b]) != a.shape[:-2]:
        # With a shared matrix on the left, XLA would transpose the whole batch.
        return jnp.matmul(b.mT, a.mT, precision=lax.Precision.HIGHEST).mT
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _tiny_product(a: Array, b: Array) -> Array:
    return _primitive.bind(a, b, outputs=("product",))[0]


def _result_types(a: Any, b: Any, **_: Any) -> list[Any]:
    return [batch_type([a, b], (*batch_of([a, b]), a.shape[-2], b.shape[-1]), a.dtype)]


def _lower(site: Site, avals: Any, **_: Any) -> Any:
    def product(a: Array, b: Array) -> list[Array]:
        if site.platform != "cpu" or a.shape[:-2] != b.shape[:-2] or math.prod(a.shape[:-2]) == 1:
            return [_by_xla(a, b)]
        return [reduce(jnp.add, (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1])))]

    return on_auto_axes(product, avals, _result_types(*avals))


def _batch(arrays: Any, axes: Any, **_: Any) -> tuple[list[Array], list[int]]:
    a, b = (a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True))
    return [_tiny_product(a, b)], [0]


def _jvp(primals: Any, tangents: Any, **_: Any) -> tuple[list[Array], list[Array]]:
    (a, b), (da, db) = primals, tangents
    terms = [_tiny_product(*pair) for pair in ((da, b), (a, db)) if all(x is not None for x in pair)]
    return [_tiny_product(a, b)], [reduce(jnp.add, terms)]


def _transpose(cotangents: Any, arguments: Any, **_: Any) -> list[Any]:
    (cotangent,), (a, b) = cotangents, arguments
    if cotangent is None:
        return [None, None]
    if isinstance(a, Unknown):
        return [sum_to(_tiny_product(cotangent, b.mT), a.aval.shape), None]
    return [None, sum_to(_tiny_product(a.mT, cotangent), b.aval.shape)]


_primitive = new_primitive("jmmse_tiny_product", _result_types, _lower, _batch)
set_jvp(_primitive, _jvp)
set_transpose(_primitive, _transpose)
