"""A prior given as a linear map of another, multiplied out for the paths that cannot take it so."""

import jax
import jax.numpy as jnp
from jax import Array

from .linalg import matmul
from .problem import Problem


@jax.custom_jvp
def product(a: Array, b: Array) -> Array:
    """a @ b, where NaN in one problem stays out of the gradient of an operand that all share."""
    return matmul(a, b)


product.defjvps(lambda da, _, a, b: matmul(da, _finite(b)), lambda db, _, a, b: matmul(_finite(a), db))


def beside(left: Array, right: Array) -> Array:
    """The columns of both, over their common batch."""
    # Adding zeros, unlike broadcasting, also gives the two the same sharding.
    zero = jnp.zeros_like(left.sum(-1, keepdims=True) + right.sum(-1, keepdims=True))
    return jnp.concatenate([left + zero, right + zero], -1)


def multiplied_out(p: Problem) -> Problem:
    if p.map is None:
        return p
    return p.replace(prior=beside(product(p.map, p.prior), p.added), map=None, added=None)


def _finite(a: Array) -> Array:
    return jnp.where(jnp.isfinite(a), a, 0)
