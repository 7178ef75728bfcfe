"""Flat coordinates in the gain form, as *shifts* of the observations along their columns of H.

m rows determine no more than m shifts, so the flat coordinates are gathered into m *slots*. With F the whitened
columns, the *contrasts* (the combinations of rows that see no shift) give the posterior of the other coordinates. The
shifts are then the least squares fit of F to what those leave of b. For an intercept, that is to centre H and y.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    adjoint,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    hermitian,
    matmul,
    narrow_like,
    norms,
    over_batch,
    row_squares,
    rows_at,
    total,
)
from ..model import Whitened
from ..problem import Problem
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
    """In their slots, the flat coordinates move by V Qᴴ(b - Az). All is 0 if there are none."""

    Q: Array  # (m, m), with Q Qᴴ the projection on F. It fills the directions that the contrasts' T leaves null.
    V: Array  # (m, m)
    with_b: Array  # (m, m), the covariance of -V QᴴAz with b
    log_det: Array  # (1, 1), half that of FᴴF
    flat: Array  # (n, 1)
    in_view: Any  # (k, m), the view's flat columns, or None

    @property
    def slots(self) -> Slots:
        return Slots(self.flat, self.Q.shape[-1])

    def in_wanted(self, rows: Array) -> Array:
        """From the slots to the coordinates that are wanted: those of θ, or of the view."""
        return self.slots.to_coordinates(rows) if self.in_view is None else matmul(self.in_view, rows)

    def across(self, a: Array) -> Array:
        """`a` less its projection on F."""
        return a - matmul(self.Q, matmul(adjoint(self.Q), a))

    def prior_moments(self, var: Array, cov: Any, C: Array) -> tuple[Array, Any]:
        """The other coordinates' `var` and `cov`, with -V QᴴAz added. C is their covariance with b."""
        fit, halfway = self.in_wanted(matmul(self.V, adjoint(self.Q))), C + self.in_wanted(self.with_b) / 2
        added = self._variances() if self.in_view is None else -2 * _row_products(fit, halfway)
        return var + added, None if cov is None else cov - 2 * hermitian(matmul(fit, adjoint(halfway)))

    def reach(self, of_prior: Array, of_noise: Array) -> Array:
        """How far each flat coordinate may move, (n, 1), for a z and a Qᴴb of these lengths."""
        sds = jnp.sqrt(jnp.abs(self._variances())), self.slots.to_coordinates(norms(self.V))
        prior_sd, noise_sd = narrow_like(sds, of_prior)
        return prior_sd * of_prior + noise_sd * of_noise

    def _variances(self) -> Array:
        return self.slots.to_coordinates(-_row_products(matmul(self.V, adjoint(self.Q)), self.with_b))


class Contrasts(NamedTuple):
    """T Tᴴ is the inverse of S = signal + I within the contrasts, which without shifts are all the rows."""

    signal: Array  # AAᴴ, within them too
    T: Array
    log_sd: Array  # half the log determinant of that S, with no derivative
    inflation: Array  # by how much the factorisations multiply the arithmetic's errors
    shifts: Any

    @classmethod
    def of_all_rows(cls, signal: Array, noise: Array, routines: Routines) -> "Contrasts":
        """T is then lower triangular. `noise` stands for the identity."""
        T = routines.inverse_root(signal + noise)
        inflation = (diagonal(signal + noise) * row_squares(T)).max(-2, keepdims=True)
        log_sd = -total(jnp.log(diagonal(lax.stop_gradient(T))))
        return cls(signal, T, log_sd, inflation, None)

    @classmethod
    def of(cls, p: Problem, model: Whitened, signal: Array, routines: Routines) -> "Contrasts":
        slots, identity = Slots(model.flat, signal.shape[-1]), eye_like(signal)
        signal = over_batch(signal, [model.flat])

        def with_shifts() -> tuple[Contrasts, tuple[Array, ...]]:
            F = Orthonormal.of(over_batch(slots.columns_of(model.white_H), [signal]), slots, routines)
            along = gram(F.Q)
            within = hermitian(matmul(matmul(identity - along, signal), identity - along))
            # S may be anything along F. At its size elsewhere, it stays well conditioned.
            size = 1 + lax.stop_gradient(diagonal(within)).mean(-2, keepdims=True)
            whole = cls.of_all_rows(within, identity + (size - 1) * along, routines)
            T, null = whole.T - matmul(along, whole.T), matmul(adjoint(F.Q), whole.T) * jnp.sqrt(size)
            # Projecting has cancelled digits of the signal as it was given.
            inflation = ((1 + diagonal(signal)) * row_squares(whole.T)).max(-2, keepdims=True)
            inflation = jnp.maximum(inflation, whole.inflation) * F.inflation
            log_sd = whole.log_sd - total(model.flat) * jnp.log(size) / 2
            with_b = -matmul(F.T, matmul(adjoint(F.Q), signal))
            return cls(within, T, log_sd, inflation, None), (matmul(F.Q, null), matmul(F.T, null), with_b, F.log_det)

        def without_shifts() -> tuple[Contrasts, tuple[Array, ...]]:
            contrasts = cls.of_all_rows(signal, identity, routines)
            return contrasts, tuple(map(jnp.zeros_like, (signal, signal, signal, contrasts.log_sd)))

        contrasts, (Q, V, with_b, log_det) = lax.cond(model.flat.any(), with_shifts, without_shifts)
        in_view = None if p.view is None else slots.columns_of(p.view)
        return contrasts._replace(shifts=Shifts(Q, V, with_b, log_det, model.flat, in_view))


def _row_products(a: Array, b: Array) -> Array:
    """The real diagonal of a bᴴ."""
    return (a * jnp.conj(b)).real.sum(-1, keepdims=True)
