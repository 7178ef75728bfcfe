"""The repr of a batch of distributions or estimators."""

from typing import Any

import jax
import numpy as np

from .arrays import ready
from .unstable import is_traced


def describe(value: Any, sizes: tuple[str, ...], arrays: tuple[str, ...]) -> str:
    """The attributes named in `sizes` on one line, then a line for each of `arrays`, cut short if long."""
    name, leaves = type(value).__name__, jax.tree.leaves(value)
    if not leaves or not all(isinstance(a, (jax.Array, np.ndarray)) for a in leaves):
        return f"{name}({', '.join(map(repr, leaves))})"  # JAX has put placeholders in the pytree
    lines = [", ".join(f"{size}={getattr(value, size)}" for size in sizes)]
    for attribute in arrays:
        a, prefix = getattr(value, attribute), f"{attribute}="
        if is_traced(a) or not a.is_fully_addressable:
            text = jax.typeof(a).str_short()
        else:
            indent = " " * (len(name) + 1) + prefix
            text = np.array2string(
                np.asarray(ready(a)), precision=4, separator=", ", prefix=indent, threshold=24, edgeitems=2
            )
        lines.append(prefix + text)
    return f"{name}(" + (",\n" + " " * (len(name) + 1)).join(lines) + ")"
