"""The posterior cost E[|u - θ|² given y], and the check that an estimate minimises it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arguments import as_array, broadcast_batches, check_implementation
from .._base import Pytree, abs2, jit, roundoff
from .._gaussian import Gaussian
from .._info import Info, raise_if_known
from .._mixture import Mixture, for_each_component
from .._observations import Observations, observations
from .._posterior import posterior
from .._solver import Form, observed
from .cubature import ROUNDINGS, moments


class Verification(Pytree):
    """What `verify` found.

    Attributes:
        gradient: Of the posterior cost, ``(..., n)``. It is 2(u - E[θ given y]), if complex too.
        tolerance: The largest gradient that rounding explains, ``(..., n)``. It is NaN if the
            problem failed, or if the solver's covariance does not fit the prior and the likelihood.
        ok: Whether the gradient is within the tolerance in every coordinate, ``(...)``.
        status: A `Status` as an integer, ``(...)``, as `posterior` gives it.

    >>> report = jmmse.verify([2.0], jmmse.Gaussian([0.0], 1.0), [[1.0]], [3.0], noise=1.0)
    >>> print(f"{report.gradient[0]:.3f} {report.tolerance[0]:.3f} {report.ok}")
    1.000 0.001 False
    """

    _fields = ("gradient", "tolerance", "ok", "status")
    gradient: Array
    tolerance: Array
    ok: Array
    status: Array


def posterior_cost(
    u: Any,
    prior: Gaussian | Mixture,
    H: Any,
    y: Any,
    *,
    noise: Any,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> Array:
    """The mean square error of the estimate u given the data, E[|u - θ|² given y].

    The expectation is taken by Bayes' rule, on nodes weighted by the prior density times the
    likelihood, so it does not take the solver's mean on trust.

    Args:
        u: Shape ``(..., n)``. Its leading axes broadcast against the batch.
        prior, H, y, noise, mask, check, implementation: As for `posterior`.

    Returns:
        One real cost per problem; NaN for one that failed.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> prior = jmmse.Gaussian([0.0], 1.0)
    >>> cost = jmmse.posterior_cost([[0.5], [1.5], [2.5]], prior, [[1.0]], [3.0], noise=1.0)
    >>> [round(c, 3) for c in cost.tolist()]
    [1.5, 0.5, 1.5]
    """
    return _run(_posterior_cost, u, prior, H, y, noise, mask, check, implementation)


def verify(
    u: Any,
    prior: Gaussian | Mixture,
    H: Any,
    y: Any,
    *,
    noise: Any,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> Verification:
    """Whether u is the MMSE estimate: whether the gradient of `posterior_cost` vanishes there.

    The gradient comes from automatic differentiation. In each coordinate u may be off by a share of
    the posterior's standard deviation (1e-3 in float32, 4e-8 in float64), plus what rounding
    the inputs could do to the mean.

    Args:
        u: Shape ``(..., n)``, from any source. Its leading axes broadcast against the batch.
        prior, H, y, noise, mask, check, implementation: As for `posterior`.

    Returns:
        A `Verification`. A u that is not optimal raises nothing: its ``ok`` is false.

    Raises:
        EstimationError: If a problem has no posterior and `check` is true.

    >>> prior = jmmse.Gaussian([0.0], 1.0)
    >>> jmmse.verify([[1.5], [1.51]], prior, [[1.0]], [3.0], noise=1.0).ok.tolist()
    [True, False]
    """
    return _run(_verify, u, prior, H, y, noise, mask, check, implementation)


def _run(
    operation: Any, u: Any, prior: Any, H: Any, y: Any, noise: Any, mask: Any, check: bool, implementation: Any
) -> Any:
    if not isinstance(prior, (Gaussian, Mixture)):
        raise TypeError(
            f"prior must be a jmmse.Gaussian or a jmmse.Mixture, not {type(prior).__name__}. u comes first."
        )
    if isinstance(u, (Gaussian, Mixture)):
        raise TypeError("u must be an estimate of shape (..., n), not a distribution: pass its .mean.")
    check_implementation(implementation)
    u, n = as_array(u, "u"), prior._size
    if u.shape[-1:] != (n,):
        raise ValueError(f"u must have shape (..., {n}), since the prior has {n} coordinates, not {u.shape}.")
    seen = observations(n, prior.batch_shape, H, y, noise, mask)
    result, info, all_ok = operation(u, prior, seen, implementation)
    if check:
        raise_if_known(info, all_ok)
    return result


class _Expectation(NamedTuple):
    """The posterior by Bayes' rule. Its mean is centre + shift: adding them would round the shift away."""

    centre: Array  # (..., n)
    shift: Array  # (..., n)
    mmse: Array  # (...)
    tolerance: Array  # (..., n), on the mean
    info: Info

    def cost(self, u: Array) -> Array:
        # NaN is written last, so that a failed problem reaches no shared gradient.
        ok = self.info.ok
        centre, shift = (jnp.where(ok[..., None], a, 0) for a in (self.centre, self.shift))
        return jnp.where(ok, abs2(u - centre - shift).sum(-1) + self.mmse, jnp.nan)


@partial(jit, static_argnames="implementation")
def _posterior_cost(
    u: Array, prior: Gaussian | Mixture, seen: Observations, implementation: str | None
) -> tuple[Array, Info, Array]:
    e = _expectation(prior, seen, implementation)
    broadcast_batches(u=u.shape[:-1], the_batch=e.mmse.shape)
    return e.cost(u), e.info, e.info.ok.all()


@partial(jit, static_argnames="implementation")
def _verify(
    u: Array, prior: Gaussian | Mixture, seen: Observations, implementation: str | None
) -> tuple[Verification, Info, Array]:
    e = _expectation(prior, seen, implementation)
    broadcast_batches(u=u.shape[:-1], the_batch=e.mmse.shape)
    own_rounding = roundoff(u.dtype) * jnp.abs(u)
    u = u + jnp.zeros_like(e.centre)
    gradient = jnp.conj(jax.grad(lambda u: e.cost(u).sum())(u))
    gradient, tolerance = (
        jnp.where(e.info.ok[..., None], a, jnp.nan) for a in (gradient, 2 * (e.tolerance + own_rounding))
    )
    ok = (jnp.isfinite(tolerance) & (jnp.abs(gradient) <= tolerance)).all(-1)
    status = e.info.status + jnp.zeros_like(ok, e.info.status.dtype)
    return Verification._from_fields(gradient, tolerance, ok, status), e.info, e.info.ok.all()


def _expectation(prior: Any, seen: Observations, implementation: str | None) -> _Expectation:
    post, info = posterior(
        prior, seen.H, seen.y, noise=seen.noise, mask=seen.mask, check=False, implementation=implementation
    )
    centre, mmse = post.mean, post.mmse
    # Bayes' rule corrects a right solver by 0 whatever the inputs, so the derivatives are the solver's.
    fixed = lax.stop_gradient((_as_mixture(prior), seen, _as_mixture(post), centre))
    shift, true_mmse, tolerance = _by_bayes_rule(*fixed, implementation)
    return _Expectation(centre, shift, true_mmse + (mmse - lax.stop_gradient(mmse)), tolerance, info)


def _by_bayes_rule(
    prior: Mixture, seen: Observations, post: Mixture, centre: Array, implementation: str | None
) -> tuple[Array, Array, Array]:
    """The mean less `centre`, the MMSE and the mean's tolerance. `post` only says where to put the nodes."""
    claimed = post.components
    spread = jnp.sqrt(claimed._cov._variances(prior._size))
    p = for_each_component(prior, seen)
    each = moments(p, claimed.mean[..., None], spread, implementation)

    # Which components an exact observation rules out is a matter of rank, and is left to the solver.
    exact = (observed(p) & (p.noise == 0)).any((-2, -1))[..., None] if p.noise_form == Form.DIAGONAL else False
    log_weights = prior.log_weights[..., None] + each.log_evidence[..., 0]
    ruled_out = (post.log_weights[..., None] == -jnp.inf) & (exact | ~jnp.isfinite(log_weights))
    weights = jax.nn.softmax(jnp.where(ruled_out, -jnp.inf, log_weights), -2)

    def average(a: Array) -> Array:
        return jnp.where(weights == 0, 0, weights * a).sum(-2)

    shifts = claimed.mean - centre[..., None, :] + each.shift[..., 0]
    shift = average(shifts)
    apart = jnp.abs(shifts - shift[..., None, :])
    var, u = average(each.var[..., 0] + apart**2), roundoff(centre.dtype)
    errors = each.shift_error[..., 0] + apart * each.log_evidence_error[..., 0] + ROUNDINGS * u * jnp.abs(claimed.mean)
    tolerance = 4 * u**0.5 * jnp.sqrt(var) + average(jnp.where(each.trusted[..., 0], errors, jnp.nan))
    return shift, var.sum(-1), tolerance


def _as_mixture(d: Gaussian | Mixture) -> Mixture:
    if isinstance(d, Mixture):
        return d
    rank = len(d.batch_shape)
    return Mixture(jnp.zeros(1, jnp.float32), jax.tree.map(lambda a: jnp.expand_dims(a, rank), d))
