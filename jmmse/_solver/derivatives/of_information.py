"""First derivatives from the information form. `FastReverse` in reverse.h has the same.

The prior's rows are Z = L⁻¹, each of variance 1. [A T; T] has orthonormal columns. With the first block taken back
through the noise's whitening, they are each row's *responses* V, and Γ = F Vᴴ, Π = Σ⁻¹ - V Vᴴ for the factor F = L T.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    abs2,
    adjoint,
    cholesky_tangent,
    diagonal_matrix,
    eye_like,
    finite,
    gram,
    matmul,
    narrow_like,
    solve_lower,
    total,
)
from ..factor import Information, Request, stages
from ..job import Sharing, has_noise_level
from ..model import Whitened
from ..plan import Step
from ..problem import Form, Problem
from ..thresholds import MAX_INFLATION
from .rule import Change, Explicit, Sensitivity, inner, on_data, tangents


def linearise(p: Problem, step: Step, request: Request, failed: Array) -> tuple[Callable[[Results], Results], Array]:
    """The map from changes in inputs to those in results, and the problems for which it does not hold."""
    p = p.in_double() if step.in_double else p
    is_implied = step.sharing == Sharing.MODEL and has_noise_level(p) and "y" not in request.moving
    of_data = {"chi2"} if is_implied else {"multiplier"}
    wanted = set(request.wanted) - {"chi2", "log_evidence"} | of_data
    # Any change may need L⁻¹, so the prior is tested as if it moved.
    model, form, fitted, status = stages(p, step, Request(wanted, request.routines, {"prior"}))
    is_sound = form.is_accurate & model.usable
    pending = (status != 0) & ~(failed & is_sound)

    def cleared(a: Array) -> Array:
        """With 0 for each problem that has no derivative here, so that it spoils no sum."""
        return jnp.where(failed | pending, 0, a)

    theta, z = cleared(fitted.mean), narrow_like(form.penalty, p.H) * cleared(fitted.z)
    s = _sensitivity(p, model, form, is_sound)._replace(mean=theta, prior_multiplier=-z)
    if is_implied:
        loud = ~((fitted.offset**2).sum() <= MAX_INFLATION**2 * fitted.chi2.sum()) | (failed | pending).any()
        s = s._replace(multiplier=_Implied(p, model, s, cleared(fitted.chi2) - total(abs2(z)), loud, cleared))
    else:
        s = s._replace(multiplier=Explicit(cleared(narrow_like(model.noise, p.H).unwhiten(fitted.residual))))

    def linear(changes: Results) -> Results:
        results = tangents(s, Change.of(p, s, model.flat, narrow_like(changes, p.H)))
        if "factor" not in request.wanted:
            return results
        F = jnp.where(is_sound, form.root, eye_like(form.root))
        return results | {"factor": cholesky_tangent(F, results["cov"], unrolled=True), "slack": jnp.zeros_like(F)}

    return linear, pending


def _sensitivity(p: Problem, model: Whitened, form: Information, is_sound: Array) -> Sensitivity:
    """Its fields that belong to the model, and 0 for a model that is not sound."""
    (Q, F), noise, is_diagonal = form.projection(), model.noise, p.prior_form == Form.DIAGONAL
    responses, prior_responses = noise.unwhiten(Q), form.penalty * form.T
    Z = form.penalty * (1 / form.L if is_diagonal else solve_lower(form.L, eye_like(form.L), unrolled=True))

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
    return Sensitivity(**dict.fromkeys(Sensitivity._fields) | fields)


def _informed(form: Information) -> Array:
    """I - TTᴴ. Its diagonal is that of TTᴴAᴴA, which loses no digit where the data are weak."""
    remaining, information = gram(form.T), matmul(adjoint(form.A), form.A)
    shares = (remaining * information.mT).real.sum(-1, keepdims=True)
    return jnp.where(eye_like(remaining).astype(bool), diagonal_matrix(shares), -remaining)


class _Implied(NamedTuple):
    """λ = (y - Hθ) / R for one noise variance R. It is as large as y, and only its products are formed."""

    p: Problem
    model: Whitened
    s: Sensitivity
    misfit: Array  # R |λ|²
    is_loud: Array  # whether a product with y, less the same with Hθ, would lose over two digits or hold a failure
    cleared: Callable[[Array], Array]

    @property
    def values(self) -> Array:
        residual = self.model.noise.masked(self.p.y - on_data(self.model.H, self.s.mean))
        return self.cleared(residual * narrow_like(self._weight, residual))

    @property
    def _weight(self) -> Array:
        return finite(1 / narrow_like(self.p.noise, self.s.cov))

    def pull(self, dH: Array) -> Array:
        def from_y(dH: Array) -> Array:
            weighted, y = (
                adjoint(dH * self._weight),
                self.p.y if self.p.mask is None else self.model.noise.masked(self.p.y),
            )
            return on_data(weighted, y) - on_data(matmul(weighted, self.model.H), self.s.mean)

        return lax.cond(self.is_loud, lambda dH: on_data(adjoint(dH), self.values), from_y, dH)

    def through_noise(self, K: Array, dR: Array) -> tuple[Array, Array]:
        """K = C Hᴴ / R, the prior's gain is C Zᴴ, and Hᴴλ balances Zᴴ times the prior's multiplier."""
        share = narrow_like(dR * self._weight, self.misfit)
        return -on_data(self.s.prior_gain * share, self.s.prior_multiplier), share * self.misfit
