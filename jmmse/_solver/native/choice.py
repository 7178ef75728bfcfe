"""Which problems the kernel takes."""

import math
from collections.abc import Collection

import jax

from ... import _native
from ..._base import Target, batch_of
from ..plain import UNKNOWNS_PER_ROW, has_noise_level, is_large, is_rescaled, is_reweighted, is_wide, serves_many
from ..problem import EXTRAS, Form, Problem
from .slots import inputs_of, layout_of

MAX_ROWS = 2**24  # a lane holds a row's number as a float
MAX_ENTRIES = 2**29  # and indexes a matrix with an int
# Beyond these sizes, BLAS on one matrix at a time beats the kernel unless there are enough models to fill its lanes.
LARGE_N, LARGE_DENSE_NOISE, LANES = 48, 64, 8
# From this many entries in H, XLA's matrix products apply a model to its data faster than the kernel does.
LARGE_PRODUCT = 512
# A GPU gives a problem 32 threads at most. Beyond this many multiply-adds, plain JAX spreads it over the card.
MAX_WARP_WORK = 2**24
# From this size malloc gives fresh pages, and a copy into those takes many times as long.
FRESH_BYTES = 2**25


def takes(p: Problem, target: Target, implementation: str | None) -> bool:
    """Whether to use the kernel. Raises if it was asked for and cannot run."""
    can_run = _native.takes(implementation, target, jax.tree.leaves(p), lambda: _passed_limit(p))
    return can_run and (implementation == "native" or target.platform == "cpu" or _suits_a_warp(p))


def leaves_products_to_xla(
    p: Problem, wanted: Collection[str], target: Target, implementation: str | None, reverse: bool = False
) -> bool:
    """Whether the fast path runs in plain JAX, and the kernel takes only the problems that it rejects.

    That is so where it is mostly large matrix products, and on a GPU where a problem is too large for a first path.
    """
    (m, n), models, on_gpu = p.H.shape[-2:], math.prod(p.model_batch), target.platform == "cuda"
    if not math.prod(p.batch) or (on_gpu and implementation == "native"):
        return False
    if on_gpu and not _has_first_path(p, wanted, reverse):
        return True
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


def _passed_limit(p: Problem) -> str | None:
    m, n = p.H.shape[-2:]
    width = max(n, p.prior.shape[-1], p.noise.shape[-1])
    if m + n > MAX_ROWS or (m + 2 * n) * width > MAX_ENTRIES:
        return f"one problem may have up to {MAX_ROWS:,} rows and {MAX_ENTRIES:,} matrix entries."
    return None


def _suits_a_warp(p: Problem) -> bool:
    m, n = p.H.shape[-2:]
    return (m + n) * n * n + (p.noise_form == Form.DENSE) * m * m * (m // 3 + n) <= MAX_WARP_WORK


def _has_first_path(p: Problem, wanted: Collection[str], reverse: bool) -> bool:
    slots = *inputs_of(p), *(["reverse_status"] if reverse else map(_native.output_slot, wanted))
    return _native.has_first_path(layout_of(p, reverse)._replace(slots=slots))
