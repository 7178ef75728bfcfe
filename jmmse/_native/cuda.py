"""The kernels on an NVIDIA GPU: which card they are for, where each keeps its workspace, and the code of a call."""

import concurrent.futures
import hashlib
import pathlib
from typing import Any, NamedTuple

import jax

from . import library, nvrtc
from .layout import Layout, Path

WARP = 32
MIN_CAPABILITY = 75

# The solve. Up to this many coordinates, and while a problem fits in shared memory, a first path is compiled for the
# shape.
MAX_N = 32
# With more than this for each warp, too few warps share a multiprocessor to hide its waits.
ALONE_BYTES, TEAM_BYTES = 40 * 1024, 16 * 1024
# A thread that works alone holds about 2 n² numbers in its 255 registers.
MAX_ALONE_WORDS = 12 * 12
# A retry is compiled once for each size of team, so it has only this one and the warp. With this much for each warp,
# the scratch memory of driver.cc holds a thousand of them.
RETRY_TEAM, RETRY_BYTES = 4, 64 * 1024

# Series. A workspace of up to this size is the thread's own. The driver sets that much aside for every thread that the
# card could hold, outside JAX's share of the memory: about 2 GB of an H100's 80.
LOCAL_BYTES = 8 * 1024
# The matrices of more states do not fit in registers.
MAX_UNROLLED_STATES = 6
# On the way back a longer block needs fewer checkpoints. Otherwise a block of one step stays in registers.
BLOCKS_GOING_BACK = (8, 4, 2, 1)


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
    layout: Layout  # with this kernel's own team and block
    path: Path

    @property
    def source(self) -> pathlib.Path:
        return nvrtc.KERNELS / ("series/cuda/kernels.cu" if self.layout.is_series else "cuda/kernels.cu")

    @property
    def bits(self) -> int:
        return 32 if self.layout.stored_single and not self.path.is_retry else 64

    @property
    def workspace(self) -> int:
        """Real numbers for each problem, without the checkpoints of a series."""
        reals, team = library.gpu_workspace(self.layout._replace(steps=0), self.path), self.layout.team
        # Teams start `team` banks of shared memory apart, so that their threads' rows fall in different ones.
        return reals if self.layout.is_series else reals + (team - reals) % min(2 * team, WARP)

    @property
    def is_local(self) -> bool:
        """Whether that is in shared memory or, for a series, the thread's own. Otherwise it is in global memory."""
        return self.workspace * self.bits // 8 <= LOCAL_BYTES if self.layout.is_series else not self.path.is_retry

    @property
    def team_bytes(self) -> int:
        """For each problem: of shared memory in a first path of the solve, and otherwise of global memory."""
        if not self.layout.is_series:
            return self.workspace * self.bits // 8
        local = self.workspace if self.is_local else 0
        return (library.gpu_workspace(self.layout, self.path) - local) * self.bits // 8

    @property
    def warp_bytes(self) -> int:
        return self.team_bytes * (WARP // self.layout.team)

    @property
    def definitions(self) -> tuple[str, ...]:
        s = self.layout
        macros: dict[str, Any] = {
            "BITS": self.bits,
            "COMPLEX": int(s.is_complex),
            "PATH": int(self.path),
            "TEAM": s.team,
        }
        if self.is_local or s.is_series:  # a retry of the solve serves every shape
            macros["SHAPE"] = s._replace(steps=0).initializer
        if s.is_series:
            macros["ROLLED"] = int(s.n > MAX_UNROLLED_STATES)
        if self.is_local:
            macros["WORKSPACE"] = self.workspace
        return tuple(f"-DJMMSE_{name}={value}" for name, value in macros.items())

    @property
    def options(self) -> tuple[str, ...]:
        # A first path has two ulp to spare for a root or a quotient in float32, which is then one instruction.
        return self.definitions if self.path.is_retry else ("--prec-div=false", "--prec-sqrt=false", *self.definitions)


def cards() -> list[Any]:
    """This process's NVIDIA GPUs, whichever back end is the default."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # the program is being compiled for another machine
        return []


def local_capabilities() -> set[int]:
    return {int(card.compute_capability.replace(".", "")) for card in cards()}


def architecture(exporting: bool) -> Architecture:
    """This machine's card. PTX where the card is unknown, is one of several kinds, or is newer than NVRTC."""
    present = set() if exporting else local_capabilities()
    capability = max(known for known in nvrtc.capabilities() if known <= min(present, default=MIN_CAPABILITY))
    return Architecture(capability, present == {capability})


def obstacle(exporting: bool) -> str | None:
    """Why the kernels cannot run, if they cannot."""
    if not exporting and any(card < MIN_CAPABILITY for card in local_capabilities()):
        return f"it needs a GPU of compute capability {MIN_CAPABILITY / 10} or later."
    return nvrtc.missing() if nvrtc.load() is None else None


def plan(layout: Layout, shared_bytes: int) -> list[Kernel]:
    """The kernels of a call, in order. Problems too large for a first path start on the fast path in global memory."""
    if layout.is_series:
        return [_for_series(layout, path) for path in (Path.SERIES, Path.WIDE_SERIES)[: 1 + layout.stored_single]]
    paths = (Path.FAST, Path.WIDE_FAST, Path.CAREFUL)
    if layout.is_reverse:
        paths = (Path.FAST_REVERSE, Path.WIDE_FAST_REVERSE, Path.CAREFUL_REVERSE)
    first, wide, careful = (_for_solve(layout, path) for path in paths)
    if layout.n > MAX_N or first.warp_bytes > shared_bytes or "earlier_status" in layout.slots:
        return [wide, careful]
    return [first, wide, careful] if layout.stored_single else [first, careful]


def has_first_path(layout: Layout) -> bool:
    """Whether a solve starts in its own precision, in registers and shared memory."""
    return not plan(layout, architecture(exporting=False).shared_bytes)[0].path.is_retry


def attributes(layout: Layout, exporting: bool) -> dict[str, Any]:
    """What the handlers need beside the layout. The program carries its own compiled kernels."""
    card = architecture(exporting)
    kernels = plan(layout, card.shared_bytes)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        codes = [hashlib.sha256(image).digest() + image for image in pool.map(lambda k: compiled(k, card), kernels)]
    launches = [(int(k.path), k.layout.team, k.team_bytes, len(code)) for k, code in zip(kernels, codes, strict=True)]
    return {"launches": sum(launches, ()), "code": b"".join(codes)}


def compiled(kernel: Kernel, card: Architecture) -> bytes:
    return nvrtc.image(kernel.source, card.name, kernel.options)


def _for_solve(layout: Layout, path: Path) -> Kernel:
    """With the smallest team that leaves enough warps at work."""

    def with_team(team: int) -> Kernel:
        return Kernel(layout._replace(team=team), path)

    words = layout.n**2 * (1 + layout.is_complex) * (1 if layout.stored_single else 2)
    limits = {RETRY_TEAM: RETRY_BYTES} if path.is_retry else dict.fromkeys((2, 4, 8, 16), TEAM_BYTES)
    if path == Path.FAST and words <= MAX_ALONE_WORDS:
        limits = {1: ALONE_BYTES} | limits
    return with_team(next((team for team, limit in limits.items() if with_team(team).warp_bytes <= limit), WARP))


def _for_series(layout: Layout, path: Path) -> Kernel:
    """With the longest block whose workspace is the thread's own, or else with the longest."""
    blocks = BLOCKS_GOING_BACK if layout.smooth or layout.is_reverse else (1,)
    kernels = [Kernel(layout._replace(block=block), path) for block in blocks]
    return next((kernel for kernel in kernels if kernel.is_local), kernels[0])
