"""The kernel on an NVIDIA GPU: which card it is for, how many threads share a problem, and the code of a call."""

import concurrent.futures
import ctypes
import hashlib
from typing import Any, NamedTuple

import jax

from . import library, nvrtc
from .layout import Layout, Path

WARP = 32
MIN_CAPABILITY = 75
# Up to this many coordinates, and while a problem fits in shared memory, a first path is compiled for the shape.
MAX_N = 32
# With more than this for each warp, too few warps share a multiprocessor to hide its waits.
ALONE_BYTES, TEAM_BYTES = 40 * 1024, 16 * 1024
# A thread that works alone holds about 2 n² numbers in its 255 registers.
MAX_ALONE_WORDS = 12 * 12
# A later path is compiled once for each size of team, so it has only this one and the warp. With this much for each
# warp, the scratch memory of driver.cc holds a thousand of them.
RETRY_TEAM, RETRY_BYTES = 4, 64 * 1024


class Architecture(NamedTuple):
    capability: int  # 90 for 9.0
    is_exact: bool  # a cubin runs only on its own major version, and PTX on any later card too

    @property
    def name(self) -> str:
        return f"{'sm' if self.is_exact else 'compute'}_{self.capability}"

    @property
    def shared_bytes(self) -> int:
        """What a block may have on every card from this capability on."""
        return (99 if self.capability >= 80 else 64) * 1024


class Kernel(NamedTuple):
    layout: Layout
    path: Path
    team: int  # threads for each problem

    @property
    def bits(self) -> int:
        return 64 if self.path.is_retry else self.layout.bits

    @property
    def team_memory(self) -> int:
        """Real numbers of workspace for each problem."""
        fields, loaded = self.layout.fields, library.load()
        assert loaded is not None
        return loaded.jmmse_team_memory((ctypes.c_int32 * len(fields))(*fields), len(fields), self.path, self.team)

    @property
    def warp_bytes(self) -> int:
        """Of shared memory in a first path, and of global memory in a later one."""
        return self.team_memory * (WARP // self.team) * self.bits // 8

    @property
    def definitions(self) -> tuple[str, ...]:
        s = self.layout
        macros: dict[str, Any] = {"BITS": self.bits, "COMPLEX": s.complex, "PATH": int(self.path), "TEAM": self.team}
        if not self.path.is_retry:
            sizes = ",".join(map(str, (s.n, s.m, s.prior_rows, s.prior_cols, s.noise_rows, s.mapped_cols)))
            flags = ",".join(str(int(flag)) for flag in (s.shared, s.bits == 32, s.input_bits == 32, s.only_evidence))
            forms, slots = f"Form({s.prior_form}),Form({s.noise_form})", sum(1 << slot for slot in s.slots)
            macros |= {
                "SHAPE": f"Shape{{{sizes},{forms},{flags},{slots},{self.team}}}",
                "TEAM_MEMORY": self.team_memory,
            }
        return tuple(f"-DJMMSE_{name}={value}" for name, value in macros.items())

    @property
    def options(self) -> tuple[str, ...]:
        # A first path has two ulp to spare for a root or a quotient, which is then one instruction.
        return self.definitions if self.path.is_retry else ("--prec-div=false", "--prec-sqrt=false", *self.definitions)


def local_capabilities() -> set[int]:
    """Those of this process's NVIDIA GPUs, whichever back end is the default."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # the program is being compiled for another machine
        return set()
    return {int(device.compute_capability.replace(".", "")) for device in devices}


def architecture(exporting: bool) -> Architecture:
    """This machine's card. PTX where the card is unknown, is one of several kinds, or is newer than NVRTC."""
    cards = set() if exporting else local_capabilities()
    capability = max(known for known in nvrtc.capabilities() if known <= min(cards, default=MIN_CAPABILITY))
    return Architecture(capability, cards == {capability})


def obstacle(exporting: bool) -> str | None:
    """Why the kernel cannot run, if it cannot."""
    if not exporting and any(card < MIN_CAPABILITY for card in local_capabilities()):
        return f"it needs a GPU of compute capability {MIN_CAPABILITY / 10} or later."
    return nvrtc.missing() if nvrtc.load() is None else None


def plan(layout: Layout, shared_bytes: int) -> list[Kernel]:
    """The kernels of a call, in order. Problems too large for a first path start on the fast path in global memory."""
    first, *later = (_with_team(layout, path) for path in layout.paths)
    if layout.n <= MAX_N and first.warp_bytes <= shared_bytes:
        return [first, *later]
    return [_with_team(layout, Path.WIDE_FAST if first.path == Path.FAST else Path.WIDE_FAST_REVERSE), later[-1]]


def attributes(layout: Layout, exporting: bool) -> dict[str, Any]:
    """What the handlers need beside the layout. The program carries its own compiled kernels."""
    card = architecture(exporting)
    kernels = plan(layout, card.shared_bytes)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        codes = [hashlib.sha256(image).digest() + image for image in pool.map(lambda k: compiled(k, card), kernels)]
    launches = [(int(k.path), k.team, len(code)) for k, code in zip(kernels, codes, strict=True)]
    return {"launches": sum(launches, ()), "code": b"".join(codes)}


def compiled(kernel: Kernel, card: Architecture) -> bytes:
    return nvrtc.image(card.name, kernel.options)


def _with_team(layout: Layout, path: Path) -> Kernel:
    """The smallest team that leaves enough warps at work."""
    words = layout.n**2 * (1 + layout.complex) * layout.bits // 32
    limits = {RETRY_TEAM: RETRY_BYTES} if path.is_retry else dict.fromkeys((2, 4, 8, 16), TEAM_BYTES)
    if path == Path.FAST and words <= MAX_ALONE_WORDS:
        limits = {1: ALONE_BYTES} | limits
    fitting = (team for team, limit in limits.items() if Kernel(layout, path, team).warp_bytes <= limit)
    return Kernel(layout, path, next(fitting, WARP))
