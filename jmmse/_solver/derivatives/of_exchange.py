"""Derivatives of any posterior, to any order, from the exchange. `CarefulReverse` in reverse.h has the first.

The exchange gives the quantities of rule.py without the cancellation that ruins the usual formulas in R⁻¹ on vague
priors and precise rows.

The factor F of C has a derivative of its own only where it is regular. Elsewhere, with Σ = Root Rootᴴ, the matrix
W = Γ Root is a factor of C too, and W = F Q for a rotation Q. Holding Q fixed gives dF = dW Qᴴ, which is not
triangular but divides by nothing. A variance of zero has no root to move, so its tangent goes to the *slack* dS.
Either way dC = dF Fᴴ + F dFᴴ + dS, which is all that the next solve needs.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Outputs,
    Results,
    adjoint,
    batch_of,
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
    nan_where_failed,
    only_tangent,
    over_batch,
    pull_back_around_failures,
    ratio_or_zero,
    row_products,
    stack,
)
from ..factor import exchanged, rotation
from ..inputs import Noise, flat_slopes, is_regular, is_slanted, observed, split_prior, with_white_noise
from ..problem import EXTRAS, Form, Problem, Solution, spanning_slack
from .rule import Change, Explicit, Sensitivity, tangents


def exchange_tangent(args: Any, outputs: Outputs) -> Results:
    """For any problem, as a function that JAX can differentiate again."""
    (p, at), moving = args
    return nan_where_failed(_linear(p, at, moving, outputs, batch_of(jax.tree.leaves(args))), failures(at))


@dataclasses.dataclass(frozen=True)
class ExchangeCotangent:
    """The transpose of `exchange_tangent`, for cotangents of the outputs `given`."""

    given: Outputs

    def __call__(self, args: Any, outputs: Outputs) -> Results:
        p, at, cotangents = args
        batch = batch_of(jax.tree.leaves(args))
        cotangents = {o.name: jnp.broadcast_to(cotangents[o.name], o.shape(batch)) for o in self.given}
        zeros = {o.name: jnp.zeros_like(getattr(p, o.name), shape=o.shape(batch)) for o in outputs}
        _, pull_back = jax.vjp(lambda moving: _linear(p, at, moving, self.given, batch), zeros)
        return pull_back_around_failures(lambda cotangents: pull_back(cotangents)[0], cotangents, failures(at))


def failures(at: Solution) -> Results:
    """A problem that failed has a derivative of none of its results."""
    return dict.fromkeys(Solution._fields, at.status != 0)


def _linear(p: Problem, at: Solution, moving: Results, outputs: Outputs, batch: tuple[int, ...]) -> Results:
    results = _tangent(spanning_slack(p), at, moving, [o.name for o in outputs])
    return {o.name: jnp.broadcast_to(results[o.name], o.shape(batch)) for o in outputs}


def _tangent(p: Problem, at: Solution, moving: Results, wanted: Collection[str]) -> Results:
    """The change in the `wanted` fields of the solution `at`, which has a status, and any wanted factor or slack."""
    if p.noise_form == Form.DENSE:
        return _through_whitening(p, at, moving, wanted)
    (s, sd), flat = sensitivity(p, at.status), split_prior(lax.stop_gradient(p))[0]
    slanted = is_slanted(lax.stop_gradient(p))
    results = tangents(s, Change.of(p, s, flat, moving, slanted))
    if at.factor is not None:
        regular = is_regular(lax.stop_gradient(at.factor))
        F = jnp.where(regular, at.factor, eye_like(at.factor))
        still = {name: jnp.zeros_like(getattr(p, name)) for name in ("H", "noise", "prior")}
        d_factor, d_slack = _rotated_tangent(
            s, sd, Change.of(p, s, flat, still | moving, slanted), finite(at.factor), at.slack
        )
        results["factor"] = jnp.where(regular, cholesky_tangent(F, results["cov"]), d_factor)
        results["slack"] = jnp.where(regular, 0, d_slack)
    if EXTRAS & set(wanted):
        results |= _jvp(lambda p: _extras(p, at.status), p, moving)[1]
    return {name: results[name] for name in wanted}


def sensitivity(p: Problem, status: Array) -> tuple[Sensitivity, Array]:
    """For diagonal noise. JAX can differentiate this, through the equations that it solves.

    It comes with the standard deviation of each stacked row, which is 0 on one that is flat or missing.
    """
    (m, n), dtype, rows = p.H.shape[-2:], p.H.dtype, observed(p)
    model = exchanged(lax.stop_gradient(p), differentiated=True)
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
    leverage = row_products(H, gain[..., :m, :])
    precision = jnp.where(model.weight[..., :m, :] > 0, (1 - leverage) / variance[..., :m, :], 0)
    precision += row_products(of_pivots, adjoint(model.pivots))[..., :m, :]
    return Sensitivity(
        Z=jnp.ones((n, 1), dtype) if p.prior_form == Form.DIAGONAL else Z,
        root=root,
        mean=mean + shift,
        cov=hermitian(-means[..., :n]),
        gain=adjoint(gain[..., :m, :]),
        multiplier=Explicit(multiplier[..., :m, :]),
        precision=precision,
        prior_gain=adjoint(gain[..., m:, :]),
        prior_multiplier=multiplier[..., m:, :],
        prior_precision=of_prior[..., m:, :],
    ), sd


def _in_innovations(Z: Array, P: Array) -> Array:
    return hermitian(matmul(matmul(Z, P), adjoint(Z)))


def _rotated_tangent(s: Sensitivity, sd: Array, change: Change, F: Array, slack: Array) -> tuple[Array, Array]:
    """dF and dS with the rotation Q held fixed, as at the head of this file."""
    K, prior_gain, (noise_sd, prior_sd) = s.gain, s.prior_gain, jnp.split(sd, [change.H.shape[-2]], -2)
    d_noise_sd = change.noise * ratio_or_zero(0.5, noise_sd)
    root, d_root, d_rest = s.root, change.root, jnp.zeros_like(F) if change.prior is None else change.prior
    d_rest = diagonal_matrix(d_rest).astype(F.dtype) if d_rest.shape[-1] == 1 else d_rest
    if root is None:  # share each entry of dΣ between its two rows, mostly to the one of larger sd
        both = prior_sd**2 + prior_sd.mT**2
        root = diagonal_matrix(prior_sd).astype(F.dtype)
        d_root, d_rest = d_rest * ratio_or_zero(prior_sd.mT, both), jnp.where(both > 0, 0, d_rest)
    W = beside(K * noise_sd.mT, matmul(prior_gain, root))
    dW = beside(K * d_noise_sd.mT, matmul(prior_gain, d_root))
    Q, gain_dX = rotation(*lax.stop_gradient((F, W))), matmul(K, change.H)
    if change.Z is not None:
        gain_dX += matmul(prior_gain, change.Z)

    d_slack = matmul(K * jnp.where(noise_sd > 0, 0, change.noise).mT, adjoint(K))
    d_slack += matmul(matmul(prior_gain, d_rest), adjoint(prior_gain))
    # These two terms are zero. Their own derivatives are not, since Q does not follow W.
    d_slack += 2 * (matmul(dW, adjoint(only_tangent(W - matmul(F, Q)))) - matmul(gain_dX, slack))
    return matmul(dW, adjoint(Q)) - matmul(gain_dX, F), hermitian(d_slack)


def _extras(p: Problem, status: Array) -> Results:
    s, _ = sensitivity(p, status)
    return {"gain": s.gain, "multiplier": s.multiplier.values, "precision": s.precision}


def _through_whitening(p: Problem, at: Solution, moving: Results, wanted: Collection[str]) -> Results:
    """`_tangent` for dense noise."""

    def whiten(p: Problem) -> tuple[Problem, Array]:
        noise = Noise.of(p)
        return with_white_noise(p, noise), noise.log_sd

    def extras(p: Problem) -> Results:
        noise = Noise.of(p)
        white = with_white_noise(p, noise)
        results = _extras(white, at.status)
        gain, spread = adjoint(noise.unwhiten(adjoint(results["gain"]))), noise.unwhiten(noise.masked(finite(white.H)))
        precision = noise.precision() - row_products(spread, adjoint(gain))
        return {"gain": gain, "multiplier": noise.unwhiten(results["multiplier"]), "precision": precision}

    (white, _), (d_white, d_log_sd) = _jvp(whiten, p, moving)
    of_rows = {"H": d_white.H, "y": d_white.y}
    results = _tangent(
        white, at, {k: a for k, a in moving.items() if k != "noise"} | of_rows, {*wanted, "log_evidence"} - EXTRAS
    )
    results["log_evidence"] -= 2 * density_power(p.H.dtype) * d_log_sd
    if EXTRAS & set(wanted):
        results |= _jvp(extras, p, moving)[1]
    return {name: results[name] for name in wanted}


def _jvp(function: Any, p: Problem, moving: Results) -> tuple[Any, Any]:
    """Under ``vmap`` a tangent may have more entries than its input, or fewer."""
    pairs = {name: jnp.broadcast_arrays(getattr(p, name), change) for name, change in moving.items()}
    primals, changes = ({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))
    return jax.jvp(lambda values: function(p.replace(**values)), (primals,), (changes,))
