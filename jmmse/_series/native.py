"""The recursion in the C++ kernel."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import _native
from .._base import Form, Results, Target, batch_of, in_turns, sum_to
from .problem import DATA, OF_MODEL, Series, describe_output

INPUTS = ("mean", "prior", "flat", "H", "y", "noise", "mask", "transition", "process", "added", "drift")
MAX_ENTRIES = 2**24  # of one step's matrix, since the kernel indexes a block of steps with an int
# A GPU gives a series one thread. Beyond this many states, or rows of dense noise, plain JAX is its default.
MAX_GPU_STATES, MAX_GPU_DENSE_ROWS = 16, 64


def takes(s: Series, target: Target) -> bool:
    """Whether to use the kernel. Raises if it was asked for and cannot run."""
    if not _native.takes(s.options.implementation, target, jax.tree.leaves(s), lambda: _passed_limit(s)):
        return False
    suits_a_thread = s.n <= MAX_GPU_STATES and s.m * s.options.dense_noise <= MAX_GPU_DENSE_ROWS
    return s.options.implementation == "native" or target.platform == "cpu" or suits_a_thread


def run(s: Series, wanted: Collection[str], target: Target) -> Results:
    """The `wanted` results and the status."""
    if target.over(s.model_batch) != target and (of_model := OF_MODEL & set(wanted)):
        # Every device needs the covariances of a model that they share, so each computes them, in a call with no data.
        ones = (1,) * len(s.batch)
        blank = {k: jnp.zeros(ones + a.shape[-2:], a.dtype) for k in DATA if (a := getattr(s, k)) is not None}
        covariances = run(s.replace(**blank), of_model, target.over(s.model_batch))
        return covariances | run(s, set(wanted) - of_model, target)
    outputs = [describe_output(name, s) for name in sorted({*wanted, "status"})]
    results = _call(s, {}, {_native.output_slot(o.name): (o.shape(s.batch), o.dtype) for o in outputs}, target)
    return {o.name: results[_native.output_slot(o.name)] for o in outputs}


def cotangents(s: Series, failed: Array, given: Results, shapes: dict[str, Any], target: Target) -> Results:
    """The cotangents, of these `shapes`, of the inputs that they name, from those of the results that `given` names.

    The kernel gives each series its own. Those of a shared input are summed, a slice of the batch at a time.
    """

    def of_slice(args: tuple[Series, Array, Results]) -> Results:
        s, failed, given = args
        batch = batch_of(jax.tree.leaves(args))
        slots = {name: f"{_native.input_slot(name)}_bar" for name in shapes}
        types: dict[str, Any] = {slot: (batch + shapes[name][-2:], s.y.dtype) for name, slot in slots.items()}
        given = {f"{name}_bar": a for name, a in given.items()}
        each = _call(s, given, types | {"reverse_status": ((*batch, 1, 1), jnp.int32)}, target)
        return {name: sum_to(jnp.where(failed, 0, each[slot]), shapes[name]) for name, slot in slots.items()}

    given = _as_the_kernel_takes(given)
    # A covariance that series share counts once, so each takes its share of that cotangent.
    for name in given.keys() & OF_MODEL:
        is_ok = jnp.broadcast_to(~failed, (*batch_of([failed, given[name]]), 1, 1))
        given[name] /= jnp.maximum(sum_to(is_ok, (*given[name].shape[:-2], 1, 1)), 1).astype(s.y.dtype)
    args = s, failed, given
    summed = sum(math.prod(shape[-2:]) for shape in shapes.values() if shape[:-2] != batch_of(jax.tree.leaves(args)))
    return in_turns(of_slice, args, summed * s.y.dtype.itemsize, target)


def _as_the_kernel_takes(cotangents: Results) -> Results:
    """The slack's goes with the covariance's. The evidence's slot is for the log normalizer alone."""
    given = dict(cotangents)
    if "slack" in given:
        given["cov"] = given.pop("slack") + given.get("cov", 0)
    if "log_evidence" in given:
        given["chi2"] = given.get("chi2", 0) - given["log_evidence"] / 2
    if "log_normalizer" in given:
        given["log_evidence"] = given.pop("log_normalizer") + given.get("log_evidence", 0)
    return given


def _call(s: Series, given: Results, types: dict[str, Any], target: Target) -> Results:
    """The keys are slots."""
    args = {_native.input_slot(name): a for name in INPUTS if (a := getattr(s, name)) is not None} | given
    lengths = {slot: a.shape[-2] for slot, a in args.items()} | {slot: shape[-2] for slot, (shape, _) in types.items()}
    varying = {slot for slot, length in lengths.items() if length != 1}
    if s.steps == 1:  # only each step's own cotangent keeps the digits that a left-out reading needs
        varying |= types.keys() & {"noise_bar"}
    o = s.options
    layout = _native.Layout(
        stored_single=s.y.dtype == jnp.float32,
        given_single=o.single,
        is_complex=False,
        n=s.n,
        m=s.m,
        shared=batch_of(args.values()) != s.model_batch,
        prior_form=Form.DENSE if o.dense_prior else Form.FACTOR,
        noise_form=Form.DENSE if o.dense_noise else Form.DIAGONAL,
        prior_cols=s.prior.shape[-1] // s.n,
        steps=s.steps,
        smooth=o.smooth,
        process_form=o.process_form,
        process_cols=s.process.shape[-1] // s.n,
        varying=frozenset(varying),
    )
    return _native.call(layout, args, types, target)


def _passed_limit(s: Series) -> str | None:
    if max(s.m**2 * s.options.dense_noise, *(a.shape[-1] for a in jax.tree.leaves(s))) > MAX_ENTRIES:
        return f"a matrix may have up to {MAX_ENTRIES:,} entries."
    return None
