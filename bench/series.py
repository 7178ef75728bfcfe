"""Kalman filters and smoothers: jmmse beside whichever other libraries are installed, on the same series.

    pip install dynamax cuthbert simdkalman statsmodels matplotlib
    python bench/series.py

The series are tracks at constant velocity, with a tenth of their steps missing. Every answer is checked against the
textbook in float64 before it is timed. The JAX libraries compute in float32, and the other two in float64, as does
a second row of jmmse. Use the newest JAX, since the batched LAPACK calls of the others can deadlock 0.10.2.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import disagreement, print_header, print_row, race
from scipy.linalg import block_diag

import jmmse

VARIANCES, START = np.array([0.1, 1.0]), 10.0  # of the process and of the noise; of the first state
CHECKED, TOLERANCE = 3, 5e-3
# The slowest libraries are timed on this many series, if they take a batch, and if they take one at a time.
FEW, ONE_BY_ONE = 200, 20


class Job(NamedTuple):
    label: str
    result: str  # the "likelihood" of each series, its standardised "residuals", or its "smoothed" states
    count: int
    steps: int
    axes: int  # each has a position, which is observed, and a velocity
    gradient: bool = False  # of `loss`, in the two variances
    period: int = 0  # of a season that is added to the one axis

    @property
    def model(self) -> tuple[np.ndarray, np.ndarray]:
        A, H = np.kron(np.eye(self.axes), [[1, 1], [0, 1]]), np.kron(np.eye(self.axes), [[1, 0]])
        if not self.period:
            return A, H
        season = np.vstack([-np.ones(self.period - 1), np.eye(self.period - 2, self.period - 1)])
        return block_diag(A, season), np.hstack([H, np.eye(1, self.period - 1)])

    @property
    def shocks(self) -> np.ndarray:
        """Which states have process noise. A season's earlier values have none."""
        return np.arange(len(self.model[0])) <= 2 * self.axes

    def loss(self, results: Any) -> Any:
        if self.result == "likelihood":
            return results.sum()
        return ((results[0] if self.result == "smoothed" else results) ** 2).sum()

    def data(self) -> np.ndarray:
        """With NaN at the gaps."""
        rng = np.random.default_rng(0)
        y = rng.normal(size=(self.count, self.steps, self.axes)).cumsum(1)
        return np.where(rng.random((self.count, self.steps, 1)) < 0.9, y, np.nan)


JOBS = [
    Job("likelihood, 2,000 series", "likelihood", 2000, 200, 2),
    Job("its gradient", "likelihood", 2000, 200, 2, gradient=True),
    Job("residuals", "residuals", 2000, 200, 2),
    Job("their gradient", "residuals", 2000, 200, 2, gradient=True),
    Job("smoothed", "smoothed", 2000, 200, 2),
    Job("gradient of the means", "smoothed", 2000, 200, 2, gradient=True),
    Job("likelihood, one series", "likelihood", 1, 20_000, 2),
    Job("smoothed, 16 states", "smoothed", 128, 200, 8),
    Job("likelihood, season of 12", "likelihood", 500, 144, 1, period=12),
    Job("likelihood, season of 168", "likelihood", 4, 500, 1, period=168),
]

# Takes the variances and y. Gives the job's result for each series: the states as their means and variances.
Method = Callable[[Any, Any], Any]


def textbook(job: Job, variances: np.ndarray, y: np.ndarray) -> Any:
    """One series, by Kalman's filter and the smoother of Rauch, Tung and Striebel."""
    (A, H), (q, r) = job.model, variances
    mean, P, likelihood, states = np.zeros(len(A)), START * np.eye(len(A)), 0.0, []
    residuals = np.zeros_like(y)  # and 0 at a gap
    for t, row in enumerate(y):
        if not np.isnan(row[0]):
            S, e = H @ P @ H.T + r * np.eye(len(H)), row - H @ mean
            K, residuals[t] = np.linalg.solve(S, H @ P).T, e / np.diag(S) ** 0.5
            likelihood -= (e @ np.linalg.solve(S, e) + np.linalg.slogdet(2 * np.pi * S)[1]) / 2
            mean, P = mean + K @ e, P - K @ S @ K.T
        states.append((mean, P))
        mean, P = A @ mean, A @ P @ A.T + np.diag(q * job.shocks)
        P = (P + P.T) / 2
    if job.result != "smoothed":
        return residuals if job.result == "residuals" else likelihood
    for t in reversed(range(len(y) - 1)):
        (mean, P), (later_mean, later_P) = states[t : t + 2]
        predicted = A @ P @ A.T + np.diag(q * job.shocks)
        J = np.linalg.solve(predicted, A @ P).T
        states[t] = mean + J @ (later_mean - A @ mean), P + J @ (later_P - predicted) @ J.T
    return np.array([(mean, np.diag(P)) for mean, P in states]).swapaxes(0, 1)


def expected(job: Job, y: np.ndarray) -> Any:
    def results(variances: np.ndarray) -> Any:
        each = np.array([textbook(job, variances, one) for one in y])
        return tuple(each.swapaxes(0, 1)) if job.result == "smoothed" else each

    if not job.gradient:
        return results(VARIANCES)
    return (
        np.array([job.loss(results(VARIANCES + h)) - job.loss(results(VARIANCES - h)) for h in 1e-6 * np.eye(2)]) / 2e-6
    )


# The libraries. Each gives a function of y for a job, or None if it cannot do it.


def in_jax(job: Job, method: Method, dtype: Any = np.float32) -> Callable[[Any], Any]:
    if job.gradient:
        method = jax.grad(lambda variances, y, of=method: job.loss(of(variances, y)))
    return partial(jax.jit(method), jnp.asarray(VARIANCES, dtype))


def with_jmmse(run: Callable[..., Any], job: Job, variances: Any, y: Any) -> Any:
    (A, H), (q, r) = job.model, variances
    model = dict(noise=r, transition=A, process_noise=jmmse.Diagonal(q * job.shocks), mask=~jnp.isnan(y))
    return run(jmmse.Gaussian(np.zeros(len(A)), START), H, y, **model)


def standardised(y: Any, mean: Any, sd: Any) -> Any:
    """0 at a gap, whose NaN reaches no gradient."""
    return jnp.where(jnp.isnan(y), 0, y - mean) / sd


def own(job: Job, dtype: Any = np.float32) -> Any:
    def method(variances: Any, y: Any) -> Any:
        if job.result == "likelihood":
            return with_jmmse(jmmse.kalman_filter, job, variances, y)[1].log_evidence
        found, _ = with_jmmse(
            jmmse.kalman_smoother if job.result == "smoothed" else jmmse.kalman_predict, job, variances, y
        )
        return (found.mean, found.var) if job.result == "smoothed" else standardised(y, found.mean, found.std)

    return in_jax(job, method, dtype)


def dynamax(job: Job) -> Any:
    from dynamax.linear_gaussian_ssm import inference

    def one(variances: Any, y: Any) -> Any:
        (A, H), (q, r), seen = map(jnp.float32, job.model), variances, ~jnp.isnan(y)
        # It takes no gaps, so a missing step is a zero H, whose density is then taken back out.
        identity, weights = jnp.eye(len(A)), seen[..., None] * H
        params = inference.make_lgssm_params(
            jnp.zeros(len(A)), START * identity, A, jnp.diag(q * job.shocks), weights, r * jnp.eye(len(H))
        )
        if job.result == "smoothed":
            states = inference.lgssm_smoother(params, jnp.nan_to_num(y))
            return states.smoothed_means, jnp.diagonal(states.smoothed_covariances, 0, 1, 2)
        if job.result == "residuals":
            states = inference.lgssm_filter(params, jnp.nan_to_num(y))
            means = jnp.concatenate([jnp.zeros((1, len(A))), states.filtered_means[:-1] @ A.T])
            P = jnp.concatenate(
                [START * identity[None], A @ states.filtered_covariances[:-1] @ A.T + jnp.diag(q * job.shocks)]
            )
            return standardised(y, means @ H.T, jnp.sqrt(jnp.diagonal(H @ P @ H.T, 0, 1, 2) + r))
        of_gaps = -(~seen).sum() * jnp.log(2 * math.pi * r) / 2
        return inference.lgssm_filter(params, jnp.nan_to_num(y)).marginal_loglik - of_gaps

    return in_jax(job, jax.vmap(one, (None, 0)))


def cuthbert(job: Job) -> Any:
    from cuthbert import filter, smoother
    from cuthbert.gaussian import kalman

    def one(variances: Any, y: Any) -> Any:
        (A, H), (q, r) = map(jnp.float32, job.model), variances
        identity, zero = jnp.eye(len(A)), jnp.zeros(len(A))

        def dynamics(t: Any) -> Any:
            """Its prior is a step before the first observation, so the first transition adds half of our prior."""
            return jnp.where(t == 0, identity, A), zero, jnp.sqrt(jnp.where(t == 0, START / 2, q)) * identity

        def observation(t: Any) -> Any:
            return H, jnp.zeros(len(H)), jnp.sqrt(r) * jnp.eye(len(H)), y[t]

        method = kalman.build_filter(zero, math.sqrt(START / 2) * identity, dynamics, observation)
        states = filter(method, jnp.arange(len(y)), method.init_prepare())
        if job.result != "smoothed":
            return states.log_normalizing_constant[-1]
        states = smoother(kalman.build_smoother(dynamics), states)
        return states.mean[1:], (states.chol_cov[1:] ** 2).sum(-1)

    return None if job.period or job.result == "residuals" else in_jax(job, jax.vmap(one, (None, 0)))


def simdkalman(job: Job) -> Any:
    from simdkalman import KalmanFilter

    (A, H), (q, r), smooth = job.model, VARIANCES, job.result == "smoothed"
    model = KalmanFilter(A, np.diag(q * job.shocks), H, r * np.eye(len(H)))
    options = dict(smoothed=smooth, states=smooth, covariances=smooth, observations=False, log_likelihood=not smooth)

    def run(y: np.ndarray) -> Any:
        result = model.compute(y, 0, np.zeros(len(A)), START * np.eye(len(A)), **options)
        if smooth:
            return result.smoothed.states.mean, np.diagonal(result.smoothed.states.cov, 0, 2, 3)
        return result.log_likelihood - np.isfinite(y).sum((1, 2)) * math.log(2 * math.pi) / 2  # which it leaves out

    return None if job.gradient or job.result == "residuals" else run


def statsmodels(job: Job) -> Any:
    from statsmodels.tsa.statespace import kalman_smoother, mlemodel

    A, H = job.model

    class Track(mlemodel.MLEModel):
        def __init__(self, y: np.ndarray) -> None:
            super().__init__(
                y, len(A), initialization="known", initial_state=0 * A[0], initial_state_cov=START * np.eye(len(A))
            )
            self["design"], self["transition"], self["selection"] = H, A, np.eye(len(A))

        def update(self, params: Any, **_: Any) -> None:
            self["state_cov"], self["obs_cov"] = np.diag(params[0] * job.shocks), params[1] * np.eye(len(H))

    def smoothed(model: Track) -> Any:
        model.update(VARIANCES)
        result = model.ssm.smooth(kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV)
        return result.smoothed_state.T, np.diagonal(result.smoothed_state_cov)

    def residuals(model: Track) -> np.ndarray:
        model.update(VARIANCES)
        return np.nan_to_num(model.ssm.filter().standardized_forecasts_error.T)

    models: dict[int, list[Track]] = {}  # building them is not timed

    def run(y: np.ndarray) -> Any:
        each = models.get(len(y)) or models.setdefault(len(y), [Track(one) for one in y])
        if job.result == "residuals":
            return np.array([residuals(model) for model in each])
        if job.gradient:
            return sum(model.score(VARIANCES) for model in each)
        if job.result == "smoothed":
            return tuple(map(np.array, zip(*map(smoothed, each), strict=True)))
        return np.array([model.loglike(VARIANCES) for model in each])

    return None if job.gradient and job.result != "likelihood" else run


class Library(NamedTuple):
    build: Callable[[Job], Any]
    convert: Callable[[np.ndarray], Any] = jnp.asarray
    float64: bool = False


LIBRARIES = {
    "jmmse": Library(own),
    "jmmse, float64": Library(partial(own, dtype=np.float64), float64=True),
    "dynamax": Library(dynamax),
    "cuthbert": Library(cuthbert, lambda y: jnp.asarray(y[:FEW])),
    "simdkalman": Library(simdkalman, lambda y: y[:FEW]),
    "statsmodels": Library(statsmodels, lambda y: y[:ONE_BY_ONE]),
}


def nanoseconds(name: str, job: Job, answer: Any) -> float:
    """For each step of each series. It is NaN if the library cannot do the job, and inf if its answer is wrong."""
    library = LIBRARIES[name]
    with jax.enable_x64(library.float64):
        run, y = library.build(job), library.convert(job.data())
        if run is None:
            return math.nan
        got = run(y[:CHECKED]) if job.gradient else jax.tree.map(lambda a: a[:CHECKED], run(y))
        if not disagreement(jax.tree.map(np.asarray, got), answer) <= TOLERANCE:
            return math.inf
        return race([partial(run, y)], seconds=1)[0] / len(y) / job.steps * 1e9


def main() -> None:
    answers = [expected(job, job.data()[:CHECKED]) for job in JOBS]
    print_header("Series: ns for each step of each (and over jmmse's)", "Library", *(job.label for job in JOBS))
    times: dict[str, list[float]] = {}
    for name in LIBRARIES:
        try:
            times[name] = [nanoseconds(name, job, answer) for job, answer in zip(JOBS, answers, strict=True)]
        except ModuleNotFoundError as error:
            print_row(f"{name}: needs {error.name}", *[""] * len(JOBS))
            continue
        print_row(name, *map(cell, times[name], times["jmmse"]))
    views()
    if importlib.util.find_spec("matplotlib"):
        plot(times)
        print("\nThe plot is in series.png.")
    if not np.isfinite([row for name, row in times.items() if "jmmse" in name]).all():
        raise SystemExit("jmmse gave a wrong answer.")


def views() -> None:
    """What the other views of the recursion cost, beside the one that each is built on."""
    job = JOBS[0]
    y, key = jnp.asarray(job.data()), jax.random.key(0)

    def moments(run: Callable[..., Any], y: jax.Array) -> Any:
        found, _ = with_jmmse(run, job, VARIANCES, y)
        return found.mean, found.var

    def paths(count: int, y: jax.Array) -> Any:
        return with_jmmse(partial(jmmse.kalman_sample, key, shape=count), job, VARIANCES, y)[0]

    calls = [
        lambda y: with_jmmse(jmmse.kalman_filter, job, VARIANCES, y)[1].log_evidence,
        partial(paths, 1),
        partial(paths, 9),
    ]
    calls += [
        partial(moments, run) for run in (jmmse.kalman_predict, jmmse.kalman_smoother, jmmse.kalman_leave_one_out)
    ]
    likelihood, one, nine, predicted, smoothed, left_out = race([partial(jax.jit(call), y) for call in calls])
    print_header("Other views of those 2,000 series", "View", "Time")
    print_row("Predicted means and variances", f"{predicted / likelihood:.2f} likelihoods")
    print_row("Left-out readings", f"{left_out / smoothed:.2f} smoothers")
    print_row("One path", f"{one / smoothed:.2f} smoothers")
    print_row("Each further path", f"{(nine - one) / 8 / smoothed:.2f} smoothers")


def cell(ns: float, ours: float) -> str:
    return "" if math.isnan(ns) else "wrong answer" if math.isinf(ns) else f"{ns:,.0f} ({ns / ours:,.1f}x)"


def plot(times: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4.2), layout="constrained")
    ax, width = figure.subplots(), 0.8 / len(times)
    for i, (name, row) in enumerate(times.items()):
        color = {"jmmse": "black", "jmmse, float64": "gray"}.get(name)
        heights = np.where(np.isfinite(row), row, np.nan)
        ax.bar(np.arange(len(JOBS)) - 0.4 + (i + 0.5) * width, heights, width, label=name, color=color, log=True)
    ax.set_xticks(range(len(JOBS)), [job.label.replace(", ", ",\n").replace(" of the", "\nof the") for job in JOBS])
    ax.set(ylabel="ns for each step of each series (lower is better)", ylim=(1, None), axisbelow=True)
    ax.set_title(f"Series with gaps, of 4 states unless named, JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    ax.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig("series.png", dpi=120)


if __name__ == "__main__":
    main()
