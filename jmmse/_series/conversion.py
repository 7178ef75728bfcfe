"""From checked arguments to a `Series`, and from its results to a `Gaussian`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Results,
    as_factor_of,
    diagonal,
    diagonal_matrix,
    finite,
    gram,
    hermitian,
    lower_in_value,
    only_tangent,
    vanishing,
    with_rank,
)
from .._covariance import Cholesky, Covariance, Forecast, LeftOut
from .._gaussian import Gaussian, as_cholesky, finite_part, flat_coordinates, for_solver
from .._solver import Form, Solution, is_regular, without_observations
from . import embedding
from .arguments import Arguments
from .info import SeriesInfo
from .problem import OF_FIT, Options, Series

# The most that is left of the sine of a small multiple of π in float64.
SINE_RESIDUE = 2.0**-47


def as_series(a: Arguments, smooth: bool, implementation: str | None) -> Series:
    dtype, n, m = a.dtype, a.prior._size, a.H.shape[-2]

    def timed(array: Any, embed: Callable[[Array], Array]) -> Any:
        """From (..., T, k, l), or from (k, l) for all steps."""
        if array is None:
            return None
        array = with_rank(embed(array) if a.is_complex else array, max(array.ndim, 3))
        return array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])

    def at_first(array: Array, embed: Callable[[Array], Array]) -> Array:
        return timed(array[..., None, :, :], embed)

    def variances(cov: Covariance, k: int) -> Array:
        column = cov._operands(dtype)[0]
        return timed(jnp.broadcast_to(column, (*column.shape[:-2], k, 1)), embedding.real_variances)

    prior, process = for_solver(a.prior._cov), for_solver(a.process_noise)
    flat = flat_coordinates(prior, n)
    prior_factor, prior_slack = _factor_and_slack(finite_part(prior, n), n, dtype, implementation)
    if process._form == Form.DIAGONAL:
        Q, Q_slack = variances(process, n), None
    else:
        factor, slack = _factor_and_slack(process, n, dtype, implementation)
        Q, Q_slack = timed(factor, embedding.real_factor), timed(slack, embedding.real_covariance)
    if a.noise._form == Form.DIAGONAL:
        R = variances(a.noise, m)
    else:
        R = timed(_noise_matrix(a.noise, m, dtype), embedding.real_covariance)
    options = Options(
        smooth=smooth,
        single=jnp.finfo(dtype).bits == 32,
        dense_noise=a.noise._form != Form.DIAGONAL,
        factored_process=process._form != Form.DIAGONAL,
        dense_prior=prior._form == Form.DENSE,
        dense_process=process._form == Form.DENSE,
        implementation=implementation,
    )
    return Series(
        mean=at_first(a.prior._mean.astype(dtype)[..., None], embedding.real_column),
        prior=at_first(jnp.where(flat & jnp.isfinite(prior_factor), 0, prior_factor), embedding.real_factor),
        prior_slack=at_first(jnp.where(flat | flat.mT, 0, prior_slack), embedding.real_covariance),
        flat=at_first(flat, embedding.for_both_parts),
        H=timed(jnp.asarray(a.H, dtype), embedding.real_matrix),
        y=timed(jnp.asarray(a.y, dtype)[..., None], embedding.real_column),
        noise=R,
        mask=timed(None if a.mask is None else a.mask[..., None], embedding.for_both_parts),
        transition=timed(_without_residues(a.transition.astype(dtype)), embedding.real_matrix),
        process=Q,
        process_slack=Q_slack,
        drift=timed(None if a.drift is None else a.drift.astype(dtype)[..., None], embedding.real_column),
        options=options,
    )


def as_states(results: Results, is_complex: bool, implementation: str | None) -> tuple[Gaussian, Solution]:
    """The states, and their cov and var, which cost less than through the factor."""
    mean, var = results["mean"][..., None], results["var"][..., None]
    n = mean.shape[-2]
    F, slack, cov = (results[name].reshape(*var.shape[:-2], n, n) for name in ("factor", "slack", "cov"))
    # An open coordinate has no derivative.
    markers = lax.stop_gradient(jnp.diagonal(F, 0, -2, -1)[..., None])
    is_open = jnp.isinf(markers)
    slack, F = jnp.where(is_open | is_open.mT, 0, slack), jnp.where(is_open, 0, F)
    if is_complex:
        mean, var = embedding.complex_rows(mean), embedding.complex_variances(var)
        is_open, markers = is_open[..., ::2, :], markers[..., ::2, :]
        cov, slack = embedding.complex_covariance(cov), embedding.complex_covariance(slack)
        zero = jnp.zeros((n // 2, 1), mean.dtype)
        F = without_observations(zero, embedding.complex_rows(F), None, Form.FACTOR, implementation).factor
    # As in the solver, a regular factor has the derivative, and otherwise the slack has.
    F = lax.stop_gradient(F)
    regular = is_regular(F + diagonal_matrix(is_open))
    F = as_factor_of(F + diagonal_matrix(is_open), gram(finite(F)) + jnp.where(regular, slack, 0))
    covariance = Cholesky._from_fields(jnp.where(diagonal_matrix(is_open), markers, F), jnp.where(regular, 0, slack))
    return Gaussian._from_fields(mean[..., 0], covariance), Solution(cov=cov, var=var)


def as_readings(results: Results, s: Series, is_complex: bool) -> tuple[Gaussian, Solution]:
    """The predictions of Hx with the noise added, and their cov and var."""
    noise_var = s.diagonal_of_noise(s.noise)
    mean, var = results["reading_mean"][..., None], (results["reading_var"] + noise_var)[..., None]
    signal = results["reading_cov"].reshape(*results["reading_cov"].shape[:-1], s.m, s.m)
    R = s.noise.reshape(*s.noise.shape[:-1], s.m, s.m) if s.options.dense_noise else diagonal_matrix(s.noise[..., None])
    is_open = var == jnp.inf
    cov = jnp.where(is_open | is_open.mT, diagonal_matrix(jnp.where(is_open, jnp.inf, 0)), signal + hermitian(R))
    if is_complex:
        mean, var, cov = (
            embedding.complex_rows(mean),
            embedding.complex_variances(var),
            embedding.complex_covariance(cov),
        )
    return Gaussian._from_fields(mean[..., 0], Forecast._from_fields(cov)), Solution(cov=cov, var=var)


def as_left_out(results: Results, is_complex: bool) -> Gaussian:
    mean, var = results["mean"][..., None], results["var"][..., None]
    if is_complex:
        mean, var = embedding.complex_rows(mean), embedding.complex_variances(var)
    return Gaussian._from_fields(mean[..., 0], LeftOut._from_fields(var[..., 0]))


def as_info(results: Results, is_complex: bool) -> SeriesInfo:
    log_evidence, chi2, dof, status, step = (results[name][..., 0, 0] for name in OF_FIT)
    parts = 2 if is_complex else 1
    return SeriesInfo(step, log_evidence, status, chi2 / parts, dof / parts, is_complex)


def _without_residues(A: Array) -> Array:
    """A rotation by π holds two sines of about 1e-16, through which data would determine a state that they never see.

    One tiny entry may only reflect its states' units. A change of units cannot make both of a mirrored pair tiny.
    """
    size = jnp.abs(lax.stop_gradient(A))
    on_diagonal = diagonal(size)
    is_residue = jnp.maximum(size, size.mT) < SINE_RESIDUE * jnp.minimum(on_diagonal, on_diagonal.mT)
    return jnp.where(is_residue & (size != 0) & (size.mT != 0), only_tangent(finite(A)), A)


def _factor_and_slack(cov: Covariance, n: int, dtype: Any, implementation: str | None) -> tuple[Array, Array]:
    """A factor, NaN if `cov` is no covariance, and zeros that have the derivatives of `cov`."""
    array, slack = cov._operands(dtype)
    if cov._form == Form.DIAGONAL:
        array = jnp.broadcast_to(array, (*array.shape[:-2], n, 1))
        F, slack = diagonal_matrix(jnp.sqrt(array)), diagonal_matrix(only_tangent(finite(array)))
    elif cov._form == Form.DENSE:
        F = as_cholesky(lax.stop_gradient(cov), n, dtype, implementation).factor
        slack = only_tangent(hermitian(finite(array)))
    elif slack is not None:  # the solver's own form
        F, slack = jnp.tril(array), vanishing(gram, finite(lower_in_value(array))) + slack
    else:
        F, slack = array, vanishing(gram, finite(array))
    F = F if F.shape[-1] else jnp.zeros_like(slack[..., :1])
    return lax.stop_gradient(F).astype(dtype), slack.astype(dtype)


def _noise_matrix(noise: Covariance, m: int, dtype: Any) -> Array:
    if noise._form == Form.DENSE:
        return noise._operands(dtype)[0]
    return jax.tree.map(lambda a: a.astype(dtype), for_solver(noise))._matrix(m)
