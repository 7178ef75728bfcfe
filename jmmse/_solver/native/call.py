"""The "native" implementation: which problems the fused kernel takes, and how they reach it."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._base import Target, batch_of
from ..plain import whiten_dense_noise
from ..problem import Form, Problem, Solution
from . import cuda, library
from .layout import Layout

MAX_BATCH_AXES = 8
MAX_ROWS = 2**24  # a lane holds a row's number as a float
MAX_ENTRIES = 2**29  # and indexes a matrix with an int
# Beyond these sizes, BLAS on one matrix at a time beats the kernel unless there are many.
LARGE_N, LARGE_DENSE_NOISE, MANY = 48, 64, 8


def default_implementation() -> str:
    """What ``implementation=None`` picks on the default device for ordinary problems.

    Returns:
        ``"native"`` on a CPU if the kernel was built, and otherwise ``"xla"``.

    >>> jmmse.default_implementation() in ("native", "xla")
    True
    """
    return "native" if jax.default_backend() == "cpu" and library.load() is not None else "xla"


def takes(p: Problem, target: Target, implementation: str | None, reverse: bool = False) -> bool:
    """Whether to use the kernel. Raises if it was asked for and cannot run."""
    if implementation == "xla":
        return False
    if implementation == "native":
        if obstacle := _obstacle(p, target, reverse):
            raise ValueError(f'implementation="native" cannot run: {obstacle} Use "xla", or None to choose.')
        return True
    # The CUDA kernel is not a default until the test suite has passed on a GPU.
    if target.exporting or target.platform != "cpu" or not _is_built() or _obstacle(p, target, reverse):
        return False
    return p.H.shape[-1] <= LARGE_N or math.prod(p.model_batch) >= MANY


def solve(p: Problem, wanted: Collection[str], target: Target) -> dict[str, Array]:
    """The `wanted` fields of the Solution, and the status."""
    if p.noise_form == Form.DENSE and not _whitens_in_kernel(p):
        white, log_scale = whiten_dense_noise(p)
        results = solve(white, wanted, target)
        return results | {name: results[name] + log_scale for name in {"log_evidence"} & results.keys()}
    n, dtype = p.H.shape[-1], p.H.dtype
    model_parts = tuple(k if size != 1 else 1 for k, size in zip(target.parts, p.model_batch, strict=True))
    if model_parts != target.parts and (of_model := {"factor", "cov"} & set(wanted)):
        # Every device needs the covariance of a model that they share, so each computes it, in a call with no data.
        blank = p.replace(
            **{k: jnp.zeros((1,) * len(p.batch) + getattr(p, k).shape[-2:], dtype) for k in ("mean", "y")}
        )
        covariances = solve(blank, of_model, dataclasses.replace(target, parts=model_parts))
        return covariances | solve(p, set(wanted) - of_model, target)
    shapes = {
        "mean": ((*p.batch, n, 1), dtype),
        "factor": ((*p.model_batch, n, n), dtype),
        "cov": ((*p.model_batch, n, n), dtype),
        "log_evidence": ((*p.batch, 1, 1), jnp.finfo(dtype).dtype),
        "status": ((*p.batch, 1, 1), jnp.int32),
    }
    return _run(p, {}, {name: shapes[name] for name in shapes if name in wanted or name == "status"}, target)


def cotangent(
    p: Problem, at: Solution, cotangents: dict[str, Array], wanted: Collection[str], target: Target
) -> dict[str, Array]:
    """The cotangents of the `wanted` inputs, one for each problem even where an input is shared."""
    given = {"status": at.status, "factor": at.factor} | {f"{name}_bar": a for name, a in cotangents.items()}
    slots = {name: "prior_mean_bar" if name == "mean" else f"{name}_bar" for name in wanted}
    m, n = p.H.shape[-2:]
    shapes: dict[str, Any] = {"retry": ((*p.batch, 1, 1), jnp.int32)}
    for name, slot in slots.items():
        like = getattr(p, name)
        rows = m if name in ("H", "y", "noise") else n
        shapes[slot] = (*p.batch, rows, like.shape[-1]), like.dtype
    results = _run(p, given, shapes, target)
    return {name: results[slot] for name, slot in slots.items()}


def _run(p: Problem, given: dict[str, Any], shapes: dict[str, Any], target: Target) -> dict[str, Array]:
    given = {"prior_mean": p.mean, "prior": p.prior, "H": p.H, "y": p.y, "noise": p.noise, "mask": p.mask} | given
    given |= {"map": p.map, "added": p.added}
    args = {name: a for name, a in given.items() if a is not None}
    layout = Layout.of(p, [*args, *shapes])
    attributes = cuda.attributes(layout) if target.platform == "cuda" else {}
    name, results = f"jmmse_{target.platform}", list(shapes.values())
    outputs = library.call(name, list(args.values()), results, target.parts, fields=layout.fields, **attributes)
    return dict(zip(shapes, outputs, strict=True))


def _whitens_in_kernel(p: Problem) -> bool:
    """Not if models share the noise: then it is factored once, outside."""
    own = batch_of(a for a in (p.noise, p.mask) if a is not None) == p.model_batch
    return own and (p.H.shape[-2] <= LARGE_DENSE_NOISE or math.prod(p.model_batch) >= MANY)


def _obstacle(p: Problem, target: Target, reverse: bool) -> str | None:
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
    if target.platform == "cpu":
        return None
    if p.noise_form == Form.DENSE and not _whitens_in_kernel(p):
        p = p.replace(noise_form=Form.DIAGONAL)
    optional = ["mask", *(["map"] if p.map is not None else []), *(["factor_bar", "retry"] if reverse else [])]
    return cuda.obstacle(Layout.of(p, optional))


@functools.cache
def _is_built() -> bool:
    if library.load() is None:
        warnings.warn(library.MISSING, stacklevel=2)
    return library.load() is not None
