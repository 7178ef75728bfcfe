"""Kinds of problem on which textbook formulas lose their digits. bench/accuracy.py tabulates them.

All have the same shape, so that they share one compilation: rows beyond a regime's own are missing.
"""

import numpy as np
from reference import Model, draw, narrow, random_cov

N, M = 4, 8


def _observed(rng, P, H, r, theta=None):
    size, m, _ = H.shape
    theta = draw(rng, size, N) if theta is None else theta
    r = np.zeros((size, m)) + r
    y = (H @ theta[..., None])[..., 0] + np.sqrt(r) * draw(rng, size, m)
    rows = [(0, 0), (0, M - m)]
    H, y, r = np.pad(H, [*rows, (0, 0)]), np.pad(y, rows), np.pad(r, rows, constant_values=np.inf)
    return Model(np.zeros((size, N)), np.broadcast_to(P, (size, N, N)), H, y, r)


def _random(variance=1.0, rows=M, r=1.0):
    return lambda rng, size: _observed(rng, variance * random_cov(rng, size, N), draw(rng, size, rows, N), r)


def _collinear_rows(rng, size):
    H = draw(rng, size, 1, N) + 1e-3 * draw(rng, size, 3, N)
    return _observed(rng, np.eye(N), H, 1e-8)


def _cubic(rng, size):
    return _observed(rng, 1e6 * np.eye(N), rng.uniform(2, 4, (size, M, 1)) ** np.arange(N), 1e-2)


def _calendar(rng, size):
    year = rng.uniform(1990, 2020, (size, M))
    H = np.stack([year**0, year, np.cos(2 * np.pi * year), np.sin(2 * np.pi * year)], -1)
    return _observed(rng, 1e8 * np.eye(N), H, 1.0, draw(rng, size, 1) * [-100, 0.05, 1, 1])


def _mixed_units(rng, size):
    unit = 10 ** rng.uniform(-6, 6, (size, N))
    H, theta = draw(rng, size, M, N) * unit[:, None], draw(rng, size, N) / np.maximum(unit, 1)
    return _observed(rng, random_cov(rng, size, N), H, 1.0, theta)


def _singular(rng, size):
    F = rng.integers(1, 30, (size, N, 2)) * rng.choice([-1, 1], (size, N, 2)) / 16  # F Fᵀ is exact in float32
    return _observed(rng, F @ F.mT, draw(rng, size, M, N), 1e-4, (F @ draw(rng, size, 2, 1))[..., 0])


def _flat(variances, rows):
    return lambda rng, size: _observed(rng, np.diag(variances), draw(rng, size, rows, N), 1.0)


def _in_units(unit):
    def problems(rng, size):
        mean, P, H, y, r = _random(1e4)(rng, size)
        return Model(mean, P * unit**2, H, y * unit, r * unit**2)

    return problems


# name: the problems, and a bound on every float32 error that `reference.errors` measures
REGIMES = {
    "well conditioned": (_random(), 2e-5),
    "prior variance 1e12, 8 rows": (_random(1e12), 1e-4),
    "prior variance 1e12, 2 rows": (_random(1e12, rows=2), 1e-4),
    "two rows of noise 1e-10": (_random(r=[1, 1e-10, 1, 1, 1, 1e-10, 1, 1]), 1e-4),
    "two exact rows": (_random(r=[1, 0, 1, 1, 1, 0, 1, 1]), 1e-4),
    "all rows of noise 1e-8": (_random(r=1e-8), 5e-2),
    "nearly collinear precise rows": (_collinear_rows, 1e-2),
    "cubic on [2, 4]": (_cubic, 1e-2),
    "trend in calendar years": (_calendar, 2e-3),
    "columns from 1e-6 to 1e6": (_mixed_units, 1e-4),
    "prior of rank 2": (_singular, 2e-3),
    "flat prior": (_flat([np.inf] * N, M), 1e-4),
    "two flat coordinates, 3 rows": (_flat([np.inf, 1, np.inf, 1e4], 3), 1e-4),
    "prior variance 1e4, units of 1e-12": (_in_units(1e-12), 3e-4),
    "prior variance 1e4, units of 1e12": (_in_units(1e12), 3e-4),
}


def problems(name, size):
    """Rounded to float32, so that both precisions and the reference solve the same problems."""
    return narrow(REGIMES[name][0](np.random.default_rng(0), size), np.float32)
