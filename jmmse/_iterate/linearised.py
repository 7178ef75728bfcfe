"""The linear model that touches f at the mode, and the derivatives of that mode.

With T(θ) the posterior mean of the model linearised at θ, the mode is a fixed point: θ = T(θ). There ∂T/∂θ = CS, for
the posterior covariance C = GGᵀ and S = Σ wᵢ ∇²fᵢ, where w = R⁻¹(y - f), or the Lagrange multiplier in an exact row.
So when the inputs change T by dT, the mode moves by (I - CS)⁻¹ dT = dT + G (I - GᵀSG)⁻¹ GᵀS dT.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import cholesky, every, eye_like, finite, matmul, solve_adjoint, solve_lower, with_promotion
from .._gaussian import Gaussian
from .._observations import Observations
from .._penalty import Posed, pose
from .._solver import Solution, observed
from .batches import over_problems, with_axes
from .newton import times
from .slopes import jvp_past_nan, linearise, weighted_hessian
from .traced import Traced


class Inputs(NamedTuple):
    """All that the mode depends on."""

    prior: Gaussian
    data: Observations  # its H only holds the place of the Jacobian
    constants: list[Array]
    args: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Model:
    """The rest."""

    f: Traced
    implementation: str | None

    def posed_at(self, theta: Array, inputs: Inputs) -> Posed:
        """The problem whose model is f(θ) + J(x - θ), for θ of shape (..., n)."""
        value, J = _touch(self.f, theta, with_axes(inputs.constants, theta.ndim - 1), inputs.args)
        p = inputs.data.problem(inputs.prior)
        y = p.y - finite(value)[..., None] + times(finite(J), finite(theta)[..., None, :])[..., None]
        return pose(p.replace(H=jnp.where(jnp.isfinite(value)[..., None], J, jnp.nan), y=y), inputs.prior._cov)


def _values_and_jacobians(f: Traced, theta: Array, constants: Any, args: Any) -> tuple[Array, Array]:
    def one(theta: Array, constants: Any, args: Any) -> tuple[Array, Array]:
        return linearise(lambda theta: f(constants, theta, *args), theta, jnp.eye(len(theta), dtype=theta.dtype))

    return over_problems(one, theta.ndim - 1)(theta, constants, args)


_touch = jax.custom_jvp(_values_and_jacobians, nondiff_argnums=(0,))
_touch.defjvp(with_promotion(lambda f, *both: jvp_past_nan(partial(_values_and_jacobians, f), *both)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_mode(model: Model, theta: Array, is_mode: Array, inputs: Inputs) -> Array:
    """θ, with the derivatives of the mode where it is one. Elsewhere it has none."""
    return theta


@as_mode.defjvp
@with_promotion
def _as_mode_jvp(model: Model, primals: Any, tangents: Any) -> tuple[Array, Array]:
    theta, (_, is_mode, inputs) = as_mode(model, *primals), primals
    rank, identity = theta.ndim - 1, jnp.eye(theta.shape[-1], dtype=theta.dtype)

    def step(inputs: Inputs) -> tuple[Array, Solution]:
        s = model.posed_at(theta, inputs).solve(model.implementation, ["multiplier"])
        return s.mean, s

    def hessian(theta: Array, weights: Array, rows: Array, constants: Any, args: Any) -> Array:
        return weighted_hessian(lambda x: model.f(constants, x, *args), theta, identity, weights[:, 0], rows[:, 0])

    _, change, s = jax.jvp(step, (inputs,), (tangents[2],), has_aux=True)
    rows = jnp.broadcast_to(observed(inputs.data.problem(inputs.prior)), s.multiplier.shape)
    S = over_problems(hessian, rank)(theta, s.multiplier, rows, with_axes(inputs.constants, rank), inputs.args)
    is_mode = is_mode[..., None, None]
    G, S = jnp.where(is_mode, finite(s.factor), 0), jnp.where(is_mode, finite(S), 0)
    GS = matmul(G.mT, S)
    L = cholesky(eye_like(G) - matmul(GS, G))
    L = jnp.where(every(jnp.isfinite(L)), L, eye_like(L))  # in a valley of equal modes
    response = identity + matmul(G, solve_adjoint(L, solve_lower(L, GS)))
    return theta, matmul(response, jnp.where(is_mode, change, 0))[..., 0]
