"""What the variables of a result mean, and the error that names a failed problem by its labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._info import EstimationError, Info
from .._solver import Status

_ATTRIBUTES: dict[Any, dict[str, Any]] = {
    "posterior_mean": {"long_name": "posterior mean"},
    "posterior_std": {"long_name": "posterior standard deviation"},
    "log_evidence": {"long_name": "natural logarithm of the evidence"},
    "chi2": {"long_name": "squared length of the whitened innovation"},
    "residual_dof": {"long_name": "degrees of freedom of chi2"},
    "stderr": {"long_name": "standard error"},
    "p_value": {"long_name": "two-sided p-value against 0"},
    "noise_scale": {"long_name": "estimated factor on the variance of the noise"},
    "dof": {"long_name": "degrees of freedom of noise_scale"},
    "predicted_mean": {"long_name": "predicted mean"},
    "lower": {"long_name": "lower bound of the interval"},
    "upper": {"long_name": "upper bound of the interval"},
    "status": {
        "long_name": "status of the estimate",
        "standard_name": "status_flag",
        "flag_values": np.array(list(Status), np.int32),
        "flag_meanings": " ".join(status.name.lower() for status in Status),
    },
    "posterior_cov": {"long_name": "posterior covariance"},
}
# For each estimate, the variables that qualify it.
_ANCILLARY = {"posterior_mean": ("posterior_std", "stderr", "status"), "predicted_mean": ("lower", "upper")}


def finish(dataset: xr.Dataset, check: bool, causes: Mapping[Status, str] | None = None) -> xr.Dataset:
    """`dataset` with the CF attributes of its variables. With `check`, a failure raises if it is known already."""
    for name in dataset.data_vars:
        ancillary = " ".join(other for other in _ANCILLARY.get(str(name), ()) if other in dataset)
        dataset[name].attrs = _ATTRIBUTES[name] | ({"ancillary_variables": ancillary} if ancillary else {})
    if check and dataset.status.chunks is None:
        _raise_if_failed(dataset, causes or {})
    return dataset


def _raise_if_failed(dataset: xr.Dataset, causes: Mapping[Status, str]) -> None:
    """The error of the operation on arrays, with the labels of the first failure."""
    status = dataset.status
    if not status.values.any():
        return
    try:
        Info(dataset.log_evidence.data, status.data)._raise_with(causes)
    except EstimationError as error:
        index = np.unravel_index(np.argmax(status.values != 0), status.shape)
        labels = ", ".join(f"{dim}={status.get_index(dim)[i]}" for dim, i in zip(status.dims, index, strict=True))
        where = f" The first is at {labels}." if labels else ""
        raise EstimationError(f"{error} In a Dataset, .ok is status == 0.{where}") from None
