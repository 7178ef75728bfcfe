"""Regression with an unknown noise level."""

from .api import CAUSES, check_regression_prior, regress

__all__ = ["CAUSES", "check_regression_prior", "regress"]
