"""jmmse against the faster textbook formula under jit(vmap), workload by workload."""

import functools
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import harness
import jax
import jax.numpy as jnp
from harness import (
    BATCH_BYTES,
    FORMULAS,
    ON_GPU,
    Batch,
    batch_size,
    covariances,
    disagreement,
    log_det,
    log_normal,
    print_header,
    print_row,
    race,
    random_batch,
    with_jmmse,
)
from jax.scipy.linalg import solve_triangular

import jmmse

COLUMNS = ("Workload", "Problems", "jmmse, ns each", "Textbook, ns each", "Ratio")
SIZES = ((2, 4), (4, 8), (8, 16), (16, 32), (32, 64))
MODEL = ("mean", "P", "H", "R")


def compare(
    label: str,
    size: int,
    ours: Callable[..., Any],
    theirs: Sequence[Callable[..., Any]],
    *args: Any,
    tolerance: float = 2e-3,
    extra: Callable[[float], Sequence[Any]] = lambda _: (),
) -> None:
    """Time all under jit, check jmmse against the first of `theirs`, and print a row."""
    calls = [partial(jax.jit(f), *args) for f in (ours, *theirs)]
    if not (error := disagreement(calls[0](), calls[1]())) <= tolerance:
        raise SystemExit(f"{label}: jmmse and the textbook formula differ by {error:.1e}")
    own, *others = (seconds / size * 1e9 for seconds in race(calls))
    print_row(
        label,
        f"{size:,}",
        f"{own:,.{1 if own > 3 else 3}f}",
        f"{min(others):,.1f}",
        f"{min(others) / own:.1f}x",
        *extra(own),
    )


def solve(
    label: str,
    b: Batch,
    mask: Any = None,
    shared: Sequence[str] = (),
    wrap: Callable[..., Any] = lambda f: f,
    options: Any = None,
    **rest: Any,
) -> None:
    axes = Batch(*(None if name in shared else 0 for name in Batch._fields))
    size = len(b.y)
    b = Batch(*(a[0] if axis is None else a for a, axis in zip(b, axes, strict=True)))
    theirs = [wrap(jax.vmap(f, (axes, 0))) for f in FORMULAS]
    compare(label, size, wrap(partial(with_jmmse, **options or {})), theirs, b, mask, **rest)


def solve_hard(label: str, b: Batch, wrap: Callable[..., Any] = lambda f: f, **options: Any) -> None:
    """`solve` for a batch that the textbook gets wrong in float32, so a sample is checked against it in float64."""
    sample = jax.tree.map(lambda a: a[:1000], b)
    with jax.enable_x64(True):
        reference = wrap(jax.vmap(FORMULAS[1]))(jax.tree.map(lambda a: a.astype(jnp.float64), sample), None)
        if not disagreement(jax.jit(wrap(partial(with_jmmse, **options)))(sample, None), reference) < 1e-2:
            raise SystemExit(f"{label}: jmmse is wrong on hard problems")
    solve(label, b, wrap=wrap, options=options, tolerance=float("inf"))


def ordinary(n: int, m: int, dtype: Any = jnp.float32) -> Batch:
    return random_batch(batch_size(n, m, jnp.dtype(dtype).itemsize), n, m, dtype)


@functools.cache
def machine_rates() -> tuple[float, float]:
    """Bytes read and written per nanosecond by a copy, and multiply-adds by a large product."""
    a, square = jnp.ones(BATCH_BYTES // 4), jnp.ones((8192 if ON_GPU else 1024,) * 2)
    copy, product = race([partial(jax.jit(jnp.negative), a), partial(jax.jit(jnp.matmul), square, square)])
    return 2 * a.nbytes / copy / 1e9, len(square) ** 3 / product / 1e9


def dense() -> None:
    bandwidth, rate = machine_rates()
    title = f"Each problem its own, float32 (copy: {bandwidth:,.0f} GB/s, product: {rate:,.0f} G multiply-adds/s)"
    print_header(title, *COLUMNS, "Share of copy bandwidth", "Time over floor")
    for n, m in SIZES:
        moving = 4 * (2 * n + 2 * n * n + m * n + 2 * m + 1) / bandwidth
        floor = max(moving, (m * n * n + 2 * n**3 / 3 + 5 * m * n) / rate)
        solve(f"n={n}, m={m}", ordinary(n, m), extra=lambda ns, a=moving, b=floor: (f"{a / ns:.0%}", f"{ns / b:.1f}"))


def plain_jax() -> None:
    print_header('implementation="xla"', *COLUMNS)
    in_plain_jax = partial(solve, options={"implementation": "xla"})
    for n, m in SIZES:
        in_plain_jax(f"n={n}, m={m}", ordinary(n, m))
    for n, m in SIZES[1:4]:
        b = ordinary(n, m)
        in_plain_jax(f"n={n}, m={m}, with the gradient", b, wrap=with_gradient)
        b = b._replace(R=b.R.at[0, :2].set(1e-10))
        solve_hard("The same, with one hard problem", b, with_gradient, implementation="xla")


def variants() -> None:
    print_header("Other shapes, types and sharing", *COLUMNS)
    solve("n=7, m=13, odd batch", random_batch(batch_size(7, 13) + 1815, 7, 13))
    solve("n=6, m=2", ordinary(6, 2))
    with jax.enable_x64(True):
        solve("n=8, m=16, float64", ordinary(8, 16, jnp.float64))
    solve("n=4, m=8, complex64", ordinary(4, 8, jnp.complex64))
    b = ordinary(2, 68)
    solve("n=2, m=68, shared model, masks", b, jax.random.bernoulli(jax.random.key(1), 0.8, b.y.shape), MODEL)
    solve("n=8, m=16, shared H and prior, own weights", ordinary(8, 16), shared=("mean", "P", "H"))
    solve("n=8, m=32, only y differs", random_batch(4 * batch_size(8, 32), 8, 32), shared=MODEL)

    b = random_batch(300, 8, 32)
    b = b._replace(y=jax.random.normal(jax.random.key(1), (300, 100, 32)))
    theirs = [jax.vmap(jax.vmap(f, (Batch(None, None, None, 0, None),))) for f in FORMULAS]
    compare(
        "n=8, m=32, 300 channels of 100 symbols",
        30_000,
        lambda b: with_jmmse(Batch(*(a[:, None] for a in b))._replace(y=b.y)),
        theirs,
        b,
    )

    b = ordinary(4, 8)
    b = b._replace(R=covariances(jax.random.key(1), len(b.y), 8, jnp.float32))
    solve("n=4, m=8, dense noise", b, options={"dense_noise": True})
    solve("n=128, m=256", ordinary(128, 256))


def with_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda b, mask: sum((a**2).mean() for a in f(b, mask)))


def gradient() -> None:
    print_header("Value and gradient with respect to all inputs", *COLUMNS)
    for n, m in SIZES[1:4]:
        solve(f"n={n}, m={m}", random_batch(batch_size(n, m) // (4 if ON_GPU else 1), n, m), wrap=with_gradient)
    b = ordinary(8, 16)
    mask = jax.random.bernoulli(jax.random.key(1), 0.8, b.y.shape)
    solve("n=8, m=16, shared model, masks", b, mask, MODEL, with_gradient)
    solve("n=8, m=16, only y differs", b, None, MODEL, with_gradient)


def hard() -> None:
    """A hard problem has two observations of variance 1e-10. The textbook formulas get those wrong."""
    print_header("Batches with hard problems", *COLUMNS)
    for n, m in SIZES[1:3]:
        easy = ordinary(n, m)
        for share in (0.01, 1.0):
            chosen = jax.random.bernoulli(jax.random.key(1), share, (len(easy.y), 1))
            b = easy._replace(R=jnp.where(chosen & (jnp.arange(m) < 2), 1e-10, easy.R))
            solve_hard(f"n={n}, m={m}, {share:.0%} hard", b)


def applications() -> None:
    print_header("Kriging and Kalman filters", *COLUMNS)
    size = batch_size(17, 1)
    joint = covariances(jax.random.key(0), size, 17, jnp.float32)
    values = jax.random.normal(jax.random.key(1), (size, 16))

    def krige(joint: jax.Array, values: jax.Array) -> Any:
        rest, info = jmmse.condition(
            jmmse.Gaussian(jnp.zeros(17), joint), range(16), values, implementation=harness.IMPLEMENTATION
        )
        return rest.mean[:, 0], rest.var[:, 0], info.log_evidence

    def schur(joint: jax.Array, values: jax.Array) -> Any:
        G = jnp.linalg.cholesky(joint[:16, :16])
        u, w = solve_triangular(G, jnp.stack([joint[:16, 16], values], 1), lower=True).T
        return u @ w, joint[16, 16] - u @ u, log_normal(w @ w, log_det(G), 16, w)

    compare("One unknown from 16 neighbours", size, krige, [jax.vmap(schur)], joint, values)

    size, steps = 1_000_000 if ON_GPU else 10_000, 20
    b = random_batch(size, 6, 2)
    A, Q = jnp.eye(6) + 0.1 * jnp.eye(6, k=2), 0.01
    ys = jax.random.normal(jax.random.key(1), (steps, size, 2))

    def our_bank(b: Batch, ys: jax.Array) -> Any:
        def step(belief: jmmse.Gaussian, y: jax.Array) -> Any:
            post, info = jmmse.posterior(
                belief, b.H, y, noise=jmmse.Diagonal(b.R), implementation=harness.IMPLEMENTATION
            )
            return post.affine(A, noise=Q, implementation=harness.IMPLEMENTATION), (post.mean, info.log_evidence)

        return jax.lax.scan(step, jmmse.Gaussian(b.mean, b.P).expand((size,)), ys)[1]

    def their_bank(formula: Callable[..., Any], b: Batch, ys: jax.Array) -> Any:
        def step(b: Batch, y: jax.Array) -> Any:
            mean, P, log_evidence = jax.vmap(formula)(b._replace(y=y))
            return b._replace(mean=mean @ A.T, P=A @ P @ A.T + Q * jnp.eye(6)), (mean, log_evidence)

        return jax.lax.scan(step, b, ys)[1]

    compare(
        "Kalman update and prediction, n=6, m=2",
        size * steps,
        our_bank,
        [partial(their_bank, f) for f in FORMULAS],
        b,
        ys,
    )


def large() -> None:
    """Its mean and its factor, under a diagonal prior."""
    n, m = 2000, 1000
    print_header(f"One problem with n={n}, m={m}", "Problem", "Seconds", "Over the ordinary one")
    H, y = jax.random.normal(jax.random.key(0), (m, n)) / n**0.5, jax.random.normal(jax.random.key(1), (m,))

    @jax.jit
    def update(H: jax.Array, prior: jax.Array, noise: jax.Array) -> Any:
        belief = jmmse.Gaussian(jnp.zeros(n), jmmse.Diagonal(prior))
        post, info = jmmse.posterior(belief, H, y, noise=jmmse.Diagonal(noise), implementation=harness.IMPLEMENTATION)
        return post.mean, post.factor, info.ok

    prior, noise = jnp.ones(n), jnp.ones(m)
    problems = {
        "Ordinary": (prior, noise),
        "Five exact rows": (prior, noise.at[:5].set(0)),
        "Five rows of variance 1e-10": (prior, noise.at[:5].set(1e-10)),
        "Prior variance 1e8": (1e8 * prior, noise),
        "Five exact rows, and three flat coordinates": (prior.at[:3].set(jnp.inf), noise.at[:5].set(0)),
    }
    calls = [partial(update, H, *problem) for problem in problems.values()]
    if not all(call()[2] for call in calls):
        raise SystemExit("jmmse refused a large problem")
    times = race(calls)
    for label, seconds in zip(problems, times, strict=True):
        print_row(label, f"{seconds:.2g}", f"{seconds / times[0]:.2g}x")


def sweep() -> None:
    print_header("Every size, m = 2n", *COLUMNS)
    for n in (*range(1, 21), 24, 28, 31, 32, 33, 40, 48, 49, 56, 63, 64):
        solve(f"n={n}", ordinary(n, 2 * n))


def sides() -> None:
    print_header("From few observations to many", *COLUMNS)
    for n in (16, 64, 256):
        for m in sorted({1, n // 16, n // 8, n // 4, n // 4 + 1, n // 2, n // 2 + 1, n, 2 * n}):
            solve(f"n={n}, m={m}", random_batch(batch_size(n, n), n, m))


def small() -> None:
    print_header("One problem", *COLUMNS)
    for n, m in SIZES:
        b = jax.tree.map(lambda a: a[0], random_batch(1, n, m))
        compare(f"n={n}, m={m}", 1, with_jmmse, FORMULAS, b)
    b = random_batch(1000, 5, 9)
    start = time.perf_counter()
    jax.block_until_ready(with_jmmse(b))
    print(f"\nThe first eager call for a new shape took {time.perf_counter() - start:.2f} s.")


def growth() -> None:
    print_header("Growth with the job, n=4", "Problems", "m", "ns for each row", "Temporary bytes for each problem")
    for size, m in ((10_000, 8), (100_000, 8), (1_000_000, 8), (1000, 100), (1000, 1000), (1000, 10_000)):
        b = random_batch(size, 4, m)
        program = jax.jit(with_jmmse).lower(b).compile()
        (seconds,) = race([partial(program, b)])
        print_row(
            f"{size:,}",
            f"{m:,}",
            f"{seconds / size / m * 1e9:.2f}",
            program.memory_analysis().temp_size_in_bytes // size,
        )


def huge() -> None:
    """H has over 2³¹ entries, so an offset that is not 64 bits wide would show in the last problems."""
    print_header("One array of over 2³¹ entries, n=4, m=8", "Problems", "Entries in H", "ns each", "Error at the end")
    part, copies = random_batch(2**16, 4, 8), 2**10 + 1
    scale = jnp.linspace(1, 2, copies)[:, None, None, None]
    b = part._replace(H=jax.jit(jnp.multiply)(scale, part.H))
    run = partial(jax.jit(lambda b: with_jmmse(b)[::2]), b)
    error = disagreement([a[-1] for a in run()], jax.vmap(FORMULAS[0])(part._replace(H=2 * part.H))[::2])
    if not error < 2e-3:
        raise SystemExit(f"jmmse is off by {error:.1e} at the end of a huge batch")
    size = copies * len(part.y)
    print_row(f"{size:,}", f"{b.H.size:,}", f"{race([run])[0] / size * 1e9:.3g}", f"{error:.0e}")
