"""Newton's step for one problem, on a curvature that may be singular or indefinite."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._base import total, vary_together

# `OK` promises a twentieth of a standard deviation. Newton's step understates the distance to a flat-bottomed optimum.
TOLERANCE = 0.02


class Conjugate(NamedTuple):
    """Directions E, as columns, along which a curvature M is diagonal: EᵀME = diag(bends)."""

    directions: Array
    inverse: Array  # E⁻¹
    bends: Array  # in size, and no less than their floor
    is_negative: Array  # beyond that floor

    def newton(self, slopes: Array, reach: Any) -> Array:
        """How far to go along each direction, given the gain's `slopes` along them, but no further than `reach`.

        At a saddle the slope may be 0. The step there is long enough to gain half a nat.
        """
        lengths = jnp.abs(slopes) / self.bends
        lengths = jnp.where(self.is_negative, jnp.maximum(lengths, lax.rsqrt(self.bends)), lengths)
        return jnp.where(slopes < 0, -1, 1) * jnp.minimum(lengths, reach)


def conjugate(M: Array, floor: Any) -> Conjugate:
    """Gram-Schmidt on the coordinates, in the inner product M: a pivoted LDLᵀ factorisation, with E = L⁻ᵀ.

    The coordinate that bends most goes first, so that one which hardly bends enters no other's direction.
    """
    n = len(M)
    identity, floor = jnp.eye(n, dtype=M.dtype), floor + jnp.finfo(M.dtype).tiny

    def eliminate(_: Any, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        M, E, inverse, left = carry
        own = jnp.arange(n) == jnp.argmax(jnp.where(left, jnp.diagonal(M), -jnp.inf))
        column, direction = times(M, own), times(E, own)
        bend = times(column, own)
        # If M is definite, the pivot is its largest entry. Otherwise that entry keeps the multiples within 1.
        pivot = jnp.maximum(jnp.where(left, jnp.abs(column), 0), jnp.where(own, floor, 0)).max()
        multiples = jnp.where(left & ~own, column / pivot, 0)
        half = jnp.outer(multiples, column - bend / 2 * multiples)
        return M - half - half.T, E - jnp.outer(direction, multiples), inverse + jnp.outer(own, multiples), left & ~own

    M, E, inverse, _ = lax.fori_loop(1, n, eliminate, vary_together((M, identity, identity, jnp.ones(n, bool))))
    bends = jnp.diagonal(M)
    return Conjugate(E, inverse, jnp.maximum(jnp.abs(bends), floor), bends < -floor)


def times(A: Array, x: Array) -> Array:
    """A x at full precision, which XLA fuses."""
    return total((A * x)[..., None])[..., 0, 0]


def backtrack(promised: Array, gained: Array) -> Array:
    """The share of a rejected step to try next: the top of a parabola whose slope at 0 is twice what was `promised`."""
    share = promised / (2 * promised - gained)
    return jnp.where(jnp.isfinite(share), jnp.clip(share, 0.1, 0.5), 0.25)
