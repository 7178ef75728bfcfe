"""Flat coordinates in the gain form, as *shifts* of the observations along their columns of H.

m rows determine no more than m shifts, so the flat coordinates are gathered into m *slots*. With F the whitened
columns, the *contrasts* (the combinations of rows that see no shift) give the posterior of the other coordinates. The
shifts are then the least squares fit of F to what those leave of b. For an intercept, that is to centre H and y.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    adjoint,
    diagonal,
    diagonal_matrix,
    every,
    gram,
    hermitian,
    matmul,
    over_batch,
    row_squares,
    rows_at,
    total,
)
from ..model import Whitened
from ..problem import Problem
from ..thresholds import MAX_INFLATION
from .form import Request
from .gain import Gain
from .routines import Routines


class Slots(NamedTuple):
    """Slot j holds the j-th flat coordinate."""

    flat: Array  # (n, 1)
    size: int

    @property
    def is_used(self) -> Array:
        return jnp.arange(self.size)[:, None] < total(self.flat)

    def columns_of(self, H: Array) -> Array:
        """(m, size), with 0 in the slots that are not used."""
        earlier = (jnp.cumsum(self.flat, -2).mT <= jnp.arange(self.size)[:, None]).sum(-1, keepdims=True)
        return jnp.where(self.is_used, rows_at(H.mT, jnp.minimum(earlier, H.shape[-1] - 1)), 0).mT

    def to_coordinates(self, rows: Array) -> Array:
        """A row for each coordinate: its slot's if it is flat, and otherwise 0."""
        return jnp.where(self.flat, rows_at(rows, jnp.clip(jnp.cumsum(self.flat, -2) - 1, 0, self.size - 1)), 0)


class Orthonormal(NamedTuple):
    """Q = X T has orthonormal columns in the slots that are used."""

    Q: Array
    T: Array
    log_det: Array  # half that of XᴴX
    inflation: Array  # by how much its factorisation multiplies the arithmetic's errors

    @classmethod
    def of(cls, X: Array, slots: Slots, routines: Routines) -> "Orthonormal":
        information = gram(adjoint(X)) + diagonal_matrix(~slots.is_used)
        T = routines.inverse_root(information)
        inflation = (diagonal(information) * row_squares(T)).max(-2, keepdims=True)
        holds = every(jnp.isfinite(T)) & (total(slots.flat) <= slots.size)
        return cls(matmul(X, T), T, -total(jnp.log(diagonal(T))), jnp.where(holds, inflation, jnp.inf))


class Shifts(NamedTuple):
    """Beside what the gain form of the contrasts gives them, the flat coordinates move by V Qᴴb."""

    Q: Array  # (m, m), an orthonormal basis of F
    V: Array  # (n, m)
    is_used: Array  # (m, 1)
    log_sd: Array  # (1, 1), what they add to the gain form's


def gain_of_contrasts(p: Problem, model: Whitened, request: Request) -> tuple[Gain, Shifts]:
    """Its T spans the contrasts, and has a null direction for each shift. It moves only as the contrasts do."""
    flat, slots, routines = model.flat, Slots(model.flat, p.H.shape[-2]), request.routines
    H, white_H = (jnp.where(flat.mT, 0, a) for a in (model.H, model.white_H))
    form = Gain.of(p, model._replace(H=H, white_H=white_H, flat=jnp.zeros_like(flat)), request)
    unshifted = form.in_basis(lax.stop_gradient(form.T))

    def with_shifts() -> tuple[Gain, Shifts]:
        F = Orthonormal.of(slots.columns_of(model.white_H), slots, routines)
        in_basis = Orthonormal.of(matmul(adjoint(unshifted.T), lax.stop_gradient(F.Q)), slots, routines)
        T = unshifted.T - matmul(unshifted.T, gram(in_basis.Q))
        T = T - matmul(F.Q, matmul(adjoint(F.Q), T)) if request.moving else T
        # The shifts are `fit` b, less `fit` times the signal of the other coordinates.
        fit = matmul(F.T, adjoint(F.Q))
        of_signal = matmul(fit, form.signal)
        with_b = -slots.to_coordinates(of_signal)
        var = slots.to_coordinates((of_signal * jnp.conj(fit)).real.sum(-1, keepdims=True))
        contrasts = unshifted._replace(T=T, cross=form.cross + with_b, prior_var=jnp.where(flat, var, form.prior_var))
        if form.prior_cov is not None:
            halfway = form.covariance_with_b() + with_b / 2
            cov = -2 * hermitian(slots.to_coordinates(matmul(fit, adjoint(halfway))))
            contrasts = contrasts._replace(prior_cov=jnp.where(flat | flat.mT, cov, form.prior_cov))

        inflation = form.inflation * jnp.maximum(F.inflation, in_basis.inflation)
        contrasts = contrasts._replace(is_accurate=form.is_accurate & (inflation <= MAX_INFLATION * p.headroom))
        V = slots.to_coordinates(jnp.where(slots.is_used.mT, F.T, 0))
        return contrasts, Shifts(F.Q, V, slots.is_used, F.log_det + in_basis.log_det)

    def without_shifts() -> tuple[Gain, Shifts]:
        Q, V, log_sd = map(jnp.zeros_like, (form.T, H.mT, form.log_sd))
        return unshifted, Shifts(Q, V, slots.is_used, log_sd)

    def over_designs(branch: Callable[[], tuple[Gain, Shifts]]) -> tuple[Gain, Shifts]:
        return jax.tree.map(lambda a: over_batch(jnp.atleast_2d(a), p.model), branch())

    return lax.cond(flat.any(), partial(over_designs, with_shifts), partial(over_designs, without_shifts))
