"""What the benchmarks share: random batches, the formulas that a user would write, and the clock."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import jmmse

IMPLEMENTATION: str | None = None  # run.py sets it
ON_GPU = jax.default_backend() == "gpu"
# The textbook formulas get true float32 too. A CPU has that anyway, and asking for it slows some products there.
jax.config.update("jax_default_matmul_precision", "highest" if ON_GPU else None)
# Inputs that fill a CPU's second-level cache several times over, and a GPU's twenty times.
BATCH_BYTES = 2**30 if ON_GPU else 2**23
SECONDS = 0.3 if ON_GPU else 1.5  # of a race


class Batch(NamedTuple):
    """Dense priors, and noise as variances or as matrices. A field with no batch axis is shared."""

    mean: Any
    P: Any
    H: Any
    y: Any
    R: Any


def batch_size(n: int, m: int, itemsize: int = 4) -> int:
    """A power of two whose inputs take about BATCH_BYTES."""
    return max(64, 2 ** round(math.log2(BATCH_BYTES / (itemsize * (n + n * n + m * n + 2 * m)))))


@partial(jax.jit, static_argnums=(1, 2, 3))
def covariances(key: jax.Array, size: int, k: int, dtype: Any) -> jax.Array:
    """Matrices with eigenvalues from about 0.1 to 1."""
    F = jax.random.normal(key, (size, k, k), dtype)
    C = F @ jnp.conj(F.mT) / (4 * k) + 0.1 * jnp.eye(k, dtype=dtype)
    return (C + jnp.conj(C.mT)) / 2


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def random_batch(size: int, n: int, m: int, dtype: Any = jnp.float32) -> Batch:
    keys = jax.random.split(jax.random.key(0), 5)
    mean, H, y = (jax.random.normal(k, (size, *s), dtype) for k, s in zip(keys, [(n,), (m, n), (m,)], strict=False))
    R = jax.random.uniform(keys[3], (size, m), jnp.finfo(dtype).dtype, 0.5, 2)
    return Batch(mean, covariances(keys[4], size, n, dtype), H, y, R)


def log_normal(misfit: jax.Array, log_det: jax.Array, count: Any, like: jax.Array) -> jax.Array:
    power = 1.0 if jnp.iscomplexobj(like) else 0.5
    return -power * (misfit + log_det + count * math.log(math.pi / power))


def log_det(cholesky: jax.Array) -> jax.Array:
    return 2 * jnp.log(jnp.diagonal(cholesky).real).sum()


def gain_form(b: Batch, mask: Any = None) -> tuple[jax.Array, ...]:
    """One problem, through the m x m covariance of y."""
    H, e, R, count = _observed(b, mask)
    cross = H @ b.P
    G = jnp.linalg.cholesky(cross @ jnp.conj(H.T) + (R if R.ndim == 2 else jnp.diag(R)))
    U, w = solve_triangular(G, cross, lower=True), solve_triangular(G, e, lower=True)
    Uh = jnp.conj(U.T)
    return b.mean + Uh @ w, b.P - Uh @ U, log_normal(jnp.vdot(w, w).real, log_det(G), count, H)


def information_form(b: Batch, mask: Any = None) -> tuple[jax.Array, ...]:
    """One problem, through an n x n matrix in the prior's whitened coordinates."""
    H, e, R, count = _observed(b, mask)
    if R.ndim == 2:
        N = jnp.linalg.cholesky(R)
        H, e, noise_log_det = solve_triangular(N, H, lower=True), solve_triangular(N, e, lower=True), log_det(N)
    else:
        H, e, noise_log_det = H * jax.lax.rsqrt(R)[:, None], e * jax.lax.rsqrt(R), jnp.log(R).sum()
    L = jnp.linalg.cholesky(b.P)
    Ah = jnp.conj((H @ L).T)
    G = jnp.linalg.cholesky(jnp.eye(len(L), dtype=L.dtype) + Ah @ jnp.conj(Ah.T))
    F, t = jnp.conj(solve_triangular(G, jnp.conj(L.T), lower=True).T), solve_triangular(G, Ah @ e, lower=True)
    misfit = jnp.vdot(e, e).real - jnp.vdot(t, t).real
    return b.mean + F @ t, F @ jnp.conj(F.T), log_normal(misfit, noise_log_det + log_det(G), count, H)


def _observed(b: Batch, mask: Any) -> tuple[Any, ...]:
    e = b.y - b.H @ b.mean
    if mask is None:
        return b.H, e, b.R, len(e)
    return b.H * mask[:, None], e * mask, jnp.where(mask, b.R, 1), mask.sum().astype(b.R.dtype)


FORMULAS = (information_form, gain_form)


def with_jmmse(
    b: Batch, mask: Any = None, implementation: str | None = None, dense_noise: bool = False
) -> tuple[jax.Array, ...]:
    noise = b.R if dense_noise else jmmse.Diagonal(b.R)
    post, info = jmmse.posterior(
        jmmse.Gaussian(b.mean, b.P), b.H, b.y, noise=noise, mask=mask, implementation=implementation or IMPLEMENTATION
    )
    return post.mean, post.cov, info.log_evidence


def race(calls: Sequence[Callable[[], Any]], seconds: float | None = None) -> list[float]:
    """The best time of each call. They take turns, so that a busy machine slows all alike."""
    best = [math.inf] * len(calls)
    jax.block_until_ready([call() for call in calls])
    deadline, rounds = time.perf_counter() + (SECONDS if seconds is None else seconds), 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for index, call in enumerate(calls):
            for _ in range(2):  # the second finds its inputs where the first left them
                start = time.perf_counter()
                jax.block_until_ready(call())
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def disagreement(result: Any, reference: Any) -> float:
    """The largest difference in any array, relative to that array's largest entry. NaN counts as infinite."""
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(reference), strict=True)
    return max(float(np.nan_to_num(abs(a - b).max() / abs(b).max(), nan=np.inf)) for a, b in pairs)


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row("---", *["--:"] * (len(columns) - 1))
