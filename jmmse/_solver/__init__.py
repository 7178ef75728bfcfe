"""The batched solve that every operation runs on."""

from .native import default_implementation
from .plain import (
    AGREEMENT_ROUNDINGS,
    ARITHMETIC_ROUNDINGS,
    IMPLAUSIBLE_CHI2,
    MAX_INFLATION,
    MAX_MEAN_SHIFT,
    REGULAR_PIVOT,
    Noise,
    as_innovations,
    can_reduce,
    is_clearly_right,
    is_regular,
    observed,
    observed_noise,
    split_flat,
    triangularize,
    with_white_noise,
)
from .primitives import PREFER_KERNEL, per_problem, solve, without_observations
from .problem import OF_MODEL, Form, Problem, Solution, Status, first_fault

__all__ = [
    "AGREEMENT_ROUNDINGS",
    "ARITHMETIC_ROUNDINGS",
    "IMPLAUSIBLE_CHI2",
    "MAX_INFLATION",
    "MAX_MEAN_SHIFT",
    "OF_MODEL",
    "PREFER_KERNEL",
    "REGULAR_PIVOT",
    "Form",
    "Noise",
    "Problem",
    "Solution",
    "Status",
    "as_innovations",
    "can_reduce",
    "default_implementation",
    "first_fault",
    "is_clearly_right",
    "is_regular",
    "observed",
    "observed_noise",
    "per_problem",
    "solve",
    "split_flat",
    "triangularize",
    "with_white_noise",
    "without_observations",
]
