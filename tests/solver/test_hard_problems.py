"""Right where the textbook formulas are not, and honest where there is no answer.

Nearly all problems are padded to the shape of the regimes, so that "xla" compiles seldom.
"""

import functools

import jax
import numpy as np
import pytest
import regimes
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from reference import Model, assert_answer, dagger, draw, errors, gain_form, narrow, precise, random_cov
from regimes import REGIMES, M, N
from statsmodels.datasets import longley

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Status

SIZE = 16


def padded(P, H, y, r, mean=0.0):
    H, y, r = np.broadcast_to(H, (SIZE, *np.shape(H)[-2:])), *(np.zeros((SIZE, np.shape(H)[-2])) + a for a in (y, r))
    rows = [(0, 0), (0, M - H.shape[1])]
    H, y, r = np.pad(H, [*rows, (0, 0)]), np.pad(y, rows), np.pad(r, rows, constant_values=np.inf)
    return narrow(Model(np.zeros((SIZE, N)) + mean, np.broadcast_to(P, (SIZE, N, N)), H, y, r), np.float32)


def update(prior, model, rows, implementation, **options):
    """`prior` given those rows of `model` only."""
    noise = Diagonal(np.where(np.isin(np.arange(M), rows), model.r, np.float32(np.inf)))
    return jmmse.posterior(prior, model.H, model.y, noise=noise, implementation=implementation, **options)


@functools.cache
def regime(name):
    model = regimes.problems(name, SIZE)
    return model, precise(model)


@pytest.mark.parametrize("name", REGIMES)
@pytest.mark.parametrize("real, scale", [(np.float32, 1), (np.float64, 1e-8)])
def test_regime(implementation, name, real, scale):
    model, answer = regime(name)
    post, info = narrow(model, real).posterior(implementation=implementation)
    assert_answer((post, info), answer, scale * REGIMES[name][1])
    assert_array_equal(post.cov, dagger(np.asarray(post.cov)))
    sd = np.asarray(post.std, float)
    assert_array_less(-10 * np.finfo(real).eps, np.linalg.eigvalsh(post.cov / sd[:, None] / sd[..., None]))


@pytest.mark.parametrize("name", ["prior variance 1e12, 8 rows", "two exact rows", "two rows of noise 1e-10"])
@pytest.mark.parametrize("vaguer", [False, True])
def test_one_row_at_a_time_equals_all_at_once(implementation, name, vaguer):
    model, _ = regime(name)
    model = model._replace(P=model.P * np.float32(1e12 if vaguer and "two" in name else 1 + vaguer))
    belief, log_evidence = Gaussian(model.mean, model.P).expand((SIZE,)), 0
    for row in range(M):
        belief, info = update(belief, model, [row], implementation)
        log_evidence += info.log_evidence
    assert_answer((belief, jmmse.Info(log_evidence, info.status)), precise(model), 1e-3)


@pytest.mark.parametrize("second_row", ["dense", "one coordinate", "the first and one coordinate"])
def test_repeating_exact_rows_changes_nothing(implementation, second_row):
    rng = np.random.default_rng(0)
    H = np.round(64 * draw(rng, SIZE, 2, N)) / 64 + 1 / 128
    H[:, 1] = {"dense": H[:, 1], "one coordinate": np.eye(N)[0]}.get(second_row, H[:, 0] + np.eye(N)[0])
    model = padded(random_cov(rng, SIZE, N), H, (H @ draw(rng, SIZE, N, 1))[..., 0], 0)
    once, _ = model.posterior(implementation=implementation)
    twice, info = update(once, model, [0, 1], implementation)
    assert_allclose(twice.mean, once.mean, atol=1e-5)
    assert_allclose(twice.cov, once.cov, atol=1e-5)
    assert_allclose(info.log_evidence, 0, atol=1e-5)
    if second_row != "dense":
        assert_array_equal(once.var[:, 0], 0)


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_an_exact_row_that_a_singular_prior_implies_adds_nothing(implementation, form):
    rng = np.random.default_rng(0)
    F, mean, H = draw(rng, SIZE, N, 2) * [1, 0.1], draw(rng, SIZE, N), draw(rng, SIZE, 3, N)
    H[:, 0] = np.linalg.svd(F)[0][..., -1]
    y = (H @ (mean[..., None] + F @ draw(rng, SIZE, 2, 1)))[..., 0]
    model = padded(F @ F.mT, H, y, [0, 0, 1], mean)
    prior = Gaussian(model.mean, model.P if form == "dense" else Factor(np.float32(F)))
    prior = prior if form == "dense" else prior.expand((SIZE,))
    answer = gain_form(mean, F @ F.mT, H[:, 1:], y[:, 1:], np.diag([0, 1]))
    # A dense float32 matrix says nothing of a standard deviation some thousand times under the prior's.
    shrinks = (np.diagonal(answer[1], 0, 1, 2) < 1e-6 * (F**2).sum(-1)).any(-1) & (form == "dense")
    result = update(prior, model, range(3), implementation, check=False)
    assert_array_equal(result[1].status, np.where(shrinks, Status.IMPRECISE_COVARIANCE, Status.OK))
    assert_array_less(errors(result, answer)[:, ~shrinks], 3e-3)
    status = update(prior, model._replace(y=model.y + 1), range(3), implementation, check=False)[1].status
    assert_array_equal(status[~shrinks], Status.CONTRADICTORY)


def test_observing_a_known_coordinate_exactly_has_evidence_one(implementation):
    post, info = padded(np.diag([0, 1, 1, 1]), [[2, 0, 0, 0]], 6, 0, [3, 0, 0, 0]).posterior(
        implementation=implementation
    )
    assert_allclose(info.log_evidence, 0, atol=1e-6)
    assert_allclose([post.mean[0], post.var[0]], [[3, 0, 0, 0], [0, 1, 1, 1]])


def test_every_coordinate_observed_exactly_gives_the_prior_density(implementation):
    rng = np.random.default_rng(0)
    model = padded(random_cov(rng, SIZE, N), np.eye(N), draw(rng, SIZE, N), 0)
    post, info = model.posterior(implementation=implementation)
    assert_allclose(post.mean, model.y[:, :N], atol=1e-6)
    assert_array_equal(post.cov, 0)
    assert_allclose(info.log_evidence, precise(model)[2], atol=1e-4)


def test_two_flat_coordinates_in_one_row_are_undetermined(implementation):
    """Eliminating the other coordinates first would leave rounding errors that pass for data."""
    rng = np.random.default_rng(0)
    H = draw(rng, SIZE, 3, N) * [[1, 1, 1, 1], [0, 1, 0, 0], [0, 1, 0, 0]]
    _, info = padded(np.diag([1e8, 1e7, np.inf, np.inf]), H, 1, 1).posterior(implementation=implementation, check=False)
    assert_array_equal(info.status, Status.UNDETERMINED)


@pytest.mark.parametrize("design", ["twin columns", "twin rows", "sparse"])
def test_an_answer_without_a_correct_digit_is_never_ok(implementation, design):
    rng = np.random.default_rng(0)
    H, gap = draw(rng, SIZE, 3, N), np.logspace(-9, -2, SIZE)[:, None]
    if design == "twin columns":
        H = draw(rng, SIZE, M, N)
        H[..., 1] = H[..., 0] + gap * H[..., 1]
    elif design == "twin rows":
        H[:, 1] = H[:, 0] + gap * H[:, 1]
    else:  # a row that is exactly a multiple of another, behind a stronger one that fills both in
        H *= [[9, 30, 9, 9], [0, 1, 0, 0], [0, 1, 0, 0]]
        H[:, 0, 1] = 100
    variance = 1e18 if design != "sparse" else 1 / gap[..., None] ** 2
    model = padded(variance * np.eye(N), H, 0, 1)
    post, info = model.posterior(implementation=implementation, check=False)
    # No rounding changes a zero, so the sparse design has an answer however vague its prior.
    assert set(info.status.tolist()) == {Status.OK} | ({Status.ILL_CONDITIONED} if design != "sparse" else set())
    assert_array_less(errors((post, info), precise(model))[1, info.ok], 0.3)


def test_longley_matches_exact_arithmetic():
    data = longley.load()
    H = np.column_stack([np.ones(16), data.exog])
    model = Model(np.zeros((1, 7)), np.diag([np.inf] * 7)[None], H[None], np.array([data.endog]), np.full((1, 16), 9e4))
    assert_answer(model.posterior(), precise(model), 1e-9)


def long_series(rows):
    rng = np.random.default_rng(0)
    H = np.float32(rng.uniform(size=(2, rows, 3)))
    y = np.float32(H.sum(-1) + 0.1 * draw(rng, 2, rows))
    wide = np.float64(H)
    cov = np.linalg.inv(wide.mT @ wide / 0.01 + 1e-6 * np.eye(3))
    return H, y, ((cov @ wide.mT @ y[..., None])[..., 0] / 0.01, cov, 0)


def test_100000_rows_in_float32(implementation):
    H, y, answer = long_series(100_000)
    result = jmmse.posterior(Gaussian(np.zeros(3, "f"), 1e6), H, y, noise=0.01, implementation=implementation)
    assert result[0].mean.dtype == np.float32
    assert_array_less(errors(result, answer)[:2].max(-1), [5e-3, 1e-4])


def test_10000_updates_in_float32():
    H, y, answer = long_series(10_000)

    def step(belief, row):
        return jmmse.posterior(belief, row[0][:, None], row[1][:, None], noise=0.01)

    post, info = jax.lax.scan(step, Gaussian(np.zeros(3, "f"), 1e6).expand((2,)), (H.swapaxes(0, 1), y.T))
    assert info.ok.all() and post.mean.dtype == np.float32
    assert_array_less(errors((post, jax.tree.map(lambda a: a[-1], info)), answer)[:2].max(-1), [3e-2, 3e-3])


def test_exact_data_under_a_prior_that_is_singular_only_by_rounding(implementation):
    """Two observed sites nearly coincide. They tell a smooth field's slope, which its rounded kernel has lost."""
    rng = np.random.default_rng(0)
    sites = rng.uniform(0, 1, (SIZE, N))
    sites[:, 1] = sites[:, 0] + rng.uniform(1e-5, 3e-4, SIZE)
    distance = abs(sites[:, :, None] - sites[:, None, :])
    P = (1 + distance) * np.exp(-distance)
    truth = (np.linalg.cholesky(P) @ draw(rng, SIZE, N, 1))[..., 0]
    _, info = padded(P, np.eye(N)[:-1], truth[:, :-1], 0.0).posterior(implementation=implementation, check=False)
    assert_array_equal(info.status, Status.IMPRECISE_COVARIANCE)
    post, _ = padded(P, np.eye(N)[:-1], truth[:, :-1], 1e-4).posterior(implementation=implementation)
    assert_array_less(abs(post.mean - truth), 4 * post.std)


@pytest.mark.parametrize("vague", [[np.inf], [1e12], [1e14, 1e10]])
def test_a_precise_row_that_barely_sees_a_vague_coordinate(implementation, vague):
    model, k = Model.random(0, 12, 4, 6), len(vague)
    model.P[:] = np.diag(vague + [1] * (4 - k))
    model.H[:, 0, :k] *= np.geomspace(1e-7, 1e-3, 12)[:, None]
    model.r[:, 0] = [0, 1e-12] * 6
    model = narrow(model, np.float32)
    assert_answer(model.posterior(implementation=implementation), precise(model), 1e-3)
