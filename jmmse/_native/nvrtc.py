"""Compiling a kernel's source for a GPU, with the NVRTC that JAX's CUDA extras bring."""

import ctypes
import functools
import hashlib
import importlib.util
import pathlib
import sys
import uuid
import warnings
from typing import Any, NamedTuple

import jax

KERNELS = pathlib.Path(__file__).parents[1] / "_kernels"
# Warning 128 is of code that a build's constants leave unreachable.
COMMON_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--diag-suppress=128")


class Wheel(NamedTuple):
    requirement: str
    folder: str


# By CUDA's major version, in JAX's own order of preference.
WHEELS = {
    13: Wheel("nvidia-cuda-nvrtc==13.*", "nvidia/cu13/lib"),
    12: Wheel("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib"),
}


def usable_majors() -> list[int]:
    """That of JAX's CUDA plugin, since a driver for CUDA 12 loads nothing from 13. With no plugin, any."""
    return [major for major in WHEELS if importlib.util.find_spec(f"jax_cuda{major}_plugin")][:1] or list(WHEELS)


def missing() -> str:
    major = usable_majors()[0]
    return f'NVRTC {major} was not found: pip install "{WHEELS[major].requirement}".'


@functools.cache
def load() -> ctypes.CDLL | None:
    """NVRTC from NVIDIA's wheel, or else from the system's CUDA."""
    names = {major: f"libnvrtc.so.{major}" for major in usable_majors()}
    paths = [pathlib.Path(entry, WHEELS[major].folder, name) for major, name in names.items() for entry in sys.path]
    for path in filter(pathlib.Path.is_file, paths):
        # NVRTC asks for its builtins by name alone, which finds a wheel's only if they are loaded.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    for name in names.values():
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def capabilities() -> list[int]:
    """Those that it can compile for: 90 for 9.0."""
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    supported = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", supported)
    return list(supported)


@functools.cache
def image(source: pathlib.Path, architecture: str, options: tuple[str, ...]) -> bytes:
    """What `build` gives, kept on disk where JAX's compilation cache is on and is a local folder."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not (folder and jax.config.values["jax_enable_compilation_cache"]) or "://" in str(folder):
        return build(source, architecture, options)[0]
    sources = [path.read_bytes() for path in sorted(KERNELS.rglob("*")) if path.suffix in (".h", ".cu")]
    key = hashlib.sha256(
        repr((version(), source.relative_to(KERNELS), architecture, options)).encode() + b"".join(sources)
    ).hexdigest()
    path = pathlib.Path(folder, "jmmse", key)
    if path.is_file():
        return path.read_bytes()
    built = build(source, architecture, options)[0]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")  # another process must never read half of it
        draft.write_bytes(built)
        draft.replace(path)
    except OSError as error:
        warnings.warn(f"jmmse could not keep a kernel in JAX's compilation cache: {error}", stacklevel=2)
    return built


def build(source: pathlib.Path, architecture: str, options: tuple[str, ...]) -> tuple[bytes, str]:
    """A cubin for an architecture such as sm_90, or PTX for one such as compute_75, and the compiler's log."""
    options = (*COMMON_OPTIONS, f"--gpu-architecture={architecture}", *options)
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.read_bytes(), bytes(source), 0, None, None)
    try:
        words = (ctypes.c_char_p * len(options))(*(word.encode() for word in options))
        try:
            _call("nvrtcCompileProgram", program, len(words), words)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{_read(program, 'ProgramLog').decode()}") from None
        kind = "CUBIN" if architecture.startswith("sm_") else "PTX"
        return _read(program, kind), _read(program, "ProgramLog").decode()
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _call(name: str, *args: Any) -> None:
    library = load()
    assert library is not None, missing()
    if result := getattr(library, name)(*args):
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        raise RuntimeError(f"{name} failed: {library.nvrtcGetErrorString(result).decode()}")


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw
