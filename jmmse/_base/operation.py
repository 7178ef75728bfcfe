"""JAX primitives over pytrees of broadcasting batches.

A primitive's lowering sees the batch that is left after every ``vmap``, and which outputs are left after
dead code is dropped. Only then can it tell what is shared and what need not be computed. It may also
use float64 while the program has it off.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .arrays import batch_of, with_rank
from .modes import with_promotion
from .unstable import (
    Site,
    Unknown,
    batch_type,
    new_primitive,
    on_auto_axes,
    parts_of_batch,
    set_jvp,
    set_transpose,
    vary_together,
)


class Output(NamedTuple):
    """One result of an operation."""

    name: Any  # its key among the results
    spans: tuple[bool, ...]  # for each batch axis: whether it has the batch's size, or 1
    event: tuple[int, ...]
    dtype: Any

    @classmethod
    def over(cls, name: Hashable, batch: tuple[int, ...], event: tuple[int, ...], dtype: Any) -> "Output":
        return cls(name, tuple(size != 1 for size in batch), event, jnp.dtype(dtype))

    @classmethod
    def like(cls, name: Hashable, a: Any) -> "Output":
        return cls.over(name, a.shape[:-2], a.shape[-2:], a.dtype)

    def shape(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """It spans the leading axes that a ``vmap`` has added since it was made."""
        spans = (True,) * (len(batch) - len(self.spans)) + self.spans
        return tuple(size if spanned else 1 for size, spanned in zip(batch, spans, strict=True)) + self.event


@dataclasses.dataclass(frozen=True)
class Target:
    """Where an operation is about to run."""

    platform: str | None
    devices: int  # over which the compiler may spread it: 1 within shard_map
    parts: tuple[int, ...]  # into how many it may divide each batch axis
    exporting: bool
    checks_kernels: bool = False  # whether a GPU's kernel must first agree with the CPU's

    @property
    def is_one_device(self) -> bool:
        """Whether problems may be gathered or taken in turns, which would move a sharded batch."""
        return self.devices == 1 and not self.exporting

    def over(self, batch: tuple[int, ...]) -> "Target":
        """For a batch that may have shrunk to 1 along some axes."""
        parts = tuple(count if size != 1 else 1 for count, size in zip(self.parts, batch, strict=True))
        return dataclasses.replace(self, parts=parts)

    @property
    def has_float64(self) -> bool:
        return self.platform in ("cpu", "cuda", "rocm")


Outputs = tuple[Output, ...]
Results = dict[Any, Array]
# Each rule takes the arguments first, and the operation's static options last.
Lowering = Callable[[Any, Outputs, Target, Any], Results]


class Operation:
    """A primitive from one pytree of arrays, each with two event axes, to named outputs.

    Args:
        lowering: Computes the outputs. They are then broadcast and rounded to their shapes and types.
        unmapped: From the arguments with a flag for each array, true where ``vmap`` maps it, gives the names of the
            outputs that stay unmapped.
    """

    def __init__(
        self, name: str, lowering: Lowering, unmapped: Callable[[Any], Collection[Any]] = lambda _: ()
    ) -> None:
        self._lowering, self._unmapped = with_promotion(lowering), unmapped
        self._primitive = new_primitive(f"jmmse_{name}", _result_types, self._lower, self._batch)

    def __call__(self, args: Any, outputs: Outputs, options: Hashable = None) -> Results:
        leaves, tree = jax.tree.flatten(args)
        results = self._primitive.bind(*leaves, tree=tree, outputs=outputs, options=options)
        return {output.name: result for output, result in zip(outputs, results, strict=True)}

    def defjvp(self, rule: Callable[[Any, Any, Outputs, Any], tuple[Results, Results]]) -> None:
        """`rule(args, tangents, outputs, options)` gives values and tangents. A zero is None, or is left out."""

        def flat(primals: Any, tangents: Any, *, tree: Any, outputs: Outputs, options: Any) -> Any:
            values, changes = rule(tree.unflatten(primals), tree.unflatten(tangents), outputs, options)
            return [values[o.name] for o in outputs], [changes.get(o.name) for o in outputs]

        set_jvp(self._primitive, with_promotion(flat))

    def deftranspose(self, rule: Callable[[Any, Results, Outputs, Any], Results]) -> None:
        """For an operation on (fixed, moving) that is linear in `moving`, a dict of arrays.

        `rule(fixed, cotangents, wanted, options)` gives the cotangents of the `wanted` entries of that dict.
        """

        def flat(cotangents: Any, leaves: Any, *, tree: Any, outputs: Outputs, options: Any) -> list[Any]:
            fixed, moving = tree.unflatten(leaves)
            given = {o.name: a for o, a in zip(outputs, cotangents, strict=True) if a is not None}
            wanted = tuple(Output.like(name, a.aval) for name, a in moving.items() if isinstance(a, Unknown))
            results = rule(fixed, given, wanted, options) if given else {}
            return [None] * (len(leaves) - len(moving)) + [results.get(name) for name in sorted(moving)]

        set_transpose(self._primitive, with_promotion(flat))

    def _batch(self, leaves: Any, axes: Any, *, tree: Any, outputs: Outputs, options: Any) -> Any:
        leaves = [a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(leaves, axes, strict=True)]
        shared = self._unmapped(tree.unflatten([axis is not None for axis in axes]))
        outputs = tuple(o._replace(spans=(o.name not in shared, *o.spans)) for o in outputs)
        results = self(tree.unflatten(leaves), outputs, options)
        return (
            [a[0] if name in shared else a for name, a in results.items()],
            [None if name in shared else 0 for name in results],
        )

    def _lower(self, site: Site, avals: Any, *, tree: Any, outputs: Outputs, options: Any) -> Callable[..., Any]:
        batch = batch_of(avals)
        target = Target(site.platform, site.devices, parts_of_batch(avals, batch, site.devices), site.exporting)

        def run(*leaves: Array) -> list[Array]:
            results = self._lowering(tree.unflatten(leaves), outputs, target, options)
            return [conformed(results[o.name], o, batch) for o in outputs]

        return on_auto_axes(run, avals, _result_types(*avals, outputs=outputs))


def conformed(a: Array, output: Output, batch: tuple[int, ...]) -> Array:
    """`a` with the type and the shape of `output`."""
    return jnp.broadcast_to(a.astype(output.dtype), output.shape(batch))


def operands(args: Any) -> Any:
    """`args` as an `Operation` takes them: all with the same number of batch axes."""
    rank = max(a.ndim for a in jax.tree.leaves(args))
    return vary_together(jax.tree.map(lambda a: with_rank(jnp.asarray(a), rank), args))


def _result_types(*avals: Any, outputs: Outputs, **_: Any) -> list[Any]:
    return [batch_type(avals, o.shape(batch_of(avals)), o.dtype) for o in outputs]
