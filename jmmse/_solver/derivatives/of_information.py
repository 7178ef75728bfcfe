"""First derivatives from the information form. `FastReverse` in reverse.h has the same.

The prior's rows are Z = L⁻¹, each of variance 1. [A T; T] has orthonormal columns. With the first block taken back
through the noise's whitening, they are each row's *responses* V, and Γ = F Vᴴ, Π = Σ⁻¹ - V Vᴴ for the factor F = L T.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._base import (
    Results,
    abs2,
    adjoint,
    cholesky_tangent,
    diagonal_matrix,
    eye_like,
    gram,
    matmul,
    narrow_like,
    row_products,
    solve_lower,
    total,
)
from ..factor import Information, Request, run_stages
from ..job import Sharing, has_noise_level
from ..model import Whitened
from ..plan import Step
from ..problem import Form, Problem
from .implied import Implied
from .rule import Change, Explicit, Sensitivity, inner, tangents


def linearise(p: Problem, step: Step, request: Request, failed: Array) -> tuple[Callable[[Results], Results], Array]:
    """The map from changes in inputs to those in results, and the problems for which it does not hold."""
    p = p.in_double() if step.in_double else p
    is_implied = step.sharing == Sharing.MODEL and has_noise_level(p) and "y" not in request.moving
    wanted = request.wanted if is_implied else set(request.wanted) - {"chi2", "log_evidence"} | {"multiplier"}
    # Any change may need L⁻¹, so the prior is tested as if it moved.
    model, form, fitted, status = run_stages(p, step, Request(wanted, request.routines, {"prior"}))
    is_sound = form.is_accurate & model.usable
    pending = (status != 0) & ~(failed & is_sound)

    def cleared(a: Array) -> Array:
        """With 0 for each problem that has no derivative here, so that it spoils no sum."""
        return jnp.where(failed | pending, 0, a)

    theta, z = cleared(fitted.mean), narrow_like(form.penalty, p.H) * cleared(fitted.z)
    # Without the barrier, XLA would compute each again for every shape in which it is used.
    theta, prior_multiplier = jax.lax.optimization_barrier((theta, -z))
    s = _sensitivity(p, model, form, is_sound)._replace(mean=theta, prior_multiplier=prior_multiplier)
    if step.sharing == Sharing.MODEL:
        s = s._replace(on_data=request.routines.on_data)
    if is_implied:
        misfit = cleared(fitted.chi2) - total(abs2(prior_multiplier))
        s = s._replace(multiplier=Implied.of(p, model, s, misfit, cleared(fitted.offset), ~(failed | pending)))
    else:
        s = s._replace(multiplier=Explicit(cleared(fitted.multiplier)))

    def linear(changes: Results) -> Results:
        results = tangents(s, Change.of(p, s, model.flat, narrow_like(changes, p.H)))
        if "factor" not in request.wanted:
            return results
        F = jnp.where(is_sound, form.root, eye_like(form.root))
        return results | {"factor": cholesky_tangent(F, results["cov"]), "slack": jnp.zeros_like(F)}

    return linear, pending


def _sensitivity(p: Problem, model: Whitened, form: Information, is_sound: Array) -> Sensitivity:
    """Its fields that belong to the model, and 0 for a model that is not sound."""
    (Q, F), noise, is_diagonal = form.projection(), model.noise, p.prior_form == Form.DIAGONAL
    responses, prior_responses = noise.unwhiten(Q), form.penalty * form.T
    Z = form.penalty * (1 / form.L if is_diagonal else solve_lower(form.L, eye_like(form.L)))

    def dense_trace(dR: Array) -> Array:
        V, inverse = jnp.where(is_sound, responses, 0), gram(noise.masked(noise.unwhiten(eye_like(noise.factor))))
        return inner(inverse, dR) - inner(V, matmul(dR, V))

    fields: Any = dict(
        Z=Z,
        root=matmul(Z, model.prior) if p.prior_form in (Form.FACTOR, Form.TRIANGULAR) else None,
        cov=gram(F),
        gain=matmul(F, adjoint(responses)),
        precision=form.precision(noise),
        prior_gain=matmul(F, adjoint(prior_responses)),
        prior_precision=_informed(form),
    )
    fields = jax.tree.map(lambda a: jnp.where(is_sound, a, 0), fields)
    fields["dense_trace"] = None if noise.factor is None else dense_trace
    return Sensitivity(**dict.fromkeys(("mean", "multiplier", "prior_multiplier")) | fields)


def _informed(form: Information) -> Array:
    """I - TTᴴ. Its diagonal is that of TTᴴAᴴA, which loses no digit where the data are weak."""
    remaining, information = gram(form.T), matmul(adjoint(form.A), form.A)
    shares = row_products(remaining, adjoint(information))
    return jnp.where(eye_like(remaining).astype(bool), diagonal_matrix(shares), -remaining)
