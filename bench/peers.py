"""jmmse beside whichever other libraries are installed, on the same problems.

    pip install torch dynamax cuthbertlib scipy matplotlib    # dynamax brings TensorFlow Probability

Each peer is timed in the fastest of its forms. It gets its inputs as it likes them (Cholesky
factors, say) and returns what it likes: converting either is not timed. Use the newest JAX, since
the batched LAPACK calls of the others can deadlock 0.10.2.
"""

import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import FORMULAS, ON_GPU, Batch, disagreement, print_header, print_row, race, with_jmmse
from workloads import SIZES, ordinary

CHECKED, TOLERANCE = 64, 2e-3
HOST_PROBLEMS = 2**15  # NumPy would take minutes over a GPU's batch


class Entry(NamedTuple):
    """A peer's forms, ready to call. `answer` makes mean, covariance and any evidence of what they return."""

    forms: Sequence[Callable[[], Any]]
    answer: Callable[..., Sequence[Any]] = lambda *outputs: outputs


def jitted(f: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    return partial(jax.jit(f), *args)


def on_host(b: Batch) -> Batch:
    return Batch(*(np.array(a[:HOST_PROBLEMS] if ON_GPU else a) for a in b))


# The two formulas of the harness for a whole batch, in NumPy or PyTorch.


class Library(NamedTuple):
    xp: Any
    cholesky: Callable[[Any], Any]
    solve_lower: Callable[[Any, Any], Any]

    def information_form(self, b: Batch) -> tuple[Any, ...]:
        weight, L = b.R[..., None] ** -0.5, self.cholesky(b.P)
        A, e = weight * (b.H @ L), weight * (b.y[..., None] - b.H @ b.mean[..., None])
        G = self.cholesky(A.mT @ A + self.xp.eye(L.shape[-1], dtype=L.dtype, device=L.device))
        solved = self.solve_lower(G, self.xp.concatenate([L.mT, A.mT @ e], -1))
        F, t = solved[..., :-1].mT, solved[..., -1:]
        misfit = (e * e).sum((1, 2)) - (t * t).sum((1, 2)) + self.xp.log(b.R).sum(1)
        return b.mean + (F @ t)[..., 0], F @ F.mT, self.evidence(misfit, G, b)

    def gain_form(self, b: Batch) -> tuple[Any, ...]:
        cross, e = b.H @ b.P, b.y[..., None] - b.H @ b.mean[..., None]
        R = b.R[..., None] * self.xp.eye(e.shape[1], dtype=e.dtype, device=e.device)
        G = self.cholesky(cross @ b.H.mT + R)
        solved = self.solve_lower(G, self.xp.concatenate([cross, e], -1))
        U, w = solved[..., :-1], solved[..., -1:]
        return b.mean + (U.mT @ w)[..., 0], b.P - U.mT @ U, self.evidence((w * w).sum((1, 2)), G, b)

    def evidence(self, misfit: Any, G: Any, b: Batch) -> Any:
        return -self.xp.log(G.diagonal(0, 1, 2)).sum(1) - (misfit + b.y.shape[1] * math.log(2 * math.pi)) / 2


def textbook(xp: Any, cholesky: Any, solvers: Sequence[Any], b: Batch) -> list[Callable[[], Any]]:
    formulas = Library.information_form, Library.gain_form
    return [partial(f, Library(xp, cholesky, solve), b) for f, solve in itertools.product(formulas, solvers)]


# The peers


def own(b: Batch) -> Entry:
    return Entry([jitted(with_jmmse, b)])


def jax_textbook(b: Batch) -> Entry:
    return Entry([jitted(jax.vmap(f), b) for f in FORMULAS])


def numpy_textbook(b: Batch) -> Entry:
    solvers = np.linalg.solve, lambda G, B: np.linalg.inv(G) @ B  # it has no batched triangular solve
    return Entry(textbook(np, np.linalg.cholesky, solvers, on_host(b)))


def torch_textbook(b: Batch) -> Entry:
    import torch

    gpu, linalg = ON_GPU and torch.cuda.is_available(), torch.linalg
    b = Batch(*map(torch.from_dlpack, b if gpu else on_host(b)))

    def finished(form: Callable[[], Any]) -> Any:
        with torch.inference_mode():
            outputs = form()
        if gpu:
            torch.cuda.synchronize()
        return outputs

    solvers = partial(linalg.solve_triangular, upper=False), lambda G, B: linalg.inv_ex(G)[0] @ B
    forms = textbook(torch, lambda a: linalg.cholesky_ex(a)[0], solvers, b)
    return Entry([partial(finished, form) for form in forms], lambda *outputs: [a.cpu().numpy() for a in outputs])


def dynamax(b: Batch) -> Entry:
    from dynamax.linear_gaussian_ssm.inference import _condition_on  # its filter's update, without the rest

    def update(b: Batch) -> Any:
        return _condition_on(b.mean, b.P, b.H, jnp.zeros((len(b.y), 0)), 0.0, b.R, jnp.zeros(0), b.y)

    return Entry([jitted(jax.vmap(update), b._replace(R=R)) for R in (b.R, jax.vmap(jnp.diag)(b.R))])


def cuthbert(b: Batch) -> Entry:
    from cuthbertlib.kalman import filter_update

    def update(b: Batch) -> Any:
        (mean, factor), evidence = filter_update(b.mean, b.P, b.H, jnp.zeros_like(b.y), b.R, b.y)
        return mean, factor, evidence

    roots = b._replace(P=jnp.linalg.cholesky(b.P), R=jax.vmap(jnp.diag)(jnp.sqrt(b.R)))
    return Entry([jitted(jax.vmap(update), roots)], lambda mean, F, evidence: (mean, F @ F.mT, evidence))


def tensorflow_probability(b: Batch) -> Entry:
    from tensorflow_probability.substrates import jax as tfp

    def update(b: Batch) -> Any:
        linalg = tfp.tf2jax.linalg
        prior, noise = linalg.LinearOperatorLowerTriangular(b.P), linalg.LinearOperatorDiag(b.R)
        mean, precision = tfp.distributions.mvn_conjugate_linear_update(prior, b.H, noise, b.y, b.mean)
        return mean, precision.to_dense()

    roots = b._replace(P=jnp.linalg.cholesky(b.P), R=jnp.sqrt(b.R))
    return Entry([jitted(update, roots)], lambda mean, precision: (mean, np.linalg.inv(precision)))


PEERS = {
    "jmmse": own,
    "JAX, textbook": jax_textbook,
    "NumPy, textbook": numpy_textbook,
    "PyTorch, textbook": torch_textbook,
    "dynamax (no evidence)": dynamax,
    "cuthbert (factors in and out)": cuthbert,
    "TFP (factors in, precision out, no evidence)": tensorflow_probability,
}


def nanoseconds(name: str, entry: Entry, b: Batch) -> float:
    """For each problem, once every form has matched the gain form in float64."""
    exact = Library(np, np.linalg.cholesky, np.linalg.solve).gain_form(Batch(*(np.float64(a[:CHECKED]) for a in b)))
    for form in entry.forms:
        outputs = form()
        answer = [np.asarray(a) for a in entry.answer(*(a[:CHECKED] for a in outputs))]
        if not (error := disagreement(answer, exact[: len(answer)])) <= TOLERANCE:
            raise SystemExit(f"{name} is off by {error:.1e} where H has shape {b.H.shape}")
    # Peers do not take turns: the idle threads of one library spin, and would slow the next.
    return min(race(entry.forms, seconds=1)) / len(outputs[0]) * 1e9


def compare(sizes: Sequence[tuple[int, int]] = SIZES) -> None:
    labels, batches = [f"n={n}, m={m}" for n, m in sizes], [ordinary(n, m) for n, m in sizes]
    print_header("Peers, float32: ns for each problem (and over jmmse's)", "Library", *labels)
    times: dict[str, list[float]] = {}
    for name, peer in PEERS.items():
        try:
            times[name] = [nanoseconds(name, peer(b), b) for b in batches]
        except ModuleNotFoundError as error:
            print_row(f"{name}: needs {error.name}", *[""] * len(sizes))
            continue
        pairs = zip(times[name], times["jmmse"], strict=True)
        print_row(name, *(f"{ns:,.{0 if ns > 100 else 2}f} ({ns / ours:.1f}x)" for ns, ours in pairs))
    if importlib.util.find_spec("matplotlib"):
        plot(labels, times)
        print("\nThe plot is in peers.png.")


def plot(labels: Sequence[str], times: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    ax = figure.subplots()
    for (name, row), marker in zip(times.items(), "osD^vPX", strict=False):
        ax.semilogy(labels, row, marker=marker, label=name, **{"color": "black", "lw": 3} if name == "jmmse" else {})
    ax.set(ylabel="ns for each problem (lower is better)", xlabel="n unknowns, m observations")
    ax.set_title(f"float32, JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    ax.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig("peers.png", dpi=120)
