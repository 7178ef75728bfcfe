"""Checks on the arguments that describe a batch of series."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments import (
    COORDINATES,
    OBSERVATIONS,
    Paired,
    as_array,
    as_mask,
    broadcast_batches,
    check_vectors,
    indexable,
    pair_labels,
    split_mask,
)
from .._base import float_type
from .._covariance import Covariance, as_covariance
from .._gaussian import Gaussian
from .dynamics import as_transition

STEPS = "steps"


class Arguments(NamedTuple):
    """Checked, and not yet converted: that happens inside the compiled computation."""

    prior: Gaussian
    H: Any
    y: Any
    noise: Covariance
    masks: tuple[Any, ...]
    transition: Any
    process_noise: Covariance
    drift: Any

    @property
    def mask(self) -> Any:
        return functools.reduce(jnp.logical_and, self.masks) if self.masks else None

    @property
    def dtype(self) -> Any:
        return float_type(*jax.tree.leaves(self._replace(masks=())))

    @property
    def is_complex(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.complexfloating)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """Without time."""
        vectors = [a.shape[:-1] for a in (self.y, self.drift, *self.masks) if a is not None]
        matrices = (
            self.H.shape[:-2],
            self.transition.shape[:-2],
            self.noise._batch_shape,
            self.process_noise._batch_shape,
        )
        return np.broadcast_shapes(self.prior.batch_shape, *(shape[:-1] for shape in (*vectors, *matrices)))


def checked(
    prior: Any, H: Any, y: Any, noise: Any, mask: Any, transition: Any, process_noise: Any, drift: Any
) -> tuple[Arguments, Paired]:
    """The arguments, and their labels."""
    if not isinstance(prior, Gaussian):
        raise TypeError(f"prior must be a jmmse.Gaussian(mean, cov) of the first state, not {type(prior).__name__}.")
    n, has_n = prior._size, f"the prior has {prior._size} coordinates"
    matrices, H_present = split_mask(H, "H")
    m = _check_matrices("H", H, np.shape(matrices), None, prior)
    values, y_present = split_mask(y, "y")
    steps = _check_y(np.shape(values), m, indexable("H", H), indexable("y", y))
    A = as_transition(transition)
    _check_matrices("transition", transition, A.shape, n, prior)
    noise, process_noise = as_covariance(noise, "noise"), as_covariance(process_noise, "process_noise")
    noise._check_size(m, "noise", f"H has {m} rows")
    process_noise._check_size(n, "process_noise", has_n)

    # Each argument's batch axes, of which the last is time, and how many axes follow them.
    axes = {"y": (values.shape[:-1], 1), "H": (matrices.shape[:-2], 2), "transition": (A.shape[:-2], 2)}
    axes |= {
        name: (a._batch_shape, a._event_rank) for name, a in dict(noise=noise, process_noise=process_noise).items()
    }
    masks = [a for a in (y_present, None if H_present is None else H_present.all(-1)) if a is not None]
    if mask is not None:
        masks.append(observed := as_mask(mask, "y"))
        hint = _single_row_hint(indexable("mask", mask), observed.shape, m)
        check_vectors("mask", observed.shape, m, f"since H has {m} rows", hint)
        axes["mask"] = observed.shape[:-1], 1
    offsets = None if drift is None else as_array(drift, "drift")
    if offsets is not None:
        check_vectors("drift", offsets.shape, n, f"since {has_n}")
        axes["drift"] = offsets.shape[:-1], 1
    for name, (batch, event_rank) in axes.items():
        _check_time(name, batch, event_rank, steps)
    broadcast_batches(prior=prior.batch_shape, **{name: batch[:-1] for name, (batch, _) in axes.items()})

    labels = pair_labels(
        prior=(prior, COORDINATES),
        H=(H, STEPS, OBSERVATIONS, COORDINATES),
        y=(y, STEPS, OBSERVATIONS),
        noise=(noise, STEPS, OBSERVATIONS),
        mask=(mask, STEPS, OBSERVATIONS),
        transition=(transition, STEPS, COORDINATES, COORDINATES),
        process_noise=(process_noise, STEPS, COORDINATES),
        drift=(drift, STEPS, COORDINATES),
    )
    arguments = Arguments(prior, matrices, values, noise, tuple(masks), A, process_noise, offsets)
    return arguments, labels


def _check_matrices(name: str, given: Any, shape: tuple[int, ...], rows: int | None, prior: Gaussian) -> int:
    """The number of rows, which may be any but 0 if `rows` is None."""
    n = prior._size
    if len(shape) >= 2 and shape[-1] == n and shape[-2] != 0 and rows in (None, shape[-2]):
        return shape[-2]
    hint = prior._column_hint(shape[-1]) if len(shape) >= 2 else ""
    if not shape:
        hint = f" For a multiple of the identity, pass {name} * np.eye({n})."
    elif shape == (n,):
        as_row = f" For one row, pass {indexable(name, given)}[None]."
        hint = f" For a diagonal matrix, pass np.diag({name})." if rows else as_row
    elif len(shape) > 2 and shape[1] == n:
        hint = f" If its last axis is time, as in statsmodels, pass np.moveaxis({name}, -1, 0)."
    elif shape[-2:-1] == (n,) and rows is None:
        hint = hint or " Is it transposed?"
    raise ValueError(
        f"{name} must have shape (..., {rows or 'm'}, {n}), a column for each coordinate of the prior, "
        f"not {shape}.{hint}"
    )


def _check_y(shape: tuple[int, ...], m: int, H: str, y: str) -> int:
    """The number of steps. `H` and `y` are those arguments as a hint writes them."""
    if len(shape) >= 2 and shape[-1] == m:
        if shape[-2] == 0:
            raise ValueError(f"y must have at least one step, but has shape {shape}, which stands for (..., T, m).")
        return shape[-2]
    hint = _single_row_hint(y, shape, m)
    if m != 1 and shape == (m,):
        hint = f" For one step, pass {y}[None]. If H has a row for each step, pass {H}[:, None] and {y}[:, None]."
    elif m != 1 and shape[-2:] == (m, 1):
        hint = f" If H has a row for each step, pass {H}[..., None, :]."
    elif shape[-2:-1] == (m,):
        hint += " If time is its last axis, swap its last two."
    raise ValueError(f"y must have shape (..., T, {m}) for T steps, since H has {m} rows, not {shape}.{hint}")


def _single_row_hint(name: str, shape: tuple[int, ...], m: int) -> str:
    return f" With one observation at each step, pass {name}[..., None]." if m == 1 and shape else ""


def _check_time(name: str, batch: tuple[int, ...], event_rank: int, steps: int) -> None:
    if not batch or batch[-1] in (1, steps):
        return
    size = batch[-1]
    if name in ("transition", "process_noise", "drift") and size == steps - 1:
        padding = f"If it has one for each of the {size} transitions, append one more, which is never used. "
    else:
        padding = ""
    raise ValueError(
        f"The last batch axis of {name} is time, but has size {size} where y has {steps} steps. {padding}"
        f"If that axis counts series, give the array a time axis of size 1 after it, for batch axes {(*batch, 1)}: "
        f"index it with [..., None{', :' * event_rank}]."
    )
