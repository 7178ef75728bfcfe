"""First derivatives from the stages of the fast path, on the side of the unknowns. reverse.h has the same.

Whiten every change: those of y, H and R by N⁻¹, and those of μ and P by L⁻¹. With Q = A T, the posterior's factor
F = L T and the whitened residual r,

    dθ = F (Qᴴ(dy - dH θ - dR r) + Tᴴ(dμ + dP z) + Fᴴ dHᴴ r),
    dC = F (Qᴴ dR Q + Tᴴ dP T - Qᴴ dH F - (Qᴴ dH F)ᴴ) Fᴴ,
    dχ² = 2 Re(rᴴ(dy - dH θ) - zᴴdμ) - rᴴ dR r - zᴴ dP z,
    d log det S = tr((I - QQᴴ) dR) + tr((I - TTᴴ) dP) + 2 Re tr(Qᴴ dH F).

Each product is grouped so that a shared model's matrices meet first. In reverse mode the sums over its data are then
matrix products.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._base import (
    Results,
    abs2,
    adjoint,
    density_power,
    diagonal,
    diagonal_matrix,
    eye_like,
    finite,
    gram,
    hermitian,
    lower_half,
    narrow_like,
    ratio_or_zero,
    row_squares,
    solve_lower,
    total,
)
from ..._base import linear_matmul as matmul
from ..problem import EXTRAS, Form, Problem
from . import fast
from .designs import has_noise_level, is_rescaled, is_reweighted
from ..inputs import in_range
from .routines import Routines
from .sides import Whitened, is_wide, serves_many
from .unknowns_side import UnknownsSide


def has_closed_form(p: Problem, wanted: Collection[str]) -> bool:
    """Whether `linearise` takes these problems. JAX differentiates the stages for the others."""
    has_low_rank = p.prior_form == Form.FACTOR and p.prior.shape[-1] < p.H.shape[-1]
    is_varied = is_rescaled(p, wanted) or is_reweighted(p, wanted)
    return not (EXTRAS & set(wanted) or has_low_rank or is_varied or (is_wide(p) and "factor" not in wanted))


def linearise(
    p: Problem, wanted: Collection[str], routines: Routines, failed: Array, is_summed: bool
) -> tuple[Callable[[Results], Results], Array]:
    """The map from changes in inputs to those in results, and the problems for which it does not hold.

    If a cotangent `is_summed` over models, those problems are made finite, so that they can be left out of the sum.
    """
    # Any change may need L⁻¹, so the prior is tested as if it moved.
    stages = fast.stages(p, {"multiplier", *wanted} - {"chi2", "log_evidence"}, routines, {"prior"})
    model, side, fitted = stages.model, stages.side, stages.fitted
    assert isinstance(side, UnknownsSide)
    pending = (stages.status != 0) & ~(failed & side.is_accurate & model.usable)
    theta, z, r = (jnp.where(failed | pending, 0, a) for a in (fitted.mean, fitted.z, fitted.residual))
    if serves_many(p) and model.noise.factor is None:  # the products leave no bad number in it, and it is large
        r = fitted.residual
    if is_summed:
        side = side._replace(**{name: jnp.where(pending, 0, getattr(side, name)) for name in ("A", "T", "root")})
    data = Data(theta, narrow_like(side.penalty, z) * z, r)
    return lambda changes: _tangents(p, model.rows, side, data, _whitened(p, model, side, changes)), pending


class Data(NamedTuple):
    """What the derivatives need of each problem, and finite for one that failed."""

    theta: Array
    z: Array  # 0 on a flat coordinate
    r: Array


class Change(NamedTuple):
    """Whitened, with None for an input that does not move. The model's have its precision."""

    y: Any = None
    mean: Any = None
    H: Any = None
    level: Any = None  # of a noise that has one variance
    noise: Any = None  # of any other: (m, m), or its diagonal
    prior: Any = None  # (n, n), or its diagonal


def _whitened(p: Problem, model: Whitened, side: UnknownsSide, changes: Results) -> Change:
    # Every whitener is made finite, since a model that is left pending may share an input with the others.
    sd = jnp.where(model.noise.sd**2 > in_range(p)[1], model.noise.sd, 1)
    noise, wide, found = model.noise._replace(sd=sd), model.H, {}
    if "y" in changes:
        found["y"] = narrow_like(noise, p.H).whiten(noise.masked(changes["y"]))
    if "H" in changes:
        found["H"] = noise.whiten(noise.masked(narrow_like(changes["H"], wide)))
    if "noise" in changes:
        dR = narrow_like(changes["noise"], wide)
        if has_noise_level(p):
            found["level"] = dR * finite(ratio_or_zero(1.0, narrow_like(p.noise, wide)))
        elif noise.factor is None:
            found["noise"] = noise.masked(dR) / noise.sd**2
        else:
            found["noise"] = hermitian(noise.whiten(noise.masked(adjoint(noise.whiten(noise.masked(dR))))))

    is_diagonal = p.prior_form == Form.DIAGONAL
    Z = side.penalty * finite(1 / side.L if is_diagonal else solve_lower(side.L, eye_like(side.L), unrolled=True))
    if "mean" in changes:
        found["mean"] = _times(narrow_like(Z, p.H), changes["mean"])
    parts = []
    if "prior" in changes:
        dP = jnp.where(model.flat, 0, narrow_like(changes["prior"], wide))
        is_factor = p.prior_form in (Form.FACTOR, Form.TRIANGULAR)
        parts.append(
            2 * matmul(matmul(Z, dP), adjoint(finite(matmul(Z, finite(model.prior))))) if is_factor else _within(Z, dP)
        )
    if "slack" in changes:
        parts.append(_within(Z, narrow_like(changes["slack"], wide)))
    if parts:
        found["prior"] = parts[0] if is_diagonal else hermitian(sum(parts[1:], parts[0]))
    return Change(**found)


def _tangents(p: Problem, rows: Array, side: UnknownsSide, data: Data, d: Change) -> Results:
    (Q, F), T, (theta, z, r) = side.projection(), side.T, data

    is_shared = serves_many(p)

    def narrow(a: Array) -> Array:
        return narrow_like(a, p.H)

    # The terms of F⁻¹dθ, F⁻¹ dC F⁻ᴴ, dχ² and d log det S.
    shift, spread = jnp.zeros_like(z), jnp.zeros_like(T)
    chi2, log_det = jnp.zeros_like(total(z).real), jnp.zeros_like(side.log_sd)
    if d.y is not None:
        shift += matmul(narrow(adjoint(Q)), d.y)
        chi2 += 2 * _inner(r, d.y)
    if d.mean is not None:
        shift += matmul(narrow(adjoint(T)), d.mean)
        chi2 -= 2 * _inner(z, d.mean)
    if d.H is not None:
        projected, pull = matmul(adjoint(Q), d.H), matmul(narrow(adjoint(d.H)), r)
        shift += matmul(narrow(adjoint(F)), pull) - matmul(narrow(projected), theta)
        spread -= 2 * matmul(projected, F)
        chi2 -= 2 * _inner(pull, theta)
        log_det += 2 * total((projected * F.mT).real)
    if d.level is not None:
        shift -= narrow(d.level) * matmul(narrow(adjoint(T)), z)  # Aᴴr = z
        spread += d.level * matmul(adjoint(Q), Q)
        chi2 -= narrow(d.level) * total(abs2(r))
        log_det += d.level * (rows - total(abs2(Q)))
    if d.noise is not None:
        weighted = _times(d.noise, Q)
        shift -= matmul(narrow(adjoint(weighted)), r) if is_shared else matmul(adjoint(Q), _times(d.noise, r))
        spread += matmul(adjoint(Q), weighted)
        if d.noise.shape[-1] == 1:
            chi2 -= matmul(narrow(d.noise.real.mT), abs2(r))
            log_det += total(d.noise.real * (1 - row_squares(Q)))
        else:
            chi2 -= _inner(r, matmul(narrow(d.noise), r))
            log_det += total(diagonal(d.noise)) - _inner(Q, weighted)
    if d.prior is not None:
        weighted, informed = _times(d.prior, T), _informed(side)
        shift += matmul(narrow(adjoint(weighted)), z)
        spread += matmul(adjoint(T), weighted)
        chi2 -= _inner(z, _times(narrow(d.prior), z))
        log_det += _inner(diagonal(informed) if d.prior.shape[-1] == 1 else informed, d.prior)

    spread = hermitian(spread)
    half = matmul(F, spread)
    return {
        "mean": matmul(narrow(F), shift),
        "chi2": chi2,
        "log_evidence": -density_power(p.H.dtype) * (chi2 + narrow(log_det)),
        "cov": hermitian(matmul(half, adjoint(F))),
        "var": (half * jnp.conj(F)).real.sum(-1, keepdims=True),
        "factor": matmul(F, lower_half(spread)),
        "slack": jnp.zeros_like(F),
    }


def _informed(side: UnknownsSide) -> Array:
    """I - TTᴴ. Its diagonal is that of TTᴴAᴴA, which loses no digit where the data are weak."""
    remaining, information = gram(side.T), matmul(adjoint(side.A), side.A)
    shares = (remaining * information.mT).real.sum(-1, keepdims=True)
    return jnp.where(eye_like(remaining).astype(bool), diagonal_matrix(shares), -remaining)


def _times(matrix: Array, a: Array) -> Array:
    """For a square matrix, or its diagonal."""
    return matrix * a if matrix.shape[-1] == 1 else matmul(matrix, a)


def _within(Z: Array, a: Array) -> Array:
    """Z a Zᴴ, for two square matrices or two diagonals."""
    return abs2(Z) * a if Z.shape[-1] == 1 else matmul(matmul(Z, a), adjoint(Z))


def _inner(a: Array, b: Array) -> Array:
    return total((jnp.conj(a) * b).real)
