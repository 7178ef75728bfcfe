"""Gaussian distributions: the value, its linear maps, its draws and its density."""

from .affine import as_cholesky, finite_part, flat_coordinates, map_finite, root
from .arguments import affine_arguments, as_points, iterate, marginal_indices, pickers, tail_of
from .density import draw_finite, drawing_factor
from .flat import FlatPart, with_slopes
from .gaussian import Gaussian, factored
from .mapped import for_solver
from .maps import lazy_affine
from .misfit import Expectation, Misfit, Regression, measure_misfit
from .precision import Precision, is_penalty
from .spectrum import rounding_of

__all__ = [
    "Expectation",
    "FlatPart",
    "Gaussian",
    "Misfit",
    "Precision",
    "Regression",
    "affine_arguments",
    "as_cholesky",
    "as_points",
    "draw_finite",
    "drawing_factor",
    "factored",
    "finite_part",
    "flat_coordinates",
    "for_solver",
    "is_penalty",
    "iterate",
    "lazy_affine",
    "map_finite",
    "marginal_indices",
    "measure_misfit",
    "pickers",
    "root",
    "rounding_of",
    "tail_of",
    "with_slopes",
]
