"""Models that share H, as variations of one *reference*: each weights its rows by w, and its prior by v."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import every, finite, narrow_like, real_type, sum_to, total
from ..inputs import in_range, observed
from ..job import Sharing, design_batch, guesses_scale, has_noise_level, has_prior_scale
from ..model import Whitened
from ..problem import Problem
from ..thresholds import AGREEMENT_ROUNDINGS
from .form import Request
from .routines import Routines


class Variations(NamedTuple):
    reference: Problem
    # w is the product of two. The second is None, a mask, or weights with 0 where y is not observed.
    level: Array  # (1, 1)
    rows: Any  # (m, 1)
    prior_weight: Array  # v, (1, 1)

    @classmethod
    def of(cls, p: Problem, sharing: Sharing) -> "Variations":
        reference, rows, design = p, None, design_batch(p, sharing)
        level = prior_weight = jnp.ones((1, 1), real_type(p.H.dtype))
        if sharing == Sharing.WEIGHTED:
            reference, rows = p.replace(H=finite(p.H), noise=_typical(p.noise, design), mask=None), p.mask
            if has_noise_level(p):
                level = _weight(p.noise, reference.noise)
            else:
                rows = jnp.where(observed(p), _weight(jnp.where(observed(p), p.noise, 1), reference.noise), 0)
        elif has_noise_level(p):
            reference = p.replace(noise=_typical(p.noise, design))
            level = _weight(p.noise, reference.noise)
        if has_prior_scale(p):
            flat, typical = sum_to(p.prior != jnp.inf, (*design, 1, 1)) == 0, _typical(p.prior, design)
            reference = reference.replace(prior=jnp.where(flat, jnp.inf, typical))
            prior_weight = _weight(jnp.where(flat, typical, p.prior), typical)
        elif guesses_scale(p):
            scale = _largest(jnp.where(p.prior < jnp.inf, p.prior, 0))
            pattern, typical = p.prior / scale, _typical(scale, design)
            common = _first(pattern, design)
            fits = (pattern == common) | (jnp.abs(pattern / common - 1) <= AGREEMENT_ROUNDINGS * p.input_roundoff)
            reference = reference.replace(prior=typical * common)
            prior_weight = jnp.where(every(fits), _weight(scale, typical), jnp.nan)
        return cls(reference, level, rows, prior_weight)

    def moves_reference(self, p: Problem, request: Request) -> set[str]:
        """Of the inputs that move, those that the reference depends on."""
        own = {name for name in ("noise", "prior") if getattr(self.reference, name) is not getattr(p, name)}
        return set(request.moving) - own - {"mean", "y"}

    def request_of_reference(self, p: Problem, request: Request) -> Request:
        """What is wanted of each model is judged for that model. The reference need only give a basis."""
        moving = self.moves_reference(p, request) | {"y"} if request.moving else ()
        return request._replace(wanted={"factor", "cov"} & set(request.wanted), moving=moving, for_design=True)

    def each_model(self, p: Problem, model: Whitened, routines: Routines) -> Whitened:
        """The reference's `model`, with what the bound and the evidence need to know of each variation."""
        w, rows, v = lax.stop_gradient((self.level, self.rows, self.prior_weight))
        largest, smallest = in_range(p)
        lengths, spread = narrow_like((model.column_lengths, model.spread), p.H)
        heaviest = w if rows is None or has_noise_level(p) else rows.max(-2, keepdims=True)
        usable = model.usable & (v > 0) & (_largest(lengths) ** 2 * heaviest < largest)
        usable &= _largest(spread) ** 2 / v < largest
        if self.reference.noise is not p.noise:
            holds = (p.noise > smallest) & (p.noise < largest)
            usable &= every(holds if has_noise_level(p) else holds | ~observed(p))
        count = model.rows
        if rows is not None:
            is_invalid = ~jnp.isfinite(p.H).all(-1, keepdims=True)
            terms = jnp.concatenate([jnp.ones_like(is_invalid), is_invalid], -1).mT.astype(w.dtype)
            sums = routines.weighted_sums(terms, p.mask if has_noise_level(p) else observed(p))
            count, usable = sums[..., :1, :], usable & (sums[..., 1:, :] == 0)
        lengths, spread = lengths * jnp.sqrt(heaviest), spread * lax.rsqrt(v)
        return model._replace(rows=count, column_lengths=lengths, spread=spread, usable=usable)

    def change_in_log_sd(self, p: Problem, model: Whitened) -> Array:
        """Each model's log det N, less the reference's."""
        if self.rows is None:
            return -model.rows * jnp.log(self.level) / 2
        if has_noise_level(p):
            return model.rows * jnp.log(p.noise) / 2 - model.noise.log_sd
        logs = jnp.log(jnp.where((p.noise > 0) & (p.noise < jnp.inf), p.noise, 1))
        return total(jnp.where(observed(p), logs, 0)) / 2 - model.noise.log_sd


def _largest(column: Array) -> Array:
    return column.max(-2, keepdims=True)


def _first(a: Array, design: tuple[int, ...]) -> Array:
    """That of each design's first model. As a sum, it gathers no sharded batch."""
    indices = jnp.indices(a.shape, sparse=True)
    steps = sum(index for index, size in zip(indices, design, strict=False) if size == 1)
    return sum_to(jnp.where(steps == 0, a, 0), (*design, *a.shape[-2:]))


def _weight(variance: Array, typical: Array) -> Array:
    """`typical` / `variance`. Divided directly, its derivative would square a variance, and so leave the range."""
    return lax.reciprocal(variance / typical)


def _typical(variances: Array, design: tuple[int, ...]) -> Array:
    """The power of 16 nearest to their geometric mean over each design. One odd model then seldom changes it."""
    variances, shape = lax.stop_gradient(variances), (*design, *variances.shape[-2:])
    counts = (variances > 0) & (variances < jnp.inf)
    logs = sum_to(jnp.where(counts, jnp.log2(jnp.where(counts, variances, 1)), 0), shape)
    return jnp.exp2(4 * jnp.round(logs / (4 * jnp.maximum(sum_to(counts, shape), 1).astype(logs.dtype))))
