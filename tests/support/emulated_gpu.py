"""Runs the CUDA kernel and its launcher on the CPU, behind the stand-ins in cuda_host/."""

import contextlib
import ctypes
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import pytest

from jmmse._base import operation
from jmmse._solver.native import cuda, library, nvrtc

SHIMS = pathlib.Path(__file__).with_name("cuda_host")
KERNELS = nvrtc.SOURCE.parent.parent
ON_GPU = jax.default_backend() == "gpu"


@functools.cache
def directory():
    return tempfile.TemporaryDirectory()


def build(name, *arguments):
    path = pathlib.Path(directory().name, name)
    compiler = [os.getenv("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-DJMMSE_QUICK_BUILD"]
    subprocess.run([*compiler, f"-I{KERNELS}", *arguments, "-o", path], check=True)
    return path


@functools.cache
def driver():
    """The stand-in for libcuda. Once it is loaded, the launcher finds it by name."""
    headers = [pathlib.Path(entry, "nvidia/cu13/include") for entry in sys.path]
    includes = [f"-I{path}" for path in headers if path.is_dir()]
    jax.ffi.register_ffi_target("jmmse_cuda", jax.ffi.pycapsule(library.load().jmmse_cuda_on_host), platform="cpu")
    return ctypes.CDLL(build("libcuda.so.1", *includes, "-Wl,-soname,libcuda.so.1", SHIMS / "libcuda.cc"))


@functools.cache
def host_kernel(*macros):
    name = "_".join(macros).replace("=", "") + ".so"
    return build(name, *(f"-D{macro}" for macro in macros), "-include", SHIMS / "warp.h", "-x", "c++", nvrtc.SOURCE)


def compiled_for_host(kernel):
    macros = kernel.macros
    path = host_kernel(*(f"JMMSE_{name}={macros[f'JMMSE_{name}']}" for name in ("BITS", "COMPLEX", "PATH", "TEAM")))
    return f"{macros['JMMSE_SHAPE']} {kernel.memory} {path}\n".encode()


@contextlib.contextmanager
def emulated_gpu():
    """Within this, the solver takes the CPU for a GPU. Gives the stand-in driver."""
    if ON_GPU or nvrtc.load() is None:
        pytest.skip("the emulator needs NVIDIA's wheels, and a process without the real driver")
    target = operation.Target
    with (
        mock.patch.object(operation, "Target", lambda _, *rest: target("cuda", *rest)),
        mock.patch.object(cuda, "compiled", compiled_for_host),
    ):
        jax.clear_caches()
        try:
            yield driver()
        finally:
            jax.clear_caches()
