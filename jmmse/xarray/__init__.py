"""Estimates from labelled arrays, in memory or lazy. Needs the ``jmmse[xarray]`` extra."""

from .api import posterior

__all__ = ["posterior"]
