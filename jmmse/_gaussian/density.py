"""Draws from a Gaussian and its density. Means and points are columns, (..., n, 1)."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Results,
    abs2,
    anywhere,
    as_factor_of,
    density_power,
    diagonal,
    every,
    eye_like,
    finite,
    gram,
    hermitian,
    keeping_rule,
    log_density,
    mapped_with,
    norms,
    over_batch,
    product,
    real_type,
    roundoff,
    safe_sqrt,
    total,
    with_promotion,
)
from .._covariance import Covariance, carries_derivative
from .._solver import MAX_INFLATION, Form, Problem, Status, fall_back, run_in_slices, solve
from .affine import as_cholesky, finite_part, root
from .misfit import Expectation, Misfit, measure_misfit


def draw(key: Array, mean: Array, cov: Covariance, implementation: str | None = None) -> Array:
    """One draw for each mean; NaN where a flat direction enters, which has no distribution to draw from."""
    n, dtype = mean.shape[-2], mean.dtype
    is_open, cov = cov._open(n), finite_part(cov, n)
    if cov._form == Form.DIAGONAL:
        offset = safe_sqrt(cov._operands(dtype)[0]) * jax.random.normal(key, mean.shape, dtype)
    else:
        F = drawing_factor(cov, n, dtype, implementation)
        offset = product(F, over_batch(jax.random.normal(key, (*mean.shape[:-2], F.shape[-1], 1), dtype), [F]))
    x = mean + offset
    return jnp.where(is_open | jnp.isnan(x), jnp.nan, x)


def draw_finite(key: Array, zeros: Array, cov: Covariance, implementation: str | None = None) -> Array:
    """Draws of the finite part alone, in the shape of `zeros`. They are right in whatever no flat direction enters."""
    n = zeros.shape[-2]
    return jnp.where(cov._flat(n), 0, draw(key, zeros, finite_part(cov, n), implementation))


def drawing_factor(cov: Covariance, n: int, dtype: jnp.dtype, implementation: str | None = None) -> Array:
    """F with F Fᴴ = cov, which has no flat coordinate. F alone carries the derivative."""
    F, slack = root(cov, n, dtype, None, implementation)
    return F if slack is None else _absorbing(F, slack)


@jax.custom_jvp
def _absorbing(F: Array, slack: Array) -> Array:
    """F, with the derivatives of the Cholesky factor of F Fᴴ + slack. A regular F has those already."""
    return mapped_with(F, slack)


@_absorbing.defjvp
@with_promotion
def _absorbing_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    def refactored(F: Array, slack: Array) -> Array:
        return run_in_slices({"factor": F}, _refactored, (F, slack))["factor"]

    change = lax.cond(
        anywhere(~carries_derivative(primals[0])),
        lambda: jax.jvp(refactored, primals, tangents)[1],
        lambda: tangents[0],
    )
    return keeping_rule(_absorbing, *primals), change


def _refactored(F: Array, slack: Array) -> Results:
    return {"factor": as_factor_of(lax.stop_gradient(F), gram(finite(F)) + hermitian(slack))}


def log_prob(x: Array, mean: Array, cov: Covariance, implementation: str | None = None) -> Array:
    """(..., 1, 1), and -inf where a singular covariance rules x out.

    If a problem is singular, flat, invalid or ill conditioned, it is the evidence of observing x exactly.
    """
    n, dtype = mean.shape[-2], mean.dtype
    prior, slack = cov._operands(dtype)
    if cov._form == Form.DIAGONAL:
        return _independent_log_density(x - mean, prior)

    triangular = cov if cov._form == Form.TRIANGULAR else as_cholesky(cov, n, dtype, implementation)
    value, is_clear = _by_factor(x, mean, drawing_factor(finite_part(triangular, n), n, dtype), implementation)
    is_clear &= every(~cov._flat(n))
    exact = jnp.zeros((1, 1), real_type(dtype))
    p = Problem(mean, prior, slack, jnp.eye(n, dtype=dtype), x, exact, None, cov._form, Form.DIAGONAL)
    found = fall_back({"log_prob": value}, ~is_clear, _as_evidence, p, implementation=implementation)
    return found["log_prob"] + cov._log_flat_density()


def _as_evidence(p: Problem, implementation: str | None) -> Results:
    return {"log_prob": evidence(p, implementation)}


def _by_factor(x: Array, mean: Array, F: Array, implementation: str | None) -> tuple[Array, Array]:
    """The log density for a Cholesky factor F, and whether it keeps all but two digits.

    With β = P⁻¹(x - μ), a change δF moves χ² by 2 Re βᴴ δF z, a change δP by βᴴ δP β, and a change δx by 2 Re βᴴδx.
    """
    n, u, spread = F.shape[-1], roundoff(F.dtype), norms(lax.stop_gradient(F))
    is_regular = every(jnp.abs(diagonal(F)) * MAX_INFLATION > spread)  # which fails if F is not finite
    F, spread = jnp.where(is_regular, F, eye_like(F)), jnp.where(is_regular, spread, 1)

    def keeps_digits(found: Misfit) -> Array:
        holds = jnp.isfinite(found.innovation) & (found.pull**2 < MAX_INFLATION**2 * n * (found.chi2 + 1))
        return holds & (u * (found.pull**2 + found.pull_on_values) * MAX_INFLATION < found.chi2 + 1)

    chi2, is_clear, _ = measure_misfit(Expectation(mean, F, spread), x, keeps_digits, implementation)
    log_sd = total(jnp.log(jnp.abs(jnp.diagonal(F, 0, -2, -1)[..., None])))
    return log_density(chi2, log_sd, jnp.asarray(n), density_power(F.dtype)), is_regular & is_clear


def evidence(p: Problem, implementation: str | None = None) -> Array:
    """log p(y), which is -inf for a y that is impossible."""
    s = solve(p.replace(only_evidence=True), implementation)
    return jnp.where(s.status == Status.CONTRADICTORY, -jnp.inf, s.log_evidence)


def _independent_log_density(error: Array, variances: Array) -> Array:
    power, spread = density_power(error.dtype), (variances > 0) & (variances < jnp.inf)
    sd = jnp.sqrt(jnp.where(spread, variances, 1))
    terms = abs2(finite(error) / sd) + 2 * jnp.log(sd) + math.log(math.pi / power)
    value = jnp.where(every((variances != 0) | (error == 0)), -power * total(jnp.where(spread, terms, 0)), -jnp.inf)
    return jnp.where(every(jnp.isfinite(error) & (variances >= 0)), value, jnp.nan)
