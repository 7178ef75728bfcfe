"""jmmse's own arithmetic runs under JAX's usual rules, whatever the caller has chosen for debugging theirs."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def with_promotion(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with types and ranks promoted as usual. Every derivative rule needs it, since it is traced later."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return run


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """``jax.jit`` of `function` `with_promotion`, compiled under ``jax.disable_jit`` too.

    ``jax_debug_nans`` then sees only its results, and not the NaN that it holds ready for a problem that fails.
    """
    compiled = with_promotion(jax.jit(function, **options))

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*args, **kwargs)

    return run
