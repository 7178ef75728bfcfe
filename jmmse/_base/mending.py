"""A second route that seldom runs, and that costs a gradient nothing unless it does.

The gradient of a plain `cond` gives each input of the idle branch a cotangent of zeros, and adds that to the usual
one. For a batch of matrices those two passes cost as much as the solve.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .arrays import anywhere
from .modes import with_promotion

Result = TypeVar("Result")


def mended(
    args: Any, usual: Callable[[Any], Result], flags: Callable[[Result], Array], mend: Callable[[Any, Result], Result]
) -> Result:
    """`first = usual(args)`, or `mend(args, first)` if any of `flags(first)` is set.

    The functions must get every array through `args`.
    """
    leaves, tree = jax.tree.flatten(args)

    def finished(args: Any, first: Result) -> Result:
        return lax.cond(anywhere(flags(first)), lambda: mend(args, first), lambda: first)

    @jax.custom_jvp
    def function(*leaves: Array) -> Result:
        args = jax.tree.unflatten(tree, leaves)
        return finished(args, usual(args))

    @with_promotion
    def rule(leaves: Any, tangents: Any) -> tuple[Result, Result]:
        changes = {i: a for i, a in enumerate(tangents) if not isinstance(a, SymbolicZero)}
        moving = {i: leaves[i] for i in changes}

        def args_with(moving: dict[int, Array]) -> Any:
            return jax.tree.unflatten(tree, [moving.get(i, a) for i, a in enumerate(leaves)])

        def mend_at(moving: dict[int, Array], first: Result) -> Result:
            return mend(args_with(moving), first)

        first, usual_change = jax.linearize(lambda moving: usual(args_with(moving)), moving)

        @jax.checkpoint  # or a gradient would store zeros in place of this branch's intermediate results
        def mended_change() -> Result:
            return jax.jvp(mend_at, (moving, first), (changes, usual_change(changes)))[1]

        change = lax.cond(anywhere(flags(first)), mended_change, lambda: usual_change(changes))
        return finished(args_with(moving), first), change

    function.defjvp(rule, symbolic_zeros=True)
    return function(*leaves)
