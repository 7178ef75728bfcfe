"""Estimates from labelled arrays, in memory or lazy. Needs the ``jmmse[xarray]`` extra."""

from .api import posterior, regress
from .bands import predict

__all__ = ["posterior", "predict", "regress"]
