"""Time every method that is valid for a job, beside the planner's estimate: python bench/plans.py

A star marks the method that the planner takes. The weights in jmmse/_solver/costs.py come from this table.
"""

import jax
import jax.numpy as jnp
from harness import print_header, print_row, race

from jmmse._solver import Form, Problem, solve
from jmmse._solver.job import Job
from jmmse._solver.plan import Device, candidates, cost, plan
from jmmse._solver.primitives import Forced

WANTED = "mean", "var", "log_evidence"
CPU = Device(has_kernel=True, starts_in_kernel=True)
# What differs between problems beside y, how many there are, n and m, and whether the gradient is taken.
JOBS = [
    *(("H", size, n, m, False) for size, n, m in [(2000, 32, 4), (500, 64, 24), (30, 250, 100), (4, 150, 300)]),
    *(("H", size, n, m, True) for size, n, m in [(1000, 24, 8), (200, 48, 20), (30, 100, 200)]),
    *(("nothing", size, n, m, False) for size, n, m in [(100_000, 5, 30), (30_000, 12, 60), (20, 100, 300)]),
    *(("noise level", size, n, m, False) for size, n, m in [(30_000, 4, 30), (500, 150, 180)]),
    *(("mask", size, n, m, False) for size, n, m in [(20_000, 4, 60), (2000, 12, 90), (2000, 45, 90)]),
]


def problems(differs: str, size: int, n: int, m: int) -> Problem:
    keys = jax.random.split(jax.random.key(0), 4)
    H = jax.random.normal(keys[0], (size if differs == "H" else 1, m, n)) / n**0.5
    noise = jax.random.uniform(keys[1], (size if differs == "noise level" else 1, 1, 1), minval=0.5, maxval=2)
    mask = jax.random.bernoulli(keys[2], 0.8, (size, m, 1)) if differs == "mask" else None
    y, prior = jax.random.normal(keys[3], (size, m, 1)), jnp.ones((1, 1, 1))
    return Problem(jnp.zeros((1, n, 1)), prior, None, H, y, noise, mask, Form.DIAGONAL, Form.DIAGONAL)


def contender(p: Problem, step, with_gradient: bool):
    def results(H, p):
        solution = solve(p.replace(H=H), Forced(step))
        return [getattr(solution, name) for name in WANTED]

    def loss(H, p):
        return sum((a**2).sum() for a in results(H, p))

    compiled = jax.jit(jax.grad(loss) if with_gradient else results)
    return lambda: compiled(p.H, p)


if __name__ == "__main__":
    print_header("Milliseconds, measured / estimated", "What differs", "Problems", "n, m", "Gradient", "Methods")
    for differs, size, n, m, with_gradient in JOBS:
        p = problems(differs, size, n, m)
        jobs = [Job.of(p, WANTED, differentiated) for differentiated in (False, True)[: 1 + with_gradient]]
        estimates = {step: sum(cost(step, job, CPU) for job in jobs) / 1e6 for step in candidates(jobs[-1], CPU)}
        steps = [step for step, estimate in estimates.items() if estimate < 10 * min(estimates.values())]
        times = race([contender(p, step, with_gradient) for step in steps], seconds=0.3)
        cells = [
            f"{'*' * (step == plan(jobs[-1], CPU).steps[0])}{step} {seconds * 1e3:.2g} / {estimates[step]:.2g}"
            for step, seconds in zip(steps, times, strict=True)
        ]
        print_row(differs, size, f"{n}, {m}", "yes" * with_gradient, "; ".join(cells))
