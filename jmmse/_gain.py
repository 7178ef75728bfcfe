"""Two classes that an `Estimator` stored at version 0 names. Nothing else uses them, and they must not change."""

from typing import Any, NamedTuple


class ErrorCov(NamedTuple):
    core: Any
    top: Any
    prior: Any
    V: Any


class Factored(NamedTuple):
    gain: Any
    error: ErrorCov
    log_peak: Any
    status: Any
