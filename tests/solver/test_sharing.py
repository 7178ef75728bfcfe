"""Whatever the problems share, and whichever side is the smaller, the answers are those of one problem at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from reference import Case, Model, assert_answer, draw, errors, narrow, precise

import jmmse
from jmmse import Diagonal, Gaussian, Isotropic, Status

LEVELS = dict(noise="isotropic", batch=(37,), shared="H prior mean")
# Each with what is read of it, which decides the route that the solver takes.
CASES = [
    # One model
    (Case(9, 70, "float32", batch=(37,), models=(), shared="mean"), "mean factor"),
    (Case(40, 16, "complex64", "low rank", "dense", batch=(3, 37), models=(3, 1)), "variances factor"),
    # One H, and a noise level or a prior scale each
    (Case(9, 70, "float32", **LEVELS), "variances mean factor"),
    (Case(9, 70, "complex128", "low rank", **LEVELS), "mean covariance"),
    (Case(40, 16, "complex128", "factor", **LEVELS), "variances factor"),
    (Case(40, 16, "float32", "isotropic", "isotropic", batch=(37,), shared="H"), "mean covariance"),
    (Case(9, 70, "float64", "isotropic", "dense", batch=(2, 37), models=(37,), shared="H noise"), "mean variances"),
    # One H, and masks or weights each
    (Case(9, 70, "complex64", masked=True, **LEVELS), "mean factor"),
    (Case(3, 11, "float32", batch=(37,), masked=True, shared="H prior noise"), "variances mean"),
    (Case(6, 11, "complex128", "isotropic", batch=(37,), masked=True, exact=True, shared="H"), "covariance"),
    # Few rows
    (Case(35, 2, "complex64", "cholesky", batch=(5,), masked=True), "factor mean"),
    (Case(35, 2, "float32", "diagonal", batch=(5,)), "mean variances factor"),
]
READERS = {
    "mean": lambda mean, cov, var, factor, evidence: (mean, evidence),
    "variances": lambda mean, cov, var, factor, evidence: (mean, var),
    "covariance": lambda mean, cov, var, factor, evidence: (cov,),
    "factor": lambda mean, cov, var, factor, evidence: (factor @ factor.conj().mT, jnp.triu(factor, 1), evidence),
}


def contenders(case, reader, implementation):
    def ours(inputs):
        post, info = case.posterior(inputs, implementation=implementation)
        return READERS[reader](post.mean, post.cov, post.var, post.factor, info.log_evidence)

    def textbook(inputs, xp=jnp):
        mean, cov, evidence = case.answer(inputs, xp)
        if reader == "factor":
            return cov, xp.zeros_like(cov), evidence
        return READERS[reader](mean, cov, xp.diagonal(cov, 0, -2, -1).real, None, evidence)

    return ours, textbook


def assert_close(got, want, case):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_allclose(a, b, atol=(2e-4 if case.dtype in ("float32", "complex64") else 1e-9) * (1 + abs(b).max()))


def implementation_for(case):
    """The kernel keeps small problems with masks to itself."""
    return "xla" if case.masked and case.m < 70 else None


@pytest.mark.parametrize(
    "case, reader",
    [
        pytest.param(case, reader, marks=[pytest.mark.slow] * (i > 0 or "complex128" in case))
        for case, readers in CASES
        for i, reader in enumerate(readers.split())
    ],
    ids=str,
)
def test_values(case, reader):
    ours, textbook = contenders(case, reader, implementation_for(case))
    assert_close(jax.jit(ours)(case.inputs()), textbook(case.inputs(), np), case)


@pytest.mark.slow
@pytest.mark.parametrize("case, reader", [(case, readers.split()[0]) for case, readers in CASES], ids=str)
def test_gradients(case, reader):
    def gradient(function):
        return jax.jit(jax.grad(lambda inputs: sum((abs(a - 0.3) ** 2).sum() for a in function(inputs))))(case.inputs())

    assert_close(*map(gradient, contenders(case, reader, implementation_for(case))), case)


YEARS = 1990 + np.arange(200) / 8
CALENDAR = np.float32(np.stack([YEARS**0, YEARS, np.sin(2 * np.pi * YEARS)], -1))


@pytest.mark.parametrize("pattern", ["levels", "masks"])
def test_calendar_years_with_extreme_and_bad_problems_among_them(implementation, pattern):
    rng = np.random.default_rng(0)
    y, mask = np.float32(draw(rng, 12, 200)), rng.random((12, 200)) < (0.6 if pattern == "masks" else 2)
    level = np.float32([1, 1e-2, 1e12, -1, np.nan, 1, 1, 1, 0.1, 1, 1, np.inf])
    y[5, mask[5].argmax()] = np.nan
    if pattern == "masks":
        mask[6], mask[7] = np.arange(200) < 9, np.arange(200) < 2
    options = dict(mask=mask if pattern == "masks" else None, implementation=implementation, check=False)
    result = jmmse.posterior(Gaussian(np.zeros(3, "f"), np.inf), CALENDAR, y, noise=Isotropic(level), **options)

    status = np.zeros(12, int)
    status[[3, 4, 5, 11]] = Status.INVALID_NOISE, Status.INVALID_NOISE, Status.INVALID_Y, Status.UNDETERMINED
    status[7] = Status.UNDETERMINED if pattern == "masks" else Status.OK
    assert_array_equal(result[1].status, status)
    ok, flat = status == 0, np.broadcast_to(np.diag([np.inf] * 3), (12, 3, 3))
    model = Model(np.zeros((12, 3)), flat, CALENDAR + np.zeros((12, 1, 1)), y, np.where(mask, level[:, None], np.inf))
    answer = precise(jax.tree.map(lambda a: a[ok], model))
    mean_error, cov_error, evidence_error = errors(jax.tree.map(lambda a: a[ok], result), answer)
    assert_array_less(np.maximum(mean_error, cov_error), 2e-3)
    assert_array_less(evidence_error, 1e-5 * abs(answer[2]) + 1e-3)


def test_a_shared_singular_prior_with_every_coordinate_observed():
    rng = np.random.default_rng(0)
    F, y = draw(rng, 30, 4), draw(rng, 40, 30)
    model = Model(np.zeros(30), F @ F.T, np.eye(30), y, np.ones(30))
    result = narrow(model, np.float32).posterior()
    assert_answer(result, model.answer(), 2e-3)
    assert_array_equal(np.triu(result[0].factor, 1), 0)


def test_few_rows_on_a_vague_prior_with_a_flat_coordinate_or_none(implementation):
    model = Model.random(0, 6, 32, 2)
    variances = np.array([1, 1e4, 1e8, 1e12, 1, 1e8])[:, None] * np.ones(32)
    variances[4:, 0] = np.inf
    model = narrow(model._replace(P=np.where(np.eye(32), variances[..., None], 0)), np.float32)
    prior = Gaussian(model.mean, Diagonal(np.float32(variances)))
    result = jmmse.posterior(prior, model.H, model.y, noise=Diagonal(model.r), implementation=implementation)
    assert_answer(result, precise(model), 1e-3)


def test_the_gradient_in_a_precise_row_of_a_shared_float32_model():
    rng = np.random.default_rng(0)
    H, noise = np.float32(draw(rng, 200, 3)), np.float32(np.r_[1e-8, np.ones(199)])
    y = np.float32(draw(rng, 40, 3) @ H.T + draw(rng, 40, 200) * np.sqrt(noise))

    def evidence(y):
        return jmmse.posterior(Gaussian(np.zeros(3, "f"), 1.0), H, y, noise=Diagonal(noise))[1].log_evidence.sum()

    S = np.float64(H) @ H.T + np.diag(noise)
    assert_allclose(jax.jit(jax.grad(evidence))(y), -np.linalg.solve(S, y.T).T, atol=1e-2)


def test_a_noise_level_each_keeps_the_digits_of_a_line_in_calendar_years():
    t = 2000 + np.arange(180) / 1800
    H, centred = np.float32(np.c_[t**0, t, np.cos(t * 900)]), np.c_[t**0, np.float32(t) - 2000, np.cos(t * 900)]
    y = np.float32(t + draw(np.random.default_rng(0), 32, 180))
    prior = Gaussian(np.zeros(3, "f"), Diagonal(np.float32([np.inf, np.inf, 1e6])))
    post, info = jmmse.posterior(prior, H, y, noise=Isotropic(np.ones(32, "f")))
    theta, chi2, *_ = np.linalg.lstsq(centred, np.float64(y.T))
    assert_allclose(info.chi2, chi2, atol=0.1)
    assert_allclose(np.float64(post.mean) @ H.T, theta.T @ centred.T, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("extreme", [1e20, 1e28])
def test_the_gradient_of_one_extreme_prior_scale_among_many(extreme):
    rng = np.random.default_rng(0)
    H, y, scales = narrow((draw(rng, 64, 8), draw(rng, 32, 64), np.r_[extreme, extreme, np.ones(30)]), np.float32)

    def loss(log_scales):
        post, info = jmmse.posterior(Gaussian(np.zeros(8, "f"), Isotropic(jnp.exp(log_scales))), H, y, noise=1.0)
        return (info.log_evidence + post.var.sum(-1))[0]

    # Under a vague prior the evidence falls as the scale to the power n / 2, and the variances stay.
    assert_allclose(jax.grad(loss)(np.log(scales)), np.r_[-4, np.zeros(31)], rtol=1e-4)


@pytest.mark.parametrize("implementation", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_few_rows_and_a_vague_polynomial_keep_each_mean_within_its_deviation(implementation):
    """The last rows nearly repeat each other. The gain of each in turn is then far larger than that of all."""
    rng, (m, n) = np.random.default_rng(0), (12, 60)
    times = np.r_[np.linspace(-1, 1, m - 3), 0.7, 0.701, 0.702]
    H, variances = np.c_[times[:, None] ** np.arange(3), 0.01 * draw(rng, m, n - 3)], np.r_[[1e8] * 3, np.ones(n - 3)]
    y = (variances**0.5 * draw(rng, 2000, n)) @ H.T + draw(rng, 2000, m)

    @jax.jit
    def means(variances, H, y):
        prior = Gaussian(np.zeros(n, np.float32), Diagonal(variances))
        return jmmse.posterior(prior, H, y, noise=1.0, implementation=implementation)[0].mean

    cov = np.linalg.inv(H.T @ H + np.diag(1 / variances))
    error = means(*narrow((variances, H, y), np.float32)) - y @ H @ cov
    assert (abs(error) < 0.05 * np.diag(cov) ** 0.5).all()


@pytest.mark.slow
def test_plain_jax_retries_shared_models_in_slices():
    """An exact row leaves one of three models pending. The slices overlap, and a shared variance counts once."""
    rng = np.random.default_rng(0)
    H, y, noise = draw(rng, 3, 1, 30, 3), draw(rng, 3, 10_001, 30), np.ones((3, 1, 30))
    noise[1, 0, 4] = 0

    def loss(H, y, implementation):
        prior = Gaussian(np.zeros(3), 2.0)
        post, _ = jmmse.posterior(prior, H, y, noise=Diagonal(noise), implementation=implementation)
        return jnp.sin(post.mean).mean() + post.var.mean()

    with_gradient = jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=2)
    program = with_gradient.lower(H, y, "xla").compile()
    assert program.memory_analysis().temp_size_in_bytes < 6 * y.nbytes
    value, gradient = with_gradient(H, y, "native")
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-11), program(H, y), (value, gradient))
    assert_allclose(jax.jit(lambda: jax.jvp(lambda H: loss(H, y, "xla"), (H,), (H,))[1])(), (gradient[0] * H).sum())
