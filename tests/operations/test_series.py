"""The filter and the smoother: their values, their failures and their arguments."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag, companion
from series_reference import random_series, stacked

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Isotropic, Status, kalman_filter, kalman_smoother

WALK = dict(noise=1.0, transition=[[1.0]], process_noise=1.0)
TREND = dict(noise=2.0, transition=[[1.0, 1.0], [0.0, 1.0]], process_noise=0.1)
FLAT = Gaussian(np.zeros(2), np.inf)


def assert_smoothed(result, series, tolerance=1e-9):
    states, info = result
    for got, want in zip((states.mean, states.cov, info.log_evidence, info.chi2), series.smoothed(), strict=True):
        assert_allclose(got, want, atol=tolerance * max(1, abs(want).max()))


# Values


@pytest.mark.parametrize(
    "implementation, complex_",
    [("native", False), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("native", True), ("xla", False)])],
)
def test_every_argument_varies_in_time(implementation, complex_):
    series = random_series(np.random.default_rng(0), 19, 3, 2, complex_, flat=(1,))
    states, info = result = series.run(kalman_smoother, implementation=implementation)
    assert_smoothed(result, series)
    assert_allclose(states.factor, np.linalg.cholesky(states.cov), atol=1e-9)
    assert info.residual_dof == series.seen.sum() - 1 and info.step == -1 and 0 < info.p_value < 1
    filtered, same = series.run(kalman_filter, implementation=implementation)
    assert_allclose(same.log_evidence, info.log_evidence)
    mean, cov, *_ = series.until(17).smoothed()
    assert_allclose(filtered.mean[17], mean[17], atol=1e-9)
    assert_allclose(filtered.cov[17], cov[17], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 2, 4, 5, 15, 32])
def test_every_size(n):
    series = random_series(np.random.default_rng(n), 17 + n % 3, n, 1 + n % 4)
    want = jax.jit(series.smoothed)()

    @jax.jit
    def last(numbers, seen):
        states, info = series._replace(**numbers, seen=seen).run(kalman_smoother)
        return states.mean[-1], states.cov[-1], info.log_evidence[-1], info.chi2[-1]

    for count, real, tolerance in (1, np.float64, 1e-9), (5, np.float64, 1e-9), (5, np.float32, 5e-4):
        batch = stacked([series] * count).narrow(real)
        for got, expected in zip(last(batch.numbers, batch.seen), want, strict=True):
            assert_allclose(got, expected, atol=tolerance * max(1, abs(expected).max()))


@pytest.mark.slow
def test_series_that_share_a_model_get_their_own_answers():
    rng = np.random.default_rng(2)
    one = random_series(rng, 19, 3, 2)
    data = dict(y=rng.normal(size=(150, 1, 19, 2)), mean=rng.normal(size=(150, 1, 3)), A=np.stack([one.A, one.A / 2]))
    data["y"][7, 0, 5], one.seen[5] = np.nan, True
    for real, tolerance in (np.float64, 1e-9), (np.float32, 2e-4):
        batch = one._replace(**data).narrow(real)
        states, info = batch.run(kalman_smoother, check=False)
        assert states._cov.factor.shape == (1, 2, 19, 3, 3)
        assert_array_equal(np.argwhere(~info.ok), [[7, 0], [7, 1]])
        assert np.isnan(states.var[7]).all() and np.isnan(states.mean[7]).all()
        for i, j in (0, 1), (149, 0):
            series = one._replace(y=data["y"][i, 0], mean=data["mean"][i, 0], A=data["A"][j])
            assert_smoothed((states[i, j], jax.tree.map(lambda a, at=(i, j): a[at], info)), series, tolerance)


@pytest.mark.slow
def test_every_form_of_covariance():
    rng = np.random.default_rng(3)
    one, v, F = random_series(rng, 19, 3, 3), rng.uniform(1, 2, (19, 3)), rng.normal(size=(3, 4))
    posterior = jmmse.posterior(Gaussian(np.zeros(3), 1.0), F.T, np.zeros(4), noise=1.0)[0]
    forms = [
        (2.0, 2.0, 2 * np.eye(3), 2 * np.eye(3)),
        (Diagonal(v[0]), Diagonal(v), np.diag(v[0]), v[..., None] * np.eye(3)),
        (Factor(F[:, :1]), Isotropic(v[:, 0]), F[:, :1] @ F[:, :1].T, v[:, :1, None] * np.eye(3)),
        (posterior._cov, Factor(F), posterior.cov, F @ F.T),
    ]
    for prior, form, P, matrices in forms:
        series = one._replace(P=P, R=np.broadcast_to(matrices, (19, 3, 3)), Q=np.broadcast_to(matrices, (19, 3, 3)))
        assert_smoothed(series._replace(P=prior, R=form, Q=form).run(kalman_smoother), series)


@pytest.mark.parametrize(
    "build",
    [
        lambda y: sm.tsa.UnobservedComponents(y, "lltrend", seasonal=4, use_exact_diffuse=True),
        lambda y: sm.tsa.SARIMAX(y, order=(1, 1, 1), seasonal_order=(0, 1, 0, 2), use_exact_diffuse=True),
    ],
    ids=["structural", "ARIMA"],
)
def test_a_diffuse_start_as_statsmodels_has_it(build):
    y = np.random.default_rng(4).normal(size=40).cumsum()
    y[[1, 4, 20, 38, 39]] = np.nan
    model = build(y)
    want = model.smooth([0.5, 0.3, 0.7, 0.2][: model.k_params]).smoother_results
    flat = np.diag(want.initial_diffuse_state_cov) > 0
    prior = Gaussian(want.initial_state, want.initial_state_cov + np.diag(np.where(flat, np.inf, 0)))
    Q = model["selection"] @ model["state_cov"] @ model["selection"].T
    arguments = dict(
        noise=model["obs_cov"], transition=model["transition"], process_noise=Q, mask=~np.isnan(y[:, None])
    )
    smoothed, info = kalman_smoother(prior, model["design"], y[:, None], **arguments)
    filtered, _ = kalman_filter(prior, model["design"], y[:, None], **arguments)
    assert_allclose(info.log_evidence, want.llf + flat.sum() * np.log(2 * np.pi) / 2)
    assert_allclose(smoothed.mean, want.smoothed_state.T, atol=1e-8)
    assert_allclose(smoothed.cov, np.moveaxis(want.smoothed_state_cov, -1, 0), atol=1e-7)
    closed = np.isfinite(filtered.var)
    assert closed[want.nobs_diffuse - 1 :].all() and not closed[want.nobs_diffuse - 2].all()
    assert_allclose(filtered.mean[closed], want.filtered_state.T[closed], atol=1e-8)


def test_correlated_noise_over_many_sensors(implementation):
    """The terms of a decorrelated row are its neighbour's alone, however many came before."""
    R = np.float32(0.9 ** abs(np.subtract.outer(np.arange(60), np.arange(60))))
    y, H = np.float32(np.random.default_rng(0).multivariate_normal(np.zeros(60), R, 2)), np.ones((60, 1), "f")
    model = dict(noise=R, transition=np.float32([[1]]), process_noise=1.0, implementation=implementation)
    states, _ = kalman_filter(Gaussian(np.float32([0]), 1.0), H, y, **model)
    weights = np.linalg.solve(np.float64(R), np.ones(60))
    assert_allclose(
        [states.mean[0, 0], states.var[0, 0]], np.array([weights @ y[0], 1]) / (1 + weights.sum()), rtol=1e-3
    )


def test_what_a_flat_start_leaves_open(implementation):
    """The first coordinate stays open, and the second is correlated with the third."""
    prior = Gaussian(np.zeros(3), [[np.inf, 0, 0], [0, 2, 1], [0, 1, 2]])
    model = dict(noise=2.0, transition=[[1.0, 1, 0], [0, 1, 0], [0, 0, 1]], process_noise=0.0)
    states, info = kalman_filter(prior, [[0.0, 1, 0]], [[4.0], [1.0]], implementation=implementation, **model)
    want = [[np.inf, 0, 0], [0, 2 / 3, 1 / 3], [0, 1 / 3, 5 / 3]]
    assert_allclose(states.cov[1], want)
    assert_allclose(states[1].marginal([1, 2]).cov, np.array(want)[1:, 1:])
    assert_allclose(info.log_evidence, Gaussian(np.zeros(2), [[4.0, 2], [2, 4]]).log_prob([4.0, 1.0]))


@pytest.mark.parametrize(
    "implementation, complex_",
    [("native", False), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("native", True), ("xla", False)])],
)
@pytest.mark.slow
def test_a_filter_goes_on_from_a_state_that_is_still_flat(implementation, complex_):
    s = random_series(np.random.default_rng(10), 12, 4, 1, complex_, flat=(0, 1, 3))
    s.seen[:4] = [[True], [False], [True], [True]]
    (mean, cov, log_evidence, _), steps = s.smoothed(), np.arange(12)
    early, _ = s.run(kalman_filter, implementation=implementation)
    for cut in 1, 2, 3:
        _, first = s.until(cut - 1).run(kalman_filter, implementation=implementation)
        prior = early[cut - 1].affine(s.A[cut - 1], s.drift[cut - 1], noise=s.Q[cut - 1])
        H, y, R, A, Q, drift, seen = (np.roll(a, -cut, 0) for a in s[2:-1])  # at one length, to compile once
        model = dict(noise=R, transition=A, process_noise=Q, drift=drift, mask=seen & (steps < 12 - cut)[:, None])
        late, second = kalman_smoother(prior, H, y, implementation=implementation, **model)
        assert np.isinf(prior.var).all()
        assert_allclose(late.mean[:-cut], mean[cut:], atol=1e-8)
        assert_allclose(late.cov[:-cut], cov[cut:], atol=1e-8)
        assert_allclose(first.log_evidence + second.log_evidence, log_evidence)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_a_season_is_resumed_within_its_first_year(real):
    A = block_diag([[1, 1], [0, 0.9]], companion(np.ones(12))).astype(real)
    H, y = real(np.isin(np.arange(13), [0, 2])[None]), real(np.random.default_rng(11).normal(size=(30, 1)))
    model, steps = dict(noise=0.5, transition=A, process_noise=0.1), np.arange(30)[:, None]
    whole, info = kalman_filter(Gaussian(np.zeros(13, real), np.inf), H, y, **model)
    assert_allclose(whole[:12].affine(H).var, 0.5, rtol=1e-4)  # though no component is known
    for cut in 1, 6, 12:
        first = kalman_filter(Gaussian(np.zeros(13, real), np.inf), H, y, mask=steps < cut, **model)[1]
        prior = whole[cut - 1].affine(A, noise=0.1)
        late, second = kalman_filter(prior, H, np.roll(y, -cut), mask=steps < 30 - cut, **model)
        assert_allclose([late.mean[29 - cut], late.std[29 - cut]], [whole.mean[-1], whole.std[-1]], atol=1e-3)
        assert_allclose(first.log_evidence + second.log_evidence, info.log_evidence, rtol=1e-5)


def test_the_smoother_leaves_open_what_the_series_does(implementation):
    """Only the sum of the first two states is seen. The third is forgotten unseen, and the last is damped for long."""
    A, y = np.diag([1, 1, 0, 0.1]), np.random.default_rng(12).normal(size=(400, 1))
    model = dict(noise=2.0, process_noise=0.5, implementation=implementation)
    states, info = kalman_smoother(Gaussian(np.zeros(4), np.inf), [[1.0, 1, 0, 0]], y, transition=A, **model)
    sum_of_two = sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True).smooth([2.0, 1.0])
    assert_allclose(states.var[:2], [[np.inf] * 4, [np.inf, np.inf, 0.5, np.inf]])
    assert np.isinf(states.var[:, 3]).all()
    seen = states.affine([[1.0, 1, 0, 0]])
    assert_allclose(
        [seen.mean[:, 0], seen.var[:, 0]], [*sum_of_two.smoothed_state, *sum_of_two.smoothed_state_cov[0]], atol=1e-7
    )
    assert_allclose(info.log_evidence, sum_of_two.llf + np.log(2 * np.pi) / 2 - np.log(2) / 2)


def test_a_flat_start_stays_flat_under_any_damping(implementation):
    """Both states have a share in the direction that these steps damp by 1e450."""
    A, y = [[0.85, -0.35], [-0.15, 0.65]], np.zeros((1500, 1))
    model = dict(noise=1.0, transition=A, process_noise=1.0, implementation=implementation)
    states, info = kalman_smoother(FLAT, [[1.0, 0.0]], y, mask=y != 0, **model)
    assert info.status == Status.OK and np.isinf(states.var).all()
    assert np.isinf(states.affine([[0.0, 1.0]]).var).all()


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_sine_of_pi_reveals_no_state(real):
    y, sine = real(np.random.default_rng(0).normal(size=(20, 1))), np.sin(np.pi)
    A = real([[[[-1, sine], [-sine, -1]]], [[[-1, 0], [0, -1]]]])
    states, info = kalman_filter(
        Gaussian(real([0, 0]), np.inf), real([[1, 0]]), y, noise=1.0, transition=A, process_noise=0.1
    )
    assert info.log_evidence[0] == info.log_evidence[1] and np.isinf(states.var[..., 1]).all()


def test_a_filter_goes_on_from_its_last_state():
    y = np.random.default_rng(5).normal(size=(40, 1)).cumsum(0)
    whole, info = kalman_filter(FLAT, [[1.0, 0.0]], y, **TREND)
    first, early = kalman_filter(FLAT, [[1.0, 0.0]], y[:20], **TREND)
    rest, late = kalman_filter(first[-1].affine(TREND["transition"], noise=0.1), [[1.0, 0.0]], y[20:], **TREND)
    assert_allclose(rest.mean, whole.mean[20:])
    assert_allclose(early.log_evidence + late.log_evidence, info.log_evidence)


@given(st.integers(0, 2**32 - 1))
def test_smoothing_never_adds_variance_and_units_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    s, units = random_series(rng, 19, 3, 2, flat=(1,)), 10 ** rng.uniform(-6, 6, 3)
    (smoothed, info), (filtered, _) = s.run(kalman_smoother), s.run(kalman_filter)
    assert (smoothed.var <= filtered.var * (1 + 1e-9)).all()
    both = np.outer(units, units)
    changed = dict(P=s.P * both, Q=s.Q * both, H=s.H / units, A=s.A * np.outer(units, 1 / units))
    scaled, other = s._replace(mean=s.mean * units, drift=s.drift * units, **changed).run(kalman_smoother)
    assert_allclose(scaled.mean / units, smoothed.mean, atol=1e-7)
    assert_allclose(other.log_evidence - np.log(units[1]), info.log_evidence, atol=1e-7)


def test_an_exact_row_that_repeats_itself_counts_once(implementation):
    """Flows between two tanks, whose total is observed exactly at each step."""
    rng, f = np.random.default_rng(6), np.float32
    y = np.stack([rng.normal(size=30), np.full(30, 0.7)], -1).astype(f)
    model = dict(noise=Diagonal(f([1, 0])), transition=f([[0.9, 0.3], [0.1, 0.7]]), implementation=implementation)
    model |= dict(process_noise=Factor(f([[0.3], [-0.3]])), check=False)
    once = (np.arange(30)[:, None] == 0) | [True, False]
    wrong = y + f((np.arange(30) == 11)[:, None] * [0, 0.01])
    y, mask = np.stack([y, y, wrong]), np.stack([once, once | True, once | True])
    states, info = kalman_smoother(Gaussian(f([0, 0]), 1.0), f([[1, 0], [0.1, 0.1]]), y, mask=mask, **model)
    assert info.status.tolist() == [0, 0, Status.CONTRADICTORY] and info.step[2] == 11
    assert_allclose(states.mean[1], states.mean[0], atol=1e-5)
    assert_allclose(info.log_evidence[1], info.log_evidence[0], rtol=1e-5)
    assert info.residual_dof[1] == 31


# Failures


@pytest.mark.parametrize(
    "implementation, real",
    [("native", np.float32), ("native", np.float64), pytest.param("xla", np.float32, marks=pytest.mark.slow)],
)
def test_a_bad_value_fails_its_own_series_at_its_own_step(implementation, real):
    one = random_series(np.random.default_rng(7), 19, 3, 2)
    one.seen[[3, 17]], one.seen[8] = True, False
    cases = [
        ("mean", 0, np.nan, Status.INVALID_PRIOR, 0),
        ("P", (1, 1), -1, Status.INVALID_PRIOR, 0),
        ("H", 17, np.inf, Status.INVALID_H, 17),
        ("y", 3, np.nan, Status.INVALID_Y, 3),
        ("y", 3, np.finfo(real).max / 4, Status.OVERFLOW, 3),
        ("R", (3, 0, 1), 50, Status.INVALID_NOISE, 3),
        ("A", 8, np.nan, Status.INVALID_TRANSITION, 8),
        ("drift", 16, np.inf, Status.INVALID_TRANSITION, 16),
        ("Q", (5, 0, 0), -1, Status.INVALID_PROCESS_NOISE, 5),
        ("Q", (5, 0, 0), np.inf, Status.INVALID_PROCESS_NOISE, 5),
        *((name, 8, np.nan, Status.OK, -1) for name in ("H", "y", "R")),  # under the mask
        *((name, 18, np.nan, Status.OK, -1) for name in ("A", "Q", "drift")),  # after the end
    ]
    batch = stacked([one] * 19)
    batch = batch.narrow(real)
    for i, (name, where, value, *_) in enumerate(cases):
        getattr(batch, name)[i][where] = value
    states, info = batch.run(kalman_smoother, check=False, implementation=implementation)
    assert list(zip(info.status, info.step, strict=True))[: len(cases)] == [case[3:] for case in cases]
    assert all(np.isnan(a[~info.ok]).all() for a in (states.mean, states.cov, info.log_evidence))
    assert_allclose(states.mean[info.ok], np.broadcast_to(one.smoothed()[0], (9, 19, 3)), atol=1e-3)


def test_the_message_gives_the_series_and_the_step():
    y = np.zeros((3, 5, 1))
    y[1, 4] = np.nan
    info = jax.jit(lambda y: kalman_filter(Gaussian([0.0], 1.0), [[1.0]], y, **WALK)[1])(y)
    with pytest.raises(jmmse.EstimationError, match=r"at index 1, has status INVALID_Y at step 4: .* mask="):
        pickle.loads(pickle.dumps(info)).raise_if_failed()


# Arguments


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            dict(transition=np.ones((3, 1, 1))),
            r"transition is time.* 3 where y has 5.*\(3, 1\).*\[\.\.\., None, :, :\]",
        ),
        (dict(noise=Isotropic(np.ones(3))), r"noise is time.*\[\.\.\., None\]"),
        (dict(process_noise=Diagonal(np.ones((4, 1)))), "append one more"),
        (dict(drift=np.ones((3, 1))), r"drift is time.*\[\.\.\., None, :\]"),
        (dict(y=np.zeros((3, 5))), r"\(\.\.\., T, 1\).*\[\.\.\., None\]"),
        (dict(y=np.zeros((0, 1))), "at least one step"),
        (dict(mask=np.ones((3, 5), bool)), r"mask must.*\[\.\.\., None\]"),
        (dict(transition=1.0), r"np\.eye\(1\)"),
        (dict(transition=np.ones((1, 1, 5))), "moveaxis"),
        (dict(H=np.ones((2, 1, 1, 1))), r"do not broadcast: y has \(3,\), H has \(2,\)"),
        (dict(y=pd.DataFrame(np.zeros((2, 1)), [1, 2]), mask=pd.DataFrame([True, False], [2, 1])), "for the steps"),
    ],
)
def test_a_wrong_shape_gets_its_mend(changes, message):
    with pytest.raises(ValueError, match=message):
        kalman_filter(Gaussian([0.0], 1.0), **dict(H=[[1.0]], y=np.zeros((3, 5, 1))) | WALK | changes)


def test_gaps_may_be_given_in_three_ways():
    y, prior = np.array([[1.0], [np.nan], [3.0]]), Gaussian([0.0], np.inf)
    seen = np.isfinite(y)
    for data, more in (
        (pd.DataFrame(y), dict(mask=pd.DataFrame(y).notna())),
        (np.ma.masked_invalid(y), {}),
        (y, dict(noise=Diagonal(np.where(seen, 1, np.inf)))),
    ):
        assert_allclose(kalman_smoother(prior, [[1]], data, **WALK | more)[0].mean[:, 0], [1.5, 2, 2.5])


def test_an_empty_batch(implementation):
    states, info = kalman_smoother(FLAT, [[1.0, 0.0]], np.zeros((0, 4, 1)), implementation=implementation, **TREND)
    assert states.cov.shape == (0, 4, 2, 2) and info.ok.shape == (0,)

    def evidence(r):
        return kalman_filter(FLAT, [[1.0, 0.0]], np.zeros((0, 4, 1)), **TREND | dict(noise=r))[1].log_evidence.sum()

    assert jax.grad(evidence)(1.0) == 0


# Transformations


def test_vmap_leaves_a_shared_covariance_unmapped():
    y = np.random.default_rng(8).normal(size=(3, 20, 1))

    def smooth(y):
        return kalman_smoother(FLAT, [[1.0, 0.0]], y, **TREND)[0]

    mapped = jax.vmap(lambda y: (smooth(y).mean, smooth(y)._cov.factor), out_axes=(0, None))(y)
    assert_allclose(mapped[0], smooth(y).mean)
    assert_allclose(mapped[1], smooth(y).factor[0])


@pytest.mark.parametrize("gradient", [False, True])
def test_a_likelihood_keeps_no_history(implementation, gradient):
    def likelihood(q, y, mask):
        model = dict(noise=1.0, transition=0.9 * jnp.eye(6), process_noise=q, implementation=implementation)
        return kalman_filter(Gaussian(jnp.zeros(6), 1.0), jnp.ones((1, 6)), y, mask=mask, **model)[1].log_evidence.sum()

    if gradient and implementation == "xla":
        pytest.skip("reverse mode through a scan stores each step")
    y, mask = (jax.ShapeDtypeStruct((100, 5000, 1), dtype) for dtype in (float, bool))
    compiled = jax.jit(jax.grad(likelihood) if gradient else likelihood).lower(0.1, y, mask).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * y.size


@pytest.mark.slow
def test_an_exported_smoother_takes_any_batch_and_length():
    def smooth(y):
        return kalman_smoother(FLAT, [[1.0, 0.0]], y, **TREND)[0].mean

    exported = jax.export.export(jax.jit(smooth))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 1"), float))
    y = np.random.default_rng(9).normal(size=(3, 20, 1))
    assert_allclose(exported.call(y), smooth(y))
