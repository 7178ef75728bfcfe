"""The batched solve that every operation runs on."""

from .native import default_implementation
from .plain import AGREEMENT_ROUNDINGS, as_innovations, observed, triangularize, whiten_dense_noise
from .primitives import per_problem, solve
from .problem import Form, Problem, Solution, Status, first_fault

__all__ = [
    "AGREEMENT_ROUNDINGS",
    "Form",
    "Problem",
    "Solution",
    "Status",
    "as_innovations",
    "default_implementation",
    "first_fault",
    "observed",
    "per_problem",
    "solve",
    "triangularize",
    "whiten_dense_noise",
]
