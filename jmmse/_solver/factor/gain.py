"""The factor stage of the fast path for few rows, in m x m matrices. sides.py has the notation."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    hermitian,
    matmul,
    norms,
    over_batch,
    row_squares,
    total,
)
from ..problem import Form, Problem
from ..inputs import Noise
from ..roots import is_semidefinite, prior_root
from .routines import Routines
from .sides import Fitted, Whitened, inflation_by_data
from ..thresholds import MAX_INFLATION

# From this many unknowns for each row, updating a factor row by row beats factoring n x n.
UNKNOWNS_PER_ROW = 16


class ObservationsSide(NamedTuple):
    """I + AAᴴ = (T Tᴴ)⁻¹, with T lower triangular. No n x n matrix is formed unless the covariance is wanted."""

    prior_var: Array  # (n, 1)
    prior_cov: Any  # (n, n), if the covariance is wanted
    # P Hᴴ N⁻ᴴ as a product of two, (n, r) and (r, m), or as the second alone. It is cheaper to apply than to form.
    L: Any
    cross: Array
    signal: Array  # AAᴴ
    T: Array  # (m, m)
    root: Any  # the Cholesky factor of the posterior covariance, if that is wanted
    log_sd: Array  # half the log determinant of I + AAᴴ
    is_accurate: Array

    @classmethod
    def of(cls, p: Problem, model: Whitened, wanted: Collection[str], routines: Routines) -> "ObservationsSide":
        H, P, L, is_accurate = model.white_H, model.prior, None, every(~model.flat)
        if p.prior_form == Form.DIAGONAL:
            cross, prior_var, prior_cov = P * adjoint(H), P, lambda: diagonal_matrix(P)
        elif p.prior_form == Form.DENSE:
            is_accurate &= is_semidefinite(lax.stop_gradient(P), p)
            cross, prior_var, prior_cov = adjoint(matmul(H, hermitian(P))), diagonal(P), lambda: hermitian(P)
        elif p.slack is None:
            L, cross = P, adjoint(matmul(H, P))
            prior_var, prior_cov = row_squares(P), lambda: gram(P)
        else:
            slack = hermitian(p.slack)
            cross = adjoint(matmul(matmul(H, P), adjoint(P)) + matmul(H, slack))
            prior_var, prior_cov = row_squares(P) + diagonal(slack), lambda: gram(P) + slack
        signal = hermitian(matmul(H, cross)) if L is None else gram(adjoint(cross))
        T = routines.inverse_root(signal + eye_like(signal))

        inflation = (diagonal(signal) + 1) * row_squares(T)
        is_accurate &= every(inflation <= MAX_INFLATION * p.headroom)
        log_sd = _log_sd(lax.stop_gradient(T), signal)
        root = None
        if "factor" in wanted:
            root, is_definite = prior_root(p, model.flat, model.prior, True, ())
            root = update_row_by_row(diagonal_matrix(root) if p.prior_form == Form.DIAGONAL else root, H)
            # The factor's errors are roundings of the prior's spread, however far the data narrow it.
            is_accurate &= is_definite & (norms((model.column_lengths * model.spread).mT) <= MAX_INFLATION * p.headroom)
        side = cls(prior_var, prior_cov() if "cov" in wanted else None, L, cross, signal, T, root, log_sd, is_accurate)
        if {"cov", "var"} & set(wanted):  # they are differences, which lose as many digits as the variance shrinks
            is_accurate &= every(prior_var <= MAX_INFLATION * p.headroom * side.var())
        return side._replace(is_accurate=is_accurate)

    def update(self, mean: Array, b: Array) -> Fitted:
        """The residual b - Az is (I + AAᴴ)⁻¹b."""
        residual, chi2 = _residual_and_chi2(lax.stop_gradient(self.T), self.signal, b)
        return Fitted(mean + self._pulled_by(residual), chi2, residual)

    def projection(self) -> tuple[Array, Array]:
        """Q and V, with Lz = V Qᴴb."""
        return self.T, self._pulled_by(self.T)

    def cov(self) -> Array:
        return self.prior_cov - gram(self._pulled_by(self.T))

    def var(self) -> Array:
        return self.prior_var - abs2(self._pulled_by(self.T)).sum(-1, keepdims=True)

    def precision(self, noise: Noise) -> Array:
        return noise.masked(abs2(noise.unwhiten(self.T)).sum(-1, keepdims=True))

    def parts(self) -> tuple[Array, Array]:
        """Tᴴ(AAᴴ + I)T, which is the identity, as the part from the data and the part from the noise."""
        return hermitian(matmul(adjoint(self.T), matmul(self.signal, self.T))), gram(adjoint(self.T))

    def in_basis(self, T: Array) -> "ObservationsSide":
        return self._replace(T=T)

    def amplification(self, p: Problem, model: Whitened, noise_gain: Array) -> Array:
        """By how many roundings those of H and of the prior may change a standard deviation."""
        through_H = noise_gain * total(model.column_lengths * model.spread)
        if p.prior_form == Form.DIAGONAL:
            return through_H
        inflation = inflation_by_data(model, noise_gain)
        return through_H + (inflation if p.prior_form == Form.DENSE else 2 * jnp.sqrt(inflation))

    def _pulled_by(self, residuals: Array) -> Array:
        pull = matmul(self.cross, residuals)
        return pull if self.L is None else matmul(self.L, pull)


# These two are computed from T, but take their first derivatives from the signal AAᴴ. Those of T cost three products.


@jax.custom_jvp
def _log_sd(T: Array, signal: Array) -> Array:
    return -total(jnp.log(diagonal(T)))


_log_sd.defjvps(None, lambda change, _, T, signal: total((matmul(T, adjoint(T)).mT * change).real) / 2)


@jax.custom_jvp
def _residual_and_chi2(T: Array, signal: Array, b: Array) -> tuple[Array, Array]:
    t = matmul(adjoint(T), b)
    return matmul(T, t), total(abs2(t))


@_residual_and_chi2.defjvp
def _residual_and_chi2_jvp(primals: Any, tangents: Any) -> Any:
    T, (_, d_signal, db), (residual, chi2) = primals[0], tangents, _residual_and_chi2(*primals)
    misfit = db - matmul(d_signal, residual)
    d_chi2 = total((jnp.conj(residual) * (db + misfit)).real)
    return (residual, chi2), (matmul(T, matmul(adjoint(T), misfit)), d_chi2)


def update_row_by_row(L: Array, H: Array) -> Array:
    """The posterior's Cholesky factor from the prior's, in n² for each whitened row of H (Carlson, 1973).

    For one row, with a = hL and s_j = 1 + Σ_{k≥j} |a_k|², T_jj = √(s_{j+1} / s_j). Under that,
    T_kj = -conj(a_k) a_j / √(s_j s_{j+1}), so L T takes only running sums over the columns of L.
    """

    def later(terms: Array) -> Array:
        """The sum over the columns to the right of each."""
        shifted = jnp.concatenate([terms[..., 1:], jnp.zeros_like(terms[..., :1])], -1)
        return lax.cumsum(shifted, shifted.ndim - 1, reverse=True)

    def update(L: Array, row: Array) -> tuple[Array, None]:
        a = matmul(row[..., None, :], L)
        after = 1 + later(abs2(a))
        here = after + abs2(a)
        kept, pulled = jnp.sqrt(after / here), later(L * jnp.conj(a)) * (a * lax.rsqrt(here) * lax.rsqrt(after))
        # As on the side of the unknowns, a column that barely shrinks has that little subtracted.
        return jnp.where(kept > 0.5, L - (L * (abs2(a) / (here * (1 + kept))) + pulled), L * kept - pulled), None

    return lax.scan(update, over_batch(L.astype(H.dtype), [H]), jnp.moveaxis(H, -2, 0))[0]
