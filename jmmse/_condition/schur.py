"""Conditioning a large covariance matrix, by one Cholesky factorisation in float64.

With the given coordinates x first, and their noise added, the factor is [[G, 0], [B, F]]. The others then have the
mean μ_z + B G⁻¹(values - μ_x), and F is a factor of the Schur complement C_zz - B Bᴴ.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base import (
    Output,
    Outputs,
    Results,
    abs2,
    adjoint,
    batch_of,
    cholesky,
    density_power,
    diagonal,
    diagonal_matrix,
    eigh,
    every,
    eye_like,
    finite,
    gram,
    hermitian,
    in_float64,
    log_density,
    matmul,
    norms,
    only_tangent,
    operands,
    ratio_or_zero,
    real_type,
    roundoff,
    row_squares,
    solve_adjoint,
    solve_lower,
    stack,
    total,
)
from .._solver import (
    FAST_MARGIN,
    MAX_SD_CHANGE,
    RANK_ROUNDINGS,
    RoundedMatrix,
    Solution,
    Status,
    chi2_error_of_rows,
    is_symmetric,
    keeps_mean,
    keeps_variance,
    triangularize,
)


class OrderedJoint(NamedTuple):
    """With the k given coordinates first."""

    mean: Array  # (n, 1)
    cov: Array  # (n, n)
    values: Array  # (k, 1)
    noise: Array  # (k, 1) or (1, 1), variances
    observed: Array  # (k, 1)


def schur_complement(joint: OrderedJoint) -> Solution:
    """The conditional distribution where rounding is clearly harmless. Elsewhere the status is not OK."""
    joint, dtype = operands(joint), joint.cov.dtype
    size, real = joint.cov.shape[-1] - joint.values.shape[-2], real_type(dtype)
    models, batch = batch_of([joint.cov, joint.noise, joint.observed]), batch_of(joint)
    outputs = (
        *(Output.over(name, models, (size, size), dtype) for name in ("factor", "slack")),
        Output.over("mean", batch, (size, 1), dtype),
        Output.over("status", batch, (1, 1), jnp.int32),
        *(Output.over(name, batch, (1, 1), real) for name in ("log_evidence", "chi2", "dof")),
    )
    return Solution(**in_float64(_Conditional(dtype), joint, outputs))


@dataclasses.dataclass(frozen=True)
class _Conditional:
    given: np.dtype  # the caller's type

    def __call__(self, joint: OrderedJoint, _: Outputs) -> Results:
        (k, n), observed = (joint.values.shape[-2], joint.cov.shape[-1]), joint.observed
        used = stack(observed, jnp.ones((n - k, 1), bool))
        noise = stack(jnp.where(observed, joint.noise, 0), jnp.zeros((n - k, 1), joint.noise.dtype))
        cov = jnp.where(used & used.mT, joint.cov, eye_like(joint.cov))
        whole = hermitian(finite(cov)) + diagonal_matrix(finite(noise))
        spread, G = jnp.sqrt(diagonal(cov) + noise), cholesky(whole[..., :k, :k])
        is_valid = is_symmetric(cov) & every(noise >= 0) & every(jnp.isfinite(spread)) & every(diagonal(G) > 0)
        G = jnp.where(is_valid, G, eye_like(G))
        B = adjoint(solve_lower(G, whole[..., :k, k:]))
        F, slack, dropped = _semidefinite_factor(whole[..., k:, k:] - gram(B))

        innovation = jnp.where(observed, joint.values - joint.mean[..., :k, :], 0)
        white = solve_lower(G, finite(innovation))
        chi2, dof = total(abs2(white)), total(observed)
        model_holds, data_hold = self._survives_rounding(*lax.stop_gradient((joint, G, B, F, dropped, spread, white)))
        is_finite = every(jnp.isfinite(innovation)) & every(jnp.isfinite(joint.mean[..., k:, :]))
        return {
            "mean": joint.mean[..., k:, :] + matmul(B, white),
            "factor": jnp.where(is_valid & model_holds, F, 0),
            "slack": slack,
            "log_evidence": log_density(chi2, total(jnp.log(diagonal(G))), dof, density_power(cov.dtype)),
            "chi2": chi2,
            "dof": dof,
            "status": jnp.where(is_valid & model_holds & data_hold & is_finite, 0, Status.IMPRECISE_COVARIANCE),
        }

    def _survives_rounding(
        self, joint: OrderedJoint, G: Array, B: Array, F: Array, dropped: Array, spread: Array, white: Array
    ) -> tuple[Array, Array]:
        """For the model and for each set of data. The joint is one dense covariance, with the gain [-K, I]."""
        u = roundoff(self.given) * (FAST_MARGIN if self.given == G.dtype else 1)
        given_spread, own_spread = jnp.split(spread, [G.shape[-1]], -2)
        K, sd = jnp.abs(solve_adjoint(G, adjoint(B))).mT, norms(F)
        rounded = RoundedMatrix(u, given_spread, own_spread + matmul(K, given_spread))
        is_semidefinite = dropped <= RANK_ROUNDINGS * spread.shape[-2] ** 0.5 * rounded.variance_change
        model_holds = every(is_semidefinite & keeps_variance(rounded.variance_change + dropped, sd))
        model_holds &= rounded.log_det_error(1 / diagonal(G) ** 2) <= MAX_SD_CHANGE

        multiplier, chi2 = solve_adjoint(G, white), total(abs2(white))
        terms = jnp.where(joint.observed, jnp.abs(joint.values) + jnp.abs(joint.mean[..., : G.shape[-1], :]), 0)
        chi2_error = rounded.chi2_error(multiplier) + chi2_error_of_rows(u, multiplier, terms)
        data_hold = every(keeps_mean(rounded.shift(multiplier) + u * matmul(K, terms), sd))
        data_hold &= chi2_error <= jnp.maximum(MAX_SD_CHANGE * chi2, 1)
        return model_holds, data_hold & (chi2 < jnp.finfo(self.given).max)


def _semidefinite_factor(S: Array) -> tuple[Array, Array, Array]:
    """A triangular factor, its slack, and the variances that it adds to those of S.

    Under a smooth kernel, rounding leaves S eigenvalues just below 0. They are taken as 0.
    """
    F = cholesky(S)
    is_definite = every(diagonal(F) > 0)

    def from_eigenvectors() -> tuple[Array, Array]:
        sd = jnp.sqrt(jnp.abs(diagonal(lax.stop_gradient(S))))
        values, vectors = eigh(ratio_or_zero(ratio_or_zero(lax.stop_gradient(S), sd), sd.mT))
        kept, dropped = (sd * vectors * jnp.sqrt(jnp.maximum(sign * values, 0)).mT for sign in (1, -1))
        return triangularize(kept), row_squares(dropped)

    root, dropped = lax.cond(
        is_definite.all(), lambda: (jnp.zeros_like(S), jnp.zeros_like(diagonal(S))), from_eigenvectors
    )
    return jnp.where(is_definite, F, root), jnp.where(is_definite, 0, only_tangent(S)), dropped
