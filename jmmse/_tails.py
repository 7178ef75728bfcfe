"""Tail probabilities, entry by entry. They are found in float64, since large degrees of freedom magnify rounding."""

import math
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfc, gammaincc, ndtri

from ._base import Output, Outputs, Results, in_float64

Entrywise = Callable[[Array, Array], Array]

# With these many terms of the two series in `_t_tails`, what is left out is under the rounding of float64.
SERIES_TERMS, REMAINDER_TERMS = 12, 13
# From the start that it is given, Newton's method has converged by then for every level and from 1 degree up.
NEWTON_STEPS = 4
# What the loops of the incomplete gamma function carry for each entry, and their copies.
BYTES_EACH = 1024
# Beyond these, t is normal to float64's last digit, and its square is out of range.
MAX_DOF, MAX_T = 1e18, 1e150


def chi2_tail(chi2: Array, dof: Array) -> Array:
    """The probability that χ² on `dof` degrees of freedom is `chi2` or more. With none it is 1."""
    return _in_float64(_chi2_tail, chi2, dof)


def _chi2_tail(chi2: Array, dof: Array) -> Array:
    usable = (chi2 > 0) & (dof > 0)
    tail = gammaincc(jnp.where(usable, dof, 1) / 2, jnp.where(usable, chi2, 1) / 2)
    return jnp.where(usable, tail, jnp.where(jnp.isnan(chi2 + dof), jnp.nan, 1))


def t_tails(t: Array, dof: Array) -> Array:
    """The probability that Student's t on `dof` degrees of freedom is further than t ≥ 0 from 0."""
    return _in_float64(_t_tails, t, dof)


def t_quantile(tails: Array, dof: Array) -> Array:
    """The t for which `t_tails` is `tails`."""
    return _in_float64(_t_quantile, tails, dof)


def _t_tails(t: Array, dof: Array) -> Array:
    """The incomplete beta function I_x(a, ½), for a = dof / 2 and x = dof / (dof + t²), in a fixed number of steps.

    With g_j = 1 / ((a + j) B(a + j, ½)) it is the series xᵃ √(1 - x) Σ g_j xʲ, whose remainder after N terms is
    I_x(a + N, ½). Put x = exp(-w) and T = a + N - ¼. That remainder is the integral from w to infinity of
    exp(-Ts) (2 sinh(s / 2))^-½, over B(a + N, ½), and a power series in s makes it a sum of incomplete gamma functions
    (DiDonato and Morris, 1992). The same sum from w = 0 is B itself.
    """
    dof = _usable(dof)
    a, ratio = dof / 2, jnp.where(t > 0, jnp.minimum(t, MAX_T), 1) ** 2 / dof
    x, w, T = 1 / (1 + ratio), jnp.log1p(ratio), a + SERIES_TERMS - 0.25
    x_to_a, per_T = jnp.exp(-a * w), 1 / T

    # Γ(s, Tw) / Tˢ and Γ(s) / Tˢ for s = ½, 1½, …, and the wˢ exp(-Tw) that leads from one s to the next.
    whole = jnp.sqrt(jnp.pi * per_T)
    part, step = whole * erfc(jnp.sqrt(T * w)), jnp.sqrt(w) * jnp.exp(-T * w)
    remainder, beta = part, whole
    for power, coefficient in enumerate(_SINH_SERIES[1:]):
        part, whole, step = ((power + 0.5) * part + step) * per_T, (power + 0.5) * whole * per_T, step * w
        if coefficient:
            remainder, beta = remainder + coefficient * part, beta + coefficient * whole

    # Horner's rule from the last term, with each g_j / g_(j+1) kept as a fraction, which saves the divisions.
    numerator, denominator, series = jnp.ones_like(a), beta * (a + SERIES_TERMS), jnp.zeros_like(x)
    for j in reversed(range(SERIES_TERMS)):
        below = (a + j + 0.5) * per_T
        numerator, denominator = numerator * (a + j + 1) * per_T, denominator * below
        series = series * x * below + numerator
    return jnp.where(t > 0, x_to_a * jnp.sqrt(ratio * x) * series / denominator + remainder / beta, 1)


def _t_quantile(tails: Array, dof: Array) -> Array:
    """Newton's method in the logarithms, where the far tail is a straight line."""
    dof = _usable(dof)

    def step(_: int, log_t: Array) -> Array:
        value, slope = jax.jvp(lambda s: jnp.log(_t_tails(jnp.exp(s), dof)), (log_t,), (jnp.ones_like(log_t),))
        return log_t - (value - jnp.log(tails)) / slope

    # The first term of the remainder above, erfc(√(Tw)), with no series before it.
    w = ndtri(tails / 2) ** 2 / jnp.maximum(dof - 0.5, dof / 2)
    start = jnp.minimum((jnp.log(dof) + w + jnp.log(-jnp.expm1(-w))) / 2, math.log(MAX_T) - 1)
    return jnp.exp(lax.fori_loop(0, NEWTON_STEPS, step, start))


def _usable(dof: Array) -> Array:
    return jnp.where(dof > 0, jnp.minimum(dof, MAX_DOF), 1)


def _sinh_series(terms: int) -> list[float]:
    """The power series of (sinh(s / 2) / (s / 2))^-½, by the recurrence for a power of a series."""
    base = [0.0 if k % 2 else 0.5**k / math.factorial(k + 1) for k in range(terms)]
    series = [1.0]
    for n in range(1, terms):
        series.append(sum((k / 2 - n) * base[k] * series[n - k] for k in range(1, n + 1)) / n)
    return series


_SINH_SERIES = _sinh_series(REMAINDER_TERMS)


def _in_float64(function: Entrywise, x: Array, dof: Array) -> Array:
    """`function(x, dof)` at the precision of x, with derivatives in x alone."""
    x, dof = x[..., None, None], lax.stop_gradient(dof)[..., None, None]
    output = Output.over("value", jnp.broadcast_shapes(x.shape, dof.shape)[:-2], (1, 1), x.dtype)
    return in_float64(_as_operation(function), (x, dof), (output,), BYTES_EACH)["value"][..., 0, 0]


@cache
def _as_operation(function: Entrywise) -> Callable[[tuple[Array, Array], Outputs], Results]:
    """The same object at each call, as `in_float64` wants."""
    return lambda args, _: {"value": function(*args)}
