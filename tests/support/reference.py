"""Random problems and answers to them that owe nothing to jmmse."""

from typing import Any, NamedTuple

import jax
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
    # Of the inverse, since two LAPACK calls side by side can deadlock JAX 0.10.2.
    exponent = (dagger(e) @ S_inverse @ e)[..., 0, 0].real - xp.linalg.slogdet(S_inverse * power / np.pi)[1]
    return mean + (K @ e)[..., 0], P - K @ H @ P, -power * exponent


def precise(model):
    """`Model.answer` to many digits, for any problem. A prior variance of inf is flat, a noise variance missing."""
    import mpmath  # here, since bench/gpu.sh does without it

    with mpmath.workdps(150):
        return tuple(map(np.array, zip(*(_precise_one(mpmath, *one) for one in zip(*model, strict=True)), strict=True)))


def _precise_one(mpmath, mean, P, H, y, r):
    """One observation at a time, so that no matrix is inverted."""
    complex_ = np.iscomplexobj(H)
    power, vast = mpmath.mpf(1 if complex_ else 0.5), mpmath.mpf(10) ** 50
    log_evidence = int(np.isinf(P).sum()) * power * mpmath.log(vast * mpmath.pi / power)
    mean, C = (
        mpmath.matrix(mean.tolist()),
        mpmath.matrix([[vast if v == np.inf else v for v in row] for row in P.tolist()]),
    )
    for row, value, variance in zip(H.tolist(), y.tolist(), r.tolist(), strict=True):
        if variance == np.inf:
            continue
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


class Case(NamedTuple):
    """A recipe for well-conditioned problems, in any of the forms that `posterior` takes.

    Every third problem of an `exact` case has an exact row, so both paths share a group of lanes.
    """

    n: int
    m: int
    dtype: str = "float64"
    prior: str = "dense"  # or "isotropic", "diagonal", "factor", "low rank", "cholesky"
    noise: str = "diagonal"  # or "isotropic", "dense", "factor"
    batch: tuple[int, ...] = (19,)
    models: Any = None  # the batch of the prior covariance, H, noise and mask, if they are shared
    masked: bool = False
    exact: bool = False
    shared: str = ""  # the names of the inputs that are the same for all

    def __str__(self):
        return " ".join(k if v is True else str(v) for k, v in self._asdict().items() if v not in (None, False, ""))

    @property
    def _models(self):
        return self.batch if self.models is None else self.models

    @property
    def mask(self):
        return np.random.default_rng(1).random((*self._models, self.m)) < (0.7 if self.masked else 2)

    def inputs(self, seed=0):
        """The arrays that `posterior` and `answer` take."""
        rng, complex_ = np.random.default_rng(seed), "complex" in self.dtype

        def covariance(form, k):
            if form in ("isotropic", "diagonal"):
                return rng.uniform(0.5, 2, (*self._models, k) if form == "diagonal" else self._models)
            if form in ("factor", "low rank"):
                rank = 2 * k + 1 if form == "factor" else k // 2
                return draw(rng, *self._models, k, rank, complex_=complex_) / rank**0.5
            return random_cov(rng, *self._models, k, complex_=complex_)

        inputs = {
            "mean": draw(rng, *self.batch, self.n, complex_=complex_),
            "prior": covariance(self.prior, self.n),
            "H": draw(rng, *self._models, self.m, self.n, complex_=complex_) / self.n**0.5,
            "y": draw(rng, *self.batch, self.m, complex_=complex_),
            "noise": covariance(self.noise, self.m),
        }
        if self.exact:
            inputs["noise"].reshape(-1, self.m)[::3, 0] = 0
        for name in self.shared.split():
            inputs[name] = inputs[name][(0,) * len(self.batch if name in ("mean", "y") else self._models)]
        return narrow(inputs, np.finfo(self.dtype).dtype)

    def posterior(self, inputs, **options):
        forms = {"isotropic": jmmse.Isotropic, "diagonal": jmmse.Diagonal}
        forms |= {"factor": jmmse.Factor, "low rank": jmmse.Factor}
        cov, noise = (forms.get(getattr(self, name), lambda a: a)(inputs[name]) for name in ("prior", "noise"))
        prior, H, y = jmmse.Gaussian(inputs["mean"], cov), inputs["H"], inputs["y"]
        if self.prior == "cholesky":
            prior = prior.expand(self.batch)
        if self.masked:  # NaN under the mask, where a derivative would show too
            hidden = np.where(self.mask, 1, np.nan).astype(np.finfo(self.dtype).dtype)
            H = H if "H" in self.shared else H + (hidden[..., None] - 1)
            y, options = y + (hidden - 1), options | {"mask": self.mask}
        return jmmse.posterior(prior, H, y, noise=noise, **options)

    def answer(self, inputs, xp=np):
        def matrix(form, a, k):
            if form in ("isotropic", "diagonal"):
                return (a[..., None] if form == "diagonal" else a[..., None, None]) * np.eye(k)
            return a @ dagger(a) if form in ("factor", "low rank") else (a + dagger(a)) / 2

        inputs, seen = narrow(inputs, np.float64), self.mask
        P, R = matrix(self.prior, inputs["prior"], self.n), matrix(self.noise, inputs["noise"], self.m)
        # A missing row becomes 0 = w, at the variance whose density there is 1.
        neutral = np.eye(self.m) / (np.pi if "complex" in self.dtype else 2 * np.pi)
        R = xp.where(seen[..., None] & seen[..., None, :], R, neutral)
        mean, cov, log_evidence = gain_form(inputs["mean"], P, inputs["H"] * seen[..., None], inputs["y"] * seen, R, xp)
        return mean, xp.broadcast_to(cov, (*self.batch, self.n, self.n)), log_evidence


def score(mean, cov, log_evidence):
    """A loss, per problem, that every output enters."""
    return (abs(mean - 0.3) ** 2).sum(-1) + (abs(cov + 0.2) ** 2).sum((-2, -1)) + log_evidence


def directions(inputs, seed=1):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: draw(rng, *a.shape, complex_=np.iscomplexobj(a)), inputs)


def slope(function, step=1e-6):
    """The central difference of `function` at 0."""
    return (function(step) - function(-step)) / (2 * step)


def assert_gradient(case, inputs, gradient, tolerance):
    """Check the gradient of the summed `score`, input by input, against finite differences."""
    inputs = narrow(inputs, np.float64)
    for name, direction in directions(inputs).items():
        want = slope(lambda t: score(*case.answer(inputs | {name: inputs[name] + t * direction})))  # noqa: B023
        got = (np.asarray(gradient[name]) * direction).real
        if case.models is None and name not in case.shared.split():
            got = got.reshape(*case.batch, -1).sum(-1)
        else:
            got, want = got.sum(), want.sum()
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * (1 + abs(want).max()), err_msg=name)
