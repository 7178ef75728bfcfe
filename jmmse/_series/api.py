"""The Kalman filter and the smoother."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arguments import check_implementation
from .._base import float_type, is_traced, jit
from .._gaussian import Gaussian
from .._info import raise_if_known
from .._solver import Solution
from .arguments import Arguments, checked
from .conversion import as_series, as_states
from .info import SeriesInfo
from .problem import OF_FIT, OF_STATES
from .rules import run


def kalman_filter(
    prior: Gaussian,
    H: Any,
    y: Any,
    *,
    noise: Any,
    transition: Any,
    process_noise: Any,
    drift: Any = None,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Gaussian, SeriesInfo]:
    """The distribution of each state given the observations up to it, for a batch of independent series.

    The model is x[t+1] = A[t] x[t] + drift[t] + w[t], and y[t] = H[t] x[t] + v[t]. Time is the last batch axis of the
    states and of every argument but `prior`. So a constant A is ``(n, n)``, one for each step ``(T, n, n)``, and one
    for each series ``(B, 1, n, n)``. The last step's transition is never used.

    Under ``jit``, states that are not read are not stored.

    Args:
        prior: The first state, before y[0] is seen. A variance of ``inf`` is an exact diffuse start. A coordinate that
            the data so far leave open then has variance ``inf``.
        H: Shape ``(..., m, n)``.
        y: Shape ``(..., T, m)``.
        noise: The covariance of v, in any form that `Gaussian` takes. A variance of 0 is an exact observation and
            ``inf`` a missing one. Apart from such rows, a matrix must be positive definite.
        transition: A, of shape ``(..., n, n)``.
        process_noise: The covariance of w, in any form. It may be singular.
        drift: Shape ``(..., n)``.
        mask: Boolean, ``(..., m)``, true where y is observed. Masked steps at the end are a forecast.
        check: Whether a failed series raises, outside ``jit`` and ``vmap``. Otherwise it gets NaN and a status.
        implementation: ``"native"`` for the fused kernel, ``"xla"`` for plain JAX, or None for the fastest.

    Returns:
        The states, whose batch axes are ``(..., T)``, and a `SeriesInfo` with each series' log evidence and status.

    Raises:
        EstimationError: If a series fails and `check` is true.

    >>> trend = dict(transition=[[1.0, 1.0], [0.0, 1.0]], process_noise=0.0)
    >>> start = jmmse.Gaussian([0.0, 0.0], np.inf)
    >>> states, info = jmmse.kalman_filter(start, [[1.0, 0.0]], [[3.0], [5.0]], noise=4.0, **trend)
    >>> states.mean[1], states.var
    (Array([5., 2.], dtype=float32), Array([[ 4., inf],
           [ 4.,  8.]], dtype=float32))
    """
    arguments = checked(prior, H, y, noise, mask, transition, process_noise, drift)
    return _estimate(*arguments, smooth=False, check=check, implementation=implementation)


def kalman_smoother(
    prior: Gaussian,
    H: Any,
    y: Any,
    *,
    noise: Any,
    transition: Any,
    process_noise: Any,
    drift: Any = None,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Gaussian, SeriesInfo]:
    """The distribution of each state given the whole series.

    The arguments and the results are those of `kalman_filter`, and so is the evidence. A series must determine every
    direction in which its prior is flat.

    >>> walk = dict(transition=[[1.0]], process_noise=2.0)
    >>> y = np.ma.masked_invalid([[1.0], [np.nan], [3.0], [np.nan]])
    >>> states, info = jmmse.kalman_smoother(jmmse.Gaussian([0.0], np.inf), [[1.0]], y, noise=0.0, **walk)
    >>> states.mean[:, 0], states.var[:, 0].round(6)
    (Array([1., 2., 3., 3.], dtype=float32), Array([0., 1., 0., 2.], dtype=float32))
    """
    arguments = checked(prior, H, y, noise, mask, transition, process_noise, drift)
    return _estimate(*arguments, smooth=True, check=check, implementation=implementation)


def _estimate(
    arguments: Arguments, labels: Any, smooth: bool, check: bool, implementation: str | None
) -> tuple[Gaussian, SeriesInfo]:
    check_implementation(implementation)
    # Within a trace, what is not read costs nothing.
    states, summaries, info, all_ok = _compiled(arguments, smooth, implementation, is_traced(arguments))
    if check:
        raise_if_known(info, all_ok)
    return states._with_summaries(summaries)._with_labels(labels), info


@partial(jit, static_argnames=("smooth", "implementation", "summarise"))
def _compiled(
    arguments: Arguments, smooth: bool, implementation: str | None, summarise: bool
) -> tuple[Gaussian, Solution | None, SeriesInfo, Array]:
    is_complex = jnp.issubdtype(float_type(*jax.tree.leaves(arguments)), jnp.complexfloating)
    results = run(as_series(arguments, smooth, implementation), (*OF_STATES, *OF_FIT))
    states, summaries = as_states(results, is_complex, implementation)
    log_evidence, chi2, dof, status, step = (results[name][..., 0, 0] for name in OF_FIT)
    parts = 2 if is_complex else 1
    info = SeriesInfo(step, log_evidence, status, chi2 / parts, dof / parts, is_complex)
    return states, summaries if summarise else None, info, info.ok.all()
