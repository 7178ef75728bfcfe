"""The gain form with flat coordinates, which are *shifts* of the observations along their whitened columns F.

The *contrasts* are the combinations of rows that see no shift. They give the posterior of the other coordinates. The
shifts are then the least squares fit of F to what those leave of b. For an intercept, that is to centre H and y.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    adjoint,
    diagonal,
    eye_like,
    gram,
    hermitian,
    matmul,
    narrow_like,
    norms,
    over_batch,
    row_products,
    row_squares,
    stack,
    total,
)
from ..bound import Exposure, offset_of
from ..model import Whitened
from ..plan import shift_counts
from ..problem import Problem
from .form import Request, inflation_of
from .gain import Gain, Root, Rows
from .routines import Routines
from .slots import Orthonormal, Slots


class Shifts(NamedTuple):
    """In their slots, the flat coordinates move by V Qᴴ(b - Az). All is 0 if there are none."""

    Q: Array  # (m, m), with Q Qᴴ the projection on F. It fills the directions that the contrasts' T leaves null.
    V: Array  # (m, m)
    with_b: Array  # (m, m), the covariance of -V QᴴAz with b
    prior_var: Array  # (m, 1), its variances
    log_det: Array  # (1, 1), half that of FᴴF
    flat: Any = None  # (n, 1)
    in_view: Any = None  # (k, m), the view's flat columns

    @property
    def slots(self) -> Slots:
        return Slots(self.flat, self.Q.shape[-1])

    def in_wanted(self, rows: Array) -> Array:
        """From the slots to the coordinates that are wanted: those of θ, or of the view."""
        return self.slots.to_coordinates(rows) if self.in_view is None else matmul(self.in_view, rows)

    def gain(self) -> Array:
        """V Qᴴ, in the coordinates that are wanted."""
        return self.in_wanted(matmul(self.V, adjoint(self.Q)))

    def across(self, a: Array) -> Array:
        """`a` less its projection on F."""
        return a - matmul(self.Q, matmul(adjoint(self.Q), a))

    def noise_root(self) -> Array:
        """A factor of what the noise adds to the covariance that is wanted."""
        return self.in_wanted(self.V)

    def noise_var(self) -> Array:
        """The diagonal of that."""
        return self.in_wanted(row_squares(self.V)) if self.in_view is None else row_squares(self.noise_root())

    def reach(self, of_prior: Array, of_noise: Array) -> Array:
        """How far each flat coordinate may move, (n, 1), for a z and a Qᴴb of these lengths."""
        sds = narrow_like((jnp.sqrt(jnp.abs(self.prior_var)), norms(self.V)), of_prior)
        return self.slots.to_coordinates(sds[0]) * of_prior + self.slots.to_coordinates(sds[1]) * of_noise


class ShiftedGain(Gain):
    """Its `Root` is that of the contrasts. For a flat coordinate, the prior is that of -V QᴴAz."""

    @classmethod
    def of(cls, p: Problem, model: Whitened, request: Request, exact: Any = False) -> Self:
        others = model._replace(prior=jnp.where(model.flat, 0, model.prior), flat=jnp.zeros_like(model.flat))
        rows = Rows.of(p, others)
        root, shifts = _contrasts(model, rows.signal(request.routines), request.routines)
        shifts = shifts._replace(in_view=None if p.view is None else shifts.slots.columns_of(p.view))
        form = cls.from_root(p, others, request, rows, root)

        fit = shifts.gain()
        halfway = Gain._covariance_with_b(form) + shifts.in_wanted(shifts.with_b) / 2
        added = shifts.in_wanted(shifts.prior_var) if p.view is None else -2 * row_products(fit, halfway)
        if form.prior_cov is not None:
            form = form._replace(prior_cov=form.prior_cov - 2 * hermitian(matmul(fit, adjoint(halfway))))
        form = form._replace(prior_var=form.prior_var + added, log_sd=form.log_sd + shifts.log_det, shifts=shifts)
        return form.checked(p, model, request)

    def white_gain(self) -> Array:
        return super().white_gain() + self.shifts.gain()

    def cov(self) -> Array:
        return super().cov() + gram(self.shifts.noise_root())

    def var(self) -> Array:
        return super().var() + self.shifts.noise_var()

    def exposure(self, p: Problem, model: Whitened, v: Any = 1.0, w: Any = 1.0) -> Exposure:
        """A design weights the prior by v, and the rows by w."""
        of_prior, of_noise = (lax.rsqrt(jnp.asarray(weight, model.spread.dtype)) for weight in (v, w))
        return super().exposure(p, model)._replace(sd=model.spread + self.shifts.reach(of_prior, of_noise))

    def with_shifts_first(self, axes: Array) -> Self:
        """In a basis that is turned to `axes`, whose first columns span the null directions."""
        is_shift = self.shifts.slots.is_used.mT
        Q, V = (jnp.where(is_shift, matmul(a, axes), 0) for a in (self.shifts.Q, self.shifts.V))
        return self._replace(T=jnp.where(is_shift, 0, matmul(self.T, axes)), shifts=self.shifts._replace(Q=Q, V=V))

    def _solve(self, b: Array) -> tuple[Array, Array, Array]:
        _, residual, chi2 = super()._solve(self.shifts.across(b))
        residual, shifts = self.shifts.across(residual), matmul(self.shifts.V, matmul(adjoint(self.shifts.Q), b))
        return self._pulled_by(residual) + self.shifts.in_wanted(shifts), residual, chi2

    def _moved(self, p: Problem, model: Whitened, chi2: Array, signal: Array, v: Any, w: Any) -> Array:
        of_shifts = self.shifts.reach(jnp.sqrt(chi2 / v), jnp.sqrt(signal / w))
        return super()._moved(p, model, chi2, signal, v, w) + offset_of(model.column_lengths, of_shifts)

    def _covariance_with_b(self) -> Array:
        C = super()._covariance_with_b() + self.shifts.in_wanted(self.shifts.with_b)
        return adjoint(self.shifts.across(adjoint(C)))

    def _pulled_by(self, residuals: Array) -> Array:
        return super()._pulled_by(residuals) + self.shifts.in_wanted(matmul(self.shifts.with_b, residuals))


def _contrasts(model: Whitened, signal: Array, routines: Routines) -> tuple[Root, Shifts]:
    """T Tᴴ is the inverse of S within the contrasts, and 0 along F."""
    m, identity, signal = signal.shape[-1], eye_like(signal), over_batch(signal, [model.flat])

    def with_shifts(count: int) -> tuple[Root, Shifts]:
        slots = Slots(model.flat, count)
        F = Orthonormal.of(over_batch(slots.columns_of(model.white_H), [signal]), slots, routines)

        def across(a: Array) -> Array:
            return a - matmul(F.Q, matmul(adjoint(F.Q), a))

        along, within = gram(F.Q), hermitian(across(adjoint(across(signal))))
        # S may be anything along F. At its size elsewhere, it stays well conditioned.
        size = 1 + lax.stop_gradient(diagonal(within)).mean(-2, keepdims=True)
        whole = Root.of(within, identity + (size - 1) * along, routines)
        null = matmul(adjoint(F.Q), whole.T) * jnp.sqrt(size)
        Q = matmul(F.Q, null)
        # Projecting has cancelled digits of the signal as it was given.
        inflation = inflation_of(1 + diagonal(signal), whole.T)
        root = Root(
            signal=within,
            T=whole.T - Q * lax.rsqrt(size),
            log_sd=whole.log_sd - total(model.flat) * jnp.log(size) / 2,
            inflation=jnp.maximum(inflation, whole.inflation) * F.inflation,
        )
        fit = matmul(F.T, adjoint(F.Q))
        of_signal = matmul(fit, signal)
        in_slots = matmul(F.T, null), -of_signal, row_products(fit, of_signal)
        V, with_b, prior_var = (stack(a, jnp.zeros((m - count, a.shape[-1]), a.dtype)) for a in in_slots)
        return root, Shifts(Q, V, with_b, prior_var, F.log_det)

    def without_shifts() -> tuple[Root, Shifts]:
        root = Root.of(signal, identity, routines)
        return root, Shifts(*map(jnp.zeros_like, (signal, signal, signal, diagonal(signal), root.log_sd)))

    counts = shift_counts(m)
    branches: list[Any] = [without_shifts, *(partial(with_shifts, count) for count in counts)]
    most = total(model.flat).max(initial=0)
    root, shifts = lax.switch((most > jnp.array([0, *counts[:-1]])).sum(), branches)
    return root, shifts._replace(flat=model.flat)
