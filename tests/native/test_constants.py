"""Python and C++ each write down the thresholds, the enumerations and the fields of a call. They must agree."""

import re

import pytest

from jmmse._base import Form, Pending
from jmmse._native.layout import SLOTS, Layout, Path
from jmmse._native.nvrtc import KERNELS
from jmmse._series.plain import means
from jmmse._series.plain import thresholds as series_thresholds
from jmmse._solver import Status, thresholds

SHAPE_H = re.sub(r"//.*", "", (KERNELS / "shape.h").read_text())


def key(name):
    """The same for MAX_SD_CHANGE and for MaxSdChange."""
    return name.replace("_", "").lower()


def enumeration(name):
    entries = re.findall(
        r"k(\w+)(?: = (-?\d+))?", re.search(rf"enum {name} (?:: int )?{{(.*?)}}", SHAPE_H, re.DOTALL)[1]
    )
    return {key(entry): int(value or position) for position, (entry, value) in enumerate(entries)}


@pytest.mark.parametrize(
    "name, values",
    [
        ("Status", {a.name: a for a in Status}),
        ("Form", {a.name: a for a in Form}),
        ("Pending", {f"pending_{a.name}": a for a in Pending}),
        ("Path", {f"{a.name}_path": a for a in Path}),
        ("Slot", {name: i for i, name in enumerate([*SLOTS, "slots"])}),
    ],
)
def test_an_enumeration(name, values):
    assert enumeration(name) == {key(entry): value for entry, value in values.items()}


def test_the_fields_of_a_shape():
    members = re.search(r"struct Shape {(.*?)JMMSE_INLINE", SHAPE_H, re.DOTALL)[1]
    assert tuple(re.findall(r"(\w+)[,;]", members)) == Layout._fields


@pytest.mark.parametrize("header, module", [("algorithm", thresholds), ("series", series_thresholds)])
def test_the_thresholds(header, module):
    native = re.findall(r"constexpr Float k(\w+) = (.*);", (KERNELS / header / "thresholds.h").read_text())
    plain = {key(name): value for name, value in vars(module).items() if name.isupper()}
    assert {key(name): float(value) for name, value in native} == plain


def test_the_multiplier_that_draws_the_signs_of_a_probe():
    assert (
        int(re.search(r"kGoldenRatio = (\w+);", (KERNELS / "series/means.h").read_text())[1], 16) == means.GOLDEN_RATIO
    )
