"""The χ² of data under a dense covariance C = G Gᴴ, and how hard they pull on it: what rounding could do to both.

With e the data less their mean, χ² = |G⁻¹e|² and the multiplier is λ = C⁻¹e. Few data take two substitutions. Many
meet the inverse of G in one pass, and λ is only bounded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    abs2,
    adjoint,
    anywhere,
    batch_of,
    eye_like,
    finite,
    largest_square,
    matmul,
    narrow_like,
    norms,
    solve_adjoint,
    solve_lower,
    total,
)
from .._solver import Linear, apply, has_many_data


class Expectation(NamedTuple):
    """What is expected of the data."""

    mean: Array  # (n, 1)
    G: Array  # which is regular
    sd: Array  # (n, 1), the lengths of its rows
    observed: Any = True  # (n, 1). A row that is not must be independent of the others.


class Misfit(NamedTuple):
    """But for χ², these are upper bounds, and have no derivative. They are not finite unless the data are."""

    chi2: Array
    innovation: Array  # |e / sd|
    pull: Array  # Σ sd |λ|
    pull_on_values: Array  # Σ |λ| (|y| + |mean|)


class Regression(NamedTuple):
    """Other coordinates, whose mean given the data is mean + loadings G⁻¹e."""

    mean: Array
    loadings: Array


def measure_misfit(
    expected: Expectation,
    y: Array,
    is_harmless: Callable[[Misfit], Array],
    implementation: str | None,
    others: Regression | None = None,
) -> tuple[Array, Array, Any]:
    """χ², whether it `is_harmless`, and the mean of the `others`. Many data stay in their own precision."""
    if has_many_data(batch_of(jax.tree.leaves((expected[:3], others))), y.shape):
        return _by_products(expected, y, is_harmless, implementation, others)
    return _by_substitution(expected, y, is_harmless, others)


def _by_substitution(
    expected: Expectation, y: Array, is_harmless: Callable[[Misfit], Array], others: Regression | None
) -> tuple[Array, Array, Any]:
    mean, G, sd, observed = expected
    e = jnp.where(observed, y - mean, 0)
    white = solve_lower(G, finite(e))
    chi2, multiplier = total(abs2(white)), jnp.abs(solve_adjoint(*lax.stop_gradient((G, white))))
    values = jnp.where(observed, jnp.abs(y) + jnp.abs(mean), 0)
    found = Misfit(chi2, jnp.sqrt(total(abs2(e / sd))), total(sd * multiplier), total(values * multiplier))
    estimate = None if others is None else others.mean + matmul(others.loadings, white)
    return chi2, is_harmless(lax.stop_gradient(found)), estimate


def _by_products(
    expected: Expectation,
    y: Array,
    is_harmless: Callable[[Misfit], Array],
    implementation: str | None,
    others: Regression | None,
) -> tuple[Array, Array, Any]:
    mean, G, sd, observed = expected
    # Solved for as a left inverse, it errs no more than substitution does.
    whitener = adjoint(solve_adjoint(G, eye_like(G))) * sd.mT
    linear = Linear(mean, jnp.where(observed, 1 / sd, 0), whitener)
    estimating = linear
    if others is not None:
        gain = adjoint(solve_adjoint(G, adjoint(others.loadings)))
        estimating = linear._replace(mean=others.mean, gain=gain, lengths=jnp.zeros_like(others.mean.real))
    estimate, signal, chi2, *_ = apply(narrow_like(estimating, y), y, implementation)

    linear, y, fixed_chi2 = lax.stop_gradient((linear, y, chi2))
    mean_length = narrow_like(norms(jnp.where(observed, linear.expected * linear.weights, 0).mT), y)

    def judged(squared_pull: Array) -> Array:
        """From at least |sd λ|²."""
        length, innovation = jnp.sqrt(squared_pull), jnp.sqrt(signal)
        pull, pull_on_values = length * y.shape[-2] ** 0.5, length * (innovation + 2 * mean_length)
        return is_harmless(Misfit(fixed_chi2, innovation, pull, pull_on_values))

    def by_second_pass() -> Array:
        to_multiplier = linear._replace(projection=matmul(adjoint(linear.projection), linear.projection))
        return judged(apply(narrow_like(to_multiplier, y), y, implementation).explained)

    clearly = judged(narrow_like(largest_square(linear.projection), y) * fixed_chi2)
    return chi2, lax.cond(anywhere(~clearly), by_second_pass, lambda: clearly), estimate
