"""Two classes that pickles of format version 1 name."""

from ._estimator import ErrorCov, Factored

__all__ = ["ErrorCov", "Factored"]
