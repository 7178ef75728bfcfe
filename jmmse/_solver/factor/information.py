"""The factor stage of the fast path in n x n matrices. sides.py has the notation."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    SMALL,
    abs2,
    adjoint,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    matmul,
    roundoff,
    row_squares,
    solve_lower,
    total,
)
from ..problem import Form, Problem
from ..inputs import Noise, in_range, is_regular
from ..roots import any_root, prior_root
from .routines import Routines
from .sides import Fitted, Whitened, inflation_by_data, serves_many
from ..thresholds import MAX_INFLATION

# χ² = |b|² - |t|² loses as many digits as the signal |b|² exceeds it. Up to this ratio that is two, as elsewhere.
MAX_SIGNAL = MAX_INFLATION


class UnknownsSide(NamedTuple):
    """M = AᴴA + penalty = (T Tᴴ)⁻¹, with T lower triangular. Then [A T; T] has orthonormal columns."""

    L: Array  # (n, r), or the diagonal (n, 1)
    penalty: Array  # (r, 1): 1, or 0 on a flat coordinate
    A: Array  # (m, r)
    T: Array  # (r, r)
    root: Array  # L T, a factor of the posterior covariance, and its Cholesky factor if L is the prior's
    log_sd: Array  # half the log determinant of M
    is_accurate: Array

    @classmethod
    def of(
        cls, p: Problem, model: Whitened, wanted: Collection[str], moving: Collection[str], routines: Routines
    ) -> "UnknownsSide":
        L, is_accurate = prior_root(p, model.flat, model.prior, "factor" in wanted, moving)
        if p.prior_form == Form.DENSE and serves_many(p) and not moving and p.H.shape[-1] > SMALL:
            L, is_accurate = any_root(p, model.flat, model.prior, L, is_accurate)
        is_diagonal = p.prior_form == Form.DIAGONAL
        A = model.white_H * L.mT if is_diagonal else matmul(model.white_H, L)
        penalty = (~model.flat[..., : A.shape[-1], :]).astype(model.spread.dtype)
        information = matmul(adjoint(A), A)
        T = routines.inverse_root(information + diagonal_matrix(penalty))
        step, kept = _less_identity(T, information, penalty) if "factor" in wanted and not moving else (T, False)
        root = (L * step if is_diagonal else matmul(L, step)) + jnp.where(
            kept, diagonal_matrix(L) if is_diagonal else L, 0
        )

        inflation = (diagonal(information) + penalty) * row_squares(T)
        is_accurate &= every(inflation <= MAX_INFLATION * p.headroom) & every(row_squares(root) < in_range(p)[0])
        side = cls(L, penalty, A, T, root, -total(jnp.log(diagonal(T))), is_accurate)
        if "precision" in wanted:
            is_accurate &= side.leaves_residuals(model.noise, p.headroom)
        if "factor" in wanted and moving:
            is_accurate &= is_regular(root)
        return side._replace(is_accurate=is_accurate)

    def leaves_residuals(self, noise: Noise, headroom: float) -> Array:
        """Whether each row's 1 - leverage, and with it its residual, is more than rounding."""
        return every(self.precision(noise) * MAX_INFLATION * headroom >= noise.precision())

    def update(self, mean: Array, b: Array) -> Fitted:
        """With one step of refinement."""

        def newton_step(gradient: Array) -> Array:
            return matmul(self.T, matmul(adjoint(self.T), gradient))

        z = newton_step(matmul(adjoint(self.A), b))
        residual = b - matmul(self.A, z)
        gradient = matmul(adjoint(self.A), residual) - self.penalty * z
        step = newton_step(gradient)
        # The step lowers the cost by this much, so χ² needs no second residual.
        chi2 = total(abs2(residual)) + total(self.penalty * abs2(z) - (jnp.conj(step) * gradient).real)
        z, residual = z + step, residual - matmul(self.A, step)
        return Fitted(mean + self._times_L(z), jnp.abs(chi2), residual, z=z)

    def projection(self) -> tuple[Array, Array]:
        """Q and V, with Lz = V Qᴴb."""
        return matmul(self.A, self.T), self.root

    def cov(self) -> Array:
        return gram(self.root)

    def var(self) -> Array:
        return row_squares(self.root)

    def precision(self, noise: Noise) -> Array:
        return noise.precision() - abs2(noise.unwhiten(self.projection()[0])).sum(-1, keepdims=True)

    def parts(self) -> tuple[Array, Array]:
        """Tᴴ M T, which is the identity, as the part from the data and the part from the prior."""
        return gram(adjoint(matmul(self.A, self.T))), gram(adjoint(self.penalty * self.T))

    def in_basis(self, T: Array) -> "UnknownsSide":
        return self._replace(T=T, root=self._times_L(T))

    def amplification(self, p: Problem, model: Whitened, noise_gain: Array, sd: Array | None = None) -> Array:
        """By how many roundings those of H and of the prior may change a standard deviation."""
        through_H = noise_gain * total(model.column_lengths * (jnp.sqrt(self.var()) if sd is None else sd))
        if p.prior_form == Form.DIAGONAL:
            return through_H
        inflation = inflation_by_data(model, noise_gain)
        if self.L.shape[-1] == self.L.shape[-2]:
            # Under a vague prior the bound from the data is loose. Its own inflation factors are a second bound.
            def measured() -> Array:
                spread = diagonal_matrix(model.spread).astype(self.L.dtype)
                own = total(abs2(solve_lower(self.L, spread))).astype(inflation.dtype)
                return jnp.where(every(jnp.triu(self.L, 1) == 0), jnp.fmin(inflation, own), inflation)

            small = inflation <= MAX_INFLATION**2
            inflation = lax.cond(small.all(), lambda: inflation, lambda: jnp.where(small, inflation, measured()))
        return through_H + (2 * jnp.sqrt(inflation) if p.prior_form == Form.TRIANGULAR else inflation)

    def _times_L(self, a: Array) -> Array:
        return self.L * a if self.L.shape[-1] != a.shape[-2] else matmul(self.L, a)


def least_squares_chi2(
    signal: Array,
    explained: Array,
    from_residuals: Callable[[], Array],
    p: Problem,
    wanted: Collection[str],
    inflation: Array | float = 1.0,
) -> Array:
    """The signal |b|² less what the fit explains, where that keeps its digits, and otherwise `from_residuals`."""
    chi2, signal = signal - explained, signal * inflation
    if not {"chi2", "log_evidence"} & set(wanted):  # a bound will do
        return jnp.abs(chi2) + MAX_SIGNAL * roundoff(chi2.dtype) * signal
    loud = signal > MAX_SIGNAL * (chi2 + ("chi2" not in wanted) * p.H.shape[-2])
    return lax.cond(loud.any(), lambda: jnp.where(loud, jax.checkpoint(from_residuals)(), chi2), lambda: chi2)


def _less_identity(T: Array, information: Array, penalty: Array) -> tuple[Array, Array]:
    """T less 1 on its diagonal in the columns that the data barely shrink, and those columns.

    To multiply by a T_jj next to 1 would round the same way in every update of a long chain. Since Tᴴ M T = I,
    1 - T_jj² is a sum of positive terms, which loses no digit.
    """
    terms = (jnp.conj(T) * matmul(information, T)).real + penalty * abs2(jnp.tril(T, -1))
    shrinkage, barely = terms.sum(-2, keepdims=True) / (1 + diagonal(T).mT), (diagonal(information) < penalty).mT
    return jnp.where(eye_like(T).astype(bool) & barely, -shrinkage, T), barely
