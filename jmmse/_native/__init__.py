"""The binding of the C++ kernels: that of the solve and that of series, each for CPUs and for NVIDIA GPUs."""

from . import library
from .choice import default_implementation, takes, with_fallback
from .cuda import has_first_path
from .custom_call import call
from .layout import Layout, input_slot, output_slot

__all__ = [
    "Layout",
    "call",
    "default_implementation",
    "has_first_path",
    "input_slot",
    "output_slot",
    "takes",
    "with_fallback",
]

# A serialised executable needs the handlers, in a process that never lowers a solve.
library.load()
