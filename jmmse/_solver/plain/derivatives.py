"""Derivatives of any posterior in closed form, to any order.

Stack the observations and the prior's innovations as rows X θ ≈ d with covariance Σ. Then

    [Σ   X] [λ]   [d]                                  [Π   Γᴴ]
    [Xᴴ  0] [θ] = [0],   and the matrix's blocks solve to   [Γ  -C ],

with θ the posterior mean, C its covariance and Γ the gain. Every derivative is a polynomial in
these, so it exists at a zero variance too. The exchange of the careful path gives them without
the cancellation that ruins the usual formulas in R⁻¹ on vague priors and precise rows.

The factor F of C has a derivative of its own only where it is regular. Elsewhere, with Σ = Root Rootᴴ, the matrix
W = Γ Root is a factor of C too, and W = F Q for a rotation Q. Holding Q fixed gives dF = dW Qᴴ, which is not
triangular but divides by nothing. A variance of zero has no root to move, so its tangent goes to the *slack* dS.
Either way dC = dF Fᴴ + F dFᴴ + dS, which is all that the next solve needs.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    adjoint,
    beside,
    cholesky_tangent,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    finite,
    gram,
    hermitian,
    matmul,
    only_tangent,
    over_batch,
    ratio_or_zero,
    stack,
    total,
)
from ..problem import EXTRAS, Form, Problem, Solution
from .exchange import exchange
from .inputs import Noise, flat_slopes, is_regular, is_slanted, observed, split_prior, with_white_noise
from .orthogonal import rotation


class Sensitivity(NamedTuple):
    """The quantities above, zero for a problem that failed. Z is a fixed basis, but for the prior's slopes."""

    Z: Array
    sd: Array  # (k, 1), 0 on a row that is flat or missing
    root: Any  # Z L for a prior factor L
    mean: Array  # θ
    multiplier: Array  # λ
    cov: Array  # C
    gain: Array  # Γ
    precision: Array  # (m, 1), the diagonal of the observations' block of Π
    prior_precision: Array  # the prior's block of Π


class Change(NamedTuple):
    """A tangent in terms of the stacked rows."""

    X: Array  # of Z, only the slopes of the flat directions move
    d: Array
    noise: Array  # the observations' block of dΣ, a diagonal
    root: Any  # d(Z L) for a prior factor L
    prior: Array  # the prior's block of dΣ, apart from that

    def of_prior(self, s: Sensitivity) -> Array:
        """All of the prior's block of dΣ."""
        return self.prior if self.root is None else self.prior + 2 * hermitian(matmul(self.root, adjoint(s.root)))

    def times(self, s: Sensitivity, a: Array) -> Array:
        """dΣ a."""
        m = self.noise.shape[-2]
        return stack(self.noise * a[..., :m, :], matmul(self.of_prior(s), a[..., m:, :]))


def tangent(p: Problem, at: Solution, dp: Problem, wanted: Collection[str]) -> Results:
    """The change in the `wanted` fields of the solution `at`, which has a status, and any wanted factor or slack."""
    if p.noise_form == Form.DENSE:
        return _through_whitening(p, at, dp, wanted)
    s = sensitivity(p, at.status)
    change = _change(p, s, dp)

    misfit = change.d - matmul(change.X, s.mean) - change.times(s, s.multiplier)
    d_mean = matmul(s.gain, misfit) + matmul(s.cov, matmul(adjoint(change.X), s.multiplier))
    d_cov = hermitian(matmul(s.gain, change.times(s, adjoint(s.gain))) - 2 * matmul(matmul(s.gain, change.X), s.cov))
    # -log p(y) / κ = dᴴΠd + log |det| of the whole matrix, up to a constant.
    d_chi2 = total((jnp.conj(s.multiplier) * (2 * misfit + change.times(s, s.multiplier))).real)
    d_log_det = total(s.precision * change.noise) + total((s.prior_precision.mT * change.of_prior(s)).real)
    d_log_det += 2 * total((s.gain.mT * change.X).real)
    d_evidence = -density_power(p.H.dtype) * (d_chi2 + d_log_det)
    results = {"mean": d_mean, "cov": d_cov, "var": diagonal(d_cov), "chi2": d_chi2, "log_evidence": d_evidence}

    if at.factor is not None:
        regular = is_regular(lax.stop_gradient(at.factor))
        F = jnp.where(regular, at.factor, eye_like(at.factor))
        d_factor, d_slack = _rotated_tangent(s, change, finite(at.factor), at.slack)
        results["factor"] = jnp.where(regular, cholesky_tangent(F, d_cov), d_factor)
        results["slack"] = jnp.where(regular, 0, d_slack)
    if EXTRAS & set(wanted):
        results |= _jvp(lambda p: _extras(p, at.status), p, dp)[1]
    return {name: results[name] for name in wanted}


def sensitivity(p: Problem, status: Array) -> Sensitivity:
    """For diagonal noise. JAX can differentiate this, through the equations that it solves."""
    (m, n), dtype, rows = p.H.shape[-2:], p.H.dtype, observed(p)
    model = exchange(lax.stop_gradient(p), differentiated=True)
    sound = model.prior.valid & model.determined & every(jnp.isfinite(model.root)) & every(model.sd >= 0)
    model = jax.tree.map(lambda a: jnp.where(sound, finite(a), jnp.zeros_like(a)), model)
    Z, H, prior = model.prior.Z, jnp.where(rows, finite(p.H), 0), finite(split_prior(p)[1])
    if p.prior_form == Form.TRIANGULAR:
        Z -= matmul(Z, only_tangent(finite(flat_slopes(p.prior, p.prior_form))))

    # Σ as a function of the inputs. Only its derivatives are used, so a value may be rough or missing.
    noise, root = jnp.where(rows, finite(p.noise), 0), None
    if p.prior_form == Form.DIAGONAL:
        Sigma = diagonal_matrix(prior).astype(dtype)
    elif p.prior_form == Form.DENSE:
        Sigma = _in_innovations(Z, prior)
    else:
        root = model.prior.root + matmul(Z, only_tangent(prior))
        Sigma = gram(root) + (0 if p.slack is None else _in_innovations(Z, p.slack))
    variance = jnp.where(model.sd > 0, model.sd**2, 1) + only_tangent(stack(noise, diagonal(Sigma)))
    sd = jnp.where(model.sd > 0, jnp.sqrt(variance), 0)

    # Both sides are one array each, since JAX 0.10.2 cannot transpose a solve of several of which only some move.
    def equations(unknowns: Array) -> Array:
        of_y, of_prior, theta = jnp.split(unknowns, [m, m + n], -2)
        d = stack(noise * of_y + matmul(H, theta), matmul(Sigma, of_prior) + matmul(Z, theta))
        return stack(d, matmul(adjoint(H), of_y) + matmul(adjoint(Z), of_prior))

    def by_exchange(_: Any, b: Array) -> Array:
        return stack(*model.solve(*jnp.split(b, [m + n], -2)))

    def solve(d: Array, pull: Array) -> list[Array]:
        b = over_batch(stack(d, pull), [model.root])
        x = lax.custom_linear_solve(equations, b, by_exchange, lambda _, b: jnp.conj(by_exchange(_, jnp.conj(b))))
        return jnp.split(x, [m + n], -2)

    mean, y = (jnp.where(status == 0, a, 0) for a in (p.mean, jnp.where(rows, p.y, 0)))
    multiplier, shift = solve(stack(y - matmul(H, mean), jnp.zeros_like(mean)), jnp.zeros((n, 1), dtype))
    # Three groups of n columns: a unit pull, a unit in each of the prior's rows, and one in each pivot row.
    units = beside(jnp.eye(m + n, 2 * n, n - m, dtype) * (jnp.arange(2 * n) >= n), model.pivots.mT)
    multipliers, means = solve(units, jnp.eye(n, 3 * n, dtype=dtype))
    gain, of_prior, of_pivots = jnp.split(multipliers, 3, -1)
    # Π_ii = (1 - leverage) / variance loses no digits, except on the pivot rows.
    leverage = (H * jnp.conj(gain[..., :m, :])).real.sum(-1, keepdims=True)
    precision = jnp.where(model.weight[..., :m, :] > 0, (1 - leverage) / variance[..., :m, :], 0)
    precision += (of_pivots * model.pivots.mT).real.sum(-1, keepdims=True)[..., :m, :]
    cov = hermitian(-means[..., :n])
    return Sensitivity(Z, sd, root, mean + shift, multiplier, cov, adjoint(gain), precision, of_prior[..., m:, :])


def _in_innovations(Z: Array, P: Array) -> Array:
    return hermitian(matmul(matmul(Z, P), adjoint(Z)))


def _change(p: Problem, s: Sensitivity, dp: Problem) -> Change:
    flat, _ = split_prior(lax.stop_gradient(p))
    d_prior, d_root, dZ = jnp.where(flat, 0, dp.prior), None, jnp.zeros_like(s.Z)
    if p.prior_form == Form.TRIANGULAR:
        dZ = -matmul(s.Z, jnp.where(flat.mT & is_slanted(lax.stop_gradient(p)), d_prior, 0))
        d_prior = jnp.where(flat.mT, 0, d_prior)
    if p.prior_form == Form.DIAGONAL:
        d_prior = diagonal_matrix(d_prior).astype(p.H.dtype)
    elif p.prior_form == Form.DENSE:
        d_prior = _in_innovations(s.Z, d_prior)
    else:
        d_root = matmul(s.Z, d_prior)
        d_prior = jnp.zeros_like(s.Z) if p.slack is None else _in_innovations(s.Z, dp.slack)
    dH, dy, d_noise = (jnp.where(observed(p), a, 0) for a in (dp.H, dp.y, dp.noise))
    return Change(stack(dH, dZ), stack(dy, matmul(s.Z, dp.mean) + matmul(dZ, finite(p.mean))), d_noise, d_root, d_prior)


def _rotated_tangent(s: Sensitivity, change: Change, F: Array, slack: Array) -> tuple[Array, Array]:
    """dF and dS with the rotation Q held fixed, as at the head of this file."""
    m = change.noise.shape[-2]
    (K, prior_gain), (noise_sd, prior_sd) = jnp.split(s.gain, [m], -1), jnp.split(s.sd, [m], -2)
    d_noise_sd = change.noise * ratio_or_zero(0.5, noise_sd)
    root, d_root, d_rest = s.root, change.root, change.prior
    if root is None:  # share each entry of dΣ between its two rows, mostly to the one of larger sd
        both = prior_sd**2 + prior_sd.mT**2
        root = diagonal_matrix(prior_sd).astype(F.dtype)
        d_root, d_rest = change.prior * ratio_or_zero(prior_sd.mT, both), jnp.where(both > 0, 0, change.prior)
    W = beside(K * noise_sd.mT, matmul(prior_gain, root))
    dW = beside(K * d_noise_sd.mT, matmul(prior_gain, d_root))
    Q, K_dH = rotation(*lax.stop_gradient((F, W))), matmul(s.gain, change.X)

    d_slack = matmul(K * jnp.where(noise_sd > 0, 0, change.noise).mT, adjoint(K))
    d_slack += matmul(matmul(prior_gain, d_rest), adjoint(prior_gain))
    # These two terms are zero. Their own derivatives are not, since Q does not follow W.
    d_slack += 2 * (matmul(dW, adjoint(only_tangent(W - matmul(F, Q)))) - matmul(K_dH, slack))
    return matmul(dW, adjoint(Q)) - matmul(K_dH, F), hermitian(d_slack)


def _extras(p: Problem, status: Array) -> Results:
    s, m = sensitivity(p, status), p.H.shape[-2]
    return {"gain": s.gain[..., :m], "multiplier": s.multiplier[..., :m, :], "precision": s.precision}


def _through_whitening(p: Problem, at: Solution, dp: Problem, wanted: Collection[str]) -> Results:
    """`tangent` for dense noise."""

    def whiten(p: Problem) -> tuple[Problem, Array]:
        noise = Noise.of(p)
        return with_white_noise(p, noise), noise.log_sd

    def extras(p: Problem) -> Results:
        noise = Noise.of(p)
        white = with_white_noise(p, noise)
        results = _extras(white, at.status)
        gain, spread = adjoint(noise.unwhiten(adjoint(results["gain"]))), noise.unwhiten(noise.masked(finite(white.H)))
        precision = noise.precision() - (spread * gain.mT).real.sum(-1, keepdims=True)
        return {"gain": gain, "multiplier": noise.unwhiten(results["multiplier"]), "precision": precision}

    (white, _), (d_white, d_log_sd) = _jvp(whiten, p, dp)
    results = tangent(white, at, d_white, {*wanted, "log_evidence"} - EXTRAS)
    results["log_evidence"] -= 2 * density_power(p.H.dtype) * d_log_sd
    if EXTRAS & set(wanted):
        results |= _jvp(extras, p, dp)[1]
    return {name: results[name] for name in wanted}


def _jvp(function: Any, p: Problem, dp: Problem) -> tuple[Any, Any]:
    """Under ``vmap`` a tangent may have more entries than its input, or fewer."""
    both = p.replace(mask=None), dp.replace(mask=None)
    primal, change = (jax.tree.map(lambda *pair, i=i: jnp.broadcast_arrays(*pair)[i], *both) for i in (0, 1))
    return jax.jvp(lambda q: function(q.replace(mask=p.mask)), (primal,), (change,))
