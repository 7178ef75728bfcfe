"""The Kalman filter, the smoother, and the other views of their one recursion."""

import inspect
import math
from functools import partial
from typing import Any, Required, TypedDict, Unpack

from jax import Array

from .._arguments import COORDINATES, OBSERVATIONS, Paired, as_shape, check_implementation
from .._base import is_traced, jit
from .._gaussian import Gaussian
from .._info import raise_if_known
from .._solver import Solution, Status
from . import embedding, paths
from .arguments import STEPS, Arguments, checked
from .conversion import as_info, as_left_out, as_readings, as_series, as_states
from .info import CAUSES, SeriesInfo
from .left_out import leave_one_out
from .problem import OF_FIT, OF_READINGS, OF_STATES
from .rules import run

_REPEATS = (
    "an exact reading (noise 0) repeats what the prior and the earlier ones hold to be certain, so none can be left "
    f"out in closed form. Mask it, or give it some noise. If there is none, {CAUSES[Status.ILL_CONDITIONED]}"
)


class Model(TypedDict, total=False):
    """The keywords of `kalman_filter`, for the functions that share them."""

    noise: Required[Any]
    transition: Required[Any]
    process_noise: Required[Any]
    drift: Any
    mask: Any
    check: bool
    implementation: str | None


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
            the data so far leave open then has variance ``inf``. Any state, moved on by `Gaussian.affine`, is the prior
            of the later readings.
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
    arguments, labels = checked(prior, H, y, noise, mask, transition, process_noise, drift)
    return _estimate("filtered", arguments, labels, check, implementation)


def kalman_smoother(prior: Gaussian, H: Any, y: Any, **model: Unpack[Model]) -> tuple[Gaussian, SeriesInfo]:
    """The distribution of each state given the whole series.

    The arguments and the results are those of `kalman_filter`, and so is the evidence. A coordinate that the whole
    series leaves open has variance ``inf``.

    >>> walk = dict(transition=[[1.0]], process_noise=2.0)
    >>> y = np.ma.masked_invalid([[1.0], [np.nan], [3.0], [np.nan]])
    >>> states, info = jmmse.kalman_smoother(jmmse.Gaussian([0.0], np.inf), [[1.0]], y, noise=0.0, **walk)
    >>> states.mean[:, 0], states.var[:, 0].round(6)
    (Array([1., 2., 3., 3.], dtype=float32), Array([0., 1., 0., 2.], dtype=float32))
    """
    return _estimate("smoothed", *_as_for_the_filter(prior, H, y, model))


def kalman_predict(prior: Gaussian, H: Any, y: Any, **model: Unpack[Model]) -> tuple[Gaussian, SeriesInfo]:
    """The distribution of each step's readings given the steps before it, noise included.

    The arguments and the `SeriesInfo` are those of `kalman_filter`. Masked readings are predicted too, so masked steps
    at the end are a forecast, and ``(y - mean) / std`` are the standardised innovations. A reading has variance ``inf``
    while a flat direction enters it. Under ``jit``, the means and the variances keep no history of matrices.

    >>> y = np.ma.masked_invalid([[1.0], [3.0], [np.nan]])
    >>> walk = dict(noise=0.0, transition=[[1.0]], process_noise=4.0)
    >>> readings, info = jmmse.kalman_predict(jmmse.Gaussian([0.0], np.inf), [[1.0]], y, **walk)
    >>> readings.mean[1:, 0], readings.var[:, 0]
    (Array([1., 3.], dtype=float32), Array([inf,  4.,  4.], dtype=float32))
    """
    return _estimate("predicted", *_as_for_the_filter(prior, H, y, model))


def kalman_leave_one_out(prior: Gaussian, H: Any, y: Any, **model: Unpack[Model]) -> tuple[Gaussian, SeriesInfo]:
    """The distribution of each entry of y given all the others, earlier and later, with a diagonal covariance.

    The arguments and the `SeriesInfo` are those of `kalman_filter`. ``(y - mean) / std`` finds outliers, with exact
    readings too. A reading that is masked, or that alone determines a flat direction, has variance ``inf`` and mean 0.
    As in `leave_one_out`, a series is refused if an exact reading repeats what is already certain.

    >>> walk = dict(noise=0.0, transition=[[1.0]], process_noise=2.0)
    >>> left_out, _ = jmmse.kalman_leave_one_out(jmmse.Gaussian([0.0], np.inf), [[1.0]], [[1.0], [9.0], [3.0]], **walk)
    >>> np.round(left_out.mean[:, 0].tolist(), 3).tolist(), np.round(left_out.var[:, 0].tolist(), 3).tolist()
    ([9.0, 2.0, 9.0], [2.0, 1.0, 2.0])
    """
    return _estimate("left out", *_as_for_the_filter(prior, H, y, model))


def kalman_sample(
    key: Array, prior: Gaussian, H: Any, y: Any, shape: Any = (), **model: Unpack[Model]
) -> tuple[Array, SeriesInfo]:
    """Whole paths of the state given all of y, of shape ``(*shape, ..., T, n)``.

    The other arguments and the `SeriesInfo` are those of `kalman_smoother`. Each further path costs one pass over the
    means. For a fixed key the paths are differentiable. A coordinate that the series leaves open is NaN.

    >>> y = np.ma.masked_invalid([[1.0], [np.nan], [3.0]])
    >>> start, walk = jmmse.Gaussian([0.0], np.inf), dict(noise=0.0, transition=[[1.0]], process_noise=2.0)
    >>> paths, info = jmmse.kalman_sample(jax.random.key(0), start, [[1.0]], y, shape=10_000, **walk)
    >>> paths.shape, np.round(paths.std(0).ravel().tolist(), 1).tolist()
    ((10000, 3, 1), [0.0, 1.0, 0.0])
    """
    arguments, _, check, implementation = _as_for_the_filter(prior, H, y, model)
    check_implementation(implementation)
    drawn, info, all_ok = _paths(key, arguments, as_shape(shape), implementation)
    if check:
        raise_if_known(info, all_ok)
    return drawn, info


_FILTER_SIGNATURE = inspect.signature(kalman_filter)


def _as_for_the_filter(prior: Gaussian, H: Any, y: Any, model: Model) -> tuple[Arguments, Paired, bool, str | None]:
    given = _FILTER_SIGNATURE.bind(prior, H, y, **model)
    given.apply_defaults()
    check, implementation = given.arguments.pop("check"), given.arguments.pop("implementation")
    return *checked(**given.arguments), check, implementation


def _estimate(
    view: str, arguments: Arguments, labels: Paired, check: bool, implementation: str | None
) -> tuple[Gaussian, SeriesInfo]:
    check_implementation(implementation)
    # Within a trace, what is not read costs nothing.
    result, summaries, info, all_ok = _compiled(arguments, view, implementation, is_traced(arguments))
    if check:
        raise_if_known(info, all_ok, {Status.ILL_CONDITIONED: _REPEATS} if view == "left out" else None)
    entries = COORDINATES if view in ("filtered", "smoothed") else OBSERVATIONS
    result = result._with_summaries(summaries)._with_labels(labels.of(STEPS, entries))
    return result._with_time(view != "left out"), info


@partial(jit, static_argnames=("view", "implementation", "summarise"))
def _compiled(
    arguments: Arguments, view: str, implementation: str | None, summarise: bool
) -> tuple[Gaussian, Solution | None, SeriesInfo, Array]:
    s, is_complex = as_series(arguments, view == "smoothed", implementation), arguments.is_complex
    summaries = None
    if view == "left out":
        results = leave_one_out(s)
        result = as_left_out(results, is_complex)
    elif view == "predicted":
        results = run(s, (*OF_READINGS, *OF_FIT))
        result, summaries = as_readings(results, s, is_complex)
    else:
        results = run(s, (*OF_STATES, *OF_FIT))
        result, summaries = as_states(results, s, is_complex)
    info = as_info(results, is_complex)
    return result, summaries if summarise else None, info, info.ok.all()


@partial(jit, static_argnames=("shape", "implementation"))
def _paths(
    key: Array, arguments: Arguments, shape: tuple[int, ...], implementation: str | None
) -> tuple[Array, SeriesInfo, Array]:
    s = as_series(paths.perturbed(key, arguments, math.prod(shape), implementation), True, implementation)
    results = paths.as_paths(run(s, ("mean", "var", *OF_FIT)))
    drawn = embedding.complex_rows(results["mean"][..., None])[..., 0] if arguments.is_complex else results["mean"]
    info = as_info(results, arguments.is_complex)
    return drawn.reshape(shape + drawn.shape[1:]), info, info.ok.all()
