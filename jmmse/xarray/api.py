"""The posterior of labelled arrays."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from .. import _posterior
from .._arguments import split_mask
from .._base import jit
from .._covariance import Diagonal, as_covariance
from .._gaussian import Gaussian
from .._info import EstimationError, Info
from .._mixture import Mixture
from .._solver import Status

_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "posterior_mean": {"long_name": "posterior mean", "ancillary_variables": "posterior_std status"},
    "posterior_std": {"long_name": "posterior standard deviation"},
    "log_evidence": {"long_name": "natural logarithm of the evidence"},
    "status": {
        "long_name": "status of the estimate",
        "standard_name": "status_flag",
        "flag_values": np.array(list(Status), np.int32),
        "flag_meanings": " ".join(status.name.lower() for status in Status),
    },
    "posterior_cov": {"long_name": "posterior covariance"},
}


def posterior(
    prior: Gaussian | Mixture,
    H: xr.DataArray,
    y: xr.DataArray,
    *,
    noise: Any,
    obs_dim: Hashable,
    param_dim: Hashable,
    cov: bool = False,
    check: bool = True,
    implementation: str | None = None,
) -> xr.Dataset:
    """`jmmse.posterior` with dimensions matched by name and rows by label.

    Every dimension but `obs_dim` and `param_dim` counts problems, and broadcasts. Labels may
    come in any order, but arrays that share a dimension must have the same ones. Given a Dask
    array the result is lazy, and is computed at the precision in force at this call.

    Args:
        prior: One prior for all problems, over the coordinates in H's order along `param_dim`.
        H: Has `obs_dim` and `param_dim`.
        y: Has `obs_dim`. NaN is a missing observation.
        noise: A DataArray of variances, with or without `obs_dim`. Or one covariance for all
            problems, in any form that `jmmse.posterior` takes, in y's order along `obs_dim`.
        obs_dim: The dimension that counts observations.
        param_dim: The dimension that counts the coordinates of θ.
        cov: Whether to return ``posterior_cov``, over `param_dim` and a copy of it whose name
            ends in ``_2``.
        check: Whether a failed problem raises, if the result is not lazy. Otherwise it gets NaN
            and a status.
        implementation: As in `jmmse.posterior`.

    Returns:
        ``posterior_mean`` and ``posterior_std`` over the problems and `param_dim`, and
        ``log_evidence`` and ``status`` (a `jmmse.Status`, with CF flag attributes) over the problems.

    Raises:
        EstimationError: If a problem fails, `check` is true and the result is not lazy.

    >>> import jmmse.xarray, xarray as xr
    >>> y = xr.DataArray([[1, 2, 3], [1, np.nan, 2]], {"site": ["a", "b"], "day": [1, 2, 3]})
    >>> H = xr.DataArray(np.ones((3, 1)), {"day": [1, 2, 3], "term": ["level"]})
    >>> prior = jmmse.Gaussian([0.0], 1.0)
    >>> result = jmmse.xarray.posterior(prior, H, y, noise=1.0, obs_dim="day", param_dim="term")
    >>> result.posterior_mean.sel(term="level").values.round(3).tolist()
    [1.5, 1.0]
    """
    if obs_dim == param_dim:
        raise ValueError(f"obs_dim and param_dim must be two different dimensions of H, but both are {obs_dim!r}.")
    arrays, core_dims = {"y": y, "H": H}, [[obs_dim], [obs_dim, param_dim]]
    _check_dims("y", y, core_dims[0], param_dim)
    _check_dims("H", H, core_dims[1], param_dim)
    if isinstance(noise, xr.DataArray):
        _check_dims("noise", noise, [], param_dim)
        arrays["noise"] = noise if obs_dim in noise.dims else noise.expand_dims({obs_dim: y.sizes[obs_dim]})
        core_dims.append([obs_dim])
    operands = list(map(_whole_problems, _align(arrays), core_dims))
    shared = (prior, None if "noise" in arrays else as_covariance(noise, "noise"))
    options: dict[str, Any] = {"cov": cov, "implementation": implementation}

    # Tracing one problem gives the types, and raises now what would otherwise be raised in a worker.
    one = [np.zeros([a.sizes[d] for d in dims], a.dtype) for a, dims in zip(operands, core_dims, strict=True)]
    outputs = jax.eval_shape(lambda: _summaries(*shared, None, *map(_numeric, one, arrays), **options))
    if outputs[0].ndim > 1:
        raise ValueError(
            f"The prior or the noise has batch axes {outputs[0].shape[:-1]}, which have no names to match. "
            "Pass one prior for all problems, and noise variances that differ between problems as a DataArray."
        )
    # NumPy arrays reach a worker unchanged, whereas it would narrow JAX arrays on receiving them.
    shared = jax.tree.map(lambda a: np.asarray(a, outputs[0 if jnp.iscomplexobj(a) else 1].dtype), shared)

    second_dim = f"{param_dim}_2"
    results = xr.apply_ufunc(
        partial(_solve_block, shared=shared, x64=jax.enable_x64.value, **options),
        *operands,
        input_core_dims=core_dims,
        output_core_dims=[[param_dim, second_dim][: a.ndim] for a in outputs],
        keep_attrs="drop_conflicts",
        dask="parallelized",
        dask_gufunc_kwargs={
            "allow_rechunk": True,
            "meta": tuple(np.empty(0, a.dtype) for a in outputs),
            "output_sizes": {second_dim: H.sizes[param_dim]} if cov else {},
        },
    )
    dataset = xr.Dataset(dict(zip(_ATTRIBUTES, results, strict=False)))
    for name in dataset.data_vars:
        dataset[name].attrs = _ATTRIBUTES[str(name)]
    if cov and param_dim in dataset.coords:
        dataset.coords[second_dim] = dataset[param_dim].values
    if check and dataset.status.chunks is None:
        _raise_if_failed(dataset)
    return dataset


def _check_dims(name: str, a: Any, needed: list[Hashable], param_dim: Hashable) -> None:
    if not isinstance(a, xr.DataArray):
        raise TypeError(
            f"{name} must be an xarray.DataArray, not {type(a).__name__}. Pick one variable of a Dataset, "
            "and give unlabelled arrays to jmmse.posterior."
        )
    for dim in needed:
        if dim not in a.dims:
            argument = "param_dim" if dim == param_dim else "obs_dim"
            raise ValueError(f"{argument} is {dim!r}, but the dimensions of {name} are {a.dims}.")
    if param_dim in a.dims and param_dim not in needed:
        raise ValueError(f"Only H may have param_dim, but {name} has {param_dim!r} too. Rename that dimension.")


def _align(arrays: dict[str, xr.DataArray]) -> tuple[xr.DataArray, ...]:
    """The arrays with their labels in one order, that of the first to have them. Nothing is dropped or filled."""
    first: dict[Hashable, tuple[str, Any]] = {}
    for name, a in arrays.items():
        for dim in filter(a.xindexes.__contains__, a.dims):
            labels = a.get_index(dim)
            owner, expected = first.setdefault(dim, (name, labels))
            if labels.equals(expected):
                continue
            if len(odd := labels.symmetric_difference(expected, sort=False)):
                raise ValueError(
                    f"{owner} and {name} have different labels along {dim!r}: only one of them has "
                    f"{odd[:3].tolist()}{f' and {len(odd) - 3} more' if len(odd) > 3 else ''}. "
                    'To keep the labels that they share, call xarray.align(..., join="inner") first.'
                )
            if not (labels.is_unique and expected.is_unique):
                raise ValueError(
                    f"Labels repeat along {dim!r}, so {owner} and {name} must list them in the same order."
                )
    return xr.align(*arrays.values(), join="left", copy=False)


def _whole_problems(a: xr.DataArray, core_dims: list[Hashable]) -> xr.DataArray:
    """`a` in chunks that split no problem. Merging alone could make one chunk of the whole array."""
    if a.chunks is None or all(len(a.variable.chunksizes[dim]) == 1 for dim in core_dims):
        return a
    return a.chunk({dim: -1 if dim in core_dims else "auto" for dim in a.dims})


def _numeric(a: np.ndarray, name: str) -> Any:
    return split_mask(a, name)[0]


def _solve_block(*blocks: np.ndarray, shared: tuple[Any, Any], x64: bool, **options: Any) -> tuple[np.ndarray, ...]:
    with jax.enable_x64(x64):  # for this thread only
        y, *model = map(_numeric, blocks, ("y", "H", "noise"))
        missing = np.isnan(y)
        mask = ~missing if missing.any() else None  # without a mask, a shared model is factored once
        return tuple(map(np.array, _compiled_summaries(*shared, mask, y, *model, **options)))


def _summaries(
    prior: Any,
    noise: Any,
    mask: Array | None,
    y: Array,
    H: Array,
    variances: Array | None = None,
    *,
    cov: bool,
    implementation: str | None,
) -> tuple[Array, ...]:
    """The variables of the result, in the order of `_ATTRIBUTES`."""
    noise = noise if variances is None else Diagonal(variances)
    post, info = _posterior.posterior(prior, H, y, noise=noise, mask=mask, implementation=implementation)
    return post.mean, jnp.sqrt(post.var), info.log_evidence, info.status, *([post.cov] if cov else [])


_compiled_summaries = jit(_summaries, static_argnames=("cov", "implementation"))


def _raise_if_failed(dataset: xr.Dataset) -> None:
    """The error of `jmmse.posterior`, with the labels of the first failure."""
    status = dataset.status
    if not status.values.any():
        return
    try:
        Info(dataset.log_evidence.data, status.data).raise_if_failed()
    except EstimationError as error:
        index = np.unravel_index(np.argmax(status.values != 0), status.shape)
        labels = ", ".join(f"{dim}={status.get_index(dim)[i]}" for dim, i in zip(status.dims, index, strict=True))
        where = f" The first is at {labels}." if labels else ""
        raise EstimationError(f"{error} In a Dataset, .ok is status == 0.{where}") from None
