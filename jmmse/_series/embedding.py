"""A complex series as a real one of twice the size, with each coordinate's real part and then its imaginary part.

A matrix entry a + ib becomes the block [[a, -b], [b, a]]. A circular covariance becomes half of such a matrix, and
the density is then the same.
"""

import math

import jax.numpy as jnp
from jax import Array


def real_column(a: Array) -> Array:
    return jnp.concatenate([a.real, a.imag], -1).reshape(*a.shape[:-2], 2 * a.shape[-2], 1)


def real_matrix(a: Array) -> Array:
    rows = [jnp.stack([a.real, -a.imag], -1), jnp.stack([a.imag, a.real], -1)]
    return jnp.stack(rows, -3).reshape(*a.shape[:-2], 2 * a.shape[-2], 2 * a.shape[-1])


def real_covariance(a: Array) -> Array:
    return real_matrix(a) / 2


def real_factor(a: Array) -> Array:
    return real_matrix(a) * math.sqrt(0.5)


def real_variances(a: Array) -> Array:
    return for_both_parts(a) / 2


def for_both_parts(column: Array) -> Array:
    return jnp.repeat(column, 2, -2)


def complex_rows(a: Array) -> Array:
    """Of a mean, the complex mean. Of a factor, a complex factor, with twice as many columns as rows."""
    return a[..., 0::2, :] + 1j * a[..., 1::2, :]


def complex_covariance(a: Array) -> Array:
    return a[..., 0::2, 0::2] + a[..., 1::2, 1::2] + 1j * (a[..., 1::2, 0::2] - a[..., 0::2, 1::2])


def complex_variances(column: Array) -> Array:
    return column[..., 0::2, :] + column[..., 1::2, :]
