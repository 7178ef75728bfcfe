"""The solve in the C++ kernel."""

from .call import solve
from .choice import leaves_products_to_xla, takes
from .reverse import cotangent
from .routines import KernelRoutines

__all__ = ["KernelRoutines", "cotangent", "leaves_products_to_xla", "solve", "takes"]
