"""The information form, which factors n x n matrices. model.py has the notation."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
    largest_square,
    matmul,
    narrow_like,
    roundoff,
    row_squares,
    solve_lower,
    total,
)
from ..bound import Exposure, inflation_by_data, offset_of, through_prior
from ..inputs import Noise, in_range, is_regular
from ..model import Whitened
from ..problem import Form, Problem
from ..roots import any_root, prior_root
from ..thresholds import MAX_INFLATION
from .form import Fitted, Request
from .routines import SharedModel

# χ² = |b|² - |t|² loses as many digits as the signal |b|² exceeds it. Up to this ratio that is two, as elsewhere.
MAX_SIGNAL = MAX_INFLATION


class Information(NamedTuple):
    """M = AᴴA + penalty = (T Tᴴ)⁻¹, with T lower triangular. Then [A T; T] has orthonormal columns."""

    L: Array  # (n, r), or the diagonal (n, 1)
    penalty: Array  # (r, 1): 1, or 0 on a flat coordinate
    A: Array  # (m, r)
    T: Array  # (r, r)
    root: Array  # L T, a factor of the posterior covariance, and its Cholesky factor if L is the prior's
    log_sd: Array  # half the log determinant of M
    is_accurate: Array

    @classmethod
    def of(cls, p: Problem, model: Whitened, request: Request) -> "Information":
        moving, wants_factor = request.moving, request.wants("factor")
        L, is_accurate = prior_root(p, model.flat, model.prior, wants_factor, moving)
        if p.prior_form == Form.DENSE and request.serves_many and not (moving or wants_factor) and L.shape[-1] > SMALL:
            L, is_accurate = any_root(p, model.flat, model.prior, L, is_accurate)
        is_diagonal = p.prior_form == Form.DIAGONAL
        A = model.white_H * L.mT if is_diagonal else matmul(model.white_H, L)
        penalty = (~model.flat[..., : A.shape[-1], :]).astype(model.spread.dtype)
        information = matmul(adjoint(A), A)
        T = request.routines.inverse_root(information + diagonal_matrix(penalty))
        may_be_chained = wants_factor and not moving and p.prior_form == Form.TRIANGULAR
        step, kept = _less_identity(T, information, penalty) if may_be_chained else (T, False)
        root = L * step if is_diagonal else matmul(L, step) + jnp.where(kept, L, 0)

        inflation = (diagonal(information) + penalty) * row_squares(T)
        is_accurate &= every(inflation <= MAX_INFLATION * p.headroom) & every(row_squares(root) < in_range(p)[0])
        form = cls(L, penalty, A, T, root, -total(jnp.log(diagonal(T))), is_accurate)
        if moving or request.wants("multiplier", "precision"):
            # A leverage errs by the inflation of M, so the two losses share one headroom. A residual also has the
            # precision of the data, whatever the model's.
            shared_headroom = p.headroom * MAX_INFLATION / inflation.max(-2, keepdims=True, initial=1)
            headroom = request.headroom if moving or request.wants("multiplier") else p.headroom
            is_accurate &= form.leaves_residuals(model.noise, jnp.minimum(headroom, shared_headroom))
        if wants_factor and moving:
            is_accurate &= is_regular(root)
        return form._replace(is_accurate=is_accurate)

    def leaves_residuals(self, noise: Noise, headroom: Array) -> Array:
        """Whether each row's 1 - leverage, and with it its residual, is more than rounding."""
        return every(self.precision(noise) * MAX_INFLATION * headroom >= noise.precision())

    def fit(self, p: Problem, model: Whitened, request: Request) -> Fitted:
        return self._fit_by_products(p, model, request) if request.serves_many else self._fit_with_refinement(p, model)

    def _fit_with_refinement(self, p: Problem, model: Whitened) -> Fitted:
        def newton_step(gradient: Array) -> Array:
            return matmul(self.T, matmul(adjoint(self.T), gradient))

        b = model.innovation(p)
        z = newton_step(matmul(adjoint(self.A), b))
        residual = b - matmul(self.A, z)
        gradient = matmul(adjoint(self.A), residual) - self.penalty * z
        step = newton_step(gradient)
        # The step lowers the cost by this much, so χ² needs no second residual.
        chi2 = total(abs2(residual)) + total(self.penalty * abs2(z) - (jnp.conj(step) * gradient).real)
        z, residual = z + step, residual - matmul(self.A, step)
        mean = p.mean + self._times_L(z)
        return Fitted(
            mean, jnp.abs(chi2), offset_of(model.column_lengths, mean, p.mean), model.noise.unwhiten(residual), z=z
        )

    def _fit_by_products(self, p: Problem, model: Whitened, request: Request) -> Fitted:
        """t = Qᴴb, and the mean μ + V t. Neither product magnifies an error, so no refinement is needed."""
        (Q, V), routines = self.projection(), request.routines
        shared = SharedModel.of(model, Q, p, V)
        is_dense, wants_multiplier = shared.whitener is not None, request.wants("multiplier")
        extras = ["projected"] * (p.differentiated or is_dense) + ["residual"] * wants_multiplier
        mean, signal, explained, offset, t, residual = routines.products(shared, p.mean, p.y, extras=extras)
        T, penalty = narrow_like((self.T, self.penalty), p.H)
        z: Any = routines.on_data(T, t) if "projected" in extras else None

        def of_prior() -> Array:
            to_z = shared._replace(projection=matmul(penalty * T, shared.projection))
            return routines.squared_lengths(to_z, p.mean, p.y)[1] if z is None else total(penalty * abs2(z))

        def from_residuals() -> Array:
            return routines.misfit(shared, mean, p.y) + of_prior()

        fit = Fitted(mean, signal, offset, shared.weights * residual if wants_multiplier else None, z=z)
        if not is_dense:
            return fit._replace(chi2=least_squares_chi2(signal, explained, from_residuals, p, request))
        if wants_multiplier:
            white = routines.on_data(shared.whitener, residual)
            chi2 = jnp.where(jnp.isfinite(signal), total(abs2(white)) + of_prior(), jnp.nan)
            return fit._replace(
                chi2=chi2, multiplier=routines.on_data(shared.weights * adjoint(shared.whitener), white)
            )
        if request.wants("chi2", "log_evidence"):
            return fit._replace(chi2=from_residuals())
        # To whiten takes m² for each problem, and a bound will most often do.
        standardised = routines.misfit(shared._replace(whitener=None), mean, p.y)
        return fit._replace(chi2=largest_square(shared.whitener) * standardised + of_prior(), exact_chi2=from_residuals)

    def projection(self) -> tuple[Array, Array]:
        """Q and V, with θ - μ = V Qᴴb. The columns of Q are orthonormal, or part of such."""
        return matmul(self.A, self.T), self.root

    def white_gain(self) -> Array:
        """From b to the change in the mean."""
        Q, V = self.projection()
        return matmul(V, adjoint(Q))

    def factor(self) -> Array:
        return self.root

    def cov(self) -> Array:
        return gram(self.root)

    def var(self) -> Array:
        return row_squares(self.root)

    def precision(self, noise: Noise) -> Array:
        return noise.precision() - abs2(noise.unwhiten(self.projection()[0])).sum(-1, keepdims=True)

    def parts(self) -> tuple[Array, Array]:
        """Tᴴ M T, which is the identity, as the part from the data and the part from the prior."""
        return gram(adjoint(matmul(self.A, self.T))), gram(adjoint(self.penalty * self.T))

    def in_basis(self, T: Array) -> "Information":
        return self._replace(T=T, root=self._times_L(T))

    def exposure(self, p: Problem, model: Whitened) -> Exposure:
        inflation = inflation_by_data(model)
        if p.prior_form != Form.DIAGONAL and self.L.shape[-1] == self.L.shape[-2]:
            # That bound grows with the prior's variance. A second one does not: Σ P_jj (P⁻¹)_jj, from a triangular L.
            def of_prior() -> Array:
                spread = diagonal_matrix(model.spread).astype(self.L.dtype)
                own = total(abs2(solve_lower(self.L, spread))).astype(inflation.dtype)
                return jnp.where(every(jnp.triu(self.L, 1) == 0), jnp.fmin(inflation, own), inflation)

            small = inflation <= MAX_INFLATION**2
            inflation = lax.cond(small.all(), lambda: inflation, lambda: jnp.where(small, inflation, of_prior()))
        used_as = Form.DENSE if p.prior_form == Form.FACTOR else p.prior_form  # it was multiplied out
        return Exposure(jnp.sqrt(self.var()), through_prior(used_as, inflation))

    def _times_L(self, a: Array) -> Array:
        return self.L * a if self.L.shape[-1] != a.shape[-2] else matmul(self.L, a)


def least_squares_chi2(
    signal: Array,
    explained: Array,
    from_residuals: Callable[[], Array],
    p: Problem,
    request: Request,
    inflation: Array | float = 1.0,
) -> Array:
    """The signal |b|² less what the fit explains, where that keeps its digits, and otherwise `from_residuals`."""
    chi2, signal = signal - explained, signal * inflation
    if not request.wants("chi2", "log_evidence"):  # a bound will do
        return jnp.abs(chi2) + MAX_SIGNAL * roundoff(chi2.dtype) * signal
    loud = signal > MAX_SIGNAL * (chi2 + (not request.wants("chi2")) * p.H.shape[-2])
    return lax.cond(loud.any(), lambda: jnp.where(loud, jax.checkpoint(from_residuals)(), chi2), lambda: chi2)


def _less_identity(T: Array, information: Array, penalty: Array) -> tuple[Array, Array]:
    """T less 1 on its diagonal in the columns that the data barely shrink, and those columns.

    To multiply by a T_jj next to 1 would round the same way in every update of a long chain. Since Tᴴ M T = I,
    1 - T_jj² is a sum of positive terms, which loses no digit.
    """
    terms = (jnp.conj(T) * matmul(information, T)).real + penalty * abs2(jnp.tril(T, -1))
    shrinkage, barely = terms.sum(-2, keepdims=True) / (1 + diagonal(T).mT), (diagonal(information) < penalty).mT
    return jnp.where(eye_like(T).astype(bool) & barely, -shrinkage, T), barely
