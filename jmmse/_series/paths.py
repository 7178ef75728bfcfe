"""Whole paths of the state, as smoothed means.

Add to the prior's mean, to each drift and to each reading a draw of its own noise. The smoothed mean of that series is
then a draw from the posterior. All such series share their covariances, and none simulates a state that could grow.
"""

import jax
import jax.numpy as jnp
from jax import Array

from .._base import Results, eye_like
from .._covariance import Covariance, Dense
from .._gaussian import Gaussian, draw_finite, for_solver
from .arguments import Arguments
from .problem import OF_FIT


def perturbed(key: Array, a: Arguments, count: int, implementation: str | None) -> Arguments:
    """With a new first batch axis: the series as they are, and then one for each path."""
    (steps, m), n = a.y.shape[-2:], a.prior._size

    def disturbance(key: Array, cov: Covariance, *shape: int) -> Array:
        zeros = jnp.zeros((count, *a.batch_shape, *shape, 1), a.dtype)
        draws = draw_finite(key, zeros, for_solver(cov), implementation)[..., 0]
        return jnp.pad(draws, [(1, 0)] + [(0, 0)] * (draws.ndim - 1))

    noise = a.noise
    if isinstance(noise, Dense) and a.mask is not None:  # what lies under the mask need be no covariance
        noise = Dense._from_fields(
            jnp.where(a.mask[..., None] & a.mask[..., None, :], noise.matrix, eye_like(noise.matrix))
        )
    for_start, for_steps, for_readings = jax.random.split(key, 3)
    return a._replace(
        prior=Gaussian._from_fields(a.prior._mean + disturbance(for_start, a.prior._cov, n), a.prior._cov),
        drift=(0 if a.drift is None else a.drift) + disturbance(for_steps, a.process_noise, steps, n),
        y=a.y + disturbance(for_readings, noise, steps, m),
    )


def as_paths(results: Results) -> Results:
    """From the results of the `perturbed` series. A series fails if any of its paths does."""
    status, step = results["status"], results["step"]
    is_first_failure = (status != 0) & (jnp.cumsum(status != 0, 0) == 1)
    failed = is_first_failure.any(0)
    verdict = {
        "status": jnp.where(is_first_failure, status, 0).max(0),
        "step": jnp.where(is_first_failure, step, -1).max(0),
    }
    drawn = jnp.where(results["var"] == jnp.inf, jnp.nan, results["mean"][1:])
    numbers = {name: results[name][0] for name in OF_FIT if name not in verdict} | {"mean": drawn}
    return verdict | {name: jnp.where(failed, jnp.nan, a) for name, a in numbers.items()}
