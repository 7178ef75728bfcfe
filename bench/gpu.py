"""What a GPU gets by default, beside the textbook in the same run: python bench/gpu.py [--rehearse] [ROW ...]

bench/gpu.sh runs this after the tests. A rehearsal takes small batches, so it checks the answers and compiles the
kernels, and its times mean nothing.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import jax
import jax.numpy as jnp
import jobs
import numpy as np
from harness import batch_size, log_det, log_normal, print_header, random_batch
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from scipy.linalg import block_diag
from workloads import COLUMNS, compare, solve, with_gradient

import jmmse

# Takes the row's label, a function from the size of a batch or a series to the size to use, and options of `compare`.
Row = Callable[..., None]


def own_models(n: int, m: int, gradient: bool = False, implementation: str | None = None) -> Row:
    def row(label: str, sized: Callable[[int], int], **rest: Any) -> None:
        batch = random_batch(sized(batch_size(n, m) // (4 if gradient or implementation else 1)), n, m)
        wrap = with_gradient if gradient else lambda f: f
        solve(label, batch, wrap=wrap, options={"implementation": implementation}, **rest)

    return row


def whole_job(build: Callable[[int], jobs.Job], count: int) -> Row:
    def row(label: str, sized: Callable[[int], int], **rest: Any) -> None:
        job = build(sized(count))
        compare(label, sized(count), job.with_jmmse, [job.by_hand], *map(jnp.asarray, job.args), tolerance=5e-3, **rest)

    return row


Dynamics = tuple[np.ndarray, np.ndarray]  # a transition, and the rows that are read


def constant_velocity(axes: int) -> Dynamics:
    return np.kron(np.eye(axes), [[1, 1], [0, 1]]), np.kron(np.eye(axes), [[1, 0]])


def trend_and_season(period: int) -> Dynamics:
    (trend, level), season = constant_velocity(1), np.vstack([-np.ones(period - 1), np.eye(period - 2, period - 1)])
    return block_diag(trend, season), np.hstack([level, np.eye(1, period - 1)])


PLANE = constant_velocity(2)


def track_with_jmmse(variances: Array, y: Array, model: Dynamics, start: float, result: str) -> Any:
    (q, r), (A, H) = variances, model
    prior = jmmse.Gaussian(np.zeros(len(A)), start)
    run = {"likelihood": jmmse.kalman_filter, "readings": jmmse.kalman_predict, "states": jmmse.kalman_smoother}[result]
    found, info = run(prior, H, y, noise=r, transition=A, process_noise=q, mask=~jnp.isnan(y))
    return info.log_evidence if result == "likelihood" else (found.mean, found.var)


def track_by_textbook(variances: Array, y: Array, model: Dynamics, start: float, result: str) -> Any:
    """Kalman's filter and the smoother of Rauch, Tung and Striebel, for one series."""
    (q, r), (A, H) = variances, model

    def predict(mean: Array, P: Array) -> tuple[Array, Array]:
        return A @ mean, A @ P @ A.T + q * jnp.eye(len(A))

    def update(state: Any, reading: Array) -> Any:
        (mean, P), seen = state, ~jnp.isnan(reading)
        rows, innovation = H * seen[:, None], jnp.where(seen, reading - H @ mean, 0)
        G = jnp.linalg.cholesky(rows @ P @ rows.T + jnp.diag(jnp.where(seen, r, 1)))
        solved = cho_solve((G, True), jnp.column_stack([rows @ P, innovation]))
        filtered = mean + P @ rows.T @ solved[:, -1], P - P @ rows.T @ solved[:, :-1]
        likelihood = log_normal(innovation @ solved[:, -1], log_det(G), seen.sum(), P)
        return predict(*filtered), (filtered, likelihood, (H @ mean, jnp.diag(H @ P @ H.T) + r))

    def step_back(later: Any, filtered: Any) -> Any:
        (mean, P), (next_mean, next_P) = filtered, predict(*filtered)
        gain = cho_solve((jnp.linalg.cholesky(next_P), True), A @ P).T
        mean, P = mean + gain @ (later[0] - next_mean), P + gain @ (later[1] - next_P) @ gain.T
        return (mean, P), (mean, jnp.diag(P))

    last, (filtered, likelihoods, readings) = lax.scan(update, (jnp.zeros(len(A)), start * jnp.eye(len(A))), y)
    if result == "states":
        return lax.scan(step_back, last, filtered, reverse=True)[1]
    return readings if result == "readings" else likelihoods.sum()


def tracks(
    count: int, steps: int, result: str, gradient: bool = False, is_flat: bool = False, model: Dynamics = PLANE
) -> Row:
    """Series with a tenth of their readings missing.

    The textbook has no flat start, so it gets a vague one, and the two are compared after their first steps.
    """

    def as_result(function: Callable[..., Any]) -> Callable[..., Any]:
        if gradient:
            return jax.grad(lambda *args: sum((a**2).mean() for a in jax.tree.leaves(function(*args))))
        return (lambda *args: [a[:, 15:] for a in function(*args)]) if is_flat else function

    def row(label: str, sized: Callable[[int], int], **rest: Any) -> None:
        shape, keys = (sized(count), sized(steps), len(model[1])), jax.random.split(jax.random.key(0))
        y = jnp.where(jax.random.bernoulli(keys[0], 0.9, shape), jax.random.normal(keys[1], shape).cumsum(1), jnp.nan)
        ours = partial(track_with_jmmse, model=model, start=np.inf if is_flat else 10.0, result=result)
        textbook = partial(track_by_textbook, model=model, start=100.0 if is_flat else 10.0, result=result)
        theirs = jax.vmap(textbook, (None, 0))
        compare(label, len(y), as_result(ours), [as_result(theirs)], jnp.array([0.1, 1]), y, tolerance=5e-3, **rest)

    return row


# The label, the ratio that is aimed at if there is one, and the row.
ROWS: list[tuple[str, int | None, Row]] = [
    ("Own models, n=4, m=8", 30, own_models(4, 8)),
    ("Likelihood of tracks of 200 steps", 20, tracks(100_000, 200, "likelihood")),
    ("Its gradient", 20, tracks(100_000, 200, "likelihood", gradient=True)),
    ("Predicted readings", None, tracks(100_000, 200, "readings")),
    ("Smoothed", 20, tracks(100_000, 200, "states")),
    ("Gradient of the smoothed states", None, tracks(30_000, 200, "states", gradient=True)),
    ("Smoothed from a flat start", None, tracks(100_000, 200, "states", is_flat=True)),
    ("Likelihood of trends with a season of 12", None, tracks(30_000, 120, "likelihood", model=trend_and_season(12))),
    ("Likelihood of one track of 20,000 steps", None, tracks(1, 20_000, "likelihood")),
    ("Own models, n=8, m=16", 10, own_models(8, 16)),
    ("Own models, n=16, m=32", 3, own_models(16, 32)),
    ("Own models, n=32, m=64", 3, own_models(32, 64)),
    ("With the gradient, n=4, m=8", 5, own_models(4, 8, gradient=True)),
    ("With the gradient, n=16, m=32", 5, own_models(16, 32, gradient=True)),
    ("The README's trend and season with gaps", None, whole_job(partial(jobs.gaps, m=180), 500_000)),
    ("One model, n=8, m=32", None, whole_job(partial(jobs.regression, n=8, m=32), 2**21)),
    ("Its gradient", None, whole_job(lambda count: jobs.regression(count, 8, 32).gradient(0, 1, 2), 2**21)),
    ("One model, n=16, m=250", None, whole_job(partial(jobs.regression, n=16, m=250), 2**18)),
    ("Plain JAX, n=4, m=8", None, own_models(4, 8, implementation="xla")),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, metavar="ROW", help="counted from 0; by default all")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        harness.SECONDS = 0
    title = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
    print_header(title + ", rehearsed" * arguments.rehearse, *COLUMNS, "Target")
    for label, target, row in [ROWS[index] for index in arguments.rows] or ROWS:
        sized = partial(min, 20) if arguments.rehearse else int
        row(label, sized, extra=lambda _, target=target: [f"{target}x" if target else ""])
    if jmmse.default_implementation() != "native":
        raise SystemExit("The kernel was not the default.")


if __name__ == "__main__":
    main()
