"""Learning the prior and the noise from the batch itself (empirical Bayes)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arguments import COORDINATES, check_implementation
from .._base import Pytree, abs2, density_power, is_traced, jit, operands, over_batch, total
from .._covariance import Cholesky, Isotropic
from .._gaussian import Gaussian
from .._info import EstimationError, Info, float64_advice, raise_if_known
from .._observations import Observations, count_columns, observations
from .._solver import Status, first_fault, observed, triangularize
from .faults import MESSAGES, OF_PRECISION, Fault
from .rounding import lost_to_rounding, noise_floors
from .scoring import Unknowns
from .search import Climb, maximize
from .standardize import Standardized, standardize


class Fit(Pytree):
    """What `fit` found. Pass ``prior`` and ``noise`` to `posterior` as they are.

    Attributes:
        prior: A `Gaussian` with no batch axes, or the one that was held.
        noise: A 0-d variance, an `Isotropic` if there is one per problem, or what was held.
        log_evidence: The sum over the problems that did not fail.
        converged: Whether this is a maximum. If false, the rest is where the search stopped.
        steps: How many steps it took, each about one gradient of the evidence.
        info: An `Info` with each problem's log evidence, χ² and status.

    >>> fitted = jmmse.fit([[1.0], [1.0]], [[0.0, 2.0], [4.0, 6.0], [np.nan, 1.0]], check=False)
    >>> bool(fitted.converged), fitted.info.ok.tolist()
    (True, [True, True, False])
    """

    _fields = ("prior", "noise", "log_evidence", "converged", "steps", "info")
    prior: Gaussian
    noise: Any
    log_evidence: Array
    converged: Array
    steps: Array
    info: Info


def fit(
    H: Any,
    y: Any,
    *,
    mask: Any = None,
    prior: Gaussian | None = None,
    noise: Any = None,
    noise_per_problem: bool = False,
    max_steps: int = 1000,
    check: bool = True,
    implementation: str | None = None,
) -> Fit:
    """The prior and the noise variance, shared by the batch, that maximise its summed log evidence.

    This is the maximum likelihood fit of a linear mixed model in which every coefficient is
    random. It needs no starting values and takes any units. The covariance may come out singular.
    Learning it takes more problems than H has columns.

    Args:
        H: Shape ``(..., m, n)``.
        y: Shape ``(..., m)``.
        mask: Boolean, ``(..., m)``, true where y is observed.
        prior: A `Gaussian` to hold fixed, so that only the noise is learned.
        noise: A covariance to hold fixed, in any form, so that only the prior is learned.
        noise_per_problem: Learn one noise variance for each problem. One with n observations or
            fewer keeps the variance that fits the whole batch. If the prior is held, only its flat
            coordinates count towards n.
        max_steps: When to give up and report that the search has not converged.
        check: Whether bad input raises, outside ``jit`` and ``vmap``. Otherwise a failed problem
            is left out, and a batch that determines no fit gets NaN.
        implementation: As for `posterior`.

    Returns:
        A `Fit`. It has no derivative: see the error that asking for one raises.

    Raises:
        EstimationError: If `check` is true and a problem fails or the batch determines no fit:
            the data say nothing of some variance, or the noise is under the rounding of y.

    >>> fitted = jmmse.fit([[1.0], [1.0]], [[0.0, 2.0], [4.0, 6.0]])
    >>> print(f"{fitted.prior.mean[0]:.2f} {fitted.prior.var[0]:.2f} {fitted.noise:.2f} {fitted.converged}")
    3.00 3.00 2.00 True
    """
    if not (prior is None or isinstance(prior, Gaussian)):
        raise TypeError(f"prior must be a jmmse.Gaussian to hold fixed, or None, not {type(prior).__name__}.")
    if noise is not None and prior is not None:
        raise ValueError("With both prior and noise held there is nothing to fit. posterior gives their evidence.")
    if noise is not None and noise_per_problem:
        raise ValueError("noise holds the noise fixed and noise_per_problem learns it: pass only one of them.")
    if not isinstance(max_steps, jax.Array) and not (isinstance(max_steps, (int, np.integer)) and max_steps >= 0):
        raise ValueError(f"max_steps must be a whole number, 0 or more, not {max_steps!r}.")
    check_implementation(implementation)
    n, batch = (count_columns(H), ()) if prior is None else (prior._size, prior.batch_shape)
    data = observations(n, batch, H, y, 1.0 if noise is None else noise, mask, prior)
    if any(np.size(a) == 0 for a in (data.H, data.y, *data.masks)):
        raise ValueError(f"There is nothing to learn from: H has shape {np.shape(data.H)} and y {np.shape(data.y)}.")
    unknowns = Unknowns(prior is None, noise is None, bool(noise_per_problem))
    fitted, all_ok, fault = _fit(unknowns, implementation, prior, data, max_steps)
    if check:
        raise_if_known(fitted.info, all_ok)
        if not is_traced(fault) and fault:
            advice = float64_advice(fitted.log_evidence.dtype) if int(fault) in OF_PRECISION else ""
            raise EstimationError(MESSAGES[Fault(int(fault))] + advice)
    labelled = fitted.prior._with_labels(data.labels.of(COORDINATES)[-1:])
    return Fit._from_fields(
        labelled, fitted.noise if noise is None else noise, *(getattr(fitted, name) for name in Fit._fields[2:])
    )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _learn(
    unknowns: Unknowns, implementation: str | None, held: Gaussian | None, data: Observations, max_steps: Array
) -> tuple[Fit, Array, Array]:
    """The fit, whether the solver took every problem, and the `Fault` to raise, or 0."""
    m, n = data.H.shape[-2:]
    p = operands(data.problem(Gaussian(jnp.zeros(n, jnp.float32), 1.0) if held is None else held))
    p = p.replace(y=over_batch(p.y, [p.mean, *p.model]))
    standard = standardize(p, unknowns, None if unknowns.noise else data.noise._variances(m))
    max_steps = jnp.where(standard.fault == 0, max_steps, 0)
    end, steps = maximize(standard.problem, unknowns, noise_floors(standard), max_steps, implementation)

    solved = end.score.status == 0
    rows = observed(p) & solved
    lost = lost_to_rounding(unknowns, standard, end, rows)
    fault = _fault(unknowns, standard, end, rows, lost)

    def or_nan(a: Array, failed: Any = False) -> Array:
        return jnp.where((fault != 0) | failed, jnp.nan, a)

    prior = _gaussian(*map(or_nan, standard.prior(end.point))) if held is None else held
    noise: Any = data.noise
    if unknowns.noise_per_problem:
        noise = Isotropic(or_nan(standard.noise(end.point), lost)[..., 0, 0])
    elif unknowns.noise:
        noise = or_nan(standard.noise(end.point))[0, 0]
    status = jnp.where(lost, jnp.int32(Status.ILL_CONDITIONED), end.score.status)
    each = end.score.log_evidence - 2 * density_power(p.H.dtype) * jnp.log(standard.unit) * total(rows)
    each += 0 if held is None else held._cov._log_flat_density()
    evidence, chi2, dof = (or_nan(a, status != 0)[..., 0, 0] for a in (each, end.score.chi2, end.score.residual_dof))
    info = Info(evidence, status[..., 0, 0], chi2, dof, jnp.iscomplexobj(p.H))
    log_evidence = or_nan(jnp.where(status == 0, each, 0).sum())
    fitted = Fit._from_fields(prior, noise, log_evidence, end.converged & (fault == 0), steps, info)
    return fitted, solved.all(), jnp.where((fault == 0) & lost.any(), Fault.ROUNDING, fault)


@_learn.defjvp
def _learn_jvp(*_: Any) -> Any:
    raise TypeError(
        "fit has no derivative: wrap its arguments in jax.lax.stop_gradient. The gradient of the maximised "
        "evidence is then that of the log evidence that posterior gives for the fitted prior and noise."
    )


_fit = jit(_learn, static_argnums=(0, 1))


def _fault(unknowns: Unknowns, standard: Standardized, end: Climb, rows: Array, lost: Array) -> Array:
    """The first reason why the batch has no fit, or 0."""
    # A prior variance may be 0, so it is the scale on which it was sought that has to be in range.
    scales = [standard.noise(end.point)] if unknowns.noise else []
    scales += [abs2(standard.basis).sum(-1)] if unknowns.prior else []
    in_range = jnp.stack([((a > 0) & (a < jnp.inf)).all() for a in scales]).all()
    problems, n = end.score.problems, standard.problem.H.shape[-1]
    if unknowns.noise_per_problem:
        no_spare_rows = (~end.measurable.any(), Fault.NO_SPARE_ROWS_IN_ANY)
    else:
        # Unless some problem has rows to spare, a learned prior can pass exactly through n rows of the batch.
        # The evidence then grows without bound as the noise falls, and those rows are all that it has.
        spurious = jnp.where(unknowns.prior & (total(rows).max() <= n), n, 0)
        no_spare_rows = (unknowns.noise & (end.score.dof[0, 0] < spurious + 0.5), Fault.NO_SPARE_ROWS)
    faults: list[Any] = [
        (problems == 0, Fault.NOTHING_OBSERVED),
        (unknowns.prior & (problems <= n), Fault.TOO_FEW_PROBLEMS),
        (standard.fault != 0, standard.fault),
        no_spare_rows,
        (~in_range, Fault.OUT_OF_RANGE),
        (~(rows & ~lost).any(), Fault.ROUNDING),
    ]
    return first_fault(*faults)


def _gaussian(mean: Array, root: Array) -> Gaussian:
    """The one place where a fitted prior is built."""
    factor = triangularize(root)
    return Gaussian._from_fields(mean[:, 0], Cholesky.of(factor))
