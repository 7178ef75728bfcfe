"""Conditioning a large covariance matrix, by one Cholesky factorisation in float64.

With the given coordinates x first, and their noise added, the factor is [[G, 0], [B, F]]. The others then have the
mean μ_z + B G⁻¹(values - μ_x) and the factor F.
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
    every,
    eye_like,
    finite,
    hermitian,
    in_float64,
    log_density,
    matmul,
    norms,
    operands,
    real_type,
    roundoff,
    solve_adjoint,
    solve_lower,
    stack,
    total,
)
from .._solver import FAST_MARGIN, MAX_MEAN_SHIFT, MAX_SD_CHANGE, Solution, Status, is_symmetric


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
        Output.over("factor", models, (size, size), dtype),
        Output.over("mean", batch, (size, 1), dtype),
        Output.over("status", batch, (1, 1), jnp.int32),
        *(Output.over(name, batch, (1, 1), real) for name in ("log_evidence", "chi2", "dof")),
    )
    results = in_float64(_Conditional(dtype), joint, outputs)
    return Solution(**results, slack=jnp.zeros_like(results["factor"]))


@dataclasses.dataclass(frozen=True)
class _Conditional:
    given: np.dtype  # the caller's type

    def __call__(self, joint: OrderedJoint, _: Outputs) -> Results:
        (k, n), observed = (joint.values.shape[-2], joint.cov.shape[-1]), joint.observed
        used = stack(observed, jnp.ones((n - k, 1), bool))
        noise = stack(jnp.where(observed, joint.noise, 0), jnp.zeros((n - k, 1), joint.noise.dtype))
        cov = jnp.where(used & used.mT, joint.cov, eye_like(joint.cov))
        whole = cholesky(hermitian(cov) + diagonal_matrix(noise))
        is_valid = is_symmetric(cov) & every(noise >= 0) & every(jnp.isfinite(diagonal(whole)))
        whole = jnp.where(is_valid, whole, eye_like(whole))
        G, B, F = whole[..., :k, :k], whole[..., k:, :k], whole[..., k:, k:]

        innovation = jnp.where(observed, joint.values - joint.mean[..., :k, :], 0)
        white = solve_lower(G, finite(innovation))
        chi2, dof = total(abs2(white)), total(observed)
        spread = jnp.sqrt(diagonal(cov) + noise)
        model_holds, data_hold = self._survives_rounding(*lax.stop_gradient((joint, G, B, F, spread, white)))
        is_finite = every(jnp.isfinite(innovation)) & every(jnp.isfinite(joint.mean[..., k:, :]))
        return {
            "mean": joint.mean[..., k:, :] + matmul(B, white),
            "factor": jnp.where(is_valid & model_holds, F, 0),
            "log_evidence": log_density(chi2, total(jnp.log(diagonal(G))), dof, density_power(cov.dtype)),
            "chi2": chi2,
            "dof": dof,
            "status": jnp.where(is_valid & model_holds & data_hold & is_finite, 0, Status.IMPRECISE_COVARIANCE),
        }

    def _survives_rounding(
        self, joint: OrderedJoint, G: Array, B: Array, F: Array, spread: Array, white: Array
    ) -> tuple[Array, Array]:
        """The bounds of the solver's rounding.py, for the model and for each set of data."""
        u = roundoff(self.given) * (FAST_MARGIN if self.given == G.dtype else 1)
        given_spread, own_spread = jnp.split(spread, [G.shape[-1]], -2)
        gain, sd = jnp.abs(solve_adjoint(G, adjoint(B))).mT, norms(F)
        reach = own_spread + matmul(gain, given_spread)
        model_holds = every(u * reach**2 <= 2 * MAX_SD_CHANGE * sd**2)
        model_holds &= u * total((given_spread / diagonal(G)) ** 2) <= MAX_SD_CHANGE  # the log determinant

        multiplier = jnp.abs(solve_adjoint(G, white))
        sizes = jnp.where(joint.observed, jnp.abs(joint.values) + jnp.abs(joint.mean[..., : G.shape[-1], :]), 0)
        pull, chi2 = total(given_spread * multiplier), total(abs2(white))
        data_hold = every(u * (reach * pull + matmul(gain, sizes)) <= MAX_MEAN_SHIFT * sd)
        data_hold &= u * (pull**2 + 2 * total(multiplier * sizes)) <= jnp.maximum(MAX_SD_CHANGE * chi2, 1)
        return model_holds, data_hold & (chi2 < jnp.finfo(self.given).max)
