"""The rank of a precision matrix Λ, and all that depends on it. This runs in float64, inside `in_float64`.

Λ comes as it is, or as a factor W with Λ = W Wᴴ. One Cholesky factorisation settles a matrix of clearly full rank.
For another, take a basis V in which T = VᴴΛV is diagonal, and call the directions that rounding cannot tell from 0
*null*. With B for the others, G Gᴴ = T_BB and E = G⁻¹ T_B·, the matrix of that rank is (E V⁻¹)ᴴ(E V⁻¹), and

    θ - μ = L z + N β,   with L = V G⁻ᴴ,   N = V (I - G⁻ᴴE) on the null columns,   z ~ N(0, I),   β flat.

V is a fixed basis, not a function. So derivatives hold for changes that keep the rank, whatever eigenvalues repeat.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Outputs,
    Results,
    abs2,
    adjoint,
    cholesky,
    diagonal,
    eigh,
    every,
    eye_like,
    gram,
    hermitian,
    matmul,
    norms,
    ratio_or_zero,
    right_singular,
    roundoff,
    solve_lower,
    total,
)
from .._solver import ARITHMETIC_ROUNDINGS, is_symmetric

# A direction is null if this many roundings of the entries explain its size. Most have been through a product.
NULL_ROUNDINGS = 4.0
# A size between these multiples of that could be rounding or not. The rank, and so the determinant, is then open.
OPEN_RANK = (0.5, 8.0)
# If no entry uses this many last bits, none was rounded: so it is with a difference operator of small integers.
SPARE_BITS = 8


def rounding_of(matrix: Array, dtype: Any) -> Array:
    """The share by which each entry may be off, (1, 1), for a matrix that was given in `dtype`."""
    limits, parts = jnp.finfo(dtype), lax.stop_gradient(jnp.stack([matrix.real, matrix.imag]))
    is_short = lax.reduce_precision(parts, limits.nexp, limits.nmant - SPARE_BITS) == parts
    return jnp.where(every(is_short.all(0)), 0, roundoff(dtype)).astype(parts.dtype)


class _Basis(NamedTuple):
    U: Array  # (n, n), unitary
    scale: Array  # (n, 1), with V = U / scale
    is_null: Array  # (n, 1)
    is_open: Array  # (1, 1)
    is_semidefinite: Array  # (1, 1)


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """The function of (matrix, A) that gives these outputs, each NaN if the matrix is no precision.

    rows: D with DᴴD = Λ, (n, n), for a matrix that is no factor.
    log_det: The log of the product of the eigenvalues that are not 0.
    nullity: How many are.
    map: A L and A N, for N made orthonormal, in one matrix, (k, n). `is_null`, (n, 1), says whose each column is.
    """

    is_factor: bool
    dtype: Any  # in which the matrix was given

    def __call__(self, args: tuple[Array, Array | None], outputs: Outputs) -> Results:
        (matrix, A), wanted = args, {o.name for o in outputs}
        valid = every(jnp.isfinite(matrix)) & (self.is_factor or is_symmetric(matrix))
        matrix = jnp.where(valid, matrix, jnp.eye(matrix.shape[-2], matrix.shape[-1], dtype=matrix.dtype))
        matrix = matrix if self.is_factor else hermitian(matrix)

        if matrix.shape[-1] < matrix.shape[-2] and wanted & {"map", "is_null"}:
            results = self._of_any_rank(matrix, A, wanted)
        else:
            quick, is_clear = self._of_full_rank(matrix, A, wanted)

            def mended() -> Results:
                others = self._of_any_rank(matrix, A, wanted)
                return {name: jnp.where(is_clear, a, others[name]) for name, a in quick.items()}

            results = lax.cond(is_clear.all(), lambda: quick, mended)
        return {name: a if name == "is_null" else jnp.where(valid, a, jnp.nan) for name, a in results.items()}

    def _of_full_rank(self, matrix: Array, A: Array | None, wanted: Collection[str]) -> tuple[Results, Array]:
        """The outputs if the rank is that of the smaller side, and whether it clearly is."""
        n, r = matrix.shape[-2:]
        square = gram(adjoint(matrix) if r < n else matrix) if self.is_factor else matrix
        G = cholesky(square)
        is_clear = self._is_clearly_regular(*lax.stop_gradient((square, G)), rounding_of(matrix, self.dtype))
        G = jnp.where(is_clear, G, eye_like(G))
        zero = jnp.zeros_like(is_clear, G.real.dtype)
        outputs = {
            "rows": lambda: adjoint(G),
            "log_det": lambda: 2 * total(jnp.log(diagonal(G))),
            "nullity": lambda: zero + max(n - r, 0),
            "map": lambda: matmul(A, adjoint(solve_lower(G, eye_like(G)))),  # type: ignore[arg-type]
            "is_null": lambda: jnp.zeros_like(diagonal(G), bool),
        }
        return {name: outputs[name]() for name in wanted}, is_clear

    def _is_clearly_regular(self, square: Array, G: Array, u: Array) -> Array:
        """At a unit diagonal no eigenvalue is under 1 / inflation, and rounding moves none by over u row sums."""
        spread = jnp.sqrt(diagonal(square))
        inflation = total(abs2(solve_lower(G, eye_like(G)) * spread.mT))
        row_sum = (matmul(jnp.abs(square), 1 / spread) / spread).max(-2, keepdims=True, initial=0)
        margin = OPEN_RANK[1] * self._tolerance(u, G)
        if not self.is_factor:
            return inflation * row_sum * margin < 1
        # Forming the square magnifies the arithmetic's errors by the inflation. Half the inputs' digits must remain.
        return (inflation * row_sum * margin**2 < 1) & (inflation * roundoff(G.dtype) < roundoff(self.dtype) ** 0.5)

    def _of_any_rank(self, matrix: Array, A: Array | None, wanted: Collection[str]) -> Results:
        basis = self._basis(lax.stop_gradient(matrix))
        V, is_null, identity = basis.U / basis.scale, basis.is_null, eye_like(basis.U)
        T = gram(matmul(adjoint(V), matrix)) if self.is_factor else hermitian(matmul(adjoint(V), matmul(matrix, V)))
        G = cholesky(jnp.where(is_null | is_null.mT, identity, T))
        inverse = solve_lower(G, identity)
        E = matmul(inverse, jnp.where(is_null, 0, T))
        L = jnp.where(is_null.mT, 0, matmul(V, adjoint(inverse)))
        N = jnp.where(is_null.mT, V - matmul(L, E), 0)
        # The density is 1 along orthonormal null directions, so the volume that N spans counts too.
        volume = cholesky(jnp.where(is_null & is_null.mT, gram(adjoint(N)), identity))

        def log_det() -> Array:
            value = 2 * total(jnp.log(diagonal(G)) + jnp.log(diagonal(volume)) + jnp.log(basis.scale))
            return jnp.where(basis.is_open, jnp.nan, value)

        def mapped() -> Array:
            assert A is not None
            proper, flat = matmul(A, L), matmul(A, N)
            residue = self._residue(*lax.stop_gradient((matrix, A, L, N, proper)), basis.scale)
            flat = jnp.where(jnp.abs(flat) <= residue, 0, flat)
            return proper + matmul(flat, adjoint(solve_lower(volume, identity)))

        outputs = {
            "rows": lambda: matmul(E, adjoint(basis.U * basis.scale)),
            "log_det": log_det,
            "nullity": lambda: total(is_null).astype(basis.scale.dtype),
            "map": mapped,
        }
        return {
            name: is_null if name == "is_null" else jnp.where(basis.is_semidefinite, outputs[name](), jnp.nan)
            for name in wanted
        }

    def _basis(self, matrix: Array) -> _Basis:
        """The eigenvectors of Λ at a unit diagonal, so that the units of θ have no say in the rank."""
        scale = norms(matrix) if self.is_factor else jnp.sqrt(diagonal(matrix))
        scale = jnp.where(scale > 0, scale, 1)
        share = NULL_ROUNDINGS * rounding_of(matrix, self.dtype)
        if self.is_factor:
            D = adjoint(matrix / scale)
            singular_values, U = right_singular(D)
            # Rounding is relative to each row's own size, so a heavy row must not hide a light one.
            even = ratio_or_zero(D, norms(D))
            size, terms = norms(matmul(even, U).mT), norms(matmul(jnp.abs(even), jnp.abs(U)).mT)
            residue = self._tolerance(0, matrix) * singular_values.max(-2, keepdims=True)
            size, tolerance = jnp.where(singular_values <= residue, 0, size), share * terms
            is_semidefinite = jnp.bool(True)
        else:
            unit = matrix / scale / scale.mT
            size, U = eigh(unit)
            terms = (jnp.abs(U) * matmul(jnp.abs(unit), jnp.abs(U))).sum(-2)[..., None]
            tolerance = share * terms + self._tolerance(0, matrix) * size.max(-2, keepdims=True)
            is_semidefinite = every(size >= -(roundoff(self.dtype) ** 0.5))  # as for a covariance
        is_open = (jnp.abs(size) > OPEN_RANK[0] * tolerance) & (size < OPEN_RANK[1] * tolerance)
        return _Basis(U, scale, size <= tolerance, ~every(~is_open), is_semidefinite)

    def _residue(self, matrix: Array, A: Array, L: Array, N: Array, AL: Array, scale: Array) -> Array:
        """How much of A N rounding explains: that of A, and that of Λ, which turns N by L Lᴴ δΛ N."""
        u, lengths = roundoff(self.dtype), norms(A / scale.mT)
        pull = matmul(jnp.abs(matrix).mT, jnp.abs(N))
        turn = norms((pull if self.is_factor else matmul(jnp.abs(L).mT, pull)).mT).mT
        of_matrix = self._tolerance(rounding_of(matrix, self.dtype), matrix) * norms(AL) * turn
        # That bound is loose where the rank is nearly open, and must not then hide a direction that is flat.
        of_matrix = jnp.minimum(of_matrix + self._tolerance(0, matrix) * lengths, u**0.5 * lengths)
        return of_matrix + NULL_ROUNDINGS * u * matmul(jnp.abs(A), jnp.abs(N))

    @staticmethod
    def _tolerance(u: Any, like: Array) -> Any:
        """The share of a sum's terms that the rounding `u` of the entries explains, with that of the arithmetic."""
        return NULL_ROUNDINGS * u + ARITHMETIC_ROUNDINGS * roundoff(like.dtype)
