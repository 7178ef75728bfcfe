"""The parameters under which each problem's data are likeliest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arguments import COORDINATES, as_array, pair_labels
from .._base import as_result_of, float_type, jit, with_promotion
from .._covariance import Cholesky, Factor
from .._gaussian import Gaussian, as_cholesky
from .._info import Info, raise_if_known
from .._solver import Status
from .arguments import check_function, check_real, checked_args, checked_steps, trace_one
from .ascent import Climb, Data, Examine, Search
from .batches import as_columns, on_each_device, with_axes
from .loop import iterate
from .maximum import Maximum, at_maximum, with_field
from .traced import Traced

CAUSES = {
    Status.NOT_CONVERGED: "the search did not reach a maximum in max_steps, or the evidence has no finite gradient at "
    "the start. Raise max_steps, or start again from params.mean. If the maximum lies where the model ends, as a "
    "variance of 0 does, make that variance the square or the exp of a parameter.",
}


def fit_each(
    model: Callable[..., Info], start: Any, *, args: tuple[Any, ...] = (), max_steps: int = 200, check: bool = True
) -> tuple[Gaussian, Info]:
    """The parameters that maximise ``model(params, *args).log_evidence``, for each problem of a batch on its own.

    That is maximum likelihood, or with a flat prior in the model, restricted maximum likelihood. A step on which the
    model fails is shortened. Status ``OK`` means within a twentieth of a standard deviation of a local maximum. Make a
    variance the square or the exp of a parameter, so that its best value may be 0. Derivatives are those of the answer,
    and reach what the model closes over.

    Args:
        model: Written in JAX for one problem. It takes shape ``(p,)``, and returns the `Info` of any operation.
        start: Real, of shape ``(..., p)``. Its leading axes are the batch.
        args: Arrays that differ between problems, each with the batch's axes first. Close over what they share.
        max_steps: For each problem. One that needs more has status ``NOT_CONVERGED``, and keeps its last point.
        check: As for `posterior`.

    Returns:
        A `Gaussian` whose mean is the maximum and whose covariance is the inverse of the curvature there, to a few
        percent. A parameter that the evidence leaves open has variance ``inf``. Then the model's `Info` at the maximum.
        A problem on which the model fails at the start has the model's status.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> def model(sd, y):
    ...     return jmmse.posterior(jmmse.Gaussian([0.0], np.inf), np.ones((3, 1)), y, noise=sd[0] ** 2)[1]
    >>> y = np.array([[1.0, 2.0, 3.0], [0.0, 5.0, 10.0]])
    >>> params, info = jmmse.fit_each(model, np.ones((2, 1)), args=(y,))
    >>> np.round(params.mean[:, 0].tolist(), 1).tolist()
    [1.0, 5.0]
    """
    check_function(model, "model", "model(params, *args)")
    x = as_array(start, "start")
    check_real(start=x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"start must have shape (..., p) with p ≥ 1, not {x.shape}. For one parameter, pass [start].")
    args, rank, max_steps = checked_args(args, x.shape[:-1], "start"), x.ndim - 1, checked_steps(max_steps)

    def run(x: Array, args: Any) -> tuple[Gaussian, Info]:
        traced, constants, x, args = trace_one(model, _checked_info, x, args, rank)
        return _fit_each(traced, x, constants, args, max_steps)

    params, info = on_each_device(run, (x.astype(with_promotion(float_type)(x)), args), rank)
    if check:
        raise_if_known(info, info.ok.all(), CAUSES)
    return params._with_labels(pair_labels(start=(start, COORDINATES)).of(COORDINATES)), info


def _checked_info(info: Any) -> Info:
    if not isinstance(info, Info):
        raise TypeError(
            f"model must return an Info, not {type(info).__name__}. That is the second result of an operation, as in "
            "jmmse.posterior(...)[1]."
        )
    if shape := jnp.shape(info.log_evidence):
        raise ValueError(
            f"model must return the Info of one problem, but it has the batch axes {shape}. Give start those axes, as "
            f"np.tile(start, {(*shape, 1)}) does, and pass what differs between problems in args."
        )
    return info


@partial(jit, static_argnames="model")
def _fit_each(model: Traced, start: Array, constants: Any, args: Any, max_steps: Any) -> tuple[Gaussian, Info]:
    rank, p = start.ndim - 1, start.shape[-1]
    data = Data(with_axes(constants, rank), args, with_axes(max_steps, rank))
    found = iterate((Climb(model), Examine(model)), Search.at(lax.stop_gradient(start)), data, rank)

    # A flat parameter is independent of the others, and has variance 1 while they are factored.
    is_flat = found.is_flat
    F = jnp.where(is_flat[..., None], 0, found.root)
    F = jnp.concatenate([F, is_flat[..., None] * jnp.eye(p, dtype=F.dtype)], -1)
    factor = as_cholesky(Factor._from_fields(F), p, F.dtype).factor
    maximum = Maximum(found.x, factor, is_flat, found.status == Status.OK)
    x, factor, info = at_maximum(model, maximum, data.constants, args)

    factor = jnp.where(is_flat[..., None] & jnp.eye(p, dtype=bool), jnp.inf, factor)
    x, factor = jnp.where(info.ok[..., None], x, jnp.nan), jnp.where(info.ok[..., None, None], factor, jnp.nan)
    x = as_result_of(as_columns((data.constants, args), rank), x[..., None])[..., 0]
    info = with_field(info, "status", jnp.where(info.ok, found.status, info.status))
    return Gaussian._from_fields(x, Cholesky.of(factor)), info
