"""Nonlinear fits to labelled arrays."""

import dataclasses
import uuid
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from .. import _iterate, _posterior
from .._arguments import check_implementation
from .._base import with_rank
from .._gaussian import Gaussian
from .._mixture import Mixture
from .api import posterior_summaries, prior_of
from .blocks import map_problems
from .inputs import read_nonlinear_model
from .results import finish


def laplace(
    prior: Gaussian | Mixture | xr.Dataset,
    f: Callable[..., Any],
    y: xr.DataArray,
    *,
    noise: Any,
    obs_dim: Hashable,
    param_dim: Hashable,
    args: tuple[xr.DataArray, ...] = (),
    start: xr.DataArray | None = None,
    max_steps: int = 100,
    cov: bool = False,
    check: bool = True,
    implementation: str | None = None,
) -> xr.Dataset:
    """`jmmse.laplace` with dimensions matched by name and rows by label: a nonlinear fit for each pixel of a cube.

    Args:
        prior, y, noise, obs_dim, cov, check, implementation: As for `posterior`.
        f: Written in JAX for one problem. It returns the observations in y's order along `obs_dim`.
        param_dim: The name of the result's dimension that counts the coordinates of θ. It has the labels of the prior,
            or else those of `start`.
        args: DataArrays. f gets each as floats over `obs_dim` and `param_dim`, in that order, or over those of the two
            that it has. Its other dimensions count problems.
        start: Has `param_dim`, as the ``posterior_mean`` of an earlier result does. The default is the prior's mean.
        max_steps: As for `jmmse.laplace`.

    Returns:
        The variables of `posterior`.

    Raises:
        EstimationError: If a problem fails, `check` is true and the result is not lazy.

    >>> import jmmse.xarray, xarray as xr
    >>> y = xr.DataArray([[8, 4, 2], [9, np.nan, 1]], {"site": ["a", "b"], "day": [0, 1, 2]})
    >>> prior = jmmse.Gaussian(xr.DataArray([5.0, 0.5], {"term": ["first", "ratio"]}), np.inf)
    >>> dims = dict(obs_dim="day", param_dim="term")
    >>> result = jmmse.xarray.laplace(prior, lambda p, t: p[0] * p[1] ** t, y, noise=0.01, args=(y.day,), **dims)
    >>> result.posterior_mean.sel(term="ratio").values.round(2).tolist()
    [0.5, 0.33]
    """
    if not isinstance(prior, xr.Dataset):
        _posterior.check_prior(prior)
    check_implementation(implementation)
    _iterate.check_function(f, "f", "f(theta, *args)")
    operands, shared = read_nonlinear_model(prior, y, noise, args, start, obs_dim, param_dim)
    ranks = tuple(len(operands[f"args[{i}]"].core_dims) for i in range(len(args)))
    options = dict(model=_Model(f, ranks), max_steps=max_steps, cov=bool(cov), implementation=implementation)
    return finish(map_problems(_of_laplace, operands, shared, param_dim, **options), check, _iterate.CAUSES)


@dataclasses.dataclass(frozen=True)
class _Model:
    """Equal to its copies, so a worker compiles it once. Each call has its own, since a global may have changed."""

    f: Callable[..., Any] = dataclasses.field(compare=False)
    ranks: tuple[int, ...]  # of each of its args, in one problem
    call: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


def _of_laplace(
    prior: Any, y: Array, noise: Any, mask: Any, model: _Model, cov: bool, start: Any = None, **rest: Any
) -> dict[str, Array]:
    args = [(rest[f"args[{i}]"], rank) for i, rank in enumerate(model.ranks)]
    prior = prior_of(prior, rest)
    # A block leaves out the leading dimensions that its array lacks.
    shapes = [a.shape[: a.ndim - rank] for a, rank in [(y, 1), *args, *[(start, 1)] * (start is not None)]]
    batch = np.broadcast_shapes(*shapes, prior.batch_shape, noise._batch_shape)
    post, info = _iterate.laplace(
        prior,
        model.f,
        jnp.broadcast_to(y, (*batch, y.shape[-1])),
        noise=noise,
        args=tuple(with_rank(a, len(batch) + rank) for a, rank in args),
        start=start,
        max_steps=rest["max_steps"],
        mask=mask,
        implementation=rest["implementation"],
    )
    return posterior_summaries(post, info, cov)
