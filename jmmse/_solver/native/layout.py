"""How a call is described to the kernel. job.h and call.h have the same lists, and a test compares them."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp

from ..problem import Problem

# A bar marks a cotangent.
SLOTS = (
    *("prior_mean", "prior", "H", "y", "noise", "mask", "map", "added", "earlier_status"),
    *("mean", "posterior_factor", "cov", "var", "log_evidence", "chi2", "dof", "gain", "multiplier", "precision"),
    "status",
    *("mean_bar", "posterior_factor_bar", "posterior_slack_bar", "cov_bar", "var_bar", "log_evidence_bar", "chi2_bar"),
    *("prior_mean_bar", "prior_bar", "slack_bar", "H_bar", "y_bar", "noise_bar"),
    "reverse_status",
    *("information", "weights", "predicted", "projection", "basis", "lengths"),
    *("product", "signal", "explained", "offset", "projected", "residual"),
)


def input_slot(name: str) -> str:
    """Of a field of a Problem."""
    return "prior_mean" if name == "mean" else name


def output_slot(name: str) -> str:
    """Of a field of a Solution."""
    return f"posterior_{name}" if name in ("factor", "slack") else name


class Path(enum.IntEnum):
    FAST = 0
    WIDE_FAST = 1
    CAREFUL = 2
    FAST_REVERSE = 3
    WIDE_FAST_REVERSE = 4
    CAREFUL_REVERSE = 5
    FEW_ROWS = 6  # from here on, on a CPU only
    WIDE_FEW_ROWS = 7
    ROUTINE = 8

    @property
    def is_retry(self) -> bool:
        """Whether it takes only pending problems, in double precision."""
        return self not in (Path.FAST, Path.FAST_REVERSE, Path.FEW_ROWS, Path.ROUTINE)


class Layout(NamedTuple):
    """All about a call but its batch."""

    bits: int
    complex: int
    n: int
    m: int
    prior_rows: int
    prior_cols: int
    noise_rows: int
    mapped_cols: int
    prior_form: int
    noise_form: int
    shared: int  # whether a model serves several problems
    input_bits: int
    only_evidence: int
    slots: tuple[int, ...]  # of each argument, then of each result

    @classmethod
    def of(cls, p: Problem, names: Iterable[str]) -> "Layout":
        (m, n), names = p.H.shape[-2:], list(names)
        return cls(
            bits=jnp.finfo(p.H.dtype).bits,
            complex=int(jnp.iscomplexobj(p.H)),
            n=n,
            m=m,
            prior_rows=p.prior.shape[-2],
            prior_cols=p.prior.shape[-1] + (0 if p.map is None else p.added.shape[-1]),
            noise_rows=p.noise.shape[-2],
            mapped_cols=0 if p.map is None else p.prior.shape[-1],
            prior_form=int(p.prior_form),
            noise_form=int(p.noise_form),
            shared=int(p.batch != p.model_batch and "reverse_status" not in names),
            input_bits=p.limits.bits,
            only_evidence=int(p.only_evidence),
            slots=tuple(map(SLOTS.index, names)),
        )

    @property
    def fields(self) -> tuple[int, ...]:
        return (*self[:-1], *self.slots)  # type: ignore[return-value]

    @property
    def paths(self) -> tuple[Path, ...]:
        if SLOTS.index("reverse_status") in self.slots:
            fast, wide, careful = Path.FAST_REVERSE, Path.WIDE_FAST_REVERSE, Path.CAREFUL_REVERSE
        else:
            fast, wide, careful = Path.FAST, Path.WIDE_FAST, Path.CAREFUL
        return (fast, wide, careful) if self.bits == 32 else (fast, careful)
