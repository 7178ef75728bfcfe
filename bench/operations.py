"""Every operation and each member of its result, beside the obvious code by hand: python bench/operations.py [WORD ...]

Each is timed under jit, through the gradient in H, and called eagerly, on a small, a wide and a large batch. A cell is
the hand-written time over jmmse's. The hand-written code is always jitted, and works on the smaller side. Words select
the rows whose names hold them. series.py and iteration.py time the other operations.
"""

import math
import sys
from functools import partial

import jax
import jax.numpy as jnp
from harness import disagreement, print_header, print_row, race
from jax.scipy.linalg import cho_solve, solve_triangular

import jmmse

SIZES = {"small": (20_000, 3, 7), "wide": (200, 120, 12), "large": (6, 260, 420)}  # problems, n, m
NOISE, QUERIES, KEY = 0.3, 2, jax.random.key(0)
lower_solve = partial(solve_triangular, lower=True)


def log_normal(G, x):
    """Of a Gaussian with mean 0 and the Cholesky factor G."""
    return -(lower_solve(G, x) ** 2).sum() / 2 - jnp.log(jnp.diag(G)).sum() - len(x) * math.log(math.tau) / 2


class ByHand:
    """One problem under a standard normal prior. Under jit, only what is read is computed."""

    def __init__(self, H, y):
        (m, n), self.H, self.y = H.shape, H, y
        self.is_wide = m < n
        self.G = jnp.linalg.cholesky(H @ H.T + NOISE * jnp.eye(m) if self.is_wide else H.T @ H / NOISE + jnp.eye(n))
        self.mean = H.T @ cho_solve((self.G, True), y) if self.is_wide else cho_solve((self.G, True), H.T @ y / NOISE)
        self.cov, self.var = self.cov_of(jnp.eye(n)), self.var_of(jnp.eye(n))

    def _whitened(self, A):
        """For the identity, XLA cannot drop the product."""
        rows = A.T if not self.is_wide else self.H if A.shape[0] == A.shape[1] else self.H @ A.T
        return lower_solve(self.G, rows)

    def cov_of(self, A):
        X = self._whitened(A)
        return (A if A.shape[0] == A.shape[1] else A @ A.T) - X.T @ X if self.is_wide else X.T @ X

    def var_of(self, A):
        squares = (self._whitened(A) ** 2).sum(0)
        return (A**2).sum(1) - squares if self.is_wide else squares

    @property
    def log_evidence(self):
        if self.is_wide:
            return log_normal(self.G, self.y)
        misfit = self.y @ (self.y - self.H @ self.mean) / NOISE + len(self.y) * math.log(math.tau * NOISE)
        return -misfit / 2 - jnp.log(jnp.diag(self.G)).sum()

    @property
    def left_out(self):
        leverage = self.var_of(jnp.r_[self.H, self.H[:1]])[:-1] / NOISE
        return self.y - (self.y - self.H @ self.mean) / (1 - leverage)

    @property
    def stderr(self):
        return jnp.sqrt(self.var * (self.y @ (self.y - self.H @ self.mean)) / NOISE / len(self.y))


def prior(H):
    return jmmse.Gaussian(jnp.zeros(H.shape[-1]), 1.0)


def post(H, y):
    return jmmse.posterior(prior(H), H, y, noise=NOISE)[0]


def joint(H):
    return H @ H.mT + NOISE * jnp.eye(H.shape[-2])


def last_given_the_rest(H, y, A):
    G = jnp.linalg.cholesky(joint(H))
    return G[-1, :-1] @ lower_solve(G[:-1, :-1], y[:-1])


def condition(H, y, A):
    return jmmse.condition(jmmse.Gaussian(jnp.zeros(y.shape[-1]), joint(H)), slice(-1), y[:, :-1])[0].mean[:, 0]


# name: (with jmmse for the batch, by hand for one problem)
ROWS = {
    "posterior: mean": (lambda H, y, A: post(H, y).mean, lambda H, y, A: ByHand(H, y).mean),
    "var": (lambda H, y, A: post(H, y).var, lambda H, y, A: ByHand(H, y).var),
    "cov": (lambda H, y, A: post(H, y).cov, lambda H, y, A: ByHand(H, y).cov),
    "factor": (lambda H, y, A: post(H, y).factor, lambda H, y, A: jnp.linalg.cholesky(ByHand(H, y).cov)),
    "log_evidence": (
        lambda H, y, A: jmmse.posterior(prior(H), H, y, noise=NOISE)[1].log_evidence,
        lambda H, y, A: ByHand(H, y).log_evidence,
    ),
    "affine: mean": (lambda H, y, A: post(H, y).affine(A).mean, lambda H, y, A: A @ ByHand(H, y).mean),
    "affine: var": (lambda H, y, A: post(H, y).affine(A).var, lambda H, y, A: ByHand(H, y).var_of(A)),
    "affine: log_prob": (
        lambda H, y, A: post(H, y).affine(A, noise=NOISE).log_prob(y[:, :QUERIES]),
        lambda H, y, A: log_normal(
            jnp.linalg.cholesky(ByHand(H, y).cov_of(A) + NOISE * jnp.eye(QUERIES)), y[:QUERIES] - A @ ByHand(H, y).mean
        ),
    ),
    "marginal: var": (
        lambda H, y, A: post(H, y).marginal([0, 1]).var,
        lambda H, y, A: ByHand(H, y).var_of(jnp.eye(2, H.shape[1])),
    ),
    "log_prob": (
        lambda H, y, A: post(H, y).log_prob(A[:, 0]),
        lambda H, y, A: log_normal(jnp.linalg.cholesky(ByHand(H, y).cov), A[0] - ByHand(H, y).mean),
    ),
    "sample": (
        lambda H, y, A: post(H, y).sample(KEY),
        lambda H, y, A: (
            ByHand(H, y).mean
            + jnp.linalg.cholesky(ByHand(H, y).cov)
            @ jax.random.normal(KEY, (jax.lax.axis_size("batch"), H.shape[1]))[jax.lax.axis_index("batch")]
        ),
    ),
    "regress: stderr": (
        lambda H, y, A: jmmse.regress(H, y, prior=prior(H), noise=NOISE)[0].stderr,
        lambda H, y, A: ByHand(H, y).stderr,
    ),
    "leave_one_out: mean": (
        lambda H, y, A: jmmse.leave_one_out(prior(H), H, y, noise=NOISE)[0].mean,
        lambda H, y, A: ByHand(H, y).left_out,
    ),
    "estimator, applied": (
        lambda H, y, A: jmmse.estimator(prior(H), H, noise=NOISE)(y),
        lambda H, y, A: ByHand(H, y).mean,
    ),
    "condition: mean": (condition, last_given_the_rest),
}


def gradient(function):
    return jax.grad(lambda *args: (function(*args) ** 2).mean())


def ratios(ours, by_hand, args):
    """Under jit, through the gradient, and eager."""
    by_hand = jax.vmap(by_hand, axis_name="batch")
    value = jax.jit(by_hand)
    for contenders in (jax.jit(ours), value), (jax.jit(gradient(ours)), jax.jit(gradient(by_hand))), (ours, value):
        error = disagreement(*(function(*args) for function in contenders))
        ours_seconds, by_hand_seconds = race([partial(function, *args) for function in contenders], seconds=0.2)
        yield f"{by_hand_seconds / ours_seconds:.2g}" + " WRONG" * (error > 5e-3)


def arguments(size, n, m):
    keys = jax.random.split(KEY, 3)
    H, A = (jax.random.normal(key, (size, rows, n)) / n**0.5 for key, rows in zip(keys, (m, QUERIES), strict=False))
    return H, jax.random.normal(keys[2], (size, m)), A


if __name__ == "__main__":
    columns = (f"{name}: {size:,} of {n}, {m}" for name, (size, n, m) in SIZES.items())
    print_header("Under jit / gradient / eager", "What is read", *columns)
    for name, contenders in ROWS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            print_row(name, *(" / ".join(ratios(*contenders, arguments(*size))) for size in SIZES.values()))
