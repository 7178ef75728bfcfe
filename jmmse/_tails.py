"""Tail probabilities, entry by entry. They are found in float64, since large degrees of freedom magnify rounding."""

from collections.abc import Callable
from functools import cache

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaincc

from ._base import Output, Outputs, Results, in_float64

Entrywise = Callable[[Array, Array], Array]


def chi2_tail(chi2: Array, dof: Array) -> Array:
    """The probability that χ² on `dof` degrees of freedom is `chi2` or more. With none it is 1."""
    return _in_float64(_chi2_tail, chi2, dof)


def _chi2_tail(chi2: Array, dof: Array) -> Array:
    usable = (chi2 > 0) & (dof > 0)
    tail = gammaincc(jnp.where(usable, dof, 1) / 2, jnp.where(usable, chi2, 1) / 2)
    return jnp.where(usable, tail, jnp.where(jnp.isnan(chi2 + dof), jnp.nan, 1))


def _in_float64(function: Entrywise, x: Array, dof: Array) -> Array:
    """`function(x, dof)` at the precision of x, with derivatives in x alone."""
    x, dof = x[..., None, None], lax.stop_gradient(dof)[..., None, None]
    output = Output.over("value", jnp.broadcast_shapes(x.shape, dof.shape)[:-2], (1, 1), x.dtype)
    return in_float64(_as_operation(function), (x, dof), (output,))["value"][..., 0, 0]


@cache
def _as_operation(function: Entrywise) -> Callable[[tuple[Array, Array], Outputs], Results]:
    """The same object at each call, as `in_float64` wants."""
    return lambda args, _: {"value": function(*args)}
