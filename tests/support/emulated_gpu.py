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
from jax import lax

from jmmse._base import operation
from jmmse._native import choice, cuda, library, nvrtc, self_check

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
    return bytes(host_kernel(kernel.source, *kernel.definitions))


def product_in_tf32(a, b, *, precision, bind=lax.dot_general_p.bind, **params):
    """As on a card, a product keeps 10 bits of float32 unless it asks for more."""
    if precision is None:
        a, b = (lax.reduce_precision(x, 8, 10) if x.dtype == "float32" else x for x in (a, b))
    return bind(a, b, precision=precision, **params)


@contextlib.contextmanager
def emulated_gpu():
    """Within this, jmmse takes the CPU for a GPU. Gives the stand-in driver."""
    stand_in, target = driver(), operation.Target
    with (
        mock.patch.object(operation, "Target", lambda _, *rest: target("cuda", *rest)),
        mock.patch.object(cuda, "compiled", compiled_for_host),
        mock.patch.object(cuda, "cards", jax.local_devices),
        mock.patch.object(cuda, "local_capabilities", lambda: {80}),
        mock.patch.object(choice, "_given_up", set()),
        mock.patch.object(lax.dot_general_p, "bind", product_in_tf32),
    ):
        jax.clear_caches()
        self_check._fault.cache_clear()
        try:
            yield stand_in
        finally:
            ctypes.c_int.in_dll(stand_in, "device").value = 0
            jax.clear_caches()
