"""Runs the CUDA kernel and its launcher on the CPU, behind the stand-ins in cuda_host/."""

import contextlib
import ctypes
import functools
import hashlib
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
ON_GPU = jax.default_backend() == "gpu"
HEADERS = [path for entry in sys.path for path in pathlib.Path(entry, "nvidia").glob("*/include/cuda.h")]

# A kernel reports its reads and writes either to the emulator, which finds races, or to AddressSanitizer if this
# process has it. The emulator's hooks take the place of the library that GCC would link.
FOR_RACES = "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-nodefaultlibs"
FOR_SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
SANITIZED = "libasan" in os.getenv("LD_PRELOAD", "")


@functools.cache
def directory():
    return tempfile.TemporaryDirectory()


@functools.cache
def build(*arguments):
    path = pathlib.Path(directory().name, hashlib.sha256(repr(arguments).encode()).hexdigest() + ".so")
    compiler = ["g++", "-std=c++17", "-shared", "-fPIC", "-DJMMSE_QUICK_BUILD", "-fvisibility-inlines-hidden"]
    subprocess.run(
        [*compiler, f"-I{nvrtc.KERNELS}", *arguments, "-o", path], check=True, env=os.environ | {"LD_PRELOAD": ""}
    )
    return path


@functools.cache
def driver():
    """The stand-in for libcuda. Once it is loaded, the launcher finds it by name."""
    if ON_GPU or not HEADERS or nvrtc.load() is None:
        pytest.skip("the emulator needs NVIDIA's wheels, and a process without the real driver")
    jax.ffi.register_ffi_target("jmmse_cuda", jax.ffi.pycapsule(library.load().jmmse_cuda_on_host), platform="cpu")
    sources = SHIMS / "libcuda.cc", SHIMS / "emulator.cc"
    return ctypes.CDLL(
        build("-O2", "-fcf-protection=none", f"-I{HEADERS[0].parent}", "-Wl,-soname,libcuda.so.1", *sources)
    )


def host_kernel(source, *definitions):
    """The path of a library that runs this device code on the emulator."""
    checks = FOR_SANITIZERS if SANITIZED else FOR_RACES
    return build(*checks, *definitions, "-include", SHIMS / "warp.h", "-x", "c++", source, "-x", "none", driver()._name)


def compiled_for_host(kernel, _):
    return bytes(host_kernel(nvrtc.SOURCE, *kernel.definitions))


@contextlib.contextmanager
def emulated_gpu():
    """Within this, the solver takes the CPU for a GPU. Gives the stand-in driver."""
    stand_in, target = driver(), operation.Target
    with (
        mock.patch.object(operation, "Target", lambda _, *rest: target("cuda", *rest)),
        mock.patch.object(cuda, "compiled", compiled_for_host),
        mock.patch.object(cuda, "local_capabilities", lambda: {80}),
    ):
        jax.clear_caches()
        try:
            yield stand_in
        finally:
            ctypes.c_int.in_dll(stand_in, "device").value = 0
            jax.clear_caches()
