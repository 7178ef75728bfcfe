"""Each problem of a batch to its own optimum: nonlinear models, and parameters that maximise an evidence."""

from .arguments import check_function
from .each import fit_each
from .nonlinear import CAUSES, laplace

__all__ = ["CAUSES", "check_function", "fit_each", "laplace"]
