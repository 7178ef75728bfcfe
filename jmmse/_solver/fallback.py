"""An operation's second route, which a few problems need, and which plans memory for only a few.

XLA sets memory aside for every branch, whether it runs or not. So a fallback takes the models in slices, and skips each
slice that has no flagged problem. The data of one model stay together, so that it is still factored once.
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

# The temporaries around a solve, which bounds its own, for each entry of the stacked rows and of the data.
BYTES_PER_ENTRY = 16

# `route(p, *more, **options)` gives named results. It gets every array through `p` and `more`. The options are static.
Route = Callable[..., Results]


class _Flagged(NamedTuple):
    p: Problem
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


def where_needed(like: Results, flags: Array, route: Route, p: Problem, *more: Any, **options: Any) -> Results:
    """The results of `route`, with the types of those in `like`. They hold only for flagged problems and their models.

    With them comes `model_is_flagged`. A result that is `OF_MODEL` may depend only on what varies as the models do.
    """
    args = operands(_Flagged(p, flags, more))
    models, batch = args.p.model_batch, batch_of(jax.tree.leaves(args))
    outputs = [Output.over(k, models if k in OF_MODEL else batch, a.shape[-2:], a.dtype) for k, a in like.items()]
    outputs.append(Output.over("model_is_flagged", models, (1, 1), bool))
    found = _in_slices(_Run(route, tuple(options.items())), args, tuple(outputs))
    return {name: lax.stop_gradient(a) if name == "dof" else a for name, a in found.items()}


@dataclasses.dataclass(frozen=True)
class _Run:
    route: Route
    options: tuple[tuple[str, Any], ...]

    def __call__(self, args: _Flagged, _: Outputs) -> Results:
        model_is_flagged = sum_to(args.flags, (*args.p.model_batch, 1, 1)) > 0
        return self.route(args.p, *args.more, **dict(self.options)) | {"model_is_flagged": model_is_flagged}


def _lower(function: Callable[..., Results], args: Any, outputs: Outputs, target: Target, _: None) -> Results:
    p, batch = _innermost(args).p, batch_of(jax.tree.leaves(args))
    run = partial(run_conformed, function, outputs)

    def of_slice(args: Any) -> Results:
        part = batch_of(jax.tree.leaves(args))
        if part == batch:
            return without_dead_code(run, args)
        zeros = {o.name: jnp.zeros(o.shape(part), o.dtype) for o in outputs}
        return lax.cond(_innermost(args).flags.any(), lambda: without_dead_code(run, args), lambda: zeros)

    data_each = math.prod(size for size, models in zip(batch, p.model_batch, strict=True) if models == 1)
    columns = p.H.shape[-1] + data_each + (0 if p.noise_factor is None else p.noise_factor.shape[-1])
    return in_turns(of_slice, args, BYTES_PER_ENTRY * sum(p.H.shape[-2:]) * columns, target, among=p.model_batch)


def _innermost(args: Any) -> _Flagged:
    """From the arguments of a derivative of any order."""
    return args if isinstance(args, _Flagged) else _innermost(args[0])


def _unmapped(mapped: Any) -> Collection[str]:
    """The results of the models, and their tangents, unless ``vmap`` maps a model or one of its tangents."""
    while not isinstance(mapped, _Flagged):
        (leaves, tree), tangents = jax.tree.flatten(mapped[0]), mapped[1]
        mapped = jax.tree.unflatten(tree, [is_mapped or tangents.get(i, False) for i, is_mapped in enumerate(leaves)])
    return () if any(mapped.p.model) else {*OF_MODEL, "model_is_flagged"}


_in_slices = Staged("fallback", _lower, _unmapped)
