"""JAX primitives over pytrees of broadcasting batches.

A primitive sees the batch that is left after every ``vmap``, and which outputs are left after
dead code is dropped. Only then can it tell what is shared and what need not be computed.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import PartitionSpec

from .problem import batch_of


class Output(NamedTuple):
    name: str
    spans: tuple[bool, ...]  # per batch axis: the batch's size, or 1
    event: tuple[int, ...]
    dtype: Any

    @classmethod
    def like(cls, name: str, a: Any) -> "Output":
        return cls(name, tuple(size != 1 for size in a.shape[:-2]), a.shape[-2:], a.dtype)

    def shape(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size if spans else 1 for size, spans in zip(batch, self.spans, strict=True)) + self.event


@dataclasses.dataclass(frozen=True)
class Target:
    """Where an operation is about to run."""

    platform: str | None
    devices: int  # over which the compiler may spread it: 1 within shard_map
    parts: tuple[int, ...]  # into how many it may divide each batch axis
    exporting: bool
    implementation: str | None


Outputs = tuple[Output, ...]
Lowering = Callable[[Any, Outputs, Target], dict[str, Array]]
# From the arguments, which of their leaves are mapped and the size of the new first axis:
# the arguments to use, and the names of the outputs that do not span that axis.
Vmap = Callable[[Any, Any, int], tuple[Any, Sequence[str]]]


class Operation:
    """A primitive from one pytree of arrays to named outputs."""

    def __init__(self, name: str, lowering: Lowering, vmap: Vmap = lambda args, *_: (args, ())) -> None:
        self.lowering, self.vmap = lowering, vmap
        p = self.primitive = Primitive(f"jmmse_{name}")
        p.multiple_results = True
        p.def_impl(jax.jit(p.bind, static_argnames=("tree", "outputs", "implementation")))
        p.def_abstract_eval(_abstract_eval)
        batching.primitive_batchers[p] = self._batch
        pe.dce_rules[p] = _drop_unused
        for platform in ("cpu", "cuda", None):
            mlir.register_lowering(p, self._lowering_rule(platform), platform=platform)

    def __call__(self, args: Any, outputs: Outputs, implementation: str | None) -> dict[str, Array]:
        leaves, tree = jax.tree.flatten(args)
        results = self.primitive.bind(*leaves, tree=tree, outputs=outputs, implementation=implementation)
        return {output.name: result for output, result in zip(outputs, results, strict=True)}

    def _batch(self, leaves: Any, axes: Any, *, tree: Any, outputs: Outputs, implementation: str | None) -> Any:
        leaves = [a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(leaves, axes, strict=True)]
        mapped = tree.unflatten([axis is not None for axis in axes])
        args, shared = self.vmap(tree.unflatten(leaves), mapped, batch_of(leaves)[0])
        outputs = tuple(o._replace(spans=(o.name not in shared, *o.spans)) for o in outputs)
        results = self(args, outputs, implementation)
        return (
            [a[0] if name in shared else a for name, a in results.items()],
            [None if name in shared else 0 for name in results],
        )

    def _lowering_rule(self, platform: str | None) -> Callable[..., Any]:
        def rule(ctx: Any, *operands: Any, tree: Any, outputs: Outputs, implementation: str | None) -> Any:
            module = ctx.module_context
            devices = _devices(module.axis_context)
            parts = _parts(ctx.avals_in, devices)
            target = Target(platform, devices, parts, module.lowering_parameters.for_export, implementation)

            def run(*leaves: Array) -> list[Array]:
                results = self.lowering(tree.unflatten(leaves), outputs, target)
                return [jnp.broadcast_to(results[o.name], o.shape(batch_of(leaves))) for o in outputs]

            return mlir.lower_fun(on_auto_axes(run, ctx.avals_in, outputs))(ctx, *operands)

        return rule


def on_auto_axes(function: Callable[..., list[Array]], avals: Sequence[Any], outputs: Outputs) -> Callable[..., Any]:
    """On an Explicit mesh, settle the shardings of `outputs` and let the compiler work out those within."""
    mesh = _template(avals).sharding.mesh
    if not mesh.explicit_axes:
        return function
    shardings = [a.sharding for a in _abstract_eval(*avals, outputs=outputs)]

    def run(*args: Any) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*args)

    return run


def vary_together(args: Any) -> Any:
    """Under ``shard_map``, make every leaf vary over the mesh axes that any does."""

    def varying(a: Array) -> frozenset[Any]:
        return jax.typeof(a).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(args)))
    return jax.tree.map(
        lambda a: lax.pcast(a, tuple(axes - varying(a)), to="varying") if axes - varying(a) else a, args
    )


def _devices(context: Any) -> int:
    if hasattr(context, "num_devices"):
        return context.num_devices
    return math.prod(size for name, size in context.mesh.shape.items() if name not in context.manual_axes)


def _spread(avals: Sequence[Any]) -> list[Any]:
    """For each batch axis, the Explicit mesh axes that it is sharded over, or None."""
    specs = zip(*(tuple(a.sharding.spec)[:-2] for a in avals), strict=True)
    return [next(filter(None, names), None) for names in specs]


def _parts(avals: Sequence[Any], devices: int) -> tuple[int, ...]:
    """Explicit mesh axes show in the types. The others could turn out to lie along any batch axis."""
    mesh = _template(avals).sharding.mesh

    def count(names: Any) -> int:
        return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))

    unknown = devices // count(mesh.explicit_axes)
    return tuple(
        math.gcd(size, count(names) * unknown) if isinstance(size, int) and size else 1
        for size, names in zip(batch_of(avals), _spread(avals), strict=True)
    )


def _template(avals: Sequence[Any]) -> Any:
    return next((a for a in avals if not a.sharding.mesh.empty), avals[0])


def _abstract_eval(*avals: Any, outputs: Outputs, **_: Any) -> list[Any]:
    batch, template, spread = batch_of(avals), _template(avals), _spread(avals)

    def aval(o: Output) -> Any:
        spec = PartitionSpec(*(s if spans else None for s, spans in zip(spread, o.spans, strict=True)), None, None)
        sharding = template.sharding.update(spec=spec)
        return template.update(shape=o.shape(batch), dtype=o.dtype, weak_type=False, sharding=sharding)

    return [aval(o) for o in outputs]


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # JAX 0.12 passes more before it than 0.10 does
    if not any(used):
        return [False] * len(eqn.invars), None
    outputs, outvars = (
        [a for a, keep in zip(each, used, strict=True) if keep] for each in (eqn.params["outputs"], eqn.outvars)
    )
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=eqn.params | {"outputs": tuple(outputs)})
