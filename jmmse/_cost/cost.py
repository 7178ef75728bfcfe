"""The posterior cost E[|u - θ|² given y], and the check that an estimate minimises it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arguments import COORDINATES, OBSERVATIONS, as_array, broadcast_batches, check_implementation, pair_labels
from .._base import Pytree, abs2, is_traced, jit, roundoff
from .._gaussian import Gaussian
from .._info import EstimationError, Info, float64_advice, raise_if_known
from .._mixture import Mixture, for_each_component
from .._observations import Observations, observations
from .._penalty import pose
from .._posterior import posterior
from .._solver import Form, observed
from .laplace import moments
from .rows import ROUNDINGS


class Verification(Pytree):
    """What `verify` found.

    Attributes:
        gradient: Of the posterior cost, ``(..., n)``. It is 2(u - E[θ given y]), if complex too.
        tolerance: The largest gradient that rounding explains, ``(..., n)``. Both are NaN if the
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

    The expectation is taken by Bayes' rule, from the prior density times the likelihood, so it
    does not take the solver's mean or covariance on trust.

    Args:
        u: Shape ``(..., n)``. Its leading axes broadcast against the batch.
        prior, H, y, noise, mask, check, implementation: As for `posterior`.

    Returns:
        One real cost per problem; NaN for one that failed, or whose covariance from the solver
        does not fit the prior and the likelihood.

    Raises:
        EstimationError: If a problem has no cost and `check` is true.

    >>> prior = jmmse.Gaussian([0.0], 1.0)
    >>> cost = jmmse.posterior_cost([[0.5], [1.5], [2.5]], prior, [[1.0]], [3.0], noise=1.0)
    >>> [round(c, 3) for c in cost.tolist()]
    [1.5, 0.5, 1.5]
    """
    estimate, data = _arguments(u, prior, H, y, noise, mask, implementation)
    cost, info, all_ok, without_cost = _posterior_cost(estimate, prior, data, implementation)
    if check:
        raise_if_known(info, all_ok)
        if not is_traced(without_cost) and without_cost:
            raise EstimationError(
                f"For {without_cost} of {info.status.size} problems the posterior's covariance does not match the "
                "curvature of the prior times the likelihood at this precision, so Bayes' rule gives no cost. Centre "
                f"the columns of H.{float64_advice(cost.dtype)} With check=False, those problems get NaN."
            )
    return cost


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
    estimate, data = _arguments(u, prior, H, y, noise, mask, implementation)
    report, info, all_ok = _verify(estimate, prior, data, implementation)
    if check:
        raise_if_known(info, all_ok)
    return report


def _arguments(
    u: Any, prior: Any, H: Any, y: Any, noise: Any, mask: Any, implementation: Any
) -> tuple[Array, Observations]:
    """The estimate and the data, checked."""
    if not isinstance(prior, (Gaussian, Mixture)):
        raise TypeError(
            f"prior must be a jmmse.Gaussian or a jmmse.Mixture, not {type(prior).__name__}. u comes first."
        )
    if isinstance(u, (Gaussian, Mixture)):
        raise TypeError("u must be an estimate of shape (..., n), not a distribution: pass its .mean.")
    check_implementation(implementation)
    estimate, n = as_array(u, "u"), prior._size
    if estimate.shape[-1:] != (n,):
        raise ValueError(f"u must have shape (..., {n}), since the prior has {n} coordinates, not {estimate.shape}.")
    data = observations(n, prior.batch_shape, H, y, noise, mask, prior)
    pair_labels(u=(u, COORDINATES), prior=(prior, COORDINATES), H=(H, OBSERVATIONS, COORDINATES))
    return estimate, data


class _Expectation(NamedTuple):
    """The posterior by Bayes' rule. Its mean is centre + shift: adding them would round the shift away."""

    centre: Array  # (..., n)
    shift: Array  # (..., n)
    mmse: Array  # (...)
    tolerance: Array  # (..., n), on the mean
    ok: Array  # (...), whether the problem was solved and Bayes' rule could be applied

    def cost(self, estimate: Array) -> Array:
        # NaN is written last, so that a failed problem reaches no shared gradient.
        centre, shift = (jnp.where(self.ok[..., None], a, 0) for a in (self.centre, self.shift))
        return jnp.where(self.ok, abs2(estimate - centre - shift).sum(-1) + self.mmse, jnp.nan)


@partial(jit, static_argnames="implementation")
def _posterior_cost(
    estimate: Array, prior: Gaussian | Mixture, data: Observations, implementation: str | None
) -> tuple[Array, Info, Array, Array]:
    """The cost, the solver's `Info`, whether it solved every problem, and how many have no cost."""
    e, info = _expectation(prior, data, implementation)
    broadcast_batches(u=estimate.shape[:-1], the_batch=e.mmse.shape)
    return e.cost(estimate), info, info.ok.all(), (~e.ok).sum()


@partial(jit, static_argnames="implementation")
def _verify(
    estimate: Array, prior: Gaussian | Mixture, data: Observations, implementation: str | None
) -> tuple[Verification, Info, Array]:
    e, info = _expectation(prior, data, implementation)
    broadcast_batches(u=estimate.shape[:-1], the_batch=e.mmse.shape)
    own_rounding = roundoff(estimate.dtype) * jnp.abs(estimate)
    gradient = jnp.conj(jax.grad(lambda estimate: e.cost(estimate).sum())(estimate + jnp.zeros_like(e.centre)))
    gradient, tolerance = (jnp.where(e.ok[..., None], a, jnp.nan) for a in (gradient, 2 * (e.tolerance + own_rounding)))
    ok = (jnp.isfinite(tolerance) & (jnp.abs(gradient) <= tolerance)).all(-1)
    status = info.status + jnp.zeros_like(ok, info.status.dtype)
    return Verification._from_fields(gradient, tolerance, ok, status), info, info.ok.all()


def _expectation(prior: Any, data: Observations, implementation: str | None) -> tuple[_Expectation, Info]:
    post, info = posterior(
        prior, data.H, data.y, noise=data.noise, mask=data.mask, check=False, implementation=implementation
    )
    centre, mmse = post.mean, post.mmse
    # Bayes' rule corrects a right solver by 0 whatever the inputs, so the derivatives are the solver's.
    fixed = lax.stop_gradient((_as_mixture(prior), data, _as_mixture(post), centre))
    e = _by_bayes_rule(*fixed, implementation)
    return e._replace(centre=centre, mmse=e.mmse + (mmse - lax.stop_gradient(mmse)), ok=e.ok & info.ok), info


def _by_bayes_rule(
    prior: Mixture, data: Observations, post: Mixture, centre: Array, implementation: str | None
) -> _Expectation:
    """`post`, whose mean is `centre`, only says where to look."""
    claimed = post.components
    claimed_sd = jnp.sqrt(claimed._cov._variances(prior._size))
    p = for_each_component(prior, data)
    posed = pose(p, prior._components._cov)
    each = moments(posed.problem, claimed.mean[..., None], claimed_sd, implementation)

    # Which components an exact observation rules out is a matter of rank, and is left to the solver.
    exact = (observed(p) & (p.noise == 0)).any((-2, -1))[..., None] if p.noise_form == Form.DIAGONAL else False
    log_weights = prior.log_weights[..., None] + (each.log_evidence + posed.log_constant)[..., 0]
    ruled_out = (post.log_weights[..., None] == -jnp.inf) & (exact | ~jnp.isfinite(log_weights))
    absent = ruled_out | (prior.log_weights[..., None] == -jnp.inf)
    log_weights = jax.nn.log_softmax(jnp.where(absent, -jnp.inf, log_weights), -2)
    # The solver's weights, too, stand unless they are shown wrong. Normalising doubles the error in a log weight.
    error = 2 * jnp.where(absent, 0, each.log_evidence_error[..., 0]).max(-2, keepdims=True)
    claimed_log_weights = post.log_weights[..., None] + jnp.zeros_like(log_weights)
    agree = (absent | (jnp.abs(log_weights - claimed_log_weights) <= error)).all(-2, keepdims=True)
    weights = jnp.exp(jnp.where(agree, claimed_log_weights, log_weights))

    def average(a: Array) -> Array:
        return jnp.where(weights == 0, 0, weights * a).sum(-2)

    shifts = claimed.mean - centre[..., None, :] + each.shift[..., 0]
    shift = average(shifts)
    apart = jnp.abs(shifts - shift[..., None, :])
    var, u = average(each.var[..., 0] + apart**2), roundoff(centre.dtype)
    # An error in a component's log weight moves the mean by that much of their distance.
    errors = each.shift_error[..., 0] + apart * each.log_evidence_error[..., 0] + ROUNDINGS * u * jnp.abs(claimed.mean)
    # Within 4√u standard deviations of its minimum, the cost changes by 16 roundings at most.
    tolerance = 4 * u**0.5 * jnp.sqrt(var) + average(errors)
    # A weight that was found from a wrong factor is wrong too, so even a component that seems to have none counts.
    trusted = (each.trusted[..., 0] | absent).all((-2, -1))
    return _Expectation(centre, shift, var.sum(-1), tolerance, trusted & jnp.isfinite(var).all(-1))


def _as_mixture(d: Gaussian | Mixture) -> Mixture:
    if isinstance(d, Mixture):
        return d
    rank = len(d.batch_shape)
    return Mixture(jnp.zeros(1, jnp.float32), jax.tree.map(lambda a: jnp.expand_dims(a, rank), d))
