"""The posterior of labelled arrays."""

from collections.abc import Hashable
from typing import Any

import xarray as xr
from jax import Array

from .. import _posterior
from .._arguments import check_implementation
from .._gaussian import Gaussian
from .._mixture import Mixture
from .blocks import map_problems
from .inputs import read_model
from .results import finish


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
    array the result is lazy. It is computed in the precision of the DataArrays, whatever JAX's setting.

    Args:
        prior: One prior for all problems, over the coordinates in H's order along `param_dim`.
        H: Has `obs_dim` and `param_dim`.
        y: Has `obs_dim`. NaN is a missing observation.
        noise: A DataArray of variances, with or without `obs_dim`, or of covariance matrices, over
            `obs_dim` and a copy of it whose name ends in ``_2``. Or one covariance for all problems,
            in any form that `jmmse.posterior` takes, in y's order along `obs_dim`.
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
    _posterior.check_prior(prior)
    check_implementation(implementation)
    model = read_model(prior, H, y, noise, obs_dim, param_dim)
    return finish(map_problems(_summaries, *model, param_dim, cov=bool(cov), implementation=implementation), check)


def _summaries(
    prior: Any, H: Array, y: Array, noise: Any, mask: Any, cov: bool, implementation: str | None
) -> dict[str, Array]:
    post, info = _posterior.posterior(prior, H, y, noise=noise, mask=mask, implementation=implementation)
    summaries = {"posterior_mean": post.mean, "posterior_std": post.std}
    summaries |= {"log_evidence": info.log_evidence, "status": info.status}
    return summaries | ({"posterior_cov": post.cov} if cov else {})
