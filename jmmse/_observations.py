"""Checks on the arguments that describe y = Hθ + w, shared by every operation that takes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arguments import broadcast_batches, check_labels, split_mask
from ._base import float_type
from ._covariance import Covariance, Factor, as_covariance
from ._gaussian import Gaussian
from ._solver import Form, Problem


class Observations(NamedTuple):
    """Checked arguments, not yet converted: that happens inside the compiled computation."""

    H: Any  # (..., m, n)
    y: Any  # (..., m)
    noise: Covariance
    masks: tuple[Any, ...]  # each (..., m)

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
        noise, form = self.noise._operands(dtype)[0], self.noise._form
        if isinstance(self.noise, Factor):
            noise, form = Factor(noise)._matrix(self.H.shape[-2]), Form.DENSE
        H, y = jnp.asarray(self.H, dtype), jnp.asarray(self.y, dtype)[..., None]
        mask = self.mask
        return prior._problem(H, y, noise, form, None if mask is None else mask[..., None])


def observations(n: int, prior_batch: tuple[int, ...], H: Any, y: Any, noise: Any, mask: Any) -> Observations:
    """Check shapes and types against a prior of n coordinates."""
    check_labels(H=H, y=y, noise=noise, mask=mask)
    H, H_present = split_mask(H, "H")
    H_shape = np.shape(H)
    if len(H_shape) < 2 or H_shape[-1] != n:
        hint = " Is it transposed?" if H_shape[-2:-1] == (n,) else ""
        hint = " For one regressor pass H[:, None], for one observation H[None]." if len(H_shape) == 1 else hint
        raise ValueError(
            f"H must have shape (..., m, {n}), a column for each coordinate of the prior, not {H_shape}.{hint}"
        )
    batches = {"prior": prior_batch, "H": H_shape[:-2]}
    seen = check_data(H, y, noise, mask, "y", f"H has {H_shape[-2]} rows", batches)
    return seen if H_present is None else seen._replace(masks=(*seen.masks, H_present.all(-1)))


def check_data(
    H: Any, y: Any, noise: Any, mask: Any, name: str, counted: str, batches: dict[str, tuple[int, ...]]
) -> Observations:
    """Check what goes with the rows of H, which `counted` describes. The caller knows y as `name`."""
    y, y_present = split_mask(y, name)
    m, y_shape = np.shape(H)[-2], np.shape(y)
    if y_shape[-1:] != (m,):
        hint = " Move the observations to the last axis." if m in y_shape else ""
        raise ValueError(f"{name} must have shape (..., {m}), since {counted}, not {y_shape}.{hint}")
    noise = as_covariance(noise, "noise")
    noise._check_size(m, "noise", counted)
    masks = [] if y_present is None else [y_present]
    batches = batches | {name: y_shape[:-1], "noise": noise._batch_shape}
    if mask is not None:
        mask, present = split_mask(mask, "mask")
        if jnp.result_type(mask) != jnp.bool:
            raise TypeError(f"mask must be boolean, True where {name} is observed. For zeros and ones, pass mask != 0.")
        if mask.shape[-1:] != (m,):
            raise ValueError(f"mask must have shape (..., {m}), since {counted}, not {mask.shape}.")
        masks.append(mask if present is None else mask & present)
        batches["mask"] = mask.shape[:-1]
    broadcast_batches(**batches)
    return Observations(H, y, noise, tuple(masks))
