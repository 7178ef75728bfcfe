"""The binding of the C++ kernel."""

from . import library
from .call import solve
from .choice import default_implementation, is_built, leaves_products_to_xla, takes
from .reverse import cotangent

__all__ = ["cotangent", "default_implementation", "is_built", "leaves_products_to_xla", "library", "solve", "takes"]

# A serialised executable needs the handlers, in a process that never lowers a solve.
library.load()
