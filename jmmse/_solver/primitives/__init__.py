"""The solve as JAX primitives, with their rules."""

from .rules import per_problem, solve

__all__ = ["per_problem", "solve"]
