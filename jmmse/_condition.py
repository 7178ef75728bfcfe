"""A joint Gaussian given some of its coordinates."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arguments import COORDINATES, Paired, as_indices, check_implementation, labels_at, pair_labels, selection, take
from ._base import (
    Labels,
    abs2,
    anywhere,
    diagonal,
    diagonal_matrix,
    every,
    eye_like,
    is_traced,
    jit,
    ratio_or_zero,
    total,
    with_rank,
)
from ._covariance import Cholesky
from ._gaussian import Gaussian, map_finite
from ._info import Info, raise_if_known
from ._observations import Observations, check_data
from ._solver import MAX_MEAN_SHIFT, OF_MODEL, Form, Problem, Solution, Status, observed, solve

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


def condition(
    joint: Gaussian,
    indices: Any,
    values: Any,
    *,
    noise: Any = 0.0,
    mask: Any = None,
    check: bool = True,
    implementation: str | None = None,
) -> tuple[Gaussian, Info]:
    """The distribution of the other coordinates z of a Gaussian, given the coordinates x at `indices`.

    With S = C_xx + R, it has mean μ_z + C_zx S⁻¹(values - μ_x) and covariance C_zz - C_zx S⁻¹ C_xz.
    This is kriging, and the imputation of missing entries. Leading axes broadcast.

    Args:
        joint: A `Gaussian` over n coordinates. It may be singular.
        indices: k < n distinct integers, or a slice, the same for every problem. Negative ones count
            from the end. If traced indices are invalid, the status is ``INVALID_H``.
        values: Shape ``(..., k)``, in the order of `indices`.
        noise: R, the covariance of the errors in `values`, in any form that `posterior` takes.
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
    if not isinstance(joint, Gaussian):
        raise TypeError(f"joint must be a jmmse.Gaussian(mean, cov), not {type(joint).__name__}.")
    check_implementation(implementation)
    hint = joint._column_hint()
    index = as_indices(indices, joint._size, hint)
    k = len(index)
    if k >= joint._size:
        raise ValueError(
            f"indices must leave at least one coordinate. For the density of all, use joint.log_prob.{hint}"
        )
    rows = np.empty((k, 0), bool)  # the rows of H are made in the compiled computation
    data = check_data(rows, values, noise, mask, "values", f"indices has {k} entries", {"joint": joint.batch_shape})
    labels = pair_labels(
        joint=(joint._with_labels(labels_at(joint._labels, index)), "values"),
        values=(values, "values"),
        noise=(data.noise, "values"),
        mask=(mask, "values"),
    )
    exact = isinstance(noise, (int, float)) and noise == 0
    rest, info, all_ok = _condition(joint, index, data, exact, implementation)
    if check:
        raise_if_known(info, all_ok, _CAUSES)
    return rest._with_labels(_labels_of_rest(joint, index, labels)), info


def _labels_of_rest(joint: Gaussian, index: Any, paired: Paired) -> Labels:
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


@partial(jit, static_argnames=("exact", "implementation"))
def _condition(
    joint: Gaussian, index: Array, data: Observations, exact: bool, implementation: str | None
) -> tuple[Gaussian, Info, Array]:
    n = joint._size
    p = data.problem(joint)
    p = p.replace(H=selection(index, n, p.H.dtype))
    p = jax.tree.map(lambda a: with_rank(a, len(p.batch) + 2), p)
    split = _Split.at(index, n)
    if p.prior_form == Form.DENSE and p.noise_form == Form.DIAGONAL:
        s = _with_fallback(p, split, exact, implementation)
    else:
        s = _joint_as_prior(p, split, implementation)
    info = Info._from_solution(s)
    return Gaussian._from_solution(s), info, info.ok.all()


def _with_fallback(p: Problem, split: _Split, exact: bool, implementation: str | None) -> Solution:
    """`_joint_as_noise`, and `_joint_as_prior` for the problems that it cannot solve, if there are any."""
    quick = _joint_as_noise(p, split, exact, implementation)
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

    def mend() -> Solution:
        # With their observations masked, the settled models stay off the solver's slow path.
        skipped = has_model & ~anywhere(has_model & ~settled)
        mended = _joint_as_prior(p.replace(mask=observed(p) & ~skipped), split, implementation)
        kept = Solution(*(has_model if name in OF_MODEL else settled for name in Solution._fields))
        return Solution(
            *(None if a is None else jnp.where(k, a, b) for k, a, b in zip(kept, quick, mended, strict=True))
        )

    quick = quick._replace(cov=None, var=None)
    return lax.cond(anywhere(~settled), mend, lambda: quick)


def _joint_as_noise(p: Problem, split: _Split, exact: bool, implementation: str | None) -> Solution:
    """One Cholesky factorisation of a positive definite joint, in the order in which it is stored.

    μ - θ has the joint's covariance and mean 0. So μ, less the values where they are given, is an
    observation of z with that covariance as its noise, and under a flat prior z has the conditional
    distribution.
    """
    noise = p.prior
    if not exact:
        noise += diagonal_matrix(split.spread(jnp.where(p.noise >= 0, p.noise, jnp.nan), 0))
    flat = jnp.full((1, 1), jnp.inf, p.noise.dtype)
    H, y = selection(split.rest, p.H.shape[-1], p.H.dtype).T, p.mean - split.spread(p.y, 0)
    mask = None if p.mask is None else split.spread(p.mask, True)
    swapped = Problem(take(p.mean, split.rest, -2), flat, None, H, y, noise, mask, Form.DIAGONAL, Form.DENSE)
    return solve(swapped, implementation)


def _joint_as_prior(p: Problem, split: _Split, implementation: str | None) -> Solution:
    """The posterior of all n coordinates, then its marginal. This takes any joint."""
    n = p.H.shape[-1]
    post = solve(_only(p, split.spread(observed(p), True)), implementation)
    rows, cov = selection(split.rest, n, p.H.dtype), Cholesky._from_fields(post.factor, post.slack)
    s = map_finite(take(post.mean, split.rest, -2), cov, rows, None, implementation)
    status = jnp.where(post.status != 0, post.status, s.status)
    of_data = {name: jnp.where(status == 0, getattr(post, name), jnp.nan) for name in ("log_evidence", "chi2", "dof")}
    return s._replace(status=status, **of_data)


def _only(p: Problem, used: Array) -> Problem:
    """The joint with whatever it says of the other coordinates, which may be padding, taken out."""
    if p.prior_form == Form.DENSE:
        p = p.replace(prior=jnp.where(used & used.mT, p.prior, eye_like(p.prior)))
    elif p.prior_form != Form.TRIANGULAR:
        p = p.replace(prior=jnp.where(used, p.prior, 0))
    return p.replace(mean=jnp.where(used, p.mean, 0))
