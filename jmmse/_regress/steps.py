"""The posterior of the linear Gaussian model whose covariances are known only up to a factor σ².

The mean does not depend on σ, and the covariance is proportional to σ². So one solve at σ = 1 gives all. With ν
degrees of freedom, and κ = ½ for real numbers and 1 for complex ones, the evidence is peak · σ^(-2κν) exp(-κχ²/σ²). Its
integral under the prior 1/σ² is peak · Γ(κν) (κχ²)^(-κν).
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from .._base import density_power, finite, jit, operands, ratio_or_zero, safe_sqrt
from .._deferral import Outcome, as_solution
from .._gaussian import Gaussian
from .._info import Info
from .._observations import Observations
from .._penalty import Posed, as_results_of, pose, refused
from .._solver import Pending, Solution, Status, solve
from .._student import StudentT
from .._tails import MAX_DOF
from .refine import Doubt, refined
from .scale import at_any_scale, is_of_scale, log_peak

# From this argument on, what Stirling's series leaves out of log Γ is under the rounding of float64.
STIRLING = 1e4

Prior = Gaussian | StudentT | None


class _Regression(NamedTuple):
    """The problems, and what earlier data said of σ. A *misfit* is the root of a χ², and stays in the type's range."""

    posed: Posed
    earlier_sd: Array
    earlier_dof: Array  # 0 with no earlier data, and inf if σ is known

    @classmethod
    def of(cls, prior: Prior, data: Observations) -> "_Regression":
        earlier: Any = 0.0, 0.0
        if isinstance(prior, StudentT):
            prior, *earlier = prior._as_prior()
        elif prior is None:
            prior = Gaussian(jnp.full(data.H.shape[-1], 0.0), jnp.inf)
        posed = pose(data.problem_with_factor(prior), prior._cov)
        p = operands(posed.problem)
        return cls(posed._replace(problem=p), *(jnp.asarray(a, p.noise.real.dtype) for a in earlier))

    @property
    def earlier(self) -> tuple[Array, Array]:
        """The earlier misfit and its degrees of freedom. So many that no data move σ stand in for inf."""
        dof = jnp.minimum(self.earlier_dof, MAX_DOF)
        return self.earlier_sd * safe_sqrt(dof), dof

    def own_dof(self, s: Solution) -> Array:
        return finite(s.dof - self.posed.repeats)

    def with_noise_measured(self, s: Solution) -> Solution:
        return refused(s, ~(self.own_dof(s) + self.earlier_dof > 0), Status.UNDETERMINED, keep_models=True)

    def doubt(self, s: Solution, unit: Array | float) -> Doubt:
        earlier_misfit, earlier_dof = self.earlier
        return Doubt.of(self.posed.problem, s, unit, earlier_misfit, self.own_dof(s) + earlier_dof)

    def quick_outcome(self, first: Solution, implementation: str | None) -> Outcome:
        """From the solution at σ = 1, with the problems pending whose σ is too far from that."""
        s = self.with_noise_measured(first)
        doubt, peak = self.doubt(s, 1.0), log_peak(self.posed.problem, s, implementation)
        status = jnp.where(doubt.doubtful | is_of_scale(s.status), jnp.int32(Pending.DATA), s.status)
        return self.outcome(s._replace(status=status), doubt.misfit, peak, implementation)

    def full_outcome(self, first: Solution, implementation: str | None) -> Outcome:
        """The same with nothing pending."""
        s, unit = at_any_scale(self.posed.problem, first, implementation)
        s = self.with_noise_measured(s)
        peak = log_peak(self.posed.problem, s, implementation)
        return self.outcome(*refined(self.posed, s, unit, self.doubt(s, unit), implementation), peak, implementation)

    def outcome(self, s: Solution, misfit: Array, peak: Array, implementation: str | None) -> Outcome:
        own_dof, (earlier_misfit, earlier_dof) = self.own_dof(s), self.earlier
        noise_sd = jnp.hypot(misfit, earlier_misfit) * jnp.sqrt(ratio_or_zero(1.0, own_dof + earlier_dof))
        power = density_power(s.mean.dtype)
        log_evidence = peak + _log_integral(misfit, own_dof, earlier_misfit, earlier_dof, power)
        s = self.posed.corrected(s._replace(log_evidence=log_evidence, chi2=misfit**2), implementation, noise_sd)
        s = s._replace(**{k: jnp.where(s.status == 0, getattr(s, k), jnp.nan) for k in ("log_evidence", "chi2")})
        dof = own_dof + self.earlier_dof
        noise_sd, dof = (jnp.where(s.status == 0, a, jnp.nan)[..., 0, 0] for a in (noise_sd, dof))
        s = as_results_of(self.posed.problem, s)
        info = Info._from_solution(s)
        unscaled = Gaussian._from_solution(s)._with_summaries(Solution(cov=s.cov, var=s.var))
        return StudentT._from_fields(unscaled, noise_sd, dof), info, info.ok.all()


@partial(jit, static_argnames=("implementation", "fast_only"))
def start(prior: Prior, data: Observations, implementation: str | None, fast_only: bool) -> Any:
    """The outcome. With `fast_only` some problems may be pending, and what `finish` lacks comes after it."""
    regression = _Regression.of(prior, data)
    first = solve(regression.posed.problem, implementation)
    if not fast_only or regression.posed.added_rows:  # a solution that has been corrected cannot be taken up again
        return regression.full_outcome(first, implementation)
    rest = first._replace(mean=None, factor=None, slack=None, cov=None)
    return *regression.quick_outcome(first, implementation), rest


@partial(jit, static_argnames="implementation")
def with_summaries(prior: Prior, data: Observations, implementation: str | None) -> tuple[Outcome, Solution]:
    """For a trace, where the factor is then not computed unless it is read."""
    regression = _Regression.of(prior, data)
    outcome = regression.full_outcome(solve(regression.posed.problem, implementation), implementation)
    return outcome, outcome[0]._unscaled._summaries


@partial(jit, static_argnames="implementation")
def finish(
    prior: Prior, data: Observations, implementation: str | None, earlier: tuple[StudentT, Info, Solution]
) -> Outcome:
    post, info, rest = earlier
    s = as_solution(post._unscaled, info)
    first = rest._replace(mean=s.mean, factor=s.factor, slack=s.slack)
    return _Regression.of(prior, data).full_outcome(first, implementation)


def _log_integral(misfit: Array, dof: Array, earlier_misfit: Array, earlier_dof: Array, power: float) -> Array:
    """log Γ(κν) (κχ²)^(-κν) of all the data, less that of the earlier data if there are any.

    With a = κν and χ² of the earlier data, and d = κν of the new, the two nearly cancel if a is large. So this is
    log Γ(a + d) / (Γ(a) aᵈ) - d log(κχ² / a) - (a + d) log(1 + the ratio of the new χ² to the earlier).
    """
    tiny, has_earlier = jnp.finfo(misfit.dtype).tiny, earlier_dof > 0
    log_own, log_earlier = (2 * jnp.log(jnp.where(a > 0, a, tiny)) + math.log(power) for a in (misfit, earlier_misfit))
    a, d = power * jnp.where(has_earlier, earlier_dof, 1), power * jnp.where(dof + earlier_dof > 0, dof, 1)
    log_gamma = gammaln(d + jnp.where(has_earlier, a, 0))
    stirling = (a + d - 0.5) * jnp.log1p(d / a) - d - d / (a + d) / (12 * a)
    log_ratio = jnp.where(a > STIRLING, stirling, log_gamma - gammaln(a) - d * jnp.log(a))
    given_earlier = log_ratio - d * (log_earlier - jnp.log(a)) - (a + d) * jnp.logaddexp(0, log_own - log_earlier)
    return jnp.where(has_earlier, given_earlier, log_gamma - d * log_own)
