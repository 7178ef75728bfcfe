"""The binding of the C++ kernel."""

from . import library
from .call import cotangent, default_implementation, solve, takes

__all__ = ["cotangent", "default_implementation", "solve", "takes"]

# A serialised executable needs the handlers, in a process that never lowers a solve.
library.load()
