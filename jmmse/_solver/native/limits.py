"""Which problems the kernel can take."""

import jax

from ... import _native
from ..._base import Target
from ..job import Job
from ..problem import Problem
from .slots import inputs_of, layout_of

MAX_ROWS = 2**24  # a lane holds a row's number as a float
MAX_ENTRIES = 2**29  # and indexes a matrix with an int


def takes(p: Problem, target: Target, implementation: str | None) -> bool:
    """Raises if the kernel was asked for and cannot run."""
    return _native.takes(implementation, target, jax.tree.leaves(p), lambda: _passed_limit(p))


def has_first_path(p: Problem, job: Job) -> bool:
    """Whether a GPU has the registers and the shared memory to start on these problems in their own precision."""
    slots = *inputs_of(p), *(["reverse_status"] if job.differentiated else map(_native.output_slot, job.wanted))
    return _native.has_first_path(layout_of(p, job.differentiated)._replace(slots=slots))


def _passed_limit(p: Problem) -> str | None:
    m, n = p.H.shape[-2:]
    width = max(n, p.prior.shape[-1], p.noise.shape[-1])
    if m + n > MAX_ROWS or (m + 2 * n) * width > MAX_ENTRIES:
        return f"one problem may have up to {MAX_ROWS:,} rows and {MAX_ENTRIES:,} matrix entries."
    return None
