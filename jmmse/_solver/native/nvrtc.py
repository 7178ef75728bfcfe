"""Compiling the kernel's source for a GPU, with the NVRTC that ``jax[cuda13]`` brings."""

import ctypes
import functools
import pathlib
import sys
from typing import Any

SOURCE = pathlib.Path(__file__).parents[2] / "_kernels" / "cuda" / "kernels.cu"
MISSING = 'NVRTC 13 was not found: pip install "jmmse[cuda13]".'


@functools.cache
def load() -> ctypes.CDLL | None:
    """NVRTC from NVIDIA's wheel, or else from the system's CUDA."""
    name = "libnvrtc.so.13"
    wheels = [path for entry in sys.path if (path := pathlib.Path(entry, "nvidia/cu13/lib", name)).is_file()]
    try:
        # NVRTC asks for its builtins by name alone, which finds a wheel's only if they are loaded.
        for builtins in wheels[0].parent.glob("libnvrtc-builtins.so.*") if wheels else ():
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(str(wheels[0]) if wheels else name)
    except OSError:
        return None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


@functools.cache
def build(options: tuple[str, ...]) -> tuple[bytes, str]:
    """The cubin, and the compiler's log."""
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), SOURCE.read_bytes(), bytes(SOURCE), 0, None, None)
    try:
        words = [word.encode() for word in ("--std=c++17", "--device-as-default-execution-space", *options)]
        try:
            _call("nvrtcCompileProgram", program, len(words), (ctypes.c_char_p * len(words))(*words))
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{_read(program, 'ProgramLog').decode()}") from None
        return _read(program, "CUBIN"), _read(program, "ProgramLog").decode()
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _call(name: str, *args: Any) -> None:
    library = load()
    assert library is not None, MISSING
    if result := getattr(library, name)(*args):
        raise RuntimeError(f"{name} failed: {library.nvrtcGetErrorString(result).decode()}")


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw
