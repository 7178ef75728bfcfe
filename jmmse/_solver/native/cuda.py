"""The kernel on an NVIDIA GPU: how many threads share a problem, and the code for one shape."""

import concurrent.futures
import ctypes
import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np

from . import library, nvrtc
from .layout import Layout, Path

WARP = 32
MAX_N = 32
# Every card from compute capability 8.0 lets a block have this much shared memory.
MIN_CAPABILITY, MAX_SHARED_BYTES = 80, 99 * 1024
# With more than this for each warp, too few warps share a multiprocessor to hide its waits.
ALONE_BYTES, TEAM_BYTES = 40 * 1024, 16 * 1024
# A thread that works alone holds about 2 n² numbers in its 255 registers.
MAX_ALONE_WORDS = 12 * 12


class Kernel(NamedTuple):
    layout: Layout
    path: Path
    team: int  # threads for each problem
    memory: int  # numbers of workspace for each problem

    @property
    def bits(self) -> int:
        return 64 if self.path.is_retry else self.layout.bits

    @property
    def warp_bytes(self) -> int:
        """Of shared memory in a first path, and of global memory in a later one."""
        return self.memory * (WARP // self.team) * self.bits // 8

    @property
    def macros(self) -> dict[str, Any]:
        s = self.layout
        sizes = ",".join(map(str, (s.n, s.m, s.prior_rows, s.prior_cols, s.noise_rows, s.mapped_cols)))
        flags = ",".join(str(int(flag)) for flag in (s.shared, s.bits == 32, s.input_bits == 32, s.only_evidence))
        rest = f"Form({s.prior_form}),Form({s.noise_form}),{flags},{sum(1 << slot for slot in s.slots)},{self.team}"
        return {
            "JMMSE_BITS": self.bits,
            "JMMSE_COMPLEX": s.complex,
            "JMMSE_PATH": int(self.path),
            "JMMSE_TEAM": self.team,
            "JMMSE_TEAM_MEMORY": self.memory,
            "JMMSE_N": s.n,
            "JMMSE_SHAPE": f"Shape{{{sizes},{rest}}}",
        }

    def options(self, architecture: str) -> tuple[str, ...]:
        # The fast paths have two ulp to spare for a root or a quotient, which is then one instruction.
        precise = "true" if self.path.is_retry else "false"
        macros = (f"-D{name}={value}" for name, value in self.macros.items())
        return f"--gpu-architecture={architecture}", f"--prec-div={precise}", f"--prec-sqrt={precise}", *macros


def capability() -> int:
    """90 for 9.0. With no GPU here, a program is being lowered for later use: assume the oldest that is supported."""
    device = jax.local_devices()[0]
    return int(device.compute_capability.replace(".", "")) if str(device).startswith("cuda") else MIN_CAPABILITY


def obstacle(layout: Layout) -> str | None:
    """Why the kernel cannot run, if it cannot."""
    if capability() < MIN_CAPABILITY:
        return "it needs a GPU of compute capability 8.0 or later."
    if nvrtc.load() is None:
        return nvrtc.MISSING
    if layout.n > MAX_N:
        return f"on a GPU it takes up to {MAX_N} coordinates."
    if plan(layout, layout.paths[0]).warp_bytes > MAX_SHARED_BYTES:
        return f"on a GPU one problem must fit in {MAX_SHARED_BYTES // 1024} KB of shared memory."
    return None


def plan(layout: Layout, path: Path) -> Kernel:
    """The smallest team that leaves enough warps at work."""
    alone = _kernel(layout, path, 1)
    words = layout.n**2 * (1 + layout.complex) * layout.bits // 32
    if path == Path.FAST and words <= MAX_ALONE_WORDS and alone.warp_bytes <= ALONE_BYTES:
        return alone
    teams = (_kernel(layout, path, team) for team in (2, 4, 8, 16))
    return next((k for k in teams if k.warp_bytes <= TEAM_BYTES), _kernel(layout, path, WARP))


def attributes(layout: Layout) -> dict[str, Any]:
    """What the handler needs beside the layout. The program carries its own compiled kernels."""
    kernels = [plan(layout, path) for path in layout.paths]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        cubins = list(pool.map(compiled, kernels))
    launches = [(k.path, k.team, k.warp_bytes, len(cubin)) for k, cubin in zip(kernels, cubins, strict=True)]
    joined = b"".join(cubins)
    key = np.frombuffer(hashlib.sha256(joined).digest(), np.int64)[0]
    return {"key": key, "launches": tuple(int(a) for launch in launches for a in launch), "cubins": joined}


def compiled(kernel: Kernel) -> bytes:
    return nvrtc.build(kernel.options(f"sm_{capability()}"))[0]


def _kernel(layout: Layout, path: Path, team: int) -> Kernel:
    fields, loaded = layout.fields, library.load()
    assert loaded is not None
    memory = loaded.jmmse_team_memory((ctypes.c_int32 * len(fields))(*fields), len(fields), path, team)
    # Teams start `team` banks apart, so that their threads' rows fall in different ones.
    return Kernel(layout, path, team, memory + (team - memory) % min(2 * team, WARP))
