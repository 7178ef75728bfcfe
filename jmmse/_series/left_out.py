"""Each reading from all the others, which the gradient of the evidence already holds.

With S the covariance of all the readings, λ = S⁻¹(y - E y) and Π = S⁻¹, a reading that is left out has mean y - λ / Π
and variance 1 / Π, from the diagonal. The gradient of -χ² / 2 is -λ in y and λλᵀ / 2 in the noise. That of the
log normalizer, which is the rest of the log evidence, is -Π / 2 in the noise.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._base import Results, finite, roundoff
from .._solver import MAX_MEAN_SHIFT, Status
from .problem import OF_FIT, Series
from .rules import pull_back, run

# One pass backwards gives both λ and Π. With this little weight on χ², an outlier's λ² cancels no digit of Π.
CHI2_WEIGHT = 2.0**-50
# Of a Π that is 0, the arithmetic leaves less than this share of its neighbours'.
RESIDUE = roundoff(jnp.float64) ** (2 / 3)


def leave_one_out(s: Series) -> Results:
    """The `mean` and the `var` of each reading, beside the filter's results `OF_FIT`."""
    fit = run(s, [*OF_FIT, "innovation_var"])
    innovation_var, noise = lax.stop_gradient((fit.pop("innovation_var"), s.diagonal_of_noise(s.noise)))
    observed = noise != jnp.inf if s.mask is None else (noise != jnp.inf) & s.mask
    # The recursion drops an exact reading that it already knows, and Π then says nothing of those that told it.
    fit = _refusing(fit, observed & (innovation_var == 0), Status.ILL_CONDITIONED)
    failed = fit["status"] != 0

    # A series that failed has no gradient to ask for.
    one = jnp.where(failed, 0, 1).astype(s.y.dtype)
    events = {"y": (s.steps, s.m), "noise": (s.steps, s.noise.shape[-1])}
    slopes = pull_back(s, failed, {"log_normalizer": one, "chi2": one * (-CHI2_WEIGHT / 2)}, events)
    multiplier = -slopes["y"] / CHI2_WEIGHT
    precision = -multiplier * slopes["y"] - 2 * s.diagonal_of_noise(slopes["noise"])

    is_flat = ~observed | failed | _is_alone(lax.stop_gradient(precision), innovation_var == jnp.inf, noise, fit["dof"])
    var = 1 / jnp.where(is_flat, 1, precision)
    moments = {"mean": jnp.where(is_flat, 0, finite(s.y) - multiplier * var), "var": jnp.where(is_flat, jnp.inf, var)}
    # The states may hardly depend on a reading whose rounding is all that the others would leave unexplained.
    is_blurred = ~is_flat & ((s.input_roundoff * s.y) ** 2 > MAX_MEAN_SHIFT**2 * var)
    fit = _refusing(fit, is_blurred, Status.IMPRECISE_Y)
    return fit | {name: jnp.where(fit["status"] != 0, jnp.nan, a) for name, a in moments.items()}


def _refusing(fit: Results, is_at_fault: Array, status: Status) -> Results:
    """`fit`, with this `status` for each series that has a reading at fault."""
    at_step = is_at_fault.any(-1, keepdims=True)
    refused = (fit["status"] == 0) & at_step.any(-2, keepdims=True)
    verdict = {"status": jnp.int32(status), "step": at_step.argmax(-2, keepdims=True).astype(jnp.int32)}
    return {name: jnp.where(refused, verdict.get(name, jnp.nan), a) for name, a in fit.items()}


def _is_alone(precision: Array, is_diffuse: Array, noise: Array, dof: Array) -> Array:
    """Which readings alone determine a flat direction. Sensors may differ in units, so each is judged by its own Π."""
    of_sensor = precision.max(-2, keepdims=True)
    scale = jnp.maximum(of_sensor, jnp.minimum(of_sensor.max(-1, keepdims=True), 1 / noise))
    return is_diffuse & ((precision <= RESIDUE * scale) | (dof == 0))
