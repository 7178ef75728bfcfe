"""The binding of the C++ kernel."""

from .call import cotangent, default_implementation, solve, takes

__all__ = ["cotangent", "default_implementation", "solve", "takes"]
