"""One step's inputs, checked, and in the form that the recursion takes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    cholesky,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    hermitian,
    matmul,
    norms,
    ratio_or_zero,
    roundoff,
    solve_lower,
)
from ..._solver import MAX_SD_CHANGE, RANK_ROUNDINGS, Status, first_fault, is_symmetric
from ..problem import Series
from .rotation import Columns, lower_factor
from .thresholds import FEW_ROUNDINGS, FLAT_ROUNDINGS


class Rows(NamedTuple):
    """Observations with independent noises. Those of a dense noise are each less their regression on the earlier."""

    observed: Array  # (m, 1)
    sd: Array  # (m, 1)
    whitener: Any  # (m, m), unit lower triangular, or None if the noise is diagonal
    H: Array  # (m, n), 0 where a row is not observed
    H_size: Array  # the size of the terms in each entry
    H_correlated: Array  # H before the regression
    H_rounded: Array  # the size of the caller's entries, but for ±1, which is taken to be meant
    has_exact: Array  # (1, 1)
    fault: Array


class Spread(NamedTuple):
    """The prior's covariance, or the process noise's."""

    factor: Array  # (n, n), lower triangular
    unresolved: Array  # (n, 1), see `_unresolved`
    # Whether exact rows must heed that too. They take the matrix for singular if each state has one shock, as in an
    # ARMA model, or in float64, which hides only standard deviations under 1e-7 of the shocks'.
    is_doubtful: Array
    fault: Array
    added: Any = None  # (n, 1), the variances that made a process noise semidefinite


def zero_tolerance(s: Series) -> float:
    """The share of its terms that rounded inputs leave of a zero, with room for the arithmetic's residue to grow."""
    return RANK_ROUNDINGS * s.input_roundoff + roundoff(s.y.dtype) ** (2 / 3)


def faint_tolerance(s: Series) -> float:
    """The share of its terms that a row must have in a flat column, to determine it."""
    return FLAT_ROUNDINGS * s.input_roundoff + roundoff(s.y.dtype) ** (2 / 3)


def fits(s: Series, a: Array) -> Array:
    """Whether `a` is within the inputs' range. An argument beyond it has arrived at its end."""
    return every(jnp.abs(a) < s.limits.max / 2)


def observed_rows(s: Series, t: Any) -> Rows:
    R = s.at("noise", t)
    variances = diagonal(R) if s.options.dense_noise else R
    observed = variances != jnp.inf if s.mask is None else (variances != jnp.inf) & s.at("mask", t)
    # A constant noise tells from the start that exact rows will come.
    has_exact = ~every((variances != 0) | (~observed & (s.noise.shape[-2] != 1)))
    variances = jnp.where(observed, variances, 1)
    if s.options.dense_noise:
        whitener, sd, valid = _regress_noises(s, jnp.where(observed & observed.mT, R, eye_like(R)))
    else:
        whitener, sd, valid = None, jnp.sqrt(variances), every(variances >= 0)
    given = jnp.where(observed, s.at("H", t), 0)
    fault = first_fault(
        (~valid, Status.INVALID_NOISE),
        (~every(jnp.isfinite(given)), Status.INVALID_H),
        (~fits(s, variances) | ~fits(s, given), Status.OVERFLOW),
        (~every((variances == 0) | (variances > s.limits.tiny)), Status.UNDERFLOW),
    )
    rounded = jnp.where(jnp.abs(given) == 1, 0, jnp.abs(given))
    return Rows(observed, sd, whitener, *decorrelated(whitener, given), given, rounded, has_exact, fault)


def decorrelated(whitener: Any, a: Array) -> tuple[Array, Array]:
    """Each row of `a` less its regression on the earlier ones, and the size of the terms in that."""
    if whitener is None:
        return a, jnp.abs(a)
    return matmul(whitener, a), matmul(jnp.abs(whitener), jnp.abs(a))


def prior_flags(s: Series, count: int) -> Array:
    """Those of the first `count` columns, (1, count)."""
    flags = s.at("flat").mT[..., :count]
    return jnp.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, count - flags.shape[-1])])


def prior_flat_columns(s: Series) -> Columns:
    """(n, n), with zeros in the place of the finite ones."""
    F, flags = s.at("prior")[..., : s.n], prior_flags(s, s.n)
    F = jnp.pad(F, [(0, 0)] * (F.ndim - 1) + [(0, s.n - F.shape[-1])])
    return Columns(jnp.where(flags != 0, F, 0), flags)


def prior_spread(s: Series) -> Spread:
    """Of the finite columns."""
    F = s.at("prior")
    return _of_factor(s, F * (prior_flags(s, F.shape[-1]) == 0), s.options.dense_prior, Status.INVALID_PRIOR)


def process_spread(s: Series, t: Any) -> Spread:
    Q = s.at("process", t)
    if s.options.factored_process:
        spread = _of_factor(s, Q, s.options.dense_process, Status.INVALID_PROCESS_NOISE)
        return spread._replace(added=None if s.added is None else s.at("added", t))
    valid = every((Q >= 0) & (jnp.inf > Q))
    fault = first_fault((~valid, Status.INVALID_PROCESS_NOISE), (~fits(s, Q), Status.OVERFLOW))
    return Spread(diagonal_matrix(jnp.sqrt(Q)), jnp.zeros_like(Q), jnp.zeros_like(valid), fault)


def _of_factor(s: Series, F: Array, was_dense: bool, invalid: Status) -> Spread:
    L, variances = lower_factor(F, zero_tolerance(s)), norms(F) ** 2
    fault = first_fault((~every(jnp.isfinite(F)), invalid), (~fits(s, variances), Status.OVERFLOW))
    unresolved = _unresolved(s, L, variances) if was_dense else jnp.zeros_like(variances)
    has_one_shock_each = every((L**2).max(-1, keepdims=True) >= (1 - FEW_ROUNDINGS * s.input_roundoff) * variances)
    return Spread(L, unresolved, s.options.single & ~every(unresolved == 0) & ~has_one_shock_each, fault)


def _unresolved(s: Series, L: Array, variances: Array) -> Array:
    """A deviation that the rounding of the matrix L Lᵀ may hide, or 0 if every pivot keeps a digit.

    Its signs make its whitened form grow, as in an estimate of the condition number. It then points where the matrix
    is nearest to singular, which no one pivot need show.
    """
    rounding = jnp.sqrt(RANK_ROUNDINGS * s.input_roundoff * variances)

    def substitute(explained: Array, i: Array) -> tuple[Array, tuple[Array, Array]]:
        column = lax.dynamic_slice_in_dim(L, i, 1, -1)
        pivot, size, so_far = (lax.dynamic_slice_in_dim(a, i, 1, -2) for a in (column, rounding, explained))
        deviation = jnp.where(so_far > 0, -size, size)
        left = deviation - so_far
        return explained + column * ratio_or_zero(left, pivot), (deviation, left**2 <= MAX_SD_CHANGE * pivot**2)

    deviation, has_digit = lax.scan(substitute, jnp.zeros_like(rounding), jnp.arange(s.n))[1]
    return jnp.where(has_digit.all(0), 0, jnp.moveaxis(deviation[..., 0], 0, -2))


def _regress_noises(s: Series, R: Array) -> tuple[Array, Array, Array]:
    """W and sd with W R Wᵀ = diag(sd²), and whether R is definite, but for exact rows, which are zero throughout."""
    exact = diagonal(R) == 0
    definite = hermitian(R) + diagonal_matrix(exact)
    N = cholesky(definite)
    null_pivot = RANK_ROUNDINGS * (4 + s.m) * s.input_roundoff  # as for one problem
    valid = is_symmetric(R) & every(diagonal(N) ** 2 > null_pivot * diagonal(definite))
    return solve_lower(N / diagonal(N).mT, eye_like(N)), jnp.where(exact, 0, diagonal(N)), valid
