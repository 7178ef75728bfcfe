"""The user's function as a program, apart from the arrays that it closes over."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from .._base import closure_free, evaluate


class Traced:
    """Static under ``jit``. The arrays that the function closes over are arguments, so derivatives reach them.

    The function is traced in every call, so a global that has changed since the last is seen. It is compiled again
    only if it is another function, or its program differs.
    """

    def __init__(self, function: Callable[..., Any], jaxpr: Any, result: Any) -> None:
        self.result = result  # its shapes and types
        self._jaxpr, self._function = jaxpr, _reference(function)

    @functools.cached_property
    def _text(self) -> str:
        return str(self._jaxpr)

    def __call__(self, constants: list[Array], *args: Any) -> Any:
        leaves = evaluate(self._jaxpr, *constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        # The text leaves out callbacks, derivative rules and the constants of inner programs.
        return isinstance(other, Traced) and self._text == other._text and self._function() is other._function()


def trace(
    function: Callable[..., Any], *args: Any, checked: Callable[[Any], Any] = lambda result: result
) -> tuple[Traced, list[Array]]:
    """`function` for arguments of these types, with its result `checked`. Then the arrays that it closes over."""
    jaxpr, constants, result = closure_free(lambda *args: checked(function(*args)), *args)
    return Traced(function, jaxpr, result), constants


def _reference(function: Callable[..., Any]) -> Callable[[], Any]:
    """Weak if possible, since the function may close over tracers or large arrays."""
    function = getattr(function, "__func__", function)  # a bound method is made anew at each use
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function
