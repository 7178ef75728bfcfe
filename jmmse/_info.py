"""What a solve reports beside the posterior, and the error that failures raise."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._base import Pytree, jit, ready
from ._solver import Solution, Status
from ._tails import chi2_tail

_CAUSES = {
    Status.INVALID_PRIOR: "the prior holds NaN or inf, or its covariance has a negative variance or is not "
    "symmetric and positive semidefinite. If that matrix is a factor or a table of variances, wrap it in "
    "jmmse.Factor or jmmse.Diagonal. The posterior of a failed problem is NaN too.",
    Status.INVALID_NOISE: "the noise has a negative or NaN variance, or is a matrix that is not symmetric and "
    "positive definite at this precision. Give a table of variances, zeros included, as jmmse.Diagonal. A "
    "jmmse.Precision must be definite too, but for rows of zeros.",
    Status.INVALID_H: "H holds NaN or inf in a row that is observed. Mend it, or leave that row out with mask.",
    Status.INVALID_Y: "y holds NaN or inf. If those values are missing, pass mask=np.isfinite(y), or "
    "mask=y.notna() for pandas, which is True where y is observed.",
    Status.UNDETERMINED: "the prior is flat in a direction that H and y say nothing about. Give that coordinate "
    "a finite prior variance, or add observations.",
    Status.CONTRADICTORY: "exact observations in y (noise 0) contradict each other or what the prior holds to be "
    "certain. Give the noise a positive variance.",
    Status.OVERFLOW: "a number in the problem or in its answer is too large for this precision. Rescale H, y, the "
    "noise and the prior to units nearer 1. For a flat prior or a missing observation, give a variance of inf.",
    Status.UNDERFLOW: "a variance of the noise or of the answer is too small for this precision. Rescale H, y, the "
    "noise and the prior to units nearer 1. For an exact observation, give a variance of 0.",
    Status.ILL_CONDITIONED: "rounding H could change the answer: a column is far from 0 beside its spread, or "
    "columns or precise rows are nearly dependent. Subtract a reference from such a column (the first date, say), "
    "drop redundant columns, or narrow the prior. Give a strong jmmse.Precision a mean near the answer.",
    Status.IMPRECISE_Y: "y is so large that rounding it could move the answer by more than its uncertainty. Subtract a "
    "reference from y, and the matching one from the prior mean.",
    Status.IMPRECISE_COVARIANCE: "the covariance of the prior or of the noise is so nearly singular that rounding its "
    "entries could change the answer. Give the prior as jmmse.Factor, or as jmmse.Precision if it is an inverse, or "
    "make a coordinate flat with a variance of inf in place of a huge one. Give a penalty DᵀD as "
    "jmmse.Precision(jmmse.Factor(D.T)).",
    Status.INVALID_TRANSITION: "the transition or the drift holds NaN or inf. Mend it: a mask hides only observations.",
    Status.INVALID_PROCESS_NOISE: "the process noise holds NaN, inf or a negative variance, or is a matrix that is not "
    "symmetric and positive semidefinite. If that matrix is a factor, wrap it in jmmse.Factor.",
    Status.NOT_CONVERGED: "the search did not reach an optimum in max_steps. Raise that, or start again from the mean, "
    "which is its last point. If the optimum lies at a kink or where the model ends, write the model in unknowns for "
    "which it is smooth and has no bound, such as a log.",
}
# For `posterior`, whose noise may be a mere unit. These are the refusals that y can earn by scattering far beyond it.
CAUSES_WITH_REGRESS = {
    status: _CAUSES[status] + " If y scatters far more than the noise says, as in ridge regression with noise=1.0, "
    "pass the same prior and noise to regress, which gives the same mean and finds the noise level."
    for status in (Status.ILL_CONDITIONED, Status.IMPRECISE_Y)
}
_OF_PRECISION = (
    Status.OVERFLOW,
    Status.UNDERFLOW,
    Status.ILL_CONDITIONED,
    Status.IMPRECISE_Y,
    Status.IMPRECISE_COVARIANCE,
)


def float64_advice(dtype: Any) -> str:
    """The end of a message about rounding, which is empty if the computation was in float64 already."""
    advice = (
        " This was computed in float32. For float64, pass float64 arrays and call "
        'jax.config.update("jax_enable_x64", True) first: without it JAX narrows float64 arrays silently.'
    )
    return advice if jnp.finfo(dtype).bits == 32 else ""


class EstimationError(ValueError):
    """Some problems of a batch have no answer. The message says which, why and what to do.

    >>> prior = jmmse.Gaussian([0.0], 1.0)
    >>> try:
    ...     jmmse.posterior(prior, [[1.0]], [[1.0], [float("nan")]], noise=1.0)
    ... except jmmse.EstimationError as error:
    ...     print(str(error)[:54])
    1 of 2 problems failed. The first, at index 1, has sta
    """


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Numbers:
    """What kind the data are. It is static, so that every array of an `Info` has the batch's shape."""

    is_complex: bool


class Info(Pytree):
    """The evidence, the goodness of fit and the status of each problem.

    Each attribute has the batch's shape, and all but the status are NaN for a failed problem.

    Attributes:
        log_evidence: log p(y).
        status: A `Status` as an integer.
        chi2: eᴴ(HPHᴴ + R)⁻¹e, for the innovation e = y - Hμ. With a flat prior it is the weighted sum of squared
            residuals. Under a `Mixture` it is the components' average, by their posterior weights.
        residual_dof: Its degrees of freedom: the observations less the flat directions of the prior.

    >>> _, info = jmmse.posterior(jmmse.Gaussian([0.0], 1.0), [[1.0]], [[4.0], [np.nan]], noise=1.0, check=False)
    >>> info.ok.tolist(), jmmse.Status(int(info.status[1])).name
    ([True, False], 'INVALID_Y')
    >>> print(f"{info.chi2[0]:.1f} {info.residual_dof[0]:.0f} {info.p_value[0]:.4f}")
    8.0 1 0.0047
    """

    _fields = ("log_evidence", "status", "chi2", "residual_dof", "_numbers")
    _version = 2
    log_evidence: Array
    status: Array
    chi2: Array
    residual_dof: Array
    _numbers: _Numbers

    def __init__(
        self, log_evidence: Array, status: Array, chi2: Any = None, residual_dof: Any = None, is_complex: bool = False
    ) -> None:
        chi2, residual_dof = (log_evidence * np.nan if a is None else a for a in (chi2, residual_dof))
        self._set_fields(log_evidence, status, chi2, residual_dof, _Numbers(is_complex))

    @classmethod
    def _from_solution(cls, s: Solution) -> "Info":
        log_evidence, status, chi2, dof = (a[..., 0, 0] for a in (s.log_evidence, s.status, s.chi2, s.dof))
        return cls(log_evidence, status, chi2, dof, jnp.iscomplexobj(s.mean))

    @classmethod
    def _from_stored(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        if version < 2:  # it held no χ², which is therefore NaN
            return vars(cls(fields["log_evidence"], fields["status"]))
        return fields | {"_numbers": _Numbers(**fields["_numbers"])}

    @property
    @jit
    def p_value(self) -> Array:
        """The probability of a `chi2` this large if the model is right. With no degree of freedom it is 1.

        A complex observation counts as two real ones, so it is then the tail of 2 chi2 on twice the degrees.
        """
        parts = 2 if self._numbers.is_complex else 1
        return chi2_tail(parts * self.chi2, parts * self.residual_dof)

    @property
    def ok(self) -> Array:
        """Whether each problem has an answer."""
        return self.status == Status.OK

    def raise_if_failed(self) -> None:
        """Raise `EstimationError` if any problem failed. Call it outside ``jit``."""
        self._raise_with({})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._fields[:-1])})"

    def _raise_with(self, causes: Mapping[Status, str]) -> None:
        """`causes` rewords those of `posterior`, for an operation whose arguments have other names."""
        count, first, code = map(int, _first_failure(ready(self.status))) if self.status.size else (0, 0, 0)
        if not count:
            return
        status = Status(code)
        index = tuple(map(int, np.unravel_index(first, self.status.shape)))
        subject = "The problem"
        if index:
            subject = f"{count} of {self.status.size} problems failed. The first, at index "
            subject += f"{index if len(index) > 1 else index[0]},"
        advice = float64_advice(self.log_evidence.dtype) if status in _OF_PRECISION else ""
        cause = causes.get(status, _CAUSES[status])
        if status == Status.NOT_CONVERGED:  # it failed at no one place, and gets no NaN
            raise EstimationError(f"{subject} has status {status.name}: {cause} With check=False it keeps that point.")
        raise EstimationError(
            f"{subject} has status {status.name}{self._where_it_failed(first)}: "
            f"{cause}{advice}"
            " With check=False, a failed problem gets NaN and .ok says which did."
        )

    def _where_it_failed(self, position: int) -> str:
        return ""


def raise_if_known(info: Info, all_ok: Array, causes: Mapping[Status, str] | None = None) -> None:
    """The check of an eager call. `all_ok` comes from its computation, so success costs no other."""
    with contextlib.suppress(jax.errors.ConcretizationTypeError):  # under jit or vmap there is no value yet
        if not ready(all_ok):
            info._raise_with(causes or {})


@jit
def _first_failure(status: Array) -> tuple[Array, Array, Array]:
    """Reductions only: their results are on every host, wherever the status lies."""
    failed = status != 0
    position = jnp.arange(status.size).reshape(status.shape)
    first = jnp.where(failed, position, status.size).min()
    return failed.sum(), first, jnp.where(position == first, status, 0).max()
