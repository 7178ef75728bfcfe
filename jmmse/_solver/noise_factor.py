"""The solve for a noise that was given as a factor N, whose digits N Nᴴ may not keep.

That matrix is tried first, since it is far cheaper. What it cannot answer is solved with the noise among the unknowns:
y = [H N] [θ; z] exactly, for a standard normal z. That has the same covariance of y, and the same posterior of θ.
"""

import dataclasses
from collections.abc import Collection

import jax.numpy as jnp

from .._base import Outputs, Results, beside, block_diagonal, diagonal, in_float64, operands, stack
from . import primitives
from .fallback import fall_back
from .inputs import observed
from .problem import Form, Problem, Solution, Status, describe_output, multiplied_out


def solve(p: Problem, implementation: str | None, extras: Collection[str] = ()) -> Solution:
    """The posteriors of a batch, with the `EXTRAS` that are asked for.

    Shared models are factored once, and under ``jit`` an output that is not used is not computed.
    """
    if p.noise_factor is None:
        return primitives.solve(p, implementation, extras)
    p = operands(multiplied_out(p).marked().replace(fast_only=False))
    first = primitives.solve(p.replace(noise_factor=None), implementation, extras)
    retry = (first.status == Status.INVALID_NOISE) | (first.status == Status.IMPRECISE_COVARIANCE)
    retry &= ~(jnp.isnan(diagonal(p.noise)) & observed(p)).any(-2, keepdims=True)
    usual = first.as_results()
    route = _WithNoiseUnknown(implementation, tuple(extras))
    return Solution(**fall_back(usual, retry, _in_float64, p, solver=route, names=tuple(usual)))


def _in_float64(p: Problem, solver: "_WithNoiseUnknown", names: Collection[str]) -> Results:
    return in_float64(solver, p, tuple(describe_output(name, p) for name in names))


@dataclasses.dataclass(frozen=True)
class _WithNoiseUnknown:
    implementation: str | None
    extras: tuple[str, ...]

    def __call__(self, p: Problem, _: Outputs) -> Results:
        n, implementation = p.H.shape[-1], self.implementation or primitives.PREFER_KERNEL
        s = primitives.solve(_augmented(p), implementation, self.extras)
        results = s.as_results()
        results |= {name: results[name][..., :n, :] for name in ("mean", "var", "gain") if name in results}
        # The joint factor is singular, and its derivative is held otherwise than that of a regular block of it.
        zero = jnp.zeros((n, 1), p.H.dtype)
        own = primitives.without_observations(
            zero, s.factor[..., :n, :], s.slack[..., :n, :n], Form.FACTOR, implementation
        )
        return results | {"cov": s.cov[..., :n, :n], "factor": own.factor, "slack": own.slack}


def _augmented(p: Problem) -> Problem:
    """`p` in the unknowns [θ; z]. Rows beyond those of the factor keep their own variances."""
    (m, n), (k, r) = p.H.shape[-2:], p.noise_factor.shape[-2:]
    if p.prior_form == Form.DIAGONAL:
        prior = stack(p.prior * jnp.ones((n, 1), p.prior.dtype), jnp.ones((r, 1), p.prior.dtype))
    else:
        prior = block_diagonal(p.prior, r, 1)
    return p.replace(
        mean=stack(p.mean, jnp.zeros((r, 1), p.H.dtype)),
        prior=prior,
        slack=None if p.slack is None else block_diagonal(p.slack, r, 0),
        H=beside(p.H, stack(p.noise_factor, jnp.zeros((m - k, r), p.H.dtype))),
        noise=jnp.where(jnp.arange(m)[:, None] < k, 0, diagonal(p.noise)),
        mask=observed(p),
        noise_form=Form.DIAGONAL,
        noise_factor=None,
    )
