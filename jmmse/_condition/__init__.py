"""A joint Gaussian, or a mixture of them, given some of its coordinates."""

from .api import condition

__all__ = ["condition"]
