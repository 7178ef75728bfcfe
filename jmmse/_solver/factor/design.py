"""One design H for many models, which weight its rows by w and its prior by v: see variations.py.

Their reference is factored once, in either form. In its basis T, the matrix that it factors is the identity, as the sum
of a part from the data and another part. Each model has in their place

    M = Qᴴ diag(w / v) Q + (the prior's part)            in the information form,
    M = (the data's part) / v + (the noise's part) / w   in the gain form.

M is near the identity, however hard H is. If all rows have one weight, an eigenbasis makes it diagonal for every model.
With t = Qᴴb under the data's weights, the mean is μ + V M⁻¹t.

In the gain form, flat coordinates are the shifts of shifts.py. Each takes a direction in which M has only the data's
part, so that its entry of t passes through unshrunk.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    batch_of,
    diagonal,
    diagonal_matrix,
    eigh,
    every,
    eye_like,
    finite,
    gram,
    matmul,
    narrow_like,
    only_tangent,
    row_squares,
    total,
)
from ..bound import Exposure, offset_of
from ..inputs import Noise, in_range, is_regular
from ..model import Whitened
from ..problem import Problem
from ..thresholds import MAX_INFLATION
from .form import Fitted, Request, inflation_of, most_inflation
from .gain import Gain
from .information import least_squares_chi2
from .routines import Routines, SharedModel
from .variations import Variations


class Inverse(NamedTuple):
    """M⁻¹ = U Uᴴ for each model, in the precision of the inputs."""

    U: Array  # lower triangular, or only its diagonal as a column
    is_diagonal: bool
    # A derivative holds the eigenbasis fixed while H or the prior moves, so M gains tangents off its diagonal. This is
    # zero, and has those tangents for the data's part. It is None if they vanish.
    off_diagonal: Any = None

    def times(self, t: Array, data_weight: Array) -> Array:
        """M⁻¹t, under the data's weight."""
        t = data_weight * t
        if not self.is_diagonal:
            return matmul(self.U, matmul(adjoint(self.U), t))
        if self.off_diagonal is not None:
            t -= data_weight * matmul(self.off_diagonal, self.U**2 * t)
        return self.U**2 * t

    def residuals(self, weights: Array, y: Array, X: Array, t: Array, data_weight: Array, routines: Routines) -> Array:
        """weights (y - X M⁻¹t), for an X that the models share. If each has many data, it first forms X M⁻¹."""
        pivots = data_weight * self.U**2
        if self.is_diagonal and self.off_diagonal is None and _data_each(pivots, t) > X.shape[-2]:
            return routines.residuals(weights, y, X * pivots.mT, t)
        return weights * (y - matmul(X, self.times(t, data_weight)))

    def squared_length(self, t: Array, data_weight: Array) -> Array:
        """tᴴM⁻¹t, under the data's weight."""
        if self.is_diagonal and self.off_diagonal is None:
            weights = (data_weight * self.U) ** 2
            return matmul(weights.mT, abs2(t)) if _data_each(weights, t) > 1 else total(weights * abs2(t))
        return data_weight * total((jnp.conj(t) * self.times(t, data_weight)).real)

    def root_within(self, X: Array) -> Array:
        """X U, for an X that the models share."""
        X = narrow_like(X, self.U)
        return X * self.U.mT if self.is_diagonal else matmul(X, self.U)

    def diagonal_within(self, X: Array) -> Array:
        """The diagonal of X M⁻¹Xᴴ, with no matrix of the size of X for each model."""
        X, U = narrow_like(X, self.U), self.U
        if self.is_diagonal:
            return matmul(abs2(X), U**2)
        if X.shape[-2] <= X.shape[-1]:
            return row_squares(matmul(X, U))
        pairs = (X[..., :, None] * jnp.conj(X)[..., None, :]).reshape(*X.shape[:-1], -1)
        return matmul(pairs, gram(U).reshape(*U.shape[:-2], -1, 1)).real


class Design(NamedTuple):
    reference: Any  # `Information` or `Gain`, in the basis that the models use
    triangular: Any  # the same in its own basis
    axes: Any  # the eigenvectors that turn the second into the first, or None
    level: Array
    rows: Any
    prior_weight: Array
    inverse: Inverse
    inflation: Array  # by how much M magnifies the errors of the arithmetic
    log_sd: Array
    is_accurate: Array

    @classmethod
    def of(cls, p: Problem, varied: Variations, model: Whitened, reference: Any, request: Request) -> "Design":
        w, v, basis_moves = varied.level, varied.prior_weight, bool(varied.moves_reference(p, request))
        needs_all_of_M = request.wants("factor") or (basis_moves and request.wants("cov", "var", "precision"))
        is_diagonal, is_gain = varied.rows is None and not needs_all_of_M, isinstance(reference, Gain)
        data_weight, other_weight = (1 / v, 1 / w) if is_gain else (w / v, jnp.ones_like(v))
        shifts, T = reference.shifts if is_gain else None, lax.stop_gradient(reference.T)
        # The basis has no derivative, but that it stays within the contrasts.
        reference = triangular = reference.in_basis(shifts.across(T) if shifts and basis_moves else T)
        axes, inflation = None, jnp.ones_like(v)
        if is_gain and not shifts:  # its basis is an eigenbasis already
            shares = row_squares(T.mT)
        elif is_diagonal or shifts:
            shares, axes = eigh(finite(lax.stop_gradient(triangular.parts()[1])))
            # Null directions have the least share, so they come first.
            reference = reference.with_shifts_first(axes) if shifts else reference.in_basis(matmul(reference.T, axes))
        if is_diagonal:
            shares = jnp.where(shifts.slots.is_used, 0, shares) if shifts else shares
            of_data, of_other, off_diagonal = 1 - shares, shares, None
            if basis_moves:
                changes = [only_tangent(finite(part)) for part in reference.parts()]
                of_data, of_other = of_data + diagonal(changes[0]), of_other + diagonal(changes[1])
                off_diagonal = narrow_like(jnp.where(eye_like(changes[0]) == 1, 0, changes[0]), p.H)
            sizes = pivots = data_weight * narrow_like(of_data, p.H) + other_weight * narrow_like(of_other, p.H)
            inverse = Inverse(lax.rsqrt(pivots), True, off_diagonal)
            largest = jnp.maximum(data_weight, other_weight * narrow_like(shares.max(-2, keepdims=True), p.H))
        else:
            of_data, of_other = narrow_like(reference.parts(), p.H)
            if varied.rows is not None:
                of_data = _weighted_gram(narrow_like(reference.projection()[0], p.H), varied.rows, request.routines)
            if shifts:
                of_data += diagonal_matrix(shifts.slots.is_used)
            M = data_weight * of_data + other_weight * of_other
            inverse = Inverse(request.routines.inverse_root(M), False)
            sizes, pivots = diagonal(M), 1 / diagonal(inverse.U) ** 2
            inflation, largest = inflation_of(sizes, inverse.U), sizes.max(-2, keepdims=True)
        # M is right to a rounding of its largest term, in the reference's arithmetic.
        smallest = sizes.min(-2, keepdims=True)
        lost = lax.stop_gradient(largest / smallest * (narrow_like(reference.inflation, p.H) if is_gain else 1))
        is_accurate = (smallest > 0) & (lost <= most_inflation(reference.T.dtype, model.headroom))
        is_accurate &= reference.is_accurate & (inflation <= MAX_INFLATION)
        if request.moving:  # the derivatives hold products of up to four weights
            is_accurate &= jnp.maximum(jnp.abs(jnp.log(w)), jnp.abs(jnp.log(v))) <= -np.log(p.limits.tiny) / 4

        log_sd = lax.stop_gradient(reference.log_sd) + total(jnp.log(pivots)) / 2 + varied.change_in_log_sd(p, model)
        if is_gain:  # det M already holds the level, once for every row
            log_sd += p.H.shape[-2] * jnp.log(w) / 2
        log_sd += total(model.flat) * jnp.log(v) / 2  # and the prior's weight, which a flat coordinate does not have
        if shifts:
            log_sd += only_tangent(finite(shifts.log_det))
        inflation = jnp.maximum(inflation, lost * (request.headroom / model.headroom))
        design = cls(reference, triangular, axes, w, varied.rows, v, inverse, inflation, log_sd, is_accurate)
        return design._replace(is_accurate=is_accurate & design._keeps_digits(p, model.noise, request))

    @property
    def is_gain(self) -> bool:
        return isinstance(self.reference, Gain)

    @property
    def shifts(self) -> Any:
        return self.reference.shifts if self.is_gain else None

    @property
    def data_weight(self) -> Array:
        return (1 if self.is_gain else self.level) / self.prior_weight

    def fit(self, p: Problem, model: Whitened, request: Request) -> Fitted:
        w, v, routines, (Q, V) = self.data_weight, self.prior_weight, request.routines, self.reference.projection()
        if self.shifts:  # they fill the null directions
            Q, V = Q + self.shifts.Q, V + self.shifts.noise_root()
        shared, V = SharedModel.of(model, Q, p), narrow_like(V, p.H)

        def misfit(theta: Array) -> Array:
            return w * routines.misfit(shared, theta, p.y, self.rows)

        products = routines.products(shared, p.mean, p.y, self.rows)
        t, signal = products.result, w * products.signal if shared.whitener is None else misfit(p.mean)
        z = self.inverse.times(t, w)
        t = jnp.where(self.shifts.slots.is_used, 0, t) if self.shifts else t
        explained = self.inverse.squared_length(t, w)
        multiplier = self._multiplier(p, model, t, routines) if request.wants("multiplier") else None
        if self.is_gain:
            fit = Fitted(p.mean + matmul(V, z), explained / w**2, None, multiplier)
            signal *= self.level / w
            fit = self.reference.fitted(p, model, request, fit, signal, v, self.level)
            return fit._replace(error=fit.error + self.inflation * jnp.sqrt(signal))

        change, error = self._change_of_mean(V, t)
        mean = p.mean + change

        def from_residuals() -> Array:
            to_prior = narrow_like(self.reference.penalty * self.reference.T, p.H)
            return v * (misfit(mean) + total(abs2(matmul(to_prior, self.inverse.times(t, w)))))

        chi2 = least_squares_chi2(v * signal, v * explained, from_residuals, p, request, self.inflation)
        offset = offset_of(model.column_lengths, mean, p.mean)
        if not request.wants("mean"):  # each coordinate has moved by at most this many standard deviations
            moved = total(model.column_lengths * jnp.sqrt(self.var())) * jnp.sqrt(v * explained)
            offset = 2 * offset_of(model.column_lengths, p.mean) + moved
        return Fitted(mean, chi2, offset, multiplier, error=error + self.inflation * jnp.sqrt(v * signal))

    def _change_of_mean(self, V: Array, t: Array) -> tuple[Array, Array]:
        """Vz for z = M⁻¹t, and its error as in `Fitted`.

        For a hard H, eigenvectors mix long columns of V into short ones, and their sum would cancel. So z is then
        turned back first, which rounds it in units of the reference's posterior.
        """

        # Each branch forms its own z, which is then not stored if the mean is not wanted.
        def directly() -> tuple[Array, Array]:
            z = self.inverse.times(t, self.data_weight)
            return matmul(V, z), jnp.zeros_like(z[..., :1, :].real)

        def turned_back() -> tuple[Array, Array]:
            z = self.inverse.times(t, self.data_weight)
            triangular_V, axes = narrow_like((self.triangular.root, self.axes), z)
            error = jnp.sqrt(lax.stop_gradient(jnp.maximum(self.level, self.prior_weight) * total(abs2(z))))
            return matmul(triangular_V, matmul(axes, z)), error

        if self.axes is None:
            return directly()
        is_hard = row_squares(self.reference.A.mT) * row_squares(self.reference.T) > MAX_INFLATION
        return lax.cond(is_hard.any(), turned_back, directly)

    def _multiplier(self, p: Problem, model: Whitened, t: Array, routines: Routines) -> Array:
        """N⁻ᴴ of the whitened residual, which is v Q M⁻¹t in the gain form, and otherwise w (b - Q M⁻¹t)."""
        noise, H, X = narrow_like((model.noise, model.H, model.noise.unwhiten(self.reference.projection()[0])), p.H)
        if self.is_gain:
            weights, pull = -self.prior_weight, jnp.zeros_like(X[..., :1])
        else:
            weights, pull = self.level, noise.unwhiten(noise.whiten(noise.masked(p.y - matmul(H, p.mean))))
        weights *= jnp.ones((X.shape[-2], 1), weights.dtype)
        return self.inverse.residuals(weights, pull, X, t, self.data_weight, routines)

    def factor(self) -> Array:
        """In the gain form, it is a factor of what the data take from the prior's covariance."""
        return self.inverse.root_within(self.reference.projection()[1]) * lax.rsqrt(self.prior_weight)

    def cov(self) -> Array:
        cov = self._less_for_gain("prior_cov", gram(self.factor()))
        return cov + narrow_like(gram(self.shifts.noise_root()), cov) / self.level if self.shifts else cov

    def var(self) -> Array:
        var = self._less_for_gain("prior_var", self._squared_factor())
        return var + narrow_like(self.shifts.noise_var(), var) / self.level if self.shifts else var

    def _squared_factor(self) -> Array:
        if not self.inverse.is_diagonal:  # V may be ill conditioned, so its pairs of columns would cancel
            return row_squares(self.factor())
        return self.inverse.diagonal_within(self.reference.projection()[1]) / self.prior_weight

    def _less_for_gain(self, of_prior: str, product: Array) -> Array:
        if not self.is_gain:
            return product
        return (narrow_like(getattr(self.reference, of_prior), product) - product) / self.prior_weight

    def precision(self, noise: Noise) -> Array:
        within = self.inverse.diagonal_within(noise.unwhiten(self.reference.projection()[0]))
        if self.is_gain:
            return noise.masked(within)
        return self.level * (narrow_like(noise.precision(), within) - self.data_weight * within)

    def exposure(self, p: Problem, model: Whitened) -> Exposure:
        if self.shifts:
            return self.reference.exposure(p, model, self.prior_weight, self.level)
        of_reference = self.reference.exposure(p, model)
        return of_reference if self.is_gain else of_reference._replace(sd=jnp.sqrt(self.var()))

    def _keeps_digits(self, p: Problem, noise: Noise, request: Request) -> Any:
        """The checks that the two forms make of what is wanted, for each model."""
        if self.is_gain:
            prior_var = narrow_like(self.reference.prior_var, p.H) / self.prior_weight
            return every(prior_var <= MAX_INFLATION * self.var()) if request.wants("cov", "var") else True
        holds = every(self.var() < in_range(p)[0])
        if request.wants("factor") and request.moving:
            holds &= is_regular(self.factor())
        if request.moving or request.wants("multiplier", "precision"):  # as in `Information.leaves_residuals`
            weights = self.data_weight if self.rows is None else self.data_weight * self.rows
            leverage = weights * self.inverse.diagonal_within(noise.unwhiten(self.reference.projection()[0]))
            holds &= every(leverage <= (1 - 1 / MAX_INFLATION) * narrow_like(noise.precision(), p.H))
        return holds


def _data_each(of_models: Array, of_data: Array) -> int:
    return math.prod(batch_of([of_models, of_data])) // max(math.prod(of_models.shape[:-2]), 1)


def _weighted_gram(Q: Array, rows: Array, routines: Routines) -> Array:
    """Qᴴ diag(rows) Q for all the problems at once, as one product for the lower triangles."""
    n = Q.shape[-1]
    i, j = np.tril_indices(n)
    sums = routines.weighted_sums((jnp.conj(Q[..., i]) * Q[..., j]).mT, rows)[..., 0]
    place = np.empty((n, n), np.int32)
    place[i, j] = place[j, i] = range(len(i))
    return jnp.where(np.tri(n, dtype=bool), sums[..., place], jnp.conj(sums[..., place]))
