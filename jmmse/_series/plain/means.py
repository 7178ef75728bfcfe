"""The recursion of the mean, and with it the answer to: how far could rounding the inputs move it?

A bound that ignored how a filter forgets would refuse every long series. So three *probes* go through the same
recursion as the mean, as columns beside it. One is fed the rounding of each noisy row. The second is fed what the
state *carries*, and may outlive its variance: the rounding of each transition and each exact row, and the deviation
that a dense covariance may hide. Every rounding gets the sign that makes its probe grow, so a probe is an error that
could really occur, and is most often close to the worst.

But a sign is chosen before later steps have magnified or damped it, and the errors that matter may then cancel. So the
third, *opposed* probe errs another way: the exact rows take turns in sign, and each transition's rounding enlarges the
part of the error that the filter forgets last. It also takes the *coarse* rows, whose rounding is no longer small
beside their noise. Several of those may err as one large coordinate would, and so move no other. Here each enlarges its
innovation instead.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import beside, every, matmul, roundoff, total
from ..._solver import Status, first_fault
from ..problem import Series
from .covariances import Gain, row_of
from .inputs import Rows, Spread, decorrelated, fits, zero_tolerance
from .thresholds import (
    FEW_ROUNDINGS,
    MAX_PROBE,
    NEGLIGIBLE_ROUNDINGS,
    OFFSET_IN_H,
    PROBE_MARGIN,
    PROBE_OF_UNRESOLVED,
    RESIDUE_ROUNDINGS,
)

GOLDEN_RATIO = 0x9E3779B9  # its fractional part, in 32 bits


class Track(NamedTuple):
    """One series so far."""

    columns: Array  # (n, 4): the mean, and the probes of the noisy rows, of what is carried, and opposed to that
    reach: Array  # (n, 1), the largest that each coordinate, or the terms that round in it, have been
    chi2: Array
    chi2_of_rounding: Array  # what rounding alone could add up to
    y_sizes: Array  # Σ |y|, over the noisy rows
    term_sizes: Array  # Σ |y| + |h| |x|
    has_exact: Array  # whether any row has been exact
    has_noisy: Array
    exact_spread: Array  # the least innovation sd of an exact row, as a share of its terms: 1 at most, and 0 for none
    exact_cancellation: Array  # the largest Σ |h K| of an exact row, where Σ h K is 1
    hides_variance: Array  # whether the second probe has been fed what a dense covariance may hide
    is_doubtful: Array  # whether any process noise has been, beside exact rows: see `Spread`


class Inherited(NamedTuple):
    """The rounding that each row of a dense noise takes over from those that it is regressed on, (m, 1).

    What the state has absorbed of an earlier row's error cancels in the innovation, so that part keeps its sign.
    """

    absorbed: Array
    unseen: Array
    of_coarse_rows: Array  # in the opposed probe


def first_track(s: Series, unresolved: Array, zero: Array) -> Track:
    """The second probe starts at what a dense prior may hide. `zero` spans the batch."""
    mean = s.at("mean") + zero
    nothing = jnp.zeros_like(mean)
    columns = jnp.concatenate([mean, nothing, nothing + PROBE_OF_UNRESOLVED * unresolved, nothing], -1)
    no = zero != 0
    return Track(
        columns=columns,
        reach=jnp.abs(mean),
        chi2=zero,
        chi2_of_rounding=zero,
        y_sizes=zero,
        term_sizes=zero,
        has_exact=no,
        has_noisy=no,
        exact_spread=zero,
        exact_cancellation=zero + 1,
        hides_variance=no | ~every(unresolved == 0),
        is_doubtful=no,
    )


def update(s: Series, t: Any, track: Track, rows: Rows, gains: Gain) -> tuple[Track, Array, Array]:
    """Take in the rows. Also gives Σ gain e of z, and the fault."""
    u, given = s.input_roundoff, jnp.where(rows.observed, s.at("y", t), 0)
    y, y_size = decorrelated(rows.whitener, given)
    # Rounding accumulates in what exact rows have determined, but half of its digits must stand.
    agreement = jnp.minimum(zero_tolerance(s) * (t + 1), u**0.5).astype(y.dtype)

    def one_row(state: tuple[Track, Inherited], row: tuple[Array, Gain]) -> tuple[tuple[Track, Inherited], Any]:
        (track, inherited), (i, (gain, variance, precision, *_)) = state, row
        h, h_size, sd, observed, value, size = row_of((rows.H, rows.H_size, rows.sd, rows.observed, y, y_size), i)
        K, mean = gain[..., : s.n, :], track.columns[..., :1]
        expected, by_rows, carried, opposed = jnp.split(matmul(h, track.columns), 4, -1)
        e = value - expected
        terms = size + matmul(h_size, jnp.abs(mean + K * e))
        own = u * (jnp.abs(row_of(given, i)) + matmul(row_of(rows.H_rounded, i), jnp.abs(mean + K * e)))
        rounding = own + roundoff(y.dtype) * matmul(h_size, jnp.abs(mean))
        if rows.whitener is not None:
            rounding, by_rows = rounding + row_of(inherited.unseen, i), by_rows - row_of(inherited.absorbed, i)
            opposed -= row_of(inherited.of_coarse_rows, i)
        noisy = sd != 0
        of_coarse = jnp.where(noisy & (s.m > 1) & (own > 2 * MAX_PROBE * sd), _with_sign_of(-opposed, own), 0)
        probe = jnp.where(noisy, track.columns[..., 1:2] - K * by_rows, track.columns[..., 2:3] - K * carried)
        # A rounding of this sign enlarges the probe's terms in the row. Nearly parallel rows must err in opposite ways.
        growth = total(h.mT * K * (h.mT * probe))
        if rows.whitener is not None:
            slopes, left = row_of(rows.whitener.mT, i).mT, sd**2 * precision
            absorbed, unseen = slopes * _with_sign_of(growth, (1 - left) * own), jnp.abs(slopes) * left * own
            inherited = jax.tree.map(jnp.add, inherited, Inherited(absorbed, unseen, slopes * of_coarse))
        # Exact rows that all err one way only shift the state, so their sign must also enlarge the innovation.
        fed = _with_sign_of(jnp.where(noisy, growth, growth - carried), rounding)
        spread = lax.rsqrt(jnp.maximum(precision * terms**2, 1))
        is_least = (spread < track.exact_spread) | (track.exact_spread == 0)
        of_noisy, of_exact = jnp.where(noisy, fed, 0), jnp.where(noisy, 0, fed)
        turned = jnp.where((t + i) % 2 == 1, -of_exact, of_exact)
        innovations = jnp.concatenate([e, of_noisy - by_rows, of_exact - carried, turned + of_coarse - opposed], -1)
        error = rounding + jnp.abs(by_rows) + jnp.maximum(jnp.abs(carried), jnp.abs(opposed))
        contradicts = observed & (variance == 0) & (jnp.abs(e) > agreement * (terms + matmul(h_size, track.reach)))
        # Where columns of H are collinear, the probe may grow in a direction that no one coordinate shows.
        is_blurred = noisy & (variance > sd**2) & (precision * rounding**2 > MAX_PROBE**2)
        # A row that sees a variance which only rounding has made takes it away, and the probe with it.
        sees_hidden = track.hides_variance & (precision * carried**2 > MAX_PROBE**2)
        track = track._replace(
            columns=track.columns + K * innovations,
            reach=jnp.maximum(track.reach, jnp.where(noisy, 0, jnp.abs(K) * terms)),
            chi2=track.chi2 + precision * e * e,
            chi2_of_rounding=track.chi2_of_rounding + precision * error * error,
            y_sizes=track.y_sizes + jnp.where(noisy, size, 0),
            term_sizes=track.term_sizes + jnp.where(noisy, terms, 0),
            has_exact=track.has_exact | ~noisy,
            has_noisy=track.has_noisy | (noisy & observed),
            exact_spread=jnp.where(~noisy & (precision > 0) & is_least, spread, track.exact_spread),
            exact_cancellation=jnp.maximum(track.exact_cancellation, jnp.where(noisy, 0, matmul(h_size, jnp.abs(K)))),
        )
        return (track, inherited), (gain[..., s.n :, :] * innovations, contradicts, is_blurred, sees_hidden)

    nothing = jnp.zeros_like(y) + jnp.zeros_like(track.chi2)
    start = track, Inherited(nothing, nothing, nothing)
    (track, _), (z_shifts, contradicts, is_blurred, sees_hidden) = lax.scan(one_row, start, (jnp.arange(s.m), gains))
    mean = track.columns[..., :1]
    fault = first_fault(
        (~every(jnp.isfinite(given)), Status.INVALID_Y),
        (~(fits(s, given) & fits(s, mean) & fits(s, track.chi2)), Status.OVERFLOW),
        (contradicts.any(0), Status.CONTRADICTORY),
        (is_blurred.any(0), _fault_of_rows(track)),
        (sees_hidden.any(0), Status.IMPRECISE_COVARIANCE),
    )
    return track, z_shifts.sum(0), fault


def reached(track: Track, variances: Array) -> Track:
    """Counts the filtered mean in the reach. That of an open coordinate may be anything, and must excuse no error."""
    reach = jnp.maximum(track.reach, jnp.abs(track.columns[..., :1]))
    return track._replace(reach=jnp.where(variances < jnp.inf, reach, 0))


def predict(s: Series, track: Track, A: Array, drift: Array, lasting: Array) -> Track:
    """`lasting` is from `covariances.lasting_through_rows`."""
    u, arithmetic = s.input_roundoff, roundoff(A.dtype)
    # A whole number in A is taken to be meant. Otherwise a constant would seem to drift by a rounding at each step.
    is_whole = jnp.round(A) == A
    A_rounding = jnp.abs(A) * jnp.where(is_whole, arithmetic, u + arithmetic).astype(A.dtype)
    rounding = matmul(A_rounding, jnp.abs(track.columns[..., :1])) + u * jnp.abs(drift)
    mean, by_rows, carried, opposed = jnp.split(matmul(A, track.columns), 4, -1)
    carried += _with_sign_of(carried, rounding)
    opposed += jnp.where(every(is_whole), 0, _with_sign_of(lasting, _with_sign_of(total(lasting * opposed), rounding)))
    columns = jnp.concatenate([mean + drift, by_rows, carried, opposed], -1)
    return track._replace(columns=columns, reach=jnp.maximum(track.reach, rounding / u))


def with_hidden(track: Track, t: Array, process: Spread, has_exact: Array) -> Track:
    """Feeds the second probe what a dense process noise may hide. Later steps, or the smoother, may bring it out.

    That is a noise, which grows as the root of the steps. So its signs are not the worst, but pseudo-random.

    The second probe is excused the rounding of exact rows, which can exceed a hidden standard deviation. So beside
    those the first is fed too: twice as much, as it may grow twice as large, and in the direction that hides most.
    """
    is_doubtful = process.is_doubtful & has_exact
    hides = ~every(process.unresolved == 0) & (is_doubtful | ~has_exact)
    hidden, n = PROBE_OF_UNRESOLVED * process.unresolved, process.unresolved.shape[-2]
    of_rows = jnp.where(is_doubtful, _with_random_sign(t, 2 * hidden), 0)
    carried = jnp.where(hides, _with_random_sign(t * n + jnp.arange(n)[:, None], hidden), 0)
    return track._replace(
        columns=track.columns.at[..., 1:3].add(beside(of_rows, carried)),
        hides_variance=track.hides_variance | hides,
        is_doubtful=track.is_doubtful | is_doubtful,
    )


def rounding_fault(s: Series, track: Track, columns: Array, variances: Array) -> Array:
    """Whether the probes in `columns` are small beside these variances."""
    u, sd = s.input_roundoff, jnp.sqrt(variances)
    size, by_rows, carried, opposed = jnp.split(jnp.abs(columns), 4, -1)
    allowed, carried = MAX_PROBE * sd, jnp.maximum(carried, opposed)
    # A variance of 0 leaves only a residue in the first probe, unless that variance is hidden.
    by_rows = jnp.where((sd != 0) | track.is_doubtful, by_rows, 0)
    spare = jnp.where(allowed > carried, allowed - carried, 0)
    # Exact rows hand a coordinate the rounding of their terms. Without them it is excused only its own, since the terms
    # of a transition may far exceed it. Its own size is at least their residue.
    own_size = size + u**0.5 * track.reach
    rows_hold = by_rows <= allowed + spare + NEGLIGIBLE_ROUNDINGS * u * jnp.where(
        track.has_exact, track.reach, own_size
    )

    spread = jnp.where(track.has_exact, track.exact_spread, 1)
    of_exact_rows = jnp.minimum(FEW_ROUNDINGS * u * track.reach, _third_of_digits(u, track, size, spread))
    few_roundings = jnp.where(track.has_exact, of_exact_rows, FEW_ROUNDINGS * u * size)
    has_digits = carried <= _third_of_digits(u, track, size, jnp.where(sd == 0, 1, spread))
    # Noisy rows that still move a coordinate have measured it that well.
    has_died = (sd <= _dead_share(s, track) * track.reach) & (by_rows <= NEGLIGIBLE_ROUNDINGS * u * own_size)
    carried_holds = (carried <= allowed + few_roundings) | (has_died & has_digits)
    return first_fault(
        (~every(rows_hold), jnp.where(track.is_doubtful, Status.IMPRECISE_COVARIANCE, _fault_of_rows(track))),
        (~every(carried_holds), jnp.where(track.hides_variance, Status.IMPRECISE_COVARIANCE, Status.ILL_CONDITIONED)),
    )


def _dead_share(s: Series, track: Track) -> Array:
    """The share of its reach under which a standard deviation has died away, and so is no measure of an error."""
    # If all rows are exact, no noise holds a small sd up, so it counts as dying from further off.
    beside_exact = jnp.where(track.has_noisy, FEW_ROUNDINGS * s.input_roundoff, s.input_roundoff ** (2 / 3))
    # Without exact rows a small sd is meant, unless it is what the arithmetic has left of a zero.
    return jnp.where(track.has_exact, beside_exact, RESIDUE_ROUNDINGS * roundoff(s.y.dtype))


def _third_of_digits(u: float, track: Track, size: Array, spread: Array) -> Array:
    """The error that leaves a coordinate of this `size` a third of the digits of the moves that exact rows give it.

    Those are the share `spread` of its reach. Nearly dependent exact rows magnify them, so the digits must be the
    coordinate's own too.
    """
    own_scale = PROBE_MARGIN * jnp.maximum(size, track.reach / track.exact_cancellation**2)
    return u ** (1 / 3) * jnp.minimum(own_scale, track.reach * spread)


def _fault_of_rows(track: Track) -> Array:
    return jnp.where(track.term_sizes <= OFFSET_IN_H * track.y_sizes, Status.IMPRECISE_Y, Status.ILL_CONDITIONED)


def _with_sign_of(sign: Array, size: Array) -> Array:
    return jnp.where(sign < 0, -size, size)


def _with_random_sign(draw: Array, size: Array) -> Array:
    draw = draw.astype(jnp.uint32)
    return jnp.where((draw * draw * jnp.uint32(GOLDEN_RATIO)) >> 31 == 1, -size, size)
