"""The model at each problem's maximum, and the derivatives of that maximum.

The gradient g of the log evidence stays 0, so when the inputs change it by dg, the maximum moves by C dg, where C is
the inverse of the curvature B. C changes by -C dB C. The evidence itself changes only through the inputs.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import cholesky, every, eye_like, finite, lower_half, matmul, solve_lower, with_promotion
from .._info import Info
from .batches import over_problems
from .newton import times
from .slopes import jvp_past_nan
from .traced import Traced


class Maximum(NamedTuple):
    """What the search found."""

    x: Array
    factor: Array  # of C, with 1 for a flat parameter
    is_flat: Array  # such a parameter stays where it is
    is_reached: Array  # if not, they all do


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def at_maximum(model: Traced, found: Maximum, constants: Any, args: Any) -> tuple[Array, Array, Info]:
    """The parameters, their factor, and the model's `Info`."""
    return found.x, found.factor, over_problems(partial(_info, model), found.x.ndim - 1)(found.x, constants, args)


def with_field(info: Info, name: str, value: Array) -> Info:
    return type(info)._from_fields(*(value if field == name else getattr(info, field) for field in info._fields))


def _info(model: Traced, x: Array, constants: Any, args: Any) -> Info:
    return model(constants, x, *args)


@at_maximum.defjvp
@with_promotion
def _at_maximum_jvp(model: Traced, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (found, *inputs), changes = primals, tangents[1:]
    x, factor, info = at_maximum(model, *primals)
    each = partial(over_problems, rank=x.ndim - 1)
    moves = found.is_reached[..., None] & ~found.is_flat
    both_move = moves[..., None] & moves[..., None, :]

    def loss(*args: Any) -> Array:
        return -_info(model, *args).log_evidence.astype(x.dtype)

    def change_of(function: Any, dx: Array | None) -> Any:
        if dx is None:
            return jvp_past_nan(partial(each(function), x), tuple(inputs), changes)
        return jvp_past_nan(each(function), (x, *inputs), (dx, *changes))

    # The factor came from differences. With the true curvature, C = F (FᵀBF)⁻¹ Fᵀ has every digit.
    F = jnp.where(both_move, finite(factor), eye_like(factor))
    B = jnp.where(both_move, finite(each(jax.hessian(loss))(x, *inputs)), eye_like(factor))
    L = cholesky(matmul(F.mT, matmul(B, F)))
    root = solve_lower(jnp.where(every(jnp.isfinite(L)), L, eye_like(L)), F.mT)
    pull = jnp.where(moves, -change_of(jax.grad(loss), None)[1], 0)
    dx = times(matmul(root.mT, root), pull[..., None, :])

    dB = jnp.where(both_move, change_of(jax.hessian(loss), dx)[1], 0)
    dfactor = -matmul(F, lower_half(matmul(F.mT, matmul(dB, F))))
    direct, total = (change_of(partial(_info, model), moved)[1] for moved in (None, dx))
    return (x, factor, info), (dx, dfactor, with_field(total, "log_evidence", direct.log_evidence))
