"""The mean and the variances of a map of a Gaussian by the shortest way, for use within a trace.

`affine` and `marginal` give a Cholesky factor, which the next solve needs. Under ``jit`` these moments are offered
beside it, and whichever is not read is not computed. Each function gives a mean of the shape and the type of `like`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arguments import take
from .._base import Results, anywhere, every, finite, jit, nan_unless, product, real_type, with_rank
from .._covariance import Cholesky, Covariance, with_open
from .._solver import Solution, run_in_slices
from .mapped import Mapped, for_solver

Moments = tuple[Array, Solution]  # the mean, (..., k), and the var and cov


@jit
def mapped(mean: Array, cov: Cholesky, A: Array, like: Array) -> Moments:
    """Those of Aθ."""
    A, k = A.astype(like.dtype), A.shape[-2]
    lazy = Mapped._from_fields(A, cov, jnp.zeros((1, 1), real_type(A.dtype)))
    # To look for flat directions and failures row by row costs several times what the variances do.
    is_unusual = anywhere(~jnp.isfinite(lax.stop_gradient(cov.factor.sum() + A.sum())))
    like_var = {"var": jnp.zeros((k, 1), lazy.noise.dtype)}
    var = lax.cond(
        is_unusual, lambda: run_in_slices(like_var, _any_variances, (lazy,))["var"], lambda: lazy._finite_variances()
    )
    return product(A, mean[..., None].astype(A.dtype))[..., 0], Solution(var=var, cov=lazy._matrix(k))


def _any_variances(lazy: Mapped) -> Results:
    return {"var": lazy._variances(lazy.A.shape[-2])}


@jit
def shifted(moments: Moments, b: Array | None, noise: Covariance | None, like: Array) -> Moments:
    """Those of θ + b + w. As in the factor, one number that is invalid makes all NaN."""
    (mean, summaries), k = moments, like.shape[-1]
    mean, var, cov = (jnp.zeros_like(like) + mean + (0 if b is None else b))[..., None], summaries.var, summaries.cov
    is_valid = every(jnp.isfinite(mean))
    if noise is not None:
        noise = for_solver(noise)
        is_valid &= every(noise._variances(k) >= 0)
        var, cov = var + noise._variances(k), finite(cov) + finite(noise._matrix(k))
    invalid = nan_unless(every(var >= 0), var)
    summaries = Solution(var=var + invalid, cov=with_open(cov, var == jnp.inf) + invalid)
    mean = (mean + nan_unless(is_valid, mean))[..., 0].astype(like.dtype)
    return mean, jax.tree.map(lambda a: with_rank(a, like.ndim + 1), summaries)


@jit
def picked(mean: Array, cov: Cholesky, summaries: Solution | None, index: Array, like: Array) -> Moments:
    """Those of the coordinates at `index`."""
    n = mean.shape[-1]
    whole = summaries or Solution(var=cov._variances(n), cov=cov._matrix(n))
    part = Solution(var=take(whole.var, index, -2), cov=take(take(whole.cov, index, -2), index, -1))
    return jnp.zeros_like(like) + take(mean, index, -1), part
