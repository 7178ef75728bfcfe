"""Conditioning a covariance matrix that is large or serves many data, by one Cholesky factorisation in float64.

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
    narrow_like,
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
from .._gaussian import Expectation, Misfit, Regression, measure_misfit
from .._solver import (
    FAST_MARGIN,
    MAX_SD_CHANGE,
    RANK_ROUNDINGS,
    RoundedMatrix,
    Solution,
    Status,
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


def schur_complement(joint: OrderedJoint, implementation: str | None) -> Solution:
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
    return Solution(**in_float64(_Conditional(dtype, implementation), joint, outputs))


@dataclasses.dataclass(frozen=True)
class _Conditional:
    given: np.dtype  # the caller's type
    implementation: str | None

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

        bound = _Bound.of(self.given, *lax.stop_gradient((joint, G, B, F, dropped, spread)))

        given_mean, own_mean = jnp.split(joint.mean, [k], -2)
        expected = Expectation(given_mean, G, jnp.where(is_valid, bound.given_spread, 1), observed)
        chi2, data_hold, mean = measure_misfit(
            expected, joint.values.astype(self.given), bound.is_harmless, self.implementation, Regression(own_mean, B)
        )
        chi2, mean = narrow_like((chi2, mean), G)  # a derivative needs the type of the arguments
        holds, dof = is_valid & bound.holds_for_model, total(observed)
        return {
            "mean": mean,
            "factor": jnp.where(holds, F, 0),
            "slack": slack,
            "log_evidence": log_density(chi2, total(jnp.log(diagonal(G))), dof, density_power(cov.dtype)),
            "chi2": chi2,
            "dof": dof,
            "status": jnp.where(holds & data_hold & every(jnp.isfinite(own_mean)), 0, Status.IMPRECISE_COVARIANCE),
        }


class _Bound(NamedTuple):
    """On what rounding does. The joint is one dense covariance, with the gain [-K, I]."""

    given: np.dtype
    u: float
    given_spread: Array
    holds_for_model: Array
    # The largest shift of a mean in its standard deviations: for each unit of pull, and from rounding the prior mean.
    shift_per_pull: Array
    shift_by_mean: Array

    @classmethod
    def of(
        cls, given: np.dtype, joint: OrderedJoint, G: Array, B: Array, F: Array, dropped: Array, spread: Array
    ) -> "_Bound":
        u, k, sd = roundoff(given) * (FAST_MARGIN if given == G.dtype else 1), G.shape[-1], norms(F)
        given_spread, own_spread = jnp.split(spread, [k], -2)
        K = jnp.abs(solve_adjoint(G, adjoint(B))).mT
        rounded = RoundedMatrix(u, given_spread, own_spread + matmul(K, given_spread))
        is_semidefinite = dropped <= RANK_ROUNDINGS * spread.shape[-2] ** 0.5 * rounded.variance_change
        holds = every(is_semidefinite & keeps_variance(rounded.variance_change + dropped, sd))
        holds &= rounded.log_det_error(1 / diagonal(G) ** 2) <= MAX_SD_CHANGE
        by_mean = 2 * matmul(K, jnp.where(joint.observed, jnp.abs(joint.mean[..., :k, :]), 0))
        per_pull, by_mean = ((u * shift / sd).max(-2, keepdims=True) for shift in (rounded.reach, by_mean))
        return cls(given, u, given_spread, holds, per_pull, by_mean)

    def is_harmless(self, found: Misfit) -> Array:
        """The rounding of the innovation, and of a product with it, reaches no further than the joint's does."""
        per_pull, by_mean = narrow_like((self.shift_per_pull, self.shift_by_mean), found.chi2)
        shift = per_pull * (found.pull + found.innovation) + by_mean
        chi2_error = self.u * (found.pull**2 + 2 * found.pull_on_values)
        has_digits = chi2_error <= jnp.maximum(MAX_SD_CHANGE * found.chi2, 1)
        return keeps_mean(shift, jnp.ones(())) & has_digits & (found.chi2 < jnp.finfo(self.given).max)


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
