"""The methods in plain JAX: the definition, which runs on any device."""

from .exchange import as_innovations, exchanged, rotation, triangularize
from .form import Request
from .information import Information
from .methods import solve_by
from .routines import Products, Residuals, Routines, SharedModel
from .stages import run_stages

__all__ = [
    "Information",
    "Products",
    "Request",
    "Residuals",
    "Routines",
    "SharedModel",
    "as_innovations",
    "exchanged",
    "rotation",
    "run_stages",
    "solve_by",
    "triangularize",
]
