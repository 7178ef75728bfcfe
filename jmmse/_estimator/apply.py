"""An estimator applied to data: by its gain where rounding clearly leaves that right, and elsewhere by a solve."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Results,
    anywhere,
    as_result_of,
    every,
    finite,
    matmul,
    nan_unless,
    narrow_like,
    over_batch,
    roundoff,
    vanishing,
)
from .._penalty import Posed
from .._solver import (
    PREFER_KERNEL,
    Linear,
    Problem,
    Status,
    apply,
    fall_back,
    first_fault,
)

if TYPE_CHECKING:
    from .api import Estimator


def estimate(est: "Estimator", y: Array) -> tuple[Array, Array]:
    """The mean, (n, 1), and the status, for a column y in the type to compute in."""
    expected, prior_mean, gain = (a.astype(y.dtype) for a in (est._expected, est._mean, est._gain))
    bound, ok = narrow_like(est._bound, y), est._status == 0
    linear = Linear(expected, bound.weights, None, prior_mean + nan_unless(ok, y), gain, bound.lengths)
    products = apply(*lax.stop_gradient((linear, y)), est._options.implementation)
    doubtful = ok & ~bound.holds(roundoff(est._H.dtype), products.signal, products.offset)
    usual = {"mean": products.result, "status": over_batch(est._status, [products.result])}
    found = lax.cond(anywhere(doubtful), lambda: _settled(*lax.stop_gradient((est, y)), usual, doubtful), lambda: usual)
    change = vanishing(_by_formula, prior_mean, gain, y, expected, est._observed)
    return as_result_of((est._mean, est._gain, est._H, y), found["mean"] + change), found["status"]


def _by_formula(mean: Array, gain: Array, y: Array, expected: Array, rows: Array) -> Array:
    return mean + matmul(gain, finite(jnp.where(rows, y - expected, 0)))


def _settled(est: "Estimator", y: Array, usual: Results, doubtful: Array) -> Results:
    """Solves the doubtful problems. An estimator stored without its prior cannot, and names the faults that show."""
    if est._prior is not None:
        posed, implementation = est._posed(y), est._options.implementation or PREFER_KERNEL
        options = dict(added_rows=posed.added_rows, implementation=implementation)
        return fall_back(usual, doubtful, _solved, posed.problem, posed.dense, **options)
    status = first_fault(
        (est._status != 0, est._status),
        (~every(jnp.isfinite(y) | ~est._observed), Status.INVALID_Y),
        (~every(jnp.isfinite(usual["mean"])), Status.OVERFLOW),
    )
    return {"mean": jnp.where(status == 0, usual["mean"], jnp.nan), "status": status}


def _solved(p: Problem, precision: Array | None, added_rows: int, implementation: str) -> Results:
    """As `posterior` would, for data that the gain may not have kept the digits of."""
    s = Posed(p, added_rows, dense=precision).solve(implementation)
    return {"mean": s.mean, "status": s.status}
