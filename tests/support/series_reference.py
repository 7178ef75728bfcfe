"""Random series, and answers to them that owe nothing to jmmse."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from reference import dagger, draw, narrow, random_cov

import jmmse


class Series(NamedTuple):
    """One series, with every argument given for each step. `flat` lists the coordinates that P leaves out."""

    mean: Any
    P: Any
    H: Any
    y: Any
    R: Any
    A: Any
    Q: Any
    drift: Any
    seen: Any
    flat: tuple = ()

    @property
    def numbers(self):
        return {name: a for name, a in self._asdict().items() if name not in ("seen", "flat")}

    def narrow(self, real):
        return self._replace(**narrow(self.numbers, real))

    def run(self, function, **options):
        P = jnp.asarray(self.P).at[..., self.flat, self.flat].set(np.inf) if self.flat else self.P
        model = dict(noise=self.R, transition=self.A, process_noise=self.Q, drift=self.drift, mask=self.seen)
        return function(jmmse.Gaussian(self.mean, P), self.H, self.y, **model | options)

    def until(self, t):
        return self._replace(seen=self.seen & (np.arange(len(self.y)) <= t)[:, None])

    def _maps(self):
        """All states are their mean plus this map of the first and of each shock."""
        steps, n = len(self.y), len(self.mean)
        maps, means = [jnp.eye(n, n * steps)], [jnp.asarray(self.mean)]
        for t in range(steps - 1):
            maps.append(self.A[t] @ maps[-1] + jnp.eye(n, n * steps, n * (t + 1)))
            means.append(self.A[t] @ means[-1] + self.drift[t])
        return jnp.concatenate(maps), jnp.concatenate(means)

    def joint_prior(self):
        M, mean = self._maps()
        return mean, M @ block_diag(self.P, *self.Q[:-1]) @ dagger(M)

    def smoothed(self):
        """Means, covariances, log evidence and χ², from the joint Gaussian of all states. JAX can differentiate it."""
        steps, n = len(self.y), len(self.mean)
        (M, mean), rows = self._maps(), np.flatnonzero(self.seen)
        is_flat = np.isin(np.arange(n), self.flat)
        P = jnp.where(is_flat | is_flat[:, None], np.eye(n), self.P)
        C, X = M @ block_diag(P, *self.Q[:-1]) @ dagger(M), M[:, :n][:, is_flat]
        H, R = block_diag(*self.H)[rows], block_diag(*self.R)[rows][:, rows]
        S, e = H @ C @ dagger(H) + R, self.y.ravel()[rows] - H @ mean
        S = (S + dagger(S)) / 2
        W, K = jnp.linalg.inv(S), dagger(jnp.linalg.solve(S, H @ (C + dagger(C)) / 2))
        N = dagger(H @ X) @ W @ H @ X
        beta, left = jnp.linalg.solve(N, dagger(H @ X) @ W @ e), X - K @ H @ X
        cov = C - K @ S @ dagger(K) + left @ jnp.linalg.solve(N, dagger(left))
        cov = jnp.einsum("titj->tij", (cov + dagger(cov)).reshape(steps, n, steps, n)) / 2
        residual = e - H @ X @ beta
        chi2, power = (residual.conj() @ W @ residual).real, 1 if jnp.iscomplexobj(e) else 0.5
        log_det = jnp.linalg.slogdet(S)[1] + jnp.linalg.slogdet(N)[1]
        evidence = -power * (chi2 + log_det + (len(rows) - len(self.flat)) * np.log(np.pi / power))
        return (mean + K @ e + left @ beta).reshape(steps, n), cov, evidence, chi2


def random_series(rng, steps, n, m, complex_=False, flat=()):
    def normal(*shape):
        return draw(rng, *shape, complex_=complex_)

    P, R, Q = (random_cov(rng, *shape, complex_=complex_) for shape in [(n,), (steps, m), (steps, n)])
    seen = (rng.random((steps, m)) < 0.7) | (np.arange(steps) < len(flat))[:, None]
    A = normal(steps, n, n) * 0.7 / np.sqrt(n)
    return Series(normal(n), P, normal(steps, m, n), normal(steps, m), R, A, Q, normal(steps, n), seen, flat)


def stacked(series):
    """A batch of them, with the flat coordinates of the first."""
    return series[0]._replace(**{k: np.stack([getattr(s, k) for s in series]) for k in series[0]._fields[:-1]})


def precise(mean, variances, H, y, r, A, F, seen):
    """The textbook's filter and smoother in 300 digits: means and variances of each, and the log evidence.

    The prior is diagonal, and may be flat. H is given for each step, r are variances, and the process noise is F Fᵀ.
    """
    import mpmath  # here, since bench/gpu.sh does without it

    with mpmath.workdps(300):
        exact, huge = np.vectorize(lambda a: mpmath.mpf(a * 1), [object]), mpmath.mpf(10) ** 90
        flat = np.isinf(np.asarray(variances, float))
        x, H, y, r, A, F = (exact(np.asarray(a, object)) for a in (mean, H, y, r, A, F))
        P = np.diag(np.where(flat, huge, exact(np.asarray(variances, object))))
        evidence, history = flat.sum() * mpmath.log(2 * mpmath.pi * huge) / 2, []
        for t in range(len(y)):
            rows = []
            for i in np.flatnonzero(seen[t]):
                h = H[t, i]
                s, e = h @ P @ h + r[i], y[t, i] - h @ x
                if s > 1e-150:
                    K = P @ h / s
                    x, P = x + K * e, P - np.outer(K, K) * s
                    evidence -= (e * e / s + mpmath.log(2 * mpmath.pi * s)) / 2
                    rows.append((h, K, s, e))
            history.append((x, P, rows))
            x, P = A @ x, A @ P @ A.T + F @ F.T
        slope, N, smoothed = x * 0, P * 0, []
        for x, P, rows in reversed(history):
            slope, N = A.T @ slope, A.T @ N @ A
            smoothed.append((x + P @ slope, np.diag(P - P @ N @ P)))
            for h, K, s, e in reversed(rows):
                back = np.eye(len(x), dtype=int) - np.outer(h, K)
                slope, N = h * (e / s) + back @ slope, np.outer(h, h) / s + back @ N @ back.T
        filtered = [(x, np.diag(P)) for x, P, _ in history]

        def rounded(states):
            mean, var = np.array(states).astype(float).swapaxes(0, 1)
            return mean, np.where(var > 1e55, np.inf, np.where(var < 1e-60, 0, var))

        return rounded(filtered), rounded(smoothed[::-1]), float(evidence)


def hard_series(rng, steps=20):
    """The arguments of `precise` for three states and two rows: a model that people fit, made hard in several ways."""
    angle, dt, phi = rng.uniform(0.1, 3), 10 ** rng.uniform(-2, 1), rng.uniform(-0.99, 0.99)
    cos, sin, years = np.cos(angle), np.sin(angle), 10 ** rng.uniform(0, 5) + np.arange(steps) * dt
    A, H = [
        ([[1, dt, dt**2 / 2], [0, 1, dt], [0, 0, 1]], [[1, 0, 0], [0, 0, 1]]),
        ([[1, 0, 0], [0, -1, -1], [0, 1, 0]], [[1, 1, 0], [1, 1, 0]]),
        ([[1, 0, 0], [0, cos, sin], [0, -sin, cos]], [[1, 1, 0], [0.3, 0, 0]]),
        ([[1, 1, 0], [0, phi, 1], [0, 0, 0]], [[1, 1, 0], [0, 0.7, 0.1]]),
        (np.eye(3), np.stack([years**0, years, np.sin(years)], -1)[:, None] * [[1], [1.7]]),
        (rng.normal(size=(3, 3)) / 2, rng.normal(size=(2, 3))),
    ][rng.integers(6)]
    A, H = np.array(A, float), np.broadcast_to(H, (steps, 2, 3)).astype(float)

    def sometimes(share, value, otherwise):
        return value if rng.random() < share else otherwise

    F = sometimes(0.3, np.outer(rng.normal(size=3), [1, 0, 0]), np.diag(rng.random(3) * (rng.random(3) < 0.7)))
    F = F * 10 ** rng.uniform(-4, 2)
    r = 10 ** rng.uniform(-8, 2) * 10 ** rng.uniform(-1, 1, 2) * sometimes(0.2, [0, 1], 1)
    variances = np.array([sometimes(0.3, np.inf, sometimes(0.1, 0, 10 ** (28 * rng.random() ** 2))) for _ in range(3)])
    variances = sometimes(0.5, np.full(3, variances[0]), variances)
    mean = np.array([sometimes(0.4, 10 ** rng.uniform(0, 6), 0), 0, 0])
    x, y = mean + rng.normal(size=3) * (variances > 0), np.zeros((steps, 2))
    for t in range(steps):
        y[t], x = H[t] @ x + np.sqrt(r) * rng.normal(size=2), A @ x + F @ rng.normal(size=3)
    units = sometimes(0.3, 2 ** np.round(rng.uniform(-13, 13, 3)), np.ones(3))  # which round nothing
    seen = rng.random((steps, 2)) < [rng.uniform(0.5, 1), sometimes(0.5, 0, 0.8)]
    scaled = A * (units[:, None] / units), F * units[:, None]
    return mean * units, variances * units**2, H / units, y, r, *scaled, seen


TREND, LEVEL = np.float32([[1, 1], [0, 1]]), np.float32([[1, 0]])
FLAT = jmmse.Gaussian(np.float32([0, 0]), np.inf)


def constant_state(prior, H, y, noise, implementation):
    """The last mean and sd of a state that never moves, in float32, and which series are OK."""
    model = dict(transition=np.eye(H.shape[-1], dtype=np.float32), process_noise=0.0, implementation=implementation)
    states, info = jmmse.kalman_filter(prior, np.float32(H), np.float32(y), noise=noise, check=False, **model)
    return np.asarray(states.mean[..., -1, :]), np.asarray(states.std[..., -1, :]), np.asarray(info.ok)
