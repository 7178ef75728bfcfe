"""Estimators that an earlier format stored."""

from typing import Any

import jax.numpy as jnp

from .._base import abs2, diagonal, matmul
from .._covariance import Diagonal


def from_version_0(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 0 kept no prior covariance, but for a wide model it kept the variances of most coordinates.

    Such a model had the error covariance `core` of the coordinates `top`, and diag(prior) - V Vᴴ of the others.
    """
    model = fields["_model"]
    error, gain = model["error"], model["gain"]
    fields = fields | {"_observed": fields["_seen"], "_gain": gain, "_log_peak": model["log_peak"]}
    if error["top"] is None:
        return fields | {"_prior": None, "_error_cov": error["core"], "_error_var": diagonal(error["core"])}

    is_top = jnp.arange(gain.shape[-2])[:, None] == error["top"].mT
    of_top = matmul(is_top.astype(error["prior"].dtype), diagonal(error["core"]))
    is_top = is_top.any(-1, keepdims=True)
    error_var = jnp.where(is_top, of_top, error["prior"] - abs2(error["V"]).sum(-1, keepdims=True))
    # C = (I - KH)P gives the prior's other variances. Where rounding loses that share, the prior is as good as flat.
    kept = 1 - (gain * fields["_H"].mT).real.sum(-1, keepdims=True)
    recovered = jnp.where(fields["_flat"] | ~(kept > 0), jnp.inf, error_var / kept)
    prior = Diagonal._from_fields(jnp.where(is_top, recovered, error["prior"])[..., 0])
    return fields | {"_prior": prior, "_error_cov": None, "_error_var": error_var}
