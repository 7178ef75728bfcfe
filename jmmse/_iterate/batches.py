"""Functions of one problem, over pytrees whose leaves all start with the batch's axes, each of its size or of 1."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._base import is_traced, with_rank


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
        return with_axes(inner(*args), 1)

    return mapped


def on_each_device(function: Callable[..., Any], args: Any, rank: int) -> Any:
    """`function(*args)`, whose results span the batch. On an Explicit mesh, each device runs it on its own part.

    A traced function is tied to the mesh under which it was traced, so it must be traced within this.
    """
    on_mesh = [a for a in jax.tree.leaves(args) if jax.typeof(a).sharding.mesh.explicit_axes]
    mesh = jax.typeof(on_mesh[0]).sharding.mesh if on_mesh else jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return function(*args)
    specs = [(*jax.typeof(a).sharding.spec, *[None] * rank) for a in jax.tree.leaves(args)]
    names = [next((spec[axis] for spec in specs if spec[axis]), None) for axis in range(rank)]

    def spec_of(a: jax.Array) -> jax.P:
        return jax.P(*(name if size != 1 else None for name, size in zip(names, a.shape, strict=False)))

    in_specs, manual = jax.tree.map(spec_of, args), set(mesh.explicit_axes)
    # Only arrays can say which devices the mesh has, if none is set and this is no trace.
    mesh = next((a.sharding.mesh for a in on_mesh if not is_traced(args)), mesh)
    args = jax.tree.map(lambda a: jax.sharding.reshard(a, jax.NamedSharding(mesh, spec_of(a))), args)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=jax.P(*names), axis_names=manual, check_vma=False
    )
    return mapped(*args)


def of_one_problem(tree: Any, rank: int) -> Any:
    """The types of one problem's part."""

    def one(a: jax.Array) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(a)
        sharding = None if kind.sharding.mesh.empty else kind.sharding.update(spec=jax.P())
        return jax.ShapeDtypeStruct(a.shape[rank:], a.dtype, sharding=sharding, manual_axis_type=kind.manual_axis_type)

    return jax.tree.map(one, tree)


def with_axes(tree: Any, count: int) -> Any:
    """With this many more leading axes, of size 1."""
    return jax.tree.map(lambda a: with_rank(jnp.asarray(a), count + jnp.ndim(a)), tree)


def choose(condition: jax.Array, new: Any, old: Any) -> Any:
    """One of two pytrees, for one problem."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def as_columns(tree: Any, rank: int) -> list[jax.Array]:
    """The arrays of `tree` that can have a derivative, each as one column for each problem."""
    arrays = [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.inexact)]
    return [a.reshape(*a.shape[:rank], math.prod(a.shape[rank:]), 1) for a in arrays]
