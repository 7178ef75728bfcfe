"""How a call is described to the kernel. job.h and call.h have the same lists, in the same order."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp

from ..problem import Problem

# A bar marks a cotangent.
SLOTS = (
    *("prior_mean", "prior", "H", "y", "noise", "mask", "map", "added"),
    *("mean", "factor", "cov", "log_evidence", "status"),
    *("mean_bar", "factor_bar", "cov_bar", "log_evidence_bar"),
    *("prior_mean_bar", "prior_bar", "slack_bar", "H_bar", "y_bar", "noise_bar"),
    "retry",
)


class Path(enum.IntEnum):
    FAST = 0
    CAREFUL = 1
    FAST_REVERSE = 2
    CAREFUL_REVERSE = 3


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
    slots: tuple[int, ...]  # of each argument, then of each result

    @classmethod
    def of(cls, p: Problem, names: Iterable[str]) -> "Layout":
        m, n = p.H.shape[-2:]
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
            shared=int(p.batch != p.model_batch),
            slots=tuple(map(SLOTS.index, names)),
        )

    @property
    def fields(self) -> tuple[int, ...]:
        return (*self[:-1], *self.slots)  # type: ignore[return-value]

    @property
    def paths(self) -> tuple[Path, ...]:
        reverse = SLOTS.index("retry") in self.slots
        return (Path.FAST_REVERSE, Path.CAREFUL_REVERSE) if reverse else (Path.FAST, Path.CAREFUL)
