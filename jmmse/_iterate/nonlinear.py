"""The Gaussian at the mode of a nonlinear model's posterior."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arguments import (
    COORDINATES,
    OBSERVATIONS,
    as_array,
    broadcast_batches,
    check_implementation,
    check_vectors,
    pair_labels,
    split_mask,
)
from .._base import float_type, jit, with_promotion
from .._gaussian import Gaussian
from .._info import Info, raise_if_known
from .._mixture import Mixture
from .._observations import Observations, check_data
from .._posterior import check_prior
from .._solver import Status
from .approximation import approximate
from .arguments import check_function, check_real, checked_args, checked_steps, trace_one
from .batches import on_each_device, with_axes
from .linearised import Inputs, Model

Prior = TypeVar("Prior", Gaussian, Mixture)

CAUSES = {
    Status.INVALID_H: "f or its derivative is NaN or inf at the start, in a row that is observed. Pass a start at "
    "which both are finite (the default is the prior's mean), look for NaN in start and args, or leave that row out "
    "with mask.",
    Status.UNDETERMINED: "where the search ended, f does not change along a direction in which the prior is flat. Give "
    "that coordinate a finite prior variance, add observations, or pass a start nearer the answer.",
    Status.ILL_CONDITIONED: "where the search ended, the derivatives of f in its unknowns are so nearly dependent that "
    "rounding could change the answer. Drop a redundant unknown, narrow the prior, or pass a start nearer the answer.",
    Status.IMPRECISE_Y: "y, or an unknown's part in it, is so large beside the noise that rounding hides the mode. "
    "Subtract a reference from y and f, or from that unknown, or give a noise of 0 if y is exact.",
    Status.OVERFLOW: "a number in the problem or in its answer is too large for this precision, such as χ² at the "
    "start. Pass a start nearer the answer, or rescale y, f, the noise and the prior to units nearer 1.",
}


def laplace(
    prior: Prior,
    f: Callable[..., Any],
    y: Any,
    *,
    noise: Any,
    args: tuple[Any, ...] = (),
    start: Any = None,
    max_steps: int = 100,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Prior, Info]:
    """The Gaussian at the posterior's mode, given y = f(θ, *args) + w, for a batch of independent problems.

    Its covariance is that of `posterior` for f linearised at the mode. With a flat prior this is nonlinear least
    squares. Each problem takes damped Gauss-Newton steps until it has arrived, and the unknowns need no scaling. A step
    to where f is not finite is shortened. Status ``OK`` means within a twentieth of a standard deviation of a local
    mode, by the true curvature. Derivatives are those of the answer, and reach what f closes over.

    Args:
        prior: A real `Gaussian` over n coordinates, or a `Mixture`, whose components each find a mode of their own
            and are reweighted by their evidence.
        f: Written in JAX for one problem, from shape ``(n,)`` to ``(m,)``. It needs two derivatives in forward mode.
        y: Real, of shape ``(..., m)``.
        noise, mask, check, implementation: As for `posterior`.
        args: Arrays that differ between problems, each with the batch's axes first. Close over what they share.
        start: Shape ``(..., n)``. The default is the prior's mean. For a `Mixture` it is ``(..., K, n)``.
        max_steps: For each problem. One that needs more has status ``NOT_CONVERGED``, and keeps its last point.

    Returns:
        The posterior, and an `Info`. Its ``chi2`` is that of f itself, prior term included, and its evidence is that
        of the linearised model.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> t = np.array([0.0, 1.0, 2.0, 3.0])
    >>> flat = jmmse.Gaussian([1.0, 1.0], np.inf)
    >>> post, info = jmmse.laplace(flat, lambda p: p[0] * jnp.exp(-p[1] * t), [8.1, 3.9, 2.0, 1.1], noise=0.01)
    >>> print(f"{post.mean[1]:.2f} ± {post.std[1]:.2f}, χ² = {info.chi2:.1f}")
    0.70 ± 0.02, χ² = 2.5
    """
    check_prior(prior)
    check_function(f, "f", "f(theta, *args)")
    check_implementation(implementation)
    data, start, batch = _checked(prior, y, noise, mask, start)
    args, rank = checked_args(args, batch, "prior, y, noise, mask and start"), len(batch)
    run = partial(_run, f, checked_steps(max_steps), implementation)
    post, info = on_each_device(run, (_aligned(prior, data._replace(H=None), start, args, rank),), rank)
    if check:
        raise_if_known(info, info.ok.all(), CAUSES)
    return post._with_labels(data.labels.of(COORDINATES)), info


def _checked(prior: Any, y: Any, noise: Any, mask: Any, start: Any) -> tuple[Observations, Any, tuple[int, ...]]:
    """The observations, the start, and the batch's shape."""
    n, shape, batches = prior._size, np.shape(split_mask(y, "y")[0]), {"prior": prior.batch_shape}
    if not shape or not shape[-1]:
        raise ValueError(f"y must have shape (..., m) with m ≥ 1, not {shape}. For one observation, pass [y].")
    array = None if start is None else as_array(start, "start")
    if array is not None:
        check_vectors("start", array.shape, n, "an entry for each coordinate of the prior")
        batches["start"] = array.shape[:-1]
        if isinstance(prior, Mixture):
            batches["start"], count = array.shape[:-2], prior._log_weights.shape[-1]
            if array.shape[-2:-1] != (count,):
                raise ValueError(f"start must have shape (..., {count}, {n}), for each component, not {array.shape}.")
    data = check_data(np.zeros((shape[-1], n), bool), y, noise, mask, "y", f"y has {shape[-1]} entries", batches)
    check_real(prior=prior, y=data.y, noise=data.noise, start=array)
    labels = pair_labels(
        prior=(prior, COORDINATES),
        start=(start, COORDINATES),
        y=(y, OBSERVATIONS),
        noise=(data.noise, OBSERVATIONS),
        mask=(mask, OBSERVATIONS),
    )
    masks = {f"mask {i}": a.shape[:-1] for i, a in enumerate(data.masks)}
    batch = broadcast_batches(**batches, **masks, y=shape[:-1], noise=data.noise._batch_shape)
    return data._replace(labels=labels), array, batch


class _Aligned(NamedTuple):
    """Every leaf starts with the batch's axes, and under a mixture then has one that counts the components."""

    prior: Gaussian
    log_weights: Array | None
    start: Array | None
    data: Observations
    args: tuple[Any, ...]


@partial(jit, static_argnames="rank")
def _aligned(prior: Any, data: Observations, start: Any, args: Any, rank: int) -> _Aligned:
    y, *masks = (with_axes(a, rank + 1 - a.ndim) for a in (data.y, *data.masks))
    data = Observations(None, y, with_axes(data.noise, rank - len(data.noise._batch_shape)), tuple(masks))
    prior, log_weights = with_axes(prior, rank - len(prior.batch_shape)), None
    if isinstance(prior, Mixture):
        prior, log_weights = prior._components, prior._log_weights
        data, args = jax.tree.map(lambda a: jnp.expand_dims(a, rank), (data, args))
    start = None if start is None else with_axes(start, prior._mean.ndim - start.ndim)
    return _Aligned(prior, log_weights, start, data, args)


def _run(f: Callable[..., Any], max_steps: Any, implementation: str | None, a: _Aligned) -> Any:
    dtype, rank = with_promotion(float_type)(*jax.tree.leaves(a._replace(args=()))), a.data.y.ndim - 1
    checked = partial(_checked_value, a.data.y.shape[-1], dtype)
    traced, constants, mean, args = trace_one(f, checked, a.prior._mean.astype(dtype), a.args, rank, a)
    if traced.result.dtype != dtype:  # f holds numbers of a wider type
        traced, constants, mean, args = trace_one(f, checked, mean.astype(traced.result.dtype), args, rank)
    inputs = Inputs(Gaussian._from_fields(mean, a.prior._cov), a.data, constants, args)
    return approximate(Model(traced, implementation), inputs, a.log_weights, a.start, max_steps)


def _checked_value(m: int, dtype: Any, value: Any) -> Array:
    if not isinstance(value, (jax.Array, np.ndarray)):
        raise TypeError(f"f must return one array, of shape ({m},), not {type(value).__name__}. Use jnp.stack.")
    if value.shape != (m,):
        raise ValueError(
            f"f must return shape ({m},), since y has {m} entries, not {value.shape}. It is written for one "
            "problem: pass what differs between problems in args, and give y the batch's axes."
        )
    check_real(**{"What f returns": value})
    return jnp.asarray(value, with_promotion(float_type)(value, dtype))
