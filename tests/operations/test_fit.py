"""`fit`, against closed forms, statsmodels, and the gradient of the textbook evidence."""

import os
import subprocess
import sys

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies
from numpy.testing import assert_allclose
from reference import dagger, draw, gain_form, narrow

import jmmse
from jmmse import Diagonal, Gaussian, Status

SIZE, N, M = 60, 2, 7
ALL = np.ones((SIZE, M), bool)


def sample(seed, rank=N, complex_=False, shared=True, sd=1.0):
    rng = np.random.default_rng(seed)
    H = draw(rng, *(() if shared else (SIZE,)), M, N, complex_=complex_)
    theta = 3 + draw(rng, SIZE, rank, complex_=complex_) @ draw(rng, rank, N, complex_=complex_)
    return H, (H @ theta[..., None])[..., 0] + sd * draw(rng, SIZE, M, complex_=complex_)


def balanced(H, y):
    """The maximum for a shared H: probabilistic PCA of the coordinates in an orthonormal basis of its columns."""
    Q, R = np.linalg.qr(H)
    z = y @ Q.conj()
    outside = (abs(y - z @ Q.T) ** 2).sum() / len(y)
    values, vectors = np.linalg.eigh(np.cov(z.T, bias=True))
    for collapsed in range(N + 1):
        noise = (outside + values[:collapsed].sum()) / (M - N + collapsed)
        if (values[collapsed:] > noise).all():
            break
    F = np.linalg.solve(R, vectors * np.sqrt(np.maximum(values - noise, 0)))
    return np.linalg.solve(R, z.mean(0)), F @ dagger(F), noise


def assert_fit(fitted, want, tolerance):
    mean, P, noise = want
    assert fitted.converged
    sd = np.sqrt(np.diag(P).real + noise / M)
    assert_allclose((fitted.prior.mean - mean) / sd, 0, atol=tolerance)
    assert_allclose((fitted.prior.cov - P) / np.outer(sd, sd), 0, atol=tolerance)
    assert_allclose(fitted.noise, noise, rtol=tolerance)


@hypothesis.given(strategies.integers(0, 2**30), strategies.integers(0, N), strategies.sampled_from([1e-3, 1.0, 10.0]))
def test_float32_matches_the_closed_form_at_any_rank(seed, rank, sd):
    H, y = narrow(sample(seed, rank, sd=sd), np.float32)
    fitted = jmmse.fit(H, y, mask=ALL)
    assert fitted.prior.mean.dtype == fitted.noise.dtype == np.float32
    assert_fit(fitted, balanced(*narrow((H, y), np.float64)), 5e-3)


@pytest.mark.parametrize("unit, columns", [(1e15, [1, 1e6]), (1e-15, [1e-6, 1]), (1, [1e-12, 1e12])])
def test_any_units(unit, columns):
    H, y = sample(0)
    mean, P, noise = balanced(H, y)
    fitted = jmmse.fit(*narrow((H * columns, y * unit), np.float32), mask=ALL)
    scale = unit / np.array(columns, float)
    assert fitted.converged
    assert_allclose([*fitted.prior.mean / scale, fitted.noise / unit**2], [*mean, noise], rtol=1e-3)
    assert_allclose(fitted.prior.cov / np.outer(scale, scale), P, rtol=1e-3)
    evidence = gain_form(mean, P, H, y, noise * np.eye(M))[2].sum() - y.size * np.log(unit)
    assert_allclose(fitted.log_evidence, evidence, rtol=1e-5)


def test_a_ragged_batch_matches_statsmodels():
    from statsmodels.regression.mixed_linear_model import MixedLM

    H, y = sample(3)
    mask = np.arange(M) <= np.arange(SIZE)[:, None] % M
    group, row = np.nonzero(mask)
    want = MixedLM(y[mask], H[row], group, exog_re=H[row]).fit(reml=False, method="bfgs", gtol=1e-6)
    fitted = jmmse.fit(*narrow((H, np.where(mask, y, np.nan)), np.float32), mask=mask)
    assert_fit(fitted, (want.fe_params, want.cov_re, want.scale), 1e-3)
    assert_allclose(fitted.log_evidence, want.llf, atol=1e-3)


def test_a_bad_problem_raises_or_is_left_out():
    H, y = narrow(sample(1), np.float32)
    y[5, 2], y[5, 3] = np.inf, 1e30
    with pytest.raises(jmmse.EstimationError, match=r"index 5.*INVALID_Y"):
        jmmse.fit(H, y, mask=ALL)
    fitted = jmmse.fit(H, y, mask=ALL, check=False)
    assert_fit(fitted, balanced(H, np.delete(y, 5, 0)), 1e-3)
    assert fitted.info.status.tolist() == [Status.INVALID_Y * (i == 5) for i in range(SIZE)]
    assert_allclose(fitted.log_evidence, np.nansum(fitted.info.log_evidence), rtol=1e-6)


def test_a_batch_that_determines_no_fit():
    H, y = narrow(sample(1), np.float32)
    for bad_H, bad_y, mask, message in [
        (H, y, ~ALL, "Nothing is observed"),
        (H[:, :1] * np.float32([1, 0.3]), y, ALL, "collinear"),
        (H * np.float32([1, 0]), y, ALL, "collinear"),
        (H, y * np.float32(1e25), ALL, "too large"),
    ]:
        with pytest.raises(jmmse.EstimationError, match=message):
            jmmse.fit(bad_H, bad_y, mask=mask)
        fitted = jmmse.fit(bad_H, bad_y, mask=mask, check=False)
        assert not fitted.converged
        assert np.isnan([*fitted.prior.mean, fitted.noise, fitted.log_evidence]).all()


def test_stopping_early_is_reported():
    H, y = narrow(sample(1, sd=1e-2), np.float32)
    early, whole = (jmmse.fit(H, y, mask=ALL, max_steps=steps) for steps in (1, 100))
    assert (early.converged, early.steps, whole.converged) == (False, 1, True)
    assert early.log_evidence < whole.log_evidence


def test_complex_data_and_a_shared_model_under_jit():
    H, y = sample(2, complex_=True)
    assert_fit(jax.jit(jmmse.fit)(H, y.reshape(4, -1, M)), balanced(H, y), 1e-6)


def slopes(H, y, mean, P, R):
    """Of each problem's log evidence: in the mean, in P, and in the log of a factor on R."""
    S_inverse = np.linalg.inv(H @ P @ dagger(H) + R)
    pull = S_inverse @ (y - H @ mean)[..., None]
    M_ = (pull @ dagger(pull) - S_inverse) / 2
    return dagger(H) @ pull, dagger(H) @ M_ @ H, np.trace(M_ @ R, axis1=-2, axis2=-1)


def test_held_noise():
    H, y = sample(5, shared=False)
    r = np.linspace(0, 2, M)
    fitted = jmmse.fit(H, y, noise=Diagonal(r))
    in_mean, in_cov, _ = slopes(H, y, *map(np.asarray, (fitted.prior.mean, fitted.prior.cov)), np.diag(r))
    assert fitted.converged
    assert_allclose([*in_mean.mean(0).ravel(), *in_cov.mean(0).ravel()], 0, atol=1e-5)
    assert_allclose(fitted.noise.variances, r)


def test_held_prior():
    H, y = sample(6, shared=False, sd=30.0)
    fitted = jmmse.fit(H, y, prior=Gaussian(np.zeros(N), np.inf))
    residual = y[..., None] - H @ np.linalg.pinv(H) @ y[..., None]
    assert fitted.converged
    assert_allclose(fitted.noise, (residual**2).sum() / (SIZE * (M - N)), rtol=1e-7)


def test_one_noise_variance_per_problem():
    H, y = sample(7, shared=False, sd=np.geomspace(0.1, 3, SIZE)[:, None])
    mask = np.arange(M) < np.r_[0, 1, N, [M] * (SIZE - 3)][:, None]
    fitted = jmmse.fit(H, y, mask=mask, noise_per_problem=True)
    mean, P, s = map(np.asarray, (fitted.prior.mean, fitted.prior.cov, fitted.noise.variance))
    in_mean, in_cov, in_noise = slopes(H * mask[..., None], y * mask, mean, P, s[:, None, None] * np.eye(M))
    assert fitted.converged
    assert_allclose([*in_mean.mean(0).ravel(), *in_cov.mean(0).ravel(), *in_noise[3:]], 0, atol=1e-3)
    assert s[0] == s[1] == s[2] > s[3:].min()
    with pytest.raises(jmmse.EstimationError, match="more observations than H has columns"):
        jmmse.fit(H, y, mask=mask & (np.arange(M) < N), noise_per_problem=True)


SHARDED = """
import re, jax, jmmse, numpy as np
rng = np.random.default_rng(0)
data = np.float32(rng.normal(size=(3, 8, 6, 1))), np.float32(rng.normal(size=(3, 8, 6)))
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(kind,))):
        H, y = jax.device_put(data, jax.P(None, "x"))
        run = jax.jit(jmmse.fit).lower(H, y).compile()
        assert not re.findall("all-gather|all-to-all|collective-permute", run.as_text())
        fitted = jax.device_get(run(H, y))
    S = fitted.prior.cov * data[0] * data[0].mT + fitted.noise * np.eye(6)
    pull = np.linalg.solve(np.asarray(S), data[1][..., None] - data[0] * np.asarray(fitted.prior.mean))
    assert fitted.converged and abs((data[0] * pull).mean()) < 1e-3
"""


def test_a_sharded_batch_is_not_gathered():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], env=environment, check=True)


def test_bad_arguments():
    H, y = sample(0)
    prior = Gaussian(np.zeros(N), 1.0)
    for options, message in [
        (dict(prior=prior, noise=1.0), "nothing to fit"),
        (dict(noise=1.0, noise_per_problem=True), "only one"),
        (dict(max_steps=-1), "max_steps"),
        (dict(H=H[:, 0]), r"H\[:, None\]"),
        (dict(y=y[:0]), "nothing to learn"),
        (dict(y=y.T), "last axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            jmmse.fit(**dict(H=H, y=y) | options)
    with pytest.raises(TypeError, match="prior must be"):
        jmmse.fit(H, y, prior=np.eye(N))
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(lambda y: jmmse.fit(np.float32(H), y, mask=ALL).noise)(np.float32(y))
