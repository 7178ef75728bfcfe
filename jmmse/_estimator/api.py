"""The MMSE estimator of a linear Gaussian model: all that is known before the data arrive."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arguments import (
    COORDINATES,
    OBSERVATIONS,
    as_array,
    broadcast_batches,
    check_implementation,
    check_vectors,
    pair_labels,
)
from .._base import (
    Pytree,
    abs2,
    cholesky,
    density_power,
    describe,
    diagonal,
    every,
    eye_like,
    finite,
    float_type,
    hermitian,
    jit,
    matmul,
    operands,
    total,
    with_rank,
)
from .._covariance import Covariance, Dense, Diagonal
from .._gaussian import Gaussian, flat_coordinates, for_solver, is_penalty
from .._info import Info, raise_if_known
from .._observations import NO_DATA, Observations, observations
from .._penalty import Posed, pose
from .._solver import (
    PREFER_KERNEL,
    Form,
    GainBound,
    Job,
    Status,
    first_fault,
    is_reducible,
    is_slanted,
    observed,
    observed_noise,
)
from .apply import estimate
from .stored import from_version_0

_CAUSES = {
    Status.UNDETERMINED: "the prior is flat in a direction that H says nothing about. Give that coordinate a finite "
    "prior variance, or add observations.",
}
_CAUSES_OF_DATA = {
    Status.INVALID_Y: "y holds NaN, inf or a masked entry where the estimator takes a value. Give that mask to "
    "jmmse.estimator, or to jmmse.posterior if it changes with y.",
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Options:
    check: bool
    implementation: str | None = None


class Estimator(Pytree):
    """The estimate μ + K(y - Hμ) as a function of y, and its errors. `estimator` makes one.

    Every attribute has the batch's leading axes, and is NaN for a problem that failed.

    >>> est = jmmse.estimator(jmmse.Gaussian([0.0], 1.0), np.ones((3, 1)), noise=1.0)
    >>> est([[1.0, 2.0, 3.0], [0.0, 0.0, 2.0]]), est.bmse
    (Array([[1.5],
           [0.5]], dtype=float32), Array(0.25, dtype=float32))
    """

    # Arrays are finite, have two event axes and one batch rank. NaN is written as results are read.
    # Its labels are those of H.
    _fields = (
        "_mean",
        "_flat",
        "_prior",
        "_H",
        "_noise",
        "_observed",
        "_gain",
        "_error_var",
        "_error_cov",
        "_log_peak",
        "_status",
        "_options",
        "_expected",
        "_bound",
    )
    _version = 3
    _mean: Array
    _flat: Array
    _prior: Covariance | None  # as it was given; None in one that was stored without it
    _H: Array  # with the rows that are not observed, so that it stays shared under masks
    _noise: Covariance
    _observed: Array
    _gain: Array
    _error_var: Array
    _error_cov: Array | None  # None if there are so many coordinates that it is solved for when it is read
    _log_peak: Array  # the log evidence of the likeliest y
    _status: Array
    _options: _Options
    # These follow from the others, and spare each application a pass over H.
    _expected: Array  # Hμ
    _bound: GainBound

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("Make an Estimator with jmmse.estimator(prior, H, noise=...).")

    @classmethod
    def _from_stored(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        fields = fields if version >= 2 else from_version_0(fields)
        fields |= {"_options": _Options(**fields["_options"])}
        if version >= 3:
            return fields | {"_bound": GainBound(**fields["_bound"])}
        return vars(cls._completed(*(fields[name] for name in cls._fields[:-2])))

    @classmethod
    def _completed(cls, *fields: Any) -> "Estimator":
        """From all the fields but the last two."""
        est = cls._from_fields(*fields, None, None)
        if est._prior is None:  # no y can be judged without it
            weights = jnp.where(est._observed, 1, 0).astype(est._error_var.dtype)
            bound = GainBound(weights, jnp.zeros_like(est._error_var), jnp.zeros_like(est._log_peak))
        else:
            bound = lax.stop_gradient(est)._posed(None).gain_bound(lax.stop_gradient(est._error_var))
        return cls._from_fields(*fields, finite(matmul(est._H, est._mean)), bound)

    def __call__(self, y: Any) -> Array:
        """The posterior mean ``(..., n)`` for y of shape ``(..., m)``, whose leading axes broadcast with the batch's.

        Raises:
            EstimationError: If `posterior` would refuse this y, and the estimator was made with `check`.
        """
        mean, info, all_ok = _estimate(self, self._vectors(y, "y", OBSERVATIONS))
        if self._options.check:
            raise_if_known(info, all_ok, _CAUSES | _CAUSES_OF_DATA)
        return mean

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, one estimator for each index."""
        return self._status.shape[:-2]

    @property
    def status(self) -> Array:
        """A `Status` as an integer, for each problem."""
        return self._status[..., 0, 0]

    @property
    @jit
    def ok(self) -> Array:
        """Whether each problem has an estimator."""
        return self.status == Status.OK

    @property
    @jit
    def gain(self) -> Array:
        """K, ``(..., n, m)``, with a zero column for each missing observation."""
        return self._blank(self._gain)

    @property
    @jit
    def error_cov(self) -> Array:
        """The posterior covariance, ``(..., n, n)``. With a flat prior, the Cramér–Rao bound."""
        if self._error_cov is not None:
            return self._blank(self._error_cov)
        return self._blank(finite(self._posed(None).solve(self._options.implementation or PREFER_KERNEL).cov))

    @property
    @jit
    def error_var(self) -> Array:
        """The Bayesian mean square error of each coordinate, ``(..., n)``."""
        return self._blank(self._error_var)[..., 0]

    @property
    @jit
    def bmse(self) -> Array:
        """The Bayesian mean square error, ``(...)``: the squared error averaged over θ and y."""
        return self.error_var.sum(-1)

    @property
    @jit
    def averaging_kernel(self) -> Array:
        """KH, ``(..., n, n)``: how the estimate responds to the true θ."""
        return self._blank(jnp.where(self._flat.mT, eye_like(self._gain), matmul(self._gain, self._masked_H)))

    @property
    @jit
    def dof(self) -> Array:
        """The degrees of freedom for signal, ``(...)``: the trace of the averaging kernel."""
        shares = (self._gain * self._masked_H.mT).real.sum(-1, keepdims=True)
        return self._blank(total(jnp.where(self._flat, 1, shares)))[..., 0, 0]

    @property
    @jit
    def information(self) -> Array:
        """The mutual information of θ and y in nats, ``(...)``; ``inf`` with a flat prior or an exact observation."""
        # It is the entropy of y less that of the noise, and a Gaussian's entropy is a constant less its log peak.
        power, noise = density_power(self._H.dtype), self._noise._array
        pivots = noise[..., None] if self._noise._form == Form.DIAGONAL else diagonal(cholesky(hermitian(noise))) ** 2
        terms = jnp.log(jnp.where(pivots > 0, pivots, 1)) + math.log(math.pi / power)
        nats = -power * total(jnp.where(self._observed & (pivots > 0), terms, 0)) - self._log_peak
        is_finite = every(~self._flat) & every((pivots > 0) | (self._gain.mT == 0))
        if self._prior is not None:
            posed = self._posed(None)
            is_finite &= (posed.nullity == 0) & ~is_slanted(posed.problem)
        return self._blank(jnp.where(is_finite, jnp.where(nats < 0, 0, nats), jnp.inf))[..., 0, 0]

    def bias(self, theta: Any) -> Array:
        """The mean of the estimate over y at a fixed θ, less θ: (KH - I)(θ - μ). Both have shape ``(..., n)``.

        >>> jmmse.estimator(jmmse.Gaussian([0.0], 1.0), np.ones((3, 1)), noise=1.0).bias([4.0])
        Array([-1.], dtype=float32)
        """
        return _errors_at(self, self._vectors(theta, "theta", COORDINATES))[0]

    def mse(self, theta: Any) -> Array:
        """The classical mean square error ``(...)``: the squared error averaged over y at a fixed θ, ``(..., n)``.

        >>> jmmse.estimator(jmmse.Gaussian([0.0], 1.0), np.ones((3, 1)), noise=1.0).mse([4.0])
        Array(1.1875, dtype=float32)
        """
        return _errors_at(self, self._vectors(theta, "theta", COORDINATES))[1]

    def __repr__(self) -> str:
        return describe(self, ("batch_shape",), ("bmse", "dof"))

    @property
    def _masked_H(self) -> Array:
        return jnp.where(self._observed, self._H, 0)

    def _posed(self, y: Array | None) -> Posed:
        """The problem that it solves, for data y, or for none."""
        assert self._prior is not None
        y = jnp.zeros((self._H.shape[-2], 1), self._H.dtype) if y is None else y
        prior = Gaussian._from_fields(self._mean[..., 0], self._prior)
        return pose(
            Observations(self._H, y[..., 0], self._noise, (self._observed[..., 0],)).problem(prior), self._prior
        )

    def _blank(self, a: Array, usable: Any = True) -> Array:
        return jnp.where((self._status == 0) & usable, a, jnp.nan)

    def _vectors(self, value: Any, name: str, counted: str) -> Array:
        array = as_array(value, name)
        size, line = (self._H.shape[-2], "row") if counted == OBSERVATIONS else (self._H.shape[-1], "column")
        check_vectors(name, array.shape, size, f"an entry for each {line} of H")
        broadcast_batches(the_estimator=self.batch_shape, **{name: array.shape[:-1]})
        pair_labels(the_estimator=(self, OBSERVATIONS, COORDINATES), **{name: (value, counted)})
        return array


def estimator(
    prior: Gaussian,
    H: Any,
    *,
    noise: Any,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> Estimator:
    """Factor the model y = Hθ + w once, to apply it to any number of y and to ask how good it is.

    With a flat prior this is the best linear unbiased estimator. With a diagonal prior and many more
    coordinates than observations, it builds no n x n matrix unless ``error_cov`` or
    ``averaging_kernel`` is read. Leading axes broadcast.

    Args:
        prior: A `Gaussian` over n coordinates.
        H: Shape ``(..., m, n)``.
        noise: The covariance of w, as in `posterior`.
        mask: Boolean, ``(..., m)``, true where y will be observed.
        check: Whether a failed problem raises, here and when the estimator is applied, outside ``jit``
            and ``vmap``. Otherwise it gets NaN, and the estimator's ``status`` says why.
        implementation: As in `posterior`.

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> est = jmmse.estimator(jmmse.Gaussian([0.0], np.inf), np.ones((4, 1)), noise=2.0)
    >>> print(f"{est([1.0, 2.0, 3.0, 6.0])[0]:.2f} {est.bmse:.2f} {est.dof:.2f}")
    3.00 0.50 1.00
    """
    if not isinstance(prior, Gaussian):
        raise TypeError(
            f"prior must be a jmmse.Gaussian(mean, cov), not {type(prior).__name__}. For the best linear estimator "
            "under another prior, pass the Gaussian of its mean and cov."
        )
    check_implementation(implementation)
    data = observations(prior._size, prior.batch_shape, H, NO_DATA, noise, mask, prior)
    est, info, all_ok = _estimator(prior, data, _Options(bool(check), implementation))
    if check:
        raise_if_known(info, all_ok, _CAUSES)
    return est._with_labels(data.labels.of(OBSERVATIONS, COORDINATES))


@jit
def _estimator(prior: Gaussian, data: Observations, options: _Options) -> tuple[Estimator, Info, Array]:
    prior = prior if is_penalty(prior._cov) else Gaussian._from_fields(prior._mean, for_solver(prior._cov))
    p = operands(data.problem(prior))
    model = pose(p.without_data(), prior._cov).solve(options.implementation, ["gain"])
    status = first_fault((~every(jnp.isfinite(p.mean)), Status.INVALID_PRIOR), (model.status != 0, model.status))

    # A model that failed keeps finite numbers, so that it reaches no other's gradient.
    R, rows = observed_noise(p), observed(p)
    noise: Covariance
    if p.noise_form == Form.DIAGONAL:
        noise = Diagonal._from_fields(jnp.where(model.status == 0, R, 1)[..., 0])
    else:
        noise = Dense._from_fields(jnp.where(model.status == 0, R, eye_like(R)))
    rank, n = len(p.batch), prior._size
    flat = jnp.zeros((n, 1), bool) if is_penalty(prior._cov) else flat_coordinates(prior._cov, n) & ~is_slanted(p)
    est = Estimator._completed(
        finite(p.mean),
        with_rank(flat, rank + 2),
        jax.tree.map(lambda a: with_rank(a, rank + prior._cov._event_rank), prior._cov),
        finite(p.H),
        noise,
        rows,
        finite(model.gain),
        finite(model.var),
        None if is_reducible(Job.of(p, ["var"])) else finite(model.cov),
        finite(model.log_evidence),
        status,
        options,
    )
    return est, _info(est.status, p.H.dtype), est.ok.all()


@jit
def _estimate(est: Estimator, y: Array) -> tuple[Array, Info, Array]:
    mean, status = estimate(est, y[..., None].astype(float_type(y, est._H)))
    return mean[..., 0], _info(status[..., 0, 0], mean.dtype), (status == 0).all()


@jit
def _errors_at(est: Estimator, theta: Array) -> tuple[Array, Array]:
    K, R, theta = est._gain, est._noise._array, theta[..., None].astype(float_type(theta, est._H))
    offset = jnp.where(est._flat, 0, finite(theta) - est._mean)  # a flat coordinate causes no bias
    bias = matmul(K, matmul(est._masked_H, offset)) - offset
    KR = K * R[..., None, :] if est._noise._form == Form.DIAGONAL else matmul(K, R)
    mse, usable = total(abs2(bias)) + total((KR * jnp.conj(K)).real), every(jnp.isfinite(theta))
    return est._blank(bias, usable)[..., 0], est._blank(mse, usable)[..., 0, 0]


def _info(status: Array, dtype: Any) -> Info:
    """What an error is worded from. There is no evidence without data, but the wording needs its precision."""
    zero = jnp.zeros((), jnp.finfo(dtype).dtype)
    return Info(zero, status, zero, zero)
