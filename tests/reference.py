"""Random problems and answers to them that owe nothing to jmmse."""

from typing import Any, NamedTuple

import jax
import mpmath
import numpy as np

import jmmse


def draw(rng, *shape, complex_=False):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape) if complex_ else rng.normal(size=shape)


def dagger(a):
    return a.conj().swapaxes(-1, -2)


def random_cov(rng, *batch_and_size, complex_=False):
    k = batch_and_size[-1]
    F = draw(rng, *batch_and_size, 2 * k + 2, complex_=complex_)
    C = F @ dagger(F) / (2 * k + 2) + 0.2 * np.eye(k)
    return (C + dagger(C)) / 2


def narrow(tree, real):
    """Every array of `tree` at the precision of `real`."""
    return jax.tree.map(lambda a: a.astype(np.result_type(real, 1j) if np.iscomplexobj(a) else real), tree)


class Model(NamedTuple):
    """Problems with a dense prior P and noise variances r."""

    mean: Any
    P: Any
    H: Any
    y: Any
    r: Any

    @classmethod
    def random(cls, seed, size, n, m, complex_=False):
        rng = np.random.default_rng(seed)
        mean, H, y = (draw(rng, size, *event, complex_=complex_) for event in [(n,), (m, n), (m,)])
        return cls(mean, random_cov(rng, size, n, complex_=complex_), H, y, rng.uniform(0.3, 3, (size, m)))

    def posterior(self, **options):
        prior = jmmse.Gaussian(self.mean, self.P)
        return jmmse.posterior(prior, self.H, self.y, noise=jmmse.Diagonal(self.r), **options)

    def answer(self, xp=np):
        return gain_form(self.mean, self.P, self.H, self.y, self.r[..., None] * np.eye(self.r.shape[-1]), xp)


def gain_form(mean, P, H, y, R, xp=np):
    """Mean, covariance and log evidence by the textbook formula, for well-conditioned problems."""
    S = H @ P @ dagger(H) + R
    S_inverse, e = xp.linalg.inv(S), y[..., None] - H @ mean[..., None]
    K = P @ dagger(H) @ S_inverse
    power = 1 if xp.iscomplexobj(S) or xp.iscomplexobj(e) else 0.5
    exponent = (dagger(e) @ S_inverse @ e)[..., 0, 0].real + xp.linalg.slogdet(S * np.pi / power)[1]
    return mean + (K @ e)[..., 0], P - K @ H @ P, -power * exponent


def precise(model):
    """`Model.answer` to many digits, for any problem. A prior variance of inf is flat."""
    return tuple(map(np.array, zip(*map(_precise_one, *model), strict=True)))


@mpmath.workdps(150)
def _precise_one(mean, P, H, y, r):
    """One observation at a time, so that no matrix is inverted."""
    complex_ = np.iscomplexobj(H)
    power, vast = mpmath.mpf(1 if complex_ else 0.5), mpmath.mpf(10) ** 50
    log_evidence = int(np.isinf(P).sum()) * power * mpmath.log(vast * mpmath.pi / power)
    mean, C = (
        mpmath.matrix(mean.tolist()),
        mpmath.matrix([[vast if v == np.inf else v for v in row] for row in P.tolist()]),
    )
    for row, value, variance in zip(H.tolist(), y.tolist(), r.tolist(), strict=True):
        h = mpmath.matrix([row])
        cross = C * h.H
        s, e = mpmath.re((h * cross)[0]) + variance, value - (h * mean)[0]
        mean, C = mean + cross * (e / s), C - cross * cross.H / s
        log_evidence -= power * (abs(e) ** 2 / s + mpmath.log(abs(s) * mpmath.pi / power))
    dtype = complex if complex_ else float
    return np.array(mean.tolist(), dtype)[:, 0], np.array(C.tolist(), dtype), float(log_evidence)


def outputs(result):
    post, info = result
    return post.mean, post.cov, info.log_evidence


def errors(result, answer):
    """Per problem: of the mean in standard deviations, of the correlations, and of the evidence in nats."""
    (mean, cov, log_evidence), (true_mean, true_cov, true_log_evidence) = map(np.asarray, outputs(result)), answer
    sd = np.sqrt(np.diagonal(true_cov, axis1=-2, axis2=-1).real)
    return np.stack(
        np.broadcast_arrays(
            np.max(abs(mean - true_mean) / sd, -1),
            np.max(abs(cov - true_cov) / (sd[..., :, None] * sd[..., None, :]), (-2, -1)),
            abs(log_evidence - true_log_evidence),
        )
    )


def assert_answer(result, answer, tolerance):
    np.testing.assert_array_equal(result[1].status, 0)
    np.testing.assert_array_less(errors(result, answer), tolerance)
