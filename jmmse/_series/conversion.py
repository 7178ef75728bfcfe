"""From checked arguments to a `Series`, and from its results to a `Gaussian`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Results,
    as_factor_of,
    as_result_of,
    diagonal_matrix,
    finite,
    gram,
    hermitian,
    lower_in_value,
    matmul,
    only_tangent,
    real_type,
    vanishing,
    with_rank,
)
from .._covariance import Cholesky, Covariance, Forecast, LeftOut, with_open
from .._gaussian import FlatPart, Gaussian, as_cholesky, finite_part, flat_coordinates, for_solver
from .._solver import Form, Solution, is_regular, split_flat, without_observations
from . import embedding
from .arguments import Arguments
from .dynamics import semidefinite, without_residues
from .info import SeriesInfo
from .problem import OF_FIT, Options, Series

# The least that a flat column is scaled by, as a logarithm. Its flag holds the rest.
LEAST_LOG_SCALE = -40.0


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
    prior_factor, prior_slack, flat = _prior_columns(prior, n, dtype, implementation)
    added = None
    if process._form == Form.DIAGONAL:
        Q, Q_slack = variances(process, n), None
    elif process._form == Form.FACTOR:
        Q, Q_slack = timed(_with_a_column(process._operands(dtype)[0]), embedding.real_factor), None
    else:
        factor, slack = _factor_and_slack(process, n, dtype, implementation)
        if process._form == Form.DENSE:
            factor, added = semidefinite(process._operands(dtype)[0], factor)
        Q, Q_slack = timed(factor, embedding.real_factor), timed(slack, embedding.real_covariance)
    if a.noise._form == Form.DIAGONAL:
        R = variances(a.noise, m)
    else:
        R = timed(_noise_matrix(a.noise, m, dtype), embedding.real_covariance)
    options = Options(
        smooth=smooth,
        single=jnp.finfo(dtype).bits == 32,
        dense_noise=a.noise._form != Form.DIAGONAL,
        dense_prior=prior._form == Form.DENSE,
        process_form=process._form,
        implementation=implementation,
    )
    return Series(
        mean=at_first(a.prior._mean.astype(dtype)[..., None], embedding.real_column),
        prior=at_first(prior_factor, embedding.real_factor),
        prior_slack=at_first(prior_slack, embedding.real_covariance),
        flat=at_first(flat, embedding.for_both_parts),
        H=timed(jnp.asarray(a.H, dtype), embedding.real_matrix),
        y=timed(jnp.asarray(a.y, dtype)[..., None], embedding.real_column),
        noise=R,
        mask=timed(None if a.mask is None else a.mask[..., None], embedding.for_both_parts),
        transition=timed(without_residues(a.transition.astype(dtype)), embedding.real_matrix),
        process=Q,
        process_slack=Q_slack,
        added=timed(added, embedding.real_variances),
        drift=timed(None if a.drift is None else a.drift.astype(dtype)[..., None], embedding.real_column),
        options=options,
    )


def as_states(results: Results, s: Series, is_complex: bool) -> tuple[Gaussian, Solution]:
    """The states, and their cov and var, which cost less than through the factor."""
    mean, var, log_scale = (results[name][..., None] for name in ("mean", "var", "log_scale"))
    columns, slack, cov = (results[name].reshape(*var.shape[:-2], s.n, s.n) for name in ("factor", "slack", "cov"))
    columns, log_scale = lax.stop_gradient((columns, log_scale))
    is_flat, F = split_flat(columns, Form.TRIANGULAR, s.n)
    entries = jnp.tril(jnp.where(is_flat.mT, columns, 0), -1)
    if is_complex:  # the two parts of a coordinate are flat together
        mean, var = embedding.complex_rows(mean), embedding.complex_variances(var)
        cov, slack = embedding.complex_covariance(cov), embedding.complex_covariance(slack)
        F = embedding.complex_rows(jnp.where(is_flat, F * math.sqrt(0.5), F))
        F = without_observations(
            jnp.zeros_like(F, shape=(s.n // 2, 1)), F, None, Form.FACTOR, s.options.implementation
        ).factor
        is_flat, entries, log_scale = (
            is_flat[..., ::2, :],
            embedding.complex_rows(entries)[..., ::2],
            log_scale[..., ::2, :],
        )
    flat = _without_derivative(FlatPart(is_flat, entries, log_scale), s)
    # As in the solver, a regular factor has the derivative, and otherwise the slack has.
    regular, slack = is_regular(F), flat.reduced_slack(slack)
    F = as_factor_of(F, gram(finite(F)) + jnp.where(regular, slack, 0))
    return Gaussian._from_column(mean, flat.beside(F, jnp.where(regular, 0, slack))), Solution(cov=cov, var=var)


def _without_derivative(flat: FlatPart, s: Series) -> FlatPart:
    """The recursion does not differentiate flat columns. A loss that reads them gets NaN in what could turn them."""
    inputs = [a[..., None] for a in (s.H, s.transition, s.prior)]
    marks = jnp.where(flat.is_flat, jnp.nan, 0).astype(flat.log_scale.dtype)
    missing = vanishing(lambda marks, *inputs: as_result_of(inputs, marks), marks, *inputs)
    entries = flat.entries + jnp.where(flat.entries != 0, missing.mT, 0)
    return FlatPart(flat.is_flat, entries, flat.log_scale + missing)


def as_readings(results: Results, s: Series, is_complex: bool) -> tuple[Gaussian, Solution]:
    """The predictions of Hx with the noise added, and their cov and var."""
    noise_var = s.diagonal_of_noise(s.noise)
    mean, var = results["reading_mean"][..., None], (results["reading_var"] + noise_var)[..., None]
    signal = results["reading_cov"].reshape(*results["reading_cov"].shape[:-1], s.m, s.m)
    R = s.noise.reshape(*s.noise.shape[:-1], s.m, s.m) if s.options.dense_noise else diagonal_matrix(s.noise[..., None])
    cov = with_open(signal + hermitian(R), var == jnp.inf)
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


def _prior_columns(prior: Covariance, n: int, dtype: Any, implementation: str | None) -> tuple[Array, Array, Array]:
    """The fields `prior`, `prior_slack` and `flat`, as matrices and a column. The first two may be complex."""
    is_flat = flat_coordinates(prior, n)
    F, slack = _factor_and_slack(finite_part(prior, n), n, dtype, implementation)
    columns, flags = diagonal_matrix(is_flat).astype(dtype), is_flat.astype(real_type(dtype))
    if isinstance(prior, Cholesky):
        prior = jax.tree.map(lambda a: a.astype(dtype), prior)
        flags += jnp.maximum(LEAST_LOG_SCALE - lax.stop_gradient(prior._log_scale()), 0)
        columns = matmul(prior._directions(), prior._mixing()) * jnp.exp(prior._log_scale() + flags - 1).mT
    if jnp.iscomplexobj(F):  # `real_factor` halves a covariance, but a flat direction must keep its density
        columns *= math.sqrt(2)
    if prior._form != Form.FACTOR:
        F = jnp.where(is_flat.mT & jnp.isfinite(F), columns, F)
    return F, jnp.where(is_flat | is_flat.mT, 0, slack), flags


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
    return lax.stop_gradient(_with_a_column(F)).astype(dtype), slack.astype(dtype)


def _with_a_column(F: Array) -> Array:
    """A column of zeros stands for none."""
    return F if F.shape[-1] else jnp.zeros_like(F, shape=(*F.shape[:-1], 1))


def _noise_matrix(noise: Covariance, m: int, dtype: Any) -> Array:
    if noise._form == Form.DENSE:
        return noise._operands(dtype)[0]
    return jax.tree.map(lambda a: a.astype(dtype), for_solver(noise))._matrix(m)
