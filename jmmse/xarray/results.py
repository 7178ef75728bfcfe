"""What the variables of a result mean, and the error that names a failed problem by its labels."""

from typing import Any

import numpy as np
import xarray as xr

from .._info import EstimationError, Info
from .._solver import Status

_ATTRIBUTES: dict[Any, dict[str, Any]] = {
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


def finish(dataset: xr.Dataset, check: bool) -> xr.Dataset:
    """`dataset` with the CF attributes of its variables. With `check`, a failure raises if it is known already."""
    for name in dataset.data_vars:
        dataset[name].attrs = _ATTRIBUTES[name]
    if check and dataset.status.chunks is None:
        _raise_if_failed(dataset)
    return dataset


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
