"""Estimates from labelled arrays, in memory or lazy. Needs the ``jmmse[xarray]`` extra."""

from .api import posterior, regress
from .bands import predict
from .nonlinear import laplace

__all__ = ["laplace", "posterior", "predict", "regress"]
