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
import numpy as np
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    batch_of,
    diagonal,
    eigh,
    every,
    finite,
    gram,
    matmul,
    narrow_like,
    only_tangent,
    qr_triangle,
    real_type,
    row_squares,
    sum_to,
    total,
)
from ..problem import EXTRAS, Form, Problem
from ..inputs import in_range, is_regular, observed
from .observations_side import ObservationsSide
from .routines import Routines
from .sides import Fitted, Whitened, is_many, is_wide, load
from ..thresholds import MAX_INFLATION
from .unknowns_side import UnknownsSide, least_squares_chi2

Side = UnknownsSide | ObservationsSide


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
    # w is the product of two. The second is None, a mask, or weights with 0 where y is not observed.
    level: Array  # (1, 1)
    rows: Any  # (m, 1)
    prior_weight: Array  # v, (1, 1)

    @classmethod
    def of(cls, p: Problem, wanted: Collection[str]) -> "Variations":
        reference, rows = p, None
        level = prior_weight = jnp.ones((1, 1), real_type(p.H.dtype))
        if not is_rescaled(p, wanted):
            reference, rows = p.replace(H=finite(p.H), noise=_typical(p.noise, _design_batch(p)), mask=None), p.mask
            if has_noise_level(p):
                level = _weight(p.noise, reference.noise)
            else:
                rows = jnp.where(observed(p), _weight(jnp.where(observed(p), p.noise, 1), reference.noise), 0)
        elif has_noise_level(p):
            reference = p.replace(noise=_typical(p.noise, _design_batch(p, p.mask)))
            level = _weight(p.noise, reference.noise)
        if has_prior_scale(p):
            design = _design_batch(p)
            flat = sum_to(p.prior != jnp.inf, (*design, 1, 1)) == 0
            typical = _typical(p.prior, design)
            reference = reference.replace(prior=jnp.where(flat, jnp.inf, typical))
            prior_weight = _weight(jnp.where(flat, typical, p.prior), typical)
        return cls(reference, level, rows, prior_weight)

    def moving(self, p: Problem, moving: Collection[str]) -> set[str]:
        """Of the inputs that move, those that move the reference."""
        own = {name for name in ("noise", "prior") if getattr(self.reference, name) is not getattr(p, name)}
        return set(moving) - own - {"mean", "y"}


def _weight(variance: Array, typical: Array) -> Array:
    """`typical` / `variance`. Divided directly, its derivative would square a variance, and so leave the range."""
    return lax.reciprocal(variance / typical)


def _typical(variances: Array, design: tuple[int, ...]) -> Array:
    """The power of 16 nearest to their geometric mean over each design. One odd model then seldom changes it."""
    variances, shape = lax.stop_gradient(variances), (*design, *variances.shape[-2:])
    counts = (variances > 0) & (variances < jnp.inf)
    logs = sum_to(jnp.where(counts, jnp.log2(jnp.where(counts, variances, 1)), 0), shape)
    return jnp.exp2(4 * jnp.round(logs / (4 * jnp.maximum(sum_to(counts, shape), 1).astype(logs.dtype))))


class VariedSide(NamedTuple):
    """M = (U Uᴴ)⁻¹ for each model, in the precision of the inputs. U is lower triangular, or only its diagonal."""

    side: Any  # the reference's
    data_weights: Array  # of the data's part of M, apart from each row's own
    rows: Any  # those
    prior_weight: Array
    U: Array
    is_diagonal: bool
    axes: Any  # the eigenvectors that turned the reference's triangular basis into that of `side`, or None
    triangular_V: Array  # V before that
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
        routines: Routines,
    ) -> "VariedSide":
        w, v, basis_is_stale = varied.level, varied.prior_weight, bool(varied.moving(p, moving))
        # Derivatives hold the reference's basis fixed, so M gains tangents off its diagonal. `coupling` adds their
        # effect to the mean. The covariance needs the whole matrix.
        needs_all_of_M = "factor" in wanted or (basis_is_stale and {"cov", "var"} & set(wanted))
        is_diagonal = is_rescaled(p, wanted) and not needs_all_of_M
        side = side.in_basis(lax.stop_gradient(side.T))
        axes, triangular_V = None, side.projection()[1]
        if is_diagonal:
            axes = eigh(finite(side.parts()[1]))[1]
            side = side.in_basis(matmul(side.T, axes))
        of_data, of_other = narrow_like(side.parts(), p.H)
        data_weights, other_weight = (w / v, 1.0) if isinstance(side, UnknownsSide) else (1 / v, 1 / w)

        coupling, inflation = None, jnp.ones_like(v)
        if is_diagonal:
            sizes = pivots = data_weights * diagonal(of_data) + other_weight * diagonal(of_other)
            U = lax.rsqrt(pivots)
            if basis_is_stale:
                coupling = only_tangent(jnp.where(jnp.eye(pivots.shape[-2], dtype=bool), 0, of_data))
        else:
            if varied.rows is not None:
                of_data = _weighted_gram(_projection(side, p)[0], varied.rows, routines)
            M = data_weights * of_data + other_weight * of_other
            U = routines.inverse_root(M)
            sizes, pivots = diagonal(M), 1 / diagonal(U) ** 2
            inflation = (sizes * row_squares(U)).max(-2, keepdims=True)
        # The basis is right to a rounding of the largest entry, in the reference's arithmetic.
        is_accurate = every(sizes * (MAX_INFLATION * model.headroom) >= sizes.max(-2, keepdims=True))
        is_accurate &= side.is_accurate & (inflation <= MAX_INFLATION)
        if moving:  # the derivatives hold products of up to four weights
            is_accurate &= jnp.maximum(jnp.abs(jnp.log(w)), jnp.abs(jnp.log(v))) <= -np.log(p.limits.tiny) / 4

        log_sd = lax.stop_gradient(side.log_sd) + total(jnp.log(pivots)) / 2 + _change_in_noise(p, varied, model, side)
        result = cls(
            side,
            data_weights,
            varied.rows,
            v,
            U,
            is_diagonal,
            axes,
            triangular_V,
            coupling,
            log_sd,
            inflation,
            is_accurate,
        )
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
            return self._from_gram(row_squares(self.root), "prior_var")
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

    def shift(self, z: Array) -> Array:
        """Vz. For a hard H, eigenvectors mix long columns of V into short ones, and their sum would cancel."""
        V, triangular_V, axes = narrow_like((self.side.projection()[1], self.triangular_V, self.axes), z)
        if axes is None or not isinstance(self.side, UnknownsSide):
            return matmul(V, z)
        is_hard = row_squares(self.side.A.mT) * row_squares(self.side.T) > MAX_INFLATION
        return lax.cond(is_hard.any(), lambda: matmul(triangular_V, matmul(axes, z)), lambda: matmul(V, z))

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
        if moving:  # as in `leaves_residuals`
            Q = _projection(self.side, p)[0]
            if self.is_diagonal:
                leverage = matmul(abs2(Q), self.U**2)
            else:
                leverage = matmul(_pairs(Q), gram(self.U).mT.reshape(*self.U.shape[:-2], -1, 1)).real
            weights = self.data_weights if self.rows is None else self.data_weights * self.rows
            holds &= every(weights * leverage <= 1 - 1 / MAX_INFLATION)
        return holds


def _projection(side: Side, p: Problem) -> tuple[Array, Array]:
    return narrow_like(side.projection(), p.H)


def _pairs(Q: Array) -> Array:
    """The products of each pair of columns, (m, n²)."""
    m, n = Q.shape[-2:]
    return (jnp.conj(Q)[..., :, None] * Q[..., None, :]).reshape(*Q.shape[:-2], m, n * n)


def _weighted_gram(Q: Array, rows: Array, routines: Routines) -> Array:
    """Qᴴ diag(rows) Q for all the problems at once, as one product for the lower triangles."""
    n = Q.shape[-1]
    i, j = np.tril_indices(n)
    sums = routines.weighted_sums((jnp.conj(Q[..., i]) * Q[..., j]).mT, rows)[..., 0]
    place = np.empty((n, n), np.int32)
    place[i, j] = place[j, i] = range(len(i))
    return jnp.where(np.tri(n, dtype=bool), sums[..., place], jnp.conj(sums[..., place]))


def _change_in_noise(p: Problem, varied: Variations, model: Whitened, side: Side) -> Array:
    """Each model's log det N, less the reference's. On the side of the observations det M already holds the level."""
    if varied.rows is None:
        rows = model.rows - (0 if isinstance(side, UnknownsSide) else p.H.shape[-2])
        return -rows * jnp.log(varied.level) / 2
    if has_noise_level(p):
        return model.rows * jnp.log(p.noise) / 2 - model.noise.log_sd
    logs = jnp.log(jnp.where((p.noise > 0) & (p.noise < jnp.inf), p.noise, 1))
    return total(jnp.where(observed(p), logs, 0)) / 2 - model.noise.log_sd


def as_each_model(p: Problem, varied: Variations, model: Whitened, routines: Routines) -> Whitened:
    """The reference's `model`, with what the checks and the evidence need to know of each variation."""
    w, rows, v = lax.stop_gradient((varied.level, varied.rows, varied.prior_weight))
    largest, smallest = in_range(p)
    lengths, spread = narrow_like((model.column_lengths, model.spread), p.H)
    heaviest = w if rows is None or has_noise_level(p) else rows.max(-2, keepdims=True)
    lengths, spread = lengths * jnp.sqrt(heaviest), spread * lax.rsqrt(v)
    usable, count = model.usable & (v > 0) & every(jnp.maximum(lengths, spread) ** 2 < largest), model.rows
    if varied.reference.noise is not p.noise:
        holds = (p.noise > smallest) & (p.noise < largest)
        usable &= every(holds if has_noise_level(p) else holds | ~observed(p))
    if rows is not None:
        is_invalid = ~jnp.isfinite(p.H).all(-1, keepdims=True)
        terms = jnp.concatenate([jnp.ones_like(is_invalid), is_invalid], -1).mT.astype(w.dtype)
        count, invalid = jnp.split(routines.weighted_sums(terms, p.mask if has_noise_level(p) else observed(p)), 2, -2)
        usable &= invalid == 0
    return model._replace(rows=count, column_lengths=lengths, spread=spread, usable=usable)


def apply_varied(
    p: Problem, model: Whitened, varied: VariedSide, wanted: Collection[str], routines: Routines
) -> Fitted:
    """With the data's weights w, t = Qᴴ diag(w) b, and the mean is μ + V M⁻¹t."""
    side, w, v = varied.side, varied.data_weights, varied.prior_weight
    noise, shared = narrow_like(model.noise, p.H), model.for_products(side.projection()[0], p)

    def misfit(theta: Array) -> Array:
        if noise.factor is not None:
            return w * total(abs2(noise.whiten(noise.masked(p.y - matmul(shared.H, theta)))))
        return w * routines.misfit(shared, theta, p.y, varied.rows)

    products = routines.products(shared, p.mean, p.y, varied.rows)
    t, signal = w * products.result, w * products.signal if noise.factor is None else misfit(p.mean)
    z = varied.solve(t)
    mean, explained = p.mean + varied.shift(z), total((jnp.conj(t) * z).real)
    if not isinstance(side, UnknownsSide):
        return Fitted(mean, explained / w**2, None)

    def from_residuals() -> Array:
        return v * (misfit(mean) + total(abs2(matmul(narrow_like(side.penalty * side.T, p.H), z))))

    chi2 = least_squares_chi2(v * signal, v * explained, from_residuals, p, wanted, varied.inflation)
    return Fitted(mean, chi2, None, error=varied.inflation * jnp.sqrt(v * signal))


def with_few_rows(p: Problem) -> Problem:
    """Rescaled models with no data, and H reduced to at most n rows that give the same posterior covariance."""
    wide = p.in_double()
    model = load(wide.replace(noise=jnp.ones((1, 1), wide.noise.dtype)) if has_noise_level(p) else wide)
    R = narrow_like(qr_triangle(finite(model.white_H)), p.H)
    noise = p.noise if has_noise_level(p) else jnp.ones_like(p.noise[..., :1, :1].real)
    blank = p.without_data().replace(H=R, noise=noise, noise_form=Form.DIAGONAL, mask=None, only_evidence=True)
    return blank.replace(y=blank.y[..., : R.shape[-2], :])
