"""The routes to a conditional distribution: a quick one for a definite matrix, and one that takes any joint."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arguments import selection, take
from .._base import (
    Results,
    anywhere,
    batch_of,
    beside,
    block_diagonal,
    diagonal,
    every,
    eye_like,
    float_type,
    jit,
    mended,
    operands,
    product,
    row_squares,
    stack,
)
from .._covariance import Cholesky, Covariance, Dense, Diagonal
from .._deferral import Outcome, as_outcome, as_solution
from .._gaussian import Gaussian, Precision, factored, map_finite
from .._info import Info
from .._mixture import Mixture, mixture_posterior
from .._observations import Observations
from .._penalty import as_results_of, pose, refused
from .._solver import (
    LARGE,
    OF_MODEL,
    Form,
    Pending,
    Problem,
    Solution,
    Status,
    first_fault,
    has_many_data,
    is_precise_enough,
    observed,
    solve,
    where_needed,
)
from .noisy import NoisyJoint
from .schur import OrderedJoint, schur_complement


class _Split(NamedTuple):
    """The n coordinates as k that are given and the rest."""

    place: Array  # (n,), where each stands among the given ones, or k
    rest: Array  # (n - k,)

    @classmethod
    def at(cls, index: Array, n: int) -> "_Split":
        k = len(index)
        place = jnp.full(n, k, jnp.int32).at[index].set(jnp.arange(k, dtype=jnp.int32), mode="drop")
        return cls(place, jnp.where((index < n).all(), jnp.nonzero(place == k, size=n - k)[0], n))

    def spread(self, given: Array, others: Any) -> Array:
        """A column over the given coordinates, or one entry for all of them, as a column over all n."""
        k = len(self.place) - len(self.rest)
        padded = jnp.pad(given, [(0, 0)] * (given.ndim - 2) + [(0, 1), (0, 0)])  # k may be 0
        # An index for each entry, or XLA would gather into a transposed copy.
        place = jnp.broadcast_to(self.place[:, None] % max(given.shape[-2], 1), (*given.shape[:-2], len(self.place), 1))
        return jnp.where(
            self.place[:, None] < k, jnp.take_along_axis(padded, place, -2, mode="promise_in_bounds"), others
        )


class _Conditioning(NamedTuple):
    """A Gaussian's conditioning, with what its quick route and its fallback share."""

    p: Problem  # the given coordinates as observations of the joint
    given: Array  # (k,), their indices
    split: _Split
    trend: Array | None
    exact: bool  # whether the noise is the number 0
    implementation: str | None
    joint: Gaussian  # with the trend's coefficients as flat coordinates
    data: Observations  # of that joint
    others: Array  # the rest, as a map of it

    @classmethod
    def of(
        cls,
        joint: Gaussian,
        index: Array,
        data: Observations,
        trend: Array | None,
        exact: bool,
        implementation: str | None,
    ) -> "_Conditioning":
        split, (given, others) = _Split.at(index, joint._size), _rows(joint, index, data, trend)
        p = operands(data._replace(H=selection(index, joint._size, given.dtype)).problem(joint))
        wide = joint if trend is None else _with_flat(joint, trend.shape[-1], given.dtype)
        return cls(p, index, split, trend, exact, implementation, wide, data._replace(H=given), others)

    def as_prior(self, mask: Array | None) -> tuple[Problem, Array]:
        """For the route that takes any joint: its problem, and the coordinates that are not padding."""
        p = operands(self.data.problem(self.joint).replace(mask=mask))
        used = self.split.spread(observed(p), True)
        return p, stack(used, jnp.ones((p.H.shape[-1] - used.shape[-2], 1), bool))

    @property
    def is_large(self) -> bool:
        """Whether the Schur complement is the only quick route. It adds the noise itself, in float64."""
        return self.p.H.shape[-1] >= LARGE and self._may_take_schur

    @property
    def has_many_data(self) -> bool:
        """Whether the Schur complement comes before the usual quick route, which would copy the data."""
        return has_many_data(batch_of([*self.p.model, self.p.mean]), self.p.y.shape) and self._may_take_schur

    @property
    def _may_take_schur(self) -> bool:
        return self.trend is None and len(self.given) > 0

    def by_schur_complement(self) -> Solution:
        order = jnp.concatenate([self.given, self.split.rest])
        return self.vetted(_by_schur_complement(self.p, order, self.implementation))

    def noisy_joint(self) -> NoisyJoint:
        p = self.p
        noise = self.split.spread(jnp.where(p.noise >= 0, p.noise, jnp.nan), 0)
        return NoisyJoint(p.mean, p.prior) if self.exact else NoisyJoint.of(p.mean, p.prior, noise)

    def quick(self, noisy: NoisyJoint) -> Solution:
        """For a joint that is a definite matrix, and independent noise."""
        p, rest = self.p, self.split.rest
        s = _joint_as_noise(p, noisy.cov, self.split, self.trend, self.implementation)
        # Noise that is added to a far larger variance has lost its digits.
        floor = 0 if self.exact else p.input_roundoff**0.5 * noisy.cov[..., rest, rest, None].real
        return self.vetted(s._replace(factor=jnp.where(every(diagonal(s.factor) ** 2 > floor), s.factor, 0)))

    def vetted(self, quick: Solution) -> Solution:
        """The `quick` solution, pending for each problem that it has not settled."""
        p, bad_data = self.p, quick.status == Status.INVALID_Y
        solved = _has_model(quick) & (quick.status == 0)
        if not self.exact:  # that route sees only the values less their mean, and so not how they were rounded
            solved &= is_precise_enough(p, p.y)
        status = first_fault(
            (bad_data & ~every(jnp.isfinite(p.mean)), Status.INVALID_PRIOR),
            (bad_data, Status.INVALID_Y),
            (~solved, Pending.MODEL),
        )
        return quick._replace(status=status, cov=None, var=None)

    def with_fallback(self, quick: Solution) -> Solution:
        """A vetted solution, with `as_prior` for the problems that are pending."""
        has_model, settled = _has_model(quick), quick.status >= 0
        # With their observations masked, the settled models stay off the solver's slow path.
        skipped = has_model & ~anywhere(has_model & ~settled)
        (p, used), results = self.as_prior(observed(self.p) & ~skipped), quick.as_results()
        p, needed = p.replace(view=self.others), ~(has_model & settled)
        solved = where_needed(results, needed, _matrix_as_prior, p, used, implementation=self.implementation)
        merged = {k: jnp.where(has_model if k in OF_MODEL else settled, a, solved[k]) for k, a in results.items()}
        return as_results_of((self.p, self.trend), Solution(**merged))


def _has_model(quick: Solution) -> Array:
    """A quick route leaves a factor of 0 or NaN where it has not settled the model."""
    return every(row_squares(quick.factor) > 0)


@partial(jit, static_argnames=("exact", "implementation", "fast_only"))
def start(
    joint: Gaussian,
    index: Array,
    data: Observations,
    trend: Array | None,
    exact: bool,
    implementation: str | None,
    fast_only: bool,
) -> Outcome:
    c = _Conditioning.of(joint, index, data, trend, exact, implementation)
    if c.p.prior_form != Form.DENSE or c.p.noise_form != Form.DIAGONAL:
        s = _joint_as_prior(*c.as_prior(c.p.mask), c.joint._cov, c.others, implementation)
        return as_outcome(as_results_of((c.p, trend), s))
    args = joint, index, data, trend, exact, implementation
    if not (c.is_large or c.has_many_data):
        return as_outcome(c.quick(c.noisy_joint()) if fast_only else _by_solver(*args))
    quick = c.by_schur_complement()
    if fast_only:
        return as_outcome(quick)

    def fallback() -> Solution:  # which makes its own selections of rows, each nearly the size of the joint
        return _Conditioning.of(*args).with_fallback(quick) if c.is_large else _by_solver(*args)

    # Outside a branch, XLA factors once for the value and its gradient.
    return as_outcome(lax.cond(anywhere(quick.status < 0), jax.checkpoint(fallback), lambda: quick))


def _by_solver(
    joint: Gaussian, index: Array, data: Observations, trend: Array | None, exact: bool, implementation: str | None
) -> Solution:
    """The usual quick route, and its fallback."""

    def restored(noisy: NoisyJoint, index: Array, data: Observations, trend: Array | None) -> _Conditioning:
        return _Conditioning.of(noisy.without_noise(), index, data, trend, exact, implementation)

    return mended(
        (_Conditioning.of(joint, index, data, trend, exact, implementation).noisy_joint(), index, data, trend),
        usual=lambda args: restored(*args).quick(args[0]),
        flags=lambda quick: quick.status < 0,
        mend=lambda args, quick: restored(*args).with_fallback(quick),
    )


@partial(jit, static_argnames=("exact", "implementation"))
def finish(
    joint: Gaussian,
    index: Array,
    data: Observations,
    trend: Array | None,
    exact: bool,
    implementation: str | None,
    earlier: tuple[Gaussian, Info],
) -> Outcome:
    c = _Conditioning.of(joint, index, data, trend, exact, implementation)
    if c.has_many_data and not c.is_large:
        return as_outcome(_by_solver(joint, index, data, trend, exact, implementation))
    return as_outcome(c.with_fallback(as_solution(*earlier)))


@partial(jit, static_argnames="implementation")
def condition_mixture(
    joint: Mixture, index: Array, data: Observations, trend: Array | None, implementation: str | None
) -> tuple[Mixture, Info, Array]:
    given, others = _rows(joint, index, data, trend)
    if trend is not None:
        joint = Mixture._from_fields(joint._log_weights, _with_flat(joint._components, trend.shape[-1], given.dtype))
    given = jnp.where(every(jnp.isfinite(others)), given, jnp.nan)
    post, info, all_ok = mixture_posterior(joint, data._replace(H=given), implementation)
    return post.affine(others), info, all_ok


def _rows(joint: Gaussian | Mixture, index: Array, data: Observations, trend: Array | None) -> tuple[Array, Array]:
    """The given coordinates and the others, as linear maps of the joint's and of the trend's coefficients."""
    n, dtype = joint._size, float_type(*jax.tree.leaves((joint, data.y, data.noise, trend)))

    def at(index: Array) -> Array:
        rows = selection(index, n, dtype)
        return rows if trend is None else beside(rows, take(trend.astype(dtype), index, -2))

    return at(index), at(_Split.at(index, n).rest)


def _with_flat(g: Gaussian, q: int, dtype: Any) -> Gaussian:
    """`g` with q more coordinates, which are flat."""

    def padded(a: Array, value: float, axis: int = -1) -> Array:
        return jnp.pad(a, [(0, q * (i == a.ndim + axis)) for i in range(a.ndim)], constant_values=value)

    cov: Covariance
    if isinstance(g._cov, Precision):
        form, matrix = g._cov._inverse, g._cov._array
        matrix = block_diagonal(matrix, q, 0) if form._form == Form.DENSE else padded(matrix, 0, -2)
        cov = Precision._from_fields(form._from_fields(matrix))
    elif g._cov._form == Form.DIAGONAL:
        cov = Diagonal._from_fields(padded(g._cov._variances(g._size)[..., 0], jnp.inf))
    elif g._cov._form == Form.DENSE:
        cov = Dense._from_fields(block_diagonal(g._cov._array, q, jnp.inf))
    else:
        own: Any = factored(Gaussian._from_fields(g._mean.astype(dtype), g._cov))._cov
        (factor, slack), log_scale = own._operands(dtype), padded(own.log_scale, 0, -2)
        cov = Cholesky._from_fields(block_diagonal(factor, q, jnp.inf), block_diagonal(slack, q, 0), log_scale)
    return Gaussian._from_fields(padded(g._mean, 0), cov)


def _by_schur_complement(p: Problem, order: Array, implementation: str | None) -> Solution:
    cov = take(take(p.prior, order, -2), order, -1)
    s = schur_complement(OrderedJoint(take(p.mean, order, -2), cov, p.y, p.noise, observed(p)), implementation)
    if p.batch == p.model_batch:
        return s
    # The fallback would name an invalid y too, but only by solving for all the data of its model.
    is_invalid = lax.cond(
        anywhere(s.status != 0),
        lambda: (s.status != 0) & _has_model(s) & ~every(jnp.isfinite(p.y) | ~observed(p)),
        lambda: jnp.zeros_like(s.status, bool),
    )
    return as_results_of(p, refused(s._replace(status=s.status * ~is_invalid), is_invalid, Status.INVALID_Y))


def _joint_as_noise(
    p: Problem, noisy_cov: Array, split: _Split, trend: Array | None, implementation: str | None
) -> Solution:
    """One Cholesky factorisation of a positive definite joint, in the order in which it is stored.

    μ - θ has the joint's covariance and mean 0. So μ, less the values where they are given, is an
    observation of z with that covariance as its noise, and under a flat prior z has the conditional
    distribution. A trend's coefficients are more flat unknowns.
    """
    flat = jnp.full((1, 1), jnp.inf, p.noise.dtype)
    H, y = selection(split.rest, p.H.shape[-1], p.H.dtype).T, p.mean - split.spread(p.y, 0)
    mask = None if p.mask is None else split.spread(p.mask, True)
    swapped = Problem(take(p.mean, split.rest, -2), flat, None, H, y, noisy_cov, mask, Form.DIAGONAL, Form.DENSE)
    if trend is None:
        return solve(swapped, implementation)
    mean = stack(swapped.mean, jnp.zeros((trend.shape[-1], 1), H.dtype))
    post = solve(swapped.replace(mean=mean, H=beside(H, -trend.astype(H.dtype))), implementation)
    without_trend = _mapped(post, jnp.eye(H.shape[-1], mean.shape[-2], dtype=H.dtype), implementation)
    return as_results_of((swapped, trend), without_trend)


def _matrix_as_prior(p: Problem, used: Array, implementation: str | None) -> Results:
    """`_joint_as_prior` for a dense joint, where the view is of the other coordinates."""
    return _joint_as_prior(p.replace(view=None), used, Dense._from_fields(p.prior), p.view, implementation).as_results()


def _joint_as_prior(p: Problem, used: Array, cov: Covariance, others: Array, implementation: str | None) -> Solution:
    """The posterior of all the coordinates, then that of the `others`. This takes any joint."""
    # A precision ties every coordinate to its neighbours, so it has no padding to take out.
    post = pose(p if isinstance(cov, Precision) else _only(p, used), cov).solve(implementation)
    return _mapped(post, others, implementation)


def _mapped(post: Solution, rows: Array, implementation: str | None) -> Solution:
    """`post` for the coordinates that these rows make of its own."""
    cov = Cholesky.of(post.factor, post.slack)
    s = map_finite(product(rows, post.mean), cov, rows, None, implementation)
    status = first_fault(
        (post.status != 0, post.status), (~every(jnp.isfinite(rows)), Status.INVALID_H), (s.status != 0, s.status)
    )
    of_data = {name: jnp.where(status == 0, getattr(post, name), jnp.nan) for name in ("log_evidence", "chi2", "dof")}
    return s._replace(status=status, **of_data)


def _only(p: Problem, used: Array) -> Problem:
    """The joint with whatever it says of the other coordinates, which may be padding, taken out."""
    if p.prior_form == Form.DENSE:
        p = p.replace(prior=jnp.where(used & used.mT, p.prior, eye_like(p.prior)))
    elif p.prior_form != Form.TRIANGULAR:
        p = p.replace(prior=jnp.where(used, p.prior, 0))
    return p.replace(mean=jnp.where(used, p.mean, 0))
