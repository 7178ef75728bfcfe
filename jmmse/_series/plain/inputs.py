"""One step's inputs, checked, and in the form that the recursion takes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._base import (
    cholesky,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    hermitian,
    matmul,
    norms,
    roundoff,
    solve_lower,
)
from ..._solver import RANK_ROUNDINGS, Status, first_fault, is_symmetric
from ..problem import Series
from .rotation import Columns, lower_factor
from .thresholds import FLAT_ROUNDINGS, PIVOT_ROUNDINGS


class Rows(NamedTuple):
    """Observations with independent noises. Those of a dense noise are each less their regression on the earlier."""

    observed: Array  # (m, 1)
    sd: Array  # (m, 1)
    whitener: Any  # (m, m), unit lower triangular, or None if the noise is diagonal
    H: Array  # (m, n), 0 where a row is not observed
    H_size: Array  # the size of the terms in each entry
    H_rounded: Array  # the size of the caller's entries, but for ±1, which is taken to be meant
    has_exact: Array  # (1, 1)
    fault: Array


class Spread(NamedTuple):
    """The prior's covariance, or the process noise's."""

    factor: Array  # (n, n), lower triangular
    unresolved: Array  # (n, 1), a variance that the rounding of a dense matrix may hide
    fault: Array
    added: Any = None  # (n, 1), the variances that made a process noise semidefinite


def zero_tolerance(s: Series) -> float:
    """The share of its terms under which a sum is zero. The arithmetic's residue can grow, so it gets more room."""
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
    return Rows(observed, sd, whitener, *decorrelated(whitener, given), rounded, has_exact, fault)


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
    return Spread(diagonal_matrix(jnp.sqrt(Q)), jnp.zeros_like(Q), fault)


def _of_factor(s: Series, F: Array, was_dense: bool, invalid: Status) -> Spread:
    L, variances, u = lower_factor(F, zero_tolerance(s)), norms(F) ** 2, s.input_roundoff
    unresolved = jnp.where(was_dense & (diagonal(L) ** 2 < PIVOT_ROUNDINGS * u * variances), u * variances, 0)
    return Spread(
        L, unresolved, first_fault((~every(jnp.isfinite(F)), invalid), (~fits(s, variances), Status.OVERFLOW))
    )


def _regress_noises(s: Series, R: Array) -> tuple[Array, Array, Array]:
    """W and sd with W R Wᵀ = diag(sd²), and whether R is definite, but for exact rows, which are zero throughout."""
    exact = diagonal(R) == 0
    definite = hermitian(R) + diagonal_matrix(exact)
    N = cholesky(definite)
    null_pivot = RANK_ROUNDINGS * (4 + s.m) * s.input_roundoff  # as for one problem
    valid = is_symmetric(R) & every(diagonal(N) ** 2 > null_pivot * diagonal(definite))
    return solve_lower(N / diagonal(N).mT, eye_like(N)), jnp.where(exact, 0, diagonal(N)), valid
