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
from jmmse._solver import solve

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


@pytest.mark.slow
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
    problem, row = np.arange(SIZE)[:, None], np.arange(M)
    first_row_only, two_groups = (np.float32(np.c_[np.ones(M), column]) for column in (row == 0, row < 3))
    for bad_H, bad_y, mask, message in [
        (H, y, ~ALL, "Nothing is observed"),
        (H, y, ALL & (problem < 1), "more problems than H has columns"),
        (H, y, ALL & (problem < N), "more problems than H has columns"),
        (H[:, :1] * np.float32([1, 0.3]), y, ALL, "collinear"),
        (H * np.float32([1, 0]), y, ALL, "collinear"),
        (first_row_only, y, (problem == 0) | (row > 0), "only one problem"),
        (two_groups, y, (problem % 2 == 0) == (row < 3), "Many prior covariances"),
        (H, y, ALL & (row < N), "No row is left"),
        (H, y * np.float32(1e25), ALL, "too large"),
    ]:
        with pytest.raises(jmmse.EstimationError, match=message):
            jmmse.fit(bad_H, bad_y, mask=mask)
        fitted = jmmse.fit(bad_H, bad_y, mask=mask, check=False)
        assert not fitted.converged
        assert np.isnan([*fitted.prior.mean, *fitted.prior.std, fitted.noise, fitted.log_evidence]).all()
    assert jmmse.fit(H, y, mask=ALL & (problem <= N)).converged


def test_a_design_is_refused_if_and_only_if_it_leaves_a_variance_open():
    """The map from the variances to the covariance of y must be one to one, and no problem may fix the mean alone."""
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(150):
        H = (rng.integers(0, 2, (4, 3, N)) * (rng.random((4, 3, 1)) < 0.8)) @ rng.normal(size=(N, N))
        mask = np.arange(3) < np.r_[3, rng.integers(1, 3, 3)][:, None]
        stacked, problem = H[mask], np.nonzero(mask)[0]
        products = [np.outer(stacked[:, j], stacked[:, k]) for j, k in zip(*np.triu_indices(N), strict=True)]
        changes = [((V + V.T) * (problem == problem[:, None])).ravel() for V in [*products, np.eye(len(stacked))]]
        determined = np.linalg.matrix_rank(changes) == len(changes)
        determined &= all(np.linalg.matrix_rank(stacked[problem != i]) == N for i in range(4))
        fitted = jmmse.fit(*narrow((H, rng.normal(size=(4, 3))), np.float32), mask=mask, check=False)
        outcomes.append((determined, bool(fitted.converged)))
    determined, converged = np.transpose(outcomes)
    assert (determined == converged).all()
    assert 0.2 < determined.mean() < 0.8


@pytest.mark.parametrize("per_problem", [False, True])
def test_a_held_prior_that_leaves_the_noise_no_row(per_problem):
    H, y = sample(6, shared=False)
    for variance in (np.inf, 1e8):
        with pytest.raises(jmmse.EstimationError, match="observations than H has columns"):
            prior = Gaussian(np.zeros(N), variance)
            jmmse.fit(H, y, mask=ALL & (np.arange(M) < N), prior=prior, noise_per_problem=per_problem)


def test_a_held_prior_gives_each_problem_its_residual_variance_or_the_common_one():
    H, y = sample(6, shared=False)
    mask = ALL & (np.arange(M) < np.r_[N, [M] * (SIZE - 1)][:, None])
    fitted = jmmse.fit(H, y, mask=mask, prior=Gaussian(np.zeros(N), np.inf), noise_per_problem=True)
    own = ((y[..., None] - H @ np.linalg.pinv(H) @ y[..., None]) ** 2).sum((1, 2))[1:] / (M - N)
    assert fitted.converged
    assert_allclose(fitted.noise.variance, [own.mean(), *own], rtol=1e-5)


@pytest.mark.parametrize("draws", [400, pytest.param(4000, marks=pytest.mark.slow)])
def test_meta_analyses_reach_the_highest_maximum(draws):
    """Of five studies, whose evidence often has one maximum at no variance between them and another above it."""
    rng = np.random.default_rng(0)
    sd = np.exp(rng.normal(-1, 1, (draws, 5, 1)))
    y = np.hypot(sd, rng.choice([0, 0.1, 0.3, 1], (draws, 1, 1))) * rng.normal(size=sd.shape)
    variance = sd**2 + np.r_[0, np.geomspace(1e-3, 30, 500)] ** 2
    centre = np.average(y + 0 * variance, 1, 1 / variance, keepdims=True)
    on_grid = -((y - centre) ** 2 / variance + np.log(2 * np.pi * variance)).sum(1) / 2
    assert ((on_grid[:, 0] > on_grid[:, 1]) & (np.diff(on_grid) > 0).any(1)).mean() > 0.02

    each = jax.vmap(lambda y, r: jmmse.fit(np.float32([[1]]), y, noise=Diagonal(r)))
    fitted = each(*narrow((y, sd**2), np.float32))
    assert fitted.converged.all()
    assert_allclose(fitted.log_evidence, on_grid.max(1), atol=2e-3)


def tracks(northing, sd):
    """Straight tracks, a few metres long, that start up to some kilometres apart."""
    rng = np.random.default_rng(0)
    H = np.vander(np.arange(float(M)), N, True)
    return H, ([northing, 1] + [1e3, 0.3] * rng.normal(size=(SIZE, N))) @ H.T + sd * rng.normal(size=(SIZE, M))


def test_rounding_is_not_taken_for_noise():
    H, y = tracks(5.7e6, 0.02)
    with pytest.raises(jmmse.EstimationError, match=r"rounding.*Subtract a reference.*float64"):
        jmmse.fit(*narrow((H, y), np.float32), mask=ALL)
    assert np.isnan(jmmse.fit(*narrow((H, y), np.float32), mask=ALL, check=False).noise)
    assert_fit(jmmse.fit(*narrow((H, y - 5.7e6), np.float32), mask=ALL), balanced(H, y - 5.7e6), 1e-2)

    # A noise that float32 can hold is found.
    H, y = tracks(5.7e6, 10.0)
    assert_allclose(jmmse.fit(*narrow((H, y), np.float32), mask=ALL).noise, balanced(H, y)[2], rtol=1e-2)

    # Unix times in H are rounded to 128 s.
    H, y = sample(0, sd=1e-3)
    H = np.c_[np.ones(M), 1.7e9 + 1e4 * H[:, 1]]
    with pytest.raises(jmmse.EstimationError, match="rounding"):
        jmmse.fit(*narrow((H, y[:, :1] * (H[:, 1] - 1.7e9) / 1e4), np.float32), mask=ALL)


@pytest.mark.parametrize("options", [{"noise": 0.02**2}, {"noise_per_problem": True}], ids=["held", "learned"])
def test_a_problem_whose_own_noise_is_lost_to_rounding_fails_alone(options):
    H, y = tracks(0.0, 0.02)
    y[3] += 4e5
    y[4] = 288.0
    with jax.enable_x64(False):
        with pytest.raises(jmmse.EstimationError, match="float64"):
            jmmse.fit(H, y, **options)
        fitted = jmmse.fit(H, y, check=False, **options)
    assert np.flatnonzero(~fitted.info.ok).tolist() == [3]
    assert np.isfinite(fitted.prior.cov).all()


@pytest.mark.parametrize("roundings", [0, 2, 6, 12])
def test_a_noise_of_a_few_roundings_is_measured_or_refused(roundings):
    H, y = sample(0, sd=roundings * 2.0**-24 * np.sqrt(np.mean(sample(0, sd=0.0)[1] ** 2)))
    if roundings > 8:
        assert_allclose(jmmse.fit(*narrow((H, y), np.float32), mask=ALL).noise, balanced(H, y)[2], rtol=0.1)
    else:
        with pytest.raises(jmmse.EstimationError, match="hold a small one"):
            jmmse.fit(*narrow((H, y), np.float32), mask=ALL)


@pytest.mark.slow
def test_noise_free_data_are_fitted_under_a_noise_that_is_held():
    H, y = sample(0, sd=0.0)
    with pytest.raises(jmmse.EstimationError, match="hold a small one") as error:
        jmmse.fit(H, y)
    assert "float64" not in str(error.value)
    fitted = jmmse.fit(*narrow((H, y), np.float32), noise=1e-10)
    assert fitted.converged
    assert_allclose(fitted.prior.cov, balanced(H, y)[1], rtol=1e-3)


def test_a_trial_that_the_solver_refuses_is_only_a_rejected_step(monkeypatch):
    """The refusals are compiled in, so no other test may use these shapes."""
    refusals = []

    def fussy(p, implementation):
        """Refuses the first problem at a prior with a variance of 0, and at a noise within 100 roundings."""
        s = solve(p, implementation)
        refused = (np.diag([True] * N) & (p.prior == 0)).any() | (p.noise < (100 * 2.0**-24) ** 2).any()
        jax.debug.callback(refusals.append, refused)
        first = np.arange(SIZE - 1)[:, None, None] == 0
        return s._replace(status=jax.numpy.where(refused & first, np.int32(Status.ILL_CONDITIONED), s.status))

    monkeypatch.setattr(sys.modules["jmmse._fit.scoring"], "solve", fussy)
    H, y = sample(1)
    fitted = jmmse.fit(*narrow((H, y[1:]), np.float32))
    assert any(refusals) and fitted.info.ok.all()
    assert_fit(fitted, balanced(H, y[1:]), 1e-2)
    # The least noise that the solver takes is no estimate of a smaller one.
    H, y = sample(1, sd=5e-6)
    with pytest.raises(jmmse.EstimationError, match="rounding"):
        jmmse.fit(*narrow((H, y[1:]), np.float32))


@pytest.mark.slow
def test_a_large_batch_that_shares_its_design():
    rng = np.random.default_rng(0)
    H = rng.normal(size=(M, N))
    y = rng.normal(3, 2, (20_000, N)) @ H.T + rng.normal(size=(20_000, M))
    assert_fit(jmmse.fit(*narrow((H, y), np.float32)), balanced(H, y), 1e-3)


@pytest.mark.slow
def test_strict_promotion_and_no_jit():
    H, y = sample(0)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.disable_jit():
        fitted = jmmse.fit(*narrow((H, y), np.float32), mask=ALL)
    assert_fit(fitted, balanced(H, y), 1e-3)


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

# Under shard_map each device learns from its own problems.
def noise(H, y):
    return jmmse.fit(H, y).noise[None]
with jax.set_mesh(jax.make_mesh((2,), ("x",))):
    H, y = jax.device_put(data, jax.P(None, "x"))
    each = np.asarray(jax.jit(jax.shard_map(noise, in_specs=jax.P(None, "x"), out_specs=jax.P("x")))(H, y))
assert np.allclose(each, [noise(data[0][:, half], data[1][:, half])[0] for half in np.s_[:4, 4:]], rtol=1e-3)
"""


@pytest.mark.slow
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
