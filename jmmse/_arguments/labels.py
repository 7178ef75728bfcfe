"""The labels of pandas, polars and xarray arguments. Entries pair up by position, so paired axes must agree.

Labels are compared in Python, before anything is compiled. A value keeps them in ``_labels``, with an entry for each
of its last axes: a pandas index, a list, or None.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._base import Labels, Pytree, is_traced

# What an axis may count, in the words of the error. Any axis before these counts problems.
OBSERVATIONS, COORDINATES, COMPONENTS = "observations", "coordinates", "components"


class Paired:
    """The labels that a call's arguments agree on."""

    def __init__(self) -> None:
        # By what the axis counts, or by its place from the end of the batch: who gave the labels, and the labels.
        self._axes: dict[str | int, tuple[str, Any]] = {}

    def of(self, *counted: str) -> Labels:
        """The labels of a result that has the batch's axes, and then axes that count these."""
        if not self._axes:
            return ()
        first = min((key for key in self._axes if isinstance(key, int)), default=0)
        return tuple(self._axes[key][1] if key in self._axes else None for key in (*range(first, 0), *counted))

    def _add(self, name: str, labels: Labels, counted: list[str]) -> None:
        keys: list[Any] = [*range(-len(labels), 0), *counted]
        for key, axis in zip(keys[-len(labels) :], labels, strict=True):
            if axis is None or (isinstance(key, int) and len(axis) == 1):  # a batch axis of size 1 broadcasts
                continue
            owner, known = self._axes.setdefault(key, (name, axis))
            if axis is known or _says_nothing(axis, known):
                continue
            if _says_nothing(known, axis):
                self._axes[key] = name, axis
            elif not _are_equal(known, axis):
                raise _mismatch(owner, known, name, axis, key if isinstance(key, str) else "problems")


def pair_labels(**arguments: tuple[Any, *tuple[str, ...]]) -> Paired:
    """Raise unless the axes that count the same thing have the same labels. Check the shapes first.

    Each argument is a value, and what its last axes count: ``H=(H, OBSERVATIONS, COORDINATES)``.
    """
    paired = Paired()
    for argument, (value, *counted) in arguments.items():
        for name, labels in _labelled_parts(argument.replace("the_", "The "), value):
            paired._add(name, labels, counted)
    return paired


def labels_at(labels: Labels, index: Any) -> Labels:
    """`labels` with only the entries at `index` along the last axis."""
    if not labels or labels[-1] is None:
        return labels
    known = not is_traced(index) and not _is_default(labels[-1])
    return *labels[:-1], [labels[-1][i] for i in index] if known else None


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _labelled_parts(name: str, value: Any) -> Iterator[tuple[str, Labels]]:
    if not isinstance(value, (list, tuple)):
        if labels := _labels_of(value):
            yield name, labels
    elif value and not np.isscalar(value[0]):  # the items of a list are stacked, so their axes are paired too
        for i, item in enumerate(value):
            yield from _labelled_parts(f"{name}[{i}]", item)


def _labels_of(value: Any) -> Labels:
    if isinstance(value, Pytree):
        return value._labels
    if isinstance(value, (np.ndarray, jax.Array)):
        return ()
    if is_pandas(value):
        return tuple(axis if hasattr(axis, "equals") else None for axis in value.axes)  # Dask's rows are not known yet
    if hasattr(value, "indexes") and hasattr(value, "dims"):  # xarray
        return tuple(value.indexes.get(dim) for dim in value.dims)
    if hasattr(value, "columns") and hasattr(value, "dtypes"):  # polars
        return None, list(value.columns)
    return ()


def _says_nothing(axis: Any, other: Any) -> bool:
    """pandas numbers an axis from 0 if it is given no labels. That can only disagree with other integers."""
    return not _are_integers(other) and _is_default(axis)


def _are_integers(axis: Any) -> bool:
    return len(axis) == 0 or isinstance(axis[0], (int, np.integer))


def _is_default(axis: Any) -> bool:
    return _are_integers(axis) and np.array_equal(axis, np.arange(len(axis)))


def _are_equal(a: Any, b: Any) -> bool:
    return (hasattr(a, "equals") and a.equals(b)) or list(a) == list(b)  # the first is quick, but minds the types


def _mismatch(name: str, axis: Any, other_name: str, other: Any, counted: str) -> ValueError:
    both = f"The rows and the columns of {name}" if name == other_name else f"{name} and {other_name}"
    how = "the same labels in different orders" if set(axis) == set(other) else "different labels"
    i, label, other_label = next((i, a, b) for i, (a, b) in enumerate(zip(axis, other, strict=True)) if a != b)
    return ValueError(
        f"{both} have {how} for the {counted}: at position {i}, {label!r} and {other_label!r}. jmmse pairs entries "
        "by position. Reindex one like the other or, if the positions are right, drop its labels with .to_numpy()."
    )
