"""The gain form, which factors m x m matrices. model.py has the notation.

It forms no n x n matrix unless the covariance is wanted. The posterior of a view Bθ needs only B P Hᴴ and B P Bᴴ.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    cholesky,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    hermitian,
    matmul,
    narrow_like,
    norms,
    row_squares,
    total,
    vanishing,
)
from ..bound import Exposure, inflation_by_data, offset_of, through_prior
from ..inputs import Noise, is_regular
from ..job import has_prior_scale, may_have_shifts
from ..model import Whitened, at_prior_mean
from ..problem import Form, Problem
from ..roots import is_semidefinite
from ..thresholds import MAX_INFLATION
from .form import Fitted, Request, constant
from .routines import Routines, SharedModel
from .shifts import Contrasts


class _Rows(NamedTuple):
    """The whitened H under the prior: AAᴴ = scale diag(weights) left rightᴴ diag(weights).

    One prior variance and diagonal noise are applied to the m x m product, which spares two scaled copies of H.
    """

    left: Array
    right: Array
    scale: Any
    weights: Any
    has_root: bool  # whether both halves are H L

    @classmethod
    def of(cls, p: Problem, model: Whitened) -> "_Rows":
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


class Gain(NamedTuple):
    """S = AAᴴ + I = (T Tᴴ)⁻¹. Without shifts, T is lower triangular."""

    # The prior of the coordinates that are wanted: those of θ, or of the view.
    prior_var: Array  # (n, 1)
    prior_cov: Any  # (n, n), if the covariance or the factor is wanted
    # Their covariance with b is L cross diag(weights), which is cheaper to apply than to form.
    L: Any  # (n, r), or None for the identity
    cross: Array  # (r, m)
    weights: Any  # (m, 1)
    signal: Array  # AAᴴ
    T: Array  # (m, m)
    shifts: Any  # `Shifts`, if the prior may be partly flat. The fields above are then those of the contrasts.
    log_sd: Array  # half the log determinant of S
    inflation: Array  # (1, 1), by how much factoring S multiplies the arithmetic's errors
    is_accurate: Array
    routines: Routines

    @classmethod
    def of(cls, p: Problem, model: Whitened, request: Request, exact: Any = None) -> "Gain":
        """Rows that are `exact` have 0 in place of the identity's 1, and no coordinate may then be flat."""
        takes_flat = exact is None and may_have_shifts(p)
        P = jnp.where(model.flat, 0, model.prior) if takes_flat else model.prior
        rows = _Rows.of(p, model._replace(prior=P))
        signal, routines = rows.signal(request.routines), request.routines
        if takes_flat:
            signal, T, log_sd, inflation, shifts = Contrasts.of(p, model, signal, routines)
        else:
            noise = eye_like(signal) if exact is None else jnp.where(exact, 0, eye_like(signal))
            signal, T, log_sd, inflation, shifts = Contrasts.of_all_rows(signal, noise, routines)
        is_accurate = every(jnp.isfinite(T)) & (inflation <= MAX_INFLATION * p.headroom)
        is_accurate &= takes_flat | every(~model.flat)
        if p.prior_form == Form.DENSE:
            is_accurate &= is_semidefinite(lax.stop_gradient(model.prior), p)

        if p.view is None:
            L, cross, weights = P if rows.has_root else None, adjoint(rows.left), rows.scale * rows.weights
            prior_var, prior_cov = _moments(p, P, request.wants("cov"))
        else:
            left, right = _halves(p, P, p.view)
            L, cross, weights = None, routines.matmul(right, rows.left, True), rows.scale * rows.weights
            prior_var = (left * rows.scale * jnp.conj(right)).real.sum(-1, keepdims=True)
            prior_cov = rows.scale * _between(left, right, routines) if request.wants("cov", "factor") else None
        log_sd = _log_sd(log_sd, lax.stop_gradient(T), signal) + (shifts.log_det if shifts else 0)
        form = cls(prior_var, prior_cov, L, cross, weights, signal, T, shifts, log_sd, inflation, is_accurate, routines)
        if shifts:
            prior_var, prior_cov = shifts.prior_moments(prior_var, prior_cov, form._others_with_b())
            form = form._replace(prior_var=prior_var, prior_cov=prior_cov)
        return form._replace(is_accurate=is_accurate & rows.is_in_range(p) & form._keeps_digits(p, model, request))

    def _keeps_digits(self, p: Problem, model: Whitened, request: Request) -> Any:
        """A posterior variance is a difference, which loses as many digits as the data shrink it."""
        if not request.wants("var", "cov", "factor"):
            return True if p.view is None else every(jnp.isfinite(self.cross))
        terms = self.prior_var
        if p.view is not None and (p.prior_form != Form.DIAGONAL or self.shifts):  # that may be a difference too
            terms = jnp.maximum(terms, matmul(abs2(p.view), model.spread**2))
        if not request.wants("factor"):
            return every(terms <= MAX_INFLATION * p.headroom * self.var())
        holds = every(terms < MAX_INFLATION * p.headroom * diagonal(self.factor()) ** 2)
        return holds & is_regular(self.factor()) if request.moving else holds

    def fit(self, p: Problem, model: Whitened, request: Request) -> Fitted:
        prior_mean = p.mean if p.view is None else at_prior_mean(p.view, p)
        if not request.serves_many:
            return self._fit_one(p, model, request, prior_mean)
        (Q, V), routines = self.projection(), request.routines
        has_mean = p.view is None and not request.wants("multiplier")
        result, _, explained, offset, *_ = routines.products(
            SharedModel.of(model, Q, p, V if has_mean else None), p.mean, p.y
        )
        chi2 = explained
        if self.shifts and request.wants("chi2", "log_evidence"):  # the shifts' share of that is no misfit
            of_contrasts = partial(routines.squared_lengths, SharedModel.of(model, self.T, p), p.mean, p.y)
            chi2 = lax.cond(self.shifts.flat.any(), lambda: of_contrasts()[1], lambda: explained)
        if has_mean:
            return Fitted(result, chi2, offset)
        responses, V = narrow_like((model.noise.unwhiten(self.T), V), result)
        return self.fitted(
            p, model, request, prior_mean + matmul(V, result), chi2, matmul(responses, result), explained
        )

    def _fit_one(self, p: Problem, model: Whitened, request: Request, mean: Array) -> Fitted:
        b, shifts = model.innovation(p), self.shifts
        residual, chi2 = _residual_and_chi2(lax.stop_gradient(self.T), self.signal, shifts.across(b) if shifts else b)
        if shifts:
            residual = shifts.across(residual)
            mean += shifts.in_wanted(matmul(shifts.V, matmul(adjoint(shifts.Q), b)))
        mean += self._pulled_by(residual)
        return self.fitted(p, model, request, mean, chi2, model.noise.unwhiten(residual), total(abs2(b)))

    def fitted(
        self,
        p: Problem,
        model: Whitened,
        request: Request,
        mean: Array,
        chi2: Array,
        multiplier: Any,
        along_shifts: Array,
        prior_weight: Any = 1.0,
    ) -> Fitted:
        """With the offset, for which θ need not be formed: θ - μ = Lz, and |z|² is at most χ².

        `along_shifts` is at least the squared length of b's projection on them.
        """
        if p.view is None and request.wants("mean"):
            return Fitted(mean, chi2, offset_of(model.column_lengths, mean, p.mean), multiplier)
        strengths = narrow_like(model.column_lengths * model.spread, chi2)
        reach = norms(strengths.mT) if p.prior_form == Form.DIAGONAL else total(strengths)
        offset = 2 * offset_of(model.column_lengths, p.mean) + reach * jnp.sqrt(chi2)
        if self.shifts:
            offset += offset_of(
                model.column_lengths, self.shifts.reach(jnp.sqrt(chi2 / prior_weight), jnp.sqrt(along_shifts))
            )
        return Fitted(mean, chi2, offset, multiplier)

    def projection(self) -> tuple[Array, Array]:
        """As in the information form."""
        Q, V = self.T, self._pulled_by(self.T)
        return (Q + self.shifts.Q, V + self.shifts.in_wanted(self.shifts.V)) if self.shifts else (Q, V)

    def factor(self) -> Array:
        """Of a view."""
        return cholesky(self.cov())

    def cov(self) -> Array:
        cov = self.prior_cov - gram(self._pulled_by(self.T))
        return cov + gram(self.shifts.in_wanted(self.shifts.V)) if self.shifts else cov

    def var(self) -> Array:
        """The data explain K S Kᴴ. At the gain K, 2 K Cᴴ - K S Kᴴ is stationary, so its derivative holds K fixed."""
        fixed: Gain = jax.tree.map(constant, self)
        root = fixed._pulled_by(fixed.T)
        K = self.routines.matmul(root, fixed.T, adjoint_b=True)

        def explained(C: Array, signal: Array, K: Array) -> Array:
            return (
                jnp.conj(lax.stop_gradient(K)) * (2 * C - self.routines.matmul(lax.stop_gradient(K), signal))
            ).real.sum(-1, keepdims=True)

        C, var = self._others_with_b(), self.prior_var - abs2(root).sum(-1, keepdims=True)
        if self.shifts:
            C = adjoint(self.shifts.across(adjoint(C + self.shifts.in_wanted(self.shifts.with_b))))
            var += row_squares(self.shifts.in_wanted(self.shifts.V))
        return var - vanishing(explained, C, self.signal, K)

    def _others_with_b(self) -> Array:
        """C, but for the shifts."""
        weights = self.weights * jnp.ones((1, 1), self.T.real.dtype)
        return (self.cross if self.L is None else matmul(self.L, self.cross)) * weights.mT

    def precision(self, noise: Noise) -> Array:
        return noise.masked(abs2(noise.unwhiten(self.T)).sum(-1, keepdims=True))

    def parts(self) -> tuple[Array, Array]:
        """Tᴴ S T, which is the identity, as the part from the data and the part from the noise."""
        return hermitian(matmul(adjoint(self.T), matmul(self.signal, self.T))), gram(adjoint(self.T))

    def in_basis(self, T: Array) -> "Gain":
        return self._replace(T=T)

    def exposure(self, p: Problem, model: Whitened) -> Exposure:
        one = jnp.ones((), model.spread.dtype)
        sd = model.spread + self.shifts.reach(one, one) if self.shifts else model.spread
        return Exposure(sd, through_prior(p.prior_form, inflation_by_data(model)))

    def _pulled_by(self, residuals: Array) -> Array:
        pull = self.routines.matmul(self.cross, self.weights * residuals)
        pull = pull if self.L is None else matmul(self.L, pull)
        return pull + self.shifts.in_wanted(matmul(self.shifts.with_b, residuals)) if self.shifts else pull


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
