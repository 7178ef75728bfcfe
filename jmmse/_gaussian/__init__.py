"""Gaussian distributions: the value, its linear maps, its draws and its density."""

from .affine import as_cholesky, finite_part, flat_coordinates, map_finite, root
from .density import drawing_factor
from .gaussian import Gaussian, factored
from .mapped import for_solver

__all__ = [
    "Gaussian",
    "as_cholesky",
    "drawing_factor",
    "factored",
    "finite_part",
    "flat_coordinates",
    "for_solver",
    "map_finite",
    "root",
]
