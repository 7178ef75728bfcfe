"""How a call is described to the kernels. shape.h has the same lists, and a test compares them."""

import enum
from typing import NamedTuple

from .._base import Form

# Each array of a call has a slot. A bar marks a cotangent.
SLOTS = (
    *("prior_mean", "prior", "flat", "H", "y", "noise", "mask", "map", "added", "transition", "process", "drift"),
    "earlier_status",
    *("mean", "reading_mean", "posterior_factor", "cov", "var", "log_scale", "reading_cov", "reading_var"),
    *("innovation_var", "log_evidence", "chi2", "dof"),
    *("gain", "multiplier", "precision", "status", "step"),
    *("mean_bar", "posterior_factor_bar", "posterior_slack_bar", "cov_bar", "var_bar", "log_evidence_bar", "chi2_bar"),
    *("reading_mean_bar", "reading_cov_bar", "reading_var_bar"),
    *("prior_mean_bar", "prior_bar", "slack_bar", "H_bar", "y_bar", "noise_bar"),
    *("transition_bar", "process_bar", "drift_bar", "reverse_status"),
    *("information", "weights", "predicted", "projection", "basis", "lengths"),
    *("product", "signal", "explained", "offset", "projected", "residual"),
)


def input_slot(name: str) -> str:
    """Of a field of a `Problem` or a `Series`. The slack of a process noise shares its slot."""
    return {"mean": "prior_mean", "prior_slack": "slack", "process_slack": "process"}.get(name, name)


def output_slot(name: str) -> str:
    """Of a result."""
    return f"posterior_{name}" if name in ("factor", "slack") else name


class Path(enum.IntEnum):
    """One try at a problem. WIDE and CAREFUL ones are retries, in double precision, of those still pending."""

    FAST = 0
    WIDE_FAST = 1
    CAREFUL = 2
    FAST_REVERSE = 3
    WIDE_FAST_REVERSE = 4
    CAREFUL_REVERSE = 5
    SERIES = 6
    WIDE_SERIES = 7
    FEW_ROWS = 8  # from here on, on a CPU only
    WIDE_FEW_ROWS = 9
    ROUTINE = 10

    @property
    def is_retry(self) -> bool:
        return self.name.startswith(("WIDE", "CAREFUL"))


class Layout(NamedTuple):
    """All about a call but its batch. `Shape` in shape.h explains each field."""

    stored_single: bool
    given_single: bool
    is_complex: bool
    n: int
    m: int = 0
    shared: bool = False
    prior_form: Form = Form.DIAGONAL
    noise_form: Form = Form.DIAGONAL
    prior_cols: int = 0
    # Of the solve
    prior_rows: int = 0
    noise_rows: int = 0
    mapped_cols: int = 0
    only_evidence: bool = False
    row_by_row: bool = False
    team: int = 1
    # Of a matrix product
    inner: int = 0
    left_transposed: bool = False
    right_transposed: bool = False
    # Of a series
    steps: int = 0
    smooth: bool = False
    process_form: Form = Form.DIAGONAL
    process_cols: int = 0
    block: int = 16
    bundle: int = 1
    varying: frozenset[str] = frozenset()
    # Of each argument, then of each result
    slots: tuple[str, ...] = ()

    @property
    def is_series(self) -> bool:
        return "transition" in self.slots

    @property
    def is_reverse(self) -> bool:
        return "reverse_status" in self.slots

    @property
    def fields(self) -> tuple[int, ...]:
        """As a handler reads it."""
        return (*map(int, self._numbers), _bits(self.varying), *map(SLOTS.index, self.slots))

    @property
    def initializer(self) -> str:
        """As C++."""
        numbers = [f"Form({int(a)})" if isinstance(a, Form) else int(a) for a in self._numbers]
        return f"Shape{{{','.join(map(str, [*numbers, _bits(self.varying), _bits(frozenset(self.slots))]))}}}"

    @property
    def _numbers(self) -> tuple[int, ...]:
        return self[:-2]  # type: ignore[return-value]


def _bits(slots: frozenset[str]) -> int:
    return sum(1 << SLOTS.index(slot) for slot in slots)
