"""`posterior_cost` and `verify`, against answers that owe nothing to the solver, and with the solver sabotaged."""

import sys

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from numpy.testing import assert_allclose
from reference import Model, dagger, draw, gain_form, narrow, precise, random_cov
from scipy.special import softmax

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Mixture, Status
from jmmse._solver import solve

SIZE, N, M = 6, 3, 5


def verify(u, model, **options):
    return jmmse.verify(u, Gaussian(model.mean, model.P), model.H, model.y, noise=Diagonal(model.r), **options)


def simulated(model, seed=0, theta=None):
    rng = np.random.default_rng(seed)
    theta = draw(rng, SIZE, N) if theta is None else theta
    noise = np.sqrt(np.where(model.r < np.inf, model.r, 0)) * draw(rng, SIZE, M)
    return model._replace(y=(model.H @ theta[..., None])[..., 0] + noise)


def singular(b):
    F = np.round(4 * draw(np.random.default_rng(1), SIZE, N, 2))
    return simulated(b._replace(P=F @ dagger(F)), theta=b.mean + F.sum(-1) / 4)


HARD = {
    "ordinary": lambda b: b,
    "vague": lambda b: b._replace(P=1e12 * b.P),
    "vague and underdetermined": lambda b: b._replace(P=1e12 * b.P, H=b.H * (np.arange(M) < 2)[:, None]),
    "precise rows": lambda b: simulated(b._replace(r=b.r * [1e-10, 1, 1e-16, 1, 1])),
    "exact rows": lambda b: simulated(b._replace(r=b.r * [0, 1, 0, 1, 1])),
    "flat": lambda b: b._replace(P=np.tile(np.diag([np.inf, 1, np.inf]), (SIZE, 1, 1))),
    "singular": singular,
    "large offset": lambda b: simulated(b._replace(mean=b.mean + 1e3), theta=b.mean + 1e3),
    "tiny units": lambda b: b._replace(mean=b.mean * 1e-12, P=b.P * 1e-24, y=b.y * 1e-12, r=b.r * 1e-24),
}


@pytest.mark.parametrize("name", HARD)
def test_right_float32_answers_pass_and_slightly_wrong_ones_fail(name):
    model = narrow(HARD[name](Model.random(0, SIZE, N, M)), np.float32)
    mean, cov, _ = precise(narrow(model, np.float64))
    assert verify(mean.astype(np.float32), model).ok.all()
    assert verify(model.posterior()[0].mean, model).ok.all()
    for j in range(N):
        step = 0.1 * np.sqrt(cov[:, j, j, None]) * np.eye(N)[j]
        assert not verify((mean + step).astype(np.float32), model).ok.any()


def test_redundant_exact_rows_that_leave_no_uncertainty():
    b = Model.random(1, SIZE, N, M)
    theta = 100 + b.mean
    model = narrow(simulated(b._replace(r=0 * b.r), theta=theta), np.float32)
    assert verify(theta.astype(np.float32), model).ok.all()
    assert not verify((theta + 0.02).astype(np.float32), model).ok.any()


@hypothesis.given(strategies.integers(0, 2**30), strategies.floats(0.01, 1e3))
def test_the_gradient_is_twice_the_error(seed, distance):
    model = narrow(Model.random(seed, SIZE, N, M), np.float32)
    error = distance * np.random.default_rng(seed).choice([-1, 1], (SIZE, N))
    report = verify((narrow(model, np.float64).answer()[0] + error).astype(np.float32), model)
    assert_allclose(report.gradient, 2 * error, rtol=1e-3)
    assert not report.ok.any()


def test_a_failed_problem_raises_or_is_reported_alone():
    model = narrow(Model.random(2, SIZE, N, M), np.float32)
    u = model.answer()[0].astype(np.float32)
    model.y[4, 1] = np.nan
    with pytest.raises(jmmse.EstimationError, match=r"index 4.*INVALID_Y"):
        verify(u, model)
    u[1, 0] = np.inf
    report = verify(u, model, check=False)
    assert np.flatnonzero(~report.ok).tolist() == [1, 4]
    assert report.status.tolist() == [0, 0, 0, 0, Status.INVALID_Y, 0]
    assert np.isnan(report.gradient[4]).all()


FAULTS = np.array(["none", "conjugate", "noise", "shift", "no spread", "vast spread", "evidence"])


def sabotaged(p, implementation, extras=()):
    """Each line of the batch meets another of the FAULTS."""

    def where(fault, wrong, right):
        rank = max(a.ndim for a in jax.tree.leaves(p))
        return jnp.where((fault == FAULTS).reshape(-1, *[1] * (rank - 1)), wrong, right)

    p = p.replace(H=where("conjugate", jnp.conj(p.H), p.H), noise=where("noise", 1.05 * p.noise, p.noise))
    s = solve(p, implementation, extras)
    scale = where("no spread", 0.0, where("vast spread", 1e18, 1.0))
    mean, log_evidence = where("shift", s.mean + 1e-5, s.mean), where("evidence", 0.9, 1.0) * s.log_evidence
    return s._replace(mean=mean, factor=scale * s.factor, cov=scale**2 * s.cov, log_evidence=log_evidence)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [[1.0], [0.4, 0.6]], ids=["gaussian", "mixture"])
def test_a_sabotaged_solver_is_caught(monkeypatch, weights):
    """The faults are compiled in, so no other test may use these shapes."""
    for module in ("jmmse._penalty", "jmmse._mixture.update", "jmmse._cost.laplace"):
        monkeypatch.setattr(sys.modules[module], "solve", sabotaged)
    one = Model.random(3, 7, 2, 3, complex_=True)
    parts = [one._replace(mean=one.mean + 0.5 * k, P=one.P * (1 + k)) for k in range(len(weights))]
    means, covs, log_evidence = map(np.stack, zip(*(part.answer() for part in parts), strict=True))
    shares = softmax(np.log(weights)[:, None] + log_evidence, 0)
    mean = (shares[..., None] * means).sum(0)

    model = jax.tree.map(lambda a: np.stack([a] * len(FAULTS)), one)
    prior = Gaussian(model.mean, model.P)
    if len(weights) > 1:
        components = Gaussian(*(np.stack(a, 1)[None] for a in zip(*(part[:2] for part in parts), strict=True)))
        prior = Mixture(np.log(weights), components)
    args, noise = (prior, model.H, model.y), Diagonal(model.r)
    u = np.asarray(jmmse.posterior(*args, noise=noise)[0].mean)

    # The evidence matters only to a mixture's weights.
    report = jmmse.verify(u, *args, noise=noise)
    harmless = (FAULTS == "none") | ((FAULTS == "evidence") & (len(weights) == 1))
    assert (report.ok == harmless[:, None]).all()

    # The cost is right in spite of the fault, or there is none.
    with pytest.raises(jmmse.EstimationError, match="does not match the curvature"):
        jmmse.posterior_cost(u, *args, noise=noise)
    cost = np.asarray(jmmse.posterior_cost(u, *args, noise=noise, check=False))
    want = (shares * ((abs(u[:, None] - means) ** 2).sum(-1) + np.trace(covs, axis1=-2, axis2=-1).real)).sum(1)
    known = ~np.isnan(cost)
    assert known[np.isin(FAULTS, ["none", "noise", "shift", "evidence"])].all()
    assert not known[np.isin(FAULTS, ["no spread", "vast spread"])].any()
    assert_allclose(cost[known], want[known], rtol=1e-9)
    assert_allclose(report.gradient[known], 2 * (u - mean)[known], atol=1e-10)
    assert np.isnan(report.gradient[~known]).all()


@pytest.mark.parametrize("name", HARD)
def test_the_float32_cost_at_the_mean_is_the_mmse(name):
    model = narrow(HARD[name](Model.random(0, SIZE, N, M)), np.float32)
    mean, cov, _ = precise(narrow(model, np.float64))
    prior = Gaussian(model.mean, model.P)
    cost = jmmse.posterior_cost(mean.astype(np.float32), prior, model.H, model.y, noise=Diagonal(model.r))
    assert_allclose(cost, np.trace(cov, axis1=-2, axis2=-1), rtol=1e-3)


@pytest.mark.parametrize("operation", [jmmse.posterior_cost, jmmse.verify])
def test_strict_promotion_and_no_jit(operation):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.disable_jit():
        result = jax.tree.leaves(operation(np.ones((2, 1)), Gaussian([0.0], 1.0), [[1.0]], [3.0], noise=1.0))[0]
    assert_allclose(result, 0.75 if operation is jmmse.posterior_cost else -1.0)


@pytest.mark.slow
def test_cost_and_its_derivatives_with_complex_data_dense_noise_a_factor_and_a_mask():
    rng = np.random.default_rng(4)
    F, H, y, u = (draw(rng, *shape, complex_=True) for shape in [(3, 2), (4, 3), (5, 4), (3,)])
    R, mean, mask = random_cov(rng, 4, complex_=True), np.ones(3), np.array([True, False, True, True])
    y[:, 1], y[2, 0] = np.nan, np.nan
    good = np.array([0, 1, 3, 4])

    def ours(u, s):
        return jmmse.posterior_cost(u, Gaussian(mean, Factor(F)), H * s, y, noise=R, mask=mask)[good].sum()

    def textbook(u, s):
        m, C, _ = gain_form(mean, F @ dagger(F), H[mask] * s, y[good][:, mask], R[mask][:, mask], jnp)
        return (abs(u - m) ** 2).sum() + len(good) * jnp.trace(C).real

    got, want = (jax.jit(jax.value_and_grad(f, (0, 1)))(u, 1.0) for f in (ours, textbook))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9), got, want)


@pytest.mark.slow
def test_a_mixture_against_integration_on_a_grid():
    """A spike, two slabs, and a component of weight 0."""
    centres, variances, weights = np.array([0, -2, 1.5, 9]), np.array([0, 0.3, 2, 1]), np.array([0.3, 0.3, 0.4, 0])
    with np.errstate(divide="ignore"):
        prior = Mixture(np.log(weights), Gaussian(centres[:, None], jmmse.Isotropic(variances)))
    y, x = np.linspace(-3, 3, 5)[:, None], np.linspace(-15, 15, 3001)
    mass = sum(
        w * np.exp(-((x - c) ** 2) / (2 * v)) * (x[1] - x[0]) / np.sqrt(2 * np.pi * v) if v else w * (abs(x) < 1e-9)
        for c, v, w in zip(centres, variances, weights, strict=True)
    )
    mass = mass * np.exp(-((y - 2 * x) ** 2) / (2 * 0.7))
    mass /= mass.sum(-1, keepdims=True)
    mean = mass @ x[:, None]

    @jax.jit
    def both(u):
        return [f(u, prior, [[2.0]], y, noise=0.7) for f in (jmmse.posterior_cost, jmmse.verify)]

    u = np.stack([mean, mean + 1e-5, y / 2 + 1])
    cost, report = both(u)
    assert_allclose(cost, (mass * (u - x) ** 2).sum(-1), rtol=1e-9)
    assert_allclose(report.gradient, 2 * (u - mean), atol=1e-9)
    assert report.ok.tolist() == [[True] * 5, [False] * 5, [False] * 5]


def test_a_mixture_with_an_exact_observation_made_twice():
    """θ₀ = 1 weighs the components by its density. The point at 0 is ruled out."""
    variances, means = np.array([0.5, 4.0, 0.0]), np.array([[0.0, -3.0], [0.0, 5.0], [0.0, 9.0]])
    prior = Mixture(np.zeros(3), Gaussian(means, jmmse.Isotropic(variances)))
    density = np.exp(-1 / (2 * variances[:2])) / np.sqrt(variances[:2])
    mean = np.array([1, density @ means[:2, 1] / density.sum()])
    report = jmmse.verify([mean, mean + 1e-4], prior, [[1.0, 0.0], [2.0, 0.0]], [1.0, 2.0], noise=0.0)
    assert report.ok.tolist() == [True, False]


@pytest.mark.parametrize("operation", [jmmse.posterior_cost, jmmse.verify])
def test_bad_arguments(operation):
    prior, H, y = Gaussian(np.zeros(2), 1.0), np.ones((3, 2)), np.ones((4, 3))
    with pytest.raises(ValueError, match=r"u must have shape \(\.\.\., 2\)"):
        operation(np.zeros(3), prior, H, y, noise=1.0)
    with pytest.raises(ValueError, match=r"u has \(5,\)"):
        operation(np.zeros((5, 2)), prior, H, y, noise=1.0)
    with pytest.raises(TypeError, match="u comes first"):
        operation(prior, np.zeros(2), H, y, noise=1.0)
    with pytest.raises(TypeError, match=r"pass its \.mean"):
        operation(prior, prior, H, y, noise=1.0)
