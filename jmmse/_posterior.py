"""The posterior of the linear Gaussian model."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ._arguments import COORDINATES, check_implementation
from ._base import float_type, is_traced, jit
from ._deferral import Outcome, as_outcome, as_solution, in_two_steps
from ._gaussian import Gaussian, is_penalty
from ._info import CAUSES_WITH_REGRESS, Info, raise_if_known
from ._mixture import Mixture, mixture_posterior
from ._observations import Observations, observations
from ._penalty import pose
from ._solver import Form, Solution, Status, gains_by_view, solve

Prior = TypeVar("Prior", Gaussian, Mixture)


def posterior(
    prior: Prior,
    H: Any,
    y: Any,
    *,
    noise: Any,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Prior, Info]:
    """The distribution of θ given y = Hθ + w, for a batch of independent problems.

    With θ ~ N(μ, P), w ~ N(0, R) and K = PHᴴ(HPHᴴ + R)⁻¹, the posterior has mean μ + K(y - Hμ),
    the minimum mean square error estimate, and covariance P - KHP. Leading axes broadcast.

    Args:
        prior: A `Gaussian` over n coordinates, or a `Mixture`, whose components are each updated
            so and reweighted by their evidence.
        H: Shape ``(..., m, n)``.
        y: Shape ``(..., m)``.
        noise: The covariance of w, in any form that `Gaussian` takes. A variance of 0 is an exact
            observation and ``inf`` a missing one. A matrix must be positive definite.
        mask: Boolean, ``(..., m)``, true where y is observed. What lies under a false is never
            used. A masked array brings its own mask.
        check: Whether a failed problem raises, outside ``jit`` and ``vmap``. Otherwise it gets
            NaN and a status.
        implementation: ``"native"`` for the fused kernel, ``"xla"`` for plain JAX, or None for
            the fastest.

    Returns:
        The posterior, of the prior's type, and an `Info` with each problem's log evidence, χ² and status.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> prior = jmmse.Gaussian([0.0], 1.0)
    >>> post, info = jmmse.posterior(prior, [[1.0], [1.0], [1.0]], [1.0, 2.0, 3.0], noise=1.0)
    >>> post.mean, post.var
    (Array([1.5], dtype=float32), Array([0.25], dtype=float32))
    """
    check_prior(prior)
    check_implementation(implementation)
    data = observations(prior._size, prior.batch_shape, H, y, noise, mask, prior)
    if isinstance(prior, Mixture):
        post, info, all_ok = mixture_posterior(prior, data, implementation)
    elif is_traced((prior, data)):  # what is not read then costs nothing
        (post, info, all_ok), summaries = _with_summaries(prior, data, implementation)
        post = post._with_summaries(summaries)._as_proper()._with_view(partial(_view, prior, data, implementation))
    else:
        post, info, all_ok = in_two_steps(_start, _finish, (prior, data, implementation), check)
    if check:
        raise_if_known(info, all_ok, causes_for(prior))
    return post._with_labels(data.labels.of(COORDINATES)), info


def causes_for(prior: Any) -> dict[Status, str]:
    """`regress` is no remedy under a `Mixture`, which it does not take."""
    return {} if isinstance(prior, Mixture) else CAUSES_WITH_REGRESS


def check_prior(prior: Any) -> None:
    if not isinstance(prior, (Gaussian, Mixture)):
        raise TypeError(f"prior must be a jmmse.Gaussian(mean, cov) or a jmmse.Mixture, not {type(prior).__name__}.")


@partial(jit, static_argnames="implementation")
def _with_summaries(prior: Gaussian, data: Observations, implementation: str | None) -> tuple[Outcome, Solution]:
    s = pose(data.problem_with_factor(prior), prior._cov).solve(implementation)
    return as_outcome(s), Solution(cov=s.cov, var=s.var)


def _view(prior: Gaussian, data: Observations, implementation: str | None, A: Array) -> Gaussian | None:
    """The posterior of Aθ, if that is cheaper without the posterior of θ."""
    (m, n), k = data.H.shape[-2:], A.shape[-2]
    is_posed_anew = is_penalty(prior._cov) or data.noise._form == Form.FACTOR
    if is_posed_anew or not all(isinstance(size, int) for size in (m, n, k)) or not gains_by_view(m, n, k):
        return None
    viewed, summaries = _solve_view(prior, data, A, implementation)
    return viewed._with_summaries(summaries)._as_proper()


@partial(jit, static_argnames="implementation")
def _solve_view(prior: Gaussian, data: Observations, A: Array, implementation: str | None) -> tuple[Gaussian, Solution]:
    dtype = float_type(A, *jax.tree.leaves((prior, data)))
    p = data._replace(H=jnp.asarray(data.H, dtype)).problem(prior)
    s = solve(p.replace(view=A.astype(dtype)), implementation)
    return Gaussian._from_solution(s), Solution(cov=s.cov, var=s.var)


@partial(jit, static_argnames=("implementation", "fast_only"))
def _start(prior: Gaussian, data: Observations, implementation: str | None, fast_only: bool) -> Outcome:
    p = data.problem_with_factor(prior).replace(fast_only=fast_only)
    return as_outcome(pose(p, prior._cov).solve(implementation))


@partial(jit, static_argnames="implementation")
def _finish(prior: Gaussian, data: Observations, implementation: str | None, earlier: tuple[Gaussian, Info]) -> Outcome:
    return as_outcome(pose(data.problem(prior), prior._cov).solve_pending(as_solution(*earlier), implementation))
