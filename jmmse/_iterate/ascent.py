"""The search for the parameters x that maximise one problem's log evidence.

BFGS steps climb until they are short. Differences of the gradient then measure the curvature, which costs far less to
compile and to run than second derivatives of an operation. That gives the verdict and the covariance, and if the search
has not arrived, a better step. The first step comes from such a measurement too, so the parameters need no scaling.

Where the curvature says little, as when the log of a variance runs off to -∞, lengths are bounded by a share of each
parameter's *size*: |x|, and at least 1.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import matmul, roundoff
from .._info import Info
from .._solver import Status, first_fault
from .batches import choose
from .loop import DONE
from .newton import TOLERANCE, Conjugate, backtrack, conjugate, times
from .traced import Traced

CLIMB, EXAMINE = range(2)
# The longest step along any direction, as a share of the size.
REACH = 0.3
# A probe of the gradient goes this many standard deviations, but no more than this share of the size.
PROBE_SDS, PROBE_REACH = 0.02, 0.1
# A measurement counts if its probes were within this factor of their proper length, and about conjugate.
PROBE_RANGE, LEAST_INDEPENDENCE = 4.0, 0.25
# A direction that promises less than this share of a step's gain waits for a later step.
LEAST_GAIN = 1e-4
# A parameter is on a plateau if its slope would change the evidence by fewer nats than this over its whole size.
PLATEAU = 1e-2
# The curvature is measured again after this many steps for each probe that it takes, since BFGS is slow to forget.
STEPS_PER_PROBE = 5
# No step leaves less than this share of the curvature along it.
LEAST_SHARE = 0.2
# What the evidence and its gradient may be off by, in roundings of their terms.
ROUNDINGS = 8.0
# A variance is taken for infinite if it is this many times what rounding could not explain.
FLAT_RATIO = 100.0


class Data(NamedTuple):
    """Of one problem."""

    constants: list[Array]
    args: tuple[Any, ...]
    max_steps: Array


class Search(NamedTuple):
    """The best point so far, and the next trial."""

    x: Array
    step: Array
    gradient: Array
    curvature: Array  # of -log evidence, and positive definite
    root: Array  # R, whose R Rᵀ is the inverse of the last curvature that was measured
    is_flat: Array  # which parameters that measurement leaves open
    value: Array
    steps: Array
    status: Array
    stage: Array

    @classmethod
    def at(cls, x: Array) -> "Search":
        """The first trial is the start itself. The first probes go a hundredth of each parameter."""
        zero, count = jnp.zeros_like(x), jnp.zeros_like(x[..., 0], jnp.int32)
        length = jnp.where(jnp.abs(x) > roundoff(x.dtype) ** 2, jnp.abs(x), 1) / 100
        curvature = jnp.eye(x.shape[-1], dtype=x.dtype) * (PROBE_SDS / length[..., None]) ** 2
        unmeasured = curvature * jnp.nan, jnp.zeros_like(x, bool)
        return cls(x, zero, zero, curvature, *unmeasured, zero[..., 0] - jnp.inf, count - 1, count, count + CLIMB)


def _size(x: Array) -> Array:
    return jnp.maximum(jnp.abs(x), 1)


@dataclasses.dataclass(frozen=True)
class _Stage:
    model: Traced

    def evaluate(self, x: Array, data: Data) -> tuple[Array, Array, Array]:
        """The log evidence, its gradient, and whether the model gave both."""

        def log_evidence(x: Array) -> tuple[Array, Info]:
            info = self.model(data.constants, x, *data.args)
            return info.log_evidence.astype(x.dtype), info

        (value, info), gradient = jax.value_and_grad(log_evidence, has_aux=True)(x)
        return value, gradient, info.ok & jnp.isfinite(value) & jnp.isfinite(gradient).all()


class Climb(_Stage):
    """Try the step. If it gains, update the curvature and find the next one, and otherwise shorten it."""

    def __call__(self, s: Search, data: Data) -> Search:
        x = s.x + s.step
        value, gradient, is_valid = self.evaluate(x, data)
        slope, gained = times(s.gradient, s.step), value - s.value
        # A gain that rounding hides in the evidence still shows in its gradient.
        is_hidden = jnp.abs(gained) <= 4 * ROUNDINGS * roundoff(x.dtype) * (1 + jnp.abs(value))
        accepted = is_valid & jnp.where(is_hidden, slope + times(gradient, s.step) >= 0, gained > 0)

        curvature = _bfgs(s.curvature, x - s.x, s.gradient - gradient)
        # An outdated curvature would carry the log of a small variance so far that it could not come back.
        moves = jnp.maximum(jnp.abs(gradient), jnp.abs(s.gradient)) * _size(x) > PLATEAU
        apart = jnp.where((moves & moves[:, None]) | jnp.eye(len(x), dtype=bool), curvature, 0)
        step, distance = _newton(_axes(apart, x), jnp.where(moves, gradient, 0), x)
        moved = s._replace(x=x, step=step, gradient=gradient, curvature=curvature, value=value)
        shorter = s._replace(step=backtrack(slope / 2, jnp.where(is_valid, gained, jnp.nan)) * s.step)
        is_stuck = (x == s.x).all()  # as at the start
        s = choose(accepted, moved, shorter)._replace(steps=s.steps + 1)

        has_slowed = is_stuck | (accepted & ~(distance > TOLERANCE / 2))
        has_slowed |= s.steps % (STEPS_PER_PROBE * (len(x) + 1)) == 0
        has_no_start = ~jnp.isfinite(s.value)
        stage = jnp.where(has_slowed | (s.steps >= data.max_steps), EXAMINE, s.stage)
        status = first_fault((has_no_start, Status.NOT_CONVERGED))
        return s._replace(stage=jnp.where(has_no_start, DONE, stage), status=status)


class Examine(_Stage):
    """Measure the curvature, along directions that are conjugate as far as is known."""

    def __call__(self, s: Search, data: Data) -> Search:
        known = _axes(s.curvature, s.x)
        proper, longest = PROBE_SDS * jax.lax.rsqrt(known.bends), _reach(known, s.x, PROBE_REACH)
        # A probe goes uphill. On a plateau it goes towards 0, where the log of a variance would begin to matter.
        heading = jnp.where(proper < longest, times(known.directions.T, s.gradient), -times(known.directions.T, s.x))
        lengths = jnp.where(heading < 0, -1, 1) * jnp.minimum(proper, longest)
        probes = known.directions * lengths
        _, gradients, is_valid = jax.vmap(lambda probe: self.evaluate(s.x + probe, data), 1, (0, 1, 0))(probes)

        # Where the model fails, the next probe is shorter: it is as if the evidence bent sharply there.
        gradients = jnp.where(is_valid, gradients, s.gradient[:, None])
        M = matmul(probes.T, s.gradient[:, None] - gradients)
        M = jnp.where(jnp.diag(~is_valid), (10 * PROBE_SDS) ** 2, M)
        # Each pair is measured twice. The probe that changes the gradient more loses less of that to rounding.
        own = jnp.abs(jnp.diagonal(M))
        share = jnp.nan_to_num(own / (own + own[:, None]), nan=0.5)
        terms = jnp.abs(gradients).max(1) / PROBE_SDS
        floor = ROUNDINGS * roundoff(M.dtype) * times(jnp.abs(probes.T), terms) + roundoff(M.dtype) ** 3
        found = conjugate(share * M + (share * M).T, floor)
        axes = found._replace(
            directions=matmul(probes, found.directions), inverse=matmul(found.inverse, known.inverse / lengths[:, None])
        )
        step, distance = _newton(axes, s.gradient, s.x)

        is_long_enough = (proper * PROBE_RANGE >= longest) | (own >= (PROBE_SDS / PROBE_RANGE) ** 2)
        is_sound = is_valid & is_long_enough & (own <= (PROBE_SDS * PROBE_RANGE) ** 2)
        is_sound &= found.bends >= LEAST_INDEPENDENCE * own
        has_arrived = is_sound.all() & ~found.is_negative.any() & (distance <= TOLERANCE)
        status = first_fault((~has_arrived & (s.steps >= data.max_steps), Status.NOT_CONVERGED))
        root = axes.directions * jax.lax.rsqrt(axes.bends)
        return s._replace(
            step=step,
            curvature=matmul(axes.inverse.T * axes.bends, axes.inverse),
            root=root,
            is_flat=_is_flat(root, found.bends > ROUNDINGS * floor, s.x),
            status=status,
            stage=jnp.where(has_arrived | (status != 0), DONE, CLIMB).astype(s.stage.dtype),
        )


def _is_flat(root: Array, is_resolved: Array, x: Array) -> Array:
    """Whether a parameter's variance comes from bends that are rounding, in the gradient or in the evidence itself."""
    variances, resolved = (root**2).sum(1), (jnp.where(is_resolved, root, 0) ** 2).sum(1)
    return (variances > FLAT_RATIO * resolved) | (
        variances * FLAT_RATIO * ROUNDINGS * roundoff(x.dtype) > _size(x) ** 2
    )


def _axes(curvature: Array, x: Array) -> Conjugate:
    size = _size(x)
    scaled = curvature * size * size[:, None]
    axes = conjugate(scaled, ROUNDINGS * roundoff(x.dtype) * jnp.abs(jnp.diagonal(scaled)))
    return axes._replace(
        directions=axes.directions * size[:, None], inverse=axes.inverse / size, is_negative=jnp.zeros(len(x), bool)
    )


def _reach(axes: Conjugate, x: Array, share: float) -> Array:
    """The multiple of each direction that moves some parameter by this share of its size."""
    return share / (jnp.abs(axes.directions) / _size(x)[:, None]).max(0)


def _newton(axes: Conjugate, gradient: Array, x: Array) -> tuple[Array, Array]:
    """The step, and the distance to the maximum in standard deviations."""
    slopes = times(axes.directions.T, gradient)
    squares = slopes**2 / axes.bends
    is_settled = (squares < (TOLERANCE / 20) ** 2) & ~axes.is_negative
    lengths = jnp.where(is_settled, 0, axes.newton(slopes, _reach(axes, x, REACH)))
    gains = slopes * lengths + jnp.where(axes.is_negative, axes.bends * lengths**2, 0)
    # While other parameters are far off, the slope of a plateau may have the wrong sign, and lead further out on it.
    lengths = jnp.where(gains < LEAST_GAIN * gains.sum(), 0, lengths)
    return times(axes.directions, lengths), jnp.sqrt(squares.sum())


def _bfgs(B: Array, step: Array, change: Array) -> Array:
    """The curvature nearest to B under which this step makes this change in the gradient of -log evidence."""
    expected = times(B, step)
    before, after = times(expected, step), times(change, step)
    # Where the evidence is not concave, the change says nothing of use but that the next step may be longer.
    change = jnp.where(after < LEAST_SHARE * before, LEAST_SHARE * expected, change)
    updated = B + jnp.outer(change, change / times(change, step)) - jnp.outer(expected, expected / before)
    return jnp.where((before > 0) & jnp.isfinite(updated).all(), updated, B)
