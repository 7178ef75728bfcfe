"""How far rounding the inputs could move the posterior mean and the log evidence, to first order.

Take one density, d - Xθ ~ N(0, Σ), whose whitened rows have the residual b at the posterior mean θ. With
W = diag(weight) Z, so that Σ⁻¹ = WᴴW, and C = FFᴴ the posterior covariance, its multiplier and its gain are

    λ = Σ⁻¹(d - Xθ) = Wᴴb,        Γ = C XᴴΣ⁻¹ = F Aᴴ W.

At the mean, the Xᴴλ of the two densities add up to 0. Differentiating that gives

    δθ = Γ (δd - δX θ - δΣ λ) + C δXᴴ λ.

Each input is off by at most ε of itself, so |δd - δX θ| ≤ ε (|d| + |X||θ|). With s the marginal sd, δΣ λ is:

- for variances, ε of the residual, which that bound covers;
- for a matrix, where |δΣ| ≤ ε s sᵀ, at most ε s (sᵀ|λ|);
- for a factor Σ = LLᴴ, δL Lᴴλ + L δLᴴλ. The first term is at most ε s ‖b‖, since ‖Lᴴλ‖ = ‖b‖. In the second,
  ‖δLᴴλ‖ ≤ ε sᵀ|λ|, and the rows of ΓL are as long as those of F Aᴴ.

The log evidence moves by up to 2|λ|ᵀ times the same change in the residual.
"""

import jax.numpy as jnp
from jax import Array

from .._base import abs2, adjoint, finite, gram, matmul, norms, roundoff, total
from .._solver import Form
from .rows import ROUNDINGS, Rows


def from_residual(r: Rows, F: Array, theta: Array) -> tuple[Array, Array]:
    """Bounds on Γ (δd - δX θ - δΣ λ), (n, 1), and on the change in the log evidence, (1, 1)."""
    d, epsilon = r.density, ROUNDINGS * roundoff(F.dtype)
    whitened_gain = matmul(F, adjoint(r.A))
    gain = d.times_Z(whitened_gain * r.weight.mT)

    def multiplier(counted: Array) -> Array:
        """|λ|, from the rows that are `counted`."""
        return jnp.abs(d.times_Z(adjoint(jnp.where(counted, r.b, 0) * r.weight))).mT

    # Making a widened row exact again would move the mean by F Aᵢᴴ bᵢ / ‖Aᵢ‖². Twice that allows for their overlap.
    mean_error = 2 * matmul(jnp.abs(whitened_gain), jnp.where(r.widened, finite(jnp.abs(r.b) / norms(r.A) ** 2), 0))
    residual_error = epsilon * d.size(theta)
    s_lambda = total(d.marginal_sd * multiplier(d.marginal_sd > 0))
    if d.form == Form.DENSE:
        residual_error += epsilon * d.marginal_sd * s_lambda
    elif d.form != Form.DIAGONAL:
        residual_error += epsilon * d.marginal_sd * jnp.sqrt(misfit(r))
        mean_error += epsilon * norms(whitened_gain) * s_lambda
    mean_error += matmul(jnp.abs(gain), residual_error)

    from_adding_up = epsilon * (misfit(r) + jnp.abs(log_sd(r)))
    return mean_error, 2 * total(multiplier(d.sd > 0) * residual_error) + from_adding_up


def from_design(r: Rows, F: Array, theta: Array) -> Array:
    """A bound on C δXᴴ λ, (n, 1). Only the likelihood has one, since the prior's X is exactly I.

    It is the product Z X that is rounded, by ε |Z||X|. Those errors do not cancel in Γ as errors in X would, so
    they also count once more in the residual, anywhere within a standard deviation of the mean.
    """
    d = r.density
    error = matmul(matmul(jnp.abs(gram(F)), (r.weight * d.abs_Z_times(jnp.abs(d.X))).mT), jnp.abs(r.b))
    if d.Z is not None:
        size = r.weight * d.abs_Z_times(d.size(jnp.abs(theta) + norms(F)))
        error += matmul(jnp.abs(matmul(F, adjoint(r.A))), size)
    return ROUNDINGS * roundoff(F.dtype) * error


def misfit(r: Rows) -> Array:
    """‖b‖². What an exact row leaves over is rounding, and does not count."""
    return total(abs2(jnp.where(r.density.sd > 0, r.b, 0)))


def log_sd(r: Rows) -> Array:
    """Half the log determinant of Σ, over the rows that are neither flat nor missing."""
    return -total(jnp.log(jnp.where(r.weight > 0, r.weight, 1)))
