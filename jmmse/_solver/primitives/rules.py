"""The solve as JAX sees it: its value, its tangent and its cotangent, each in terms of the next."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._base import Operation, Output, Outputs, Results, jvp_in_float64, operands
from ..derivatives import ExchangeCotangent, exchange_tangent
from ..problem import EXTRAS, OF_MODEL, Form, Problem, Solution, describe_output, multiplied_out
from .derivatives import lower_cotangent, lower_tangent
from .lowering import lower_solve
from .planning import Implementation

INPUTS = ("mean", "prior", "slack", "H", "y", "noise", "view")


def solve(p: Problem, implementation: Implementation, extras: Collection[str] = ()) -> Solution:
    """The posteriors of a batch, with the `EXTRAS` that are asked for.

    Shared models are factored once, and under ``jit`` an output that is not used is not computed.
    """
    return Solution(**_solve_for(p, implementation, {*Solution._fields} - EXTRAS | {*extras}))


def _solve_for(p: Problem, implementation: Implementation, wanted: Collection[str]) -> Results:
    """The `wanted` fields and the status. Within a lowering JAX drops no dead code, so no more are asked for."""
    p, names = operands(p.marked()), {*wanted, "status"}
    return _solve(p, tuple(describe_output(name, p) for name in Solution._fields if name in names), implementation)


def solve_pending(p: Problem, earlier: Solution, implementation: str | None) -> Solution:
    """The `earlier` solution of a solve that was `fast_only`, with nothing left pending. It has no derivative."""
    p, results = operands((p.marked(), earlier.as_results()))
    return Solution(**_pending((p, results), tuple(describe_output(name, p) for name in results), implementation))


def without_observations(
    mean: Array, prior: Array, slack: Array | None, form: Form, implementation: str | None = None, **mapping: Any
) -> Solution:
    """Check and factor a Gaussian with no flat coordinate."""
    H = jnp.zeros((0, mean.shape[-2]), mean.dtype)
    noise = jnp.ones((1, 1), H.real.dtype)
    return solve(Problem(mean, prior, slack, H, H[:, :1], noise, None, form, Form.DIAGONAL, **mapping), implementation)


def _solve_jvp(p: Problem, dp: Problem, outputs: Outputs, implementation: str | None) -> tuple[Results, Results]:
    if p.map is not None:
        p, dp = _multiplied_out(p, dp)
    p = p.replace(differentiated=True)
    names = {o.name for o in outputs}
    values = _solve_for(p, implementation, names | {"factor", "slack"} if {"factor", "slack"} & names else names)
    moving = {name: t for name in INPUTS if (t := getattr(dp, name)) is not None}
    constant = {"status", "dof"} | (set() if moving.keys() - {"mean", "y"} else OF_MODEL)
    wanted = tuple(o for o in outputs if o.name not in constant)
    at = Solution(status=values["status"])
    if {"factor", "slack"} & {o.name for o in wanted}:
        at = at._replace(factor=values["factor"], slack=values["slack"])
    return values, _tangent(((p, at), moving), wanted, implementation) if wanted else {}


def _multiplied_out(p: Problem, dp: Problem) -> tuple[Problem, Problem]:
    parts = {name: t for name in ("map", "prior", "added") if (t := getattr(dp, name)) is not None}
    primals = {name: getattr(p, name) for name in parts}
    factor, change = jax.jvp(lambda values: multiplied_out(p.replace(**values)).prior, (primals,), (parts,))
    return p.replace(prior=factor, map=None, added=None), dp.replace(prior=change if parts else None)


def _tangent_transpose(fixed: Any, cotangents: Results, wanted: Outputs, implementation: str | None) -> Results:
    p, at = fixed
    if not {"factor", "slack"} & cotangents.keys():
        at = Solution(status=at.status)
    given = tuple(Output.like(*item) for item in cotangents.items())
    return _cotangent((p, at, cotangents), wanted, (implementation, given))


def _tangent_jvp(args: Any, tangents: Any, outputs: Outputs, options: Any) -> tuple[Results, Results]:
    return _tangent(args, outputs, options), jvp_in_float64(exchange_tangent, args, tangents, outputs)


def _cotangent_jvp(args: Any, tangents: Any, outputs: Outputs, options: Any) -> tuple[Results, Results]:
    return _cotangent(args, outputs, options), jvp_in_float64(ExchangeCotangent(options[1]), args, tangents, outputs)


def _unmapped_tangents(mapped: Any) -> Collection[str]:
    """As for the values, so that a `custom_jvp` around a solve finds the two mapped alike."""
    (p, _), moving = mapped
    return () if any(p.model) or any(moving[name] for name in moving.keys() - {"mean", "y"}) else OF_MODEL


_solve = Operation("solve", lower_solve, lambda mapped: () if any(mapped.model) else OF_MODEL)
_pending = Operation(
    "pending", lambda args, outputs, target, choice: lower_solve(args[0], outputs, target, choice, args[1])
)
_tangent = Operation("tangent", partial(lower_tangent, solve=_solve_for), _unmapped_tangents)
_cotangent = Operation("cotangent", partial(lower_cotangent, solve=_solve_for))
_solve.defjvp(_solve_jvp)
_tangent.defjvp(_tangent_jvp)
_tangent.deftranspose(_tangent_transpose)
_cotangent.defjvp(_cotangent_jvp)
