"""The posterior of the augmented filter's β, from whitened rows E β ≈ e whose first axis is time.

It is a mean, and a factor G of the precision. Beside a vague start EᵀE would lose the prior, so the rows are first
taken to a basis in which that precision is the identity. The basis has no derivative, and no result depends on it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    beside,
    cholesky,
    diagonal_matrix,
    gram,
    hermitian,
    matmul,
    norms,
    ratio_or_zero,
    solve_adjoint,
    solve_lower,
    total,
)
from ..._solver import triangularize


def prior_roots(E: Array, is_diffuse: Array, flat: Array) -> Array:
    """A factor of β's prior precision before each step, and after the last.

    A flat direction that no row has seen by then gets a variance that cancels.
    """
    seen, counts = _seen_directions(E, is_diffuse, flat)
    information = total(jnp.where(flat.mT, E**2, 0)).cumsum(0)
    counts, information = (jnp.concatenate([jnp.zeros_like(a[:1]), a]) for a in (counts, information))
    directions = jnp.where(jnp.arange(flat.shape[-2])[:, None] < counts, seen, 0)
    unseen = diagonal_matrix(flat) - matmul(directions.mT, directions)
    scale = jnp.where(counts < total(flat), jnp.sqrt(jnp.where(information > 0, information, 1)), 0)
    return diagonal_matrix(~flat) + unseen * scale


def from_all_rows(E: Array, e: Array, prior_root: Array) -> tuple[Array, Array]:
    """G and the mean."""
    E, e = map(_in_one_matrix, (E, e))
    basis = triangularize(lax.stop_gradient(beside(E.mT, prior_root)))
    columns = solve_lower(basis, E.mT)
    return _solved(basis, gram(columns), matmul(columns, e), prior_root)


def from_rows_so_far(E: Array, e: Array, prior_roots: Array) -> tuple[Array, Array]:
    """The same at each step."""

    def with_rows(root: Array, E: Array) -> tuple[Array, Array]:
        return (triangularize(beside(root, E.mT)),) * 2

    fixed = lax.stop_gradient(E)
    nothing = jnp.zeros_like(matmul(fixed[0].mT, fixed[0]))
    bases = triangularize(beside(lax.scan(with_rows, nothing, fixed)[1], prior_roots))
    from_earlier, columns = solve_lower(bases, jnp.roll(bases, 1, 0)), solve_lower(bases, E.mT)

    def add_step(sums: tuple[Array, Array], step: tuple[Array, Array, Array]) -> Any:
        (information, pull), (change, own_information, own_pull) = sums, step
        sums = matmul(matmul(change, information), change.mT) + own_information, matmul(change, pull) + own_pull
        return sums, sums

    terms = gram(columns), matmul(columns, e)
    start = jax.tree.map(lambda a: jnp.zeros_like(a[0]), terms)
    information, pull = lax.scan(add_step, start, (from_earlier.at[0].set(0), *terms))[1]
    return _solved(bases, information, pull, prior_roots)


def _solved(basis: Array, information: Array, pull: Array, prior_root: Array) -> tuple[Array, Array]:
    """From EᵀE and Eᵀe in that basis."""
    within = cholesky(hermitian(information) + gram(solve_lower(basis, prior_root)))
    G = matmul(basis, within)
    return G, solve_adjoint(G, solve_lower(within, pull))


def _in_one_matrix(rows: Array) -> Array:
    """The rows of all the steps."""
    steps, *batch, m, columns = rows.shape
    return jnp.moveaxis(rows, 0, -3).reshape(*batch, steps * m, columns)


def _seen_directions(E: Array, is_diffuse: Array, flat: Array) -> tuple[Array, Array]:
    """Orthonormal rows that span what the diffuse rows see of β, in their order, and how many each step has."""
    (m, n), E, is_diffuse = E.shape[-2:], _in_one_matrix(E), _in_one_matrix(is_diffuse)
    ordinal, index = is_diffuse.cumsum(-2), jnp.arange(n)[:, None]
    rows = matmul((is_diffuse.mT & (ordinal.mT == index + 1)).astype(E.dtype), jnp.where(flat.mT, E, 0))

    def orthogonalize(j: Any, rows: Array) -> Array:
        earlier, row = jnp.where(index < j, rows, 0), lax.dynamic_slice_in_dim(rows, j, 1, -2)
        for _ in range(2):  # the second pass removes what rounding left of the first
            row -= matmul(matmul(row, earlier.mT), earlier)
        return jnp.where(index == j, ratio_or_zero(row, norms(row)), rows)

    return lax.fori_loop(0, n, orthogonalize, rows), jnp.moveaxis(ordinal[..., m - 1 :: m, :], -2, 0)[..., None]
