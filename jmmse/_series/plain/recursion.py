"""The pass forwards, the smoother's pass backwards, and the verdict on each series."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    every,
    finite,
    gram,
    log_density,
    matmul,
    over_batch,
    roundoff,
    total,
    vary_together,
)
from ..._covariance import with_open
from ..._solver import MAX_SD_CHANGE, Status, first_fault, with_a_digit
from ..problem import OF_MODEL, OF_READINGS, Series, along_time
from . import covariances, means
from .inputs import Spread, fits, observed_rows, prior_flat_columns, prior_spread, process_spread
from .rotation import Columns, Tolerance, product_without_residue
from .thresholds import MAX_LEAK


class Verdict(NamedTuple):
    """The first fault that was found, and its step."""

    status: Array
    step: Array

    def noting(self, t: Any, *faults: Array) -> "Verdict":
        fault = first_fault(*((fault != 0, fault) for fault in faults))
        is_new = (self.status == 0) & (fault != 0)
        return Verdict(jnp.where(is_new, fault, self.status), jnp.where(is_new, jnp.int32(t), self.step))


class Filter(NamedTuple):
    """The state of the pass forwards. All but the last two belong to the model."""

    columns: Columns
    has_exact: Array
    unresolved: Array  # (n, 1), of the last process noise
    ignored: Array  # (n, 1), see `covariances.shown`
    lasting: Array  # (n, 1), see `covariances.lasting_through_rows`
    log_sd: Array
    dof: Array
    flat_left: Array  # how many flat directions no row has determined
    # How many were left when one was first rescaled. Rotations ignore those scales, which keeps the volume of all the
    # flat directions, but not that of a part of them.
    flat_when_rescaled: Array
    inflation: Array  # see `_inflation`
    track: means.Track
    verdict: Verdict


class History(NamedTuple):
    """What the smoother needs of one step."""

    predicted: Array  # the mean and its probes
    basis: Array  # the predicted factor
    link: covariances.Link
    z_shift: Array
    information: Array


def run(s: Series, wanted: Collection[str]) -> Results:
    """The `wanted` results and the status, with NaN for each series that failed."""
    prior = prior_spread(s)
    process = process_spread(s, 0) if s.process.shape[-2] == 1 else None

    def forwards(f: Filter, t: Array) -> tuple[Filter, Any]:
        f, states, history = _filter_step(s, f, t, process or process_spread(s, t), wanted)
        return f, (states, history)

    last, (states, history) = lax.scan(forwards, _start(s, prior), jnp.arange(s.steps))
    verdict = last.verdict
    if history is not None:
        verdict, smoothed = _smooth(s, last, history, wanted)
        states |= smoothed

    # Roundings that alternate in sign move an innovation twice as far as the probes do.
    rounding = last.track.chi2_of_rounding
    chi2, chi2_error = last.track.chi2, 4 * rounding + 2 * jnp.sqrt(rounding)
    has_volume = (last.flat_left == 0) | (last.flat_left >= last.flat_when_rescaled)
    log_sd = jnp.where(has_volume, last.log_sd, jnp.nan)
    results = {name: along_time(a) for name, a in states.items()} | {
        "log_evidence": with_a_digit(log_density(chi2, log_sd, last.dof, 0.5), chi2_error / 2),
        "chi2": with_a_digit(chi2, chi2_error),
        "dof": last.dof,
    }
    # The results of a model that others share do not depend on how one series fared.
    kept = OF_MODEL if s.batch != s.model_batch else {"innovation_var"}
    results = {name: a if name in kept else jnp.where(verdict.status == 0, a, jnp.nan) for name, a in results.items()}
    return results | verdict._asdict()


def _start(s: Series, prior: Spread) -> Filter:
    of_model = over_batch(jnp.zeros((1, 1), s.y.dtype), s.model)
    of_series = over_batch(of_model, jax.tree.leaves(s))
    flat = prior_flat_columns(s)
    columns = Columns(prior.factor + flat.matrix + of_model, flat.flags + of_model)
    track = means.first_track(s, prior.unresolved, of_series)
    ok = of_series.astype(jnp.int32)
    invalid_mean = first_fault((~every(jnp.isfinite(s.mean)), Status.INVALID_PRIOR))
    verdict = Verdict(ok, ok - 1).noting(0, prior.fault, invalid_mean)
    unresolved = jnp.zeros_like(columns.flags.mT)
    start = Filter(
        columns=columns,
        has_exact=of_model != 0,
        unresolved=unresolved,
        ignored=unresolved,
        lasting=jnp.ones_like(unresolved),
        log_sd=of_model,
        dof=of_model,
        flat_left=total(columns.flat),
        flat_when_rescaled=0 * total(columns.flat),
        inflation=of_model,
        track=track,
        verdict=verdict,
    )
    return vary_together((start, s))[0]


def _filter_step(
    s: Series, f: Filter, t: Array, process: Spread, wanted: Collection[str]
) -> tuple[Filter, Results, History | None]:
    smooth, rows = s.options.smooth, observed_rows(s, t)
    has_exact = f.has_exact | rows.has_exact
    tolerance = covariances.tolerance_for(s, f.columns, has_exact)
    updated, gains = covariances.update(s, covariances.with_z(f.columns) if smooth else f.columns, rows, tolerance)
    track, z_shift, data_fault = means.update(s, t, f.track, rows, gains)
    ignored = f.ignored + gains.ignored.sum(0)
    filtered = covariances.shown(updated._replace(matrix=updated.matrix[..., : s.n, :]), ignored)
    # The smoother shows no column as flat that is not, so the last step must have resolved them all.
    is_hidden = smooth & (t == s.steps - 1) & ~every(filtered.flags == updated.flags)
    variances = covariances.variances(filtered)
    track = means.reached(track, variances)

    information = matmul(jnp.square(rows.H_size).mT, jnp.moveaxis(gains.precision[..., 0], 0, -2))
    inflation = f.inflation + _inflation(information, variances)
    # The smoother judges the rounding of the inputs by its own states. Here only the arithmetic must hold.
    u = roundoff(s.y.dtype) if smooth else s.input_roundoff
    beside_hidden = jnp.where(has_exact, jnp.inf, variances)
    is_resolved, misses_variance = covariances.is_resolved(s, f.unresolved, rows, gains, beside_hidden)
    model_fault = first_fault(
        (~fits(s, covariances.finite_variances(filtered)) | ~every(jnp.isfinite(filtered.matrix**2)), Status.OVERFLOW),
        (gains.fault.max(0) != 0, gains.fault.max(0)),
        (~(inflation * u**2 <= MAX_LEAK), Status.ILL_CONDITIONED),
        (~is_resolved, Status.IMPRECISE_COVARIANCE),
        # A variance that merely dies away may pass below the type's range, but not one that the rows set.
        (~every((variances >= s.limits.tiny) | (information * variances <= MAX_SD_CHANGE)), Status.UNDERFLOW),
        (is_hidden, Status.ILL_CONDITIONED),
    )
    verdict = f.verdict.noting(t, rows.fault, model_fault, data_fault)
    states = {"innovation_var": jnp.moveaxis(gains.variance[..., 0], 0, -2)} if "innovation_var" in wanted else {}
    if set(OF_READINGS) & set(wanted):
        states |= _readings(s, s.at("H", t), f, tolerance, wanted)
    if not smooth:
        verdict = verdict.noting(t, means.rounding_fault(s, track, track.columns, variances))
        states |= _states(s, track.columns, filtered, variances, wanted)

    # The last step's transition is never used, so it may hold anything.
    goes_on = t < s.steps - 1
    A = jnp.where(goes_on, s.at("transition", t), jnp.eye(s.n, dtype=s.y.dtype))
    drift = jnp.zeros((s.n, 1), s.y.dtype) if s.drift is None else jnp.where(goes_on, s.at("drift", t), 0)
    process = jax.tree.map(lambda a: jnp.where(goes_on, a, jnp.zeros_like(a)), process)
    predicted, link = covariances.predict(s, updated, A, process, tolerance.loosened(has_exact))
    invalid = first_fault((~every(jnp.isfinite(A)) | ~every(jnp.isfinite(drift)), Status.INVALID_TRANSITION))
    if process.added is not None:
        beside_it = covariances.finite_variances(predicted) + covariances.finite_variances(filtered)
        is_slight = every((process.added == 0) | (process.added <= s.input_roundoff**0.5 * beside_it))
        process = process._replace(
            fault=first_fault((process.fault != 0, process.fault), (~is_slight, Status.INVALID_PROCESS_NOISE))
        )
    flat_left = f.flat_left - (gains.variance == jnp.inf).sum(0)
    lasting = covariances.lasting_through_rows(s, f.lasting, rows, gains)
    track = means.predict(s, track, A, drift, lasting)
    following = Filter(
        columns=predicted,
        has_exact=has_exact,
        unresolved=jnp.zeros_like(f.unresolved) + process.unresolved,
        ignored=ignored,
        lasting=covariances.lasting_through_transition(lasting, A),
        log_sd=jnp.where(misses_variance, jnp.nan, f.log_sd + gains.log_sd.sum(0)),
        dof=f.dof + (gains.precision > 0).sum(0),
        flat_left=flat_left,
        flat_when_rescaled=jnp.maximum(f.flat_when_rescaled, jnp.where(every(~predicted.is_rescaled), 0, flat_left)),
        inflation=inflation,
        track=means.with_hidden(track, t, process, has_exact) if s.options.dense_process else track,
        verdict=verdict.noting(t, invalid, process.fault),
    )
    return following, states, History(f.track.columns, f.columns.matrix, link, z_shift, information) if smooth else None


def _smooth(s: Series, last: Filter, history: History, wanted: Collection[str]) -> tuple[Verdict, Results]:
    def backwards(later: Any, now: tuple[Array, History]) -> tuple[Any, Results]:
        (z, z_factor, inflation, verdict), (t, h) = later, now
        z, z_factor = matmul(h.link.G, z) + h.z_shift, covariances.smoothed_z(h.link, z_factor, tolerance)
        columns = h.predicted + matmul(h.basis, z)
        factor = z_factor._replace(matrix=product_without_residue(h.basis, z_factor, tolerance))
        variances = covariances.variances(factor)
        inflation += _inflation(h.information, variances)
        model_fault = first_fault(
            (~fits(s, covariances.finite_variances(factor)) | ~fits(s, columns[..., :1]), Status.OVERFLOW),
            (~(inflation * s.input_roundoff**2 <= MAX_LEAK), Status.ILL_CONDITIONED),
        )
        track = last.track._replace(reach=jnp.maximum(last.track.reach, jnp.abs(columns[..., :1])))
        rounding_fault = means.rounding_fault(s, track, columns, variances)
        verdict = verdict.noting(t, model_fault, rounding_fault)
        return (z, z_factor, inflation, verdict), _states(s, columns, factor, variances, wanted)

    tolerance = covariances.tolerance_where(s, last.flat_left > 0)
    identity = last.columns._replace(matrix=jnp.zeros_like(last.columns.matrix) + jnp.eye(s.n, dtype=s.y.dtype))
    end: Any = jnp.zeros_like(last.track.columns), identity, jnp.zeros_like(last.inflation), last.verdict
    (*_, verdict), states = lax.scan(backwards, end, (jnp.arange(s.steps), history), reverse=True)
    return verdict, states


def _inflation(information: Array, variances: Array) -> Array:
    """How far the terms of a step's rows vary, beside their innovations, squared.

    Rounding changes a row by u times its terms, so it *leaks* u² times this about directions that it should not see.
    """
    return total(information * finite(variances))


def _readings(s: Series, H: Array, f: Filter, tolerance: Tolerance, wanted: Collection[str]) -> Results:
    factor = f.columns._replace(matrix=covariances.shares_of(s, H, jnp.abs(H), H, f.columns, tolerance)[0])
    variances = covariances.variances(factor)
    cov = with_open(gram(factor.matrix), variances == jnp.inf)
    readings = {"reading_mean": matmul(H, f.track.columns[..., :1]), "reading_cov": cov, "reading_var": variances}
    return {name: a for name, a in readings.items() if name in wanted}


def _states(s: Series, columns: Array, factor: Columns, variances: Array, wanted: Collection[str]) -> Results:
    states = {"mean": columns[..., :1], "var": variances}
    states["cov"] = with_open(gram(factor.matrix), variances == jnp.inf)
    if {"factor", "log_scale"} & set(wanted):
        states["factor"], states["log_scale"] = covariances.as_stored(s, factor)
    return {name: a for name, a in states.items() if name in wanted}
