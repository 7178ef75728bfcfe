"""Sums over all the problems of a batch, wherever they lie."""

import jax.numpy as jnp
from jax import Array, lax

from .._base import adjoint, on_every_device, roundoff


def pooled(a: Array) -> Array:
    """The sum over the batch axes."""
    return a.sum(range(a.ndim - 2))


def pooled_inner(a: Array, b: Array) -> Array:
    """The sum of aᴴb over the batch, with no product stored per problem."""
    axes, whole = tuple(range(a.ndim - 1)), on_every_device(a)
    return lax.dot_general(jnp.conj(a), b, ((axes, axes), ((), ())), lax.Precision.HIGHEST, out_sharding=whole)


def whitener(M: Array) -> tuple[Array, Array]:
    """T with TᴴMT = I, and its inverse, for a pooled Gram matrix M."""
    values, vectors = jnp.linalg.eigh(M, symmetrize_input=False)
    # An eigenvalue is only good to a few roundings of the largest, and may even come out negative.
    root = jnp.sqrt(jnp.maximum(values, 8 * roundoff(M.dtype) * values[-1])).astype(M.dtype)
    return vectors / root, adjoint(vectors * root)
