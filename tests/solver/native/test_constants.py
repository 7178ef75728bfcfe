"""Python and C++ each write down the thresholds, the enumerations and the fields of a call. They must agree."""

import re

import pytest

from jmmse._solver import Form, Status
from jmmse._solver.native.layout import SLOTS, Layout, Path
from jmmse._solver.native.nvrtc import KERNELS
from jmmse._solver.plain import thresholds
from jmmse._solver.problem import Pending


def key(name):
    """The same for MAX_SD_CHANGE and for MaxSdChange."""
    return name.replace("_", "").lower()


def enumeration(name):
    text = re.sub(r"//.*", "", (KERNELS / "job.h").read_text() + (KERNELS / "call.h").read_text())
    entries = re.findall(r"k(\w+)(?: = (-?\d+))?", re.search(rf"enum {name} {{(.*?)}}", text, re.DOTALL)[1])
    return {key(entry): int(value or position) for position, (entry, value) in enumerate(entries)}


@pytest.mark.parametrize(
    "name, values",
    [
        ("Status", {a.name: a for a in Status}),
        ("Form", {a.name: a for a in Form}),
        ("Pending", {f"pending_{a.name}": a for a in Pending}),
        ("Path", {f"{a.name}_path": a for a in Path}),
        ("Slot", {name: i for i, name in enumerate([*SLOTS, "slots"])}),
        ("Field", {name: i for i, name in enumerate([*Layout._fields[:-1], "fields"])}),
    ],
)
def test_an_enumeration(name, values):
    assert enumeration(name) == {key(entry): value for entry, value in values.items()}


def test_the_thresholds():
    native = re.findall(r"constexpr Float k(\w+) = (.*);", (KERNELS / "algorithm/thresholds.h").read_text())
    plain = {key(name): value for name, value in vars(thresholds).items() if name.isupper()}
    assert {key(name): float(value) for name, value in native} == plain
