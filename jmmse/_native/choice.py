"""Whether a kernel can run, whether it is the default, and the fallback to plain JAX."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax

from .._base import Results, Target, batch_of
from . import cuda, library
from .self_check import KernelFault

MAX_BATCH_AXES = 8

# The platforms whose kernels this process has given up as a default. One build that fails discredits them all.
_given_up: set[str | None] = set()


def default_implementation() -> str:
    """What ``implementation=None`` picks on the default device for ordinary problems.

    Returns:
        ``"native"`` on a CPU or an NVIDIA GPU, unless the kernel was not built, cannot be compiled for that GPU, or
        has failed its check there. Otherwise ``"xla"``.

    >>> jmmse.default_implementation() in ("native", "xla")
    True
    """
    platform = "cuda" if jax.local_devices()[0] in cuda.cards() else jax.default_backend()
    return "xla" if platform in _given_up or _obstacle_of_platform(platform, exporting=False) else "native"


def takes(
    implementation: str | None, target: Target, arrays: Iterable[Any], passed_limit: Callable[[], str | None]
) -> bool:
    """Whether to give these arrays to a kernel. Raises if that was asked for and cannot run.

    `passed_limit` names the limit that their sizes pass, if any. It is asked only about concrete sizes.
    """
    if implementation == "native":
        obstacle = _obstacle_of_platform(target.platform, target.exporting) or _obstacle_of_shapes(arrays, target)
        if obstacle := obstacle or passed_limit():
            raise ValueError(f'implementation="native" cannot run: {obstacle} Use "xla", or None to choose.')
        return True
    if implementation == "xla" or target.exporting or target.platform not in {"cpu", "cuda"} - _given_up:
        return False
    if obstacle := _obstacle_of_platform(target.platform, exporting=False):
        _give_up(target.platform, obstacle)
    return not (obstacle or _obstacle_of_shapes(arrays, target) or passed_limit())


def with_fallback(lower: Callable[[Target], Results], target: Target, implementation: str | None) -> Results:
    """`lower(target)`, which checks each GPU kernel that it takes by default. If one fails, it is lowered without."""
    try:
        return lower(dataclasses.replace(target, checks_kernels=implementation != "native"))
    except KernelFault as fault:
        _give_up(target.platform, str(fault))
    return lower(target)


def _give_up(platform: str | None, reason: str) -> None:
    if platform not in _given_up:
        _given_up.add(platform)
        warnings.warn(f"jmmse runs on plain JAX, which is many times slower than its kernel: {reason}", stacklevel=2)


def _obstacle_of_platform(platform: str | None, exporting: bool) -> str | None:
    if platform not in ("cpu", "cuda"):
        return "there is a kernel for CPUs and NVIDIA GPUs only."
    return library.obstacle() or (cuda.obstacle(exporting) if platform == "cuda" else None)


def _obstacle_of_shapes(arrays: Iterable[Any], target: Target) -> str | None:
    arrays = list(arrays)
    if any(jax.export.is_symbolic_dim(size) for a in arrays for size in a.shape):
        return "it needs concrete shapes."
    if sum((k > 1) + (size != k) for size, k in zip(batch_of(arrays), target.parts, strict=True)) > MAX_BATCH_AXES:
        return f"it takes up to {MAX_BATCH_AXES} batch axes, and one that may be sharded counts as two."
    return None
