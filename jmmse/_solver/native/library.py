"""The compiled library, and calls to it that keep a sharded batch in place."""

import ctypes
import functools
import importlib.resources
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._base import call_in_parts

MISSING = (
    "jmmse has no native kernel for Windows, so it runs on plain JAX, which is slower. The kernel runs under WSL."
    if sys.platform == "win32"
    else "jmmse was installed without its native kernel, which is many times faster than the plain JAX path. "
    "Install a C++17 compiler (GCC 12 or later, or Clang), then reinstall jmmse with pip's --no-cache-dir."
)


@functools.cache
def load() -> ctypes.CDLL | None:
    """The library with its handlers registered, or None if it was not built."""
    path = importlib.resources.files("jmmse._kernels") / "libjmmse.so"
    if not path.is_file():
        return None
    library = ctypes.CDLL(str(path))
    library.jmmse_use_instruction_set.restype = ctypes.c_bool
    library.jmmse_team_memory.restype = ctypes.c_int64
    for target in ("jmmse_cpu", "jmmse_series_cpu"):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)))
    on_gpu = {"initialize": library.jmmse_cuda_initialize, "execute": library.jmmse_cuda}
    jax.ffi.register_ffi_target("jmmse_cuda", {k: jax.ffi.pycapsule(f) for k, f in on_gpu.items()}, platform="CUDA")
    for target in ("jmmse_cpu", "jmmse_series_cpu", "jmmse_cuda"):
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return library


def call(
    handler: str, args: Sequence[Array], results: Sequence[Any], parts: Sequence[int], **attributes: Any
) -> list[Array]:
    """Run a handler. `results` and `attributes` are as in `call_in_parts`, and all arrays have the same batch rank.

    Each batch axis may be divided among devices into up to its number of `parts`. XLA divides every array
    of a call alike, and would leave a shared one on the first device only. So the parts become leading
    axes, which all arrays span. Along an axis in several parts, the results must not be shared.

    For a batch (6, 20) in parts (1, 4), with the event axes left out:

        own     (6, 20) -> cut (6, 4, 5) -> parts first (4, 6, 5)
        shared  (6, 1)  -> cut (6, 1, 1) -> parts first (1, 6, 1) -> broadcast (4, 6, 1)
    """
    divided = [axis for axis, count in enumerate(parts) if count > 1]
    leading = tuple(parts[axis] for axis in divided)
    # Once cut, a divided axis is its parts and then their length. Each cut moves the later axes along by one.
    places = [axis + earlier_cuts for earlier_cuts, axis in enumerate(divided)]
    front = range(len(places))

    def one_part(shape: Sequence[int]) -> tuple[int, ...]:
        return *(1 if size == 1 else size // count for size, count in zip(shape, parts, strict=False)), *shape[-2:]

    def parts_first(a: Array) -> Array:
        cut = list(one_part(a.shape))
        for axis, place in zip(divided, places, strict=True):
            cut.insert(place, 1 if a.shape[axis] == 1 else parts[axis])
        return jnp.broadcast_to(jnp.moveaxis(a.reshape(cut), places, front), leading + one_part(a.shape))

    types = [(leading + one_part(shape), jnp.dtype(dtype)) for shape, dtype in results]
    outputs = call_in_parts(handler, [parts_first(a) for a in args], types, len(leading), **attributes)
    return [jnp.moveaxis(a, front, places).reshape(shape) for a, (shape, _) in zip(outputs, results, strict=True)]
