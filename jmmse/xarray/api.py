"""The posterior and the regression of labelled arrays."""

from collections.abc import Hashable
from typing import Any

import xarray as xr
from jax import Array

from .. import _posterior, _regress
from .._arguments import check_implementation
from .._gaussian import Gaussian
from .._info import Info
from .._mixture import Mixture
from .._student import StudentT
from .blocks import map_problems
from .inputs import read_model
from .results import finish


def posterior(
    prior: Gaussian | Mixture | xr.Dataset,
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
            Or one for each, as an earlier result that has ``posterior_cov``.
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
        ``log_evidence``, ``chi2``, ``residual_dof`` and ``status`` (a `jmmse.Status`, with CF flag
        attributes) over the problems.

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
    if not isinstance(prior, xr.Dataset):
        _posterior.check_prior(prior)
    check_implementation(implementation)
    model = read_model(prior, H, y, noise, obs_dim, param_dim)
    result = map_problems(_of_posterior, *model, param_dim, cov=bool(cov), implementation=implementation)
    return finish(result, check, _posterior.causes_for(prior))


def regress(
    H: xr.DataArray,
    y: xr.DataArray,
    *,
    obs_dim: Hashable,
    param_dim: Hashable,
    prior: Gaussian | StudentT | xr.Dataset | None = None,
    noise: Any = 1.0,
    cov: bool = False,
    check: bool = True,
    implementation: str | None = None,
) -> xr.Dataset:
    """`jmmse.regress` with dimensions matched by name and rows by label: least squares for each pixel of a cube.

    Args:
        H, y, obs_dim, param_dim, check, implementation: As for `posterior`.
        prior: None for a flat one, or as for `posterior`, with its covariance in units of σ². An earlier result of
            `regress` also brings its estimate of σ², so that two parts of the data give what the whole does.
        noise: As for `posterior`, in units of σ².
        cov: Whether to return ``posterior_cov``, which has the squares of ``stderr`` on its diagonal.

    Returns:
        ``posterior_mean``, ``stderr`` and ``p_value`` over the problems and `param_dim`, and ``noise_scale``, ``dof``,
        ``log_evidence`` and ``status`` over the problems. They mean what they do on a `jmmse.StudentT`.

    Raises:
        EstimationError: If a problem fails, `check` is true and the result is not lazy.

    >>> import jmmse.xarray, xarray as xr
    >>> y = xr.DataArray([[0, 2, 2, 4], [1, np.nan, 2, 2]], {"site": ["a", "b"], "day": [0, 1, 2, 3]})
    >>> H = xr.DataArray([[1, 1, 1, 1], y.day], {"term": ["level", "trend"], "day": y.day})
    >>> trend = jmmse.xarray.regress(H, y, obs_dim="day", param_dim="term").sel(term="trend")
    >>> trend.posterior_mean.values.round(2).tolist(), trend.p_value.values.round(2).tolist()
    ([1.2, 0.36], [0.05, 0.21])
    """
    if not isinstance(prior, xr.Dataset):
        _regress.check_regression_prior(prior)
    check_implementation(implementation)
    model = read_model(prior, H, y, noise, obs_dim, param_dim)
    result = map_problems(_of_regression, *model, param_dim, cov=bool(cov), implementation=implementation)
    return finish(result, check, _regress.CAUSES)


def _of_posterior(
    prior: Any, H: Array, y: Array, noise: Any, mask: Any, cov: bool, implementation: str | None, **earlier: Array
) -> dict[str, Array]:
    prior = prior_of(prior, earlier)
    post, info = _posterior.posterior(prior, H, y, noise=noise, mask=mask, implementation=implementation)
    return posterior_summaries(post, info, cov)


def prior_of(shared: Any, blocks: dict[str, Any]) -> Any:
    """The Gaussian of an earlier result, if that is among the `blocks`, and otherwise the prior that all share."""
    return Gaussian(blocks["posterior_mean"], blocks["posterior_cov"]) if "posterior_mean" in blocks else shared


def posterior_summaries(post: Gaussian | Mixture, info: Info, cov: bool) -> dict[str, Array]:
    summaries = {"posterior_mean": post.mean, "posterior_std": post.std, "log_evidence": info.log_evidence}
    summaries |= {"chi2": info.chi2, "residual_dof": info.residual_dof, "status": info.status}
    return summaries | ({"posterior_cov": post.cov} if cov else {})


def _of_regression(
    prior: Any, H: Array, y: Array, noise: Any, mask: Any, cov: bool, implementation: str | None, **earlier: Array
) -> dict[str, Array]:
    if "dof" in earlier:
        unscaled = earlier["posterior_cov"] / earlier["noise_scale"][..., None, None]
        prior = StudentT(earlier["posterior_mean"], unscaled, earlier["dof"], earlier["noise_scale"])
    else:
        prior = prior_of(prior, earlier)
    post, info = _regress.regress(H, y, prior=prior, noise=noise, mask=mask, implementation=implementation)
    summaries = {"posterior_mean": post.mean, "stderr": post.stderr, "p_value": post.p_value}
    summaries |= {"noise_scale": post.noise_scale, "dof": post.dof}
    summaries |= {"log_evidence": info.log_evidence, "status": info.status}
    return summaries | ({"posterior_cov": post.cov} if cov else {})
