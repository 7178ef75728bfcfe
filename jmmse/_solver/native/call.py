"""The solve in the kernel."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jax import Array

from ..._base import Results, Target
from ..problem import OF_MODEL, Problem, describe_output
from . import cuda, library
from .layout import Layout, input_slot, output_slot


def solve(p: Problem, wanted: Collection[str], target: Target, earlier_status: Array | None = None) -> Results:
    """The `wanted` fields of the Solution, and the status. With `earlier_status`, only for those still pending."""
    model_parts = tuple(k if size != 1 else 1 for k, size in zip(target.parts, p.model_batch, strict=True))
    if model_parts != target.parts and (of_model := OF_MODEL & set(wanted)):
        # Every device needs the covariance of a model that they share, so each computes it, in a call with no data.
        covariances = solve(p.without_data(), of_model, dataclasses.replace(target, parts=model_parts))
        return covariances | solve(p, set(wanted) - of_model, target, earlier_status)
    outputs = [describe_output(name, p) for name in sorted({*wanted, "status"})]
    shapes = {output_slot(o.name): (o.shape(p.batch), o.dtype) for o in outputs}
    results = run(p, {"earlier_status": earlier_status}, shapes, target)
    return {o.name: results[output_slot(o.name)] for o in outputs}


def run(p: Problem, given: dict[str, Any], shapes: dict[str, Any], target: Target) -> Results:
    """Call the kernel on `p` and the arrays `given`, for results of these `shapes` and types. The keys are slots."""
    inputs = {
        input_slot(name): getattr(p, name) for name in ("mean", "prior", "H", "y", "noise", "mask", "map", "added")
    }
    args = {slot: a for slot, a in (inputs | given).items() if a is not None}
    layout = Layout.of(p, [*args, *shapes])
    attributes = cuda.attributes(layout, target.exporting) if target.platform == "cuda" else {}
    name, results = f"jmmse_{target.platform}", list(shapes.values())
    outputs = library.call(name, list(args.values()), results, target.parts, fields=layout.fields, **attributes)
    return dict(zip(shapes, outputs, strict=True))
