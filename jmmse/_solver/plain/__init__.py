"""The solve in plain JAX: the definition, which runs on any device."""

from .derivatives import tangent
from .fast import is_clearly_right, is_wide, serves_many
from .fast import solve as fast_solve
from .innovations import as_innovations
from .inputs import Noise, is_regular, is_symmetric, observed, observed_noise, split_flat, with_white_noise
from .orthogonal import triangularize
from .paths import solve
from .reduction import can_reduce, solve_reduced
from .rounding import with_a_digit
from .thresholds import (
    AGREEMENT_ROUNDINGS,
    ARITHMETIC_ROUNDINGS,
    IMPLAUSIBLE_CHI2,
    MAX_INFLATION,
    MAX_MEAN_SHIFT,
    MAX_SD_CHANGE,
    RANK_ROUNDINGS,
    REGULAR_PIVOT,
)

__all__ = [
    "AGREEMENT_ROUNDINGS",
    "ARITHMETIC_ROUNDINGS",
    "IMPLAUSIBLE_CHI2",
    "MAX_INFLATION",
    "MAX_MEAN_SHIFT",
    "MAX_SD_CHANGE",
    "RANK_ROUNDINGS",
    "REGULAR_PIVOT",
    "Noise",
    "as_innovations",
    "can_reduce",
    "fast_solve",
    "is_clearly_right",
    "is_regular",
    "is_symmetric",
    "is_wide",
    "observed",
    "observed_noise",
    "serves_many",
    "solve",
    "solve_reduced",
    "split_flat",
    "tangent",
    "triangularize",
    "with_a_digit",
    "with_white_noise",
]
