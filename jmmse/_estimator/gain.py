"""The gain and the error covariance of a model, on whichever side is the smaller.

Arrays have two event axes, as in the solver. The problems here have a prior mean of 0 and no data.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    abs2,
    adjoint,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    finite,
    gram,
    matmul,
    over_batch,
    roundoff,
    solve_adjoint,
    solve_lower,
    with_rank,
)
from .._covariance import Cholesky, Covariance, Dense, Diagonal
from .._gaussian import map_finite
from .._solver import Form, Problem, Solution, Status, first_fault, observed, solve

# One side counts as the long one if it is over this size and this many times the other.
LONG = 128
ASPECT = 4


class ErrorCov(NamedTuple):
    """The covariance of the coordinates `top`, and for any others what it takes to build the rest of it."""

    core: Array  # (t, t)
    top: Any = None  # (t, 1), or None for all n coordinates in order
    prior: Any = None  # (n, 1): the others have covariance diag(prior) - V Vᴴ
    V: Any = None  # (n, m)

    def variances(self) -> Array:
        """(n, 1)."""
        if self.top is None:
            return diagonal(self.core)
        return _put_rows(self.prior - abs2(self.V).sum(-1, keepdims=True), self.top, diagonal(self.core))

    def matrix(self, gain: Array, H: Array) -> Array:
        """(n, n)."""
        if self.top is None:
            return self.core
        across = -matmul(_rows(gain, self.top), H * self.prior.mT)
        top_rows = _put_rows(across.mT, self.top, self.core.mT).mT
        others = _put_rows(diagonal_matrix(self.prior) - gram(self.V), self.top, top_rows)
        return _put_rows(others.mT, self.top, jnp.conj(top_rows)).mT


class Factored(NamedTuple):
    gain: Array  # (n, m)
    error: ErrorCov
    log_peak: Array  # (1, 1), the log evidence of the likeliest y
    status: Array  # (1, 1)


def factor_model(p: Problem, implementation: str | None) -> Factored:
    """All that the model says before there are data. A failed model's results are finite and mean nothing."""
    m, n = p.H.shape[-2:]
    is_wide = p.prior_form == Form.DIAGONAL and m > 0 and n > max(LONG // ASPECT, ASPECT * m)
    return (_wide if is_wide else _narrow)(p, implementation)


def used_parts(p: Problem) -> tuple[Array, Covariance]:
    """H and the noise, with a zero row and a variance of 1 for each observation that is missing."""
    seen = observed(p)
    if p.noise_form == Form.DIAGONAL:
        return jnp.where(seen, p.H, 0), Diagonal._from_fields(jnp.where(seen, p.noise, 1)[..., 0])
    return jnp.where(seen, p.H, 0), Dense._from_fields(jnp.where(seen & seen.mT, p.noise, eye_like(p.noise)))


def _narrow(p: Problem, implementation: str | None) -> Factored:
    """The estimate is linear in y, so the gain is its Jacobian: by columns, or by rows if those are far fewer."""
    (m, n), dtype, batch = p.H.shape[-2:], p.H.dtype, p.model_batch

    def given(y: Array) -> Solution:
        return solve(p.replace(mean=jnp.zeros((n, 1), dtype), y=y), implementation)

    if m <= max(LONG, ASPECT * n):
        each = given(jnp.eye(m + 1, m, dtype=dtype).reshape(m + 1, *[1] * len(batch), m, 1))
        gain, at_zero = jnp.moveaxis(each.mean[:m, ..., 0], 0, -1), jax.tree.map(lambda a: a[-1], each)
        status = each.status.max(0)
    else:
        y = jnp.zeros_like(p.H, shape=(*batch, m, 1))
        _, pull_back, at_zero = jax.vjp(lambda y: ((s := given(y)).mean, s), y, has_aux=True)
        (rows,) = jax.vmap(lambda e: pull_back(jnp.where(at_zero.status == 0, e, 0)))(
            jnp.eye(n, dtype=dtype)[..., None]
        )
        gain, status = jnp.moveaxis(rows[..., 0], 0, -2), at_zero.status
    return Factored(finite(gain), ErrorCov(finite(at_zero.cov)), finite(at_zero.log_evidence), status)


def _wide(p: Problem, implementation: str | None) -> Factored:
    """Work with S = HPHᴴ + R = LLᴴ, which is m x m: K = PHᴴS⁻¹, and C = P - VVᴴ with V = PHᴴL⁻ᴴ.

    These cancel on a coordinate that the data pin down. The shares of their variances that the
    coordinates lose add up to at most m, so fewer than 2m lose over half, and those are solved for
    in a small problem of their own.
    """
    (m, n), (H, noise) = p.H.shape[-2:], used_parts(p)
    variances = jnp.broadcast_to(p.prior, (*p.prior.shape[:-2], n, 1))
    invalid = first_fault((~every(variances >= 0), Status.INVALID_PRIOR), (~every(jnp.isfinite(H)), Status.INVALID_H))
    H, variances = finite(H), jnp.where(variances >= 0, variances, 0)
    prior = _with_stand_ins(variances, H, noise)

    zero = jnp.zeros((m, 1), H.dtype)
    L = map_finite(zero, Diagonal._from_fields(prior[..., 0]), H, noise, implementation).factor
    L = jnp.where(every(jnp.isfinite(L) & (diagonal(L) > 0)), L, eye_like(L))
    V = prior * adjoint(solve_lower(L, H))
    gain = adjoint(solve_adjoint(L, adjoint(V)))

    loss = jnp.where(prior > 0, abs2(V).sum(-1, keepdims=True) / prior, 0)
    loss = lax.stop_gradient(jnp.where(variances == jnp.inf, jnp.inf, loss))
    top = lax.top_k(loss[..., 0], 2 * m)[1][..., None]
    others = _put_rows(prior, top, jnp.zeros_like(top, prior.dtype))
    rest = map_finite(zero, Diagonal._from_fields(others[..., 0]), H, None, implementation)
    small = _narrow(_reduced(p, _rows(variances, top), _rows(H.mT, top).mT, rest), implementation)

    gain = _put_rows(gain, top, small.gain[..., : 2 * m, :])
    V = _put_rows(V, top, jnp.zeros_like(small.gain[..., : 2 * m, :]))
    overflow = (rest.status != 0) | ~every(jnp.isfinite(gain))
    status = first_fault(
        (invalid != 0, invalid),
        ((rest.status == 0) & (small.status != 0), small.status),
        (overflow, Status.OVERFLOW),
    )
    error = ErrorCov(small.error.core[..., : 2 * m, : 2 * m], top, others, finite(V))
    return Factored(finite(gain), error, small.log_peak, status)


def _with_stand_ins(variances: Array, H: Array, noise: Covariance) -> Array:
    """Flat variances replaced by ones so large that S⁻¹ changes by less than its rounding."""
    H, known = lax.stop_gradient((H, finite(variances)))
    spread = matmul(abs2(H), known) + lax.stop_gradient(noise._variances(H.shape[-2]))
    precision = matmul(abs2(H).mT, jnp.where(spread > 0, 1 / spread, 0))
    return jnp.where(variances == jnp.inf, jnp.where(precision > 0, roundoff(H.dtype) ** -2 / precision, 1), variances)


def _reduced(p: Problem, variances: Array, columns: Array, rest: Solution) -> Problem:
    """The problem in a few coordinates, with these variances and columns of H, and in what the `rest` add to y."""
    t, m = variances.shape[-2], columns.shape[-2]

    def blocks(first: Array, second: Array) -> Array:
        edges = [(0, 0)] * (second.ndim - 2)
        first = with_rank(diagonal_matrix(first), second.ndim)
        return jnp.pad(first, [*edges, (0, m), (0, m)]) + jnp.pad(second, [*edges, (t, 0), (t, 0)])

    F, slack = Cholesky._from_fields(rest.factor, rest.cov)._operands(columns.dtype)
    positive = (variances > 0) & (variances < jnp.inf)
    sd = jnp.where(positive, jnp.sqrt(jnp.where(positive, variances, 1)), lax.stop_gradient(variances))
    H = jnp.concatenate([columns, over_batch(eye_like(columns), [columns])], -1)
    slack = blocks(jnp.where(variances == 0, variances, 0), slack)
    return p.replace(prior=blocks(sd, F), slack=slack, H=H, prior_form=Form.TRIANGULAR)


def _rows(a: Array, index: Array) -> Array:
    return jnp.take_along_axis(over_batch(a, [index]), index, -2)


def _put_rows(a: Array, index: Array, rows: Array) -> Array:
    put = jnp.vectorize(lambda a, i, rows: a.at[i[:, 0]].set(rows), signature="(n,k),(t,i),(t,k)->(n,k)")
    return put(*(over_batch(each, [a, index, rows]) for each in (a, index, rows)))
