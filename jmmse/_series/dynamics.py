"""What rounding has done to a transition or a process noise before the recursion sees it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arguments import as_array, split_mask
from .._base import (
    Output,
    Outputs,
    Results,
    adjoint,
    anywhere,
    diagonal,
    every,
    finite,
    first_largest,
    hermitian,
    in_float64,
    is_traced,
    only_tangent,
    pick,
    ratio_or_zero,
)

# The most that float64 leaves of a zero, such as the sine of a small multiple of π.
RESIDUE = 2.0**-47
# The temporaries of `_semidefinite_part`, for each entry.
BYTES_PER_ENTRY = 64


def as_transition(given: Any) -> Array:
    """The recursion takes a whole number in A to be exact, so narrowing to float32 must not make one."""
    A = as_array(given, "transition")
    if isinstance(given, Array) or is_traced(given) or jnp.finfo(A.dtype).bits != 32 or not A.ndim:
        return A
    with jax.enable_x64(True):
        meant = np.ascontiguousarray(split_mask(given, "transition")[0])
    if meant.dtype not in (np.float64, np.complex128):
        return A
    with np.errstate(all="ignore"):
        held = meant.view(np.float64).astype(np.float32)
        lost = meant.view(np.float64) - held
        became_whole = (held == np.round(held)) & (held != 0) & (np.abs(lost) > RESIDUE * np.abs(held))
    if not became_whole.any():
        return A
    neighbours = np.nextafter(held, np.copysign(np.inf, lost).astype(np.float32))
    changed = np.where(became_whole, neighbours, held).view(A.dtype)
    return jnp.where((changed != held.view(A.dtype)) & jnp.isfinite(A), changed, A)


def without_residues(A: Array) -> Array:
    """A rotation by π holds two sines of about 1e-16, through which data would determine a state that they never see.

    One tiny entry may only reflect its states' units. A change of units cannot make both of a mirrored pair tiny.
    """
    size = jnp.abs(lax.stop_gradient(A))
    on_diagonal = diagonal(size)
    is_residue = jnp.maximum(size, size.mT) < RESIDUE * jnp.minimum(on_diagonal, on_diagonal.mT)
    return jnp.where(is_residue & (size != 0) & (size.mT != 0), only_tangent(finite(A)), A)


def semidefinite(Q: Array, factor: Array) -> tuple[Array, Array]:
    """`factor`, or that of a semidefinite matrix nearby where Q has none, and the variances that this adds.

    A difference such as P - A P Aᵀ has the rounding errors of P. Only the recursion knows how large those may be.
    """
    Q = lax.stop_gradient(Q)
    has_none, nothing = every(jnp.isfinite(Q)) & ~every(jnp.isfinite(factor)), jnp.zeros_like(Q.real[..., :1])

    def nearby() -> tuple[Array, Array]:
        outputs = Output.like("factor", Q), Output.like("added", nothing)
        found = in_float64(_semidefinite_part, finite(Q), outputs, BYTES_PER_ENTRY * Q.shape[-1] ** 2)
        return jnp.where(has_none, found["factor"], factor), jnp.where(has_none, found["added"], 0)

    return lax.cond(anywhere(has_none), nearby, lambda: (factor, nothing))


def _semidefinite_part(Q: Array, _: Outputs) -> Results:
    """Cholesky's elimination, from the largest variance down, until only rounding errors are left."""

    def eliminate(left: Array, _: None) -> tuple[Array, Array]:
        chosen = first_largest(diagonal(left))
        row, pivot = pick(chosen, left), pick(chosen, diagonal(left))
        column = jnp.where(every(jnp.abs(row) <= 2 * pivot), ratio_or_zero(adjoint(row), jnp.sqrt(pivot)), 0)
        return left - column * adjoint(column), column[..., 0]

    left, columns = lax.scan(eliminate, hermitian(Q), length=Q.shape[-1])
    added = (jnp.abs(left) + jnp.abs(Q - hermitian(Q))).sum(-1, keepdims=True)
    return {"factor": jnp.moveaxis(columns, 0, -1), "added": added}
