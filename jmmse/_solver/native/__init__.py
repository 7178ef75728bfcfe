"""The solve in the C++ kernel."""

from .call import solve
from .limits import has_first_path, takes
from .products import run_products
from .reverse import cotangent
from .routines import KernelRoutines

__all__ = ["KernelRoutines", "cotangent", "has_first_path", "run_products", "solve", "takes"]
