"""First steps that every path shares: drop what is masked, and whiten dense noise."""

import jax.numpy as jnp
from jax import Array

from ..._base import cholesky, density_power, diagonal, every, eye_like, hermitian, roundoff, solve_lower, total
from ..problem import Form, Problem

# Rounding leaves less asymmetry than this, relative to sqrt(C_ii C_jj), even in bfloat16.
ASYMMETRY = 1e-2


def observed(p: Problem) -> Array:
    """Where y counts, (m, 1): under no mask, and with a noise variance that is not infinite."""
    variance = p.noise if p.noise_form == Form.DIAGONAL else diagonal(p.noise)
    seen = (variance != jnp.inf) & jnp.ones((p.H.shape[-2], 1), bool)
    return seen if p.mask is None else seen & p.mask


def is_symmetric(C: Array) -> Array:
    sd = jnp.sqrt(diagonal(C))
    return every(jnp.abs(C - jnp.conj(C.mT)) <= ASYMMETRY * sd * sd.mT)


def split_flat(p: Problem) -> tuple[Array, Array]:
    """Which coordinates have a flat prior, (n, 1), and the prior with variance 1 on those."""
    if p.prior_form == Form.DIAGONAL:
        flat = (p.prior == jnp.inf) & jnp.ones((p.H.shape[-1], 1), bool)
        return flat, jnp.where(flat, 1, p.prior)
    if p.prior_form == Form.FACTOR:
        return jnp.zeros((p.H.shape[-1], 1), bool), p.prior
    flat = diagonal(p.prior) == jnp.inf
    return flat, jnp.where(flat | flat.mT, eye_like(p.prior), p.prior)


def whiten_dense_noise(p: Problem) -> tuple[Problem, Array]:
    """The same problem with white noise, and what to add to its log evidence.

    Bad values are kept out of the arithmetic and put back last, so that they fail their own
    problem and reach no gradient.
    """
    seen = observed(p)
    R = jnp.where(seen & seen.mT, p.noise, eye_like(p.noise))
    G = cholesky(hermitian(R))
    smallest_pivot = (16 + 2 * R.shape[-1]) * roundoff(R.dtype)
    valid = is_symmetric(R) & every(diagonal(G) ** 2 > smallest_pivot * diagonal(R))
    G = jnp.where(valid, G, eye_like(G))

    def whiten(a: Array) -> Array:
        finite = jnp.isfinite(a)
        return jnp.where(finite, solve_lower(G, jnp.where(seen & finite, a, 0)), jnp.nan)

    unit = jnp.where(valid, 1, jnp.nan).astype(R.real.dtype)
    white = p.replace(H=whiten(p.H), y=whiten(p.y), noise=unit, mask=seen, noise_form=Form.DIAGONAL)
    return white, -2 * density_power(R.dtype) * total(jnp.log(diagonal(G)))
