"""The estimator of a model, before any data."""

from .api import Estimator, _Options, estimator
from .gain import ErrorCov, Factored

__all__ = ["ErrorCov", "Estimator", "Factored", "_Options", "estimator"]
