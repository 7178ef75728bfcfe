"""The user's function as a program, apart from the arrays that it closes over."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.interpreters import partial_eval as pe


class Traced:
    """Static under ``jit``. The arrays that the function closes over are arguments, so derivatives reach them.

    The function is traced in every call, so a global that has changed since the last is seen. It is compiled again
    only if it is another function, or its program differs.
    """

    def __init__(self, function: Callable[..., Any], jaxpr: Any, result: Any) -> None:
        self.result = result  # its shapes and types
        self._jaxpr, self._text, self._function = jaxpr, str(jaxpr), _reference(function)

    def __call__(self, constants: list[Array], *args: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self._jaxpr, (), *constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        # The text leaves out callbacks, derivative rules and the constants of inner programs.
        return isinstance(other, Traced) and self._text == other._text and self._function() is other._function()


def trace(function: Callable[..., Any], checked: Callable[[Any], Any], *args: Any) -> tuple[Traced, list[Array]]:
    """`function` for arguments of these shapes and types, with its result `checked`, and what it closes over."""
    jaxpr, constants, result = _program(lambda *args: checked(function(*args)), *args)
    return Traced(function, jaxpr, result), constants


def pruned(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` without its dead code, which JAX does not drop within a lowering."""

    def run(*args: Any) -> Any:
        jaxpr, constants, result = _program(function, *args)
        leaves = jax.core.eval_jaxpr(jaxpr, (), *constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return run


def _program(function: Callable[..., Any], *args: Any) -> tuple[Any, list[Array], Any]:
    """A jaxpr with no dead code, whose first arguments are the constants. Then those, and the result's types."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr = pe.convert_constvars_jaxpr(closed.jaxpr)
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], list(closed.consts), result


def _reference(function: Callable[..., Any]) -> Callable[[], Any]:
    """Weak if possible, since the function may close over tracers or large arrays."""
    function = getattr(function, "__func__", function)  # a bound method is made anew at each use
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function
