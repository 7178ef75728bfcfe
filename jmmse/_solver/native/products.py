"""The real matrix products that XLA's CPU back end runs slowly, in the kernel.

They have a reverse mode only, since a tangent is always found in plain JAX.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import Results, Target, batch_of, matmul, narrow_like, operands, real_type
from ..._native import Layout, call
from ..factor import Residuals

# A sum over the batch is split into parts of this many multiply-adds, which threads take one at a time.
WORK_PER_PART, MAX_PARTS = 2**19, 64


def run_routine(
    target: Target, args: Results, shapes: dict[str, Any], like: Array, n: int = 0, **sizes: Any
) -> Results:
    """One of the kernel's routines, in the type of `like`. The slots that are present say which."""
    is_single = jnp.finfo(like.dtype).bits == 32
    layout = Layout(is_single, is_single, jnp.iscomplexobj(like), n, **sizes)
    return call(layout, args, shapes, target.over(jnp.broadcast_shapes(*(shape[:-2] for shape, _ in shapes.values()))))


def run_products(target: Target, args: Results, columns: dict[str, int]) -> Results:
    """`Products` in routines.h, for arrays by their slots. It gives its numbers, and the `columns` of these lengths."""
    args = operands(args)
    y, batch, (k, m) = args["y"], batch_of(args.values()), args["projection"].shape[-2:]
    numbers = ["signal", "explained"] + ["offset"] * ("lengths" in args)
    shapes = {name: ((*batch, size, 1), y.dtype) for name, size in columns.items()}
    shapes |= {name: ((*batch, 1, 1), real_type(y.dtype)) for name in numbers}
    return run_routine(target, args, shapes, y, n=args["prior_mean"].shape[-2], m=m, prior_cols=k, shared=True)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def of_own_matrices(target: Target, is_transposed: bool, a: Array, b: Array) -> Array:
    """Each problem's a b, or a bᵀ."""
    return _row_product(target, a, b, right_transposed=is_transposed)


def _own_backward(target: Target, is_transposed: bool, factors: tuple[Array, Array], bar: Array) -> tuple[Array, Array]:
    a, b = factors
    b_bar = _row_product(target, *((bar, a) if is_transposed else (a, bar)), left_transposed=True)
    return _row_product(target, bar, b, right_transposed=not is_transposed), b_bar


of_own_matrices.defvjp(lambda *args: (of_own_matrices(*args), args[2:]), _own_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def own_gram(target: Target, a: Array) -> Array:
    """Each problem's a aᵀ. Its cotangent takes one product, not two."""
    return _row_product(target, a, a, right_transposed=True)


own_gram.defvjp(
    lambda *args: (own_gram(*args), args[1]), lambda target, a, bar: (_row_product(target, bar + bar.mT, a),)
)


def times(target: Target, matrix: Array, columns: Array) -> Array:
    """A matrix that problems share times the column of each, which may be a mask."""
    (k, m), args = (
        matrix.shape[-2:],
        operands({"projection": matrix, "mask" if columns.dtype == bool else "y": columns}),
    )
    shapes = {"product": ((*batch_of(args.values()), k, 1), matrix.dtype)}
    return run_routine(target, args, shapes, matrix, m=m, prior_cols=k, shared=True)["product"]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def on_data(target: Target, matrix: Array, data: Array | Residuals) -> Array:
    """`times`, for one matrix."""
    return times(target, matrix, data.formed() if isinstance(data, Residuals) else data)


def _on_data_backward(target: Target, factors: Any, bar: Array) -> tuple[Array, Array | None]:
    matrix, data = factors
    bar = lax.optimization_barrier(bar)  # or XLA would compute it again for every shape in which it is used
    summed = partial(_summed_outer, target, bar)
    if not isinstance(data, Residuals):
        return summed(data), times(target, matrix.mT, bar)
    H = narrow_like(data.H, bar)
    return lax.cond(
        data.may_cancel_late,  # to form the residuals takes as long as to sum them
        lambda: summed(data.y, mask=data.counts) - matmul(summed(data.theta), H.mT),
        lambda: summed(data.y, H, mask=data.counts, mean=data.theta),
    ), None


on_data.defvjp(lambda *args: (on_data(*args), args[1:]), _on_data_backward)


def _summed_outer(target: Target, left: Array, y: Array, H: Array | None = None, **columns: Array) -> Array:
    """Σ left (y - H mean)ᵀ over the problems that the mask keeps."""
    batch = left.shape[:-2]

    def as_rows(column: Array) -> Array:
        return jnp.broadcast_to(column, batch + column.shape[-2:]).reshape(*[1] * len(batch), -1, column.shape[-2])

    parts = min(1 + left.size * y.shape[-2] // WORK_PER_PART, MAX_PARTS)
    more = {slot: as_rows(a) for slot, a in columns.items()} | ({} if H is None else {"H": H.mT})
    sums = _row_product(target, as_rows(left), as_rows(y), left_transposed=True, parts=parts, more=more)
    return sums.sum(-3, keepdims=True)


def _row_product(
    target: Target,
    left: Array,
    right: Array,
    left_transposed: bool = False,
    right_transposed: bool = False,
    parts: int = 1,
    more: Results | None = None,
) -> Array:
    """See row_products.h."""
    k, inner = left.shape[:-3:-1] if left_transposed else left.shape[-2:]
    m, n = right.shape[-2 if right_transposed else -1], more["H"].shape[-2] if more and "H" in more else 0
    shape = (*jnp.broadcast_shapes(left.shape[:-2], (parts,)), k, m)
    sizes: dict[str, Any] = dict(
        n=n, m=m, prior_cols=k, inner=inner, left_transposed=left_transposed, right_transposed=right_transposed
    )
    args = {"projection": left, "y": right} | (more or {})
    return run_routine(target, args, {"product": (shape, left.dtype)}, left, **sizes)["product"]
