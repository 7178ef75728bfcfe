"""The compiled library, and calls to it that keep a sharded batch in place."""

import ctypes
import functools
import importlib.resources
from collections.abc import Sequence
from typing import Any

import jax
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


def call(target: str, args: Sequence[Array], results: Sequence[Any], **attributes: Any) -> list[Array]:
    """Run a handler. `results` are abstract values, and all arrays have the same batch rank."""
    return _call.bind(*args, target=target, results=tuple(results), **attributes)


def _lowering(ctx: Any, *operands: Any, target: str, results: Any, **attributes: Any) -> Any:
    # jax.ffi.ffi_call cannot attach these two, without which a sharded batch is gathered.
    partitioning = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(results[0].ndim - 2)}),
        "sdy.sharding_rule": _sharding_rule(ctx.avals_in, results),
    }
    lower = jax.ffi.ffi_lowering(target, extra_attributes=partitioning)
    attributes = {name: np.array(a, np.int32) if isinstance(a, tuple) else a for name, a in attributes.items()}
    return lower(ctx, *operands, **attributes)


def _sharding_rule(args: Sequence[Any], results: Sequence[Any]) -> Any:
    """In Shardy's notation: a batch axis is one factor wherever it is not 1, and any other axis its own."""
    factors: dict[Any, tuple[str, int]] = {}

    def factor(key: Any, size: int) -> str:
        count = len(factors)
        return factors.setdefault(key, (chr(ord("i") + count) if count < 18 else f"z_{count - 17}", size))[0]

    def axes(a: Any) -> str:
        keys = [axis if axis < a.ndim - 2 and size != 1 else object() for axis, size in enumerate(a.shape)]
        return f"[{', '.join(map(factor, keys, a.shape))}]"

    mapping = f"({', '.join(map(axes, args))})->({', '.join(map(axes, results))})"
    sizes = ", ".join(f"{name}={size}" for name, size in factors.values())
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<{mapping} {{{sizes}}}, custom>")


_call = Primitive("jmmse_call")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_call, _lowering)
