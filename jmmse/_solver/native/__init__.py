"""The binding of the C++ kernel."""

from . import library
from .call import solve
from .choice import default_implementation, is_built, leaves_products_to_xla, takes
from .library import MISSING
from .library import call as call_handler
from .library import load as load_library
from .reverse import cotangent
from .routines import KernelRoutines

__all__ = [
    "MISSING",
    "KernelRoutines",
    "call_handler",
    "cotangent",
    "default_implementation",
    "is_built",
    "leaves_products_to_xla",
    "load_library",
    "solve",
    "takes",
]

# A serialised executable needs the handlers, in a process that never lowers a solve.
library.load()
