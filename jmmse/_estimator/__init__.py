"""The estimator of a model, before any data."""

from .api import Estimator, _Options, estimator

__all__ = ["Estimator", "_Options", "estimator"]
