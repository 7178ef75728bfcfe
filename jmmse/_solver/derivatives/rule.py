"""The derivatives of any posterior in closed form. pullback.h has the transpose.

Write the prior as n more rows, Z(θ - μ) ≈ 0, and stack them under the observations as X θ ≈ d with covariance Σ. Then

    [Σ   X] [λ]   [d]                                  [Π   Γᴴ]
    [Xᴴ  0] [θ] = [0],   and the matrix's blocks solve to   [Γ  -C ],

with θ the posterior mean, C its covariance and Γ the gain, whose block for the observations is K. Z is a fixed basis,
but for the slopes of the flat directions. So

    dθ = Γ(dd - dX θ - dΣ λ) + C dXᴴλ,                  dχ² = 2 Re λᴴ(dd - dX θ) - λᴴ dΣ λ,
    dC = Γ dΣ Γᴴ - Γ dX C - (Γ dX C)ᴴ,                  d log det S = tr(Π dΣ) + 2 Re tr(Γ dX).

These are polynomials, so they exist at a zero variance too. Each product is grouped so that a shared model's matrices
meet first. In reverse mode the sums over its data are then matrix products.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from ..._base import (
    Results,
    abs2,
    adjoint,
    density_power,
    diagonal,
    diagonal_matrix,
    finite,
    hermitian,
    matmul,
    narrow_like,
    total,
)
from ..inputs import observed
from ..problem import Form, Problem


class Multiplier(Protocol):
    """The observations' block of λ. With many data for one model, it costs less not to form it."""

    @property
    def values(self) -> Array: ...

    def pull(self, s: "Sensitivity", dH: Array) -> Array:
        """dHᴴλ."""

    def through_noise(self, s: "Sensitivity", dR: Array) -> tuple[Array, Array]:
        """-K dR λ and λᴴ dR λ."""


class Explicit(NamedTuple):
    values: Array

    def pull(self, s: "Sensitivity", dH: Array) -> Array:
        return s.on_data(adjoint(dH), self.values)

    def through_noise(self, s: "Sensitivity", dR: Array) -> tuple[Array, Array]:
        weighted = _times(dR, self.values, s.on_data)
        return s.on_data(-s.gain, weighted), inner(self.values, weighted)


class Sensitivity(NamedTuple):
    """The quantities above, finite for a problem that failed. A shared model's may be in a higher precision."""

    Z: Array  # (n, n), or its diagonal
    root: Any  # Z L, for a prior factor L
    mean: Array  # θ
    cov: Array  # C
    # The observations' blocks
    gain: Array  # K
    multiplier: Multiplier
    precision: Array  # the diagonal of Π
    # The prior's blocks
    prior_gain: Array
    prior_multiplier: Array
    prior_precision: Array
    dense_trace: Any = None  # for dense noise, the function of dR that gives tr(Π dR)
    on_data: Any = matmul  # `Routines.on_data`, if the model is shared


class Change(NamedTuple):
    """A tangent in terms of the stacked rows, with None for an input that does not move."""

    y: Any = None
    mean: Any = None  # d(Zμ)
    H: Any = None
    Z: Any = None
    noise: Any = None  # (m, m), or its diagonal, or one number for all of that
    root: Any = None  # Z dL, for a prior factor L
    prior: Any = None  # the prior's block of dΣ apart from that: (n, n), or its diagonal

    @classmethod
    def of(cls, p: Problem, s: Sensitivity, flat: Array, changes: Results, slanted: Any = None) -> "Change":
        """A method that takes flat directions with slopes says which problems are so `slanted`."""
        rows, found = observed(p), {}
        of_model = {name: narrow_like(a, s.cov) for name, a in changes.items()}
        if "y" in changes:
            found["y"] = jnp.where(rows, changes["y"], 0)
        if "mean" in changes:
            found["mean"] = _times(s.Z, changes["mean"], s.on_data)
        if "H" in changes:
            found["H"] = jnp.where(rows, of_model["H"], 0)
        if "noise" in changes:  # K, λ and Π are 0 in a row that is not observed
            found["noise"] = hermitian(of_model["noise"]) if p.noise_form == Form.DENSE else of_model["noise"]
        if "prior" in changes and p.prior_form in (Form.FACTOR, Form.TRIANGULAR):
            d_factor = jnp.where(flat, 0, of_model["prior"])
            if p.prior_form == Form.TRIANGULAR and slanted is not None:
                found["Z"] = -matmul(s.Z, jnp.where(flat.mT & slanted, d_factor, 0))
                found["mean"] = found.get("mean", 0) + s.on_data(found["Z"], finite(p.mean))
            found["root"] = matmul(
                s.Z, jnp.where(flat.mT, 0, d_factor) if p.prior_form == Form.TRIANGULAR else d_factor
            )
        elif "prior" in changes:
            found["prior"] = _within(s.Z, jnp.where(flat, 0, of_model["prior"]))
        if "slack" in changes:
            found["prior"] = _within(s.Z, of_model["slack"])
        return cls(**found)

    def of_prior(self, s: Sensitivity) -> Any:
        """All of the prior's block of dΣ."""
        if self.root is None:
            return self.prior
        return 2 * hermitian(matmul(self.root, adjoint(s.root))) + (0 if self.prior is None else self.prior)


def tangents(s: Sensitivity, d: Change) -> Results:
    """Of the mean, the covariance, its diagonal, χ² and the log evidence."""
    K, C, d_prior = s.gain, s.cov, d.of_prior(s)
    mean, cov = jnp.zeros_like(s.mean), jnp.zeros_like(C)
    chi2, log_det = jnp.zeros_like(total(s.mean).real), jnp.zeros_like(total(C).real)
    if d.y is not None:
        mean += s.on_data(K, d.y)
        chi2 += 2 * inner(s.multiplier.values, d.y)
    if d.mean is not None:
        mean += s.on_data(s.prior_gain, d.mean)
        chi2 += 2 * inner(s.prior_multiplier, d.mean)
    for dX, gain, multiplier in (d.H, K, s.multiplier), (d.Z, s.prior_gain, Explicit(s.prior_multiplier)):
        if dX is not None:
            gain_dX, pull = matmul(gain, dX), multiplier.pull(s, dX)
            mean += s.on_data(C, pull) + s.on_data(-gain_dX, s.mean)
            cov -= 2 * matmul(gain_dX, C)
            chi2 -= 2 * inner(pull, s.mean)
            log_det += 2 * total((gain.mT * dX).real)
    if d.noise is not None:
        shift, misfit = s.multiplier.through_noise(s, d.noise)
        mean, chi2 = mean + shift, chi2 - misfit
        cov += matmul(K, _times(d.noise, adjoint(K)))
        log_det += inner(s.precision, d.noise) if s.dense_trace is None else s.dense_trace(d.noise)
    if d_prior is not None:
        square = diagonal_matrix(d_prior) if d_prior.shape[-1] == 1 else d_prior
        gain_d_prior = matmul(s.prior_gain, square)
        mean += s.on_data(-gain_d_prior, s.prior_multiplier)
        cov += matmul(gain_d_prior, adjoint(s.prior_gain))
        chi2 -= inner(s.prior_multiplier, s.on_data(square, s.prior_multiplier))
        log_det += inner(diagonal(s.prior_precision) if d_prior.shape[-1] == 1 else s.prior_precision, d_prior)

    evidence = -density_power(C.dtype) * (chi2 + narrow_like(log_det, chi2))
    return {"mean": mean, "cov": hermitian(cov), "var": diagonal(cov), "chi2": chi2, "log_evidence": evidence}


def inner(a: Array, b: Array) -> Array:
    """`total` would write out a short sum, whose transpose is slow."""
    return (jnp.conj(a) * b).real.sum((-2, -1), keepdims=True)


def _times(matrix: Array, a: Array, product: Any = matmul) -> Array:
    """For a square matrix, or its diagonal."""
    return narrow_like(matrix, a) * a if matrix.shape[-1] == 1 else product(matrix, a)


def _within(Z: Array, a: Array) -> Array:
    """Z a Zᴴ, for two square matrices or two diagonals."""
    return abs2(Z) * a if Z.shape[-1] == 1 else hermitian(matmul(matmul(Z, a), adjoint(Z)))
