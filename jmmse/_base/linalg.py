"""Batched linear algebra in plain JAX: full precision, broadcasting, and safe on every JAX."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from .arrays import abs2, every, finite, mapped_with, roundoff, sum_along, total
from .modes import with_promotion
from .products import matmul
from .unstable import keeping_rule, may_be_sharded, over_batch

# Up to this size a few fused passes over the batch beat a library call per matrix.
SMALL = 4
# On a CPU so does a loop that runs along the batch, up to these sizes and from this many matrices.
MEDIUM_FACTOR, MEDIUM_SOLVE, LONG_BATCH = 32, 8, 64

# Before 0.12, two batched LAPACK calls side by side can deadlock XLA's CPU thread pool.
LAPACK_CAN_HANG = jax.__version_info__ < (0, 12)
# A call for each matrix cannot. From this size that beats the loop along the batch.
LEAST_ONE_BY_ONE = 64


def adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def hermitian(a: Array) -> Array:
    """The Hermitian part."""
    return a / 2 + adjoint(a) / 2


def eye_like(a: Array) -> Array:
    return jnp.eye(a.shape[-2], dtype=a.dtype)


def diagonal(a: Array) -> Array:
    """The real part of the diagonal, as a column. Unlike a gather, a strided slice fuses and shards."""
    n = a.shape[-1]
    column = lax.slice_in_dim(a.real.reshape(*a.shape[:-2], n * n), 0, n * n, n + 1, -1)[..., None]
    # Fused into a pass over many problems, a long one would be read with that stride for each.
    return column if n <= SMALL else lax.optimization_barrier(column)


def diagonal_matrix(column: Array) -> Array:
    return jnp.where(jnp.eye(column.shape[-2], dtype=bool), column, 0)


@jax.custom_jvp
def gram(a: Array) -> Array:
    """a aᴴ, exactly Hermitian. Its derivative takes one product, not two."""
    return hermitian(matmul(a, adjoint(a)))


gram.defjvps(with_promotion(lambda change, _, a: 2 * hermitian(matmul(change, adjoint(a)))))


def lower_half(a: Array) -> Array:
    """The lower triangular X with X + Xᴴ = a, for Hermitian a."""
    return jnp.tril(a) - diagonal_matrix(diagonal(a)) / 2


@jax.custom_jvp
def cholesky(a: Array) -> Array:
    """The lower Cholesky factor of a Hermitian matrix; not finite if there is none."""
    return _by_size(
        _cholesky_by_columns, _cholesky_along_batch, partial(lax.linalg.cholesky, symmetrize_input=False), a
    )


@cholesky.defjvp
@with_promotion
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    G = keeping_rule(cholesky, *primals)
    # A matrix that failed must not turn a zero cotangent into NaN.
    safe = jnp.where(every(jnp.isfinite(G) & (diagonal(G) > 0)), G, eye_like(G))
    return G, cholesky_tangent(safe, tangents[0])


def cholesky_tangent(G: Array, change: Array) -> Array:
    """dG = G Φ(G⁻¹ dA G⁻ᴴ) for A = G Gᴴ, where Φ is `lower_half`."""
    whitener = solve_lower(G, eye_like(G))
    return matmul(G, lower_half(matmul(matmul(whitener, change), adjoint(whitener))))


@jax.custom_jvp
def as_factor_of(F: Array, P: Array) -> Array:
    """F, with the derivatives of the Cholesky factor of P, which it must be. A zero pivot is taken to stay zero."""
    return mapped_with(F, P)


@as_factor_of.defjvp
@with_promotion
def _as_factor_of_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    F = keeping_rule(as_factor_of, *primals)
    # Under a few roundings of its row, a pivot is the residue of a zero.
    null = ~(jnp.abs(diagonal(F)) > 8 * roundoff(F.dtype) * norms(finite(lax.stop_gradient(F))))
    G = jnp.where(null.mT, diagonal_matrix(null), finite(F))
    return F, jnp.where(null.mT, 0, cholesky_tangent(G, tangents[1]))


@jax.custom_jvp
def lower_in_value(a: Array) -> Array:
    """The lower triangle of `a`, with the derivatives of all of it."""
    return jnp.tril(a)


lower_in_value.defjvp(lambda primals, tangents: (keeping_rule(lower_in_value, *primals), tangents[0]))


def solve_lower(G: Array, b: Array) -> Array:
    """G⁻¹ b for lower triangular G."""
    return _solve(G, b, True)


def solve_adjoint(G: Array, b: Array) -> Array:
    """G⁻ᴴ b for lower triangular G."""
    return _solve(adjoint(G), b, False)


def _solve(T: Array, b: Array, lower: bool) -> Array:
    def substitute(T: Array, b: Array, lower: bool) -> Array:
        loop = partial(_solve_by_rows, lower=lower)
        library = partial(jax.scipy.linalg.solve_triangular, lower=lower)
        # For a shared T the library folds the batch into b's columns, which gathers one that is sharded.
        large = loop if T.shape[:-2] != b.shape[:-2] and may_be_sharded(b) else library
        return _by_size(loop, partial(_solve_along_batch, lower=lower), large, T, b)

    # Adding zeros gives b the result's shape, type and sharding.
    b = b + jnp.zeros_like(total(T))
    return lax.custom_linear_solve(
        lambda x: matmul(T, x),
        b,
        solve=lambda _, b: substitute(T, b, lower),
        transpose_solve=lambda _, b: substitute(T.mT, b, not lower),
    )


def _by_size(
    small: Callable[..., Array], along_batch: Callable[..., Array], library: Callable[..., Array], *args: Array
) -> Array:
    *batch, n, _ = args[0].shape
    if n == 0:
        return args[-1]
    count, elsewhere = math.prod(batch), small if n <= SMALL else library
    is_long = jax.export.is_symbolic_dim(count) or count >= LONG_BATCH
    is_quicker = is_long and n <= (MEDIUM_FACTOR if len(args) == 1 else MEDIUM_SOLVE)
    can_loop = args[0].shape[:-2] == args[-1].shape[:-2] and not any(map(may_be_sharded, args))
    if n >= LEAST_ONE_BY_ONE and can_loop:
        return _each_matrix(library, *args)
    if is_quicker or (LAPACK_CAN_HANG and count != 1 and n > SMALL):
        return lax.platform_dependent(*args, cpu=along_batch, default=elsewhere)
    return elsewhere(*args)


def _line(a: Array, j: Any, axis: int) -> Array:
    return lax.dynamic_index_in_dim(a, j, axis % a.ndim)


def _cholesky_by_columns(a: Array) -> Array:
    index = jnp.arange(a.shape[-1])

    def step(j: Any, a: Array) -> Array:
        column = _line(a, j, -1)
        column = column / jnp.sqrt(_line(column, j, -2).real)
        return jnp.where(index == j, column, jnp.where(index > j, a - column * adjoint(column), a))

    G = lax.fori_loop(0, len(index), step, a)
    return jnp.tril(G, -1) + diagonal_matrix(diagonal(G))


def _solve_by_rows(T: Array, b: Array, lower: bool) -> Array:
    n = T.shape[-1]
    index = jnp.arange(n)[:, None]

    def step(count: Any, b: Array) -> Array:
        j = count if lower else n - 1 - count
        column = _line(T, j, -1)
        x = _line(b, j, -2) / _line(column, j, -2)
        return jnp.where(index == j, x, jnp.where(index > j if lower else index < j, b - column * x, b))

    return lax.fori_loop(0, n, step, b)


def _cholesky_along_batch(a: Array) -> Array:
    """Column by column, with the batch as the last axis, so that each step is a long run of SIMD arithmetic."""
    columns = jnp.moveaxis(a, (-1, -2), (0, 1))
    index = jnp.expand_dims(jnp.arange(len(columns)), range(1, a.ndim - 1))

    def step(j: Array, columns: Array) -> Array:
        rest = _less_earlier(columns, j, lambda k: jnp.conj(_line(_line(columns, k, 0), j, 1)))
        pivot = jnp.sqrt(_line(rest, j, 1).real)
        column = jnp.where(index > j, rest * (1 / pivot), jnp.where(index == j, pivot, 0))
        return lax.dynamic_update_index_in_dim(columns, column, j, 0)

    G = jnp.moveaxis(lax.fori_loop(0, len(columns), step, columns), (0, 1), (-1, -2))
    # Without this, XLA transposes again for each reader, in a layout of its own.
    return lax.optimization_barrier(G.reshape(*a.shape[:-2], len(columns) ** 2)).reshape(a.shape)


def _solve_along_batch(T: Array, b: Array, lower: bool) -> Array:
    """Row by row, likewise."""
    order = slice(None) if lower else slice(None, None, -1)
    T, rows = (jnp.moveaxis(a, (-2, -1), (0, 1)) for a in (T[..., order, order], b[..., order, :]))

    def step(j: Array, rows: Array) -> Array:
        def entry(k: Array) -> Array:
            return _line(_line(T, j, 0), k, 1)

        return lax.dynamic_update_index_in_dim(rows, _less_earlier(rows, j, entry) * (1 / entry(j)), j, 0)

    return jnp.moveaxis(lax.fori_loop(0, len(rows), step, rows), (0, 1), (-2, -1))[..., order, :]


def _less_earlier(lines: Array, j: Array, multiple: Callable[[Array], Array]) -> Array:
    """Line j, less `multiple(k)` times each line k before it. Long lines are bound by memory, and go several a pass."""
    at_once = max(1, len(lines) // 8)

    def subtract(turn: Array, rest: Array) -> Array:
        for k in (turn * at_once + i for i in range(at_once)):
            rest -= jnp.where(k < j, multiple(k) * _line(lines, k, 0), 0)
        return rest

    return lax.fori_loop(0, -(-j // at_once), subtract, _line(lines, j, 0))


def eigh(a: Array) -> tuple[Array, Array]:
    """The eigenvalues of a Hermitian matrix, as a column, and its eigenvectors."""
    values, vectors = _each_matrix(partial(jnp.linalg.eigh, symmetrize_input=False), a)
    return values[..., None], vectors


def qr_triangle(a: Array) -> Array:
    """The R of a = QR."""
    return _each_matrix(partial(jnp.linalg.qr, mode="r"), a)


def orthonormal_columns(a: Array) -> Array:
    """The Q of a = QR."""
    return _each_matrix(lambda a: jnp.linalg.qr(a)[0], a)


def pivoted_qr(a: Array) -> tuple[Array, ...]:
    """Q, R and the order of the columns."""
    return _each_matrix(partial(lax.linalg.qr, pivoting=True, full_matrices=False), a)


def right_singular(a: Array) -> tuple[Array, Array]:
    """For each of the columns of `a`, a singular value and a right singular vector."""
    missing = max(a.shape[-1] - a.shape[-2], 0)
    a = jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, missing), (0, 0)])
    values, rows = _each_matrix(lambda a: jnp.linalg.svd(a, full_matrices=False)[1:], a)
    return values[..., None], adjoint(rows)


def _each_matrix(library: Callable[..., Any], *args: Array) -> Any:
    """`library(*args)`, for matrices that have one batch."""
    batch = args[0].shape[:-2]

    def one_by_one(*args: Array) -> Any:
        results = lax.map(lambda each: library(*each), [a.reshape(math.prod(batch), *a.shape[-2:]) for a in args])
        return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)

    # A loop over a sharded batch would gather it.
    if not LAPACK_CAN_HANG or math.prod(batch) == 1 or any(map(may_be_sharded, args)):
        return library(*args)
    return lax.platform_dependent(*args, cpu=one_by_one, default=library)


def norms(a: Array) -> Array:
    """The length of each row."""
    return jnp.sqrt(row_squares(a))


def largest_square(a: Array) -> Array:
    """At least the square of the largest singular value of |a|, with no product of matrices."""
    rows, columns = (jnp.abs(a).sum(axis, keepdims=True).max((-2, -1), keepdims=True, initial=0) for axis in (-1, -2))
    return jnp.minimum(rows * columns, total(abs2(a)))


def column_norms(a: Array) -> Array:
    """The length of each column, as a column."""
    return jnp.sqrt(sum_along(abs2(a), -2)).mT


def row_squares(a: Array) -> Array:
    """The squared length of each row."""
    return sum_along(abs2(a), -1)


def row_products(a: Array, b: Array) -> Array:
    """The real diagonal of a bᴴ."""
    return (a * jnp.conj(b)).real.sum(-1, keepdims=True)


def stack(top: Array, bottom: Array) -> Array:
    """The rows of `top`, then those of `bottom`, over their common batch."""
    return jnp.concatenate([over_batch(top, [bottom]), over_batch(bottom, [top])], -2)


def beside(left: Array, right: Array) -> Array:
    """The columns of both, over their common batch."""
    return jnp.concatenate([over_batch(left, [right]), over_batch(right, [left])], -1)


def rows_at(a: Array, index: Array) -> Array:
    """The rows of `a` that the column `index` names, over their common batch."""
    a, index = over_batch(a, [index]), over_batch(index, [a])
    return jnp.take_along_axis(a, index, -2)


def block_diagonal(a: Array, count: int, value: float) -> Array:
    """`a` with `count` more rows and columns, which hold `value` on their diagonal."""
    (rows, columns), padded = a.shape[-2:], jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, count)] * 2)
    return jnp.where(jnp.pad(jnp.eye(count, dtype=bool), [(rows, 0), (columns, 0)]), value, padded)


@jax.custom_jvp
def product(a: Array, b: Array) -> Array:
    """a @ b, where NaN in one problem stays out of the gradient of an operand that all share."""
    return matmul(a, b)


product.defjvps(
    with_promotion(lambda da, _, a, b: matmul(da, finite(b))),
    with_promotion(lambda db, _, a, b: matmul(finite(a), db)),
)
