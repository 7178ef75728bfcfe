"""The exchange, which solves any problem that has an answer, and says why another has none."""

from .careful import is_implausible, is_in_range, report, solve
from .exchange import exchanged
from .innovations import as_innovations, rounded_variance
from .orthogonal import orthogonalize, rotation, triangularize

__all__ = [
    "as_innovations",
    "exchanged",
    "is_implausible",
    "is_in_range",
    "orthogonalize",
    "report",
    "rotation",
    "rounded_variance",
    "solve",
    "triangularize",
]
