"""Whole jobs, each beside the best code that we could write by hand for that job alone, with no checks."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
from harness import disagreement, print_header, print_row, race
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

import jmmse
from jmmse import Gaussian

LOG_TAU = math.log(math.tau)
rng = np.random.default_rng(0)


class Job(NamedTuple):
    """Two functions of the same arguments, which give the same tuple of arrays."""

    with_jmmse: Callable[..., Any]
    by_hand: Callable[..., Any]
    args: tuple[Any, ...]

    def gradient(self, *moving: int) -> "Job":
        def of(function: Callable[..., Any]) -> Callable[..., Any]:
            return jax.grad(lambda *args: sum((a**2).mean() for a in function(*args)), moving)

        return Job(of(self.with_jmmse), of(self.by_hand), self.args)


def posterior(*args: Any, **options: Any) -> Any:
    return jmmse.posterior(*args, **options, implementation=harness.IMPLEMENTATION)


def whitener(S: Array) -> tuple[Array, Array]:
    """W with W S Wᴴ = I, and log det S."""
    G = jnp.linalg.cholesky(S)
    W = solve_triangular(G, jnp.broadcast_to(jnp.eye(S.shape[-1], dtype=S.dtype), S.shape), lower=True)
    return W, 2 * jnp.log(jnp.diagonal(G, 0, -2, -1).real).sum(-1)


def regression(series: int, n: int, m: int) -> Job:
    def with_jmmse(H: Array, prior: Array, noise: Array, y: Array) -> Any:
        post, info = posterior(Gaussian(jnp.zeros(n), prior), H, y, noise=noise)
        return post.mean, info.log_evidence

    def by_hand(H: Array, prior: Array, noise: Array, y: Array) -> Any:
        W, log_det = whitener(prior / noise * H.T @ H + jnp.eye(n))
        t = y @ (H @ W.T) * jnp.sqrt(prior) / noise
        chi2 = (y**2).sum(-1) / noise - (t**2).sum(-1)
        return t @ W * jnp.sqrt(prior), -(chi2 + log_det + m * (jnp.log(noise) + LOG_TAU)) / 2

    H = rng.normal(size=(m, n))
    return Job(with_jmmse, by_hand, (H, 2.0, 1.0, rng.normal(size=(series, n)) @ H.T + rng.normal(size=(series, m))))


def noise_levels(series: int, n: int, m: int) -> Job:
    def with_jmmse(H: Array, levels: Array, y: Array) -> Any:
        post, _ = posterior(Gaussian(jnp.zeros(n), 1.0), H, y, noise=jmmse.Isotropic(levels))
        return post.mean, post.std

    def by_hand(H: Array, levels: Array, y: Array) -> Any:
        U, s, Vt = jnp.linalg.svd(H, full_matrices=False)
        totals = s**2 + levels[:, None]
        return (y @ U * s / totals) @ Vt, jnp.sqrt((levels[:, None] / totals) @ Vt**2)

    return Job(
        with_jmmse, by_hand, (rng.normal(size=(m, n)), rng.uniform(0.3, 3, series), rng.normal(size=(series, m)))
    )


def gaps(series: int, m: int) -> Job:
    """A trend in calendar years and a season. By hand, the columns are made orthonormal first."""

    def with_jmmse(H: Array, y: Array, mask: Array) -> Any:
        post, _ = posterior(Gaussian(jnp.zeros(4), jnp.inf), H, y, noise=1.0, mask=mask)
        return post.mean[:, 1], post.std[:, 1]

    def by_hand(H: Array, y: Array, mask: Array) -> Any:
        Q, R = jnp.linalg.qr(H - H.mean(0) * (jnp.arange(4) > 0))
        W, _ = whitener(jnp.einsum("sm,mij->sij", mask.astype(Q.dtype), Q[..., None] * Q[:, None]))
        slope = W @ solve_triangular(R, jnp.eye(4))[1]
        return jnp.einsum("si,sij,sj->s", slope, W, jnp.where(mask, y, 0) @ Q), jnp.linalg.norm(slope, axis=-1)

    years = 2001 + np.arange(m) / 12
    H = np.stack([years**0, years, np.cos(math.tau * years), np.sin(math.tau * years)], -1)
    return Job(with_jmmse, by_hand, (H, rng.normal(size=(series, m)), rng.random((series, m)) < 0.75))


def subcarriers(frames: int, n: int, paths: int, spacing: int) -> Job:
    def with_jmmse(P: Array, y: Array) -> Any:
        return (posterior(Gaussian(jnp.zeros(n), P), jnp.eye(n)[::spacing], y, noise=0.02)[0].mean,)

    def by_hand(P: Array, y: Array) -> Any:
        W, _ = whitener(P[::spacing, ::spacing] + 0.02 * jnp.eye(n // spacing))
        return (y @ (P[:, ::spacing] @ jnp.conj(W.T) @ W).T,)

    steering = np.exp(1j * math.tau * np.outer(np.arange(n) / n, rng.uniform(0, paths, paths))) / paths**0.5
    gains, noise = (rng.normal(size=(frames, k, 2)) @ [1, 1j] for k in (paths, n // spacing))
    return Job(with_jmmse, by_hand, (steering @ steering.conj().T, gains @ steering[::spacing].T + 0.1 * noise))


def denoising(patches: int, n: int, components: int) -> Job:
    def with_jmmse(means: Array, P: Array, y: Array) -> Any:
        prior = jmmse.Mixture(jnp.zeros(components), Gaussian(means, P))
        return (posterior(prior, jnp.eye(n), y, noise=0.1)[0].mean,)

    def by_hand(means: Array, P: Array, y: Array) -> Any:
        W, log_det = whitener(P + 0.1 * jnp.eye(n))
        t = jnp.einsum("kij,kpj->kpi", W, y - means[:, None])
        weights = jax.nn.softmax(-((t**2).sum(-1) + log_det[:, None]) / 2, 0)
        return (y - 0.1 * jnp.einsum("kpi,kij->pj", weights[..., None] * t, W),)

    P = harness.covariances(jax.random.key(0), components, n, jnp.float32)
    return Job(with_jmmse, by_hand, (0.2 * rng.normal(size=(components, n)), P, 0.6 * rng.normal(size=(patches, n))))


def autoregressive(m: int) -> Any:
    return 0.6 ** abs(np.arange(m)[:, None] - np.arange(m))


def correlated_noise(series: int, n: int, m: int) -> Job:
    def with_jmmse(H: Array, R: Array, y: Array) -> Any:
        return (posterior(Gaussian(jnp.zeros(n), 1.0), H, y, noise=R)[0].mean,)

    def by_hand(H: Array, R: Array, y: Array) -> Any:
        W, _ = whitener(H @ H.T + R)
        return (y @ (W.T @ (W @ H)),)

    return Job(with_jmmse, by_hand, (rng.normal(size=(m, n)), autoregressive(m), rng.normal(size=(series, m))))


def sum_to_one(pixels: int, n: int, m: int) -> Job:
    """The first row is exact."""
    noise = np.minimum(np.arange(m), 1.0)

    def with_jmmse(H: Array, y: Array) -> Any:
        return (posterior(Gaussian(jnp.zeros(n), 1.0), H, y, noise=jmmse.Diagonal(noise))[0].mean,)

    def by_hand(H: Array, y: Array) -> Any:
        W, _ = whitener(H @ H.T + np.diag(noise))
        return (y @ (W.T @ (W @ H)),)

    H, y = rng.normal(size=(m, n)), rng.normal(size=(pixels, m))
    H[0] = y[:, 0] = 1
    return Job(with_jmmse, by_hand, (H, y))


def imputation(fields: int, given: int, asked: int) -> Job:
    def with_jmmse(P: Array, y: Array) -> Any:
        joint = Gaussian(jnp.zeros(given + asked), P)
        return (jmmse.condition(joint, range(given), y, implementation=harness.IMPLEMENTATION)[0].mean,)

    def by_hand(P: Array, y: Array) -> Any:
        W, _ = whitener(P[:given, :given])
        return (y @ (W.T @ (W @ P[:given, given:])),)

    return Job(with_jmmse, by_hand, (autoregressive(given + asked), rng.normal(size=(fields, given))))


def scoring(points: int, n: int) -> Job:
    def with_jmmse(P: Array, x: Array) -> Any:
        return (Gaussian(jnp.zeros(n), P).log_prob(x, implementation=harness.IMPLEMENTATION),)

    def by_hand(P: Array, x: Array) -> Any:
        W, log_det = whitener(P)
        return (-(((x @ W.T) ** 2).sum(-1) + log_det + n * LOG_TAU) / 2,)

    return Job(with_jmmse, by_hand, (autoregressive(n), rng.normal(size=(points, n))))


def applied_estimator(models: tuple[int, ...], data: int, n: int, m: int) -> Job:
    """Both sides have the gain already."""
    est = jmmse.estimator(Gaussian(np.zeros(n), 1.0), rng.normal(size=(*models, m, n)), noise=1.0)

    def by_hand(_: Any, K: Array, y: Array) -> Any:
        return (jnp.einsum("...ij,...j->...i", K, y) if models else y @ K.T,)

    return Job(lambda est, _, y: (est(y),), by_hand, (est, est.gain, rng.normal(size=(data, m))))


def last_layer(tasks: int, n: int, shots: int, outputs: int) -> Job:
    def with_jmmse(L: Array, features: Array, y: Array) -> Any:
        post, info = posterior(Gaussian(jnp.zeros(n), jmmse.Factor(L)), features[:, None], y, noise=0.5)
        return post.mean, info.log_evidence

    def by_hand(L: Array, features: Array, y: Array) -> Any:
        A = features @ L
        W, log_det = whitener(A @ A.mT + 0.5 * jnp.eye(shots))
        t = y @ W.mT
        return t @ W @ A @ L.T, -((t**2).sum(-1) + log_det[:, None] + shots * LOG_TAU) / 2

    L = jnp.linalg.cholesky(harness.covariances(jax.random.key(0), 1, n, jnp.float32)[0])
    features, y = rng.normal(size=(tasks, shots, n)) / 3, rng.normal(size=(tasks, outputs, shots))
    return Job(with_jmmse, by_hand, (L, features, y))


def online(learners: int, n: int, steps: int) -> Job:
    """By hand, the covariance is updated and not its factor, which is cheaper and less accurate."""

    def with_jmmse(rows: Array, y: Array) -> Any:
        def update(belief: Gaussian, data: Any) -> Any:
            return posterior(belief, *data, noise=1.0)[0], None

        belief, _ = lax.scan(update, Gaussian(jnp.zeros(n), 1.0).expand((learners,)), (rows, y))
        return belief.mean, belief.std

    def by_hand(rows: Array, y: Array) -> Any:
        def update(belief: Any, data: Any) -> Any:
            (mean, P), (row, y) = belief, data
            cross = (P * row).sum(-1)
            gain = cross / (1 + (cross * row[:, 0]).sum(-1, keepdims=True))
            innovation = y - (mean * row[:, 0]).sum(-1, keepdims=True)
            return (mean + gain * innovation, P - gain[:, None] * cross[..., None]), None

        start = jnp.zeros((learners, n)), jnp.broadcast_to(jnp.eye(n), (learners, n, n))
        (mean, P), _ = lax.scan(update, start, (rows, y))
        return mean, jnp.sqrt(jnp.diagonal(P, 0, 1, 2))

    return Job(with_jmmse, by_hand, (rng.normal(size=(steps, learners, 1, n)), rng.normal(size=(steps, learners, 1))))


def bands(curves: int, n: int, points: int) -> Job:
    """Both start from the same posteriors."""

    def with_jmmse(post: Gaussian, H: Array) -> Any:
        curve = post.affine(H, noise=0.2)
        return curve.mean, curve.std

    def by_hand(post: Gaussian, H: Array) -> Any:
        return post.mean @ H.T, jnp.sqrt(jnp.einsum("cij,pij->cp", post.cov, H[..., None] * H[:, None]) + 0.2)

    post, _ = posterior(Gaussian(np.zeros(n), 1.0), rng.normal(size=(curves, 9, n)), np.ones(9), noise=1.0)
    return Job(with_jmmse, by_hand, (post, rng.normal(size=(points, n))))


def kriging(given: int, asked: int) -> Job:
    def with_jmmse(P: Array, y: Array) -> Any:
        joint = Gaussian(jnp.zeros(given + asked), P)
        rest, _ = jmmse.condition(joint, range(given), y, noise=0.1, implementation=harness.IMPLEMENTATION)
        return rest.mean, rest.factor

    def by_hand(P: Array, y: Array) -> Any:
        G = jnp.linalg.cholesky(P + jnp.diag(0.1 * (jnp.arange(given + asked) < given)))
        return G[given:, :given] @ solve_triangular(G[:given, :given], y, lower=True), G[given:, given:]

    sites = rng.random((given + asked, 2))
    return Job(
        with_jmmse, by_hand, (np.exp(-10 * np.linalg.norm(sites[:, None] - sites, axis=-1)), rng.normal(size=given))
    )


def predictions(tasks: int, n: int, shots: int, queries: int, common: float = 0.0) -> Job:
    """The features of a task share a part that is `common` times the rest."""

    def with_jmmse(support: Array, query: Array, y: Array) -> Any:
        predicted = posterior(Gaussian(jnp.zeros(n), 1.0), support, y, noise=0.2)[0].affine(query, noise=0.2)
        return predicted.mean, predicted.var

    def by_hand(support: Array, query: Array, y: Array) -> Any:
        W, _ = whitener(support @ support.mT + 0.2 * jnp.eye(shots))
        cross = query @ support.mT @ W.mT
        return (cross @ (W @ y[..., None]))[..., 0], (query**2).sum(-1) - (cross**2).sum(-1) + 0.2

    shared = common * rng.normal(size=(tasks, 1, n))
    support, query = ((shared + rng.normal(size=(tasks, rows, n))) / n**0.5 for rows in (shots, queries))
    return Job(with_jmmse, by_hand, (support, query, rng.normal(size=(tasks, shots))))


def nearest_neighbours(sites: int, k: int) -> Job:
    """Each site of a Gaussian process given k others, with a variance, a range and a nugget to learn."""

    def with_jmmse(parameters: Array, distances: Array, values: Array) -> Any:
        variance, reach, nugget = parameters
        joint = Gaussian(jnp.zeros(k + 1), variance * jnp.exp(-distances / reach))
        site, _ = jmmse.condition(joint, range(k), values, noise=nugget)
        return site.mean[:, 0], site.var[:, 0]

    def by_hand(parameters: Array, distances: Array, values: Array) -> Any:
        variance, reach, nugget = parameters
        G = jnp.linalg.cholesky(variance * jnp.exp(-distances / reach) + nugget * jnp.eye(k + 1))
        white = solve_triangular(G[:, :k, :k], values[..., None], lower=True)[..., 0]
        return (G[:, k, :k] * white).sum(-1), G[:, k, k] ** 2 - nugget

    places = rng.random((sites, k + 1, 2))
    distances = np.linalg.norm(places[:, :, None] - places[:, None], axis=-1)
    return Job(with_jmmse, by_hand, (np.array([1.0, 0.4, 0.1]), distances, rng.normal(size=(sites, k))))


def ridge(targets: int, n: int, m: int, cross_validated: bool) -> Job:
    """A strength for each target, or each target's leave-one-out error at 12 strengths."""
    strengths = jnp.geomspace(1.0, 300.0, 12)[:, None] if cross_validated else jnp.geomspace(0.3, 300.0, targets)

    def with_jmmse(X: Array, y: Array) -> Any:
        prior = Gaussian(jnp.zeros(n), jmmse.Isotropic(1 / strengths))
        if cross_validated:
            return (((y - jmmse.leave_one_out(prior, X, y, noise=1.0)[0].mean) ** 2).mean(-1),)
        return (posterior(prior, X, y, noise=1.0)[0].mean,)

    def by_hand(X: Array, y: Array) -> Any:
        left, values, right = jnp.linalg.svd(X, full_matrices=False)
        gains = values / (values**2 + strengths[..., None])
        if not cross_validated:
            return (y @ left * gains @ right,)
        residual, leverage = y - y @ left * (gains * values) @ left.T, gains * values @ (left**2).T
        return (((residual / (1 - leverage)) ** 2).mean(-1),)

    return Job(with_jmmse, by_hand, (rng.normal(size=(m, n)) / n**0.5, rng.normal(size=(targets, m))))


def ridge_with_intercept(targets: int, n: int, m: int) -> Job:
    """A strength for each target. By hand, X and y are centred."""
    strengths = jnp.geomspace(0.3, 300.0, targets)[:, None]

    def with_jmmse(X: Array, y: Array) -> Any:
        variances = jnp.r_[jnp.ones(n), jnp.inf] / strengths
        prior = Gaussian(jnp.zeros(n + 1), jmmse.Diagonal(variances))
        return (posterior(prior, jnp.c_[X, jnp.ones(m)], y, noise=1.0)[0].mean,)

    def by_hand(X: Array, y: Array) -> Any:
        left, values, right = jnp.linalg.svd(X - X.mean(0), full_matrices=False)
        slopes = (y - y.mean(1, keepdims=True)) @ left * (values / (values**2 + strengths)) @ right
        return (jnp.c_[slopes, y.mean(1) - slopes @ X.mean(0)],)

    return Job(with_jmmse, by_hand, ((1 + rng.normal(size=(m, n))) / n**0.5, 3 + rng.normal(size=(targets, m))))


def gated_tracks(tracks: int, steps: int) -> Job:
    """An extended Kalman filter for positions and velocities in a plane, from ranges to two beacons."""
    A, beacons = jnp.eye(4) + jnp.eye(4, k=2), jnp.array([[-40.0, -30.0], [40.0, -30.0]])

    def linearised(mean: Array, y: Array) -> tuple[Array, Array]:
        offsets = mean[:, None, :2] - beacons
        ranges = jnp.linalg.norm(offsets, axis=-1)
        return jnp.pad(offsets / ranges[..., None], [(0, 0), (0, 0), (0, 2)]), y - ranges

    def with_jmmse(y: Array) -> Any:
        def step(belief: Gaussian, y: Array) -> Any:
            belief = belief.affine(A, noise=0.01)
            H, innovation = linearised(belief.mean, y)
            expected = belief.affine(H, noise=1.0)
            is_plausible = innovation**2 < 16 * expected.var
            return posterior(belief, H, expected.mean + innovation, noise=1.0, mask=is_plausible)[0], None

        last, _ = lax.scan(step, Gaussian(jnp.zeros(4), 0.1).expand((tracks,)), y)
        return last.mean.mean(0), last.var.mean(0)

    def by_hand(y: Array) -> Any:
        def step(belief: tuple[Array, Array], y: Array) -> Any:
            mean, P = belief[0] @ A.T, A @ belief[1] @ A.T + 0.01 * jnp.eye(4)
            H, innovation = linearised(mean, y)
            H *= (innovation**2 < 16 * ((H @ P * H).sum(-1) + 1))[..., None]
            cross = H @ P
            S = cross @ H.mT + jnp.eye(2)
            adjugate = jnp.trace(S, 0, 1, 2)[:, None, None] * jnp.eye(2) - S
            gain = cross.mT @ adjugate / (S[:, :1, :1] * S[:, 1:, 1:] - S[:, :1, 1:] ** 2)
            return (mean + (gain * innovation[:, None]).sum(-1), P - gain @ cross), None

        (mean, P), _ = lax.scan(step, (jnp.zeros((tracks, 4)), jnp.tile(0.1 * jnp.eye(4), (tracks, 1, 1))), y)
        return mean.mean(0), jnp.diagonal(P, 0, 1, 2).mean(0)

    outliers = 30 * (rng.random((steps, tracks, 2)) < 0.03)
    return Job(with_jmmse, by_hand, (52 + 0.5 * rng.normal(size=(steps, tracks, 2)) + outliers,))


def run(title: str, jobs: dict[str, Callable[[], Job]]) -> None:
    print_header(title, "Job", "jmmse, ms", "By hand, ms", "Ratio", "First call, s", "By hand, s")
    for label, make in jobs.items():
        *functions, args = make()
        args = jax.tree.map(jnp.asarray, args)
        calls, first_calls, results = [partial(jax.jit(function), *args) for function in functions], [], []
        for call in calls:
            start = time.perf_counter()
            results.append(jax.block_until_ready(call()))
            first_calls.append(f"{time.perf_counter() - start:.1f}")
        if not (error := disagreement(*results)) < 5e-3:
            raise SystemExit(f"{label}: the two answers differ by {error:.1e}")
        ours, theirs = race(calls)
        print_row(label, f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}", f"{theirs / ours:.2g}x", *first_calls)


def one_model() -> None:
    jobs: dict[str, Callable[[], Job]] = {
        "Trend and season in calendar years, with gaps: 40,000 series of 180": lambda: gaps(40_000, 180),
        "A line through 8 points, a million series": lambda: regression(10**6, 2, 8),
        "16 regressors, 250 scans, 40,000 voxels": lambda: regression(40_000, 16, 250),
        "Its gradient in H and both variances": lambda: regression(40_000, 16, 250).gradient(0, 1, 2),
        "The same, with a noise level for each voxel": lambda: noise_levels(40_000, 16, 250),
        "Its means alone, under correlated noise": lambda: correlated_noise(40_000, 16, 250),
        "Five shares that sum to one, from 50 bands in 50,000 pixels": lambda: sum_to_one(50_000, 5, 50),
        "10 missing bands from 30, in 100,000 pixels": lambda: imputation(100_000, 30, 10),
        "The density of 100,000 points in 24 dimensions": lambda: scoring(100_000, 24),
        "An estimator applied to 100,000 sets of 48 rows": lambda: applied_estimator((), 100_000, 12, 48),
        "10,000 such estimators, each applied once": lambda: applied_estimator((10_000,), 10_000, 12, 48),
        "OFDM: 192 subcarriers from 48 pilots, 10,000 frames": lambda: subcarriers(10_000, 192, 12, 4),
        "4,000 patches of 49 pixels, a mixture of 16": lambda: denoising(4000, 49, 16),
    }
    run("One H and many data", jobs)


def few_rows() -> None:
    jobs: dict[str, Callable[[], Job]] = {
        "Last layer: 300 tasks, 96 features, 8 shots, 3 outputs": lambda: last_layer(300, 96, 8, 3),
        "Its gradient in the features and the prior": lambda: last_layer(300, 96, 8, 3).gradient(0, 1),
        "That gradient with 24 features and 16 shots": lambda: last_layer(300, 24, 16, 3).gradient(0, 1),
        "600 learners of 48 unknowns, 25 rows one by one": lambda: online(600, 48, 25),
        "Bands at 200 points on 3,000 curves": lambda: bands(3000, 4, 200),
        "Bands at a million points on one curve": lambda: bands(1, 4, 10**6),
        "Kriging from 1,500 sites to 1,000": lambda: kriging(1500, 1000),
    }
    run("Few observations, many predictions, and one large problem", jobs)


def pipelines() -> None:
    jobs: dict[str, Callable[[], Job]] = {
        "Gradient of a last layer's predictions: 200 features": lambda: predictions(300, 200, 10, 15).gradient(0, 1),
        "The same with 40 features": lambda: predictions(600, 40, 10, 15).gradient(0, 1),
        "200 features with correlation 0.996": lambda: predictions(300, 200, 10, 15, common=15).gradient(0, 1),
        "Gradient of a Gaussian process by neighbours": lambda: nearest_neighbours(8000, 20).gradient(0),
        "Leave-one-out ridge: 900 features, 250 rows, 1,200 targets": lambda: ridge(1200, 900, 250, True),
        "The same with 40 features and 4,000 targets": lambda: ridge(4000, 40, 250, True),
        "Ridge with a strength for each of 2,500 targets, 700 features": lambda: ridge(2500, 700, 250, False),
        "The same with a flat intercept": lambda: ridge_with_intercept(2500, 700, 250),
        "An extended Kalman filter that gates outliers: 5,000 tracks": lambda: gated_tracks(5000, 40),
    }
    run("Training, tuning and filtering through the solve", jobs)


def from_numpy() -> None:
    """No jit: float64 NumPy arrays in, and NumPy arrays out."""
    from sklearn.linear_model import Ridge

    print_header("Eager calls on NumPy arrays", "Job", "jmmse, ms", "NumPy's formula, ms", "scikit-learn's Ridge, ms")
    for series, n, m in (10**6, 2, 8), (40_000, 16, 250):
        H, y = rng.normal(size=(m, n)), rng.normal(size=(series, m))
        calls = [
            lambda H=H, y=y, n=n: np.asarray(posterior(Gaussian(np.zeros(n), 1.0), H, y, noise=1.0)[0].mean),
            lambda H=H, y=y, n=n: y @ np.linalg.solve(H.T @ H + np.eye(n), H.T).T,
            lambda H=H, y=y: Ridge(1.0, fit_intercept=False, copy_X=False).fit(H, y.T).coef_,
        ]
        if not max(disagreement(call(), calls[1]()) for call in calls) < 1e-4:
            raise SystemExit("The three ridge regressions differ")
        print_row(f"{series:,} series, n = {n}, m = {m}", *(f"{seconds * 1e3:.3g}" for seconds in race(calls)))
