"""`regress`: its arguments, its labels and its messages."""

from typing import Any

from .._arguments import COORDINATES, check_implementation
from .._base import is_traced
from .._deferral import in_two_steps
from .._gaussian import Gaussian
from .._info import Info, raise_if_known
from .._observations import count_columns, observations
from .._solver import Status
from .._student import StudentT
from .steps import finish, start, with_summaries

CAUSES = {
    Status.UNDETERMINED: "the observations do not determine every coefficient and leave one over to measure the "
    "noise. Drop columns of H that are zero or collinear where y is observed, add observations, or give a prior. If "
    "the noise is known, use posterior.",
}


def regress(
    H: Any,
    y: Any,
    *,
    prior: Gaussian | StudentT | None = None,
    noise: Any = 1.0,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[StudentT, Info]:
    """The distribution of θ given y = Hθ + w, where each problem has an unknown noise level σ.

    The covariances of the noise and of the prior are both in units of σ², whose own prior is 1/σ². With no
    prior this is least squares, with its standard errors, t intervals and p-values. Leading axes broadcast.

    Data are refused where `posterior` would refuse them with the σ that is found. A series that fits to within its
    rounding is no failure: its σ is a bound, 16 √m roundings of y, at which the standard errors cover that rounding.

    Args:
        H: Shape ``(..., m, n)``.
        y: Shape ``(..., m)``.
        prior: None for a flat one, a `Gaussian`, or the `StudentT` of earlier data with the same σ. If its `dof` is
            ``inf``, σ is known.
        noise: The covariance of w over σ², in any form that `posterior` takes. Weights are ``Diagonal(1 / weights)``.
        mask, check, implementation: As for `posterior`.

    Returns:
        A `StudentT`, and an `Info`. Its evidence has σ² integrated out, and its ``chi2`` is the weighted sum of
        squared residuals, so its ``p_value`` tests whether σ is 1. With no degree of freedom left, the status is
        ``UNDETERMINED``.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> line, info = jmmse.regress([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0], [1.0, 3.0]], [0.0, 2.0, 2.0, 4.0])
    >>> print(f"{line.mean[1]:.2f} ± {line.stderr[1]:.2f}, p = {line.p_value[1]:.3f} on {line.dof:.0f} degrees")
    1.20 ± 0.28, p = 0.051 on 2 degrees
    """
    if isinstance(H, (Gaussian, StudentT)):
        raise TypeError("H and y come first, since the prior is optional: regress(H, y, prior=prior).")
    check_regression_prior(prior)
    check_implementation(implementation)
    n, batch = (count_columns(H), ()) if prior is None else (prior._size, prior.batch_shape)
    data = observations(n, batch, H, y, noise, mask, prior)
    if is_traced((prior, data)):
        (post, info, all_ok), summaries = with_summaries(prior, data, implementation)
        post._unscaled._with_summaries(summaries)
    else:
        post, info, all_ok = in_two_steps(start, finish, (prior, data, implementation), check)
    if check:
        raise_if_known(info, all_ok, CAUSES)
    return post._with_labels(data.labels.of(COORDINATES)), info


def check_regression_prior(prior: Any) -> None:
    if not (prior is None or isinstance(prior, (Gaussian, StudentT))):
        raise TypeError(
            f"prior must be a jmmse.Gaussian, a jmmse.StudentT or None, not {type(prior).__name__}. For a Mixture, "
            "give posterior the noise, or regress under each component and compare the evidence."
        )
