"""The binding of the kernel. _kernels/series/job.h has the same lists, and a test compares them."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import Results, Target, batch_of, in_turns, sum_to
from .._solver import MISSING, call_handler, is_built, load_library
from .problem import DATA, OF_MODEL, Series, describe_output

INPUTS = ("mean", "prior", "flat", "H", "y", "noise", "mask", "transition", "process", "drift")
# A bar marks a cotangent.
SLOTS = (
    *("prior_mean", *INPUTS[1:], "log_evidence_bar", "chi2_bar"),
    *("mean", "factor", "cov", "var", "innovation_var", "log_evidence", "chi2", "dof", "status", "step"),
    *("prior_mean_bar", "prior_bar", "H_bar", "y_bar", "noise_bar", "transition_bar", "process_bar", "drift_bar"),
)
MAX_BATCH_AXES = 16
MAX_ENTRIES = 2**24  # of one step's matrix, since the kernel indexes a block of steps with an int


class Layout(NamedTuple):
    """All about a call that its arrays do not tell."""

    given_single: int
    smooth: int
    dense_noise: int
    factored_process: int
    dense_prior: int
    dense_process: int


def takes(s: Series, target: Target) -> bool:
    """Whether to use the kernel. Raises if it was asked for and cannot run."""
    if s.options.implementation == "xla":
        return False
    if s.options.implementation is None:
        return target.platform == "cpu" and not target.exporting and is_built() and not _obstacle(s, target)
    if obstacle := _obstacle(s, target):
        raise ValueError(f'implementation="native" cannot run: {obstacle} Use "xla", or None to choose.')
    return True


def run(s: Series, wanted: Collection[str], target: Target) -> Results:
    """The `wanted` results and the status."""
    model_parts = tuple(k if size != 1 else 1 for k, size in zip(target.parts, s.model_batch, strict=True))
    if model_parts != target.parts and (of_model := OF_MODEL & set(wanted)):
        # Every device needs the covariances of a model that they share, so each computes them, in a call with no data.
        ones = (1,) * len(model_parts)
        blank = {k: jnp.zeros(ones + a.shape[-2:], a.dtype) for k in DATA if (a := getattr(s, k)) is not None}
        covariances = run(s.replace(**blank), of_model, dataclasses.replace(target, parts=model_parts))
        return covariances | run(s, set(wanted) - of_model, target)
    outputs = [describe_output(name, s) for name in sorted({*wanted, "status"})]
    return _call(s, {}, {o.name: (o.shape(s.batch), o.dtype) for o in outputs}, target)


def cotangents(s: Series, failed: Array, given: Results, shapes: dict[str, Any], target: Target) -> Results:
    """The cotangents, of these `shapes`, of the inputs that they name, from those of the evidence and of χ².

    The kernel gives each series its own. Those of a shared input are summed, a slice of the batch at a time.
    """

    def of_slice(args: tuple[Series, Array, Results]) -> Results:
        s, failed, given = args
        batch = batch_of(jax.tree.leaves(args))
        slots = {name: ("prior_mean" if name == "mean" else name.removesuffix("_slack")) + "_bar" for name in shapes}
        types: dict[str, Any] = {slot: (batch + shapes[name][-2:], s.y.dtype) for name, slot in slots.items()}
        given = {f"{name}_bar": a for name, a in given.items()}
        each = _call(s, given, types | {"status": ((*batch, 1, 1), jnp.int32)}, target)
        return {
            name: sum_to(jnp.where(failed, 0, each[slot]), (*map(min, shapes[name], batch), *shapes[name][-2:]))
            for name, slot in slots.items()
        }

    args = s, failed, given
    summed = sum(math.prod(shape[-2:]) for shape in shapes.values() if shape[:-2] != batch_of(jax.tree.leaves(args)))
    return in_turns(of_slice, args, summed * s.y.dtype.itemsize, target)


def _call(s: Series, given: Results, types: dict[str, Any], target: Target) -> Results:
    """The keys are slots."""
    inputs = {slot: getattr(s, name) for slot, name in zip(SLOTS, INPUTS, strict=False)}
    args = {slot: a for slot, a in inputs.items() if a is not None} | given
    o = s.options
    layout = Layout(o.single, o.smooth, o.dense_noise, o.factored_process, o.dense_prior, o.dense_process)
    fields = (*map(int, layout), *map(SLOTS.index, [*args, *types]))
    results = call_handler("jmmse_series_cpu", list(args.values()), list(types.values()), target.parts, fields=fields)
    return dict(zip(types, results, strict=True))


def _obstacle(s: Series, target: Target) -> str | None:
    if load_library() is None:
        return MISSING
    if target.platform != "cpu":
        return "series have a kernel for CPUs only."
    if any(jax.export.is_symbolic_dim(size) for a in jax.tree.leaves(s) for size in a.shape):
        return "it needs concrete shapes."
    if len(s.batch) + sum(k > 1 for k in target.parts) > MAX_BATCH_AXES:
        return f"it takes up to {MAX_BATCH_AXES} batch axes, and one that may be sharded counts as two."
    if max(s.m**2 * s.options.dense_noise, *(a.shape[-1] for a in jax.tree.leaves(s))) > MAX_ENTRIES:
        return f"a matrix may have up to {MAX_ENTRIES:,} entries."
    return None
