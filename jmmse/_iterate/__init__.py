"""Each problem of a batch to its own optimum: nonlinear models, and parameters that maximise an evidence."""

from .each import fit_each
from .nonlinear import CAUSES, laplace

__all__ = ["CAUSES", "fit_each", "laplace"]
