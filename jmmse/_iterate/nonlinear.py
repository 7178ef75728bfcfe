"""The Gaussian at the mode of a nonlinear model's posterior."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arguments import (
    COORDINATES,
    OBSERVATIONS,
    as_array,
    broadcast_batches,
    check_implementation,
    check_vectors,
    pair_labels,
    split_mask,
)
from .._base import float_type, jit, with_promotion, with_rank
from .._gaussian import Gaussian
from .._info import Info, raise_if_known
from .._observations import Observations, check_data
from .._solver import Noise, Solution, Status
from .arguments import check_function, check_real, checked_args, checked_steps, of_one_problem
from .batches import shared
from .coordinates import coordinates
from .linearised import Inputs, Model, as_mode
from .loop import iterate
from .mode import Data, Descend, Examine, Search
from .traced import Traced, trace

CAUSES = {
    Status.INVALID_H: "f or its derivative is NaN or inf at the start, in a row that is observed. Pass a start at which "
    "both are finite (the default is the prior's mean), look for NaN in start and args, or leave that row out with mask.",
    Status.UNDETERMINED: "where the search ended, f does not change along a direction in which the prior is flat. Give "
    "that coordinate a finite prior variance, add observations, or pass a start nearer the answer.",
    Status.ILL_CONDITIONED: "where the search ended, the derivatives of f in its unknowns are so nearly dependent that "
    "rounding could change the answer. Drop a redundant unknown, narrow the prior, or pass a start nearer the answer.",
    Status.IMPRECISE_Y: "y, or an unknown's part in it, is so large beside the noise that rounding hides the mode. "
    "Subtract a reference from y and f, or from that unknown, or give a noise of 0 if y is exact.",
    Status.OVERFLOW: "a number in the problem or in its answer is too large for this precision, such as χ² at the "
    "start. Pass a start nearer the answer, or rescale y, f, the noise and the prior to units nearer 1.",
}


def laplace(
    prior: Gaussian,
    f: Callable[..., Any],
    y: Any,
    *,
    noise: Any,
    args: tuple[Any, ...] = (),
    start: Any = None,
    max_steps: int = 100,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Gaussian, Info]:
    """The Gaussian at the posterior's mode, given y = f(θ, *args) + w, for a batch of independent problems.

    Its covariance is that of `posterior` for f linearised at the mode. With a flat prior this is nonlinear least
    squares. Each problem takes damped Gauss-Newton steps until it has arrived, and the unknowns need no scaling. A step
    to where f is not finite is shortened. Status ``OK`` means within a twentieth of a standard deviation of a local
    mode, by the true curvature. Derivatives are those of the answer, and reach what f closes over.

    Args:
        prior: A real `Gaussian` over n coordinates.
        f: Written in JAX for one problem, from shape ``(n,)`` to ``(m,)``. It needs two derivatives in forward mode.
        y: Real, of shape ``(..., m)``.
        noise, mask, check, implementation: As for `posterior`.
        args: Arrays that differ between problems, each with the batch's axes first. Close over what they share.
        start: Shape ``(..., n)``. The default is the prior's mean.
        max_steps: For each problem. One that needs more has status ``NOT_CONVERGED``, and keeps its last point.

    Returns:
        The posterior, and an `Info`. Its ``chi2`` is that of f itself, prior term included, and its evidence is that
        of the linearised model.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> t = np.array([0.0, 1.0, 2.0, 3.0])
    >>> flat = jmmse.Gaussian([1.0, 1.0], np.inf)
    >>> post, info = jmmse.laplace(flat, lambda p: p[0] * jnp.exp(-p[1] * t), [8.1, 3.9, 2.0, 1.1], noise=0.01)
    >>> print(f"{post.mean[1]:.2f} ± {post.std[1]:.2f}, χ² = {info.chi2:.1f}")
    0.70 ± 0.02, χ² = 2.1
    """
    if not isinstance(prior, Gaussian):
        raise TypeError(f"prior must be a jmmse.Gaussian(mean, cov), not {type(prior).__name__}.")
    check_function(f, "f", "f(theta, *args)")
    check_implementation(implementation)
    data, start, batch = _checked(prior, y, noise, mask, start)
    args = checked_args(args, batch, "prior, y, noise, mask and start")
    dtype = with_promotion(float_type)(data.y, *jax.tree.leaves((prior, data.noise, start)))
    traced, constants = _traced(f, prior._size, data.y.shape[-1], dtype, args, len(batch))
    inputs = Inputs(prior, data, constants, args)
    post, info, all_ok = _laplace(Model(traced, implementation), inputs, start, checked_steps(max_steps), len(batch))
    if check:
        raise_if_known(info, all_ok, CAUSES)
    return post._with_labels(data.labels.of(COORDINATES)), info


def _checked(prior: Gaussian, y: Any, noise: Any, mask: Any, start: Any) -> tuple[Observations, Any, tuple[int, ...]]:
    """The observations, the start, and the batch's shape."""
    n, shape, batches = prior._size, np.shape(split_mask(y, "y")[0]), {"prior": prior.batch_shape}
    if not shape or not shape[-1]:
        raise ValueError(f"y must have shape (..., m) with m ≥ 1, not {shape}. For one observation, pass [y].")
    array = None if start is None else as_array(start, "start")
    if array is not None:
        check_vectors("start", array.shape, n, "an entry for each coordinate of the prior")
        batches["start"] = array.shape[:-1]
    data = check_data(np.zeros((shape[-1], n), bool), y, noise, mask, "y", f"y has {shape[-1]} entries", batches)
    check_real(prior=prior, y=data.y, noise=data.noise, start=array)
    labels = pair_labels(
        prior=(prior, COORDINATES),
        start=(start, COORDINATES),
        y=(y, OBSERVATIONS),
        noise=(data.noise, OBSERVATIONS),
        mask=(mask, OBSERVATIONS),
    )
    masks = {f"mask {i}": a.shape[:-1] for i, a in enumerate(data.masks)}
    batch = broadcast_batches(**batches, **masks, y=shape[:-1], noise=data.noise._batch_shape)
    return data._replace(labels=labels), array, batch


def _traced(f: Callable[..., Any], n: int, m: int, dtype: Any, args: Any, rank: int) -> tuple[Traced, list[Array]]:
    """f for unknowns of this type, or of the wider one that it returns."""

    def checked(value: Any) -> Array:
        if not isinstance(value, (jax.Array, np.ndarray)):
            raise TypeError(f"f must return one array, of shape ({m},), not {type(value).__name__}. Use jnp.stack.")
        if value.shape != (m,):
            raise ValueError(
                f"f must return shape ({m},), since y has {m} entries, not {value.shape}. It is written for one "
                "problem: pass what differs between problems in args, and give y the batch's axes."
            )
        check_real(**{"What f returns": value})
        return jnp.asarray(value, with_promotion(float_type)(value, dtype))

    traced, constants = trace(f, checked, jax.ShapeDtypeStruct((n,), dtype), *of_one_problem(args, rank))
    return (traced, constants) if traced.result.dtype == dtype else _traced(f, n, m, traced.result.dtype, args, rank)


@partial(jit, static_argnames=("model", "rank"))
def _laplace(model: Model, inputs: Inputs, start: Any, max_steps: Any, rank: int) -> tuple[Gaussian, Info, Array]:
    inputs = inputs._replace(data=inputs.data._replace(H=inputs.data.H.astype(model.f.result.dtype)))
    found = _search(model, *lax.stop_gradient((inputs, start)), max_steps, rank)
    theta = as_mode(model, found.theta, found.status == Status.OK, inputs)
    s = model.solve_at(theta, inputs)

    chi2, searched = found.chi2[..., None, None], found.status[..., None, None]
    is_short = searched == Status.NOT_CONVERGED
    status = jnp.where(is_short | (s.status == 0), searched, s.status)
    # At the mode the linearised model has the χ² of f. Short of it, that model promises a smaller one.
    s = s._replace(
        mean=theta[..., None],
        chi2=jnp.where(is_short, chi2, s.chi2),
        log_evidence=s.log_evidence - jnp.where(is_short, chi2 - s.chi2, 0) / 2,
    )
    kept = {name: getattr(s, name) for name in ("mean", "factor", "log_evidence", "chi2", "dof")}
    kept = {name: jnp.where((status == 0) | is_short, a, jnp.nan) for name, a in kept.items()}
    s = Solution(**kept, slack=s.slack, status=status)
    info = Info._from_solution(s)
    return Gaussian._from_solution(s), info, info.ok.all()


def _search(model: Model, inputs: Inputs, start: Array | None, max_steps: Any, rank: int) -> Search:
    p = inputs.data.problem(inputs.prior)
    (m, n), noise = p.H.shape, Noise.of(p)
    z = coordinates(inputs.prior, start, p.H.dtype, model.implementation)
    is_exact, noise = noise.sd == 0, noise._replace(sd=jnp.where(noise.sd == 0, 1, noise.sd))
    z, noise, y, is_exact = jax.tree.map(lambda a: with_rank(a, rank + 2), (z, noise, p.y, is_exact))
    constants, max_steps = shared((inputs.constants, max_steps), rank)
    data = Data(y[..., 0], noise, is_exact[..., 0], z.F, z.is_flat[..., 0], constants, inputs.args, max_steps)
    stages = Descend(model.f, model.implementation), Examine(model.f, model.implementation)
    jacobians = 4 * m * (n + 1) * p.H.dtype.itemsize
    return iterate(stages, Search.at(z.theta[..., 0], z.z[..., 0]), data, rank, jacobians)
