"""The same results as a smooth function of every input, which JAX differentiates to any order.

The recursion of factors has no derivative at a zero variance, and it branches on which row first sees a flat
direction. Covariances have neither fault, and the *augmented* filter of de Jong (1991) spares them the cancellation of
a vague start. It writes the first state as mean + X β + a small Gaussian, carries X as further columns of the mean,
and solves for β last. Each coordinate of β is standard normal or flat. The pass backwards is Durbin and Koopman's.

This runs in float64, and takes from the recursion of factors which rows count.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    beside,
    cholesky,
    column_norms,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    finite,
    gram,
    hermitian,
    matmul,
    over_batch,
    ratio_or_zero,
    roundoff,
    solve_adjoint,
    solve_lower,
    sum_to,
    total,
    vary_together,
)
from ..._solver import triangularize
from ..problem import OF_READINGS, OF_STATES, Series, along_time
from .coefficients import from_all_rows, from_rows_so_far, prior_roots
from .inputs import prior_flags, prior_flat_columns
from .rotation import lower_factor

# The small Gaussian has this share of the variance that the most telling row leaves. It must give exact rows some
# variance, yet be too small to cancel. Either holds to within a factor of 1e8, which leaves room for the states' units.
INNER_SHARE = 1e-4
# This share of each variance makes a singular covariance definite, whatever its rounding.
UNIT_RIDGE = 1e-12
# The smoother subtracts covariances, and errs by some 20 roundings of them. If it leaves fewer than this, its
# derivatives are NaN.
LEAST_SMOOTHED_ROUNDINGS = 500


class State(NamedTuple):
    """The state given β, whose mean is mean + X β."""

    mean: Array
    X: Array
    P: Array


class Whitened(NamedTuple):
    """A step's rows, in units of their innovations e - E β."""

    H: Array
    e: Array
    E: Array
    gain: Array
    log_sd: Array


def differentiable(s: Series, innovation_var: Array, ok: Array, wanted: Collection[str]) -> Results:
    """The `wanted` results. A series that is not `ok`, and a model that serves no other, are taken as empty.

    With smoothed states comes `has_cancelled`, (T, 1), the steps at which they have lost their digits.
    """
    model_ok = over_batch(sum_to(ok, (*s.model_batch, 1, 1)) > 0, s.model)
    innovation_var = jnp.where(model_ok, innovation_var, 0)
    flat = (s.at("flat") != 0) & model_ok
    inner = _inner_variances(s, innovation_var)
    start = _start(s, flat, ok, model_ok, inner)
    # Until a row counts, the flat part of β may change its basis. If all of it is determined, only its density changes.
    is_blank = ((innovation_var != 0).any(-1, keepdims=True).cumsum(-2) == 0) & (
        total(innovation_var == jnp.inf) == total(flat)
    )

    @jax.checkpoint
    def forwards(state: State, t: Array) -> tuple[State, tuple[State, State, Whitened, Array]]:
        variances, is_free = (lax.dynamic_index_in_dim(a, t, a.ndim - 2).mT for a in (innovation_var, is_blank))
        filtered, rows = _update(s, t, state, variances != 0, ok)
        following = _predict(s, t, filtered, ok, model_ok)
        basis = _orthonormalizer(following.X, flat & is_free, inner)
        return following._replace(X=matmul(following.X, basis)), (state, filtered, rows, basis)

    predicted, states, rows, bases = lax.scan(forwards, vary_together((start, s))[0], jnp.arange(s.steps))[1]

    roots = prior_roots(lax.stop_gradient(rows.E), jnp.moveaxis(innovation_var == jnp.inf, -2, 0)[..., None], flat)
    G, beta = from_all_rows(rows.E, rows.e, roots[-1])
    chi2 = total(jnp.square(rows.e - matmul(rows.E, beta))).sum(0) + total(jnp.where(flat, 0, beta**2))
    # Constants are left out, since only the derivatives are used.
    log_sd = rows.log_sd.sum(0) + total(jnp.log(diagonal(G))) - total(jnp.log(diagonal(bases))).sum(0)
    results = {"chi2": chi2, "log_normalizer": -log_sd, "log_evidence": -log_sd - chi2 / 2}
    if set(OF_READINGS) & set(wanted):
        E, e = (jnp.concatenate([jnp.zeros_like(a[:1]), a[:-1]]) for a in (rows.E, rows.e))
        H = jnp.moveaxis(finite(s.H).reshape(*s.H.shape[:-1], s.m, s.n), -3, 0)
        mean, cov = _moments(predicted, *from_rows_so_far(E, e, roots[:-1]))
        cov = hermitian(_sandwich(H, cov))
        readings = dict(reading_mean=matmul(H, mean), reading_cov=cov, reading_var=diagonal(cov))
        results |= {name: along_time(a) for name, a in readings.items()}
    if not set(OF_STATES) & set(wanted):
        return results

    if s.options.smooth:
        smoothed = _smoothed(s, states, rows, bases, _units(predicted.P, inner), model_ok)
        mean, cov = _moments(smoothed, G[None], beta[None])
        results["has_cancelled"] = _has_cancelled(s, diagonal(states.P), diagonal(cov))
    else:
        mean, cov = _moments(states, *from_rows_so_far(rows.E, rows.e, roots[1:]))
    moments = dict(mean=mean, cov=cov, slack=cov, var=diagonal(cov))
    return results | {name: along_time(a) for name, a in moments.items()}


def _has_cancelled(s: Series, filtered: Array, smoothed: Array) -> Array:
    """Exact rows may rightly leave no variance, so beside them nothing counts as lost."""
    is_lost = (filtered > 0) & (smoothed < LEAST_SMOOTHED_ROUNDINGS * roundoff(filtered.dtype) * filtered)
    return along_time(~every(~is_lost)) & every(s.diagonal_of_noise(s.noise) != 0)


def _moments(state: State, G: Array, beta: Array) -> tuple[Array, Array]:
    """The mean and the covariance, where β has this mean and the precision G Gᵀ."""
    return state.mean + matmul(state.X, beta), state.P + gram(matmul(state.X, solve_lower(G, eye_like(G)).mT))


def _inner_variances(s: Series, innovation_var: Array) -> Array:
    """Of the small Gaussian, (n, 1). A coordinate that no row holds takes its unit from those that it moves.

    If it moves none of them, it gets the least of the others'.
    """
    H = finite(lax.stop_gradient(s.H)).reshape(*s.H.shape[:-1], s.m, s.n)
    information = ratio_or_zero(H**2, innovation_var[..., None]).max((-3, -2))[..., None]
    is_used = jnp.arange(s.transition.shape[-2])[:, None] < s.steps - 1
    A = jnp.where(is_used, finite(lax.stop_gradient(s.transition)) ** 2, 0).max(-2)
    A = A.reshape(*A.shape[:-1], s.n, s.n)

    def one_step_back(_: Any, information: Array) -> Array:
        return jnp.where(information > 0, information, finite(A * information).max(-2)[..., None])

    information = lax.fori_loop(0, s.n, one_step_back, vary_together((over_batch(information, [A]), A))[0])
    information = jnp.where(information > 0, information, information.max(-2, keepdims=True))
    return INNER_SHARE / jnp.where(information > 0, information, 1)


def _start(s: Series, flat: Array, ok: Array, model_ok: Array, inner: Array) -> State:
    """The first state.

    Each column of the prior's factor gives the small Gaussian what it can hold, and X the rest. A flat coordinate may
    have any finite variance besides, which changes no result.
    """
    F = lax.stop_gradient(s.at("prior"))
    F = lower_factor(jnp.where(model_ok & (prior_flags(s, F.shape[-1]) == 0), F, 0))  # zero in the flat columns
    N = jnp.where(model_ok, prior_flat_columns(s).matrix, 0)
    directions = lax.stop_gradient(ratio_or_zero(N, column_norms(N / jnp.sqrt(inner)).mT))
    inner_share = 1 / jnp.maximum((F**2 / inner).sum(-2, keepdims=True), 1)
    P = gram(F * jnp.sqrt(inner_share)) + gram(directions)
    X, slack = F * jnp.sqrt(1 - inner_share), jnp.where(model_ok & ~flat & ~flat.mT, hermitian(s.at("prior_slack")), 0)
    X, slack = _sharing_slack(X, slack, inner)
    mean = over_batch(jnp.where(ok, s.at("mean"), 0), jax.tree.leaves(s))
    return State(mean, X + N, P + slack)


def _sharing_slack(X: Array, slack: Array, inner: Array) -> tuple[Array, Array]:
    """X and the slack with the same X Xᵀ + slack, where the vague columns of X have taken their share of the latter.

    As a change in the small Gaussian, a change in a vague variance would be the difference of two far larger terms.
    """
    # A ridge regression on the columns of X, in units of the most telling rows, leaves what is not vague.
    weights = jnp.sqrt(INNER_SHARE / inner).mT
    scaled = X.mT * weights
    G = triangularize(beside(scaled, eye_like(X)))
    coefficients = solve_adjoint(G, solve_lower(G, scaled)) * weights
    across = eye_like(X) - matmul(X, coefficients)
    change = matmul(matmul((eye_like(X) + across) / 2, slack), coefficients.mT)
    return X + change, _sandwich(across, slack) - gram(change)


def _orthonormalizer(X: Array, is_free: Array, inner: Array) -> Array:
    """T, for which the columns of X T that `is_free` flags are orthonormal. Damping would soon make them dependent."""
    scaled = jnp.where(is_free.mT, X, 0) / jnp.sqrt(inner)
    G = cholesky(gram(scaled.mT) + diagonal_matrix(~is_free))
    return solve_lower(jnp.where(every(jnp.isfinite(G) & (diagonal(G) > 0)), G, eye_like(G)), eye_like(G)).mT


def _update(s: Series, t: Array, state: State, counts: Array, ok: Array) -> tuple[State, Whitened]:
    H, R = jnp.where(counts, s.at("H", t), 0), s.at("noise", t)
    if s.options.dense_noise:
        R = hermitian(jnp.where(counts & counts.mT, R, eye_like(R)))
    else:
        R = diagonal_matrix(jnp.where(counts, R, 1))
    y = jnp.where(counts & ok, s.at("y", t), 0)
    if s.m > 1:  # the covariance of nearly parallel rows would lose twice the digits that their differences do
        to_units = solve_lower(_units(_sandwich(H, state.P) + R), eye_like(R))
        H, y, R = matmul(to_units, H), matmul(to_units, y), _sandwich(to_units, R)
    N = cholesky(hermitian(_sandwich(H, state.P) + R))
    whitener = solve_lower(N, eye_like(N))
    H = matmul(whitener, H)
    e = matmul(whitener, y) - matmul(H, state.mean)
    E, gain = matmul(H, state.X), matmul(state.P, H.mT)
    # Joseph's form, in which a precise row cancels nothing.
    P = _sandwich(eye_like(state.P) - matmul(gain, H), state.P) + _sandwich(matmul(gain, whitener), R)
    updated = State(state.mean + matmul(gain, e), state.X - matmul(gain, E), hermitian(P))
    return updated, Whitened(H, e, E, gain, total(jnp.log(diagonal(N))))


def _predict(s: Series, t: Array, state: State, ok: Array, model_ok: Array) -> State:
    A, Q = _before_the_end(s, "transition", t, model_ok), _before_the_end(s, "process", t, model_ok)
    Q = gram(Q) if s.options.factored_process else diagonal_matrix(Q)
    if s.process_slack is not None:
        Q += hermitian(_before_the_end(s, "process_slack", t, model_ok))
    drift = 0 if s.drift is None else _before_the_end(s, "drift", t, ok)
    return State(matmul(A, state.mean) + drift, matmul(A, state.X), _sandwich(A, state.P) + Q)


def _units(cov: Array, floor: Array | float = 0.0) -> Array:
    """A regular factor of about `cov`. It has no derivative, and no result depends on it.

    The `floor` keeps a variance that is only the residue of a zero from becoming a unit.
    """
    cov = lax.stop_gradient(cov)
    S = cholesky(hermitian(cov) + diagonal_matrix(UNIT_RIDGE * diagonal(cov) + floor))
    return jnp.where(every(jnp.isfinite(S) & (diagonal(S) > 0)), S, eye_like(S))


def _smoothed(s: Series, filtered: State, rows: Whitened, bases: Array, units: Array, model_ok: Array) -> State:
    """r and N are the gradient and the curvature of the later rows' log density. r falls by R β.

    They are in the `units` of the predicted state. In its own, the rounding of N would reach the result times P².
    `to_last` takes the columns of X to the basis that β has in the end.
    """

    @jax.checkpoint
    def backwards(later: tuple[Array, ...], now: Any) -> tuple[Any, State]:
        (r, R, N, to_last), (t, (mean, X, P), (H, e, E, gain, _), basis, S, to_next_units) = later, now
        A, to_last = matmul(to_next_units, _before_the_end(s, "transition", t, model_ok)), matmul(basis, to_last)
        with_next, H = matmul(P, A.mT), matmul(H, S)
        mean, X = mean + matmul(with_next, r), matmul(X, to_last) - matmul(with_next, R)
        smoothed, back = State(mean, X, hermitian(P - _sandwich(with_next, N))), matmul(A, S - matmul(gain, H)).mT
        r, R = matmul(H.mT, e) + matmul(back, r), matmul(H.mT, E) + matmul(back, R)
        return (r, R, gram(H.mT) + _sandwich(back, N), to_last), smoothed

    end = *(jnp.zeros_like(a[0]) for a in filtered), jnp.zeros_like(bases[0]) + eye_like(bases)
    to_next_units = jnp.roll(solve_lower(units, eye_like(units)), -1, 0)
    return lax.scan(backwards, end, (jnp.arange(s.steps), filtered, rows, bases, units, to_next_units), reverse=True)[1]


def _before_the_end(s: Series, name: str, t: Array, usable: Array) -> Array:
    return jnp.where(usable & (t < s.steps - 1), s.at(name, t), 0)


def _sandwich(A: Array, P: Array) -> Array:
    return matmul(matmul(A, P), A.mT)
