"""An operation's second route, which a few problems need, and which plans memory for only a few.

XLA sets memory aside for every branch, whether it runs or not. So a fallback takes the models in slices, and skips each
slice that has no flagged problem. The data of one model stay together if results of that model are wanted.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Output,
    Outputs,
    Results,
    Staged,
    Target,
    anywhere,
    batch_of,
    every,
    in_turns,
    operands,
    run_conformed,
    sum_to,
    without_dead_code,
)
from .problem import OF_MODEL, Problem

# The temporaries around a solve, which bounds its own.
BYTES_PER_ENTRY = 16
# The results that have the models' batch. The scale of flat directions goes with a factor.
_OF_MODEL = OF_MODEL | {"log_scale", "model_is_flagged"}

# `route(p, *more, **options)` gives named results. It gets every array through `p` and `more`. The options are static.
Route = Callable[..., Results]


class _Arrays(NamedTuple):
    """A batch that is no `Problem`: pytrees of arrays with two event axes."""

    of_model: tuple[Any, ...]
    of_data: tuple[Any, ...]

    @property
    def model(self) -> list[Array]:
        return jax.tree.leaves(self.of_model)

    def entries(self, data_each: int) -> int:
        of_model, of_data = (sum(math.prod(a.shape[-2:]) for a in jax.tree.leaves(part)) for part in self)
        return 2 * of_model + data_each * of_data


Batch = Problem | _Arrays


class _Flagged(NamedTuple):
    p: Batch
    flags: Array
    more: tuple[Any, ...]


def fall_back(usual: Results, flags: Array, route: Route, p: Problem, *more: Any, **options: Any) -> Results:
    """The `usual` results, with those of `route` for the flagged problems.

    A model that has results keeps them, since its other problems may not be flagged.
    """

    def merged() -> Results:
        found = where_needed(usual, flags, route, p, *more, **options)

        def is_replaced(name: str) -> Array:
            if name not in OF_MODEL:
                return flags
            return found["model_is_flagged"] & ~every(~jnp.isnan(usual["factor" if name == "slack" else name]))

        return {name: jnp.where(is_replaced(name), found[name], a) for name, a in usual.items()}

    return lax.cond(anywhere(flags), merged, lambda: usual)


def where_needed(like: Results, flags: Array, route: Route, p: Batch, *more: Any, **options: Any) -> Results:
    """The results of `route`, with the types of those in `like`. They hold only for flagged problems and their models.

    A result that is `OF_MODEL` may depend only on what varies as the models do. With it comes `model_is_flagged`.
    """
    args = operands(_Flagged(p, flags, more))
    models, batch = batch_of(args.p.model), batch_of(jax.tree.leaves(args))
    outputs = [Output.over(k, models if k in _OF_MODEL else batch, a.shape[-2:], a.dtype) for k, a in like.items()]
    is_of_models = not _OF_MODEL.isdisjoint(like)
    outputs += [Output.over("model_is_flagged", models, (1, 1), bool)] * is_of_models
    found = _in_slices(_Run(route, tuple(options.items())), args, tuple(outputs), is_of_models)
    return {name: lax.stop_gradient(a) if name == "dof" else a for name, a in found.items()}


def run_in_slices(like: Results, route: Route, of_model: tuple, of_data: tuple = (), **options: Any) -> Results:
    """`route(*of_model, *of_data, **options)`, for a branch that seldom runs, and then takes all the problems."""
    everywhere, arrays = jnp.ones((1, 1), bool), _Arrays(of_model, of_data)
    found = where_needed(like, everywhere, _unpacked, arrays, inner=route, options=tuple(options.items()))
    return {name: found[name] for name in like}


def _unpacked(arrays: _Arrays, inner: Route, options: tuple[tuple[str, Any], ...]) -> Results:
    return inner(*arrays.of_model, *arrays.of_data, **dict(options))


@dataclasses.dataclass(frozen=True)
class _Run:
    route: Route
    options: tuple[tuple[str, Any], ...]

    def __call__(self, args: _Flagged, _: Outputs) -> Results:
        model_is_flagged = sum_to(args.flags, (*batch_of(args.p.model), 1, 1)) > 0
        return self.route(args.p, *args.more, **dict(self.options)) | {"model_is_flagged": model_is_flagged}


def _lower(
    function: Callable[..., Results], args: Any, outputs: Outputs, target: Target, is_of_models: bool
) -> Results:
    p, batch = _innermost(args).p, batch_of(jax.tree.leaves(args))
    run = partial(run_conformed, function, outputs)

    def of_slice(args: Any) -> Results:
        part = batch_of(jax.tree.leaves(args))
        if part == batch:
            return without_dead_code(run, args)
        zeros = {o.name: jnp.zeros(o.shape(part), o.dtype) for o in outputs}
        return lax.cond(_innermost(args).flags.any(), lambda: without_dead_code(run, args), lambda: zeros)

    models = batch_of(p.model)
    data_each = math.prod(size for size, count in zip(batch, models, strict=True) if count == 1)
    bytes_each = BYTES_PER_ENTRY * p.entries(data_each)
    if is_of_models or data_each <= max(models, default=1):
        return in_turns(of_slice, args, bytes_each, target, among=models)
    # Each slice factors its models again, which as many entries of data repay.
    least_width = max(2, p.entries(0) // max(p.entries(1) - p.entries(0), 1))
    return in_turns(of_slice, args, bytes_each // data_each, target, least_width=least_width)


def _innermost(args: Any) -> _Flagged:
    """From the arguments of a derivative of any order."""
    return args if isinstance(args, _Flagged) else _innermost(args[0])


def _unmapped(mapped: Any) -> Collection[str]:
    """The results of the models, and their tangents, unless ``vmap`` maps a model or one of its tangents."""
    while not isinstance(mapped, _Flagged):
        (leaves, tree), tangents = jax.tree.flatten(mapped[0]), mapped[1]
        mapped = jax.tree.unflatten(tree, [is_mapped or tangents.get(i, False) for i, is_mapped in enumerate(leaves)])
    return () if any(mapped.p.model) else _OF_MODEL


_in_slices = Staged("fallback", _lower, _unmapped)
