"""The labels of pandas arguments."""

import itertools
from typing import Any


def check_labels(**arguments: Any) -> None:
    """Raise if two pandas arguments have the same labels in different orders: entries pair up by position."""
    axes = [(name, axis) for name, value in arguments.items() if is_pandas(value) for axis in value.axes]
    for (name, axis), (other_name, other) in itertools.combinations(axes, 2):
        if name != other_name and len(axis) == len(other) and not axis.equals(other) and set(axis) == set(other):
            raise ValueError(
                f"{name} and {other_name} have the same labels in different orders, and jmmse pairs entries by "
                "position. Reindex one like the other or, if the positions are right, pass it with .to_numpy()."
            )


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")
