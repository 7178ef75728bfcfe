"""Flat directions under a linear map.

The flat part of a covariance is κ N Nᴴ with κ → ∞, so a map A takes N to A N. `Cholesky` holds N as (I + S) T D, and
this file brings any columns back to that form.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base import (
    Output,
    Outputs,
    Results,
    abs2,
    adjoint,
    anywhere,
    batch_of,
    beside,
    diagonal,
    diagonal_matrix,
    eye_like,
    finite,
    first_largest,
    in_float64,
    matmul,
    only_tangent,
    operands,
    over_batch,
    roundoff,
    solve_adjoint,
    solve_lower,
    stack,
    total,
    vanishing,
    vary_together,
    with_promotion,
)
from .._covariance import Cholesky, Covariance
from .._solver import ARITHMETIC_ROUNDINGS

# The temporaries of `_Triangular`, for each entry of its columns.
BYTES_PER_ENTRY = 64


class FlatPart(NamedTuple):
    """The flat columns of a `Cholesky`."""

    is_flat: Array  # (k, 1)
    entries: Array  # (k, k), S and T below the diagonal
    log_scale: Array  # (k, 1), log D

    @classmethod
    def of_coordinates(cls, is_flat: Array, dtype: Any) -> "FlatPart":
        zeros = jnp.zeros_like(is_flat, dtype)
        return cls(is_flat, diagonal_matrix(zeros), zeros)

    @property
    def slopes(self) -> Array:
        return jnp.where(self.is_flat, 0, self.entries)

    def reduced(self, F: Array) -> Array:
        """(I - S) F, and 0 on the flat coordinates: any finite factor, less what the flat directions absorb."""
        return jnp.where(self.is_flat & jnp.isfinite(F), 0, F - matmul(self.slopes, finite(F)))

    def reduced_slack(self, slack: Array) -> Array:
        Z = diagonal_matrix(~self.is_flat) - finite(self.slopes)
        return vanishing(lambda Z, slack: matmul(matmul(Z, slack), adjoint(Z)), Z, slack)

    def beside(self, factor: Array, slack: Array) -> Cholesky:
        """With a finite part that is `reduced`, and has variance 1 on the flat coordinates. NaN stays."""
        columns = jnp.where(diagonal_matrix(self.is_flat), jnp.inf, self.entries)
        factor = jnp.where(self.is_flat.mT & jnp.isfinite(factor), columns, factor)
        return Cholesky._from_fields(factor, slack, over_batch(self.log_scale.astype(factor.dtype), [factor]))


def flat_image(A: Array, cov: Covariance, flat_noise: Array) -> FlatPart:
    """The flat part of Aθ + w. `cov` is that of θ and is not dense, and `flat_noise` flags the flat entries of w."""
    if isinstance(cov, Cholesky):
        return _image(finite(A), cov._directions(), cov._mixing(), cov._log_scale(), flat_noise)
    is_flat = cov._flat(A.shape[-1])
    return _image(jnp.where(is_flat.mT, finite(A), 0), None, None, jnp.zeros_like(is_flat, A.real.dtype), flat_noise)


def open_rows(A: Array, cov: Cholesky) -> Array:
    """Which rows of A a flat direction enters, (k, 1), in memory that is linear in the rows."""
    A, directions = lax.stop_gradient((A, cov._directions()))

    def with_column(j: Array, is_open: Array) -> Array:
        return is_open | (_seen(finite(A), lax.dynamic_slice_in_dim(directions, j, 1, -1), _tolerance(A)) != 0)

    none = vary_together((over_batch(jnp.zeros_like(A[..., :1], bool), [directions]), directions))[0]
    # A loop of no steps would not do: XLA moves passes over A out of it.
    return lax.cond(anywhere(directions != 0), lambda: lax.fori_loop(0, A.shape[-1], with_column, none), lambda: none)


def with_slopes(columns: Array, is_flat: Array, tolerance: float) -> Array:
    """S and T, from flat `columns` (I + S) T that are unit lower triangular."""
    T = jnp.where(is_flat & is_flat.mT, columns, eye_like(columns))
    S = adjoint(solve_adjoint(T, adjoint(jnp.where(is_flat, 0, columns))))
    return jnp.where(is_flat, T - eye_like(T), _without_residue(S, matmul(jnp.abs(S), jnp.abs(T)), tolerance))


def _columns(A: Array, directions: Array | None, mixing: Array | None) -> Array:
    return A if directions is None or mixing is None else matmul(A, matmul(directions, mixing))


def _triangular(*args: Any) -> Results:
    """The fields of `_image`, and what its derivative needs: the `combination` C with (A N) C = (I + S) T."""
    args = operands(args)
    A, batch = args[0], batch_of(jax.tree.leaves(args))
    k, n = A.shape[-2:]
    kinds = {"is_flat": ((k, 1), bool), "log_scale": ((k, 1), A.real.dtype)}
    kinds |= {"entries": ((k, k), A.dtype), "combination": ((n, k), A.dtype)}
    outputs = tuple(Output.over(name, batch, *kind) for name, kind in kinds.items())
    return in_float64(_Triangular(_tolerance(A)), args, outputs, BYTES_PER_ENTRY * (n + k) ** 2)


@jax.custom_jvp
def _image(*args: Any) -> FlatPart:
    """Of (A, I + S, T, log D, the flags of the noise). Without S and T, A holds the flat columns themselves."""
    found = _triangular(*args)
    return FlatPart(found["is_flat"], found["entries"], found["log_scale"])


@_image.defjvp
@with_promotion
def _image_jvp(primals: Any, tangents: Any) -> tuple[FlatPart, FlatPart]:
    """The new columns change by V = d(A N) C. With V T⁻¹ in the other rows, and M = T⁻¹ V in the flat ones,

    dS = (I - S) V T⁻¹,   d log D = diag M,   dT = T (M + D² Mᴴ D⁻²) below the diagonal.

    Differentiating the reflections gives the same, and takes several times as long to compile.
    """
    found = _triangular(*primals)
    flat = FlatPart(found["is_flat"], found["entries"], found["log_scale"])
    W, dW = jax.jvp(_columns, primals[:3], tangents[:3])
    V = matmul(dW + W * tangents[3].mT, found["combination"])
    T = jnp.where(flat.is_flat, flat.entries, 0) + eye_like(V)
    inverse = solve_lower(T, eye_like(T))
    M, log_scale = matmul(inverse, jnp.where(flat.is_flat, V, 0)), flat.log_scale
    ratios = jnp.exp(jnp.minimum(2 * (log_scale - log_scale.mT), _largest_exponent(V)))
    dT = matmul(T, jnp.tril(M + ratios * adjoint(M), -1))
    dS = matmul(V - matmul(flat.slopes, V), inverse)
    unchanged = np.zeros(flat.is_flat.shape, jax.dtypes.float0)
    return flat, FlatPart(unchanged, jnp.where(flat.is_flat, dT, dS), diagonal(M))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Triangular:
    """A Householder reflection for each row that a column enters. Scales stay logarithms, so none underflows."""

    tolerance: float

    def __call__(self, args: Any, outputs: Outputs) -> Results:
        A, directions, mixing, log_scale, flat_noise = args
        k, n = A.shape[-2:]
        columns = A if directions is None else _seen(A, matmul(directions, mixing), self.tolerance)
        columns = over_batch(beside(columns, diagonal_matrix(flat_noise).astype(A.dtype)), [log_scale])
        if any(o.name == "combination" for o in outputs):
            columns = stack(columns, jnp.eye(n, n + k, dtype=A.dtype))
        log_scale = jnp.pad(log_scale.mT, [(0, 0)] * (A.ndim - 1) + [(0, k)])
        rows = lax.scan(partial(self._reflect, log_scale), columns, jnp.arange(k))[1]
        is_flat, leads, log_scale = (jnp.moveaxis(a[..., 0], 0, -1) for a in rows)
        entries = with_slopes(leads[..., :k, :], is_flat.mT, self.tolerance)
        return dict(is_flat=is_flat.mT, entries=entries, log_scale=log_scale.mT, combination=leads[..., k:, :])

    def _reflect(self, log_scale: Array, W: Array, j: Array) -> tuple[Array, tuple[Array, ...]]:
        shares = lax.dynamic_slice_in_dim(W, j, 1, -2)
        level = lax.stop_gradient(jnp.log(jnp.abs(shares)) + log_scale)
        top = level.max(-1, keepdims=True)
        is_pivot = top > -jnp.inf
        unit = jnp.where(is_pivot, top, 0)
        weights = jnp.where(is_pivot, jnp.exp(jnp.minimum(log_scale - unit, _largest_exponent(W))), 0)
        square = total(abs2(shares * weights)) + ~is_pivot
        to_lead = jnp.conj(shares) * weights**2 / square

        # The reflection leaves the column that has the largest share empty, so the rank never grows.
        chosen = first_largest(level.mT).mT & is_pivot
        largest = jnp.where(chosen, shares, 1)
        cos = jnp.where(chosen, jnp.abs(largest) * weights * lax.rsqrt(square), 0)
        to_mirror = (cos / largest + to_lead) / (1 + total(cos))
        both = stack(to_lead, to_mirror).mT
        sums, terms = matmul(W, both), matmul(jnp.abs(W), jnp.abs(both))
        lead = _without_residue(sums[..., :1], terms[..., :1], self.tolerance)
        left = _without_residue(
            W - sums[..., 1:] * shares, jnp.abs(W) + terms[..., 1:] * jnp.abs(shares), self.tolerance
        )
        return jnp.where(chosen, 0, left), (is_pivot, lead, unit + jnp.log(square) / 2)


def _largest_exponent(like: Array) -> float:
    return math.log(jnp.finfo(like.dtype).max) / 2 - 1


def _tolerance(A: Array) -> float:
    return ARITHMETIC_ROUNDINGS * roundoff(A.dtype)


def _seen(A: Array, columns: Array, tolerance: float) -> Array:
    """A times flat `columns`. Beside κ, the residue of a zero would pass for a flat direction."""
    return _without_residue(matmul(A, columns), matmul(jnp.abs(A), jnp.abs(columns)), tolerance)


def _without_residue(total: Array, terms: Any, tolerance: float) -> Array:
    return jnp.where(jnp.abs(total) < tolerance * terms, only_tangent(total), total)
