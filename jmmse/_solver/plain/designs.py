"""The factor and apply stages for models that share H, and differ in their noise, their mask or their prior's scale.

Such models are variations of one *reference*, which is factored once. In the basis T of its side, the matrix that the
reference factors is the identity, as the sum of a part from the data and another part. A model that weights
its rows by w, and its prior by v, has in their place

    M = Qᴴ diag(w / v) Q + (the prior's part)          on the side of the unknowns,
    M = (the data's part) / v + (the noise's part) / w    on that of the observations.

M is near the identity, however hard H is. If all rows have one weight, an eigenbasis makes it diagonal for every model.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    batch_of,
    diagonal,
    every,
    finite,
    gram,
    matmul,
    narrow_like,
    only_tangent,
    real_type,
    sum_to,
    total,
)
from ..problem import EXTRAS, Form, Problem
from .inputs import is_regular, observed
from .sides import (
    Fitted,
    Side,
    UnknownsSide,
    Whitened,
    in_range,
    inverse_root,
    is_many,
    is_wide,
    least_squares_chi2,
    load,
)
from .thresholds import MAX_INFLATION


def has_noise_level(p: Problem) -> bool:
    return p.noise_form == Form.DIAGONAL and p.noise.shape[-2] == 1


def has_prior_scale(p: Problem) -> bool:
    return p.prior_form == Form.DIAGONAL and p.prior.shape[-2] == 1


def is_rescaled(p: Problem, wanted: Collection[str]) -> bool:
    """Whether many models differ only in one noise variance and one prior variance."""
    design = _design_batch(p, p.mask, None if has_noise_level(p) else p.noise)
    return _is_shared(p, design, wanted) and not (is_wide(p) and "factor" in wanted)


def is_reweighted(p: Problem, wanted: Collection[str]) -> bool:
    """Whether many models differ only in their masks, their noise variances and one prior variance."""
    return p.noise_form == Form.DIAGONAL and not is_wide(p) and _is_shared(p, _design_batch(p), wanted)


def _design_batch(p: Problem, *others: Any) -> tuple[int, ...]:
    return batch_of(a for a in (p.H, None if has_prior_scale(p) else p.prior, p.slack, *others) if a is not None)


def _is_shared(p: Problem, design: tuple[int, ...], wanted: Collection[str]) -> bool:
    return not EXTRAS & set(wanted) and p.H.shape[-2] > 1 and p.H.shape[-1] > 0 and is_many(p, p.model_batch, design)


class Variations(NamedTuple):
    """A batch of models, as their reference and their weights."""

    reference: Problem
    row_weights: Array  # w, (1, 1) if all rows have the same, and otherwise (m, 1) with 0 where y is not observed
    prior_weight: Array  # v, (1, 1)

    @classmethod
    def of(cls, p: Problem, wanted: Collection[str]) -> "Variations":
        reference, real = p, real_type(p.H.dtype)
        row_weights = prior_weight = jnp.ones((1, 1), real)
        if not is_rescaled(p, wanted):
            typical = _typical(p.noise, _design_batch(p))
            reference = p.replace(H=finite(p.H), noise=typical, mask=None)
            row_weights = jnp.where(observed(p), typical / jnp.where(observed(p), p.noise, 1), 0)
        elif has_noise_level(p):
            reference = p.replace(noise=_typical(p.noise, _design_batch(p, p.mask)))
            row_weights = reference.noise / p.noise
        if has_prior_scale(p):
            design = _design_batch(p)
            flat = sum_to(p.prior != jnp.inf, (*design, 1, 1)) == 0
            typical = _typical(p.prior, design)
            reference = reference.replace(prior=jnp.where(flat, jnp.inf, typical))
            prior_weight = typical / jnp.where(flat, typical, p.prior)
        return cls(reference, row_weights, prior_weight)

    def moving(self, p: Problem, moving: Collection[str]) -> set[str]:
        """Of the inputs that move, those that move the reference."""
        own = {name for name in ("noise", "prior") if getattr(self.reference, name) is not getattr(p, name)}
        return set(moving) - own - {"mean", "y"}


def _typical(variances: Array, design: tuple[int, ...]) -> Array:
    """The power of 16 nearest to their geometric mean over each design. One odd model then seldom changes it."""
    variances, shape = lax.stop_gradient(variances), (*design, *variances.shape[-2:])
    counts = (variances > 0) & (variances < jnp.inf)
    logs = sum_to(jnp.where(counts, jnp.log2(jnp.where(counts, variances, 1)), 0), shape)
    return jnp.exp2(4 * jnp.round(logs / (4 * jnp.maximum(sum_to(counts, shape), 1).astype(logs.dtype))))


class VariedSide(NamedTuple):
    """M = (U Uᴴ)⁻¹ for each model, in the precision of the inputs. U is lower triangular, or only its diagonal."""

    side: Any  # the reference's
    data_weights: Array  # of the data's part of M
    prior_weight: Array
    U: Array
    is_diagonal: bool
    coupling: Any  # zeros, with the derivatives of what a diagonal M leaves out
    log_sd: Array
    inflation: Array  # by how much M magnifies the errors of the arithmetic
    is_accurate: Array

    @classmethod
    def of(
        cls,
        p: Problem,
        varied: Variations,
        model: Whitened,
        side: Side,
        wanted: Collection[str],
        moving: Collection[str],
    ) -> "VariedSide":
        w, v, basis_is_stale = varied.row_weights, varied.prior_weight, bool(varied.moving(p, moving))
        # The basis stays where it is. A first-order term makes up for that in the mean, but not in the covariance.
        needs_all_of_M = "factor" in wanted or (basis_is_stale and {"cov", "var"} & set(wanted))
        is_diagonal = is_rescaled(p, wanted) and not needs_all_of_M
        side = side.in_basis(lax.stop_gradient(side.T))
        if is_diagonal:
            side = side.in_basis(matmul(side.T, jnp.linalg.eigh(finite(side.parts()[1]))[1]))
        of_data, of_other = narrow_like(side.parts(), p.H)
        data_weights, other_weight = (w / v, 1.0) if isinstance(side, UnknownsSide) else (1 / v, 1 / w)

        coupling, inflation = None, jnp.ones_like(v)
        if is_diagonal:
            sizes = pivots = data_weights * diagonal(of_data) + other_weight * diagonal(of_other)
            U = lax.rsqrt(pivots)
            if basis_is_stale:
                coupling = only_tangent(jnp.where(jnp.eye(pivots.shape[-2], dtype=bool), 0, of_data))
        else:
            M = data_weights * of_data if w.shape[-2] == 1 else _weighted_gram(_projection(side, p)[0], data_weights)
            M += other_weight * of_other
            U = inverse_root(M, jnp.zeros((M.shape[-1], 1), v.dtype))[0]
            sizes, pivots = diagonal(M), 1 / diagonal(U) ** 2
            inflation = (sizes * abs2(U).sum(-1, keepdims=True)).max(-2, keepdims=True)
        # The basis is right to a rounding of the largest entry, in the reference's arithmetic.
        is_accurate = every(sizes * (MAX_INFLATION * model.headroom) >= sizes.max(-2, keepdims=True))
        is_accurate &= side.is_accurate & (inflation <= MAX_INFLATION)

        log_sd = lax.stop_gradient(side.log_sd) + total(jnp.log(pivots)) / 2 + _change_in_noise(p, varied, model, side)
        result = cls(side, data_weights, v, U, is_diagonal, coupling, log_sd, inflation, is_accurate)
        return result._replace(is_accurate=is_accurate & result._keeps_digits(p, wanted, moving))

    @property
    def root(self) -> Array:
        """On the side of the unknowns, a factor of the posterior covariance."""
        V = narrow_like(self.side.projection()[1], self.U)
        return (V * self.U.mT if self.is_diagonal else matmul(V, self.U)) * lax.rsqrt(self.prior_weight)

    def cov(self) -> Array:
        return self._from_gram(gram(self.root), "prior_cov")

    def var(self) -> Array:
        if not self.is_diagonal:
            return self._from_gram(abs2(self.root).sum(-1, keepdims=True), "prior_var")
        squares = narrow_like(abs2(self.side.projection()[1]), self.U)
        return self._from_gram(matmul(squares, self.U**2 / self.prior_weight), "prior_var")

    def amplification(self, p: Problem, model: Whitened, noise_gain: Array) -> Array:
        if not isinstance(self.side, UnknownsSide):
            return self.side.amplification(p, model, noise_gain)
        return self.side.amplification(p, model, noise_gain, jnp.sqrt(self.var()))

    def solve(self, t: Array) -> Array:
        """M⁻¹t."""
        if not self.is_diagonal:
            return matmul(self.U, matmul(adjoint(self.U), t))
        if self.coupling is not None:
            t -= self.data_weights * matmul(self.coupling, self.U**2 * t)
        return self.U**2 * t

    def _from_gram(self, product: Array, of_prior: str) -> Array:
        if isinstance(self.side, UnknownsSide):
            return product
        return (narrow_like(getattr(self.side, of_prior), product) - product) / self.prior_weight

    def _keeps_digits(self, p: Problem, wanted: Collection[str], moving: Collection[str]) -> Array:
        """The checks of the two sides on what is wanted, for each model."""
        if not isinstance(self.side, UnknownsSide):
            if not {"cov", "var"} & set(wanted):
                return jnp.bool(True)
            return every(self.side.prior_var / self.prior_weight <= MAX_INFLATION * self.var())
        holds = every(self.var() < in_range(p)[0])
        if "factor" in wanted:
            holds &= is_regular(self.root) if moving else every(jnp.triu(self.side.root, 1) == 0)
        if "noise" in moving:
            Q = _projection(self.side, p)[0]
            if self.is_diagonal:
                leverage = matmul(abs2(Q), self.U**2)
            else:
                leverage = matmul(_pairs(Q), gram(self.U).mT.reshape(*self.U.shape[:-2], -1, 1)).real
            holds &= every(self.data_weights * leverage <= 1 - 1 / MAX_INFLATION)
        return holds


def _projection(side: Side, p: Problem) -> tuple[Array, Array]:
    return narrow_like(side.projection(), p.H)


def _pairs(Q: Array) -> Array:
    """The products of each pair of columns, (m, n²)."""
    m, n = Q.shape[-2:]
    return (jnp.conj(Q)[..., :, None] * Q[..., None, :]).reshape(*Q.shape[:-2], m, n * n)


def _weighted_gram(Q: Array, w: Array) -> Array:
    """Qᴴ diag(w) Q for all the w at once, as one product."""
    sums = matmul(_pairs(Q).mT, w.astype(Q.dtype))
    return sums.reshape(*sums.shape[:-2], Q.shape[-1], Q.shape[-1])


def _change_in_noise(p: Problem, varied: Variations, model: Whitened, side: Side) -> Array:
    """By how much log det N exceeds the reference's, less any of that which is in M."""
    if varied.row_weights.shape[-2] == 1:
        rows = total(model.noise.observed) - (0 if isinstance(side, UnknownsSide) else p.H.shape[-2])
        return -rows * jnp.log(varied.row_weights) / 2
    logs = jnp.log(jnp.where((p.noise > 0) & (p.noise < jnp.inf), p.noise, 1))
    return total(jnp.where(observed(p), logs, 0)) / 2 - model.noise.log_sd


def as_each_model(p: Problem, varied: Variations, model: Whitened) -> Whitened:
    """The reference's `model`, with what the checks need to know of each variation."""
    w, v, noise = *lax.stop_gradient((varied.row_weights, varied.prior_weight)), model.noise
    largest, smallest = in_range(p)
    lengths, spread = narrow_like((model.column_lengths, model.spread), p.H)
    lengths, spread = lengths * jnp.sqrt(w.max(-2, keepdims=True)), spread * lax.rsqrt(v)
    usable = model.usable & (v > 0) & every(jnp.maximum(lengths, spread) ** 2 < largest)
    if varied.reference.noise is not p.noise:
        holds = (p.noise > smallest) & (p.noise < largest)
        if not is_rescaled(p, ()):
            noise = noise._replace(observed=observed(p))
            holds = ~noise.observed | (holds & jnp.isfinite(p.H).all(-1, keepdims=True))
        usable &= every(holds)
    return model._replace(noise=noise, column_lengths=lengths, spread=spread, usable=usable)


def apply_varied(p: Problem, model: Whitened, varied: VariedSide, wanted: Collection[str]) -> Fitted:
    """With the data's weights w, t = Qᴴ diag(w) b, and the mean is μ + V M⁻¹t."""
    side, w, v = varied.side, varied.data_weights, varied.prior_weight
    Q, V = side.projection()
    has_one_weight = w.shape[-2] == 1
    H, noise = narrow_like((model.H, model.noise), p.H)

    def residual_at(theta: Array) -> Array:
        return noise.whiten(noise.masked(p.y - matmul(H, theta)))

    def squares(residual: Array) -> Array:
        return w * total(abs2(residual)) if has_one_weight else total(w * abs2(residual))

    t = w * model.projected(Q, p) if has_one_weight else matmul(adjoint(narrow_like(Q, p.H)), w * residual_at(p.mean))
    z = varied.solve(t)
    mean, explained = p.mean + matmul(narrow_like(V, p.H), z), total((jnp.conj(t) * z).real)
    if not isinstance(side, UnknownsSide):
        return Fitted(mean, explained / w**2, None)

    def from_residuals() -> Array:
        return v * (squares(residual_at(mean)) + total(abs2(matmul(narrow_like(side.penalty * side.T, p.H), z))))

    signal = v * squares(residual_at(p.mean))
    chi2 = least_squares_chi2(signal, v * explained, from_residuals, p, wanted, varied.inflation)
    return Fitted(mean, chi2, None, varied.inflation * jnp.sqrt(signal))


def with_few_rows(p: Problem) -> Problem:
    """Rescaled models with no data, and H reduced to at most n rows that give the same posterior covariance."""
    wide = p.in_double()
    model = load(wide.replace(noise=jnp.ones((1, 1), wide.noise.dtype)) if has_noise_level(p) else wide)
    R = narrow_like(jnp.linalg.qr(finite(model.white_H), "r"), p.H)
    noise = p.noise if has_noise_level(p) else jnp.ones_like(p.noise[..., :1, :1].real)
    blank = p.without_data().replace(H=R, noise=noise, noise_form=Form.DIAGONAL, mask=None, only_evidence=True)
    return blank.replace(y=blank.y[..., : R.shape[-2], :])
