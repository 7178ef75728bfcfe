"""The load and factor stages of the fast path.

With the prior P = L Lᴴ and the noise R = N Nᴴ, put θ = μ + Lz, A = N⁻¹HL and b = N⁻¹(y - Hμ). Then z minimises
|b - Az|² + |z|², and the minimum is χ². That takes the Cholesky factor of I + AᴴA or of I + AAᴴ.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    SMALL,
    abs2,
    adjoint,
    as_factor_of,
    cholesky,
    column_norms,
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
    over_batch,
    ratio_or_zero,
    roundoff,
    row_squares,
    solve_lower,
    total,
)
from ..problem import Form, Problem
from .inputs import Noise, is_regular, is_symmetric, null_pivot, split_prior
from .rounding import prior_spread
from .routines import Routines, SharedModel
from .thresholds import MAX_INFLATION, RANGE_MARGIN, RANK_ROUNDINGS, REGULAR_PIVOT

# From this many problems for each model, and as many as its smaller side, it is worth float64 and two more products.
MANY = 8
# χ² = |b|² - |t|² loses as many digits as the signal |b|² exceeds it. Up to this ratio that is two, as elsewhere.
MAX_SIGNAL = MAX_INFLATION
# From this many unknowns for each row, updating a factor row by row beats factoring n x n.
UNKNOWNS_PER_ROW = 16


def is_many(p: Problem, batch: tuple[int, ...], shared: tuple[int, ...]) -> bool:
    """Whether `batch` has many entries for each of the batch `shared`."""
    sizes = [size for size, own in zip(batch, shared, strict=True) if own != size]
    return any(map(jax.export.is_symbolic_dim, sizes)) or math.prod(sizes) >= max(MANY, min(p.H.shape[-2:]))


def serves_many(p: Problem) -> bool:
    return is_many(p, p.batch, p.model_batch)


def is_wide(p: Problem) -> bool:
    """Whether the observations are the smaller side, by enough to make up for what it cannot do."""
    m, n = p.H.shape[-2:]
    return 0 < 3 * m <= 2 * (min(n, p.prior.shape[-1]) if p.prior_form == Form.FACTOR else n)


class Fitted(NamedTuple):
    """What the apply stage makes of the data."""

    mean: Array
    chi2: Array
    residual: Any  # (m, 1), whitened, if it was needed
    offset: Any = None  # as in `Products`, if they have it
    error: Any = 0.0  # by how many roundings of a standard deviation a solve without refinement may miss the mean
    z: Any = None  # on the side of the unknowns


class Whitened(NamedTuple):
    """A model as it is loaded."""

    noise: Noise
    rows: Array  # how many are observed
    H: Array  # (m, n), 0 where y is not observed
    white_H: Array  # N⁻¹H
    column_lengths: Array  # (n, 1), of H over the noise's standard deviations
    flat: Array  # (n, 1)
    prior: Array  # with variance 1 where it is flat
    spread: Array  # (n, 1), the prior's standard deviations, and 0 where it is flat
    usable: Array  # (1, 1), whether the noise is valid and every square is well within the type's range
    headroom: float

    def for_products(self, Q: Array, p: Problem, **more: Array) -> SharedModel:
        """What gives Qᴴb for the data of `p`. Dense noise is undone within the projection."""
        noise, Q = self.noise, self.noise.masked(Q)
        weights = noise.masked(1 / noise.sd if noise.factor is None else jnp.ones_like(noise.sd))
        projection = adjoint(Q if noise.factor is None else noise.unwhiten(Q))
        H, weights, projection, more = narrow_like((self.H, weights, projection, more), p.H)
        return SharedModel(H, weights, p.mask is not None, projection, **more)


def load(p: Problem) -> Whitened:
    noise, (flat, prior) = Noise.of(p), split_prior(p)
    H = noise.masked(p.H)
    sd, fixed_H, fixed_prior = lax.stop_gradient((noise.sd, H, prior))
    lengths, spread = column_norms(fixed_H * (1 / sd)), jnp.where(flat, 0, prior_spread(fixed_prior, p.prior_form))
    largest, smallest = in_range(p)
    usable = (
        noise.valid & every((sd**2 > smallest) & (sd**2 < largest)) & every(jnp.maximum(lengths, spread) ** 2 < largest)
    )
    return Whitened(noise, total(noise.observed), H, noise.whiten(H), lengths, flat, prior, spread, usable, p.headroom)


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
            L, is_accurate = _any_root(p, model, L, is_accurate)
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
            # Strong data say little of it, as when the prior is vague. Its own inflation factors are a bound too.
            def measured() -> Array:
                spread = diagonal_matrix(model.spread).astype(self.L.dtype)
                own = total(abs2(solve_lower(self.L, spread))).astype(inflation.dtype)
                return jnp.where(every(jnp.triu(self.L, 1) == 0), jnp.fmin(inflation, own), inflation)

            small = inflation <= MAX_INFLATION**2
            inflation = lax.cond(small.all(), lambda: inflation, lambda: jnp.where(small, inflation, measured()))
        return through_H + (2 * jnp.sqrt(inflation) if p.prior_form == Form.TRIANGULAR else inflation)

    def _times_L(self, a: Array) -> Array:
        return self.L * a if self.L.shape[-1] != a.shape[-2] else matmul(self.L, a)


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
            is_accurate &= _is_semidefinite(lax.stop_gradient(P), p)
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


Side = UnknownsSide | ObservationsSide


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


def in_range(p: Problem) -> tuple[float, float]:
    """Between what a variance is safe from overflow and underflow in all that follows."""
    return float(p.limits.max) / RANGE_MARGIN, float(p.limits.tiny) * RANGE_MARGIN


def prior_root(p: Problem, flat: Array, prior: Array, triangular: bool, moving: Collection[str]) -> tuple[Array, Array]:
    """L, and whether it is accurate. If the prior moves, so must its derivative be, which a zero pivot's is not."""
    n, columns = prior.shape[-2:]
    moves = bool({"prior", "slack"} & set(moving))
    if p.prior_form == Form.DIAGONAL:
        return jnp.sqrt(prior), every(prior > 0 if moves else prior >= 0)
    if p.prior_form == Form.TRIANGULAR and not moves:
        return prior, jnp.bool(True)
    if p.prior_form == Form.FACTOR and columns < n and not triangular and p.slack is None:
        return prior, jnp.bool(True)
    P = hermitian(prior) if p.prior_form == Form.DENSE else gram(prior)
    if p.slack is not None:
        P += jnp.where(flat | flat.mT, 0, hermitian(p.slack))
    if p.prior_form == Form.TRIANGULAR:
        return as_factor_of(jnp.tril(prior), P), is_regular(lax.stop_gradient(prior), REGULAR_PIVOT / p.headroom)
    L, is_accurate = cholesky(P, unrolled=True), every(diagonal(P) > in_range(p)[1])
    least_pivot = 1 / (MAX_INFLATION * p.headroom)
    if p.prior_form == Form.FACTOR and moves:
        is_accurate &= is_regular(lax.stop_gradient(L), REGULAR_PIVOT / p.headroom)
    if p.prior_form == Form.DENSE:
        least_pivot, is_accurate = max(least_pivot, null_pivot(n, p)), is_accurate & is_symmetric(prior)
    return L, is_accurate & every(diagonal(L) ** 2 > least_pivot * diagonal(P))


def _less_identity(T: Array, information: Array, penalty: Array) -> tuple[Array, Array]:
    """T less 1 on its diagonal in the columns that the data barely shrink, and those columns.

    To multiply by a T_jj next to 1 would round the same way in every update of a long chain. Since Tᴴ M T = I,
    1 - T_jj² is a sum of positive terms, which loses no digit.
    """
    terms = (jnp.conj(T) * matmul(information, T)).real + penalty * abs2(jnp.tril(T, -1))
    shrinkage, barely = terms.sum(-2, keepdims=True) / (1 + diagonal(T).mT), (diagonal(information) < penalty).mT
    return jnp.where(eye_like(T).astype(bool) & barely, -shrinkage, T), barely


def _any_root(p: Problem, model: Whitened, L: Array, is_accurate: Array) -> tuple[Array, Array]:
    """The Cholesky factor L of a dense prior where it is accurate, and elsewhere a factor that is not triangular."""

    def from_eigenvectors() -> tuple[Array, Array]:
        P = hermitian(model.prior)
        sd = jnp.sqrt(diagonal(P))
        values, vectors = eigh(finite(ratio_or_zero(ratio_or_zero(P, sd), sd.mT)))
        root = sd * vectors * jnp.sqrt(jnp.maximum(values, 0)).mT
        holds = every(~model.flat) & _is_semidefinite(model.prior, p)
        return jnp.where(is_accurate, L, root), is_accurate | holds

    return lax.cond(is_accurate.all(), lambda: (L, is_accurate), from_eigenvectors)


def _is_semidefinite(P: Array, p: Problem) -> Array:
    """Whether no eigenvalue is further below 0 than rounding puts it, which is about u √n of the variances."""
    lift = RANK_ROUNDINGS * p.input_roundoff * P.shape[-1] ** 0.5 * diagonal(P) + p.limits.tiny
    return is_symmetric(P) & every(diagonal(cholesky(hermitian(P) + diagonal_matrix(lift))) > 0)


def inflation_by_data(model: Whitened, noise_gain: Array) -> Array:
    """A bound on (|I - KH| spread / sd)², by how much the data magnify a change in the prior: see rounding.py."""
    return 1 + 4 * noise_gain**2 * total((model.column_lengths * model.spread) ** 2)
