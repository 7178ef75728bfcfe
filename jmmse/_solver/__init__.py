"""The batched solve that every operation runs on."""

from .native import default_implementation
from .problem import Form, Problem, Solution, Status
from .rules import per_problem, solve

__all__ = ["Form", "Problem", "Solution", "Status", "default_implementation", "per_problem", "solve"]
