"""Entry by entry and batch by batch. Unless a function says otherwise, an array has two event axes after its batch."""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from .modes import with_promotion
from .unstable import is_traced, keeping_rule

# A sum of up to this many terms is written out. XLA then fuses it, where a reduction would be a slow call of its own.
SHORT_SUM = 8
# Before 0.12, XLA's CPU back end sums a column, and computes whatever it fuses into that sum, without SIMD.
COLUMN_SUMS_ARE_SLOW = jax.__version_info__ < (0, 12)


def roundoff(dtype: DTypeLike) -> float:
    """The unit roundoff u: rounding changes a number by at most this share of it."""
    return float(jnp.finfo(dtype).eps) / 2


def real_type(dtype: DTypeLike) -> np.dtype:
    return jnp.finfo(dtype).dtype


def float_type(*arrays: Any) -> np.dtype:
    """The type to compute in: JAX's promotion, and at least float32."""
    return jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32)


def density_power(dtype: DTypeLike) -> float:
    """κ in log N(x) = -κ (|x|² + log(π / κ)): a complex coordinate counts as two real ones."""
    return 1.0 if jnp.issubdtype(dtype, jnp.complexfloating) else 0.5


def log_density(misfit: Array, log_sd: Array, count: Array, power: float) -> Array:
    """log N of `count` values, from the squared whitened residual and half the log determinant."""
    return -power * (misfit + 2 * log_sd + count.astype(misfit.dtype) * math.log(math.pi / power))


def batch_of(arrays: Iterable[Any]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(a.shape[:-2] for a in arrays))


def with_rank(a: Array, rank: int) -> Array:
    """`a` with leading axes of size 1 added."""
    return a if a.ndim == rank else jnp.expand_dims(a, range(rank - a.ndim))


def sum_to(a: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from `shape`."""
    return a.sum([axis for axis, size in enumerate(shape) if size == 1 and a.shape[axis] != 1], keepdims=True)


def sum_along(a: Array, axis: int) -> Array:
    """The sum along one axis, which is kept."""
    if jnp.issubdtype(a.dtype, jnp.inexact) and 1 < a.shape[axis] <= SHORT_SUM:
        return reduce(lax.add, (lax.index_in_dim(a, k, a.ndim + axis) for k in range(a.shape[axis])))
    if axis == -2 and a.shape[-1] == 1:  # XLA's CPU back end is quicker on a vector than on a column
        if COLUMN_SUMS_ARE_SLOW and jnp.issubdtype(a.dtype, jnp.inexact):
            ones = jnp.ones(a.shape[-2], a.dtype)
            return jnp.matmul(a.squeeze(-1), ones, precision=lax.Precision.HIGHEST)[..., None, None]
        return a.squeeze(-1).sum(-1)[..., None, None]
    return a.sum(axis, keepdims=True)


def total(a: Array) -> Array:
    """The sum over both event axes, which are kept."""
    return sum_along(a, -2) if a.shape[-1] == 1 else a.sum((-2, -1), keepdims=True)


def every(a: Array) -> Array:
    return a.all((-2, -1), keepdims=True)


def abs2(a: Array) -> Array:
    return a.real**2 + a.imag**2 if jnp.iscomplexobj(a) else a**2


def finite(a: Array) -> Array:
    """`a` with 0 for NaN and inf. Compute with this and write NaN last, or a failure reaches every gradient."""
    return jnp.where(jnp.isfinite(a), a, 0)


def nan_unless(is_valid: Array, like: Array) -> Array:
    """To be added: `where` would drop the cotangent of a failed problem, whose derivative must be NaN."""
    return jnp.where(is_valid, 0, jnp.nan).astype(real_type(like.dtype))


def safe_sqrt(variance: Array) -> Array:
    """A square root whose gradient is 0, not NaN, at a variance that is zero or invalid."""
    positive = variance > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, variance, 1)), jnp.where(variance == 0, 0, jnp.nan))


@custom_vmap
def anywhere(flags: Array) -> Array:
    """Whether any flag is set, across ``vmap`` too, so that a ``lax.cond`` on it still runs one branch."""
    return flags.any()


@anywhere.def_vmap
def _anywhere_vmap(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def ready(result: Any) -> Any:
    """`result`, to be read on the host. This raises if its computation ran out of memory, where reading would hang."""
    return result.block_until_ready() if isinstance(result, Array) and not is_traced(result) else result


def ratio_or_zero(a: Array | float, b: Array) -> Array:
    """a / b where b is positive. Elsewhere it is 0, and so is its gradient."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def only_tangent(a: Array) -> Array:
    """Zeros that have the derivatives of `a`, which must be finite."""
    return a - lax.stop_gradient(a)


def first_largest(score: Array) -> Array:
    """True at the first largest entry of each column."""
    return jnp.arange(score.shape[-2])[:, None] == jnp.argmax(score, -2, keepdims=True)


def pick(rows: Array, a: Array) -> Array:
    """The row of `a` where the column `rows` is true. Unlike a gather, this shards like a sum."""
    # If XLA's GPU compiler saw that `rows` compares indices, it would make this a gather after all.
    return jnp.where(lax.optimization_barrier(rows), a, 0).sum(-2, keepdims=True)


def mapped_with(a: Array, *others: Array) -> Array:
    """`a`, which ``vmap`` maps wherever it maps one of the `others`. It reads none of their entries.

    JAX takes the value of a `custom_jvp` to be mapped as its tangent is, and the gradient is wrong if it is not.
    """
    for other in others:
        a = jnp.where(lax.stop_gradient(other)[..., None][..., :0].any(), a, a)
    return a


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def vanishing(function: Callable[..., Array], *args: Array) -> Array:
    """`function(*args)` where that is known to be zero. Only its derivatives are computed."""
    result = jax.eval_shape(function, *args)
    sharding = result.sharding if result.sharding is not None and any(result.sharding.spec) else None
    return mapped_with(jnp.zeros(result.shape, result.dtype, out_sharding=sharding), *args)


@vanishing.defjvp
@with_promotion
def _vanishing_jvp(function: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return keeping_rule(partial(vanishing, function), *primals), jax.jvp(function, primals, tangents)[1]
