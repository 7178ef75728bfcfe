"""Arrays, labels, indices and shapes as users give them."""

from .arrays import as_array, split_mask
from .indices import as_indices, check_index, selection, take
from .labels import check_labels, is_pandas
from .shapes import as_shape, broadcast_batches, check_implementation

__all__ = [
    "as_array",
    "as_indices",
    "as_shape",
    "broadcast_batches",
    "check_implementation",
    "check_index",
    "check_labels",
    "is_pandas",
    "selection",
    "split_mask",
    "take",
]
