"""Curves and their bands, from a result."""

import numbers
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from .._base import roundoff
from .._covariance import Isotropic
from .._gaussian import Gaussian, lazy_affine, tail_of
from .._info import EstimationError
from .._solver import MAX_SD_CHANGE
from .._student import StudentT
from .blocks import map_problems
from .inputs import read_prediction
from .results import finish


def predict(
    result: xr.Dataset,
    H: xr.DataArray,
    *,
    param_dim: Hashable,
    level: float = 0.95,
    noise: Any = 0.0,
    check: bool = True,
) -> xr.Dataset:
    """Hθ for each problem of a result and each new row of H, with an interval.

    The interval is Student's if `result` comes from `regress`, and Gaussian if it comes from `posterior`. Dimensions
    broadcast by name, and the result is lazy if any argument is.

    Args:
        result: Of `posterior` or `regress` with ``cov=True``.
        H: The new rows. It has `param_dim`, and any other dimensions.
        param_dim: The dimension that counts the coordinates of θ.
        level: The probability that the interval holds the truth.
        noise: The variance of a new observation, as a number or a DataArray, and for `regress` in units of σ². With 0
            the band holds the curve, and with the noise of the fit it holds new data.
        check: Whether to raise, if nothing is lazy, where ``posterior_cov`` has too few digits for a band. Otherwise
            the bounds are NaN there. So is all of a problem that failed in `result`, which raises nothing again.

    Returns:
        ``predicted_mean``, ``lower`` and ``upper``, over the problems and the other dimensions of H.

    >>> import jmmse.xarray, xarray as xr
    >>> H = xr.DataArray(np.ones((4, 1)), dims=("day", "term"))
    >>> y = xr.DataArray([1.0, 2.0, 4.0, 5.0], dims="day")
    >>> result = jmmse.xarray.regress(H, y, obs_dim="day", param_dim="term", cov=True)
    >>> band = jmmse.xarray.predict(result, H[0], param_dim="term", noise=1.0)
    >>> print(f"{band.lower:.1f} {band.upper:.1f}")
    -3.5 9.5
    """
    tail_of(level)
    if isinstance(noise, numbers.Real) and not noise >= 0:  # type: ignore[operator]
        raise ValueError(f"noise must be a variance, 0 or more, not {noise}.")
    band = finish(
        map_problems(_band, *read_prediction(result, H, noise, param_dim), param_dim, level=float(level)), False
    )
    if (
        check
        and band.lower.chunks is None
        and (lost := int((band.lower.isnull() & band.predicted_mean.notnull()).sum()))
    ):
        is_single = np.finfo(band.lower.dtype).bits == 32
        raise EstimationError(
            f"{lost} of {band.lower.size} predictions have no band: noise is negative or NaN there, or the variance is "
            "under the rounding of posterior_cov. That happens if a column of H is far from 0 beside its spread: "
            f"subtract a reference from it (the middle date, say){', or make H and y float64,' * is_single} and fit "
            "again. It also happens at an exact observation. With check=False, those bounds are NaN."
        )
    return band


def _band(
    posterior_mean: Array,
    posterior_cov: Array,
    H: Array,
    noise: Array,
    level: float,
    noise_scale: Any = 1.0,
    dof: Array | None = None,
) -> dict[str, Array]:
    # Each row of H is a batch of its own, so that its dimensions broadcast. Each covariance is still factored once.
    post, rows = Gaussian(posterior_mean, posterior_cov), H[..., None, :]
    curve = Gaussian._from_fields(*lazy_affine(post._parts, rows, None, Isotropic(noise * noise_scale), None))
    lower, upper = (curve if dof is None else StudentT._scaled(curve, dof)).interval(level)
    # Rounding changes each entry of the covariance by a share of two standard deviations.
    reach = (jnp.abs(H) * jnp.sqrt(jnp.diagonal(posterior_cov, 0, -2, -1).real)).sum(-1, keepdims=True)
    has_digits = roundoff(reach.dtype) * reach**2 <= 2 * MAX_SD_CHANGE * curve.var
    bounds = {"lower": lower, "upper": upper}
    mean = jnp.broadcast_to((H * posterior_mean).sum(-1), lower.shape[:-1])
    return {"predicted_mean": mean} | {name: jnp.where(has_digits, a, np.nan)[..., 0] for name, a in bounds.items()}
