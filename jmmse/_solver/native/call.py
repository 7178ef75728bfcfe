"""The solve in the kernel."""

from collections.abc import Collection

from ..._base import Results, Target
from ..._native import call, output_slot
from ..job import Job
from ..plan import Device, updates_row_by_row
from ..problem import OF_MODEL, Form, Problem, describe_output, status_of_models
from .slots import inputs_of, layout_of

# From this size malloc gives fresh pages, and a copy into those takes many times as long.
FRESH_BYTES = 2**25


def solve(
    p: Problem, wanted: Collection[str], target: Target, device: Device, earlier: Results | None = None
) -> Results:
    """The `wanted` fields of the Solution, and the status.

    Given the `earlier` results of another path, it solves only the problems that their status leaves pending, in place.
    """
    if target.over(p.model_batch) != target and (of_model := OF_MODEL & set(wanted)):
        # Every device needs the covariance of a model that they share, so each computes it, in a call with no data.
        of_models = earlier and earlier | {"status": status_of_models(p, earlier["status"])}
        covariances = solve(p.without_data(), of_model, target.over(p.model_batch), device, of_models)
        return covariances | solve(p, set(wanted) - of_model, target, device, earlier)
    outputs = [describe_output(name, p) for name in sorted({*wanted, "status"})]
    shapes = {output_slot(o.name): (o.shape(p.batch), o.dtype) for o in outputs}
    given = {output_slot(name): a for name, a in (earlier or {}).items() if output_slot(name) in shapes}
    reused = {slot: "earlier_status" if slot == "status" else slot for slot in given}
    row_by_row = updates_row_by_row(Job.of(p, wanted), device)
    if "posterior_factor" in shapes and not given and row_by_row and _can_replace_prior(p):
        reused["posterior_factor"] = "prior"
    args = inputs_of(p) | {reused[slot]: a for slot, a in given.items()}
    results = call(layout_of(p, reverse=False)._replace(row_by_row=row_by_row), args, shapes, target, reused)
    return {o.name: results[output_slot(o.name)] for o in outputs}


def _can_replace_prior(p: Problem) -> bool:
    """Whether the posterior's factor can take the memory of the prior's.

    With few rows, moving the factor is most of the work. A scan then has no carry to copy, and the writes find it in
    the cache. If the prior is still needed, XLA copies it first, which costs about what that saves.
    """
    is_own = p.prior_form == Form.TRIANGULAR and p.map is None and p.prior.shape[:-2] == p.batch
    return is_own and p.prior.size * p.prior.dtype.itemsize < FRESH_BYTES
