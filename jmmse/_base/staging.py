"""Plain JAX functions that are traced only in a lowering, where the whole batch is known, as are their derivatives."""

import dataclasses
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import batch_of
from .operation import Operation, Output, Outputs, Results, Target, conformed, operands

# Takes the arguments, with two event axes each, and gives at least the outputs that are asked for.
Function = Callable[[Any, Outputs], Results]


def run_conformed(function: Function, outputs: Outputs, args: Any) -> Results:
    """Only the `outputs` of `function`, with their types and their shapes over the batch of `args`."""
    results, batch = function(args, outputs), batch_of(jax.tree.leaves(args))
    return {o.name: conformed(results[o.name], o, batch) for o in outputs}


class Staged:
    """One way to run any `Function`. That is static: make it once, and give it every array through its arguments.

    Args:
        lowering: `lowering(function, args, outputs, target, options)` runs the function, or one of its derivatives.
            A derivative's `args` are those of what it differentiates, and then a dict in which it is linear.
        unmapped: As for an `Operation`. Given which arrays move, it names the outputs that have no derivative.
    """

    def __init__(
        self, name: str, lowering: Callable[..., Results], unmapped: Callable[[Any], Collection[Any]] = lambda _: ()
    ) -> None:
        def lower_value(args: Any, outputs: Outputs, target: Target, static: Any) -> Results:
            return lowering(static[0], args, outputs, target, static[1])

        self._unmapped = unmapped
        self._value = Operation(name, lower_value, unmapped)
        self._tangent = Operation(f"tangent_{name}", lower_value, unmapped)
        self._value.defjvp(partial(self._jvp, self._value))
        self._tangent.defjvp(partial(self._jvp, self._tangent))
        self._tangent.deftranspose(self._transpose)

    def __call__(self, function: Function, args: Any, outputs: Outputs, options: Hashable = None) -> Results:
        return self._value(operands(args), outputs, (function, options))

    def tangents(self, function: Function, args: Any, tangents: Any, outputs: Outputs, options: Hashable) -> Results:
        """Of the `outputs`, given those of `args` with None for zero. JAX can transpose this."""
        tree: Any = jax.tree.structure(args)
        moving = {index: tangent for index, tangent in enumerate(tree.flatten_up_to(tangents)) if tangent is not None}
        constant = self._unmapped(tree.unflatten(index in moving for index in range(tree.num_leaves)))
        wanted = tuple(o for o in outputs if jnp.issubdtype(o.dtype, jnp.inexact) and o.name not in constant)
        return self._tangent((args, moving), wanted, (_Tangent(function), options)) if wanted else {}

    def _jvp(self, operation: Operation, args: Any, tangents: Any, outputs: Outputs, static: Any) -> Any:
        return operation(args, outputs, static), self.tangents(static[0], args, tangents, outputs, static[1])

    def _transpose(self, args: Any, cotangents: Results, wanted: Outputs, static: Any) -> Results:
        given = tuple(Output.like(name, a) for name, a in cotangents.items())
        return self._value((args, cotangents), wanted, (_Cotangent(static[0].function, given), static[1]))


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
