"""The "xla" implementation: the fast path for all problems, the careful one for those it rejects."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..problem import Form, Problem, Solution
from . import careful, fast
from .inputs import whiten_dense_noise

# Rejected problems are gathered into rounds of this share of the batch.
ROUNDS = 32
MIN_ROUND = 64


def solve(p: Problem, may_gather: bool) -> Solution:
    """`may_gather` is false if the batch may be spread over devices."""
    if p.noise_form == Form.DENSE:
        white, log_scale = whiten_dense_noise(p)
        solution = solve(white, may_gather)
        return solution._replace(log_evidence=solution.log_evidence + log_scale)

    solution, trusted, accepted = fast.solve(p)
    size = math.prod(p.batch)
    if may_gather and p.batch == p.model_batch and isinstance(size, int) and size > MIN_ROUND:
        return _mend_in_rounds(p, solution, accepted, size)

    def mend() -> Solution:
        mended = careful.solve(p)
        keep = Solution(accepted, trusted, trusted, accepted, accepted)
        if p.batch == p.model_batch:
            keep, mended = Solution(*[accepted] * len(keep)), _blank_failures(mended)
        return jax.tree.map(jnp.where, keep, solution, mended)

    return lax.cond(accepted.all(), lambda: solution, mend)


def _blank_failures(s: Solution) -> Solution:
    factor, cov = (jnp.where(s.status == 0, a, jnp.nan) for a in (s.factor, s.cov))
    return s._replace(factor=factor, cov=cov)


def _mend_in_rounds(p: Problem, solution: Solution, accepted: Array, size: int) -> Solution:
    width = max(MIN_ROUND, -(-size // ROUNDS))

    def mend(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        solution, pending = state
        index = jnp.nonzero(pending, size=width, fill_value=pending.argmax())[0]
        where = jnp.unravel_index(index, p.batch)

        def gather(a: Array) -> Array:
            if math.prod(a.shape[:-2]) == 1:
                return a.reshape(1, *a.shape[-2:])
            return a[tuple(i if k > 1 else 0 for i, k in zip(where, a.shape, strict=False))]

        mended = _blank_failures(careful.solve(jax.tree.map(gather, p.replace(slack=None))))
        solution = jax.tree.map(lambda a, new: a.at[where].set(new), solution, mended)
        return solution, pending.at[index].set(False)

    return lax.while_loop(lambda state: state[1].any(), mend, (solution, ~accepted.ravel()))[0]
