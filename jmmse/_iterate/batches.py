"""Functions of one problem, over pytrees whose leaves all start with the batch's axes, each of its size or of 1."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._base import with_rank


def over_problems(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """`function` mapped over `rank` leading axes. What problems share stays unmapped, and so is worked on once."""
    if not rank:
        return function
    inner = over_problems(function, rank - 1)

    def mapped(*args: Any) -> Any:
        axes = jax.tree.map(lambda a: None if a.shape[0] == 1 else 0, args)
        args = jax.tree.map(lambda a: a[0] if a.shape[0] == 1 else a, args)
        if jax.tree.leaves(axes):
            return jax.vmap(inner, axes)(*args)
        return shared(inner(*args), 1)

    return mapped


def shared(tree: Any, rank: int) -> Any:
    """What belongs to all problems, with batch axes of size 1."""
    return jax.tree.map(lambda a: with_rank(jnp.asarray(a), rank + jnp.ndim(a)), tree)


def choose(condition: jax.Array, new: Any, old: Any) -> Any:
    """One of two pytrees, for one problem."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
