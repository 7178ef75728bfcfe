"""The solve as JAX primitives, with their rules."""

from .lowering import PREFER_KERNEL
from .rules import solve, solve_pending, without_observations
from .spreading import per_problem

__all__ = ["PREFER_KERNEL", "per_problem", "solve", "solve_pending", "without_observations"]
