"""The solve in plain JAX: the definition, which runs on any device."""

from .derivatives import tangent
from .designs import has_noise_level, is_rescaled, is_reweighted, with_few_rows
from .fast import is_clearly_right
from .fast import solve as fast_solve
from .fast_derivatives import has_closed_form, linearise
from .gain_form import solve as solve_by_gain
from .innovations import as_innovations
from .inputs import (
    Noise,
    flat_slopes,
    is_regular,
    is_slanted,
    is_symmetric,
    observed,
    observed_noise,
    split_flat,
    with_white_noise,
)
from .observations_side import UNKNOWNS_PER_ROW
from .orthogonal import is_large, triangularize
from .paths import solve
from .reduction import can_reduce, solve_reduced
from .rounding import with_a_digit
from .routines import Products, Routines, SharedModel
from .sides import is_wide, serves_many
from .thresholds import (
    AGREEMENT_ROUNDINGS,
    ARITHMETIC_ROUNDINGS,
    FAST_MARGIN,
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
    "FAST_MARGIN",
    "IMPLAUSIBLE_CHI2",
    "MAX_INFLATION",
    "MAX_MEAN_SHIFT",
    "MAX_SD_CHANGE",
    "RANK_ROUNDINGS",
    "REGULAR_PIVOT",
    "UNKNOWNS_PER_ROW",
    "Noise",
    "Products",
    "Routines",
    "SharedModel",
    "as_innovations",
    "can_reduce",
    "fast_solve",
    "flat_slopes",
    "has_closed_form",
    "has_noise_level",
    "is_clearly_right",
    "is_large",
    "is_regular",
    "is_rescaled",
    "is_reweighted",
    "is_slanted",
    "is_symmetric",
    "is_wide",
    "linearise",
    "observed",
    "observed_noise",
    "serves_many",
    "solve",
    "solve_by_gain",
    "solve_reduced",
    "split_flat",
    "tangent",
    "triangularize",
    "with_a_digit",
    "with_few_rows",
    "with_white_noise",
]
