"""Checks on the arguments that describe y = Hθ + w, shared by every operation that takes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arguments import (
    COORDINATES,
    OBSERVATIONS,
    Paired,
    as_mask,
    broadcast_batches,
    check_vectors,
    column_hint,
    indexable,
    pair_labels,
    split_mask,
)
from ._base import Pytree, float_type
from ._covariance import Covariance, as_covariance
from ._gaussian import Gaussian
from ._solver import Form, Problem

NO_DATA = object()


class Observations(NamedTuple):
    """Checked arguments, not yet converted: that happens inside the compiled computation."""

    H: Any  # (..., m, n)
    y: Any  # (..., m)
    noise: Covariance
    masks: tuple[Any, ...]  # each (..., m)
    labels: Paired = Paired()  # no part of the pytree, so that the compiled computation never sees them

    @property
    def mask(self) -> Array | None:
        """Where every mask is true."""
        mask = None
        for other in self.masks:
            mask = other if mask is None else mask & other
        return mask

    def problem(self, prior: Gaussian) -> Problem:
        """The batch as the solver takes it."""
        dtype = float_type(self.H, self.y, *jax.tree.leaves((prior, self.noise)))
        if self.noise._form in (Form.DIAGONAL, Form.DENSE):
            noise, form = self.noise._operands(dtype)[0], self.noise._form
        else:
            noise, form = jax.tree.map(lambda a: a.astype(dtype), self.noise)._matrix(self.H.shape[-2]), Form.DENSE
        H, y = jnp.asarray(self.H, dtype), jnp.asarray(self.y, dtype)[..., None]
        mask = self.mask
        return prior._problem(H, y, noise, form, None if mask is None else mask[..., None])

    def problem_with_factor(self, prior: Gaussian) -> Problem:
        """The same, keeping a `Factor` noise beside its matrix, for operations that leave the noise to the solver."""
        p = self.problem(prior)
        return p.replace(noise_factor=self.noise._operands(p.H.dtype)[0]) if self.noise._form == Form.FACTOR else p


jax.tree_util.register_pytree_node(
    Observations, lambda data: (data[:-1], None), lambda _, children: Observations(*children)
)


def observations(
    n: int, prior_batch: tuple[int, ...], H: Any, y: Any, noise: Any, mask: Any, prior: Pytree | None = None
) -> Observations:
    """Check shapes and types against a prior of n coordinates, and labels against each other and those of `prior`.

    For a model with no data yet, y is `NO_DATA`.
    """
    matrices, H_present = split_mask(H, "H")
    shape = np.shape(matrices)
    if len(shape) < 2 or shape[-1] != n:
        raise ValueError(
            f"H must have shape (..., m, {n}), a column for each coordinate of the prior, not {shape}."
            + _hint_for_H(indexable("H", H), shape, (*prior_batch, n))
        )
    y = np.zeros(shape[-2], bool) if y is NO_DATA else y
    data = check_data(matrices, y, noise, mask, "y", f"H has {shape[-2]} rows", {"prior": prior_batch, "H": shape[:-2]})
    labels = pair_labels(
        prior=(prior, COORDINATES),
        H=(H, OBSERVATIONS, COORDINATES),
        y=(y, OBSERVATIONS),
        noise=(data.noise, OBSERVATIONS),
        mask=(mask, OBSERVATIONS),
    )
    masks = data.masks if H_present is None else (*data.masks, H_present.all(-1))
    return data._replace(masks=masks, labels=labels)


def count_columns(H: Any) -> int:
    """n, for an operation that has no prior to take it from."""
    shape = np.shape(split_mask(H, "H")[0])
    if len(shape) < 2 or shape[-1] == 0:
        hint = f"For one regressor pass {indexable('H', H)}[:, None]."
        raise ValueError(f"H must have shape (..., m, n) with n ≥ 1, not {shape}. {hint}")
    return shape[-1]


def check_data(
    H: Any, y: Any, noise: Any, mask: Any, name: str, counted: str, batches: dict[str, tuple[int, ...]]
) -> Observations:
    """Check the shapes of what goes with the rows of H, which `counted` describes. The caller knows y as `name`."""
    m = np.shape(H)[-2]
    y, y_present = split_mask(y, name)
    check_vectors(name, np.shape(y), m, f"since {counted}")
    noise = as_covariance(noise, "noise")
    noise._check_size(m, "noise", counted)
    masks = [] if y_present is None else [y_present]
    batches = batches | {name: y.shape[:-1], "noise": noise._batch_shape}
    if mask is not None:
        mask = as_mask(mask, name)
        check_vectors("mask", mask.shape, m, f"since {counted}")
        masks.append(mask)
        batches["mask"] = mask.shape[:-1]
    broadcast_batches(**batches)
    return Observations(H, y, noise, tuple(masks))


def _hint_for_H(H: str, shape: tuple[int, ...], mean_shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return f" For one regressor pass {H}[:, None], for one observation {H}[None]."
    if shape and (hint := column_hint("The prior's mean", mean_shape, shape[-1])):
        return hint
    return " Is it transposed?" if shape[-2:-1] == mean_shape[-1:] else ""
