"""The posterior of a view Bθ from the factor F of the posterior of θ: its covariance is (B F)(B F)ᴴ."""

from collections.abc import Collection

import jax.numpy as jnp

from ..._base import (
    Results,
    adjoint,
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
    of_theta = set(wanted) - OF_MODEL | ({"factor", "slack"} if OF_MODEL & set(wanted) else set())
    results = solver(p.replace(view=None), of_theta | {"status"})
    B, is_valid = finite(p.view), every(jnp.isfinite(p.view))
    results["status"] = first_fault((results["status"] != 0, results["status"]), (~is_valid, Status.INVALID_H))
    if "mean" in results:
        results["mean"] = jnp.where(results["status"] == 0, matmul(B, finite(results["mean"])), jnp.nan)
    if "factor" not in results:
        return results

    is_valid &= every(jnp.isfinite(results["factor"]))
    root = matmul(B, finite(results.pop("factor")))
    slack = vanishing(lambda B, slack: hermitian(matmul(matmul(B, slack), adjoint(B))), B, results.pop("slack"))
    of_model = {"var": row_squares(root) + diagonal(slack), "cov": gram(root) + slack}
    if {"factor", "slack"} & set(wanted):
        no_rows, one = jnp.zeros((0, B.shape[-2]), B.dtype), jnp.ones((1, 1), B.real.dtype)
        zero = jnp.zeros((B.shape[-2], 1), B.dtype)
        unobserved = Problem(zero, root, slack, no_rows, no_rows[:, :1], one, None, Form.FACTOR, Form.DIAGONAL)
        factored = solver(operands(unobserved), {"factor", "slack"})
        of_model |= {"factor": factored["factor"], "slack": factored["slack"]}
    return results | {name: jnp.where(is_valid, a, jnp.nan) for name, a in of_model.items() if name in wanted}
