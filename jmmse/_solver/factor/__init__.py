"""The methods in plain JAX: the definition, which runs on any device."""

from .exchange import as_innovations, exchange, rotation, triangularize
from .form import Request
from .information import Information
from .methods import solve_by
from .routines import Products, Routines, SharedModel
from .stages import stages

__all__ = [
    "Information",
    "Products",
    "Request",
    "Routines",
    "SharedModel",
    "as_innovations",
    "exchange",
    "rotation",
    "solve_by",
    "stages",
    "triangularize",
]
