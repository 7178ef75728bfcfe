"""The filter and the smoother in plain JAX: the definition, of which _kernels/series has a twin."""

from .augmented import differentiable
from .recursion import run

__all__ = ["differentiable", "run"]
