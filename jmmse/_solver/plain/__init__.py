"""The solve in plain JAX: the definition, which runs on any device."""

from .careful import AGREEMENT_ROUNDINGS
from .derivatives import tangent
from .innovations import as_innovations, triangularize
from .inputs import observed, whiten_dense_noise
from .paths import solve

__all__ = [
    "AGREEMENT_ROUNDINGS",
    "as_innovations",
    "observed",
    "solve",
    "tangent",
    "triangularize",
    "whiten_dense_noise",
]
