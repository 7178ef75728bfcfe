"""The posterior of a view Bθ from the factor F of the posterior of θ: its covariance is (B F)(B F)ᴴ."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._base import (
    Results,
    adjoint,
    beside,
    diagonal,
    every,
    finite,
    gram,
    hermitian,
    matmul,
    operands,
    row_squares,
    vanishing,
)
from ..problem import OF_MODEL, Form, Problem, Solver, Status, first_fault


def solve(p: Problem, wanted: Collection[str], solver: Solver) -> Results:
    """`solver` takes the problem without its view."""
    return mapped(solver(p.replace(view=None), needed_for(wanted)), p.view, wanted, solver)


def needed_for(wanted: Collection[str]) -> set[str]:
    """The fields of the Solution for θ."""
    return set(wanted) - OF_MODEL | ({"factor", "slack"} if OF_MODEL & set(wanted) else set()) | {"status"}


def mapped(
    of_theta: Results,
    view: Array,
    wanted: Collection[str],
    solver: Solver,
    more_root: Any = None,
    more_slack: Any = 0.0,
) -> Results:
    """An independent part may be added to the view, with this factor and this slack."""
    results, B, is_valid = dict(of_theta), finite(view), every(jnp.isfinite(view))
    results["status"] = first_fault((results["status"] != 0, results["status"]), (~is_valid, Status.INVALID_H))
    if "mean" in results:
        results["mean"] = jnp.where(results["status"] == 0, matmul(B, finite(results["mean"])), jnp.nan)
    if "factor" not in results:
        return results

    is_valid &= jnp.isfinite(results["factor"][..., :1, :1])  # that of a failed model is NaN throughout
    root = matmul(B, finite(results.pop("factor")))
    root = root if more_root is None else beside(root, finite(more_root))
    slack = vanishing(lambda B, slack: hermitian(matmul(matmul(B, slack), adjoint(B))), B, results.pop("slack"))
    slack += more_slack
    of_model = {"var": row_squares(root) + diagonal(slack), "cov": gram(root) + slack}
    if {"factor", "slack"} & set(wanted):
        no_rows, one = jnp.zeros((0, B.shape[-2]), B.dtype), jnp.ones((1, 1), B.real.dtype)
        zero = jnp.zeros((B.shape[-2], 1), B.dtype)
        unobserved = Problem(zero, root, slack, no_rows, no_rows[:, :1], one, None, Form.FACTOR, Form.DIAGONAL)
        factored = solver(operands(unobserved), {"factor", "slack"})
        of_model |= {"factor": factored["factor"], "slack": factored["slack"]}
    return results | {name: jnp.where(is_valid, a, jnp.nan) for name, a in of_model.items() if name in wanted}
