"""Which problems the kernel takes."""

import functools
import math
import warnings
from collections.abc import Collection

import jax

from ..._base import Target, batch_of
from ..plain import UNKNOWNS_PER_ROW, has_noise_level, is_large, is_rescaled, is_reweighted, is_wide, serves_many
from ..problem import EXTRAS, Form, Problem
from . import cuda, library

MAX_BATCH_AXES = 8
MAX_ROWS = 2**24  # a lane holds a row's number as a float
MAX_ENTRIES = 2**29  # and indexes a matrix with an int
# Beyond these sizes, BLAS on one matrix at a time beats the kernel unless there are enough models to fill its lanes.
LARGE_N, LARGE_DENSE_NOISE, LANES = 48, 64, 8
# From this many entries in H, XLA's matrix products apply a model to its data faster than the kernel does.
LARGE_PRODUCT = 512
# From this size malloc gives fresh pages, and a copy into those takes many times as long.
FRESH_BYTES = 2**25


def default_implementation() -> str:
    """What ``implementation=None`` picks on the default device for ordinary problems.

    Returns:
        ``"native"`` on a CPU if the kernel was built, and otherwise ``"xla"``.

    >>> jmmse.default_implementation() in ("native", "xla")
    True
    """
    return "native" if jax.default_backend() == "cpu" and library.load() is not None else "xla"


def takes(p: Problem, target: Target, implementation: str | None) -> bool:
    """Whether to use the kernel. Raises if it was asked for and cannot run."""
    if implementation == "xla":
        return False
    if implementation == "native":
        if obstacle := _obstacle(p, target):
            raise ValueError(f'implementation="native" cannot run: {obstacle} Use "xla", or None to choose.')
        return True
    # The CUDA kernel is not a default until the test suite has passed on a GPU.
    return not target.exporting and target.platform == "cpu" and is_built() and not _obstacle(p, target)


def leaves_products_to_xla(p: Problem, wanted: Collection[str], target: Target, reverse: bool = False) -> bool:
    """Whether the fast path is mostly large matrix products. It then runs in plain JAX, and the kernel only mends."""
    (m, n), models = p.H.shape[-2:], math.prod(p.model_batch)
    if target.platform != "cpu" or not math.prod(p.batch):
        return False
    if not reverse and n > LARGE_N and has_few_rows(p, wanted) and "factor" in wanted and not serves_many(p):
        return False
    is_masked = has_noise_level(p) and is_reweighted(p, wanted) and not reverse
    is_varied = (is_rescaled(p, wanted) or is_masked) and not (reverse and "factor" in wanted)
    if is_large(p) or (is_varied and m * n >= LARGE_PRODUCT):
        return True
    if models < LANES and (n > LARGE_N or (p.noise_form == Form.DENSE and m > LARGE_DENSE_NOISE)):
        return True
    shares_prior = p.prior_form != Form.DIAGONAL and batch_of([p.prior]) != p.model_batch
    if is_wide(p) and shares_prior and m * n >= LARGE_PRODUCT and not {"factor", "slack"} & set(wanted):
        return True
    return p.batch != p.model_batch if reverse else serves_many(p) and m * n >= LARGE_PRODUCT


def has_few_rows(p: Problem, wanted: Collection[str]) -> bool:
    """Whether the kernel updates the prior's factor row by row, and has that factor without n³ work."""
    m, n = p.H.shape[-2:]
    return p.prior_form in (Form.DIAGONAL, Form.TRIANGULAR) and m * UNKNOWNS_PER_ROW <= n and not EXTRAS & set(wanted)


def replaces_prior(p: Problem, target: Target) -> bool:
    """Whether the posterior's factor takes the memory of the prior's.

    With few rows, moving the factor is most of the work. A scan then has no carry to copy, and the writes find it in
    the cache. If the prior is still needed, XLA copies it first, which costs about what that saves.
    """
    is_own = p.prior_form == Form.TRIANGULAR and p.map is None and p.prior.shape[:-2] == p.batch
    is_small = p.prior.size * p.prior.dtype.itemsize < FRESH_BYTES
    return target.platform == "cpu" and is_own and is_small and p.H.size > 0 and has_few_rows(p, ())


def _obstacle(p: Problem, target: Target) -> str | None:
    m, n = p.H.shape[-2:]
    if library.load() is None:
        return library.MISSING
    if target.platform not in ("cpu", "cuda"):
        return "there is a kernel for CPUs and NVIDIA GPUs only."
    if any(jax.export.is_symbolic_dim(size) for size in (*p.batch, m, n)):
        return "it needs concrete shapes."
    if sum((k > 1) + (size != k) for size, k in zip(p.batch, target.parts, strict=True)) > MAX_BATCH_AXES:
        return f"it takes up to {MAX_BATCH_AXES} batch axes, and one that may be sharded counts as two."
    width = max(n, p.prior.shape[-1], p.noise.shape[-1])
    if m + n > MAX_ROWS or (m + 2 * n) * width > MAX_ENTRIES:
        return f"one problem may have up to {MAX_ROWS:,} rows and {MAX_ENTRIES:,} matrix entries."
    return cuda.obstacle(target.exporting) if target.platform == "cuda" else None


@functools.cache
def is_built() -> bool:
    if library.load() is None:
        warnings.warn(library.MISSING, stacklevel=2)
    return library.load() is not None
