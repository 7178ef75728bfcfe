"""Bayesian minimum mean square error estimates for large batches of linear Gaussian problems."""

from ._covariance import Diagonal, Factor, Isotropic
from ._gaussian import Gaussian
from ._info import EstimationError, Info
from ._mixture import Mixture
from ._posterior import posterior
from ._solver import Status

__all__ = [
    "Diagonal",
    "EstimationError",
    "Factor",
    "Gaussian",
    "Info",
    "Isotropic",
    "Mixture",
    "Status",
    "posterior",
]
