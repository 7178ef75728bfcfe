"""One step of projected Fisher scoring on the summed log evidence.

With S = HPHᴴ + sI, λ = S⁻¹(y - Hμ), β = Hᴴλ and W = HᴴS⁻¹H, a problem's log evidence has, over κ,

    in the mean μ:        gradient 2β,             information 2W,
    in the covariance P:  gradient ββᴴ - W,        information W ⊗ W,
    in the noise s:       gradient |λ|² - tr S⁻¹,  information tr S⁻².

Scoring divides each gradient by its information. In a frame of θ where the mean of W is I, the first two
informations are near multiples of the identity (equal, if all problems share a design), so those steps are
mean gradients. The nearest covariance then comes from clipping eigenvalues: a variance that collapses is
soon exactly 0, where EM would crawl.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import abs2, adjoint, density_power, diagonal_matrix, finite, matmul, roundoff, total
from .._solver import Form, Problem, Solution, Status, observed, solve
from .pooling import pooled, pooled_inner, whitener

# One step shrinks a noise variance by no more than this factor, since a step that overshoots would make it negative.
MAX_NOISE_SHRINK = 100.0
# Nor does one shrink a prior variance by more than the first factor, or it could leap over a maximum to a lower one
# at 0. A variance may go straight to 0 once it is under the second, as a share of what the data can resolve.
MAX_PRIOR_SHRINK, FAINT = 10.0, 0.1
# The solver's evidence is that of inputs which are off by a few roundings. This leaves room to spare.
EVIDENCE_ROUNDINGS = 16.0


class Unknowns(NamedTuple):
    """What is learned."""

    prior: bool
    noise: bool
    noise_per_problem: bool

    def per_variance(self, a: Array) -> Array:
        """A count or a sum for each problem, added up over those that share a noise variance."""
        return a if self.noise_per_problem else pooled(a)


class Point(NamedTuple):
    """The prior θ = mean + frame z with z ~ N(0, diag(sd²)), and the noise variance."""

    mean: Array  # (n, 1)
    frame: Array  # (n, n)
    sd: Array  # (n, 1)
    noise: Array  # (1, 1), with the batch's axes if there is one per problem


class Parts(NamedTuple):
    """Something for each of the mean of z, its covariance, and the noise variance: a gradient, a step, its length."""

    mean: Array
    cov: Array
    noise: Array


class Score(NamedTuple):
    """The evidence at a point, and its gradient and information in that point's frame, over κ."""

    log_evidence: Array  # per problem, -inf for one that failed
    status: Array  # per problem
    chi2: Array  # per problem
    residual_dof: Array  # per problem
    posterior_mean: Array  # per problem, of z, or of θ if the prior is held
    rounding: Array  # a bound on the error of the summed log evidence
    problems: Array  # how many observe something and did not fail
    gradient: Parts
    W: Array  # the mean over those
    dof: Array  # the sum of s tr S⁻¹: the number of rows that the prior leaves to the noise

    @property
    def noise_information(self) -> Array:
        """An upper bound on the sum of s² tr S⁻², since no eigenvalue of sS⁻¹ exceeds 1."""
        return self.dof * jnp.minimum(self.dof, 1)


class Step(NamedTuple):
    """A move to a new point. `slope` and `size` have one entry for each of the `Parts`."""

    to: Point
    change: Parts  # in the frame of `to`
    slope: Array  # the gradient times the change
    size: Array  # the change squared, in the metric of the information


def score(p: Problem, unknowns: Unknowns, implementation: str | None, at: Point, status: Array) -> Score:
    """`p` has a y for every problem. One whose `status` is not OK is left out."""
    moving: dict[str, Array] = {}
    if unknowns.prior:
        p = p.replace(H=matmul(p.H, at.frame), y=p.y - matmul(p.H, at.mean))
        p = p.replace(prior=diagonal_matrix(at.sd).astype(p.H.dtype), prior_form=Form.TRIANGULAR)
        # A mean for each problem gives each its own β. The slack has a derivative even where an sd is 0.
        moving |= {"mean": jnp.zeros_like(total(p.y)) + jnp.zeros_like(at.mean), "slack": jnp.zeros_like(at.frame)}
    if unknowns.noise:
        moving |= {"noise": at.noise}

    def evidence(moving: dict[str, Array]) -> tuple[Array, Solution]:
        solution = solve(p.replace(**moving, only_evidence=True), implementation)
        no_digit = (solution.status == 0) & ~jnp.isfinite(solution.log_evidence)
        now = jnp.where(status != 0, status, jnp.where(no_digit, jnp.int32(Status.ILL_CONDITIONED), solution.status))
        summed = jnp.where(now == 0, solution.log_evidence, 0).sum()
        return summed / density_power(p.H.dtype), solution._replace(status=now)

    derivative, solution = jax.grad(evidence, has_aux=True)(moving | {"y": p.y})
    status = solution.status
    log_evidence = jnp.where(status == 0, solution.log_evidence, -jnp.inf)
    rows = jnp.where(status == 0, total(observed(p)), 0).astype(at.sd.dtype)
    problems = (rows > 0).sum(dtype=rows.dtype)
    # The evidence has a term for each row, and rounding y moves it by the gradient in y.
    terms = jnp.abs(finite(log_evidence)) + rows + total(jnp.abs(derivative["y"] * finite(p.y)))
    rounding = EVIDENCE_ROUNDINGS * roundoff(p.H.dtype) * terms.sum()

    gradient = Parts(jnp.zeros_like(at.mean), jnp.zeros_like(at.frame), jnp.zeros_like(at.noise))
    W, dof = gradient.cov, gradient.noise
    if unknowns.prior:
        beta = jnp.conj(derivative["mean"]) / 2
        gradient = gradient._replace(mean=2 * pooled(beta), cov=jnp.conj(derivative["slack"]))
        W = (pooled_inner(adjoint(beta), adjoint(beta)) - gradient.cov) / problems
    if unknowns.noise:
        gradient = gradient._replace(noise=derivative["noise"])
        lambda_squared = unknowns.per_variance(total(abs2(derivative["y"] / 2)))
        dof = at.noise * jnp.maximum(lambda_squared - gradient.noise, roundoff(p.H.dtype) * lambda_squared)
    return Score(log_evidence, status, solution.chi2, solution.dof, solution.mean, rounding, problems, gradient, W, dof)


def propose(unknowns: Unknowns, at: Point, here: Score, lengths: Parts, floor: Array) -> Step:
    """The scoring step, with each part times its length, ending at a covariance and at a noise of `floor` or more."""
    to, gradient = at, here.gradient
    change = jax.tree.map(jnp.zeros_like, gradient)
    if unknowns.prior:
        T, T_inverse = whitener(here.W)
        root = T_inverse * at.sd.mT
        cov = matmul(root, adjoint(root)) + lengths.cov * _in_frame(T, gradient).cov / here.problems
        variances, axes = jnp.linalg.eigh(cov, symmetrize_input=False)
        T, variances = matmul(T, axes), variances[:, None]
        gradient, frame = _in_frame(T, gradient), matmul(at.frame, T)
        before = abs2(matmul(adjoint(axes), root)).sum(-1, keepdims=True)
        lowest = jnp.where(before > FAINT, before / MAX_PRIOR_SHRINK, 0)
        # Taking the change as a difference of covariances would lose a small one to rounding.
        clipped = diagonal_matrix(jnp.maximum(lowest - variances, 0))
        change = change._replace(
            mean=lengths.mean * gradient.mean / (2 * here.problems),
            cov=lengths.cov * gradient.cov / here.problems + clipped,
        )
        to = Point(at.mean + matmul(frame, change.mean), frame, jnp.sqrt(jnp.maximum(variances, lowest)), at.noise)
    if unknowns.noise:
        change = change._replace(noise=noise_change(at, here, lengths.noise, floor))
        to = to._replace(noise=at.noise + change.noise)
    size = Parts(
        mean=2 * here.problems * abs2(change.mean),
        cov=here.problems * abs2(change.cov),
        noise=here.noise_information * (change.noise / at.noise) ** 2,
    )
    return Step(to, change, slopes(gradient, change), jnp.stack([part.sum() for part in size]))


def noise_change(at: Point, here: Score, length: Array, floor: Array) -> Array:
    """The scoring step in the noise variance, times `length`."""
    relative = jnp.where(length * here.dof > 0, length * at.noise * here.gradient.noise / here.noise_information, 0)
    lowest = jnp.clip(floor, at.noise / MAX_NOISE_SHRINK, at.noise)
    return jnp.maximum(relative * at.noise, lowest - at.noise)


def slopes(gradient: Parts, change: Parts) -> Array:
    """The gradient times the change, for each of the `Parts`."""
    return jnp.stack([(jnp.conj(g) * c).real.sum() for g, c in zip(gradient, change, strict=True)])


def _in_frame(T: Array, gradient: Parts) -> Parts:
    """The gradient in z′, where z = T z′."""
    return gradient._replace(mean=matmul(adjoint(T), gradient.mean), cov=matmul(matmul(adjoint(T), gradient.cov), T))
