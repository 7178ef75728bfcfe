"""The plan for a batch on the device that it is about to run on."""

from collections.abc import Collection
from typing import NamedTuple

from ..._base import Target
from .. import native
from ..factor import Routines
from ..job import Job
from ..plan import Device, Plan, Step, is_reducible, plan, suits_a_warp
from ..problem import Problem

# An `implementation` for code that seldom runs, and should be quick to compile: the kernel alone, if it is a default.
PREFER_KERNEL = "prefer kernel"


class Forced(NamedTuple):
    """An `implementation` that names the first step, so that tests and benchmarks can run any method on any size."""

    first: Step
    implementation: str | None = None


Implementation = str | Forced | None


def named(implementation: Implementation) -> str | None:
    return implementation.implementation if isinstance(implementation, Forced) else implementation


def device_for(p: Problem, job: Job, target: Target, implementation: str | None) -> Device:
    is_gpu, is_asked = target.platform == "cuda", implementation == "native"
    # A reduction may be asked to run in the kernel although its n is past the kernel's limits.
    has_kernel = native.takes(p, target, None if is_asked and is_reducible(job) else implementation)
    has_kernel = has_kernel and (is_asked or not is_gpu or suits_a_warp(job))
    starts = has_kernel and (not is_gpu or is_asked or job.view_rows is not None or native.has_first_path(p, job))
    return Device(has_kernel, starts, is_gpu, target.has_float64)


def plan_for(
    p: Problem, wanted: Collection[str], target: Target, implementation: Implementation, differentiated: bool = False
) -> tuple[Plan, Device]:
    job = Job.of(p, wanted, differentiated)
    device = device_for(p, job, target, named(implementation))
    if implementation == PREFER_KERNEL or (implementation == "native" and device.is_gpu):
        device = device._replace(prefers_kernel=True)
    first = implementation.first if isinstance(implementation, Forced) else None
    return plan(
        job._replace(precedes_derivative=p.differentiated and implementation != "native"), device, first
    ), device


def routines_for(device: Device, target: Target, differentiated: bool = False) -> Routines:
    if device.has_kernel and target.platform == "cpu":
        return native.KernelRoutines(target, differentiated)
    return Routines(target.has_float64)
