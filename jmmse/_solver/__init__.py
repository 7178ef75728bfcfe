"""The batched solve that every operation runs on."""

from .problem import Form, Problem, Solution, Status
from .rules import per_problem, solve

__all__ = ["Form", "Problem", "Solution", "Status", "per_problem", "solve"]
