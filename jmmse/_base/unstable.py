"""Every use of an interface that JAX may change between versions.

That is: primitives and their rules, axis contexts, Shardy's text, and the tricks that steer sharding.
When a new JAX breaks jmmse, the fix belongs here.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jaxlib import _jax

# Primitives


class Site(NamedTuple):
    """Where a primitive is about to run."""

    platform: str | None
    devices: int  # over which the compiler may spread it: 1 within shard_map
    exporting: bool


class Unknown(NamedTuple):
    """In a transpose rule, an argument whose cotangent is asked for."""

    aval: Any


def new_primitive(
    name: str,
    result_types: Callable[..., list[Any]],
    lowering: Callable[..., Callable[..., list[Array]]],
    batch: Callable[..., Any],
) -> Primitive:
    """A primitive with one result for each entry of its parameter `outputs`, from which dead code is dropped.

    `lowering(site, avals, **params)` gives the function of arrays that is compiled in its place.
    `batch(arrays, axes, **params)` is called only if some axis is mapped.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    compiled = jax.jit(lambda params, *arrays: primitive.bind(*arrays, **dict(params)), static_argnums=0)

    def run_eagerly(*arrays: Array, **params: Any) -> Any:
        with jax.disable_jit(False):  # there is no way to run it but to compile it
            return compiled(tuple(params.items()), *arrays)

    def batch_rule(_: Any, arrays: Any, axes: Any, **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return batch(arrays, axes, **params)
        return primitive.bind(*arrays, **params), [None] * len(params["outputs"])

    def lowering_rule(platform: str | None) -> Callable[..., Any]:
        def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
            module = ctx.module_context
            site = Site(platform, _devices(module.axis_context), module.lowering_parameters.for_export)
            # A lowering may compute in float64 while the program has it off.
            with jax.enable_x64(True), jax.disable_jit(False):
                ctx = _with_long_sizes(ctx) if ctx.dim_var_values else ctx
                return mlir.lower_fun(lowering(site, ctx.avals_in, **params))(ctx, *operands)

        return rule

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(result_types)
    batching.fancy_primitive_batchers[primitive] = batch_rule
    pe.dce_rules[primitive] = _drop_unused
    for platform in ("cpu", "cuda", "rocm", None):
        mlir.register_lowering(primitive, lowering_rule(platform), platform=platform)
    return primitive


def set_jvp(primitive: Primitive, rule: Callable[..., tuple[list[Array], list[Any]]]) -> None:
    """`rule(primals, tangents, **params)` takes and gives None for a tangent that is zero."""

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        values, changes = rule(primals, [None if isinstance(t, ad.Zero) else t for t in tangents], **params)
        zeros = (ad.Zero(jax.typeof(value).to_tangent_aval()) for value in values)
        return values, [zero if change is None else change for zero, change in zip(zeros, changes, strict=True)]

    ad.primitive_jvps[primitive] = jvp


def set_transpose(primitive: Primitive, rule: Callable[..., list[Any]]) -> None:
    """`rule(cotangents, arguments, **params)` takes and gives None for a cotangent that is zero."""

    def transpose(cotangents: Any, *arguments: Any, **params: Any) -> Any:
        given = [None if isinstance(a, ad.Zero) else a for a in cotangents]
        known = [Unknown(a.aval) if ad.is_undefined_primal(a) else a for a in arguments]
        results = rule(given, known, **params)
        return [None if a is None else _sharded_as(a, like.aval) for a, like in zip(results, known, strict=True)]

    ad.primitive_transposes[primitive] = transpose


def is_traced(tree: Any) -> bool:
    """Whether any leaf has no value yet, under ``jit``, ``vmap`` or ``grad``."""
    return any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(tree))


def closure_free(function: Callable[..., Any], *args: Any) -> tuple[Any, list[Array], Any]:
    """A program that first takes the arrays that `function` closes over, those arrays, and the result's type."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    constants = list(closed.consts)
    jaxpr = jax.make_jaxpr(partial(jax.core.eval_jaxpr, closed.jaxpr))(constants, *jax.tree.leaves(args)).jaxpr
    # JAX drops no dead code within a lowering, where an operation would then store all its results.
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], constants, result


def evaluate(jaxpr: Any, *leaves: Array) -> list[Array]:
    """Run a program from `closure_free`."""
    return jax.core.eval_jaxpr(jaxpr, (), *leaves)


def without_dead_code(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` within a lowering, where each operation then computes only what is used."""
    jaxpr, constants, result = closure_free(function, *args)
    return jax.tree.unflatten(jax.tree.structure(result), evaluate(jaxpr, *constants, *jax.tree.leaves(args)))


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # JAX 0.12 passes more before it than 0.10 does
    if not any(used):
        return [False] * len(eqn.invars), None
    outputs, outvars = (
        [a for a, keep in zip(each, used, strict=True) if keep] for each in (eqn.params["outputs"], eqn.outvars)
    )
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=eqn.params | {"outputs": tuple(outputs)})


def _with_long_sizes(ctx: Any) -> Any:
    """An exported program's symbolic sizes in 64 bits, apart from the code that JAX has lowered for them in 32."""
    module, long = copy.copy(ctx.module_context), ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    module.lowering_cache, module.cached_primitive_lowerings = {}, {}
    return ctx.replace(module_context=module, dim_var_values=[stablehlo.convert(long, k) for k in ctx.dim_var_values])


def _devices(context: Any) -> int:
    if hasattr(context, "num_devices"):
        return context.num_devices
    return math.prod(size for name, size in context.mesh.shape.items() if name not in context.manual_axes)


# Before 0.12, the reverse mode of a scan forgets each custom_jvp in its body, so a second derivative would miss it.
SCAN_DROPS_RULES = jax.__version_info__ < (0, 12)


def keeping_rule(function: Callable[..., Any], *args: Array) -> Any:
    """`function(*args)`, for the value in a custom_jvp's own rule, where its body has other derivatives than that."""
    if not SCAN_DROPS_RULES:
        return function(*args)
    values, tree = jax.tree.flatten(function(*args))

    def one(i: int) -> Array:
        return _kept.bind(values[i], *args, function=lambda *a: jax.tree.leaves(function(*a))[i], outputs=(0,))[0]

    return jax.tree.unflatten(tree, map(one, range(len(values))))


def _kept_jvp(primals: Any, tangents: Any, *, function: Any, **_: Any) -> tuple[list[Array], list[Array]]:
    args = tuple(primals[1:])
    changes = tuple(jnp.zeros_like(a) if t is None else t for a, t in zip(args, tangents[1:], strict=True))
    value, change = jax.jvp(function, args, changes)
    return [value], [change]


def _kept_batch(arrays: Any, axes: Any, *, function: Any, **_: Any) -> tuple[list[Array], list[int]]:
    return [keeping_rule(jax.vmap(function, tuple(axes[1:])), *arrays[1:])], [0]


# Gives its first argument, with the derivatives of `function` of the others.
_kept = new_primitive("jmmse_kept", lambda value, *_, **__: [value], lambda *_, **__: lambda a, *_: [a], _kept_batch)
set_jvp(_kept, _kept_jvp)


# Sharding. Arrays have two event axes, which are never sharded.


def batch_type(avals: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """The type of a result whose batch axes lie on the mesh as those of the arguments `avals` do."""
    names = (name if size != 1 else None for name, size in zip(_explicit_axes(avals), shape, strict=False))
    template = _on_a_mesh(avals)
    sharding = template.sharding.update(spec=jax.P(*names, None, None))
    return template.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def parts_of_batch(avals: Sequence[Any], batch: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """Into how many parts the devices may divide each batch axis.

    Explicit mesh axes show in the types. The others could turn out to lie along any batch axis.
    """
    mesh = _on_a_mesh(avals).sharding.mesh

    def count(names: Any) -> int:
        return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))

    unknown = devices // count(mesh.explicit_axes)
    return tuple(
        math.gcd(size, count(names) * unknown) if isinstance(size, int) and size else 1
        for size, names in zip(batch, _explicit_axes(avals), strict=True)
    )


def on_auto_axes(function: Callable[..., Any], avals: Sequence[Any], results: Sequence[Any]) -> Callable[..., Any]:
    """On an Explicit mesh, settle the shardings of the `results` and let the compiler work out those within."""
    mesh = _on_a_mesh(avals).sharding.mesh
    if not mesh.explicit_axes:
        return function

    def run(*args: Any) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            shardings = [a.sharding for a in results]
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


def over_batch(a: Array, others: Iterable[Array]) -> Array:
    """`a` broadcast against the batch axes of `others`, and sharded as they are, which ``broadcast_to`` is not."""
    for other in others:
        a = jnp.where(jnp.ones_like(other.any((-2, -1), keepdims=True)), a, a)
    return a


def may_be_sharded(a: Array) -> bool:
    mesh = jax.typeof(a).sharding.mesh
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def on_every_device(a: Array) -> Any:
    """The ``out_sharding`` that a sum over the sharded axes of `a` needs."""
    sharding = jax.typeof(a).sharding
    return sharding.update(spec=jax.P()) if any(sharding.spec) else None


def _sharded_as(a: Array, aval: Any) -> Array:
    same = jax.typeof(a).sharding.spec == aval.sharding.spec
    return a if same else jax.sharding.reshard(a, jax.typeof(a).sharding.update(spec=aval.sharding.spec))


def _explicit_axes(avals: Sequence[Any]) -> list[Any]:
    """For each batch axis, the Explicit mesh axes that it is sharded over, or None."""
    specs = zip(*(tuple(a.sharding.spec)[:-2] for a in avals), strict=True)
    return [next(filter(None, names), None) for names in specs]


def _on_a_mesh(avals: Sequence[Any]) -> Any:
    return next((a for a in avals if not a.sharding.mesh.empty), avals[0])


# Calls to a compiled handler


def accepts_handler(capsule: Any) -> bool:
    """Whether XLA takes the FFI version of a handler. ``jax.ffi`` would find out as JAX starts, and stop it there."""
    try:
        _jax.register_custom_call_target("jmmse_trial", capsule, "cpu", api_version=1)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def call_in_parts(
    handler: str, args: Sequence[Array], results: Sequence[Any], divided: int, reused: int = 0, **attributes: Any
) -> list[Array]:
    """Like ``jax.ffi.ffi_call``, but each device runs the handler on its part of the first `divided` axes.

    `results` are pairs of a shape and a type. The first `reused` of them are the first arguments, changed in place.
    """
    return _call.bind(*args, handler=handler, results=tuple(results), divided=divided, reused=reused, **attributes)


def _call_types(first: Any, *_: Any, results: Any, **__: Any) -> list[Any]:
    unsharded = first.sharding.update(spec=jax.P())
    return [first.update(shape=shape, dtype=dtype, weak_type=False, sharding=unsharded) for shape, dtype in results]


def _lower_call(
    ctx: Any, *operands: Any, handler: str, results: Any, divided: int, reused: int, **attributes: Any
) -> Any:
    # jax.ffi.ffi_call cannot attach these two, without which a sharded batch is gathered.
    partitioning = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(divided)}),
        "sdy.sharding_rule": _sharding_rule(ctx.avals_in, ctx.avals_out, divided),
    }
    aliases = {index: index for index in range(reused)}
    lower = jax.ffi.ffi_lowering(handler, extra_attributes=partitioning, operand_output_aliases=aliases)
    attributes = {name: np.array(a, np.int64) if isinstance(a, tuple) else a for name, a in attributes.items()}
    return lower(ctx, *operands, **attributes)


def _sharding_rule(args: Sequence[Any], results: Sequence[Any], divided: int) -> Any:
    """In Shardy's notation: each of the `divided` leading axes is one factor, and any other axis its own.

    For arrays of shapes (4, 5) and (4, 3), with one divided axis: ``([i, j])->([i, k]) {i=4, j=5, k=3}``.
    Shardy names its factors i to z, and then z_1, z_2 and so on.
    """
    factors: dict[Any, tuple[str, int]] = {}

    def factor(key: Any, size: int) -> str:
        count = len(factors)
        return factors.setdefault(key, (chr(ord("i") + count) if count < 18 else f"z_{count - 17}", size))[0]

    def axes(a: Any) -> str:
        keys = [axis if axis < divided else object() for axis in range(a.ndim)]
        return f"[{', '.join(map(factor, keys, a.shape))}]"

    mapping = f"({', '.join(map(axes, args))})->({', '.join(map(axes, results))})"
    sizes = ", ".join(f"{name}={size}" for name, size in factors.values())
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<{mapping} {{{sizes}}}, custom>")


_call = Primitive("jmmse_call")
_call.multiple_results = True
_call.def_abstract_eval(_call_types)
mlir.register_lowering(_call, _lower_call)
