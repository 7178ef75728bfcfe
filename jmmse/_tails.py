"""Tail probabilities, entry by entry. They are found in float64, since large degrees of freedom magnify rounding.

The tail of χ² is JAX's. Those of t are not, since `jax.scipy.special.betainc` has no logarithm and no inverse, loses
digits as the degrees of freedom grow, and iterates over the whole batch until its slowest entry has converged.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc, gammaincc, ndtri

from ._base import Output, Outputs, Results, in_float64, is_traced, jit, ready

Entrywise = Callable[[Array, Array], Array]

# With these many terms of the three series below, what is left out is under the rounding of float64.
SERIES_TERMS, REMAINDER_TERMS, ASYMPTOTIC_TERMS = 12, 13, 6
# From the start that it is given, Newton's method has converged by then for every level and from 1 degree up.
NEWTON_STEPS = 4
# What the loops of the incomplete gamma function carry for each entry, and their copies.
BYTES_EACH = 1024
# Outside a trace, a CPU takes the entries in blocks of one of these lengths, so that a new shape compiles nothing.
SHORT_BLOCK, LONG_BLOCK = 256, 8192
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
    return _entrywise(_t_tails, t, dof)


def log_t_tails(t: Array, dof: Array) -> Array:
    """The logarithm of `t_tails`, which does not underflow."""
    return _entrywise(_log_t_tails, t, dof)


def t_quantile(tails: Array, dof: Array) -> Array:
    """The t for which `t_tails` is `tails`."""
    return _entrywise(_t_quantile, tails, dof)


class _Tails(NamedTuple):
    """The probability exp(exponent) · factor, where the factor stays in range."""

    exponent: Array
    factor: Array
    slope: Array  # of its logarithm, in log t


def _t_tails(t: Array, dof: Array) -> Array:
    tails = _incomplete_beta(t, dof)
    return _with_limits(t, jnp.exp(tails.exponent) * tails.factor, 1, 0)


def _log_t_tails(t: Array, dof: Array) -> Array:
    tails = _incomplete_beta(t, dof)
    return _with_limits(t, tails.exponent + jnp.log(tails.factor), 0, -math.inf)


def _with_limits(t: Array, value: Array, at_zero: float, at_infinity: float) -> Array:
    return jnp.where(t > 0, jnp.where(t < jnp.inf, value, at_infinity), jnp.where(t == 0, at_zero, jnp.nan))


def _incomplete_beta(t: Array, dof: Array) -> _Tails:
    """I_x(a, ½), for a = dof / 2, x = dof / (dof + t²) and t > 0, in a fixed number of steps.

    With g_j = 1 / ((a + j) B(a + j, ½)) it is the series xᵃ √(1 - x) Σ g_j xʲ, whose remainder after N terms is
    I_x(a + N, ½). Put x = exp(-w) and T = a + N - ¼. That remainder is the integral from w to infinity of
    exp(-Ts) (2 sinh(s / 2))^-½, over B(a + N, ½), and a power series in s makes it a sum of incomplete gamma functions
    (DiDonato and Morris, 1992). The same sum from w = 0 is B itself.
    """
    dof = usable_dof(dof)
    a, ratio = dof / 2, jnp.where(t > 0, jnp.minimum(t, MAX_T), 1) ** 2 / dof
    x, w, T = 1 / (1 + ratio), jnp.log1p(ratio), a + SERIES_TERMS - 0.25
    per_T = 1 / T

    # exp(Tw) Γ(s, Tw) / Tˢ and Γ(s) / Tˢ for s = ½, 1½, …, and the wˢ that leads from one s to the next.
    whole = jnp.sqrt(jnp.pi * per_T)
    part, step = whole * _scaled_erfc(jnp.sqrt(T * w)), jnp.sqrt(w)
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
    leading = jnp.sqrt(ratio * x) / denominator
    factor = leading * series + jnp.exp((0.25 - SERIES_TERMS) * w) * remainder / beta
    return _Tails(-a * w, factor, -dof * leading * numerator / factor)


def _scaled_erfc(z: Array) -> Array:
    """exp(z²) erfc(z). The `erfcx` of JAX 0.10.2 is 0 near z = 26.6, where erfc has underflowed."""
    limit = math.sqrt(-math.log(jnp.finfo(z.dtype).tiny)) - 1
    near, far = jnp.minimum(z, limit), jnp.maximum(z, limit)
    asymptotic = jnp.ones_like(far)
    for k in range(ASYMPTOTIC_TERMS, 0, -1):
        asymptotic = 1 - (k - 0.5) * far**-2 * asymptotic
    return jnp.where(z < limit, jnp.exp(near**2) * erfc(near), asymptotic / (far * math.sqrt(math.pi)))


def _t_quantile(tails: Array, dof: Array) -> Array:
    """Newton's method in the logarithms, where the far tail is a straight line."""
    dof = usable_dof(dof)

    def step(_: int, log_t: Array) -> Array:
        # Tied to the state, or XLA would compile and store each term that depends on dof alone by itself.
        log_t, tied_dof = lax.optimization_barrier((log_t, dof))
        at = _incomplete_beta(jnp.exp(log_t), tied_dof)
        return log_t - (at.exponent + jnp.log(at.factor / tails)) / at.slope

    # The first term of the remainder above, erfc(√(Tw)), with no series before it.
    w = ndtri(tails / 2) ** 2 / jnp.maximum(dof - 0.5, dof / 2)
    start = jnp.minimum((jnp.log(dof) + w + jnp.log(-jnp.expm1(-w))) / 2, math.log(MAX_T) - 1)
    return jnp.exp(lax.fori_loop(0, NEWTON_STEPS, step, start))


def usable_dof(dof: Array) -> Array:
    """Degrees of freedom to compute with: finite in place of inf, and 1 in place of what is invalid."""
    return jnp.where(dof > 0, jnp.minimum(dof, MAX_DOF), 1)


def _sinh_series(terms: int) -> list[float]:
    """The power series of (sinh(s / 2) / (s / 2))^-½, by the recurrence for a power of a series."""
    base = [0.0 if k % 2 else 0.5**k / math.factorial(k + 1) for k in range(terms)]
    series = [1.0]
    for n in range(1, terms):
        series.append(sum((k / 2 - n) * base[k] * series[n - k] for k in range(1, n + 1)) / n)
    return series


_SINH_SERIES = _sinh_series(REMAINDER_TERMS)


def _entrywise(function: Entrywise, x: Array, dof: Array) -> Array:
    """`_in_float64`, which takes half a second to compile for each shape, in blocks where that can be spared."""
    if is_traced((x, dof)) or not (_is_on_the_host(x) and _is_on_the_host(dof) and x.size * dof.size):
        return _in_float64(function, x, dof)
    both = np.broadcast_arrays(np.asarray(ready(x)), np.asarray(ready(dof)))
    size, device = both[0].size, next((a.device for a in (x, dof) if a.committed), None)
    length = SHORT_BLOCK if size <= 4 * SHORT_BLOCK else LONG_BLOCK
    blocks = zip(*(np.pad(a.ravel(), (0, -size % length), "edge").reshape(-1, length) for a in both), strict=True)
    values = np.concatenate([_in_float64(function, *jax.device_put(block)) for block in blocks])
    return jax.device_put(values[:size].reshape(both[0].shape), device)


def _is_on_the_host(a: Array) -> bool:
    return jax.typeof(a).sharding.mesh.empty and [device.platform for device in a.devices()] == ["cpu"]


@partial(jit, static_argnums=0)
def _in_float64(function: Entrywise, x: Array, dof: Array) -> Array:
    """`function(x, dof)` at the precision of x, with derivatives in x alone."""
    x, dof = x[..., None, None], lax.stop_gradient(dof)[..., None, None]
    output = Output.over("value", jnp.broadcast_shapes(x.shape, dof.shape)[:-2], (1, 1), x.dtype)
    return in_float64(_as_operation(function), (x, dof), (output,), BYTES_EACH)["value"][..., 0, 0]


@cache
def _as_operation(function: Entrywise) -> Callable[[tuple[Array, Array], Outputs], Results]:
    """The same object at each call, as `in_float64` wants."""
    return lambda args, _: {"value": function(*args)}
