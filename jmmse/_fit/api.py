"""Learning the prior and the noise from the batch itself (empirical Bayes)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arguments import check_implementation, split_mask
from .._base import Pytree, abs2, density_power, gram, is_traced, jit, matmul, roundoff, total, with_rank
from .._covariance import Cholesky, Isotropic
from .._gaussian import Gaussian
from .._info import EstimationError, Info, raise_if_known
from .._observations import Observations, observations
from .._solver import Problem, observed, triangularize
from .scoring import Unknowns, has_own_noise, maximize, pooled_inner, whitener


class Fit(Pytree):
    """What `fit` found. Pass ``prior`` and ``noise`` to `posterior` as they are.

    Attributes:
        prior: A `Gaussian` with no batch axes, or the one that was held.
        noise: A 0-d variance, an `Isotropic` if there is one per problem, or what was held.
        log_evidence: The sum over the problems that did not fail.
        converged: Whether this is a maximum. If false, the rest is where the search stopped.
        steps: How many steps it took, each about one gradient of the evidence.
        info: An `Info` with each problem's log evidence and status.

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

    Args:
        H: Shape ``(..., m, n)``.
        y: Shape ``(..., m)``.
        mask: Boolean, ``(..., m)``, true where y is observed.
        prior: A `Gaussian` to hold fixed, so that only the noise is learned.
        noise: A covariance to hold fixed, in any form, so that only the prior is learned.
        noise_per_problem: Learn one noise variance for each problem. One with n observations or
            fewer (none, if the prior is held) keeps the variance that fits the whole batch.
        max_steps: When to give up and report that the search has not converged.
        check: Whether bad input raises, outside ``jit`` and ``vmap``. Otherwise a failed problem
            is left out, and a batch that determines no fit gets NaN.
        implementation: As for `posterior`.

    Returns:
        A `Fit`. It has no derivative: see the error that asking for one raises.

    Raises:
        EstimationError: If `check` is true and a problem fails or the batch determines no fit.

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
    batch: tuple[int, ...]
    if prior is None:
        shape = np.shape(split_mask(H, "H")[0])
        if len(shape) < 2 or shape[-1] == 0:
            raise ValueError(
                f"H must have shape (..., m, n) with n ≥ 1, not {shape}. For one regressor pass H[:, None]."
            )
        n, batch = shape[-1], ()
    else:
        n, batch = prior._size, prior.batch_shape
    seen = observations(n, batch, H, y, 1.0 if noise is None else noise, mask)
    if any(np.size(a) == 0 for a in (seen.H, seen.y, *seen.masks)):
        raise ValueError(f"There is nothing to learn from: H has shape {np.shape(seen.H)} and y {np.shape(seen.y)}.")
    unknowns = Unknowns(prior is None, noise is None, bool(noise_per_problem))
    fitted, all_ok, fault = _fit(unknowns, implementation, prior, seen, max_steps)
    if check:
        raise_if_known(fitted.info, all_ok)
        if not is_traced(fault) and fault:
            raise EstimationError(_FAULTS[int(fault) - 1])
    return fitted


_FAULTS = (
    "Nothing is observed, so there is nothing to learn from. mask must be True where y is observed.",
    "The columns of H are zero or collinear, at this precision, over all that is observed in the batch, so no "
    "data bear on part of the prior. Drop the redundant columns, or centre them.",
    "The fitted variances are too large or too small for this precision. Rescale H and y to units nearer 1.",
    "noise_per_problem needs problems with more observations than H has columns, and there are none. "
    "Learn one noise variance for all, or hold the prior.",
)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _learn(
    unknowns: Unknowns, implementation: str | None, prior: Gaussian | None, seen: Observations, max_steps: Array
) -> tuple[Fit, Array, Array]:
    """The fit, whether every problem is sound, and which of `_FAULTS` holds, counting from 1."""
    n = seen.H.shape[-1]
    p = seen.problem(Gaussian(jnp.zeros(n, jnp.float32), 1.0) if prior is None else prior)
    p, usable = _spanning_batch(p)
    collinear = jnp.bool(False)
    if unknowns.prior:
        p, basis, centre, collinear = _standardize(p, usable)
    unit = _typical(jnp.where(usable, p.y, 0), usable.sum())
    p = p.replace(y=p.y / unit, H=p.H if unknowns.prior else p.H / unit, noise=p.noise / unit / unit)
    point, score, converged, steps = maximize(p, unknowns, max_steps, implementation)

    ok = score.status == 0
    noise: Any = seen.noise
    each = score.log_evidence - 2 * density_power(p.H.dtype) * jnp.log(unit) * total(usable)
    variances = []
    if unknowns.prior:
        basis *= unit
        root = triangularize(matmul(matmul(basis, point.frame), jnp.diag(point.sd[:, 0]).astype(basis.dtype)))
        mean = centre + matmul(basis, point.mean)
        prior = Gaussian._from_fields(mean[:, 0], Cholesky._from_fields(root, gram(root)))
        variances.append(abs2(basis).sum(-1))
    if unknowns.noise:
        variance = (point.noise * unit * unit)[..., 0, 0]
        noise = Isotropic(variance) if unknowns.noise_per_problem else variance
        variances.append(variance)
    in_range = jnp.stack([((v > 0) & (v < jnp.inf)).all() for v in variances]).all()
    too_short = unknowns.noise_per_problem & ~has_own_noise(p, unknowns).any()
    fault = jnp.select([~(usable & ok).any(), collinear, ~in_range, too_short], [1, 2, 3, 4], 0)

    def or_nan(learned: Any) -> Any:
        return jax.tree.map(lambda a: jnp.where(fault == 0, a, jnp.nan), learned)

    prior, noise = or_nan(prior) if unknowns.prior else prior, or_nan(noise) if unknowns.noise else noise
    info = Info(or_nan(each[..., 0, 0]), score.status[..., 0, 0])
    fitted = Fit._from_fields(prior, noise, or_nan(jnp.where(ok, each, 0).sum()), converged & (fault == 0), steps, info)
    return fitted, ok.all(), fault


@_learn.defjvp
def _learn_jvp(*_: Any) -> Any:
    raise TypeError(
        "fit has no derivative: wrap its arguments in jax.lax.stop_gradient. The gradient of the maximised "
        "evidence is then that of the log evidence that posterior gives for the fitted prior and noise."
    )


_fit = jit(_learn, static_argnums=(0, 1))


def _spanning_batch(p: Problem) -> tuple[Problem, Array]:
    """`p` with a y for every problem, and which of those are observed in a problem whose H and y are finite."""
    y = p.y
    for a in jax.tree.leaves(p):
        y += jnp.zeros_like(total(a), y.dtype)
    seen = observed(p) & jnp.ones_like(y, bool)
    finite = jnp.isfinite(y) & jnp.isfinite(p.H).all(-1, keepdims=True)
    return p.replace(y=y), seen & (total(seen & ~finite) == 0)


def _typical(a: Array, count: Array | int, axis: Any = None) -> Array:
    """The root mean square of `count` entries, or 1 if they are 0. No square overflows."""
    largest = jnp.abs(a).max(axis)
    size = largest * jnp.sqrt(abs2(a / largest).sum(axis) / count)
    return jnp.where(largest > 0, size, 1)


def _standardize(p: Problem, usable: Array) -> tuple[Problem, Array, Array, Array]:
    """Substitute θ = centre + basis θ′, so that the stacked H is orthonormal and the stacked y has no trend.

    Returns that problem, the basis, the centre, and whether the columns of H are collinear.
    """
    H = with_rank(p.H, p.y.ndim)
    shared = [axis for axis in range(H.ndim - 2) if H.shape[axis] == 1]
    share = usable.sum(shared, keepdims=True).astype(H.real.dtype) / jnp.maximum(usable.sum(), 1)

    def stacked(H: Array) -> Array:
        return jnp.where(share > 0, H, 0) * jnp.sqrt(share)

    basis = jnp.diag(1 / _typical(stacked(H), 1, range(H.ndim - 1))).astype(H.dtype)
    # Forming HᴴH squares the condition number, so a second pass mends what the first could not see.
    for _ in range(2):
        columns = stacked(matmul(H, basis))
        T, _, strengths = whitener(pooled_inner(columns, columns))
        basis = matmul(basis, T)
    collinear = ~(strengths[0] > 16 * roundoff(H.dtype) * strengths[-1])
    H = matmul(H, jnp.where(collinear, 0, basis))
    mean_y = jnp.where(usable, p.y / usable.sum(), 0).sum(shared, keepdims=True)
    centre = pooled_inner(jnp.where(share > 0, H, 0) + jnp.zeros_like(mean_y), mean_y)
    centre = jnp.where(collinear, 0, matmul(basis, centre))
    return p.replace(H=H, y=p.y - matmul(p.H, centre)), basis, centre, collinear
