"""The batched solve that every operation runs on."""

from .bound import GainBound, clearly_survives_precision_error, is_precise_enough, largest_shift, offset_of, row_terms
from .factor import SharedModel, as_innovations, triangularize
from .fallback import fall_back, in_slices, where_needed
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
from .job import Job, may_have_shifts
from .native import KernelRoutines
from .noise_factor import solve
from .plan import LARGE, gains_by_view, is_reducible
from .primitives import PREFER_KERNEL, per_problem, solve_pending, without_observations
from .problem import OF_MODEL, Form, Pending, Problem, Solution, Status, describe_output, first_fault
from .rounding import (
    RoundedMatrix,
    chi2_error_of_rows,
    keeps_mean,
    keeps_variance,
    prior_spread,
    survives_precision_error,
    with_a_digit,
)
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
    "LARGE",
    "MAX_INFLATION",
    "MAX_MEAN_SHIFT",
    "MAX_SD_CHANGE",
    "OF_MODEL",
    "PREFER_KERNEL",
    "RANK_ROUNDINGS",
    "REGULAR_PIVOT",
    "Form",
    "GainBound",
    "Job",
    "KernelRoutines",
    "Noise",
    "Pending",
    "Problem",
    "RoundedMatrix",
    "SharedModel",
    "Solution",
    "Status",
    "as_innovations",
    "chi2_error_of_rows",
    "clearly_survives_precision_error",
    "describe_output",
    "fall_back",
    "first_fault",
    "flat_slopes",
    "gains_by_view",
    "in_slices",
    "is_precise_enough",
    "is_reducible",
    "is_regular",
    "is_slanted",
    "is_symmetric",
    "keeps_mean",
    "keeps_variance",
    "largest_shift",
    "may_have_shifts",
    "observed",
    "observed_noise",
    "offset_of",
    "per_problem",
    "prior_spread",
    "row_terms",
    "solve",
    "solve_pending",
    "split_flat",
    "survives_precision_error",
    "triangularize",
    "where_needed",
    "with_a_digit",
    "with_white_noise",
    "without_observations",
]
