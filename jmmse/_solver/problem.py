"""What the solver takes and returns.

Every array has two event axes, so a vector is a column, and all have the same number of batch
axes, each of the batch's size or of size 1. The *model* is what the covariance depends on:
prior covariance, H, noise and mask. The *data* are the prior mean and y.
"""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import batch_of, beside, product


class Status(enum.IntEnum):
    """Why a problem has no answer; ``OK`` is 0.

    ``Info.status`` holds one of these per problem, as an integer.

    >>> jmmse.Status(0).name
    'OK'
    """

    OK = 0
    INVALID_PRIOR = 1
    INVALID_NOISE = 2
    INVALID_H = 3
    INVALID_Y = 4
    UNDETERMINED = 5
    CONTRADICTORY = 6
    OVERFLOW = 7
    ILL_CONDITIONED = 8


class Form(enum.IntEnum):
    """How an array stands for a k x k covariance."""

    DIAGONAL = 0  # real variances, (k, 1), or (1, 1) if all are equal
    DENSE = 1  # (k, k)
    FACTOR = 2  # (k, r)
    TRIANGULAR = 3  # a lower Cholesky factor, (k, k)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A batch of problems y = Hθ + w, or a tangent or cotangent of one, with None for zero.

    ``slack`` is added to a prior that is given as a factor. Its value is always zero: it carries
    the derivatives that a singular factor cannot. The noise is diagonal or dense.
    """

    mean: Any  # (n, 1)
    prior: Any
    slack: Any  # (n, n) or None
    H: Any  # (m, n)
    y: Any  # (m, 1)
    noise: Any
    mask: Any  # (m, 1) or None
    prior_form: Form = dataclasses.field(metadata={"static": True})
    noise_form: Form = dataclasses.field(metadata={"static": True})
    # With these, the prior's factor is [map @ prior, added]: a Kalman prediction that is never stored.
    map: Any = None
    added: Any = None

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def model(self) -> list[Any]:
        arrays = self.prior, self.slack, self.H, self.noise, self.mask, self.map, self.added
        return [a for a in arrays if a is not None]

    @property
    def model_batch(self) -> tuple[int, ...]:
        return batch_of(self.model)

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_of([*self.model, self.mean, self.y])


class Solution(NamedTuple):
    """Posteriors, with None for what is not wanted. ``factor`` and ``cov`` have the model's batch."""

    mean: Any  # (n, 1)
    factor: Any  # (n, n), the lower Cholesky factor of cov
    cov: Any  # (n, n)
    log_evidence: Any  # (1, 1)
    status: Any  # (1, 1), int32


def first_fault(*checks: tuple[Array, Status | Array]) -> Array:
    """The status of the first check whose condition holds."""
    status = jnp.int32(Status.OK)
    for failed, code in reversed(checks):
        status = jnp.where(failed, jnp.int32(code), status)
    return status


def multiplied_out(p: Problem) -> Problem:
    """`p` with a mapped prior as one factor, for the paths that cannot take it in parts."""
    if p.map is None:
        return p
    return p.replace(prior=beside(product(p.map, p.prior), p.added), map=None, added=None)
