"""The posterior of the linear Gaussian model whose covariances are known only up to a factor σ².

The mean does not depend on σ, and the covariance is proportional to σ². So one solve at σ = 1 gives all. With ν
degrees of freedom, and κ = ½ for real numbers and 1 for complex ones, the evidence is peak · σ^(-2κν) exp(-κχ²/σ²). Its
integral under the prior 1/σ² is peak · Γ(κν) (κχ²)^(-κν).
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from .._arguments import COORDINATES, check_implementation
from .._base import density_power, finite, jit, operands, ratio_or_zero
from .._gaussian import Gaussian
from .._info import Info, raise_if_known
from .._observations import Observations, count_columns, observations
from .._penalty import pose, refused
from .._solver import Status
from .._student import StudentT
from .refine import refined
from .scale import log_peak, solve_at_any_scale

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

    The estimate of σ is never under the rounding of y, so a series that fits exactly is no failure.

    Args:
        H: Shape ``(..., m, n)``.
        y: Shape ``(..., m)``.
        prior: None for a flat one, a `Gaussian`, or the `StudentT` of earlier data with the same σ.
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
    post, info, all_ok = _regress(prior, data, implementation)
    if check:
        raise_if_known(info, all_ok, CAUSES)
    return post._with_labels(data.labels.of(COORDINATES)), info


def check_regression_prior(prior: Any) -> None:
    if not (prior is None or isinstance(prior, (Gaussian, StudentT))):
        raise TypeError(
            f"prior must be a jmmse.Gaussian, a jmmse.StudentT or None, not {type(prior).__name__}. For a Mixture, "
            "give posterior the noise, or regress under each component and compare the evidence."
        )


@partial(jit, static_argnames="implementation")
def _regress(
    prior: Gaussian | StudentT | None, data: Observations, implementation: str | None
) -> tuple[StudentT, Info, Array]:
    # A *misfit* is the root of a χ², which stays in the type's range where its square would not.
    earlier_misfit: Any = 0.0
    earlier_dof: Any = 0.0
    if isinstance(prior, StudentT):
        prior, earlier_misfit, earlier_dof = prior._as_prior()
    elif prior is None:
        prior = Gaussian(jnp.full(data.H.shape[-1], 0.0), jnp.inf)
    posed = pose(data.problem(prior), prior._cov)
    p = operands(posed.problem)
    real, power = p.noise.real.dtype, density_power(p.H.dtype)
    earlier_misfit, earlier_dof = (jnp.asarray(a, real) for a in (earlier_misfit, earlier_dof))

    s, unit = solve_at_any_scale(p, implementation)
    own_dof = finite(s.dof - posed.repeats)
    dof = own_dof + earlier_dof
    s = refused(s, ~(dof > 0), Status.UNDETERMINED, keep_models=True)
    peak = log_peak(p, s, implementation)
    s, own_misfit = refined(p, s, unit, earlier_misfit, dof, implementation)
    misfit = jnp.hypot(own_misfit, earlier_misfit)
    noise_sd = misfit * jnp.sqrt(ratio_or_zero(1.0, dof))

    log_evidence = peak + _log_integral(misfit, dof, power) - _log_integral(earlier_misfit, earlier_dof, power)
    s = posed.corrected(s._replace(log_evidence=log_evidence, chi2=own_misfit**2), noise_sd)
    s = s._replace(**{name: jnp.where(s.status == 0, getattr(s, name), jnp.nan) for name in ("log_evidence", "chi2")})
    noise_sd, dof = (jnp.where(s.status == 0, a, jnp.nan)[..., 0, 0] for a in (noise_sd, dof))
    info = Info._from_solution(s)
    return StudentT._from_fields(Gaussian._from_solution(s), noise_sd, dof), info, info.ok.all()


def _log_integral(misfit: Array, dof: Array, power: float) -> Array:
    """log Γ(κν) (κχ²)^(-κν), and 0 before there are any data."""
    shape, misfit = power * jnp.where(dof > 0, dof, 1), jnp.where(misfit > 0, misfit, jnp.finfo(misfit.dtype).tiny)
    return jnp.where(dof > 0, gammaln(shape) - shape * (2 * jnp.log(misfit) + jnp.log(power)), 0)
