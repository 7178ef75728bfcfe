"""The gain form, which factors m x m matrices. model.py has the notation.

It forms no n x n matrix unless the covariance is wanted. The posterior of a view Bθ needs only B P Hᴴ and B P Bᴴ.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    cholesky,
    diagonal,
    diagonal_matrix,
    eigh,
    every,
    eye_like,
    finite,
    gram,
    hermitian,
    matmul,
    narrow_like,
    norms,
    row_products,
    row_squares,
    total,
    vanishing,
)
from ..bound import Exposure, inflation_by_data, offset_of, through_prior
from ..inputs import Noise, is_regular
from ..job import has_prior_scale
from ..model import Whitened
from ..problem import Form, Problem
from ..roots import is_semidefinite
from ..thresholds import MAX_INFLATION
from .form import Fitted, Request, constant, inflation_of, most_inflation
from .routines import Routines, SharedModel


class Rows(NamedTuple):
    """The whitened H under the prior: AAᴴ = scale diag(weights) left rightᴴ diag(weights).

    One prior variance and diagonal noise are applied to the m x m product, which spares two scaled copies of H.
    """

    left: Array
    right: Array
    scale: Any
    weights: Any
    has_root: bool  # whether both halves are H L

    @classmethod
    def of(cls, p: Problem, model: Whitened) -> "Rows":
        if not has_prior_scale(p):
            left, right = _halves(p, model.prior, model.white_H)
            return cls(left, right, 1.0, 1.0, left is right)
        scale = jnp.where(p.prior == jnp.inf, 1, p.prior)
        if model.noise.factor is not None:
            return cls(model.white_H, model.white_H, scale, 1.0, False)
        return cls(model.H, model.H, scale, 1 / model.noise.sd, False)

    def signal(self, routines: Routines) -> Array:
        weights = self.weights * jnp.ones((1, 1), self.left.real.dtype)
        return self.scale * _between(self.left, self.right, routines) * weights * weights.mT

    def is_in_range(self, p: Problem) -> Array:
        """Whether the terms that the product lost to underflow stay negligible once it is scaled."""
        largest = jnp.maximum(self.scale, self.scale * self.weights**2) * jnp.ones((1, 1), self.left.real.dtype)
        return every((largest <= float(jnp.finfo(p.H.dtype).max) ** 0.5) & (self.scale >= 0))


class Root(NamedTuple):
    """S = AAᴴ + I = (T Tᴴ)⁻¹."""

    signal: Array  # AAᴴ
    T: Array
    log_sd: Array  # half the log determinant of S, with no derivative
    inflation: Array  # (1, 1), by how much factoring S multiplies the arithmetic's errors

    @classmethod
    def of(cls, signal: Array, noise: Array, routines: Routines) -> "Root":
        """With `noise` in place of the identity. T is lower triangular."""
        T = routines.inverse_root(signal + noise)
        inflation = inflation_of(diagonal(signal + noise), T)
        return cls(signal, T, -total(jnp.log(diagonal(lax.stop_gradient(T)))), inflation)

    @classmethod
    def by_eigenvectors(cls, signal: Array) -> "Root":
        """T has orthogonal columns, and no derivative. Its errors go with the longest row, not with each row's own."""
        fixed = lax.stop_gradient(signal)
        values, vectors = eigh(finite(fixed))
        T = vectors * lax.rsqrt(1 + values).mT
        inflation = inflation_of(1 + diagonal(fixed).max(-2, keepdims=True), T)
        return cls(signal, T, total(jnp.log1p(values)) / 2, inflation)


class Gain(NamedTuple):
    """A `Root`, and how the coordinates that are wanted vary with b."""

    # The prior of the coordinates that are wanted: those of θ, or of the view.
    prior_var: Array  # (n, 1)
    prior_cov: Any  # (n, n), if the covariance or the factor is wanted
    # Their covariance with b is L cross diag(weights), which is cheaper to apply than to form.
    L: Any  # (n, r), or None for the identity
    cross: Array  # (r, m)
    weights: Any  # (m, 1)
    signal: Array  # AAᴴ
    T: Array  # (m, m)
    log_sd: Array  # half the log determinant of S
    inflation: Array
    is_accurate: Array
    routines: Routines
    shifts: Any = None  # only in a `ShiftedGain`

    @classmethod
    def of(cls, p: Problem, model: Whitened, request: Request, exact: Any = False) -> "Gain":
        """Rows that are `exact` have 0 in place of the identity's 1."""
        rows = Rows.of(p, model)
        signal = rows.signal(request.routines)
        if request.for_design:
            root = Root.by_eigenvectors(signal)
        else:
            root = Root.of(signal, jnp.where(exact, 0, eye_like(signal)), request.routines)
        return cls.from_root(p, model, request, rows, root).checked(p, model, request)

    @classmethod
    def from_root(cls, p: Problem, model: Whitened, request: Request, rows: Rows, root: Root) -> Self:
        P, (signal, T, log_sd, inflation) = model.prior, root
        is_accurate = every(~model.flat) & every(jnp.isfinite(T)) & (inflation <= most_inflation(p.H.dtype, p.headroom))
        is_accurate &= rows.is_in_range(p)
        if p.prior_form == Form.DENSE:
            is_accurate &= is_semidefinite(lax.stop_gradient(P), p)

        if p.view is None:
            L, cross, weights = P if rows.has_root else None, adjoint(rows.left), rows.scale * rows.weights
            prior_var, prior_cov = _moments(p, P, request.wants("cov"))
        else:
            left, right = _halves(p, P, p.view)
            L, cross, weights = None, request.routines.matmul(right, rows.left, True), rows.scale * rows.weights
            prior_var = row_products(left * rows.scale, right)
            prior_cov = rows.scale * _between(left, right, request.routines) if request.wants("cov", "factor") else None
        log_sd = _log_sd(log_sd, lax.stop_gradient(T), signal)
        return cls(prior_var, prior_cov, L, cross, weights, signal, T, log_sd, inflation, is_accurate, request.routines)

    def checked(self, p: Problem, model: Whitened, request: Request) -> Self:
        return self._replace(is_accurate=self.is_accurate & self._keeps_digits(p, model, request))

    def _keeps_digits(self, p: Problem, model: Whitened, request: Request) -> Any:
        """A posterior variance is a difference, which loses as many digits as the data shrink it."""
        if not request.wants("var", "cov", "factor"):
            return True if p.view is None else every(jnp.isfinite(self.cross))
        terms = self.prior_var
        if p.view is not None and (p.prior_form != Form.DIAGONAL or self.shifts):  # that may be a difference too
            terms = jnp.maximum(terms, matmul(abs2(p.view), model.spread**2))
        terms *= jnp.sqrt(jnp.maximum(self.inflation / MAX_INFLATION, 1))  # for the error in T itself
        if not request.wants("factor"):
            return every(terms <= most_inflation(p.H.dtype, p.headroom) * self.var())
        holds = every(terms < most_inflation(p.H.dtype, p.headroom) * diagonal(self.factor()) ** 2)
        return holds & is_regular(self.factor()) if request.moving else holds

    def fit(self, p: Problem, model: Whitened, request: Request) -> Fitted:
        prior_mean = p.mean if p.view is None else matmul(p.view, p.mean)
        if request.serves_many:
            return self._fit_by_products(p, model, request, prior_mean)
        b = model.innovation(p)
        change, residual, chi2 = self._solve(b)
        fit = Fitted(prior_mean + change, chi2, None, model.noise.unwhiten(residual))
        return self.fitted(p, model, request, fit, total(abs2(b)))

    def _solve(self, b: Array) -> tuple[Array, Array, Array]:
        """The change in the mean, the residual and χ²."""
        residual, chi2 = _residual_and_chi2(lax.stop_gradient(self.T), self.signal, b)
        return self._pulled_by(residual), residual, chi2

    def _fit_by_products(self, p: Problem, model: Whitened, request: Request, prior_mean: Array) -> Fitted:
        """The mean comes from the gain. As V t, it would carry the rounding of t in units of the prior."""
        K, products = self.white_gain(), request.routines.products
        if p.view is None and not request.wants("multiplier"):
            mean, signal, chi2, offset, *_ = products(SharedModel.of(model, self.T, p, gain=K), p.mean, p.y)
            return self.fitted(p, model, request, Fitted(mean, chi2, offset), signal)
        t, signal, chi2, *_ = products(SharedModel.of(model, self.T, p), p.mean, p.y)
        change = products(SharedModel.of(model, adjoint(K), p), p.mean, p.y).result if request.wants("mean") else 0
        fit = Fitted(prior_mean + change, chi2, None, matmul(narrow_like(model.noise.unwhiten(self.T), t), t))
        return self.fitted(p, model, request, fit, signal)

    def white_gain(self) -> Array:
        """From b to the change in the mean."""
        return matmul(self._pulled_by(self.T), adjoint(self.T))

    def fitted(
        self, p: Problem, model: Whitened, request: Request, fit: Fitted, signal: Array, v: Any = 1.0, w: Any = 1.0
    ) -> Fitted:
        """`fit` with its offset and error, for a `signal` |b|². A design weights the prior by v, the rows by w."""
        inflation = narrow_like(self.inflation * (request.headroom / model.headroom), signal)
        fit = fit._replace(error=inflation * jnp.sqrt(lax.stop_gradient(signal)))
        if fit.offset is not None:
            return fit
        if p.view is None and request.wants("mean"):
            return fit._replace(offset=offset_of(model.column_lengths, fit.mean, p.mean))
        moved = self._moved(p, model, fit.chi2, signal, v, w)
        return fit._replace(offset=2 * offset_of(model.column_lengths, p.mean) + moved)

    def _moved(self, p: Problem, model: Whitened, chi2: Array, signal: Array, v: Any, w: Any) -> Array:
        """A bound on the offset of θ - μ, which need not be formed: it is Lz, and |z|² is at most χ²."""
        strengths = narrow_like(model.column_lengths * model.spread, chi2)
        return (norms(strengths.mT) if p.prior_form == Form.DIAGONAL else total(strengths)) * jnp.sqrt(chi2)

    def projection(self) -> tuple[Array, Array]:
        """As in the information form."""
        return self.T, self._pulled_by(self.T)

    def factor(self) -> Array:
        """Of a view."""
        return cholesky(self.cov())

    def cov(self) -> Array:
        return self.prior_cov - gram(self._pulled_by(self.T))

    def var(self) -> Array:
        """The data explain K S Kᴴ. At the gain K, 2 K Cᴴ - K S Kᴴ is stationary, so its derivative holds K fixed."""
        fixed: Gain = jax.tree.map(constant, self)
        root = fixed._pulled_by(fixed.T)
        K = self.routines.matmul(root, fixed.T, adjoint_b=True)

        def explained(C: Array, signal: Array, K: Array) -> Array:
            K = lax.stop_gradient(K)
            return row_products(2 * C - self.routines.matmul(K, signal), K)

        change = vanishing(explained, self._covariance_with_b(), self.signal, K)
        return self.prior_var - abs2(root).sum(-1, keepdims=True) - change

    def _covariance_with_b(self) -> Array:
        """C."""
        weights = self.weights * jnp.ones((1, 1), self.T.real.dtype)
        return (self.cross if self.L is None else matmul(self.L, self.cross)) * weights.mT

    def precision(self, noise: Noise) -> Array:
        return noise.masked(abs2(noise.unwhiten(self.T)).sum(-1, keepdims=True))

    def parts(self) -> tuple[Array, Array]:
        """Tᴴ S T, which is the identity, as the part from the data and the part from the noise."""
        return hermitian(matmul(adjoint(self.T), matmul(self.signal, self.T))), gram(adjoint(self.T))

    def in_basis(self, T: Array) -> Self:
        return self._replace(T=T)

    def exposure(self, p: Problem, model: Whitened) -> Exposure:
        return Exposure(model.spread, through_prior(p.prior_form, inflation_by_data(model)))

    def _pulled_by(self, residuals: Array) -> Array:
        pull = self.routines.matmul(self.cross, self.weights * residuals)
        return pull if self.L is None else matmul(self.L, pull)


def _halves(p: Problem, P: Array, X: Array) -> tuple[Array, Array]:
    """Two maps of the rows X, with X P Yᴴ = (the first of X) (the second of Y)ᴴ. One variance is left out."""
    if has_prior_scale(p):
        return X, X
    if p.prior_form == Form.DIAGONAL:
        return X * P.mT, X
    if p.prior_form == Form.DENSE:
        return matmul(X, hermitian(P)), X
    A = matmul(X, P)
    return (A, A) if p.slack is None else (matmul(A, adjoint(P)) + matmul(X, hermitian(p.slack)), X)


def _between(left: Array, right: Array, routines: Routines) -> Array:
    product = routines.matmul(left, right, adjoint_b=True)
    return product if left is right else hermitian(product)


def _moments(p: Problem, P: Array, with_cov: bool) -> tuple[Array, Any]:
    """The prior's variances, and its covariance if that is asked for."""
    if p.prior_form == Form.DIAGONAL:
        return P, diagonal_matrix(P) if with_cov else None
    if p.prior_form == Form.DENSE:
        return diagonal(P), hermitian(P)
    slack = jnp.zeros((1, 1), P.dtype) if p.slack is None else hermitian(p.slack)
    return row_squares(P) + diagonal(slack), gram(P) + slack if with_cov else None


# These two are computed from T, but take their first derivatives from the signal AAᴴ. Those of T cost three products.


@jax.custom_jvp
def _log_sd(value: Array, T: Array, signal: Array) -> Array:
    return value


_log_sd.defjvps(None, None, lambda change, _, value, T, signal: total((matmul(T, adjoint(T)).mT * change).real) / 2)


@jax.custom_jvp
def _residual_and_chi2(T: Array, signal: Array, b: Array) -> tuple[Array, Array]:
    """The residual b - Az is S⁻¹b."""
    t = matmul(adjoint(T), b)
    return matmul(T, t), total(abs2(t))


@_residual_and_chi2.defjvp
def _residual_and_chi2_jvp(primals: Any, tangents: Any) -> Any:
    T, (_, d_signal, db), (residual, chi2) = primals[0], tangents, _residual_and_chi2(*primals)
    misfit = db - matmul(d_signal, residual)
    d_chi2 = total((jnp.conj(residual) * (db + misfit)).real)
    return (residual, chi2), (matmul(T, matmul(adjoint(T), misfit)), d_chi2)
