"""The posterior of a view Bθ under a diagonal prior, from a problem that has about 2m coordinates in place of n.

The m *leading* coordinates are those that weigh most in H. They stay as they are, because they may be flat, and so
that the verdict sees how their columns were rounded. The others are μ + √v z, for standard normal z. If orthonormal
rows Q span those of H √v, then y sees only the m numbers Q z. The part of B √v that lies across Q keeps its prior.

The derivatives are B times those of derivatives/rule.py, grouped so that no n x n matrix is formed.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    abs2,
    adjoint,
    batch_of,
    beside,
    diagonal,
    finite,
    hermitian,
    matmul,
    only_tangent,
    operands,
    orthonormal_columns,
    ratio_or_zero,
    rows_at,
    stack,
)
from ..inputs import observed
from ..problem import Form, Problem, Solver
from . import view


class _Reduced(NamedTuple):
    problem: Problem
    basis: Array  # from a change in its coordinates, but for the known ones, to the change in θ
    view_offset: Array  # B μ, without the leading coordinates
    unseen: Array  # the part of B √v that lies across Q
    rest_sd: Array  # √v, and 0 for the leading coordinates


def solve(p: Problem, wanted: Collection[str], solver: Solver, differentiated: bool) -> Results:
    """`solver` takes the small problem."""
    p = p.replace(H=jnp.where(observed(p), p.H, 0))
    reduced = _reduce(lax.stop_gradient(p))
    small, of_derivative = reduced.problem, {"mean", "cov", "gain", "multiplier"} if differentiated else set()
    needs_values = not differentiated or "factor" in wanted  # a derivative's lowering reads only tangents
    solved = solver(small.replace(view=None), view.needed_for(wanted if needs_values else ()) | of_derivative)
    d_mean, d_cov = _changes(p, reduced, solved) if differentiated else (jnp.zeros((), p.H.dtype),) * 2
    if not needs_values:
        return {"mean": d_mean, "cov": d_cov, "var": diagonal(d_cov), "status": solved["status"]}
    results = view.mapped(solved, small.view, wanted, solver, reduced.unseen, d_cov)
    if "mean" in results:
        results["mean"] += reduced.view_offset + d_mean
    return results


def _reduce(p: Problem) -> _Reduced:
    m, n = p.H.shape[-2:]
    variances = p.prior * jnp.ones((n, 1), p.prior.dtype)
    leading = _leading(p.H, variances)
    of_leading = jnp.arange(n)[:, None] == leading.mT
    is_rest = ~of_leading.any(-1, keepdims=True)
    # A flat coordinate among the rest is one more than m rows can determine. Like a negative variance, it gives NaN.
    rest_sd = jnp.sqrt(jnp.where(is_rest, variances, 0))
    Q_adjoint = orthonormal_columns(adjoint(p.H) * rest_sd)
    basis = beside(of_leading.astype(p.H.dtype), rest_sd * Q_adjoint)
    rows = stack(p.H, p.view)
    columns, offset = matmul(rows, basis), matmul(rows, jnp.where(is_rest, p.mean, 0))
    unseen = p.view * rest_sd.mT - matmul(columns[..., m:, m:], adjoint(Q_adjoint))

    known_columns, known = _as_known_coordinates(offset[..., :m, :], p)
    ones = jnp.ones((m, 1), variances.dtype)
    small = p.replace(
        mean=stack(stack(rows_at(p.mean, leading), 0 * ones), known),
        prior=stack(stack(rows_at(variances, leading), ones), jnp.zeros((known.shape[-2], 1), variances.dtype)),
        H=beside(columns[..., :m, :], known_columns),
        view=beside(columns[..., m:, :], jnp.zeros((p.view.shape[-2], known.shape[-2]), rows.dtype)),
    )
    return _Reduced(operands(small), basis, offset[..., m:, :], unseen, rest_sd)


def _leading(H: Array, variances: Array) -> Array:
    """The indices, (m, 1), of the coordinates with the largest shares of the rows' prior variances, flat ones first."""
    terms = abs2(H) * finite(variances).mT
    shares = ratio_or_zero(terms, terms.sum(-1, keepdims=True)).sum(-2)
    score = jnp.where(variances[..., 0] == jnp.inf, jnp.inf, shares)
    return lax.top_k(score.astype(jnp.float32), H.shape[-2])[1][..., None]  # in float64, XLA would sort them all


def _as_known_coordinates(offset: Array, p: Problem) -> tuple[Array, Array]:
    """Columns and values whose product is `offset`. Were it taken from y, the verdict would miss how it is rounded."""
    if batch_of([offset, *p.model]) == p.model_batch:
        return offset, jnp.ones((1, 1), offset.dtype)
    return jnp.eye(offset.shape[-2], dtype=offset.dtype), offset  # which keeps the model shared


def _changes(p: Problem, reduced: _Reduced, s: Results) -> tuple[Array, Array]:
    """Zeros that have the first derivatives of the view's mean and covariance. `s` solves the small problem."""
    small, basis, size = reduced.problem, finite(reduced.basis), reduced.basis.shape[-1]
    prior_mean, H, B, small_B = map(finite, lax.stop_gradient((p.mean, p.H, p.view, small.view)))
    mean = prior_mean + matmul(basis, finite(s["mean"] - small.mean)[..., :size, :])
    gain, multiplier = matmul(small_B, s["gain"]), s["multiplier"]
    cov_with_theta = matmul(matmul(small_B, s["cov"])[..., :size], adjoint(basis))
    cov_with_theta += finite(reduced.unseen * reduced.rest_sd.mT)
    prior_gain = B - matmul(gain, H)

    d_prior_mean, dv, dH, dB, dy, dR = (only_tangent(finite(a)) for a in (p.mean, p.prior, p.H, p.view, p.y, p.noise))

    def noise_times(a: Array) -> Array:
        return matmul(hermitian(dR), a) if p.noise_form == Form.DENSE else dR * a

    d_rows = dB - matmul(gain, dH)
    d_mean = matmul(d_rows, mean) + matmul(cov_with_theta, matmul(adjoint(dH), multiplier))
    d_mean += matmul(gain, dy - noise_times(multiplier))
    d_mean += matmul(prior_gain, d_prior_mean + dv * matmul(adjoint(H), multiplier))
    d_cov = 2 * matmul(d_rows, adjoint(cov_with_theta)) + matmul(gain, noise_times(adjoint(gain)))
    return d_mean, hermitian(d_cov + matmul(prior_gain * dv.mT, adjoint(prior_gain)))
