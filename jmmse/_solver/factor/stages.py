"""The fast path: a Cholesky solve in whitened coordinates, and a cheap test of whether to trust it.

It has four stages, which fast.h has too. *Load* whitens the model. *Factor* does all the work that does not depend on
the data. *Apply* gives the mean and χ² of each set of data. *Store* forms the outputs that are wanted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import Results, adjoint, density_power, log_density, real_type, total
from ..bound import verdict
from ..job import Job, Sharing
from ..model import Whitened, load
from ..plan import Method, Step, takes_shifts
from ..problem import Pending, Problem, as_solution_of
from .design import Design
from .form import Factored, Fitted, Request, constant
from .gain import Gain
from .information import Information
from .shifts import ShiftedGain
from .variations import Variations


class Stages(NamedTuple):
    """What the first three stages give."""

    model: Whitened
    factored: Any  # `Factored`, in the form that the step names
    fitted: Fitted
    status: Array  # OK or `Pending`


def solve(p: Problem, step: Step, request: Request) -> Results:
    """The wanted fields of the Solution, and the status."""
    model, factored, fitted, status = run_stages(p, step, request)
    return _store(p, model, factored, fitted, request) | {"status": status}


def run_stages(p: Problem, step: Step, request: Request) -> Stages:
    form = _form_of(p, step)
    request = request._replace(serves_many=step.sharing != Sharing.NOTHING, headroom=p.headroom)
    variations = Variations.of(p, step.sharing) if step.has_design else None
    shared = p if variations is None else variations.reference
    shared = shared.in_double() if request.serves_many and request.routines.has_float64 else shared

    model = load(shared)
    factored: Factored
    if variations is None:
        factored = form.of(shared, model, request)
    else:
        of_reference = variations.request_of_reference(p, request)._replace(headroom=shared.headroom)
        reference = form.of(shared, model, of_reference)
        model = variations.each_model(p, model, request.routines)
        factored = Design.of(p, variations, model, reference, request)
    fitted = factored.fit(p, model, request)

    fixed_model, fixed, fixed_fit = jax.tree.map(constant, (model, factored, fitted))
    exposure = fixed.exposure(shared, fixed_model)

    def judged(chi2: Array) -> Array:
        return verdict(p, fixed_model, exposure, fixed_fit.offset, lax.stop_gradient(chi2), fixed_fit.error)

    status = by_bound = judged(fitted.chi2)
    if fitted.exact_chi2 is not None:
        status = lax.cond((by_bound == Pending.DATA).any(), lambda: judged(fitted.exact_chi2()), lambda: by_bound)
    return Stages(model, factored, fitted, jnp.where(factored.is_accurate, status, jnp.int32(Pending.MODEL)))


def _form_of(p: Problem, step: Step) -> Any:
    if step.method == Method.INFORMATION:
        return Information
    return ShiftedGain if takes_shifts(step, Job.of(p, ())) else Gain


def _store(p: Problem, model: Whitened, factored: Factored, fitted: Fitted, request: Request) -> Results:
    real = real_type(p.H.dtype)
    dof = (model.rows - total(model.flat)).astype(real)
    log_sd = (model.noise.log_sd + factored.log_sd).astype(real)

    def gain() -> Array:
        assert isinstance(factored, (Information, Gain))  # no plan asks a design for it
        return adjoint(model.noise.unwhiten(adjoint(factored.white_gain())))

    outputs = {
        "mean": lambda: fitted.mean,
        "chi2": lambda: fitted.chi2,
        "dof": lambda: dof,
        "log_evidence": lambda: log_density(fitted.chi2, log_sd, dof, density_power(p.H.dtype)),
        "multiplier": lambda: fitted.multiplier,
        "factor": factored.factor,
        "slack": lambda: jnp.zeros(()),
        "cov": factored.cov,
        "var": factored.var,
        "gain": gain,
        "precision": lambda: factored.precision(model.noise),
    }
    return as_solution_of(p, {name: outputs[name]() for name in request.wanted if name != "status"})
