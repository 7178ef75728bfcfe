"""Derivatives of the posterior in closed form, to any order.

Stack the observations and the prior's innovations as rows X θ ≈ d with covariance Σ. Then

    [Σ   X] [λ]   [d]                                  [Π   Γᴴ]
    [Xᴴ  0] [θ] = [0],   and the matrix's blocks solve to   [Γ  -C ],

with θ the posterior mean, C its covariance and Γ the gain. Every derivative is a polynomial in
these, so it exists at a zero variance too. The exchange of the careful path gives them without
the cancellation that ruins the usual formulas in R⁻¹ on vague priors and precise rows.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    abs2,
    adjoint,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    hermitian,
    lower_half,
    matmul,
    solve_lower,
    stack,
    total,
)
from ..problem import Form, Problem, Solution
from .careful import estimate, exchange
from .innovations import rotation
from .inputs import observed, split_flat


class Sensitivity(NamedTuple):
    """The quantities above, zero for a problem that failed. Z is a fixed basis, not a function."""

    Z: Array
    root: Any  # Z L for a prior factor L
    mean: Array  # θ
    cov: Array  # C
    multiplier: Array  # λ
    gain: Array  # Γ
    whitened_gain: Array  # F⁻¹Γ for the Cholesky factor F of C, as a value without a derivative
    precision_diagonal: Array  # diag Π
    precision: Array  # the prior's block of Π, or all of Π


class Change(NamedTuple):
    """A tangent in terms of the stacked rows."""

    H: Array  # the rows of dX that are not zero
    d: Array
    noise: Array  # the observations' block of dΣ, a diagonal
    prior: Array  # the prior's block of dΣ

    def times(self, a: Array) -> Array:
        """dΣ a."""
        m = self.H.shape[-2]
        return stack(self.noise * a[..., :m, :], matmul(self.prior, a[..., m:, :]))


def tangent(p: Problem, at: Solution, dp: Problem) -> Solution:
    """The change in the solution `at`. Its factor's tangent is given only if it has its factor."""
    s = sensitivity(p, False)
    change = _change(p, s, dp)
    m = p.H.shape[-2]
    d_mean, misfit = _mean_tangent(s, change)
    # -2 log p(y) = dᴴΠd + log |det| of the whole matrix, up to a constant and the power κ.
    d_quadratic = total((jnp.conj(s.multiplier) * (2 * misfit + change.times(s.multiplier))).real)
    d_log_det = total(s.precision_diagonal[..., :m, :] * change.noise)
    d_log_det += total((s.precision.mT * change.prior).real)
    d_log_det += 2 * total((s.gain[..., :m].mT * change.H).real)
    d_evidence = -density_power(p.H.dtype) * (d_quadratic + d_log_det)

    d_factor = None
    if at.factor is not None:
        # dF = F Φ(F⁻¹ dC F⁻ᴴ). Whitening before multiplying keeps the short directions of F.
        regular = every(diagonal(at.factor) > 0)
        F = jnp.where(regular, at.factor, eye_like(at.factor))
        solved = solve_lower(F, s.gain)
        whitened_gain = s.whitened_gain + (solved - lax.stop_gradient(solved))
        d_factor = matmul(F, lower_half(_cov_tangent(whitened_gain, F, change)))
        d_factor = jnp.where(regular, d_factor, 0)
    d_mean, d_evidence = (jnp.where(at.status == 0, a, 0) for a in (d_mean, d_evidence))
    return Solution(d_mean, d_factor, _cov_tangent(s.gain, s.cov, change), d_evidence, None)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def sensitivity(p: Problem, whole: bool) -> Sensitivity:
    """Only second and higher derivatives need the `whole` of Π, which is (m + n) square."""
    model = exchange(p)
    mean, residual, _, status = estimate(model, p)
    w, pivots = model.weight, model.pivots
    # The whitened residuals are D d with D = diag(w) - Y pivots, and Π = Dᴴ(I - QQᴴ)D.
    Y = w * model.B
    Qh = solve_lower(model.G, adjoint(model.A))
    V = Qh * w.mT - matmul(matmul(Qh, Y), pivots)
    multiplier = w * residual - matmul(pivots.mT, matmul(adjoint(Y), residual))
    gain = matmul(model.basis, pivots) + matmul(model.root, V)
    # Solving with F would leave roundings of the long directions in the short ones, and a chain of
    # updates would magnify those by the ratio of the variances.
    unit_pivots = jnp.where(model.pivot_sd > 0, pivots / model.pivot_sd, 0)
    whitened_gain = matmul(rotation(model.root), matmul(adjoint(model.G), unit_pivots) + V)
    YY = matmul(adjoint(Y), Y)
    precision_diagonal = w**2 + matmul(pivots.real.mT, diagonal(YY)) - abs2(V).sum(-2)[..., None]

    first = 0 if whole else p.H.shape[-2]
    w, Y, V, pivots = w[..., first:, :], Y[..., first:, :], V[..., first:], pivots[..., first:]
    precision = hermitian(matmul(matmul(pivots.mT, YY) - 2 * w * Y, pivots)) + diagonal_matrix(w**2)
    precision -= matmul(adjoint(V), V)

    def of_prior(a: Array) -> Array:
        return jnp.where(model.prior.valid & jnp.isfinite(a), a, 0)

    Z, root = jax.tree.map(of_prior, (model.prior.Z, model.prior.root))
    mean, multiplier = (jnp.where(status == 0, a, 0) for a in (mean, multiplier))
    cov, *rest = (
        jnp.where(model.status == 0, a, 0)
        for a in (gram(model.root), gain, whitened_gain, precision_diagonal, precision)
    )
    return Sensitivity(Z, root, mean, cov, multiplier, *rest)


@sensitivity.defjvp
def _sensitivity_jvp(whole: bool, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Sensitivity, Sensitivity]:
    (p,), (dp,) = primals, tangents
    s = sensitivity(p, True)
    change = _change(p, s, dp)
    m = p.H.shape[-2]
    d_mean, misfit = _mean_tangent(s, change)
    pull = matmul(adjoint(change.H), s.multiplier[..., :m, :])
    d_multiplier = matmul(s.precision, misfit) - matmul(adjoint(s.gain), pull)
    moved, turned = change.times(s.precision), matmul(adjoint(change.H), s.precision[..., :m, :])
    d_gain = matmul(s.cov, turned) - matmul(s.gain, moved) - matmul(matmul(s.gain[..., :m], change.H), s.gain)
    columns = slice(0 if whole else m, None)
    d_precision = -hermitian(
        matmul(s.precision[..., columns, :], moved[..., columns])
        + 2 * matmul(adjoint(s.gain[..., columns]), turned[..., columns])
    )
    d_diagonal = (jnp.conj(s.precision) * moved).real.sum(-2) + 2 * (jnp.conj(s.gain) * turned).real.sum(-2)
    d_root = None if s.root is None else matmul(s.Z, _prior_tangent(p, dp))
    d_cov = _cov_tangent(s.gain, s.cov, change)
    d_Z, d_whitened = jnp.zeros_like(s.Z), jnp.zeros_like(s.whitened_gain)
    ds = Sensitivity(d_Z, d_root, d_mean, d_cov, d_multiplier, d_gain, d_whitened, -d_diagonal[..., None], d_precision)
    return s._replace(precision=s.precision[..., columns, columns]), ds


def _prior_tangent(p: Problem, dp: Problem) -> Array:
    flat, _ = split_flat(lax.stop_gradient(p))
    return jnp.where(flat, 0, dp.prior)


def _change(p: Problem, s: Sensitivity, dp: Problem) -> Change:
    seen, d_prior = observed(p), _prior_tangent(p, dp)

    def in_innovations(dP: Array) -> Array:
        return hermitian(matmul(matmul(s.Z, dP), adjoint(s.Z)))

    if p.prior_form == Form.DIAGONAL:
        d_prior = diagonal_matrix(d_prior)
    elif p.prior_form == Form.DENSE:
        d_prior = in_innovations(d_prior)
    else:
        d_prior = 2 * hermitian(matmul(matmul(s.Z, d_prior), adjoint(s.root)))
    if p.slack is not None:
        d_prior += in_innovations(dp.slack)
    dH, dy, d_noise = (jnp.where(seen, a, 0) for a in (dp.H, dp.y, dp.noise))
    return Change(dH, stack(dy, matmul(s.Z, dp.mean)), d_noise, d_prior)


def _mean_tangent(s: Sensitivity, change: Change) -> tuple[Array, Array]:
    """dθ, and the misfit dd - dX θ - dΣ λ that drives it."""
    m = change.H.shape[-2]
    misfit = change.d - stack(matmul(change.H, s.mean), jnp.zeros_like(s.mean)) - change.times(s.multiplier)
    pull = matmul(adjoint(change.H), s.multiplier[..., :m, :])
    return matmul(s.gain, misfit) + matmul(s.cov, pull), misfit


def _cov_tangent(gain: Array, cov: Array, change: Change) -> Array:
    m = change.H.shape[-2]
    return hermitian(matmul(gain, change.times(adjoint(gain))) - 2 * matmul(matmul(gain[..., :m], change.H), cov))
