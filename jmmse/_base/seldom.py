"""A `where` whose flags are seldom set, and which then takes no second array."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import batch_of
from .operation import Operation, Output, Outputs, Results, conformed, operands

# Flags, and the value that stands where they are set.
Case = tuple[jax.Array, jax.Array]


def replace_seldom(usual: jax.Array, *cases: Case) -> jax.Array:
    """`usual` with the value of each case in turn where it holds. If none does, `usual` is neither read nor copied."""
    usual, cases = operands((usual, cases))
    return _replace((usual, cases), (Output.like("replaced", usual),))["replaced"]


def _replaced(usual: jax.Array, cases: Sequence[Case]) -> jax.Array:
    return reduce(lambda a, case: jnp.where(case[0], case[1], a), cases, usual)


def _lower_replace(args: Any, outputs: Outputs, *_: Any) -> Results:
    usual, cases = conformed(args[0], outputs[0], batch_of(jax.tree.leaves(args))), args[1]
    needed = jnp.stack([flags.any() for flags, _ in cases]).any()
    # A loop that runs at most once: a `cond` would copy the array.
    state = lax.while_loop(
        lambda state: state[1], lambda state: (_replaced(state[0], cases), ~state[1]), (usual, needed)
    )
    return {"replaced": state[0]}


def _replace_jvp(args: Any, tangents: Any, outputs: Outputs, _: None) -> tuple[Results, Results]:
    def or_zero(tangent: jax.Array | None, a: jax.Array) -> jax.Array:
        return jnp.zeros_like(a) if tangent is None else tangent

    cases = [(flags, or_zero(change, value)) for (flags, value), (_, change) in zip(args[1], tangents[1], strict=True)]
    return _replace(args, outputs), {"replaced": _replaced(or_zero(tangents[0], args[0]), cases)}


_replace = Operation("replace_seldom", _lower_replace)
_replace.defjvp(_replace_jvp)
