"""Each observation predicted from all the others, in closed form.

y is Gaussian with covariance S = HPHᴴ + R. With Π = S⁻¹ and λ = Π(y - Hμ), its entry i given the others has mean
y_i - λ_i / Π_ii and variance 1 / Π_ii. The solve has both at hand, for a flat prior too.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._arguments import OBSERVATIONS, check_implementation
from ._base import (
    Outputs,
    Results,
    anywhere,
    diagonal,
    every,
    finite,
    in_float64,
    jit,
    matmul,
    nan_unless,
    operands,
    ratio_or_zero,
    roundoff,
    sum_along,
    total,
    with_promotion,
)
from ._covariance import LeftOut
from ._gaussian import Gaussian
from ._info import Info, raise_if_known
from ._observations import Observations, observations
from ._penalty import as_results_of, pose, refused
from ._solver import (
    ARITHMETIC_ROUNDINGS,
    MAX_SD_CHANGE,
    PREFER_KERNEL,
    RANK_ROUNDINGS,
    Form,
    Noise,
    Problem,
    Solution,
    Status,
    describe_output,
    may_have_shifts,
    observed,
    prior_spread,
    solve,
    split_flat,
    where_needed,
)

# Only a row whose leverage is within this of 1 may be alone in determining a direction. Rounding that hid one behind a
# lower leverage would have had the problem refused.
HIGH_LEVERAGE = 1e-2
# Within this of 1, the difference may be the arithmetic's residue.
RESIDUE_OF_LEVERAGE = 1e-9

_NOISE_FAR_OFF = (
    "If y scatters far more than the noise says, as in ridge regression with noise=1.0, divide y by its standard "
    "deviation."
)
_CAUSES = {
    Status.ILL_CONDITIONED: "exact rows (noise 0) repeat each other or what the prior holds to be certain, or rounding "
    "H could change the answer. Mask the repeats or give a positive noise. Subtract a reference from a column that is "
    "far from 0 beside its spread, and drop columns that are nearly dependent. " + _NOISE_FAR_OFF,
    Status.IMPRECISE_Y: "y is so large beside its noise that rounding it could change the answer. Subtract a "
    "reference from y. " + _NOISE_FAR_OFF,
}


def leave_one_out(
    prior: Gaussian,
    H: Any,
    y: Any,
    *,
    noise: Any,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Gaussian, Info]:
    """The predictive distribution of each y[i], noise included, given all the other rows of y = Hθ + w.

    This is cross-validation at about the cost of one solve. To validate kriging, give the joint Gaussian of the
    sites as the prior, and the identity as H. Leading axes broadcast.

    Args:
        prior: A `Gaussian` over n coordinates.
        H, y, noise, mask, check, implementation: As for `posterior`.

    Returns:
        A `Gaussian` over the m rows, with a diagonal covariance, and the `Info` of `posterior`. A row that is masked,
        or that alone determines a flat direction of the prior, has variance inf and mean 0. So ``log_prob(y)`` is the
        sum of the other rows' scores.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> left_out, _ = jmmse.leave_one_out(jmmse.Gaussian([0.0], np.inf), np.ones((3, 1)), [1.0, 2.0, 6.0], noise=1.0)
    >>> np.round(left_out.mean.tolist(), 3).tolist(), np.round(left_out.var.tolist(), 3).tolist()
    ([4.0, 3.5, 1.5], [1.5, 1.5, 1.5])
    """
    if not isinstance(prior, Gaussian):
        raise TypeError(
            f"prior must be a jmmse.Gaussian(mean, cov), not {type(prior).__name__}. Under a Mixture no row's "
            "prediction is Gaussian: call posterior with mask=~np.eye(m, dtype=bool), which leaves out each in turn."
        )
    check_implementation(implementation)
    data = observations(prior._size, prior.batch_shape, H, y, noise, mask, prior)
    if not data.H.shape[-2]:
        raise ValueError("H has no row to leave out.")
    left_out, info, all_ok = _leave_one_out(prior, data, implementation)
    if check:
        raise_if_known(info, all_ok, _CAUSES)
    return left_out._with_labels(data.labels.of(OBSERVATIONS)), info


@partial(jit, static_argnames="implementation")
def _leave_one_out(prior: Gaussian, data: Observations, implementation: str | None) -> tuple[Gaussian, Info, Array]:
    given = data.problem_with_factor(prior)
    posed = pose(given, prior._cov)
    p, (m, n) = operands(posed.problem), given.H.shape[-2:]
    s = posed.solve_problem(implementation, ["multiplier", "precision"])
    flat = split_flat(lax.stop_gradient(p.prior), p.prior_form, n)[0]
    is_open, is_imprecise, correction = _judge_rows(*lax.stop_gradient((p, s)), flat, implementation)
    is_open, is_imprecise = is_open[..., :m, :], is_imprecise[..., :m, :]
    s, multiplier = s._replace(precision=s.precision + correction), s.multiplier[..., :m, :]
    # The solver drops an exact row that repeats others, and S⁻¹ then says nothing of either.
    s = refused(s, _has_repeats(p, flat, s.dof) | ~every(~is_imprecise), Status.ILL_CONDITIONED)
    s = posed.corrected(s, implementation)

    variance = 1 / jnp.where(is_open | jnp.isnan(s.precision), 1, s.precision)
    # With no `where` over all the entries, XLA can fuse the mean into a loss, and never store it.
    # It is formed from vectors: a loss into which columns are fused may run without SIMD.
    is_predicted, y = (~is_open[..., 0]).astype(variance.dtype), jnp.where(observed(given), given.y, 0)[..., 0]
    residual = _times(multiplier[..., 0], variance[..., 0] * is_predicted)
    mean = (y * is_predicted - residual + nan_unless(s.status[..., 0] == 0, variance))[..., None]
    variance = jnp.where(jnp.isnan(s.precision), jnp.nan, jnp.where(is_open, jnp.inf, variance))
    s = as_results_of(p, s._replace(mean=mean))
    info = Info._from_solution(s)
    return Gaussian._from_fields(s.mean[..., 0], LeftOut._from_fields(variance[..., 0])), info, info.ok.all()


@jax.custom_jvp
def _times(multiplier: Array, variance: Array) -> Array:
    """The product, where the NaN of a failed problem stays out of the gradient of a variance that all share."""
    return multiplier * variance


_times.defjvps(
    with_promotion(lambda change, _, multiplier, variance: change * variance),
    with_promotion(lambda change, _, multiplier, variance: finite(multiplier) * change),
)


def _has_repeats(p: Problem, flat: Array, dof: Array) -> Array:
    def counted() -> Array:
        return dof < total(observed(p)) - total(flat)

    has_exact = anywhere(p.noise == 0) if p.noise_form == Form.DIAGONAL else p.noise_factor is not None
    return lax.cond(has_exact, counted, lambda: jnp.zeros_like(dof, bool))


def _judge_rows(p: Problem, s: Solution, flat: Array, implementation: str | None) -> tuple[Array, ...]:
    """For each row, (m, 1): whether the others say nothing of it, whether rounding H could change what they say, and
    what its `precision` has lost to the difference 1 - leverage.
    """
    precision, has_flat = s.precision, flat.any(-2, keepdims=True)
    is_open = ~observed(p) | (precision <= 0)
    suspect = ~is_open & _may_be_alone(p, s, flat)

    def judged() -> tuple[Array, ...]:
        like, models = {"alone": suspect, "imprecise": suspect, "precision": precision}, p.without_data()
        found = where_needed(like, ~every(~suspect), _judge_in_float64, models, implementation=implementation)
        correction = jnp.where(suspect, finite(found["precision"] - precision), 0)
        is_alone = suspect & has_flat & found["alone"]
        return is_open | is_alone, suspect & ~is_alone & found["imprecise"], correction

    return lax.cond(anywhere(suspect), judged, lambda: (is_open, jnp.zeros_like(suspect), jnp.zeros_like(precision)))


def _judge_in_float64(p: Problem, implementation: str | None) -> Results:
    rows = describe_output("precision", p)
    outputs = rows, *(rows._replace(name=name, dtype=jnp.dtype(bool)) for name in ("alone", "imprecise"))
    return in_float64(_Alone(p.input_roundoff, implementation), p.replace(slack=None), outputs)


def _may_be_alone(p: Problem, s: Solution, flat: Array) -> Array:
    """A cheap bound on what `_Alone` finds, from two on the column K_i of the gain.

    Under a proper prior it is at most that prior's spread times √Π_ii. Under any, it is at most the posterior's over
    the noise's standard deviation.
    """
    (m, n), variances = p.H.shape[-2:], p.noise if p.noise_form == Form.DIAGONAL else diagonal(p.noise)
    unexplained, allowed = s.precision * variances, (MAX_SD_CHANGE / 2) ** 2

    def leak_across(spread: Array) -> Array:
        terms = sum_along(jnp.abs(finite(p.H)) * spread.mT, -1)
        return total(jnp.where(observed(p), s.precision * (p.input_roundoff * terms) ** 2, 0))

    spread = prior_spread(split_flat(p.prior, p.prior_form, n)[1], p.prior_form)
    is_vague = (leak_across(jnp.where(flat, 0, spread)) > allowed) & (variances > 0)
    is_loose = flat.any(-2, keepdims=True)
    # With few rows all have a high leverage, so the posterior's variances are worth computing.
    if m < n and may_have_shifts(p) and p.noise_form == Form.DIAGONAL:
        leak = leak_across(jnp.where(flat, jnp.sqrt(s.var), 0))
        is_loose &= ~(leak <= allowed * unexplained) | (unexplained < RESIDUE_OF_LEVERAGE)
    return (is_loose | is_vague) & (unexplained < HIGH_LEVERAGE)


@dataclasses.dataclass(frozen=True)
class _Alone:
    """Which rows alone determine a flat direction, but for rounding, and which come too near that to be predicted.

    A row's column of the gain is the direction that it determines, and Π_ii is the squared length of what the other
    rows and the prior see of that. It is the χ² of a y that is 1 in that row, so rounding H moves its root by what the
    solver calls the leak: each row j by its terms, weighted by Π_jj. A precise row that the fit follows has no say.
    """

    u: float
    implementation: str | None

    def __call__(self, p: Problem, _: Outputs) -> Results:
        # As float64 inputs, the rows of high leverage are solved for without the difference 1 - leverage.
        s = solve(p.replace(only_evidence=True), self.implementation or PREFER_KERNEL, ["gain", "precision"])
        noise, K = Noise.of(p), jnp.abs(s.gain)
        H = jnp.abs(noise.masked(p.H))
        own = ratio_or_zero((H * K.mT).sum(-1, keepdims=True), noise.sd) ** 2
        leak = (matmul(matmul(H.mT, s.precision * H), K) * K).sum(-2)[..., None]
        residue = ARITHMETIC_ROUNDINGS * roundoff(p.H.dtype)
        of_noise = residue**2 * own if noise.factor is None else residue * own * noise.sd**2 * noise.precision()
        alone = s.precision <= (2 * RANK_ROUNDINGS * self.u + residue) ** 2 * leak + of_noise
        imprecise = self.u**2 * leak > MAX_SD_CHANGE**2 * s.precision
        return {"alone": alone, "imprecise": imprecise, "precision": s.precision}
