"""A GPU's kernel is compiled on the user's machine, so before it serves as a default it must agree with the CPU's."""

import concurrent.futures
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base import call_in_parts, jit
from . import cuda, library, probes
from .layout import Layout

# The two round differently, by up to this share of a result's largest entry, or of 1.
SINGLE_TOLERANCE, DOUBLE_TOLERANCE = 1e-3, 1e-7

Arrays = dict[str, np.ndarray]


class KernelFault(Exception):
    """A GPU's kernel could not be built or run, or was wrong."""


class Event(NamedTuple):
    """One problem's part of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype


def require(layout: Layout, args: Sequence[Any], results: Sequence[Any], reused: int) -> None:
    """Raises `KernelFault` unless the kernels of this call can be built, and are right on each kind of card here."""
    events = [Event(a.shape[-2:], a.dtype) for a in (*args, *results)]
    if layout.is_series:  # a build serves every length
        layout = layout._replace(steps=probes.STEPS)
        events = [
            event._replace(shape=(probes.STEPS, event.shape[1])) if slot in layout.varying else event
            for slot, event in zip(layout.slots, events, strict=True)
        ]
    # Another thread is outside the trace, the mesh and whatever else the caller has entered.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        fault = pool.submit(_fault, layout, tuple(events), len(args), reused).result()
    if fault:
        raise KernelFault(f"on this GPU the kernel for n = {layout.n} and m = {layout.m} {fault}")


@functools.cache
def _fault(layout: Layout, events: tuple[Event, ...], arg_count: int, reused: int) -> str | None:
    try:
        attributes = cuda.attributes(layout, exporting=False)
    except RuntimeError as error:
        return f"could not be compiled: {error}"
    named = list(zip(layout.slots, events, strict=True))
    for card in {card.device_kind: card for card in cuda.cards()}.values():
        args, blank = _problems(layout, dict(named[:arg_count]), dict(named[arg_count:]))
        try:
            found = _on_card(card, layout, args, blank, reused=reused, **attributes)
        except jax.errors.JaxRuntimeError as error:
            return f"could not be loaded or run: {error}"
        if slot := _disagreement(layout, args, found, _on_cpu(layout, args, blank, reused)):
            return f"disagrees with the CPU's in {slot}."
    return None


def _problems(layout: Layout, given: dict[str, Event], wanted: dict[str, Event]) -> tuple[Arrays, Arrays]:
    """The arguments, and zeros for the results."""
    teams = cuda.WARP // cuda.plan(layout, cuda.architecture(exporting=False).shared_bytes)[0].layout.team
    models = teams + probes.KINDS  # a full warp, and one that is not
    args = probes.draw(layout, given, models)
    if layout.is_reverse and not layout.is_series:  # which is also given some results of the solve
        of_solve = {slot: a for slot, a in args.items() if slot in ("status", "posterior_factor")}
        inputs = {slot: a for slot, a in args.items() if slot not in of_solve and not slot.endswith("_bar")}
        args |= _on_cpu(layout._replace(slots=(*inputs, *of_solve)), inputs, of_solve, reused=0)
    return args, {slot: np.zeros(probes.batch(layout, slot, models) + e.shape, e.dtype) for slot, e in wanted.items()}


def _on_cpu(layout: Layout, args: Arrays, blank: Arrays, reused: int) -> Arrays:
    inputs = [a.copy() for a in args.values()]
    results = inputs[:reused] + [a.copy() for a in blank.values()][reused:]
    library.run_on_cpu(layout, inputs + results)
    return dict(zip(blank, results, strict=True))


def _on_card(card: Any, layout: Layout, args: Arrays, blank: Arrays, **attributes: Any) -> Arrays:
    types = [(a.shape, a.dtype) for a in blank.values()]
    run = jit(lambda *arrays: call_in_parts("jmmse_cuda", arrays, types, 0, fields=layout.fields, **attributes))
    with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):
        return dict(zip(blank, jax.device_get(run(*jax.device_put(list(args.values()), card))), strict=True))


def _disagreement(layout: Layout, args: Arrays, found: Arrays, expected: Arrays) -> str | None:
    """The first result that differs. Those of a problem that fails do not count, but for its status."""
    # The reverse status of a solve only records which path took a problem, and that may differ.
    verdict = "reverse_status" if layout.is_series and layout.is_reverse else "status"
    if verdict in found and not np.array_equal(found[verdict], expected[verdict]):
        return "the status"
    is_ok = (args | expected)[verdict] == 0
    tolerance = SINGLE_TOLERANCE if layout.given_single else DOUBLE_TOLERANCE
    for slot, right in expected.items():
        size = np.nan_to_num(abs(right), posinf=0).max((-2, -1), keepdims=True, initial=1)
        agrees = np.isclose(found[slot], right, rtol=0, atol=tolerance * size, equal_nan=True)
        if slot != "reverse_status" and not (agrees | ~is_ok).all():
            return slot
    return None
