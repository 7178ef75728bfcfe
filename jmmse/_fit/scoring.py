"""Climbing the summed log evidence by projected Fisher scoring.

With S = HPHᴴ + sI, β = HᴴS⁻¹(y - Hμ) and W = HᴴS⁻¹H, a problem's log evidence has gradient 2κβ
in μ and κ(ββᴴ - W) in P. Each step works in a frame of θ in which the mean of W is I. There the
Fisher information is near the identity (equal, if all problems share a design), so the step is the
mean gradient, and the nearest covariance comes from clipping eigenvalues: a variance that collapses
is exactly 0 after one step, where EM would crawl. Step lengths are Barzilai and Borwein's.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    abs2,
    adjoint,
    density_power,
    diagonal_matrix,
    gram,
    hermitian,
    matmul,
    on_every_device,
    roundoff,
    total,
)
from .._solver import Form, Problem, observed, solve

# A step may lose evidence, so long as it beats the worst of this many before it.
MEMORY = 8
# Once converged, stop after this many steps that bring the maximum no nearer: rounding has taken over.
PATIENCE = 5
# One step shrinks a noise variance by no more than this factor.
MAX_SHRINK = 100.0
# The noise's standard deviation stays above this many roundings of y.
NOISE_ROUNDINGS = 16.0


class Unknowns(NamedTuple):
    """What is learned."""

    prior: bool
    noise: bool
    noise_per_problem: bool


class Point(NamedTuple):
    """The prior θ = mean + frame z with z ~ N(0, diag(sd²)), and the noise variance."""

    mean: Array  # (n, 1)
    frame: Array  # (n, n)
    sd: Array  # (n, 1)
    noise: Array  # (1, 1), with the batch's axes if there is one per problem


class Step(NamedTuple):
    """A change in the mean and covariance of z, and in the noise variance."""

    mean: Array
    cov: Array
    noise: Array


class Score(NamedTuple):
    """The evidence at a point, and its gradient and information in that point's frame, over κ."""

    log_evidence: Array  # per problem
    status: Array  # per problem
    problems: Array  # the number of the sound problems that observe something
    gradient: Step
    information: Array  # the sum of W
    noise_information: Array  # an upper bound on the sum of tr S⁻², times s²


class Climb(NamedTuple):
    point: Point
    score: Score
    lengths: Array  # (3,), of the parts of the next step, 1 for plain scoring
    lead: Array  # (MEMORY,), by how much the evidence exceeds that of the last points
    remaining: Array  # the nats that a plain scoring step expects to gain
    least_remaining: Array
    stale: Array  # steps since `least_remaining` fell
    steps: Array


def pooled(a: Array) -> Array:
    """The sum over the batch axes."""
    return a.sum(range(a.ndim - 2))


def pooled_inner(a: Array, b: Array) -> Array:
    """The sum of aᴴb over the batch, with no product stored per problem."""
    axes, whole = tuple(range(a.ndim - 1)), on_every_device(a)
    return lax.dot_general(jnp.conj(a), b, ((axes, axes), ((), ())), lax.Precision.HIGHEST, out_sharding=whole)


def whitener(M: Array) -> tuple[Array, Array, Array]:
    """T with TᴴMT = I but for directions lost to rounding, its inverse, and the eigenvalues of M."""
    values, vectors = jnp.linalg.eigh(M)
    root = jnp.sqrt(jnp.maximum(values, 8 * roundoff(M.dtype) * values[-1])).astype(M.dtype)
    return vectors / root, adjoint(vectors * root), values


def maximize(
    p: Problem, unknowns: Unknowns, max_steps: Array, implementation: str | None
) -> tuple[Point, Score, Array, Array]:
    """The best point, its score, whether it is a maximum, and the number of steps taken.

    `p` is in units where y and the columns of H are of order 1, and its y spans the batch.
    """
    n, dtype, real = p.H.shape[-1], p.H.dtype, p.y.real.dtype
    start = Point(jnp.zeros((n, 1), dtype), jnp.eye(n, dtype=dtype), jnp.ones((n, 1), real), jnp.ones((1, 1), real))
    c = _climb(p, unknowns._replace(noise_per_problem=False), start, max_steps, implementation)
    steps = c.steps
    if unknowns.noise_per_problem:
        start = c.point._replace(noise=c.point.noise + jnp.zeros_like(c.score.log_evidence))
        c = _climb(p, unknowns, start, max_steps - steps, implementation)
        steps += c.steps
    return c.point, c.score, _converged(c), steps


def has_own_noise(p: Problem, unknowns: Unknowns) -> Array:
    """Which problems get their own variance. A learned prior could fit a shorter one exactly, at infinite evidence."""
    return total(observed(p)) > (p.H.shape[-1] if unknowns.prior else 0)


def _converged(c: Climb) -> Array:
    return c.remaining <= roundoff(c.remaining.dtype) ** 0.5


def _climb(p: Problem, unknowns: Unknowns, start: Point, max_steps: Array, implementation: str | None) -> Climb:
    real, u, power = start.noise.dtype, roundoff(p.H.dtype), density_power(p.H.dtype)
    rows = total(observed(p) & jnp.ones_like(p.y, bool)).astype(real)
    signal = 1 + total(abs2(jnp.where(observed(p) & jnp.isfinite(p.y), p.y, 0))) / jnp.maximum(rows, 1)
    floor = (NOISE_ROUNDINGS * u) ** 2 * (signal if unknowns.noise_per_problem else jnp.ones((1, 1), real))

    def advance(c: Climb) -> Climb:
        first, used = c.steps < 0, c.score.status == 0
        point, step, slope, size = _propose(unknowns, floor, c.point, c.score, c.lengths)
        point = jax.tree.map(partial(jnp.where, first), start, point)
        score = _score(p, unknowns, implementation, point, c.score.status)
        end_slope = _slopes(score.gradient, step)

        # Where the change in evidence is lost in its rounding, the slopes still give it.
        measured = jnp.where(used, score.log_evidence - c.score.log_evidence, 0).sum()
        doubt = jnp.abs(score.log_evidence) + rows * (1 + jnp.sqrt(signal / point.noise))
        doubt = 16 * u * jnp.where(used, doubt, 0).sum()
        gain = jnp.clip(power * (slope + end_slope).sum() / 2, measured - doubt, measured + doubt)
        accept = first | (gain + c.lead.max() >= 0)
        lead = jnp.where(first | ~accept, c.lead, jnp.append(jnp.zeros(1, real), c.lead[:-1] + gain))
        lengths = jnp.where(first, 1, _next_lengths(c.lengths, size, slope - end_slope, accept))
        point, score = jax.tree.map(partial(jnp.where, accept), (point, score), (c.point, c.score))

        # Each noise variance has to converge for itself, so the worst counts and not the sum.
        _, plain, _, size = _propose(unknowns, floor, point, score, jnp.ones_like(lengths))
        remaining = power / 2 * (size[:2].sum() + (score.noise_information * (plain.noise / point.noise) ** 2).max())
        stale = jnp.where(remaining < c.least_remaining, 0, c.stale + 1)
        return Climb(point, score, lengths, lead, remaining, jnp.fmin(remaining, c.least_remaining), stale, c.steps + 1)

    def unfinished(c: Climb) -> Array:
        settled = ~(c.remaining > u) | (_converged(c) & (c.stale >= PATIENCE))
        return (c.steps < 0) | ((c.steps < max_steps) & ~settled)

    # Step -1 scores the start, so that the solver is compiled once.
    far, blank = jnp.full((), jnp.inf, real), Step(start.mean, start.frame, start.noise)
    score = Score(rows, jnp.zeros_like(rows, jnp.int32), far, blank, start.frame, start.noise)
    c = Climb(start, score, jnp.ones(3, real), jnp.zeros(MEMORY, real), far, far, jnp.int32(0), jnp.int32(-1))
    return lax.while_loop(unfinished, advance, c)


def _next_lengths(lengths: Array, size: Array, bend: Array, accepted: Array) -> Array:
    """For each part, the information along its last step over the curvature that it met."""
    u = roundoff(lengths.dtype)
    secant = jnp.where(bend > 0, size / bend, jnp.maximum(lengths, 1))
    return jnp.clip(jnp.where(accepted, jnp.minimum(secant, 10 * lengths), lengths / 4), u, u**-0.5)


def _score(p: Problem, unknowns: Unknowns, implementation: str | None, at: Point, status: Array) -> Score:
    """A problem that has failed, by `status`, stays out."""
    n, power = p.H.shape[-1], density_power(p.H.dtype)
    moving: dict[str, Array] = {}
    if unknowns.prior:
        p = p.replace(H=matmul(p.H, at.frame), y=p.y - matmul(p.H, at.mean))
        p = p.replace(prior=diagonal_matrix(at.sd).astype(p.H.dtype), prior_form=Form.TRIANGULAR)
        moving |= {"mean": jnp.zeros_like(total(p.y)) + jnp.zeros_like(at.mean), "slack": jnp.zeros_like(at.frame)}
    if unknowns.noise:
        moving |= {"y": p.y, "noise": at.noise}

    def evidence(moving: dict[str, Array]) -> tuple[Array, tuple[Array, Array]]:
        solution = solve(p.replace(**moving), implementation)
        now = jnp.where(status == 0, solution.status, status)
        return jnp.where(now == 0, solution.log_evidence, 0).sum() / power, (solution.log_evidence, now)

    slopes, (log_evidence, status) = jax.grad(evidence, has_aux=True)(moving)
    gradient = Step(jnp.zeros_like(at.mean), jnp.zeros_like(at.frame), jnp.zeros_like(at.noise))
    information, noise_information = jnp.eye(n, dtype=p.H.dtype), jnp.zeros_like(at.noise)
    if unknowns.prior:
        beta = jnp.conj(slopes["mean"]) / 2
        gradient = gradient._replace(mean=2 * pooled(beta), cov=hermitian(jnp.conj(slopes["slack"])))
        information = pooled_inner(adjoint(beta), adjoint(beta)) - gradient.cov
    if unknowns.noise:
        # The gradient in s is |S⁻¹(y - Hμ)|² - tr S⁻¹, and no eigenvalue of sS⁻¹ exceeds 1.
        misfit = total(abs2(slopes["y"] / 2))
        misfit = misfit if unknowns.noise_per_problem else pooled(misfit)
        trace = at.noise * jnp.maximum(misfit - slopes["noise"], roundoff(misfit.dtype) * misfit)
        gradient = gradient._replace(noise=slopes["noise"])
        noise_information = trace * jnp.minimum(trace, 1)
        if unknowns.noise_per_problem:
            noise_information = jnp.where(has_own_noise(p, unknowns), noise_information, 0)
    count = ((status == 0) & (total(observed(p)) > 0)).sum().astype(at.sd.dtype)
    return Score(jnp.where(status == 0, log_evidence, jnp.nan), status, count, gradient, information, noise_information)


def _propose(
    unknowns: Unknowns, floor: Array, at: Point, score: Score, lengths: Array
) -> tuple[Point, Step, Array, Array]:
    """The next point, the step in its frame, and for each part of that its slope and its size in the information."""
    gradient, count = score.gradient, score.problems
    step = jax.tree.map(jnp.zeros_like, gradient)
    if unknowns.prior:
        T, T_inverse, _ = whitener(score.information / count)
        cov = gram(T_inverse * at.sd.mT) + lengths[1] * _in_frame(T, gradient).cov / count
        variances, Q = jnp.linalg.eigh(cov)
        T, variances = matmul(T, Q), variances[:, None]
        gradient, frame = _in_frame(T, gradient), matmul(at.frame, T)
        clipped = diagonal_matrix(jnp.maximum(-variances, 0))
        step = Step(lengths[0] * gradient.mean / (2 * count), lengths[1] * gradient.cov / count + clipped, step.noise)
        at = Point(at.mean + matmul(frame, step.mean), frame, jnp.sqrt(jnp.maximum(variances, 0)), at.noise)
    if unknowns.noise:
        relative = jnp.where(score.noise_information > 0, at.noise * gradient.noise / score.noise_information, 0)
        lowest = jnp.maximum(at.noise / MAX_SHRINK, jnp.minimum(floor, at.noise))
        step = step._replace(noise=jnp.maximum(lengths[2] * relative * at.noise, lowest - at.noise))
    sizes = 2 * count * abs2(step.mean), count * abs2(step.cov), score.noise_information * (step.noise / at.noise) ** 2
    at = at._replace(noise=at.noise + step.noise)
    return at, step, _slopes(gradient, step), jnp.stack([a.sum() for a in sizes])


def _in_frame(T: Array, gradient: Step) -> Step:
    """The gradient in z′, where z = T z′."""
    return Step(matmul(adjoint(T), gradient.mean), matmul(matmul(adjoint(T), gradient.cov), T), gradient.noise)


def _slopes(gradient: Step, step: Step) -> Array:
    return jnp.stack([(jnp.conj(g) * s).real.sum() for g, s in zip(gradient, step, strict=True)])
