"""The load stage, which every path shares: drop what is masked, set flat coordinates apart, and factor the noise."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import (
    SMALL,
    abs2,
    cholesky,
    diagonal,
    every,
    eye_like,
    finite,
    hermitian,
    lower_in_value,
    solve_adjoint,
    solve_lower,
    total,
)
from .problem import Form, Problem
from .thresholds import MAX_ASYMMETRY, RANGE_MARGIN, RANK_ROUNDINGS, REGULAR_PIVOT


def observed(p: Problem) -> Array:
    """Where y counts, (m, 1): under no mask, and with a noise variance that is not infinite."""
    variance = p.noise if p.noise_form == Form.DIAGONAL else diagonal(p.noise)
    finite_noise = (variance != jnp.inf) & jnp.ones((p.H.shape[-2], 1), bool)
    return finite_noise if p.mask is None else finite_noise & p.mask


def observed_noise(p: Problem) -> Array:
    """The noise, (m, 1) or (m, m), with variance 1 and no correlation where y is not observed."""
    rows = observed(p)
    if p.noise_form == Form.DIAGONAL:
        return jnp.where(rows, p.noise, 1)
    return jnp.where(rows & rows.mT, p.noise, eye_like(p.noise))


def split_flat(cov: Array, form: Form, k: int) -> tuple[Array, Array]:
    """Which of k coordinates have an infinite variance, (k, 1), and `cov` with variance 1 on those."""
    if form == Form.FACTOR:
        return jnp.zeros((k, 1), bool), cov
    if form == Form.DIAGONAL:
        flat = (cov == jnp.inf) & jnp.ones((k, 1), bool)
        return flat, jnp.where(flat, 1, cov)
    if k <= SMALL:  # XLA would fuse a short diagonal into each reader of the matrix, and slow them all
        flat = ((cov == jnp.inf) & jnp.eye(k, dtype=bool)).any(-1, keepdims=True)
    else:
        flat = diagonal(cov) == jnp.inf
    return flat, jnp.where(flat | flat.mT, eye_like(cov), cov)


def split_prior(p: Problem) -> tuple[Array, Array]:
    """`split_flat` of the prior."""
    flat, prior = split_flat(p.prior, p.prior_form, p.H.shape[-1])
    return flat, lower_in_value(prior) if p.prior_form == Form.TRIANGULAR else prior


def flat_slopes(cov: Array, form: Form) -> Array:
    """S, (k, k): flat coordinate j moves each other one i by S_ij times as much. Only a triangular factor has slopes.

    They stand in the flat columns. If all are 0, the flat directions are coordinates, and are taken to stay so.
    """
    if form != Form.TRIANGULAR:
        return jnp.zeros((cov.shape[-2],) * 2, cov.dtype)
    flat = split_flat(cov, form, cov.shape[-1])[0]
    S = lower_in_value(jnp.where(flat.mT & ~flat, cov, 0))
    return jnp.where(every(S == 0), 0, S)


def is_slanted(p: Problem) -> Array:
    """Whether a flat direction of the prior is no coordinate. Only the careful path takes such a prior."""
    return ~every(flat_slopes(p.prior, p.prior_form) == 0) if p.prior_form == Form.TRIANGULAR else jnp.bool(False)


def is_symmetric(C: Array) -> Array:
    sd = jnp.sqrt(diagonal(C))
    return every(jnp.abs(C - jnp.conj(C.mT)) <= MAX_ASYMMETRY * sd * sd.mT)


def in_range(p: Problem) -> tuple[float, float]:
    """Between what a variance is safe from overflow and underflow in all that follows."""
    return float(p.limits.max) / RANGE_MARGIN, float(p.limits.tiny) * RANGE_MARGIN


def null_pivot(k: int, p: Problem) -> float:
    """Rounding the entries of a singular k x k matrix leaves a pivot of up to about this share of its variance."""
    return RANK_ROUNDINGS * (4 + k) * p.input_roundoff


def is_regular(F: Array, share: float = REGULAR_PIVOT) -> Array:
    """Whether each pivot of a lower triangular factor is over `share` of the largest variance.

    Beside its own variance is not enough: a coordinate whose variance dies away still has tangents of ordinary size.
    """
    return every(diagonal(abs2(F)) > share * abs2(F).sum(-1, keepdims=True).max(-2, keepdims=True))


class Noise(NamedTuple):
    """The noise as R = N Nᴴ over the rows that are observed. N⁻¹ whitens it."""

    observed: Array  # (m, 1)
    sd: Array  # (m, 1), 1 where y is not observed
    factor: Any  # N, (m, m), or None if it is diag(sd)
    valid: Array  # (1, 1), whether R is a covariance, and definite if it is dense

    @classmethod
    def of(cls, p: Problem) -> "Noise":
        R = observed_noise(p)
        if p.noise_form == Form.DIAGONAL:
            return cls(observed(p), jnp.sqrt(R), None, every(R >= 0))
        N = cholesky(hermitian(R))
        valid = is_symmetric(R) & every(diagonal(N) ** 2 > null_pivot(R.shape[-1], p) * diagonal(R))
        return cls(observed(p), jnp.sqrt(diagonal(R)), jnp.where(valid, N, eye_like(N)), valid)

    @property
    def log_sd(self) -> Array:
        """log det N."""
        return total(jnp.log(self.sd if self.factor is None else diagonal(self.factor)))

    def masked(self, a: Array) -> Array:
        """`a` with 0 in the rows that are not observed."""
        return jnp.where(self.observed, a, 0)

    def whiten(self, a: Array) -> Array:
        """N⁻¹ a, for an `a` that is masked."""
        return a * (1 / self.sd) if self.factor is None else solve_lower(self.factor, a)

    def unwhiten(self, a: Array) -> Array:
        """N⁻ᴴ a: from what responds to whitened rows, what responds to the rows as they were given."""
        return a * (1 / self.sd) if self.factor is None else solve_adjoint(self.factor, a)

    def precision(self) -> Array:
        """The diagonal of R⁻¹, (m, 1)."""
        if self.factor is None:
            return self.masked(1 / self.sd**2)
        return self.masked(abs2(self.whiten(eye_like(self.factor))).sum(-2)[..., None])


def with_white_noise(p: Problem, noise: Noise) -> Problem:
    """`p` with its dense `noise` whitened, which raises the log evidence by 2κ log det N.

    Bad values are kept out of the arithmetic and put back last, so that they fail their own
    problem and reach no gradient.
    """

    def whiten(a: Array) -> Array:
        return jnp.where(jnp.isfinite(a), noise.whiten(noise.masked(finite(a))), jnp.nan)

    unit = jnp.where(noise.valid, 1, jnp.nan).astype(noise.sd.dtype)
    return p.replace(H=whiten(p.H), y=whiten(p.y), noise=unit, mask=noise.observed, noise_form=Form.DIAGONAL)
