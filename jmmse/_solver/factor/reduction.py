"""A model with a diagonal prior and far more coordinates than observations, as one with 4m coordinates.

The data explain a share of each coordinate's prior variance, and those shares add up to at most m. So all but the 2m
*leading* coordinates keep over half of theirs, and no formula for them cancels. They enter y only through
H_rest √v z = T (Q z), for standard normal z and orthonormal rows Q, so the m numbers Q z can stand in for them:

    y = H_leading θ_leading + T (Q z) + H_rest μ_rest + w.

The third term is m more coordinates, which are known. From the posterior N(a, C) of Q z, that of z is
N(Qᴴa, I - QᴴQ + Qᴴ C Q).

A first derivative holds Q fixed. The part of the change in H_rest √v that lies across Q leaves the covariance S of y as
it is, and adds its adjoint times S⁻¹ to the gain of z. A variance of 0 has no root to move, and is treated apart.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    abs2,
    adjoint,
    beside,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    finite,
    matmul,
    only_tangent,
    operands,
    over_batch,
    row_products,
    rows_at,
    safe_sqrt,
    stack,
    total,
)
from ..inputs import Noise
from ..problem import Problem, Solver
from .exchange import orthogonalize


def solve(p: Problem, wanted: Collection[str], solver: Solver, differentiated: bool) -> Results:
    """`solver` takes the small problem."""
    (m, n), noise = p.H.shape[-2:], Noise.of(p)
    H, variances = noise.masked(p.H), p.prior * jnp.ones((n, 1), p.prior.dtype)
    leading = _leading(*lax.stop_gradient((finite(H), variances, noise)))
    is_rest = ~_scatter(jnp.zeros_like(variances, bool), leading, jnp.ones_like(leading, bool))
    rest_sd = safe_sqrt(jnp.where(is_rest, variances, 0))
    # The small problem must fail whenever this one does. Flat coordinates lead, so one is among the rest only if there
    # are over 2m. The m rows then cannot determine even the leading ones, and its column may be dropped. NaN in H or in
    # a variance is kept, and reaches the small problem's H.
    rest = H * jnp.where(rest_sd == jnp.inf, 0, rest_sd).mT
    Q = orthogonalize(lax.stop_gradient(finite(rest))).directions
    ones, identity = jnp.ones((m, 1), variances.dtype), jnp.eye(m, dtype=H.dtype)
    offset = matmul(finite(H), jnp.where(is_rest, p.mean, 0))
    small = p.replace(
        mean=stack(stack(rows_at(p.mean, leading), jnp.zeros_like(offset)), offset),
        prior=stack(rows_at(variances, leading), stack(jnp.where(every(variances >= 0), ones, jnp.nan), 0 * ones)),
        H=beside(beside(rows_at(H.mT, leading).mT, matmul(rest, adjoint(Q))), identity),
    )
    results = solver(operands(small), set(wanted) - {"var"} | ({"cov"} if "var" in wanted else set()))

    # In value these three are 0.
    across: dict[str, Any] = dict.fromkeys(("mean", "gain", "var"), 0.0)
    if differentiated:
        moved = only_tangent(finite(rest))
        inverse, small_gain = _inverse_and_gain(lax.stop_gradient(operands(small)), solver)
        gain = matmul(adjoint(moved - matmul(matmul(moved, adjoint(Q)), Q)), inverse)
        innovation = finite(noise.masked(p.y) - matmul(H, p.mean))
        shrinkage = 2 * row_products(gain, adjoint(finite(rest)))
        across = {"mean": matmul(gain, innovation), "gain": gain, "var": -shrinkage}

    def spread_out(of_small: Array, base: Array | float = 0.0, across: Array | float = 0.0) -> Array:
        of_leading, of_rest = of_small[..., : 2 * m, :], of_small[..., 2 * m : 3 * m, :]
        return _scatter(base + rest_sd * (matmul(adjoint(Q), of_rest) + across), leading, of_leading)

    bases = {"mean": p.mean, "gain": 0.0}
    results |= {name: spread_out(results[name], base, across[name]) for name, base in bases.items() if name in wanted}
    if "var" in wanted:
        cov = results.pop("cov")
        change = row_products(matmul(adjoint(Q), cov[..., 2 * m : 3 * m, 2 * m : 3 * m] - identity), adjoint(Q))
        results["var"] = _scatter(
            jnp.where(is_rest, variances, 0) * (1 + change + across["var"]), leading, diagonal(cov)[..., : 2 * m, :]
        )
    if differentiated:
        fixed = lax.stop_gradient((finite(H), finite(spread_out(small_gain)), inverse, innovation))
        changes = _changes_at_zero(jnp.where(is_rest & (variances == 0), variances, 0), *fixed)
        results |= {name: results[name] + changes[name] for name in changes if name in wanted}
    return results


def _changes_at_zero(dv: Array, H: Array, K: Array, inverse: Array, innovation: Array) -> Results:
    """What variances `dv` add, to first order from 0, through δS = H diag(dv) Hᴴ. K is the gain, and `inverse` S⁻¹."""
    dS, multiplier = matmul(H * dv.mT, adjoint(H)), matmul(inverse, innovation)
    d_inverse = -matmul(matmul(inverse, dS), inverse)
    d_gain = matmul(dv * adjoint(H) - matmul(K, dS), inverse)
    d_chi2 = -total((jnp.conj(multiplier) * matmul(dS, multiplier)).real)
    return {
        "mean": matmul(d_gain, innovation),
        "gain": d_gain,
        "var": row_products(matmul(K, dS), K),
        "multiplier": matmul(d_inverse, innovation),
        "precision": diagonal(d_inverse),
        "chi2": d_chi2,
        "log_evidence": -density_power(H.dtype) * (d_chi2 + total((inverse.mT * dS).real)),
    }


def _inverse_and_gain(p: Problem, solver: Solver) -> tuple[Array, Array]:
    """S⁻¹ and the gain, as the multipliers and the means of the m unit vectors as data."""
    m, each = p.H.shape[-2], jax.tree.map(lambda a: a[None], p.without_data())
    units = jnp.eye(m, dtype=p.H.dtype).reshape(m, *[1] * len(p.batch), m, 1)
    results = solver(each.replace(y=units, only_evidence=True), {"multiplier", "mean"})
    return jnp.moveaxis(results["multiplier"][..., 0], 0, -1), jnp.moveaxis(results["mean"][..., 0], 0, -1)


def _leading(H: Array, variances: Array, noise: Noise) -> Array:
    """The indices, (2m, 1), of the coordinates whose variance the data explain most, flat ones first."""
    n, flat = H.shape[-1], variances == jnp.inf
    # With orthonormal rows for [H √v, N], a column's squared length is that share. Leaving the flat coordinates
    # out only raises the shares of the others.
    noise_factor = diagonal_matrix(noise.sd) if noise.factor is None else noise.factor
    both = beside(H * finite(jnp.sqrt(variances)).mT, finite(noise_factor).astype(H.dtype))
    explained = abs2(orthogonalize(both).directions[..., :n]).sum(-2)
    return lax.top_k(jnp.where(flat[..., 0], jnp.inf, explained), 2 * H.shape[-2])[1][..., None]


def _scatter(a: Array, index: Array, rows: Array) -> Array:
    put = jnp.vectorize(lambda a, i, rows: a.at[i[:, 0]].set(rows), signature="(n,k),(t,i),(t,k)->(n,k)")
    return put(*(over_batch(each, [a, index, rows]) for each in (a, index, rows)))
