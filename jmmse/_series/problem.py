"""What the recursion takes and returns. It knows real numbers only: see embedding.py.

Every array has two event axes after its batch. The first is time, of size T or 1, and the second holds the entries of
one step, row after row. The *model* is what the covariances depend on, and the *data* are the rest.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import Form, Output, batch_of, roundoff


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known of a batch of series before there are any values."""

    smooth: bool
    single: bool  # whether the caller's numbers are float32, which decides their rounding and their range
    dense_noise: bool  # whether the noise is a matrix, or variances
    # A factor that was computed from a matrix has that matrix's rounding, which hides any variance under its own.
    dense_prior: bool
    process_form: Form  # as it was given. All but variances are held as a factor.
    implementation: str | None

    @property
    def dense_process(self) -> bool:
        return self.process_form == Form.DENSE

    @property
    def factored_process(self) -> bool:
        return self.process_form != Form.DIAGONAL


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Series:
    """A batch of series x[t+1] = A x[t] + drift + w, y[t] = H x[t] + v, or a tangent of one, with None for zero.

    A factor's finite columns have no derivative. Its *slack*, which is added to its covariance and is zero in value,
    has them all. The exception is a process noise that was given as a `Factor`. Where precise rows see what it leaves
    out, the slack's derivative is so large that its rounding would swamp that of the columns.
    """

    mean: Any  # n
    prior: Any  # n x r, a factor. With flat columns it is triangular, and the others are 0 in the flat coordinates.
    prior_slack: Any  # n x n
    flat: Any  # n, the flag of each column: see plain/rotation.py
    H: Any  # m x n
    y: Any  # m
    noise: Any  # m, or m x m
    mask: Any  # m, or None
    transition: Any  # n x n
    process: Any  # n, or n x r
    process_slack: Any  # n x n, or None beside variances or a `Factor`
    added: Any  # n, the variances that made a dense process noise semidefinite, or None
    drift: Any  # n, or None
    options: Options = dataclasses.field(metadata={"static": True})

    def replace(self, **changes: Any) -> "Series":
        return dataclasses.replace(self, **changes)

    @property
    def n(self) -> int:
        return self.mean.shape[-1]

    @property
    def m(self) -> int:
        return self.y.shape[-1]

    @property
    def steps(self) -> int:
        return self.y.shape[-2]

    @property
    def model(self) -> list[Any]:
        return [a for name in MODEL if (a := getattr(self, name)) is not None]

    @property
    def model_batch(self) -> tuple[int, ...]:
        return batch_of(self.model)

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_of(jax.tree.leaves(self))

    @property
    def limits(self) -> Any:
        """The ``finfo`` of the type in which the caller gave the numbers."""
        return jnp.finfo(jnp.float32 if self.options.single else jnp.float64)

    @property
    def input_roundoff(self) -> float:
        return roundoff(self.limits.dtype)

    def diagonal_of_noise(self, a: Array) -> Array:
        """The variances in the noise, or in an array of its form."""
        return a[..., :: self.m + 1] if self.options.dense_noise else a

    def at(self, name: str, t: Any = 0) -> Array:
        """An array at step t, as a matrix or a column."""
        a = getattr(self, name)
        a = a[..., 0, :] if a.shape[-2] == 1 else lax.dynamic_index_in_dim(a, t, a.ndim - 2, keepdims=False)
        rows = self.m if name in ("H", "y", "noise", "mask") else self.n
        return a.reshape(*a.shape[:-1], rows, a.shape[-1] // rows)


MODEL = ("prior", "prior_slack", "flat", "H", "noise", "mask", "transition", "process", "process_slack", "added")
DATA = ("mean", "y", "drift")
DIFFERENTIABLE = (*DATA, "prior", "prior_slack", "H", "noise", "transition", "process", "process_slack")

# The results. `factor` and `log_scale` are as in `Cholesky`. `slack` is zero, and has the derivatives of `cov`, and
# of the finite part of an open coordinate. `step` is where a series failed, or -1.
# `innovation_var` is inf for a *diffuse* row, which determines a flat direction. It is 0 for a row that is missing,
# and for a *redundant* one, which is exact and whose value was already known.
OF_STATES = ("mean", "factor", "log_scale", "slack", "cov", "var")
# Those of Hx at each step, given the steps before it and whatever the mask. An open one has variance inf.
OF_READINGS = ("reading_mean", "reading_cov", "reading_var")
OF_FIT = ("log_evidence", "chi2", "dof", "status", "step")
OF_MODEL = frozenset({"factor", "log_scale", "slack", "cov", "var", "reading_cov", "reading_var", "innovation_var"})


def describe_output(name: str, s: Series) -> Output:
    """The shape and the type of a result."""
    size = s.m if name in (*OF_READINGS, "innovation_var") else s.n
    entries = size if name.endswith(("mean", "var", "scale")) else size**2
    dtype = jnp.int32 if name in ("status", "step") else s.y.dtype
    event = (1, 1) if name in OF_FIT else (s.steps, entries)
    return Output.over(name, s.model_batch if name in OF_MODEL else s.batch, event, dtype)


def along_time(a: Array) -> Array:
    """What a scan has stacked, (T, ..., k, l), as a `Series` holds it."""
    return jnp.moveaxis(a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1]), 0, -2)
