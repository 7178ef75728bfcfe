"""Arrays, labels, indices and shapes as users give them."""

from .arrays import as_array, as_mask, split_mask
from .containers import check_no_units
from .indices import as_indices, check_index, selection, take
from .labels import COMPONENTS, COORDINATES, OBSERVATIONS, Paired, is_pandas, labels_at, pair_labels
from .precision import cast
from .shapes import as_shape, broadcast_batches, check_implementation, check_vectors, column_hint, indexable

__all__ = [
    "COMPONENTS",
    "COORDINATES",
    "OBSERVATIONS",
    "Paired",
    "as_array",
    "as_indices",
    "as_mask",
    "as_shape",
    "broadcast_batches",
    "cast",
    "check_implementation",
    "check_index",
    "check_no_units",
    "check_vectors",
    "column_hint",
    "indexable",
    "is_pandas",
    "labels_at",
    "pair_labels",
    "selection",
    "split_mask",
    "take",
]
