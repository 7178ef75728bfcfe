"""m rows determine no more than m flat coordinates, so the gain forms gather those into m *slots*."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._base import adjoint, diagonal, diagonal_matrix, every, gram, matmul, rows_at, total
from .form import inflation_of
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
        inflation = inflation_of(diagonal(information), T)
        holds = every(jnp.isfinite(T)) & (total(slots.flat) <= slots.size)
        return cls(matmul(X, T), T, -total(jnp.log(diagonal(T))), jnp.where(holds, inflation, jnp.inf))
