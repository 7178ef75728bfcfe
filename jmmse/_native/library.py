"""The compiled library, and its functions that Python calls directly."""

import ctypes
import functools
import importlib.resources
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._base import accepts_handler
from .layout import Layout, Path

PATH = importlib.resources.files("jmmse._kernels") / "libjmmse.so"


class Buffer(ctypes.Structure):
    """As in call.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("sizes", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("entry_bytes", ctypes.c_int),
    )


@functools.cache
def load() -> Any:
    """The library with its handlers registered, or None if it was not built or this JAX refuses it."""
    if not PATH.is_file():
        return None
    library = ctypes.CDLL(str(PATH))
    if not accepts_handler(jax.ffi.pycapsule(library.jmmse_cpu)):
        return None
    library.jmmse_use_instruction_set.restype = library.jmmse_cpu_directly.restype = ctypes.c_bool
    library.jmmse_gpu_workspace.restype = ctypes.c_int64
    jax.ffi.register_ffi_target("jmmse_cpu", jax.ffi.pycapsule(library.jmmse_cpu))
    on_gpu = {"initialize": library.jmmse_cuda_initialize, "execute": library.jmmse_cuda}
    jax.ffi.register_ffi_target("jmmse_cuda", {k: jax.ffi.pycapsule(f) for k, f in on_gpu.items()}, platform="CUDA")
    for target in ("jmmse_cpu", "jmmse_cuda"):
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return library


def obstacle() -> str | None:
    """Why there is no library, if there is none."""
    if load() is not None:
        return None
    if PATH.is_file():
        return (
            f"JAX {jax.__version__} does not take the version of XLA's interface on which the kernel was built. "
            "Upgrade jmmse, or use an older JAX."
        )
    if sys.platform == "win32":
        return "there is no kernel for Windows. It runs under WSL."
    return (
        "jmmse was installed without its kernel. Install a C++17 compiler (GCC 12 or later, or Clang), then reinstall "
        "jmmse with pip's --no-cache-dir."
    )


def gpu_workspace(layout: Layout, path: Path) -> int:
    """The real numbers that a GPU needs for one problem, beside those of a solve that it keeps in registers."""
    return load().jmmse_gpu_workspace(*_fields(layout), int(path))


def run_on_cpu(layout: Layout, arrays: Sequence[np.ndarray]) -> None:
    """Run the CPU's kernel without JAX, on a contiguous array for each slot."""
    shapes = [np.array(a.shape, np.int64) for a in arrays]
    buffers = [Buffer(a.ctypes.data, s.ctypes.data, a.ndim, a.itemsize) for a, s in zip(arrays, shapes, strict=True)]
    if not load().jmmse_cpu_directly(*_fields(layout), (Buffer * len(buffers))(*buffers)):
        raise MemoryError("jmmse: out of memory for the kernel's workspace")


def _fields(layout: Layout) -> tuple[Any, int]:
    fields = layout.fields
    return (ctypes.c_int64 * len(fields))(*fields), len(fields)
