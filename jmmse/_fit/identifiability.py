"""Whether the designs of a batch determine the variances that are to be learned, whatever y holds.

Problem i shows the prior covariance P and the noise variance s only through Hᵢ P Hᵢᴴ + sI. So they are
undetermined if some change (X, x) leaves that the same in every problem: if the sum of |Hᵢ X Hᵢᴴ + xI|²
is 0. With Aᵢ = HᵢᴴHᵢ in a basis where ΣAᵢ = I, the best x is -tr X / rows, and the sum is then ⟨X, K(X)⟩ for

    K(X) = Σ Aᵢ X Aᵢ - I tr X / rows,

without the last term if the noise is held. As a matrix K has n⁴ entries, so it is only ever applied.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base import adjoint, eye_like, hermitian, matmul, roundoff, vary_together
from .faults import Fault
from .pooling import pooled_inner

# Information under this share of the usual counts as none. Rounding H to float32 leaves 16² u² where there was none.
NO_INFORMATION = 1e-12
# A random X has a part of size about 1 in any null space of K, and one this small once in 10,000 draws.
VANISHED = 1e-4
# A design that is still undecided after this many iterations, which cost about as much as a fit, is let through.
MAX_ITERATIONS = 200


class _Descent(NamedTuple):
    """Conjugate gradients on ⟨X, K(X)⟩. They shrink all of X but its part in the null space of K."""

    X: Array
    direction: Array
    KX: Array
    iterations: Array


def undetermined(A: Array, copies: Array, rows: Array | None) -> Array:
    """A `Fault`, or 0. Each Aᵢ stands for `copies` problems. `rows` counts all rows, if the noise is learned."""
    if math.prod(A.shape[:-2]) == 1:
        # With one design for all, K(X) is X / copies - I tr X / rows, which only X = I can bring to 0.
        return jnp.where(rows is not None and rows <= A.shape[-1] * copies.sum(), Fault.NO_SPARE_ROWS, 0)

    identity = eye_like(A)
    tolerance = max(NO_INFORMATION, 64 * roundoff(A.dtype))  # the second is for a device with no float64

    def K(X: Array) -> Array:
        through_prior = hermitian(pooled_inner(adjoint(matmul(A, X)) * copies, A))
        return through_prior if rows is None else through_prior - identity * jnp.trace(X).real / rows

    # Each Aᵢ is at most I, so ΣAᵢ² has the eigenvalue 1 only in a direction that one problem has to itself.
    # The prior mean then fits that problem exactly, and leaves nothing for the variance.
    concentration = jnp.linalg.eigvalsh(pooled_inner(A * copies, A), symmetrize_input=False)[-1]
    X, KX = _null_vector(K, _random_hermitian(identity), tolerance * concentration)
    is_null = (_inner(X, X) > VANISHED**2) & (_inner(X, KX) <= tolerance * concentration * _inner(X, X))
    # X is null only to the root of the tolerance, so a part of x that is smaller means nothing.
    moves_noise = rows is not None and jnp.trace(X).real ** 2 / rows > tolerance**0.5 * concentration * _inner(X, X)
    fault = jnp.where(is_null, jnp.where(moves_noise, Fault.NO_SPARE_ROWS, Fault.COVARIANCE_UNDETERMINED), 0)
    return jnp.where(concentration > 1 - tolerance, Fault.LONE_COEFFICIENT, fault)


def _null_vector(K: Callable[[Array], Array], start: Array, negligible: Array) -> tuple[Array, Array]:
    """The part of `start` along which K is `negligible`, and K of that."""

    def unfinished(d: _Descent) -> Array:
        size = _inner(d.X, d.X)
        return (size > VANISHED**2) & (_inner(d.X, d.KX) > negligible * size) & (d.iterations < MAX_ITERATIONS)

    def descend(d: _Descent) -> _Descent:
        K_direction = K(d.direction)
        length = _inner(d.KX, d.KX) / _inner(d.direction, K_direction)
        X, KX = d.X - length * d.direction, d.KX - length * K_direction
        return _Descent(X, KX + _inner(KX, KX) / _inner(d.KX, d.KX) * d.direction, KX, d.iterations + 1)

    K_start = K(start)
    end = lax.while_loop(unfinished, descend, vary_together(_Descent(start, K_start, K_start, jnp.int32(0))))
    return end.X, end.KX


def _random_hermitian(like: Array) -> Array:
    """The same at every call."""
    real, imaginary = np.random.default_rng(0).normal(size=(2, *like.shape))
    X = real + 1j * imaginary if jnp.iscomplexobj(like) else real
    return jnp.asarray((X + X.conj().T) / 2, like.dtype)


def _inner(X: Array, Y: Array) -> Array:
    return (jnp.conj(X) * Y).real.sum()
