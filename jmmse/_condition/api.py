"""`condition`: its arguments, its labels and its messages."""

from typing import Any, TypeVar

import numpy as np
from jax import Array

from .._arguments import COORDINATES, Paired, as_array, as_indices, check_implementation, labels_at, pair_labels
from .._base import Labels, is_traced
from .._deferral import in_two_steps
from .._gaussian import Gaussian
from .._info import Info, raise_if_known
from .._mixture import Mixture
from .._observations import check_data
from .._solver import Status
from .routes import condition_mixture, finish, start

_CAUSES = {
    Status.INVALID_PRIOR: "joint holds NaN or inf, or its covariance has a negative variance or is not symmetric and "
    "positive semidefinite at this precision. If it comes from a smooth kernel, add a nugget to its diagonal. If it "
    "is a factor or a table of variances, wrap it in jmmse.Factor or jmmse.Diagonal.",
    Status.INVALID_H: "indices are repeated or out of range.",
    Status.INVALID_Y: "values holds NaN or inf. If those are missing, pass mask=np.isfinite(values), or "
    "mask=values.notna() for pandas.",
    Status.UNDETERMINED: "joint is flat in a coordinate that is not given. Give that coordinate a finite variance.",
    Status.CONTRADICTORY: "joint is singular, and values break a relation that it holds to be certain, as when one "
    "site is listed twice with two values. Mask one of them, or pass a positive noise.",
    Status.OVERFLOW: "a number in joint, values or noise, or in the answer, is too large for this precision. Rescale "
    "them to units nearer 1.",
    Status.ILL_CONDITIONED: "the given coordinates of joint are so nearly dependent that rounding could change the "
    "answer. Drop redundant ones, or pass a larger noise.",
    Status.IMPRECISE_Y: "values are so large beside their noise that rounding them could change the answer. Subtract "
    "a reference from them and from the mean of joint, or give a noise of 0 if they are exact.",
    Status.IMPRECISE_COVARIANCE: "the covariance of joint, or of the noise, is so nearly singular that rounding its "
    "entries could change the answer. For an unknown level, use trend in place of a huge constant in the kernel. "
    "With a smooth kernel, pass a larger noise. If joint is singular by design, give it as jmmse.Factor.",
}
_CAUSES_WITH_TREND = _CAUSES | {
    Status.INVALID_H: "trend holds NaN or inf, or indices are repeated or out of range.",
    Status.UNDETERMINED: "the values do not determine the trend: there are fewer than it has columns, its columns are "
    "dependent at their sites, or joint is flat along them too. Drop columns of trend, or add values.",
    Status.ILL_CONDITIONED: "a column of trend is far from 0 beside its spread, or its columns or the given "
    "coordinates of joint are so nearly dependent that rounding could change the answer. Subtract a reference from "
    "such a column (the coordinates of one site, say), drop redundant ones, or pass a larger noise.",
}

Joint = TypeVar("Joint", Gaussian, Mixture)


def condition(
    joint: Joint,
    indices: Any,
    values: Any,
    *,
    noise: Any = 0.0,
    trend: Any = None,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Joint, Info]:
    """The distribution of the other coordinates z of a Gaussian, given the coordinates x at `indices`.

    With S = C_xx + R, it has mean μ_z + C_zx S⁻¹(values - μ_x) and covariance C_zz - C_zx S⁻¹ C_xz.
    This is kriging, and the imputation of missing entries. Leading axes broadcast.

    Args:
        joint: A `Gaussian` over n coordinates, which may be singular, or a `Mixture`.
        indices: k < n distinct integers, or a slice, the same for every problem. Negative ones count
            from the end. If traced indices are invalid, the status is ``INVALID_H``.
        values: Shape ``(..., k)``, in the order of `indices`.
        noise: R, the covariance of the errors in `values`, in any form that `posterior` takes.
        trend: F, of shape ``(..., n, q)``. It adds Fβ to the joint's mean, with a flat prior on β. A column of ones
            is ordinary kriging, and more columns are universal kriging.
        mask: Boolean, ``(..., k)``, true where a value is given. The other coordinates of x are
            ignored. A masked array brings its own mask.
        check: Whether a failed problem raises, as in `posterior`.
        implementation: As in `posterior`.

    Returns:
        The n - k coordinates that `indices` does not name, in order, and an `Info` with log p(values).

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> joint = jmmse.Gaussian([0.0, 0.0], [[1.0, 0.6], [0.6, 1.0]])
    >>> rest, info = jmmse.condition(joint, [0], [2.0])
    >>> print(f"{rest.mean[0]:.2f} {rest.var[0]:.2f}")
    1.20 0.64
    """
    if not isinstance(joint, (Gaussian, Mixture)):
        raise TypeError(f"joint must be a jmmse.Gaussian(mean, cov) or a jmmse.Mixture, not {type(joint).__name__}.")
    check_implementation(implementation)
    hint = joint._column_hint()
    index = as_indices(indices, joint._size, hint)
    k = len(index)
    if k >= joint._size:
        raise ValueError(
            f"indices must leave at least one coordinate. For the density of all, use joint.log_prob.{hint}"
        )
    rows = np.empty((k, 0), bool)  # the rows of H are made in the compiled computation
    F, batches = _as_trend(trend, joint._size), {"joint": joint.batch_shape}
    batches |= {} if F is None else {"trend": F.shape[:-2]}
    data = check_data(rows, values, noise, mask, "values", f"indices has {k} entries", batches)
    if F is not None:
        joint = joint._with_labels(
            pair_labels(joint=(joint, COORDINATES), trend=(trend, COORDINATES, "columns")).of(COORDINATES)
        )
    labels = pair_labels(
        joint=(joint._with_labels(labels_at(joint._labels, index)), "values"),
        values=(values, "values"),
        noise=(data.noise, "values"),
        mask=(mask, "values"),
    )
    if isinstance(joint, Mixture):
        rest, info, all_ok = condition_mixture(joint, index, data, F, implementation)
    else:
        exact = isinstance(noise, (int, float)) and noise == 0
        rest, info, all_ok = in_two_steps(start, finish, (joint, index, data, F, exact, implementation), check)
    if check:
        raise_if_known(info, all_ok, _CAUSES if F is None else _CAUSES_WITH_TREND)
    return rest._with_labels(_labels_of_rest(joint, index, labels)), info


def _as_trend(trend: Any, n: int) -> Array | None:
    if trend is None:
        return None
    F = as_array(trend, "trend")
    if F.ndim < 2 or F.shape[-2] != n:
        raise ValueError(
            f"trend must have shape (..., {n}, q), a row for each coordinate of joint, given or not, but has shape "
            f"{F.shape}. For an unknown level pass np.ones(({n}, 1))."
        )
    return F if F.shape[-1] else None


def _labels_of_rest(joint: Gaussian | Mixture, index: Any, paired: Paired) -> Labels:
    if not joint._labels or is_traced(index):
        return paired.of(COORDINATES)
    return *paired.of(), labels_at(joint._labels, np.delete(np.arange(joint._size), index))[-1]
