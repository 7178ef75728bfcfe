"""The solve as JAX primitives, with their rules."""

from .lowering import PREFER_KERNEL
from .rules import solve, without_observations
from .spreading import per_problem

__all__ = ["PREFER_KERNEL", "per_problem", "solve", "without_observations"]
