"""The solve as JAX primitives, with their rules."""

from .applying import Linear, apply
from .planning import PREFER_KERNEL, Forced
from .rules import solve, solve_pending, without_observations
from .spreading import per_problem

__all__ = [
    "PREFER_KERNEL",
    "Forced",
    "Linear",
    "apply",
    "per_problem",
    "solve",
    "solve_pending",
    "without_observations",
]
