"""A joint Gaussian, or a mixture of them, given some of its coordinates."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arguments import (
    COORDINATES,
    Paired,
    as_array,
    as_indices,
    check_implementation,
    labels_at,
    pair_labels,
    selection,
    take,
)
from ._base import (
    Labels,
    abs2,
    anywhere,
    beside,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    float_type,
    is_traced,
    jit,
    operands,
    product,
    ratio_or_zero,
    total,
)
from ._covariance import Cholesky, Covariance, Dense, Diagonal
from ._gaussian import Gaussian, Precision, factored, map_finite
from ._info import Info, raise_if_known
from ._mixture import Mixture, mixture_posterior
from ._observations import Observations, check_data
from ._penalty import block_diagonal, pose
from ._schur import OrderedJoint, schur_complement
from ._solver import (
    LARGE,
    MAX_MEAN_SHIFT,
    OF_MODEL,
    Form,
    Pending,
    Problem,
    Solution,
    Status,
    first_fault,
    is_large,
    observed,
    solve,
)

_CAUSES = {
    Status.INVALID_PRIOR: "joint holds NaN or inf, or its covariance has a negative variance or is not symmetric and "
    "positive semidefinite at this precision. If it comes from a smooth kernel, add a nugget to its diagonal or use "
    "float64. If it is a factor or a table of variances, wrap it in jmmse.Factor or jmmse.Diagonal.",
    Status.INVALID_H: "indices are repeated or out of range.",
    Status.INVALID_Y: "values holds NaN or inf. If those are missing, pass mask=np.isfinite(values), or "
    "mask=values.notna() for pandas.",
    Status.UNDETERMINED: "joint is flat in a coordinate that is not given. Give that coordinate a finite variance.",
    Status.CONTRADICTORY: "joint is singular, and values break a relation that it holds to be certain, as when one "
    "site is listed twice with two values. Mask one of them, or pass a positive noise.",
    Status.OVERFLOW: "a number in joint, values or noise, or in the answer, is too large for this precision. Rescale "
    "them to units nearer 1.",
    Status.ILL_CONDITIONED: "the given coordinates of joint are so nearly dependent that rounding could change the "
    "answer. Drop redundant ones, or pass a larger noise.",
    Status.IMPRECISE_Y: "values are so large beside their noise that rounding them could change the answer. Subtract "
    "a reference from them and from the mean of joint, or give a noise of 0 if they are exact.",
    Status.IMPRECISE_COVARIANCE: "the covariance of joint, or of the noise, is so nearly singular that rounding its "
    "entries could change the answer. For an unknown level, use trend in place of a huge constant in the kernel. "
    "With a smooth kernel, pass a larger noise. If joint is singular by design, give it as jmmse.Factor.",
}
_CAUSES_WITH_TREND = _CAUSES | {
    Status.INVALID_H: "trend holds NaN or inf, or indices are repeated or out of range.",
    Status.UNDETERMINED: "the values do not determine the trend: there are fewer than it has columns, its columns are "
    "dependent at their sites, or joint is flat along them too. Drop columns of trend, or add values.",
    Status.ILL_CONDITIONED: "a column of trend is far from 0 beside its spread, or its columns or the given "
    "coordinates of joint are so nearly dependent that rounding could change the answer. Subtract a reference from "
    "such a column (the coordinates of one site, say), drop redundant ones, or pass a larger noise.",
}

Joint = TypeVar("Joint", Gaussian, Mixture)


def condition(
    joint: Joint,
    indices: Any,
    values: Any,
    *,
    noise: Any = 0.0,
    trend: Any = None,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Joint, Info]:
    """The distribution of the other coordinates z of a Gaussian, given the coordinates x at `indices`.

    With S = C_xx + R, it has mean μ_z + C_zx S⁻¹(values - μ_x) and covariance C_zz - C_zx S⁻¹ C_xz.
    This is kriging, and the imputation of missing entries. Leading axes broadcast.

    Args:
        joint: A `Gaussian` over n coordinates, which may be singular, or a `Mixture`.
        indices: k < n distinct integers, or a slice, the same for every problem. Negative ones count
            from the end. If traced indices are invalid, the status is ``INVALID_H``.
        values: Shape ``(..., k)``, in the order of `indices`.
        noise: R, the covariance of the errors in `values`, in any form that `posterior` takes.
        trend: F, of shape ``(..., n, q)``. It adds Fβ to the joint's mean, with a flat prior on β. A column of ones
            is ordinary kriging, and more columns are universal kriging.
        mask: Boolean, ``(..., k)``, true where a value is given. The other coordinates of x are
            ignored. A masked array brings its own mask.
        check: Whether a failed problem raises, as in `posterior`.
        implementation: As in `posterior`.

    Returns:
        The n - k coordinates that `indices` does not name, in order, and an `Info` with log p(values).

    Raises:
        EstimationError: If a problem fails and `check` is true.

    >>> joint = jmmse.Gaussian([0.0, 0.0], [[1.0, 0.6], [0.6, 1.0]])
    >>> rest, info = jmmse.condition(joint, [0], [2.0])
    >>> print(f"{rest.mean[0]:.2f} {rest.var[0]:.2f}")
    1.20 0.64
    """
    if not isinstance(joint, (Gaussian, Mixture)):
        raise TypeError(f"joint must be a jmmse.Gaussian(mean, cov) or a jmmse.Mixture, not {type(joint).__name__}.")
    check_implementation(implementation)
    hint = joint._column_hint()
    index = as_indices(indices, joint._size, hint)
    k = len(index)
    if k >= joint._size:
        raise ValueError(
            f"indices must leave at least one coordinate. For the density of all, use joint.log_prob.{hint}"
        )
    rows = np.empty((k, 0), bool)  # the rows of H are made in the compiled computation
    F, batches = _as_trend(trend, joint._size), {"joint": joint.batch_shape}
    batches |= {} if F is None else {"trend": F.shape[:-2]}
    data = check_data(rows, values, noise, mask, "values", f"indices has {k} entries", batches)
    if F is not None:
        joint = joint._with_labels(
            pair_labels(joint=(joint, COORDINATES), trend=(trend, COORDINATES, "columns")).of(COORDINATES)
        )
    labels = pair_labels(
        joint=(joint._with_labels(labels_at(joint._labels, index)), "values"),
        values=(values, "values"),
        noise=(data.noise, "values"),
        mask=(mask, "values"),
    )
    if isinstance(joint, Mixture):
        rest, info, all_ok = _condition_mixture(joint, index, data, F, implementation)
    else:
        exact = isinstance(noise, (int, float)) and noise == 0
        run = partial(_condition, joint, index, data, F, exact, implementation)
        # A large joint's fallback takes seconds to compile. Outside a trace, that can wait until it is needed.
        has_fallback = joint._size < LARGE or is_traced((joint, index, data, F))
        rest, info, all_ok = run(has_fallback)
        if not has_fallback and (is_traced(all_ok) or not all_ok):
            rest, info, all_ok = run(True)
    if check:
        raise_if_known(info, all_ok, _CAUSES if F is None else _CAUSES_WITH_TREND)
    return rest._with_labels(_labels_of_rest(joint, index, labels)), info


def _as_trend(trend: Any, n: int) -> Array | None:
    if trend is None:
        return None
    F = as_array(trend, "trend")
    if F.ndim < 2 or F.shape[-2] != n:
        raise ValueError(
            f"trend must have shape (..., {n}, q), a row for each coordinate of joint, given or not, but has shape "
            f"{F.shape}. For an unknown level pass np.ones(({n}, 1))."
        )
    return F if F.shape[-1] else None


def _labels_of_rest(joint: Gaussian | Mixture, index: Any, paired: Paired) -> Labels:
    if not joint._labels or is_traced(index):
        return paired.of(COORDINATES)
    return *paired.of(), labels_at(joint._labels, np.delete(np.arange(joint._size), index))[-1]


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
        return jnp.where(self.place[:, None] < k, padded[..., self.place % max(given.shape[-2], 1), :], others)


@partial(jit, static_argnames=("exact", "implementation", "has_fallback"))
def _condition(
    joint: Gaussian,
    index: Array,
    data: Observations,
    trend: Array | None,
    exact: bool,
    implementation: str | None,
    has_fallback: bool,
) -> tuple[Gaussian, Info, Array]:
    split, (given, others) = _Split.at(index, joint._size), _rows(joint, index, data, trend)
    p = operands(data._replace(H=selection(index, joint._size, given.dtype)).problem(joint))
    wide = joint if trend is None else _with_flat(joint, trend.shape[-1], given.dtype)

    def as_prior(mask: Array | None) -> Solution:
        problem = operands(data._replace(H=given).problem(wide).replace(mask=mask))
        return _joint_as_prior(problem, wide._cov, split, others, implementation)

    if p.prior_form == Form.DENSE and p.noise_form == Form.DIAGONAL:
        if is_large(p) and trend is None and len(index):
            quick = _by_schur_complement(p, jnp.concatenate([index, split.rest]))
        else:
            quick = _joint_as_noise(p, split, trend, exact, implementation)
        s = _with_fallback(p, split, quick, exact, as_prior if has_fallback else None)
    else:
        s = as_prior(p.mask)
    info = Info._from_solution(s)
    return Gaussian._from_solution(s), info, info.ok.all()


@partial(jit, static_argnames="implementation")
def _condition_mixture(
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
        factor, slack = factored(Gaussian._from_fields(g._mean.astype(dtype), g._cov))._cov._operands(dtype)
        cov = Cholesky._from_fields(block_diagonal(factor, q, jnp.inf), block_diagonal(slack, q, 0))
    return Gaussian._from_fields(padded(g._mean, 0), cov)


def _with_fallback(
    p: Problem, split: _Split, quick: Solution, exact: bool, as_prior: Callable[[Array], Solution] | None
) -> Solution:
    """The `quick` solution, and `as_prior` of a mask for the problems that it has not solved, if there are any.

    With no `as_prior`, those are pending.
    """
    # Noise that is added to a far larger variance has lost its digits.
    floor = 0 if exact else p.input_roundoff**0.5 * p.prior[..., split.rest, split.rest, None].real
    has_model = every(diagonal(quick.factor) ** 2 > floor)
    bad_data = quick.status == Status.INVALID_Y
    bad_mean = bad_data & ~every(jnp.isfinite(p.mean))
    quick = quick._replace(status=jnp.where(bad_mean, jnp.int32(Status.INVALID_PRIOR), quick.status))
    solved = has_model & (quick.status == 0)
    if not exact:  # that route sees only the values less their mean, and so not how they were rounded
        rounding = jnp.where(observed(p), ratio_or_zero(abs2(p.y * p.input_roundoff), p.noise), 0)
        solved &= total(rounding) <= MAX_MEAN_SHIFT**2
    settled = solved | bad_data
    if as_prior is None:
        return quick._replace(status=jnp.where(settled, quick.status, jnp.int32(Pending.MODEL)))

    def mend() -> Solution:
        # With their observations masked, the settled models stay off the solver's slow path.
        skipped = has_model & ~anywhere(has_model & ~settled)
        mended = as_prior(observed(p) & ~skipped)
        kept = Solution(*(has_model if name in OF_MODEL else settled for name in Solution._fields))
        return Solution(
            *(None if a is None else jnp.where(k, a, b) for k, a, b in zip(kept, quick, mended, strict=True))
        )

    quick = quick._replace(cov=None, var=None)
    return lax.cond(anywhere(~settled), mend, lambda: quick)


def _by_schur_complement(p: Problem, order: Array) -> Solution:
    cov = take(take(p.prior, order, -2), order, -1)
    return schur_complement(OrderedJoint(take(p.mean, order, -2), cov, p.y, p.noise, observed(p)))


def _joint_as_noise(
    p: Problem, split: _Split, trend: Array | None, exact: bool, implementation: str | None
) -> Solution:
    """One Cholesky factorisation of a positive definite joint, in the order in which it is stored.

    μ - θ has the joint's covariance and mean 0. So μ, less the values where they are given, is an
    observation of z with that covariance as its noise, and under a flat prior z has the conditional
    distribution. A trend's coefficients are more flat unknowns.
    """
    noise = p.prior
    if not exact:
        noise += diagonal_matrix(split.spread(jnp.where(p.noise >= 0, p.noise, jnp.nan), 0))
    flat = jnp.full((1, 1), jnp.inf, p.noise.dtype)
    H, y = selection(split.rest, p.H.shape[-1], p.H.dtype).T, p.mean - split.spread(p.y, 0)
    mask = None if p.mask is None else split.spread(p.mask, True)
    swapped = Problem(take(p.mean, split.rest, -2), flat, None, H, y, noise, mask, Form.DIAGONAL, Form.DENSE)
    if trend is None:
        return solve(swapped, implementation)
    mean = beside(swapped.mean.mT, jnp.zeros((1, trend.shape[-1]), H.dtype)).mT
    post = solve(swapped.replace(mean=mean, H=beside(H, -trend.astype(H.dtype))), implementation)
    return _mapped(post, jnp.eye(H.shape[-1], mean.shape[-2], dtype=H.dtype), implementation)


def _joint_as_prior(p: Problem, cov: Covariance, split: _Split, others: Array, implementation: str | None) -> Solution:
    """The posterior of all the coordinates, then that of the `others`. This takes any joint."""
    used = split.spread(observed(p), True)
    used = beside(used.mT, jnp.ones((1, p.H.shape[-1] - used.shape[-2]), bool)).mT
    # A precision ties every coordinate to its neighbours, so it has no padding to take out.
    post = pose(p if isinstance(cov, Precision) else _only(p, used), cov).solve(implementation)
    return _mapped(post, others, implementation)


def _mapped(post: Solution, rows: Array, implementation: str | None) -> Solution:
    """`post` for the coordinates that these rows make of its own."""
    cov = Cholesky._from_fields(post.factor, post.slack)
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
