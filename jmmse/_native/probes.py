"""Seeded problems of any shape, for the check of a kernel. Each has a well-conditioned answer, or plainly none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base import Form, Pending
from .layout import Layout

# The first models are each hard in one way, where their forms allow it. The others are ordinary.
VAGUE, FLAT, PRECISE, EXACT, INVALID, SETTLED = range(KINDS := 6)
HARDNESS = 1e4
BEYOND_FAST_SERIES = 1e7  # more on a vague standard deviation: a series stays in float32 for any that its range holds
REPEATS = 3  # problems for each model, if models are shared
STEPS = 19  # more than one block, and no whole number of them

OF_MODEL = frozenset(
    {"prior", "flat", "H", "noise", "mask", "map", "added", "transition", "process"}
    | {
        "posterior_factor",
        "cov",
        "var",
        "log_scale",
        "reading_cov",
        "reading_var",
        "innovation_var",
        "gain",
        "precision",
    }
)


def batch(layout: Layout, slot: str, models: int) -> tuple[int, int]:
    return models, REPEATS if layout.shared and slot not in OF_MODEL else 1


def draw(layout: Layout, events: Mapping[str, Any], models: int) -> dict[str, np.ndarray]:
    """An array for each slot, whose last two axes and type are those of its entry in `events`."""
    rng, arrays = np.random.default_rng(0), {}
    for slot, (event, dtype) in events.items():
        leading = batch(layout, slot, models)
        # A series holds each step's matrix as one row.
        rows = layout.m if slot in ("H", "y", "noise", "mask") else layout.n
        is_matrix = layout.is_series and not slot.endswith("_bar")
        shape = (*leading, event[0], rows, event[1] // rows) if is_matrix else (*leading, *event)
        a = _harden(layout, slot, _ordinary(layout, slot, shape, dtype, rng))
        arrays[slot] = np.ascontiguousarray(a.reshape(leading + event), dtype)
    return arrays


def _ordinary(
    layout: Layout, slot: str, shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator
) -> np.ndarray:
    if slot == "mask":
        return rng.random(shape) < 0.9
    if layout.is_series and slot in ("flat", "added"):
        return np.zeros(shape)
    if slot.endswith("status"):
        return np.full(shape, Pending.MODEL)
    a: Any = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
    form = _form(layout, slot)
    if form == Form.DIAGONAL:
        return rng.uniform(0.5, 2, shape)
    if form is None and slot not in ("H", "map", "added", "transition"):
        return a
    a /= np.sqrt(max(shape[-1], 1))
    if slot == "H":
        return a
    near_identity = np.eye(shape[-2], shape[-1]) + a / 5
    if slot == "transition":
        return 0.6 * near_identity
    return near_identity @ near_identity.conj().mT if form == Form.DENSE else near_identity


def _form(layout: Layout, slot: str) -> Form | None:
    """In which a covariance is given."""
    if layout.is_series and slot in ("prior", "process"):
        return Form.DIAGONAL if slot == "process" and layout.process_form == Form.DIAGONAL else Form.FACTOR
    return {"prior": layout.prior_form, "noise": layout.noise_form}.get(slot)


def _harden(layout: Layout, slot: str, a: np.ndarray) -> np.ndarray:
    form = _form(layout, slot)
    if not a.size:
        return a
    if slot == "prior":
        a[VAGUE] *= HARDNESS if form in (Form.DIAGONAL, Form.DENSE) else HARDNESS**0.5
        if layout.is_series:
            a[VAGUE] *= BEYOND_FAST_SERIES
            a[FLAT, ..., 0, :] = np.eye(1, a.shape[-1])
        elif form != Form.FACTOR:
            a[FLAT, ..., 0, 0] = np.inf
    elif slot == "flat":
        a[FLAT, ..., 0, 0] = 1
    elif slot == "noise" and form == Form.DIAGONAL:
        a[PRECISE, ..., 0, 0], a[EXACT, ..., 0, 0] = 1 / HARDNESS, 0
    elif slot == "noise":
        a[PRECISE] /= HARDNESS**0.5  # every row at once, so less
    elif slot == "y":
        a[INVALID] = np.nan
    elif slot == "earlier_status":
        a[SETTLED] = 0
    return a
