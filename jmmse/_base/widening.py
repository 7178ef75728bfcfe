"""Plain JAX functions that run in float64 whatever the program's setting, and so do their derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arrays import batch_of, real_type
from .operation import Operation, Output, Outputs, Results, Target, conformed, operands
from .turns import in_turns

# Takes the arguments, with two event axes each, and gives at least the outputs that are asked for.
Function = Callable[[Any, Outputs], Results]
Turns = tuple[int, int]  # `bytes_each` and `whole`


def widen(tree: Any) -> Any:
    """Every floating-point array in double precision. Only a lowering may call this."""

    def one(a: Array) -> Array:
        return a.astype(jnp.promote_types(a.dtype, jnp.float64)) if _is_inexact(a) else a

    return jax.tree.map(one, tree)


def narrow_like(tree: Any, like: Array) -> Any:
    """Every floating-point array at the precision of `like`, and still real if it was."""

    def one(a: Array) -> Array:
        least = jnp.complex64 if jnp.iscomplexobj(a) else jnp.float32
        return a.astype(np.promote_types(real_type(like.dtype), least)) if _is_inexact(a) else a

    return jax.tree.map(one, tree)


def in_float64(function: Function, args: Any, outputs: Outputs, bytes_each: int = 0, whole: int = 0) -> Results:
    """`function` of the widened `args`, rounded to the types of `outputs`. A device with no float64 keeps the types.

    `function` is static: make it once, and give it every array through `args`. If it needs `bytes_each` of temporaries
    for a problem, a large batch is taken `in_turns`, but for its last `whole` axes, and every output must span it.
    """
    return _value(operands(args), outputs, (function, (bytes_each, whole)))


def jvp_in_float64(function: Function, args: Any, tangents: Any, outputs: Outputs, turns: Turns = (0, 0)) -> Results:
    """The tangents of `in_float64`, given those of `args` with None for zero. JAX can transpose this."""
    tree: Any = jax.tree.structure(args)
    moving = {index: tangent for index, tangent in enumerate(tree.flatten_up_to(tangents)) if tangent is not None}
    wanted = tuple(o for o in outputs if _is_inexact(o))
    return _tangent((args, moving), wanted, (function, turns)) if wanted else {}


@dataclasses.dataclass(frozen=True)
class _Tangent:
    """The function of (args, tangents) that gives the tangents of `function`. A leaf's key is its number."""

    function: Function

    def __call__(self, both: tuple[Any, Results], outputs: Outputs) -> Results:
        args, tangents = both
        restricted, primals = _of_leaves(self.function, args, {i: a.shape for i, a in tangents.items()}, outputs)
        tangents = {index: jnp.broadcast_to(a, primals[index].shape) for index, a in tangents.items()}
        return jax.jvp(restricted, (primals,), (tangents,))[1]


@dataclasses.dataclass(frozen=True)
class _Cotangent:
    """The function of (args, cotangents of `given`) that gives the cotangents of the leaves of `args`."""

    function: Function
    given: Outputs

    def __call__(self, both: tuple[Any, Results], outputs: Outputs) -> Results:
        args, cotangents = both
        batch = batch_of(jax.tree.leaves(both))
        restricted, primals = _of_leaves(self.function, args, {o.name: o.shape(batch) for o in outputs}, self.given)

        def spanning(values: Results) -> Results:
            results = restricted(values)
            return {o.name: jnp.broadcast_to(results[o.name], o.shape(batch)) for o in self.given}

        cotangents = {o.name: jnp.broadcast_to(cotangents[o.name], o.shape(batch)) for o in self.given}
        return jax.vjp(spanning, primals)[1](cotangents)[0]


def _of_leaves(function: Function, args: Any, shapes: dict[Any, Any], outputs: Outputs) -> tuple[Any, Results]:
    """`function` of only the leaves that `shapes` numbers, and those leaves, broadcast against their shapes."""
    leaves, tree = jax.tree.flatten(args)

    def restricted(values: Results) -> Results:
        results = function(jax.tree.unflatten(tree, [values.get(index, a) for index, a in enumerate(leaves)]), outputs)
        return {o.name: results[o.name] for o in outputs}

    return restricted, {
        i: lax.broadcast_in_dim(leaves[i], jnp.broadcast_shapes(leaves[i].shape, shape), range(len(shape)))
        for i, shape in shapes.items()
    }


def _is_inexact(a: Any) -> bool:
    return jnp.issubdtype(a.dtype, jnp.inexact)


Options = tuple[Function, Turns]


def lower_in_float64(args: Any, outputs: Outputs, target: Target, options: Options) -> Results:
    """`in_float64` within a lowering."""
    function, (bytes_each, whole) = options

    def run(args: Any) -> Results:
        results = function(widen(args) if target.has_float64 else args, outputs)
        return {o.name: conformed(results[o.name], o, batch_of(jax.tree.leaves(args))) for o in outputs}

    return in_turns(run, args, bytes_each, target, whole)


def _of_tangent(options: Options) -> Options:
    return _Tangent(options[0]), options[1]


def _value_jvp(args: Any, tangents: Any, outputs: Outputs, options: Options) -> tuple[Results, Results]:
    return _value(args, outputs, options), jvp_in_float64(options[0], args, tangents, outputs, options[1])


def _tangent_transpose(args: Any, cotangents: Results, wanted: Outputs, options: Options) -> Results:
    given = tuple(Output.like(name, a) for name, a in cotangents.items())
    return _value((args, cotangents), wanted, (_Cotangent(options[0], given), options[1]))


_value = Operation("in_float64", lower_in_float64)
_tangent = Operation(
    "tangent_in_float64", lambda both, outputs, target, o: lower_in_float64(both, outputs, target, _of_tangent(o))
)
_value.defjvp(_value_jvp)
_tangent.defjvp(lambda both, tangents, outputs, options: _value_jvp(both, tangents, outputs, _of_tangent(options)))
_tangent.deftranspose(_tangent_transpose)
