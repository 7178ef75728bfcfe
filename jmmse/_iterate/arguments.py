"""Checks on the arguments that `laplace` and `fit_each` have in common."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arguments import as_array, split_mask
from .._base import is_traced, vary_together
from .batches import of_one_problem
from .traced import Traced, trace


def check_function(function: Any, name: str, call: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, called as {call} for one problem, not {type(function).__name__}.")


def checked_steps(max_steps: Any) -> Any:
    if is_traced(max_steps):
        return max_steps
    if isinstance(max_steps, bool) or not isinstance(max_steps, numbers.Integral) or max_steps < 0:  # type: ignore[operator]
        raise ValueError(f"max_steps must be a whole number, 0 or more, not {max_steps!r}.")
    return min(int(max_steps), 2**31 - 2)


def check_real(**trees: Any) -> None:
    for name, tree in trees.items():
        if any(map(jnp.iscomplexobj, jax.tree.leaves(tree))):
            raise TypeError(f"{name} must be real. Give the real and the imaginary parts as entries of their own.")


def checked_args(args: Any, batch: tuple[int, ...], origin: str) -> tuple[Any, ...]:
    """`args` as arrays, each with the axes of the `batch`, which is that of the arguments in `origin`."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one array, pass args=(array,).")

    def one(path: Any, value: Any) -> Array:
        name = f"args{jax.tree_util.keystr(path)}"
        array, present = split_mask(value, name)
        array = jnp.asarray(array) if present is None else as_array(value, name)  # integers stay integers
        if array.ndim < len(batch) or any(size not in (1, k) for size, k in zip(array.shape, batch, strict=False)):
            raise ValueError(
                f"{name} has shape {array.shape}, but must start with the batch's axes {batch}, which are those of "
                f"{origin}. Close over what all problems share, and leave it out of args."
            )
        return array

    return jax.tree.map_with_path(one, tuple(args), is_leaf=lambda a: isinstance(a, list))


def trace_one(
    function: Callable[..., Any], checked: Callable[[Any], Any], vector: Array, args: Any, rank: int, others: Any = ()
) -> tuple[Traced, list[Array], Array, Any]:
    """`function` of one problem's part of `vector` and `args`. Then what it closes over, `vector` and `args`.

    Under ``shard_map`` those two come back varying over every axis that the answer does, as the function expects.
    """
    vector, args, _ = vary_together((vector, args, others))
    traced, constants = trace(function, *of_one_problem((vector, *args), rank), checked=checked)
    widest = vary_together((vector, constants))[0]
    if jax.typeof(widest) != jax.typeof(vector):
        return trace_one(function, checked, widest, args, rank)
    return traced, constants, vector, args
