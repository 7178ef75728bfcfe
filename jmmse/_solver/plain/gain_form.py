"""A second try for a large problem with no more rows than unknowns, at a fraction of the exchange's cost.

Exact rows, precise rows and a vague prior all leave S = HPHᴴ + R well conditioned, unless rows nearly repeat each
other. So the textbook's gain K = PHᴴS⁻¹ is accurate, and it is all that rounding.py needs to ask its question. With
P = L Lᴴ, R = N Nᴴ and S = G Gᴴ, a factor of the posterior covariance is L - K G (G + N)⁻¹ H L (Andrews, 1968).

It refuses nothing: whatever is in doubt stays pending.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._base import (
    Results,
    abs2,
    adjoint,
    cholesky,
    density_power,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    gram,
    hermitian,
    log_density,
    matmul,
    norms,
    ratio_or_zero,
    row_squares,
    solve_lower,
    total,
)
from ..problem import Form, Pending, Problem, first_fault
from .careful import is_implausible, is_in_range, report
from .innovations import as_innovations
from .inputs import Noise, in_range, observed_noise, split_prior
from .roots import prior_root
from .rounding import Pull, Response, Rounding, prior_spread, with_a_digit
from .thresholds import FAST_MARGIN, MAX_INFLATION, RANK_ROUNDINGS


class _Prior(NamedTuple):
    L: Array  # (n, r), or the diagonal (n, 1)
    spread: Array  # (n, 1)
    dropped: Any  # (n, n), what a dense prior has beyond L Lᴴ
    is_singular: Array  # (1, 1), and dense
    usable: Array  # (1, 1), whether it is valid and has no flat coordinate


def solve(p: Problem, wanted: Collection[str]) -> Results:
    """The `wanted` fields of the Solution, and a status that is OK or `Pending`."""
    noise, prior, is_diagonal = Noise.of(p), _prior(p), p.prior_form == Form.DIAGONAL
    H, L, R = noise.masked(p.H), prior.L, observed_noise(p)
    A = H * L.mT if is_diagonal else matmul(H, L)
    N, R = (diagonal_matrix(noise.sd), diagonal_matrix(R)) if noise.factor is None else (noise.factor, hermitian(R))
    S = gram(A) + R
    G = cholesky(S)
    whitener = solve_lower(G, eye_like(G))
    white_cross = adjoint(matmul(whitener, A))
    KG = L * white_cross if is_diagonal else matmul(L, white_cross)

    # An exact row with one entry *pins* its coordinate. The formulas would leave a residue of the prior's spread.
    pins = (noise.sd == 0) & (H != 0) & ((H != 0).sum(-1, keepdims=True) == 1)
    is_pinned = pins.any(-2)[..., None]
    gain = jnp.where(is_pinned, jnp.where(pins, 1 / H, 0).mT, matmul(KG, whitener))
    root = jnp.where(is_pinned, 0, (diagonal_matrix(L) if is_diagonal else L) - matmul(KG, solve_lower(G + N, A)))
    response = Response(norms(root), gain, noise.masked(row_squares(whitener.mT)))

    innovation = noise.masked(p.y) - matmul(H, p.mean)
    white_innovation = matmul(whitener, innovation)
    multiplier = matmul(adjoint(whitener), white_innovation)
    pull = Pull(p.mean + matmul(gain, innovation), total(abs2(white_innovation)), multiplier)
    if not is_diagonal:
        response, pull = _through_prior(prior, H, whitener, response, pull)

    # The arithmetic errs by the inflation of S times the prior's spread, however far the data narrow that.
    inflation = (diagonal(S) * response.precision).max(-2, keepdims=True)
    is_accurate = is_pinned | (inflation * prior.spread <= MAX_INFLATION * p.headroom * response.sd)
    trusted = prior.usable & every(is_accurate) & (inflation <= MAX_INFLATION * p.headroom)
    trusted &= _is_usable(p, noise) & _exact_rows_are_new(p, noise, prior, response)

    rounding, dof = Rounding(p, noise, response), total(noise.observed).astype(response.sd.dtype)
    data_status, chi2_error, evidence_error = rounding.of_data(pull)
    accepted = is_in_range(p, noise, pull)
    if not p.only_evidence:
        trusted &= rounding.status == 0
        accepted &= (data_status == 0) & ~(prior.is_singular & is_implausible(pull.chi2, dof))

    power = density_power(p.H.dtype)
    log_evidence = log_density(pull.chi2, total(jnp.log(diagonal(G))), dof, power)
    log_evidence = with_a_digit(log_evidence, power * evidence_error)
    results = report(wanted, response, pull, root, dof, with_a_digit(pull.chi2, chi2_error), log_evidence)
    return results | {"status": first_fault((~trusted, Pending.MODEL), (~accepted, Pending.DATA))}


def _prior(p: Problem) -> _Prior:
    flat, prior = split_prior(p)
    spread = prior_spread(prior, p.prior_form)
    usable = every(~flat & (spread**2 < in_range(p)[0]))
    if p.prior_form != Form.DENSE:
        return _Prior(spread if p.prior_form == Form.DIAGONAL else prior, spread, None, jnp.bool(False), usable)
    L, is_regular = prior_root(p, flat, prior, True, ())

    def with_pivoting() -> _Prior:
        rows = as_innovations(p)
        root = matmul(hermitian(prior), adjoint(rows.Z)) * ratio_or_zero(1.0, rows.sd).mT
        return _Prior(root, spread, rows.dropped, ~every(rows.sd > 0), usable & rows.valid)

    regular = _Prior(L, spread, jnp.zeros_like(L), ~is_regular, usable)
    return lax.cond(is_regular.all(), lambda: regular, with_pivoting)


def _through_prior(prior: _Prior, H: Array, whitener: Array, response: Response, pull: Pull) -> tuple[Response, Pull]:
    """With what rounding.py needs of a prior that is not diagonal."""
    KH, beta = matmul(response.gain, H), matmul(adjoint(H), pull.multiplier)
    J = eye_like(KH) - KH
    response = response._replace(prior_gain=J, prior_precision=row_squares(matmul(whitener, H).mT))
    pull = pull._replace(prior_multiplier=beta)
    if prior.dropped is None:
        factor_gain, factor_multiplier = matmul(J, prior.L), matmul(adjoint(prior.L), beta)
        return response._replace(factor_gain=factor_gain), pull._replace(factor_multiplier=factor_multiplier)
    misfit = matmul(prior.dropped, beta)
    dropped_variance = (matmul(J, prior.dropped) * jnp.conj(J)).real.sum(-1, keepdims=True)
    pull = pull._replace(dropped_shift=matmul(J, misfit), dropped_chi2=total(jnp.conj(beta) * misfit))
    return response._replace(dropped_variance=dropped_variance), pull


def _is_usable(p: Problem, noise: Noise) -> Array:
    """Whether the noise is valid, and it and H are well within the type's range."""
    (largest, smallest), variances = in_range(p), noise.sd**2
    noise_fits = every((variances == 0) | ((variances > smallest) & (variances < largest)))
    return noise.valid & noise_fits & every(abs2(noise.masked(p.H)) < largest)


def _exact_rows_are_new(p: Problem, noise: Noise, prior: _Prior, response: Response) -> Array:
    """Whether the prior and the other rows leave each exact row more variance than rounding could."""
    rounding = RANK_ROUNDINGS * p.input_roundoff
    share, size = rounding if p.prior_form == Form.DENSE else rounding**2, matmul(jnp.abs(p.H), prior.spread)
    return every((noise.sd > 0) | (FAST_MARGIN * share * size**2 * response.precision < 1))
