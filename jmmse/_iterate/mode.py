"""The search for one problem's posterior mode, in the coordinates z of coordinates.py.

It minimises χ² = |r|² + |z|², for the whitened residual r and the z that are not flat. Each step solves the linearised
problem, with Levenberg's damping in units of each coordinate's conditional posterior variance. Exact rows are
constraints c = 0, which each step meets to first order, and which add a penalty ν|c| to χ² when steps are compared.

Small steps do not show that the search has arrived: they are small at a saddle too, and wherever f bends enough to
flatten χ². So the verdict is left to Newton's step, on the true curvature.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import matmul, roundoff
from .._solver import Form, Noise, Problem, Solution, Status, first_fault, solve
from .batches import choose
from .loop import DONE
from .newton import TOLERANCE, backtrack, conjugate, times
from .slopes import linearise, weighted_hessian
from .traced import Traced

DESCEND, EXAMINE = range(2)
# The damping starts at the first, falls by the second after a good step, and grows by the third after a rejected one.
FIRST_DAMPING, LOWERING, RAISING = 1e-2, 1 / 3, 4.0
# The damping keeps the columns this many roundings from dependence, so that the solver refuses no step.
LEAST_DAMPING_ROUNDINGS = 1e3
# What f and χ² may be off by, in roundings of their terms.
ROUNDINGS = 8.0
# If one rounding of f is more than this many standard deviations of the noise, no mode can be told from its neighbours.
MAX_BLUR = 0.05
# A true curvature under this share of the linearised one is a valley of equal modes.
LEAST_BEND = 1e-3


class Data(NamedTuple):
    """Of one problem."""

    y: Array
    noise: Noise  # with a standard deviation of 1 in the exact rows
    is_exact: Array
    F: Array
    is_flat: Array
    constants: list[Array]
    args: tuple[Any, ...]
    max_steps: Array


class Search(NamedTuple):
    """The best point so far, and the next trial."""

    theta: Array
    z: Array
    step: Array  # in z
    chi2: Array
    violation: Array  # |c|
    penalty: Array  # ν
    promised: Array  # the gain of the step, if f were linear
    slack: Array  # the loss that rounding could explain
    damping: Array
    steps: Array
    status: Array
    stage: Array

    @classmethod
    def at(cls, theta: Array, z: Array) -> "Search":
        """The first trial is the start itself."""
        zero, count = jnp.zeros(theta.shape[:-1], theta.dtype), jnp.zeros(theta.shape[:-1], jnp.int32)
        numbers = zero + jnp.inf, zero, zero, zero, zero, zero + FIRST_DAMPING / LOWERING
        return cls(theta, z, jnp.zeros_like(z), *numbers, count - 1, count, count + DESCEND)

    @property
    def merit(self) -> Array:
        return self.chi2 + self.penalty * self.violation


@dataclasses.dataclass(frozen=True)
class _Stage:
    f: Traced
    implementation: str | None

    def predict(self, data: Data) -> Any:
        return lambda theta: self.f(data.constants, theta, *data.args)

    def solve(self, data: Data, A: Array, r: Array, mean: Array, precision: Array, extras: Collection[str]) -> Solution:
        """Of r = A step + w, under a diagonal prior on the step."""
        # Far from the mode r is so large that the solver would refuse it as imprecise. The answer is linear in it.
        size = jnp.maximum(jnp.abs(r).max(), 1)
        noise = jnp.where(data.is_exact, 0, 1).astype(r.dtype)
        mean, prior, r, noise = (a[:, None] for a in (mean / size, 1 / precision, r / size, noise))
        s = solve(
            Problem(mean, prior, None, A, r, noise, None, Form.DIAGONAL, Form.DIAGONAL), self.implementation, extras
        )
        multiplier = None if s.multiplier is None else s.multiplier[:, 0] * size
        return Solution(
            s.mean[:, 0] * size, s.factor, chi2=s.chi2[0, 0] * size**2, status=s.status[0, 0], multiplier=multiplier
        )


class Descend(_Stage):
    """Try the step. If it gains, solve for the next one, and otherwise shorten it."""

    def __call__(self, s: Search, data: Data) -> Search:
        value, slopes = linearise(self.predict(data), s.theta + times(data.F, s.step), data.F)
        r, A = _whitened(data, (data.y - value)[:, None])[:, 0], _whitened(data, slopes)
        trial = _moved(s, data, r)._replace(steps=s.steps + 1)
        gained = s.merit - trial.merit
        information = times(A.T**2, 1 - data.is_exact.astype(A.dtype))  # not finite if any row of A is not
        accepted = jnp.isfinite(trial.merit) & jnp.isfinite(information).all() & (gained >= -s.slack)

        # Nielsen's rule: the damping stays as it is if the step gained half of what it promised.
        ratio = jnp.where(s.promised > 0, gained / s.promised, 1)
        damping = s.damping * jnp.where(accepted, jnp.clip(1 - (2 * ratio - 1) ** 3, LOWERING, 2), RAISING)
        damping = jnp.clip(damping, (LEAST_DAMPING_ROUNDINGS * roundoff(r.dtype)) ** 2, 1 / roundoff(r.dtype))
        # NaN would send the whole block down the solver's slow path.
        trial = self._with_step(
            trial._replace(damping=damping), data, *(jnp.where(accepted, a, 0) for a in (A, r, information))
        )
        share = backtrack(s.promised, gained)
        shorter = s._replace(step=share * s.step, promised=share * s.promised, steps=trial.steps)
        s = choose(accepted, trial, shorter._replace(damping=damping))

        has_slowed = accepted & ~(s.promised * (1 + s.damping) > TOLERANCE**2)
        has_no_start = ~jnp.isfinite(s.chi2)  # the last solve says if that is the fault of f or of the model
        fault = jnp.where(jnp.isfinite(data.noise.masked(data.y[:, None])).all(), Status.OVERFLOW, Status.INVALID_Y)
        stage = jnp.where(has_slowed | (s.steps >= data.max_steps), EXAMINE, s.stage)
        return s._replace(stage=jnp.where(has_no_start, DONE, stage), status=first_fault((has_no_start, fault)))

    def _with_step(self, s: Search, data: Data, A: Array, r: Array, information: Array) -> Search:
        """The prior and the damping are both diagonal, and so make one prior on the step."""
        of_prior = jnp.where(data.is_flat, 0, 1).astype(r.dtype)
        information += of_prior
        of_damping = s.damping * jnp.where(information > 0, information, 1)
        precision = of_prior + of_damping
        z = jnp.where(data.is_flat | ~jnp.isfinite(s.z), 0, s.z)
        solved = self.solve(data, A, r, -z / precision, precision, ["multiplier"])
        s = s._replace(step=solved.mean, penalty=_penalty(data, solved.multiplier))
        return s._replace(promised=s.merit - solved.chi2 - (z**2 * of_damping / precision).sum())


class Examine(_Stage):
    """Finish with Newton's step if that is short and gains. Otherwise it is the next trial."""

    def __call__(self, s: Search, data: Data) -> Search:
        f, u = self.predict(data), roundoff(s.theta.dtype)
        value, J = linearise(f, s.theta, jnp.eye(len(s.theta), dtype=s.theta.dtype))
        r, A = _whitened(data, (data.y - value)[:, None])[:, 0], matmul(_whitened(data, J), data.F)
        z = jnp.where(data.is_flat, 0, s.z)
        solved = self.solve(data, A, r, -z, jnp.where(data.is_flat, 0, 1).astype(r.dtype), ["multiplier"])

        # Along the columns of the posterior's factor G, χ² / 2 has curvature I - GᵀSG, and I once it is linearised.
        G, observed = solved.factor, data.noise.observed[:, 0]
        pull = times(G.T, times(A.T, jnp.where(data.is_exact, 0, r)) - z)
        weights = data.noise.unwhiten(solved.multiplier[:, None])[:, 0]
        S = weighted_hessian(f, s.theta, matmul(data.F, G), weights, observed)
        axes = conjugate(jnp.eye(len(G), dtype=G.dtype) - S, LEAST_BEND)
        slopes = times(axes.directions.T, pull)
        lengths = axes.newton(slopes, 1 + 10 * _length(pull))
        newton = times(axes.directions, lengths)
        # The solver's step is G pull, and whatever restores the exact rows.
        step = solved.mean + times(G, newton - pull)

        rounding = (
            u * jnp.where(observed, jnp.abs(data.y) + times(jnp.abs(J), jnp.abs(s.theta)), 0) / data.noise.sd[:, 0]
        )
        blur = jnp.where(data.is_exact, 0, rounding).max()
        penalty = _penalty(data, solved.multiplier)
        slack = ROUNDINGS * (u * s.chi2 + times(rounding, jnp.where(data.is_exact, penalty, jnp.abs(r) + rounding)))
        promised = times(lengths, slopes) + penalty * s.violation
        s = s._replace(step=step, promised=promised, penalty=penalty, slack=slack, damping=s.damping * LOWERING)
        last = _moved(s, data, _whitened(data, (data.y - f(s.theta + times(data.F, step)))[:, None])[:, 0])

        is_near = jnp.maximum(_length(newton), _length(pull)) <= 1.5 * TOLERANCE + len(G) ** 0.5 * blur
        # Newton's step doubles the digits to which an exact row holds.
        is_feasible = ~(data.is_exact & (jnp.abs(r) > rounding / u**0.5)).any()
        has_arrived = is_near & is_feasible & ~axes.is_negative.any() & (last.merit <= s.merit + slack)
        is_spent = s.steps >= data.max_steps
        status = first_fault(
            (is_spent & ~has_arrived, Status.NOT_CONVERGED),
            (solved.status != 0, solved.status),
            (has_arrived & (blur > MAX_BLUR), Status.IMPRECISE_Y),
            (~jnp.isfinite(step).all(), Status.NOT_CONVERGED),
        )
        stage = jnp.where(has_arrived | (status != 0), DONE, DESCEND).astype(s.stage.dtype)
        return choose(has_arrived, last, s)._replace(status=status, stage=stage)


def _whitened(data: Data, rows: Array) -> Array:
    return data.noise.whiten(data.noise.masked(rows))


def _moved(s: Search, data: Data, r: Array) -> Search:
    """After its step, to where the residual is r."""
    z = s.z + s.step
    chi2 = (jnp.where(data.is_exact, 0, r) ** 2).sum() + (jnp.where(data.is_flat, 0, z) ** 2).sum()
    violation = _length(jnp.where(data.is_exact, r, 0))
    return s._replace(theta=s.theta + times(data.F, s.step), z=z, chi2=chi2, violation=violation)


def _penalty(data: Data, multiplier: Array) -> Array:
    """Twice the least ν for which the mode also minimises χ² + ν|c|."""
    return 4 * _length(jnp.where(data.is_exact, multiplier, 0))


def _length(x: Array) -> Array:
    return jnp.sqrt((x**2).sum())
