"""The compiled library, and calls to it that keep a sharded batch in place."""

import ctypes
import functools
import importlib.resources
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

MISSING = (
    "jmmse was installed without its native kernel, which is many times faster than the plain JAX path. "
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
    for target, platform in (("jmmse_cpu", "cpu"), ("jmmse_cuda", "CUDA")):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return library


def call(
    target: str, args: Sequence[Array], results: Sequence[Any], parts: Sequence[int], **attributes: Any
) -> list[Array]:
    """Run a handler. `results` are shapes and types, and all arrays have the same batch rank.

    Each batch axis may be divided among devices into up to its number of `parts`. XLA divides every array
    of a call alike, and would leave a shared one on the first device only. So the parts become leading
    axes, which all arrays span. Along an axis in several parts, the results must not be shared.
    """
    leading = tuple(k for k in parts if k > 1)

    def within(shape: Sequence[int]) -> tuple[int, ...]:
        return *(size if size == 1 else size // k for size, k in zip(shape[:-2], parts, strict=True)), *shape[-2:]

    # Where each leading axis stands when it is next to the axis that it divides.
    places = [axis + count for count, axis in enumerate(axis for axis, k in enumerate(parts) if k > 1)]

    def split(a: Array) -> Array:
        shape = list(within(a.shape))
        for count, place in enumerate(places):
            shape.insert(place, 1 if a.shape[place - count] == 1 else leading[count])
        return jnp.broadcast_to(jnp.moveaxis(a.reshape(shape), places, range(len(places))), leading + within(a.shape))

    args = [split(a) for a in args]
    shapes = tuple((leading + within(shape), jnp.dtype(dtype)) for shape, dtype in results)
    outputs = _call.bind(*args, target=target, results=shapes, divided=len(leading), **attributes)
    return [
        jnp.moveaxis(a, range(len(places)), places).reshape(shape)
        for a, (shape, _) in zip(outputs, results, strict=True)
    ]


def _abstract_eval(first: Any, *_: Any, results: Any, **__: Any) -> list[Any]:
    unsharded = first.sharding.update(spec=jax.P())
    return [first.update(shape=shape, dtype=dtype, weak_type=False, sharding=unsharded) for shape, dtype in results]


def _lowering(ctx: Any, *operands: Any, target: str, results: Any, divided: int, **attributes: Any) -> Any:
    # jax.ffi.ffi_call cannot attach these two, without which a sharded batch is gathered.
    partitioning = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(divided)}),
        "sdy.sharding_rule": _sharding_rule(ctx.avals_in, ctx.avals_out, divided),
    }
    lower = jax.ffi.ffi_lowering(target, extra_attributes=partitioning)
    attributes = {name: np.array(a, np.int32) if isinstance(a, tuple) else a for name, a in attributes.items()}
    return lower(ctx, *operands, **attributes)


def _sharding_rule(args: Sequence[Any], results: Sequence[Any], divided: int) -> Any:
    """In Shardy's notation: each of the `divided` leading axes is one factor, and any other axis its own."""
    factors: dict[Any, tuple[str, int]] = {}

    def factor(key: Any, size: int) -> str:
        count = len(factors)
        return factors.setdefault(key, (chr(ord("i") + count) if count < 18 else f"z_{count - 17}", size))[0]

    def axes(a: Any) -> str:
        keys = [axis if axis < divided else object() for axis in range(a.ndim)]
        return f"[{', '.join(map(factor, keys, a.shape))}]"

    mapping = f"({', '.join(map(axes, args))})->({', '.join(map(axes, results))})"
    sizes = ", ".join(f"{name}={size}" for name, size in factors.values())
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<{mapping} {{{sizes}}}, custom>")


_call = Primitive("jmmse_call")
_call.multiple_results = True
_call.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call, _lowering)
