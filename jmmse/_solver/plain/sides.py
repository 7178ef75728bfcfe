"""The load and factor stages of the fast path.

With the prior P = L Lᴴ and the noise R = N Nᴴ, put θ = μ + Lz, A = N⁻¹HL and b = N⁻¹(y - Hμ). Then z minimises
|b - Az|² + |z|², and the minimum is χ². That takes the Cholesky factor of I + AᴴA or of I + AAᴴ.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    as_factor_of,
    cholesky,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    hermitian,
    lower_half,
    matmul,
    norms,
    only_tangent,
    solve_lower,
    total,
)
from ..problem import Form, Problem
from .inputs import Noise, is_regular, is_symmetric, null_pivot, split_prior
from .rounding import prior_spread
from .thresholds import MAX_INFLATION, RANGE_MARGIN, RANK_ROUNDINGS, REGULAR_PIVOT


class Whitened(NamedTuple):
    """A model as it is loaded."""

    noise: Noise
    H: Array  # (m, n), 0 where y is not observed
    white_H: Array  # N⁻¹H
    column_lengths: Array  # (n, 1), of H over the noise's standard deviations
    flat: Array  # (n, 1)
    prior: Array  # with variance 1 where it is flat
    spread: Array  # (n, 1), the prior's standard deviations, and 0 where it is flat
    usable: Array  # (1, 1), whether the noise is valid and every square is well within the type's range


def load(p: Problem) -> Whitened:
    noise, (flat, prior) = Noise.of(p), split_prior(p)
    H = noise.masked(p.H)
    sd, fixed_H, fixed_prior = lax.stop_gradient((noise.sd, H, prior))
    lengths, spread = norms((fixed_H / sd).mT), jnp.where(flat, 0, prior_spread(fixed_prior, p.prior_form))
    largest, smallest = _range(p)
    usable = (
        noise.valid & every((sd**2 > smallest) & (sd**2 < largest)) & every(jnp.maximum(lengths, spread) ** 2 < largest)
    )
    return Whitened(noise, H, noise.whiten(H), lengths, flat, prior, spread, usable)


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
    def of(cls, p: Problem, model: Whitened, wanted: Collection[str], moving: Collection[str]) -> "UnknownsSide":
        L, is_accurate = _prior_root(p, model, "factor" in wanted, moving)
        is_diagonal = p.prior_form == Form.DIAGONAL
        A = model.white_H * L.mT if is_diagonal else matmul(model.white_H, L)
        penalty = (~model.flat[..., : A.shape[-1], :]).astype(model.spread.dtype)
        information = matmul(adjoint(A), A)
        T, shrinkage = _inverse_root(information, penalty)
        # Where the data barely shrink a column, subtract that little from it. To multiply by a T_jj next to 1
        # would round the same way in every update of a long chain.
        barely = shrinkage < 1
        step = jnp.where(eye_like(T).astype(bool) & barely, only_tangent(T) - shrinkage, T)
        whole = diagonal_matrix(L) if is_diagonal else L
        root = (L * step if is_diagonal else matmul(L, step)) + jnp.where(barely.mT, whole, 0)

        inflation = (diagonal(information) + penalty) * abs2(T).sum(-1, keepdims=True)
        is_accurate &= every(inflation <= MAX_INFLATION * p.headroom) & every(norms(root) ** 2 < _range(p)[0])
        side = cls(L, penalty, A, T, root, -total(jnp.log(diagonal(T))), is_accurate)
        if {"precision", "multiplier"} & set(wanted) or moving:  # 1 - leverage must not be mostly rounding
            is_accurate &= every(side.precision(model.noise) * MAX_INFLATION * p.headroom >= model.noise.precision())
        if "factor" in wanted and moving:
            is_accurate &= is_regular(root)
        return side._replace(is_accurate=is_accurate)

    def update(self, b: Array) -> tuple[Array, Array, Array]:
        """Lz, χ² and the residual b - Az, with one step of refinement."""

        def newton_step(gradient: Array) -> Array:
            return matmul(self.T, matmul(adjoint(self.T), gradient))

        z = newton_step(matmul(adjoint(self.A), b))
        z += newton_step(matmul(adjoint(self.A), b - matmul(self.A, z)) - self.penalty * z)
        residual = b - matmul(self.A, z)
        shift = self.L * z if self.L.shape[-2:] == z.shape[-2:] else matmul(self.L, z)
        return shift, total(abs2(residual)) + total(self.penalty * abs2(z)), residual

    def projection(self) -> tuple[Array, Array]:
        """Q and V, with Lz = V Qᴴb."""
        return matmul(self.A, self.T), self.root

    def cov(self) -> Array:
        return gram(self.root)

    def var(self) -> Array:
        return abs2(self.root).sum(-1, keepdims=True)

    def precision(self, noise: Noise) -> Array:
        return noise.precision() - abs2(noise.unwhiten(self.projection()[0])).sum(-1, keepdims=True)

    def amplification(self, p: Problem, model: Whitened, noise_gain: Array) -> Array:
        """By how many roundings those of H and of the prior may change a standard deviation."""
        through_H = noise_gain * total(model.column_lengths * norms(self.root))
        if p.prior_form == Form.DIAGONAL:
            return through_H
        inflation = inflation_by_data(model, noise_gain)
        if self.L.shape[-1] == self.L.shape[-2]:
            # Strong data say little of it, as when the prior is vague. Its own inflation factors are a bound too.
            def measured() -> Array:
                spread = diagonal_matrix(model.spread).astype(self.L.dtype)
                return jnp.fmin(inflation, total(abs2(solve_lower(self.L, spread))))

            small = inflation <= MAX_INFLATION**2
            inflation = lax.cond(small.all(), lambda: inflation, lambda: jnp.where(small, inflation, measured()))
        return through_H + (2 * jnp.sqrt(inflation) if p.prior_form == Form.TRIANGULAR else inflation)


class ObservationsSide(NamedTuple):
    """I + AAᴴ = (T Tᴴ)⁻¹, with T lower triangular. No n x n matrix is formed unless the covariance is wanted."""

    prior_var: Array  # (n, 1)
    prior_cov: Any  # (n, n), if the covariance is wanted
    # P Hᴴ N⁻ᴴ as a product of two, (n, r) and (r, m), or as the second alone. It is cheaper to apply than to form.
    L: Any
    cross: Array
    T: Array  # (m, m)
    log_sd: Array  # half the log determinant of I + AAᴴ
    is_accurate: Array

    @classmethod
    def of(cls, p: Problem, model: Whitened, wanted: Collection[str]) -> "ObservationsSide":
        H, P, L, is_accurate = model.white_H, model.prior, None, every(~model.flat)
        if p.prior_form == Form.DIAGONAL:
            cross, prior_var, prior_cov = P * adjoint(H), P, lambda: diagonal_matrix(P)
        elif p.prior_form == Form.DENSE:
            is_accurate &= _is_semidefinite(lax.stop_gradient(P), p)
            cross, prior_var, prior_cov = adjoint(matmul(H, hermitian(P))), diagonal(P), lambda: hermitian(P)
        elif p.slack is None:
            L, cross = P, adjoint(matmul(H, P))
            prior_var, prior_cov = abs2(P).sum(-1, keepdims=True), lambda: gram(P)
        else:
            slack = hermitian(p.slack)
            cross = adjoint(matmul(matmul(H, P), adjoint(P)) + matmul(H, slack))
            prior_var, prior_cov = abs2(P).sum(-1, keepdims=True) + diagonal(slack), lambda: gram(P) + slack
        signal = hermitian(matmul(H if L is None else adjoint(cross), cross))
        T, _ = _inverse_root(signal, jnp.ones((signal.shape[-1], 1), model.spread.dtype))

        inflation = (diagonal(signal) + 1) * abs2(T).sum(-1, keepdims=True)
        is_accurate &= every(inflation <= MAX_INFLATION * p.headroom)
        log_sd = -total(jnp.log(diagonal(T)))
        side = cls(prior_var, prior_cov() if "cov" in wanted else None, L, cross, T, log_sd, is_accurate)
        if {"cov", "var"} & set(wanted):  # they are differences, which lose as many digits as the variance shrinks
            is_accurate &= every(prior_var <= MAX_INFLATION * p.headroom * side.var())
        return side._replace(is_accurate=is_accurate)

    def update(self, b: Array) -> tuple[Array, Array, Array]:
        """Lz, χ² and the residual b - Az, which is (I + AAᴴ)⁻¹b."""
        t = matmul(adjoint(self.T), b)
        residual = matmul(self.T, t)
        return self._pulled_by(residual), total(abs2(t)), residual

    def projection(self) -> tuple[Array, Array]:
        """Q and V, with Lz = V Qᴴb."""
        return self.T, self._pulled_by(self.T)

    def cov(self) -> Array:
        return self.prior_cov - gram(self._pulled_by(self.T))

    def var(self) -> Array:
        return self.prior_var - abs2(self._pulled_by(self.T)).sum(-1, keepdims=True)

    def precision(self, noise: Noise) -> Array:
        return noise.masked(abs2(noise.unwhiten(self.T)).sum(-1, keepdims=True))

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


def _range(p: Problem) -> tuple[float, float]:
    """Between what a variance is safe from overflow and underflow in all that follows."""
    return float(p.limits.max) / RANGE_MARGIN, float(p.limits.tiny) * RANGE_MARGIN


def _prior_root(p: Problem, model: Whitened, triangular: bool, moving: Collection[str]) -> tuple[Array, Array]:
    """L, and whether it is accurate. If the prior moves, so must its derivative be, which a zero pivot's is not."""
    prior, (n, columns) = model.prior, model.prior.shape[-2:]
    moves = bool({"prior", "slack"} & set(moving))
    if p.prior_form == Form.DIAGONAL:
        return jnp.sqrt(prior), every(prior > 0 if moves else prior >= 0)
    if p.prior_form == Form.TRIANGULAR and not moves:
        return prior, jnp.bool(True)
    if p.prior_form == Form.FACTOR and columns < n and not triangular and p.slack is None:
        return prior, jnp.bool(True)
    P = hermitian(prior) if p.prior_form == Form.DENSE else gram(prior)
    if p.slack is not None:
        P += jnp.where(model.flat | model.flat.mT, 0, hermitian(p.slack))
    if p.prior_form == Form.TRIANGULAR:
        return as_factor_of(jnp.tril(prior), P), is_regular(lax.stop_gradient(prior), REGULAR_PIVOT / p.headroom)
    L, is_accurate = cholesky(P, unrolled=True), every(diagonal(P) > _range(p)[1])
    least_pivot = 1 / (MAX_INFLATION * p.headroom)
    if p.prior_form == Form.FACTOR and moves:
        is_accurate &= is_regular(lax.stop_gradient(L), REGULAR_PIVOT / p.headroom)
    if p.prior_form == Form.DENSE:
        least_pivot, is_accurate = max(least_pivot, null_pivot(n, p)), is_accurate & is_symmetric(prior)
    return L, is_accurate & every(diagonal(L) ** 2 > least_pivot * diagonal(P))


def _is_semidefinite(P: Array, p: Problem) -> Array:
    """Whether no eigenvalue is further below 0 than rounding puts it, which is about u √n of the variances."""
    lift = RANK_ROUNDINGS * p.input_roundoff * P.shape[-1] ** 0.5 * diagonal(P) + p.limits.tiny
    return is_symmetric(P) & every(diagonal(cholesky(hermitian(P) + diagonal_matrix(lift))) > 0)


def inflation_by_data(model: Whitened, noise_gain: Array) -> Array:
    """A bound on (|I - KH| spread / sd)², by how much the data magnify a change in the prior: see rounding.py."""
    return 1 + 4 * noise_gain**2 * total((model.column_lengths * model.spread) ** 2)


@jax.custom_jvp
def _inverse_root(information: Array, penalty: Array) -> tuple[Array, Array]:
    """The lower triangular T with T Tᴴ (information + penalty) = I, and each 1 - T_jj to full accuracy.

    The second has no derivative, and is 1 unless the data say less of that column than the prior does.
    """
    # Factoring from the last row makes T lower triangular.
    information, penalty = information[..., ::-1, ::-1], penalty[..., ::-1, :]
    G = cholesky(information + diagonal_matrix(penalty), unrolled=True)
    T = adjoint(solve_lower(G, eye_like(G), unrolled=True))
    pivot, pivot_less_one = diagonal(G), diagonal(information) - abs2(jnp.tril(G, -1)).sum(-1, keepdims=True)
    shrinkage = jnp.where(diagonal(information) < penalty, pivot_less_one / (pivot * (1 + pivot)), 1)
    return T[..., ::-1, ::-1], shrinkage[..., ::-1, :]


@_inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    T, shrinkage = _inverse_root(*primals)
    return (T, shrinkage), (
        -matmul(T, lower_half(matmul(matmul(adjoint(T), tangents[0]), T))),
        jnp.zeros_like(shrinkage),
    )
