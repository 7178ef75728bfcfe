"""Climbing the summed log evidence by scoring steps, whose lengths are Barzilai and Borwein's.

A climb scores a trial point, accepts or rejects it, and proposes the next. Its first trial is its start,
so the solver is traced once. A problem that fails there is left out. One that fails later only has
that step rejected.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import density_power, over_batch, roundoff, total, vary_together
from .._solver import Problem, observed
from .scoring import Parts, Point, Score, Step, Unknowns, noise_change, propose, score, slopes

# A step may lose evidence, so long as it beats the worst of this many points before it. The lengths
# work by overshooting now and then, and are no better than plain scoring if every step must gain.
MEMORY = 8
# A rejected step is cut by the first factor. An accepted one grows by at most the second, as far as a
# curvature that was measured along it can be believed.
BACKTRACK, MAX_GROWTH = 4.0, 10.0
# Once converged, stop after this many steps that bring the maximum no nearer: rounding has taken over.
PATIENCE = 5
# Give up a second start that is this many nats behind after its first step. So clear a loser is no rival in a
# small batch, and it spares a large one a second climb.
HOPELESS = 30.0
# A noise variance is learned once it has this many degrees of freedom. It starts at the mean square of y, where
# a prior that suits the data leaves it half of each row, and a flat or vague one only the rows to spare.
MIN_DOF = 0.25
# A batch with up to this many entries in its designs takes milliseconds to fit, and seconds to compile. Giving each
# problem its own copy of H lets the kernel take the gradient, which is then not compiled at all.
SMALL_BATCH = 100_000


class Climb(NamedTuple):
    point: Point  # the last one accepted
    score: Score
    trial: Step
    lengths: Array  # for each of the `Parts`, 1 for plain scoring
    floor: Array  # under which no noise variance goes
    measurable: Array  # which noise variances have rows to be learned from
    lead: Array  # (MEMORY,), by how much the evidence exceeds that of the last points
    remaining: Array  # the nats that a plain scoring step expects to gain
    least_remaining: Array
    stale: Array  # trials since `least_remaining` fell
    trials: Array

    @property
    def tolerance(self) -> float:
        """In nats. The parameters are then within a few hundredths of a standard error, in float32."""
        return roundoff(self.remaining.dtype) ** 0.5

    @property
    def converged(self) -> Array:
        return self.remaining <= self.tolerance


def maximize(
    p: Problem, unknowns: Unknowns, floors: Array, max_steps: Array, implementation: str | None
) -> tuple[Climb, Array]:
    """The end of the best climb, and the steps that all took. `p` is standardized; `floors` has one per problem."""
    n, real = p.H.shape[-1], floors.dtype
    if isinstance(p.y.size, int) and p.y.size * n <= SMALL_BATCH:
        p = p.replace(H=over_batch(p.H, [p.y]))
    rows = total(observed(p)).astype(real) + jnp.zeros_like(floors)
    one_variance = unknowns._replace(noise_per_problem=False)
    floor = ((floors * rows).sum() / jnp.maximum(rows.sum(), 1)).reshape(1, 1)
    wide = Point(jnp.zeros((n, 1), p.H.dtype), jnp.eye(n, dtype=p.H.dtype), jnp.ones((n, 1), real), 1 + floor)

    def from_start(so_far: tuple[Climb, Array], sd: Array) -> tuple[tuple[Climb, Array], None]:
        best, steps = so_far
        start = _before(wide._replace(mean=best.point.mean, sd=sd * wide.sd), best.score.status, floor)
        end = _climb(p, one_variance, implementation, start, best.score, True, max_steps - steps)
        # Within the tolerance, a climb that has converged is the better.
        bonus = jnp.where(end.converged, end.tolerance, 0) - jnp.where(best.converged, best.tolerance, 0)
        better = _gain(end.score, best.score) + bonus >= 0
        return (jax.tree.map(partial(jnp.where, better), end, best), steps + end.trials - 1), None

    # With few problems the evidence often has one maximum at or near a covariance of 0 and another further out,
    # so climb from both sides: from a prior as wide as the data, and from a point.
    start_sds = jnp.array([1, 0] if unknowns.prior else [1], real)
    nothing = _before(wide, jnp.zeros_like(floors, jnp.int32), floor)
    (best, steps), _ = lax.scan(from_start, (nothing, nothing.trials), start_sds)
    if not unknowns.noise_per_problem:
        return best, steps

    # A learned prior could pass exactly through a problem of n rows or fewer, at infinite evidence.
    eligible = rows > (n if unknowns.prior else 0)
    # A held one leaves the problems independent, and each starts as wide as the data again.
    common = jnp.maximum(best.point.noise, floors)
    start = _before(best.point._replace(noise=common if unknowns.prior else 1 + floors), best.score.status, floors)
    end = _climb(p, unknowns, implementation, start, start.score, eligible, max_steps - steps)
    noise = jnp.where(end.measurable, end.point.noise, common)
    return end._replace(point=end.point._replace(noise=noise)), steps + end.trials - 1


def _before(start: Point, status: Array, floor: Array) -> Climb:
    """A climb that has scored nothing yet, and has `start` for its trial."""
    real = floor.dtype
    zero, far = jnp.zeros((), real), jnp.full((), jnp.inf, real)
    no_change = Parts(jnp.zeros_like(start.mean), jnp.zeros_like(start.frame), jnp.zeros_like(floor))
    no_evidence, means = jnp.full_like(status, -jnp.inf, real), over_batch(start.mean, [status])
    climb = Climb(
        point=start,
        score=Score(
            no_evidence, status, no_evidence, no_evidence, means, zero, zero, no_change, no_change.cov, no_change.noise
        ),
        trial=Step(start, no_change, jnp.zeros(3, real), jnp.zeros(3, real)),
        lengths=jnp.ones(3, real),
        floor=floor,
        measurable=jnp.zeros_like(floor, bool),
        lead=jnp.zeros(MEMORY, real),
        remaining=far,
        least_remaining=far,
        stale=jnp.int32(0),
        trials=jnp.int32(0),
    )
    return vary_together(climb)


def _climb(
    p: Problem,
    unknowns: Unknowns,
    implementation: str | None,
    start: Climb,
    rival: Score,
    eligible: Array | bool,
    max_steps: Array,
) -> Climb:
    """Only an `eligible` noise variance is learned. The climb is given up if it falls far behind its `rival`."""
    u, power = roundoff(p.H.dtype), density_power(p.H.dtype)

    def advance(c: Climb) -> Climb:
        there = score(p, unknowns, implementation, c.trial.to, c.score.status)
        end_slope = slopes(there.gradient, c.trial.change)
        # Where the change in evidence is lost in its rounding, the trapezoid rule on the slopes still gives it.
        measured = _gain(there, c.score)
        gain = power * (c.trial.slope + end_slope).sum() / 2
        gain = jnp.clip(gain, measured - there.rounding, measured + there.rounding)
        accepted = (c.trials == 0) | (gain + c.lead.max() >= 0)
        point, here = jax.tree.map(partial(jnp.where, accepted), (c.trial.to, there), (c.point, c.score))
        lead = jnp.where(accepted, jnp.append(jnp.zeros(1, gain.dtype), c.lead[:-1] + gain), c.lead)
        lengths = _next_lengths(c.lengths, c.trial.size, c.trial.slope - end_slope, accepted)

        # The solver refuses a noise that is too near the rounding of y. Doubling the least sd gets clear of that.
        refused = unknowns.per_variance(there.status != here.status) > 0
        floor = jnp.where(refused, 4 * c.floor, c.floor)
        measurable = c.measurable | (eligible & (here.dof > MIN_DOF))

        # Until the mean is fitted, its error would pass for variance, so the first step leaves the covariance alone.
        length = Parts(*lengths)
        length = Parts(length.mean, length.cov * (c.trials > 0), length.noise * measurable)
        trial = propose(unknowns, point, here, length, floor)
        remaining = power * _remaining(unknowns, point, here, measurable, floor)
        stale = jnp.where(remaining < c.least_remaining, 0, c.stale + 1)
        least = jnp.fmin(remaining, c.least_remaining)
        return Climb(point, here, trial, lengths, floor, measurable, lead, remaining, least, stale, c.trials + 1)

    def unfinished(c: Climb) -> Array:
        settled = ~(c.remaining > u) | (c.converged & (c.stale >= PATIENCE))
        hopeless = (c.trials > 1) & (_gain(c.score, rival) < -HOPELESS)
        return (c.trials <= jnp.maximum(max_steps, 0)) & ~settled & ~hopeless

    return lax.while_loop(unfinished, advance, start)


def _gain(new: Score, old: Score) -> Array:
    """In the evidence of the problems that `old` has scored. It is -inf if one of them now fails."""
    return jnp.where(old.log_evidence > -jnp.inf, new.log_evidence - old.log_evidence, 0).sum()


def _remaining(unknowns: Unknowns, at: Point, here: Score, measurable: Array, floor: Array) -> Array:
    """What a plain scoring step expects to gain, over κ."""
    one = jnp.ones((), floor.dtype)
    size = Parts(*propose(unknowns._replace(noise=False), at, here, Parts(one, one, one), floor).size)
    # Each noise variance has to converge for itself, so the worst counts and not the sum.
    change = noise_change(at, here, one * measurable, floor)
    from_noise = here.gradient.noise * change - here.noise_information * (change / at.noise) ** 2 / 2
    return (size.mean + size.cov) / 2 + from_noise.max()


def _next_lengths(lengths: Array, size: Array, curvature: Array, accepted: Array) -> Array:
    """For each part, the information along its last step over the curvature that the step met."""
    u = roundoff(lengths.dtype)
    secant = jnp.where(curvature > 0, size / curvature, jnp.maximum(lengths, 1))
    lengths = jnp.where(accepted, jnp.minimum(secant, MAX_GROWTH * lengths), lengths / BACKTRACK)
    # A shorter step would change nothing, and a longer one would mostly magnify the gradient's rounding.
    return jnp.clip(lengths, u, u**-0.5)
