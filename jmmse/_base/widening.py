"""Plain JAX functions that run in float64 whatever the program's setting, and so do their derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .arrays import batch_of, real_type
from .operation import Outputs, Results, Target
from .staging import Function, Staged, run_conformed
from .turns import in_turns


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

    `function` is as for `Staged`. If it needs `bytes_each` of temporaries for a problem, a large batch is taken
    `in_turns`, and every output must span it. The last `whole` batch axes belong to one problem.
    """
    return _in_float64(function, args, outputs, (bytes_each, whole))


def jvp_in_float64(function: Function, args: Any, tangents: Any, outputs: Outputs) -> Results:
    """The tangents of `in_float64`, given those of `args` with None for zero. JAX can transpose this."""
    return _in_float64.tangents(function, args, tangents, outputs, (0, 0))


def lower_in_float64(
    function: Function, args: Any, outputs: Outputs, target: Target, sizes: tuple[int, int] = (0, 0)
) -> Results:
    """`in_float64` within a lowering. The `sizes` are its last two arguments."""
    (bytes_each, whole), batch = sizes, batch_of(jax.tree.leaves(args))

    def run(args: Any) -> Results:
        return run_conformed(function, outputs, widen(args) if target.has_float64 else args)

    return in_turns(run, args, bytes_each, target, among=batch[: len(batch) - whole] + (1,) * whole)


def _is_inexact(a: Array) -> bool:
    return jnp.issubdtype(a.dtype, jnp.inexact)


_in_float64 = Staged("in_float64", lower_in_float64)
