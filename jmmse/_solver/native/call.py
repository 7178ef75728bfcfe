"""The solve in the kernel."""

import dataclasses
from collections.abc import Collection
from typing import Any

from ..._base import Results, Target
from ..problem import OF_MODEL, Problem, describe_output, status_of_models
from . import cuda, library
from .choice import replaces_prior
from .layout import Layout, input_slot, output_slot


def solve(p: Problem, wanted: Collection[str], target: Target, earlier: Results | None = None) -> Results:
    """The `wanted` fields of the Solution, and the status.

    Given the `earlier` results of another path, it solves only the problems that their status leaves pending, in place.
    """
    model_parts = tuple(k if size != 1 else 1 for k, size in zip(target.parts, p.model_batch, strict=True))
    if model_parts != target.parts and (of_model := OF_MODEL & set(wanted)):
        # Every device needs the covariance of a model that they share, so each computes it, in a call with no data.
        of_models = earlier and earlier | {"status": status_of_models(p, earlier["status"])}
        covariances = solve(p.without_data(), of_model, dataclasses.replace(target, parts=model_parts), of_models)
        return covariances | solve(p, set(wanted) - of_model, target, earlier)
    outputs = [describe_output(name, p) for name in sorted({*wanted, "status"})]
    shapes = {output_slot(o.name): (o.shape(p.batch), o.dtype) for o in outputs}
    given = {"earlier_status" if name == "status" else output_slot(name): a for name, a in (earlier or {}).items()}
    results = run(p, {slot: a for slot, a in given.items() if slot in (*shapes, "earlier_status")}, shapes, target)
    return {o.name: results[output_slot(o.name)] for o in outputs}


def run(p: Problem, given: dict[str, Any], shapes: dict[str, Any], target: Target) -> Results:
    """Call the kernel on `p` and the arrays `given`, for results of these `shapes` and types.

    The keys are slots. A result that is also given is changed in place.
    """
    inputs = {
        input_slot(name): getattr(p, name) for name in ("mean", "prior", "H", "y", "noise", "mask", "map", "added")
    }
    args = {slot: a for slot, a in (inputs | given).items() if a is not None}
    reused = {slot: slot for slot in shapes if slot in given}  # of each such result, the argument
    if "posterior_factor" in shapes and not given and replaces_prior(p, target):
        reused["posterior_factor"] = "prior"
    args, shapes = (
        {slot: args[slot] for slot in reused.values()} | args,
        {slot: shapes[slot] for slot in reused} | shapes,
    )
    layout = Layout.of(p, [*args, *shapes])
    attributes = cuda.attributes(layout, target.exporting) if target.platform == "cuda" else {}
    name, results = f"jmmse_{target.platform}", list(shapes.values())
    outputs = library.call(
        name, list(args.values()), results, target.parts, reused=len(reused), fields=layout.fields, **attributes
    )
    return dict(zip(shapes, outputs, strict=True))
