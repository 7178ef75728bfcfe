"""A factor L of the prior, P = L Lᴴ, for the paths that do not pivot."""

from collections.abc import Collection

import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    as_factor_of,
    cholesky,
    diagonal,
    diagonal_matrix,
    eigh,
    every,
    finite,
    gram,
    hermitian,
    ratio_or_zero,
)
from .inputs import in_range, is_regular, is_symmetric, null_pivot
from .problem import Form, Problem
from .thresholds import MAX_INFLATION, RANK_ROUNDINGS, REGULAR_PIVOT


def prior_root(p: Problem, flat: Array, prior: Array, triangular: bool, moving: Collection[str]) -> tuple[Array, Array]:
    """L, and whether it is accurate. If the prior moves, so must its derivative be, which a zero pivot's is not."""
    n, columns = prior.shape[-2:]
    moves = bool({"prior", "slack"} & set(moving))
    if p.prior_form == Form.DIAGONAL:
        return jnp.sqrt(prior), every(prior > 0 if moves else prior >= 0)
    if p.prior_form == Form.TRIANGULAR and not moves:
        return prior, jnp.bool(True)
    if p.prior_form == Form.FACTOR and columns < n and not triangular and p.slack is None:
        return prior, jnp.bool(True)
    P = hermitian(prior) if p.prior_form == Form.DENSE else gram(prior)
    if p.slack is not None:
        P += jnp.where(flat | flat.mT, 0, hermitian(p.slack))
    if p.prior_form == Form.TRIANGULAR:
        return as_factor_of(jnp.tril(prior), P), is_regular(lax.stop_gradient(prior), REGULAR_PIVOT / p.headroom)
    L, is_accurate = cholesky(P), every(diagonal(P) > in_range(p)[1])
    least_pivot = 1 / (MAX_INFLATION * p.headroom)
    if p.prior_form == Form.FACTOR and moves:
        is_accurate &= is_regular(lax.stop_gradient(L), REGULAR_PIVOT / p.headroom)
    if p.prior_form == Form.DENSE:
        least_pivot, is_accurate = max(least_pivot, null_pivot(n, p)), is_accurate & is_symmetric(prior)
    return L, is_accurate & every(diagonal(L) ** 2 > least_pivot * diagonal(P))


def any_root(p: Problem, flat: Array, prior: Array, L: Array, is_accurate: Array) -> tuple[Array, Array]:
    """The Cholesky factor L of a dense prior where it is accurate, and elsewhere a factor that is not triangular."""

    def from_eigenvectors() -> tuple[Array, Array]:
        P = hermitian(prior)
        sd = jnp.sqrt(diagonal(P))
        values, vectors = eigh(finite(ratio_or_zero(ratio_or_zero(P, sd), sd.mT)))
        root = sd * vectors * jnp.sqrt(jnp.maximum(values, 0)).mT
        holds = every(~flat) & is_semidefinite(prior, p)
        return jnp.where(is_accurate, L, root), is_accurate | holds

    return lax.cond(is_accurate.all(), lambda: (L, is_accurate), from_eigenvectors)


def is_semidefinite(P: Array, p: Problem) -> Array:
    """Whether no eigenvalue is further below 0 than rounding puts it, which is about u √n of the variances."""
    lift = RANK_ROUNDINGS * p.input_roundoff * P.shape[-1] ** 0.5 * diagonal(P) + p.limits.tiny
    return is_symmetric(P) & every(diagonal(cholesky(hermitian(P) + diagonal_matrix(lift))) > 0)
