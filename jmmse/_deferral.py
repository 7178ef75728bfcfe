"""An eager call in two steps, so that the paths for hard problems are compiled only once a problem needs them."""

from collections.abc import Callable
from typing import Any

from jax import Array

from ._base import is_traced, ready
from ._gaussian import Gaussian
from ._info import Info
from ._solver import Solution

# The distribution, its `Info`, and whether every problem is OK.
Outcome = tuple[Any, Info, Array]


def in_two_steps(start: Callable[..., Any], finish: Callable[..., Outcome], args: Any, check: bool) -> Outcome:
    """`start(*args, fast_only)`, and if that leaves a problem pending, `finish(*args, earlier)` on what it gave.

    `start` may give `finish` more, after its outcome. Only a call that is checked is split, as it waits for its status
    anyway.
    """
    if not check or is_traced(args):
        return start(*args, fast_only=False)
    post, info, all_ok, *more = start(*args, fast_only=True)
    if is_traced(all_ok):  # constants, within the caller's trace
        return start(*args, fast_only=False)
    if ready(all_ok) or info.status.min() >= 0:
        return post, info, all_ok
    return finish(*args, earlier=(post, info, *more))


def as_outcome(s: Solution) -> Outcome:
    info = Info._from_solution(s)
    return Gaussian._from_solution(s), info, info.ok.all()


def as_solution(post: Gaussian, info: Info) -> Solution:
    """The inverse of `as_outcome`."""
    numbers = {"log_evidence": info.log_evidence, "chi2": info.chi2, "dof": info.residual_dof, "status": info.status}
    factor, slack = post._cov._operands(post._mean.dtype)
    return Solution(post._mean[..., None], factor, slack, **{name: a[..., None, None] for name, a in numbers.items()})
