"""What the solver takes and returns.

Every array has two event axes, so a vector is a column, and all have the same number of batch
axes, each of the batch's size or of size 1. The *model* is what the covariance depends on:
prior covariance, H, noise and mask. The *data* are the prior mean and y.
"""

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import (
    Form,
    Output,
    Pending,
    Results,
    batch_of,
    beside,
    conformed,
    product,
    real_type,
    roundoff,
    sum_to,
    widen,
)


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
    IMPRECISE_Y = 9
    IMPRECISE_COVARIANCE = 10
    UNDERFLOW = 11
    INVALID_TRANSITION = 12
    INVALID_PROCESS_NOISE = 13
    NOT_CONVERGED = 14


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A batch of problems y = Hθ + w, or a tangent or cotangent of one, with None for zero.

    ``slack`` is added to a prior that is given as a factor. Its value is always zero: it carries
    the derivatives that a singular factor cannot. The noise is diagonal or dense. A triangular prior
    may be flat in any direction: see `flat_slopes`.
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
    # With this matrix B, (k, n), the posterior that is wanted is that of Bθ.
    view: Any = None
    # N, if a dense noise was given as N Nᴴ. noise_factor.py takes it out before the solve.
    noise_factor: Any = None
    # Whether the numbers were float32 before they were widened. Their rounding and range are then that type's.
    widened: bool = dataclasses.field(default=False, metadata={"static": True})
    # If only the evidence is of interest, no problem is refused for what rounding does to its posterior.
    only_evidence: bool = dataclasses.field(default=False, metadata={"static": True})
    # Whether problems may be left `Pending`, which spares compiling the paths for hard ones.
    fast_only: bool = dataclasses.field(default=False, metadata={"static": True})

    # Whether its derivative is taken too. The solve then does as that will, and XLA does the work once for both.
    differentiated: bool = dataclasses.field(default=False, metadata={"static": True})

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def model(self) -> list[Any]:
        arrays = self.prior, self.slack, self.H, self.noise, self.mask, self.map, self.added, self.view
        return [a for a in arrays if a is not None]

    @property
    def model_batch(self) -> tuple[int, ...]:
        return batch_of(self.model)

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_of([*self.model, self.mean, self.y])

    def entries(self, data_each: int) -> int:
        """Of the stacked rows of one model, and of so many sets of data."""
        m, n = self.H.shape[-2:]
        return (m + n) * (n + data_each + (0 if self.noise_factor is None else self.noise_factor.shape[-1]))

    @property
    def limits(self) -> Any:
        """The ``finfo`` of the type in which the caller gave the numbers."""
        return jnp.finfo(jnp.float32 if self.widened else self.H.dtype)

    @property
    def input_roundoff(self) -> float:
        """u: the most by which an input may differ from what the caller meant, as a share of it."""
        return roundoff(self.limits.dtype)

    @property
    def headroom(self) -> float:
        """How many times finer the arithmetic is than the inputs."""
        return self.input_roundoff / roundoff(self.H.dtype)

    def marked(self) -> "Problem":
        """The same, noting its precision, so that its arrays may be widened."""
        return self.replace(widened=self.limits.bits == 32)

    def in_double(self) -> "Problem":
        """The same in double precision. Only a lowering may call this."""
        noise = self.noise
        if noise.dtype == jnp.float32:
            # A processor may read a subnormal variance as 0, which would make its row exact.
            bits = jax.lax.bitcast_convert_type(noise, jnp.int32)
            noise = jnp.where((bits > 0) & (bits < 2**self.limits.nmant), self.limits.tiny, noise)
        return widen(self.marked().replace(noise=noise))

    def without_data(self) -> "Problem":
        """One problem for each model, whose prior mean and y are 0."""
        ones = (1,) * len(self.batch)
        return self.replace(**{k: jnp.zeros(ones + getattr(self, k).shape[-2:], self.H.dtype) for k in ("mean", "y")})


class Solution(NamedTuple):
    """Posteriors, with None for what is not wanted. Below, S = HPHᴴ + R and e = y - Hμ."""

    mean: Any = None  # (n, 1)
    factor: Any = None  # (n, n), a lower triangular factor of cov
    slack: Any = None  # (n, n), zero: as in a Problem
    cov: Any = None  # (n, n)
    var: Any = None  # (n, 1)
    log_evidence: Any = None  # (1, 1)
    chi2: Any = None  # (1, 1), eᴴS⁻¹e
    dof: Any = None  # (1, 1), the observations that count, less the flat coordinates
    status: Any = None  # (1, 1), int32
    gain: Any = None  # (n, m), PHᴴS⁻¹
    multiplier: Any = None  # (m, 1), S⁻¹e
    precision: Any = None  # (m, 1), the diagonal of S⁻¹

    def as_results(self) -> Results:
        """The fields that are not None."""
        return {name: a for name, a in self._asdict().items() if a is not None}


# Gives the fields of a problem's Solution that are named, and its status.
Solver = Callable[[Problem, Collection[str]], Results]
# The fields of a Solution that have the model's batch.
OF_MODEL = frozenset({"factor", "slack", "cov", "var", "gain", "precision"})
# Those that are computed only on request.
EXTRAS = frozenset({"gain", "multiplier", "precision"})


def describe_output(name: str, p: Problem) -> Output:
    """The shape and the type of a field of the Solution of `p`."""
    m, n, dtype = p.H.shape[-2], p.H.shape[-1] if p.view is None else p.view.shape[-2], p.H.dtype
    events = dict(mean=(n, 1), var=(n, 1), gain=(n, m), multiplier=(m, 1), precision=(m, 1))
    event = (n, n) if name in ("factor", "slack", "cov") else events.get(name, (1, 1))
    is_real = name in ("var", "precision", "log_evidence", "chi2", "dof")
    kind = jnp.int32 if name == "status" else real_type(dtype) if is_real else dtype
    return Output.over(name, p.model_batch if name in OF_MODEL else p.batch, event, kind)


def as_solution_of(p: Problem, results: Results) -> Results:
    """`results` with the shapes and the types of the Solution of `p`."""
    return {name: conformed(a, describe_output(name, p), p.batch) for name, a in results.items()}


def first_fault(*checks: tuple[Array, int | Array]) -> Array:
    """The status of the first check whose condition holds."""
    status = jnp.int32(Status.OK)
    for failed, code in reversed(checks):
        status = jnp.where(failed, jnp.int32(code), status)
    return status


def status_of_models(p: Problem, status: Array) -> Array:
    """From that of each problem: `Pending.MODEL`, or else OK."""
    return first_fault((sum_to(status == Pending.MODEL, (*p.model_batch, 1, 1)) > 0, Pending.MODEL))


def spanning_slack(p: Problem) -> Problem:
    """`p` with a prior for each slack, so that the slack can be dropped and the model's batch stay the same."""
    if p.slack is None:
        return p
    return p.replace(prior=jnp.broadcast_to(p.prior, batch_of([p.prior, p.slack]) + p.prior.shape[-2:]))


def multiplied_out(p: Problem) -> Problem:
    """`p` with a mapped prior as one factor, for the paths that cannot take it in parts."""
    if p.map is None:
        return p
    return p.replace(prior=beside(product(p.map, p.prior), p.added), map=None, added=None)
