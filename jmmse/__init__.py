"""Bayesian minimum mean square error estimates for large batches of linear Gaussian problems."""

from ._base import publish as _publish
from ._condition import condition
from ._cost import Verification, posterior_cost, verify
from ._covariance import Diagonal, Factor, Isotropic
from ._estimator import Estimator, estimator
from ._fit import Fit, fit
from ._gaussian import Gaussian, Precision
from ._info import EstimationError, Info
from ._iterate import fit_each, laplace
from ._leave_one_out import leave_one_out
from ._mixture import Mixture
from ._native import default_implementation
from ._posterior import posterior
from ._regress import regress
from ._series import SeriesInfo, kalman_filter, kalman_leave_one_out, kalman_predict, kalman_sample, kalman_smoother
from ._solver import Status
from ._student import StudentT

__all__ = [
    "Diagonal",
    "EstimationError",
    "Estimator",
    "Factor",
    "Fit",
    "Gaussian",
    "Info",
    "Isotropic",
    "Mixture",
    "Precision",
    "SeriesInfo",
    "Status",
    "StudentT",
    "Verification",
    "condition",
    "default_implementation",
    "estimator",
    "fit",
    "fit_each",
    "kalman_filter",
    "kalman_leave_one_out",
    "kalman_predict",
    "kalman_sample",
    "kalman_smoother",
    "laplace",
    "leave_one_out",
    "posterior",
    "posterior_cost",
    "regress",
    "verify",
]

for _name in __all__:
    if isinstance(globals()[_name], type):
        _publish(globals()[_name], __name__)
