"""What status OK means for a series, against the textbook in 300 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, expm
from series_reference import hard_series, precise

from jmmse import Diagonal, Factor, Gaussian, Status, kalman_filter, kalman_leave_one_out, kalman_smoother, posterior

f32 = np.float32


def run_batch(run, cases, real, implementation):
    *numbers, seen = (np.stack(a) for a in zip(*cases, strict=True))
    mean, variances, H, y, r, A, F = (a.astype(real) for a in numbers)
    model = dict(noise=Diagonal(r[:, None]), transition=A[:, None], process_noise=Factor(F[:, None]), mask=seen)
    return run(Gaussian(mean, Diagonal(variances)), H, y, check=False, implementation=implementation, **model)


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_an_answer_in_float32_is_right_for_the_numbers_that_were_meant(count):
    cases = [hard_series(np.random.default_rng(seed)) for seed in range(count)]
    answers = [precise(*case) for case in cases]

    def is_right(got_mean, got_sd, case, mean, var):
        # The reference takes the last bit of a float64 for information, and an sd beside exact rows may die away
        # below the rounding of its mean or of the data.
        sd, died_away = np.sqrt(var), np.maximum(1e-5 * abs(mean), 2**-24 * abs(case[3][case[7]]).max(initial=0))
        judged = np.isfinite(got_sd) & (sd > died_away * (case[4][0] == 0) + 1e-15)
        carried = 2**-23 * abs(mean) * (case[0] != 0)  # from the prior mean
        close = (abs(got_mean - mean) <= 0.5 * sd + carried) & np.isclose(got_sd, sd, rtol=0.1, atol=0)
        return close[judged].all(), judged.sum()

    for which, run in enumerate([kalman_filter, kalman_smoother]):
        states, info = run_batch(run, cases, f32, "native")
        means, sds, compared = np.asarray(states.mean), np.asarray(states.std), 0
        for i in np.flatnonzero(info.ok):
            right, judged = is_right(means[i], sds[i], cases[i], *answers[i][which])
            assert right, i
            compared += judged
        assert compared > 0.6 * means.size


@pytest.mark.slow
@pytest.mark.parametrize("run, real", [(kalman_filter, np.float64), (kalman_smoother, f32)])
def test_the_kernel_and_the_definition_agree_on_hard_series(run, real):
    cases = [hard_series(np.random.default_rng(seed)) for seed in range(400)]
    (ours, info), (plain, plain_info) = (run_batch(run, cases, real, name) for name in ("native", "xla"))
    assert (info.status == plain_info.status).mean() > 0.99 and (info.step == plain_info.step).mean() > 0.98
    both = np.asarray(info.ok & plain_info.ok)
    sd, other_sd = np.asarray(ours.std)[both], np.asarray(plain.std)[both]
    assert (np.isinf(sd) == np.isinf(other_sd)).mean() > 0.999
    judged = np.isfinite(sd + other_sd) & (sd > 1e-6 * abs(ours.mean[both]) + 1e-9)
    # The kernel may stay in float32, where exact rows leave an sd of a few roundings.
    allowed = np.array([0.5 if (case[4] == 0).any() else 0.1 for case in cases])[both, None, None] * sd
    assert (abs(ours.mean - plain.mean)[both] <= allowed)[judged].all()
    assert_allclose(sd[judged], other_sd[judged], rtol=0.02)


def level(y, q, variance=np.inf, a=1.0):
    model = dict(noise=1.0, transition=f32([[a]]), process_noise=q, check=False)
    return kalman_smoother(Gaussian(f32([0]), variance), f32([[1]]), f32(y)[:, None], **model)


def test_an_offset_is_judged_by_how_much_the_filter_remembers():
    y = 1e5 + np.random.default_rng(0).normal(size=20_000)
    assert level(y, 1.0)[1].ok
    assert level(y, 0.0)[1].status == Status.IMPRECISE_Y
    states, _ = level(y - 1e5, 0.0, 100.0)
    assert_allclose(states.mean, y.mean() - 1e5, atol=1e-4)
    assert_allclose(states.var, 1 / 20_000, rtol=1e-3)


def test_a_large_state_that_is_carried_too_long_is_refused():
    steps, a = np.arange(20_000), 1 - 1e-6
    y = 100 * a**steps + np.random.default_rng(1).normal(size=20_000)
    assert level(y, 0.0, a=a)[1].status == Status.ILL_CONDITIONED
    assert level(y, 1e-3, a=a)[1].ok


@pytest.mark.parametrize("real", [f32, np.float64])
@pytest.mark.parametrize("run", [kalman_filter, kalman_smoother])
def test_a_variance_may_die_away(run, real):
    """ARIMA seen exactly, on a walk, on a constant and on zeros, for long enough that the variances underflow."""
    y = np.random.default_rng(2).normal(size=(3, 3000, 1)).cumsum(1) * [[[1]], [[0]], [[0]]] + [[[50]], [[50]], [[0]]]
    A, F = real([[1, 1, 0], [0, 0.6, 1], [0, 0, 0]]), real([[0], [1], [0.4]])
    prior = Gaussian(np.zeros(3, real), Diagonal(real([np.inf, 1, 1])))
    states, info = run(prior, real([[1, 1, 0]]), real(y), noise=0.0, transition=A, process_noise=F @ F.T)
    assert_allclose(states.mean[..., :2].sum(-1), y[..., 0], atol=1e-4)
    assert (states.var[:, -1] < 1e-6).all() and np.isfinite(info.log_evidence).all()


def test_a_dense_prior_that_rounding_made_singular_is_refused():
    F = np.c_[np.full(2, 1e4), np.eye(2)]
    y, model = np.zeros((5, 1), f32), dict(noise=1.0, transition=np.eye(2, dtype=f32), process_noise=0.0, check=False)
    _, info = kalman_filter(Gaussian(f32([0, 0]), f32(F @ F.T)), f32([[1, 0]]), y, **model)
    assert info.status == Status.IMPRECISE_COVARIANCE
    states, _ = kalman_filter(Gaussian(f32([0, 0]), Factor(f32(F))), f32([[1, 0]]), y, **model)
    assert_allclose(states.var[-1], [0.2, 2.2], rtol=1e-3)


TREND, LEVEL, FLAT = f32([[1, 1], [0, 1]]), f32([[1, 0]]), Gaussian(f32([0, 0]), np.inf)


def test_exact_readings_are_rounded_like_any_others(implementation):
    """A trend on 0 and on 1e6. Then a moving average from a known start, which is invertible or not."""
    w = np.r_[0, np.random.default_rng(3).normal(size=79)]
    y = [offset + 0.01 * np.arange(80) for offset in (0, 1e6)] + [w + k * np.r_[0, w[:-1]] for k in (0.8, 1.2)]
    A, F = [TREND] * 2 + [np.eye(2, k=1)] * 2, [np.diag([1e-3, 1e-4])] * 2 + [[[1, 0], [k, 0]] for k in (0.8, 1.2)]
    model = dict(noise=0.0, transition=f32(A)[:, None], process_noise=Factor(f32(F)[:, None]), check=False)
    prior = Gaussian(f32([0, 0]), Diagonal(f32([[np.inf], [np.inf], [0], [0]]) * np.ones(2, f32)))

    def run(y):
        states, info = kalman_filter(prior, LEVEL, y, implementation=implementation, **model)
        return states.mean[::2, -1, 1], info.status

    for last, status in run(f32(y)[..., None]), jax.jit(run)(f32(y)[..., None]):  # the second reads no variance
        assert status.tolist() == [0, Status.ILL_CONDITIONED] * 2
        assert_allclose(last, [0.01, 0.8 * w[-1]], rtol=1e-4)


def constant_state(prior, H, y, noise, implementation):
    model = dict(transition=np.eye(H.shape[-1], dtype=f32), process_noise=0.0, implementation=implementation)
    states, info = kalman_filter(prior, f32(H), f32(y), noise=noise, check=False, **model)
    return np.asarray(states.mean[..., -1, :]), np.asarray(states.std[..., -1, :]), np.asarray(info.ok)


@pytest.mark.parametrize("prior_var", [4.0, 1e8, np.inf])
def test_nearly_dependent_exact_rows_leave_a_coordinate_its_own_digits(implementation, prior_var):
    rng = np.random.default_rng(4)
    H = np.stack([np.ones((60, 2)), np.geomspace(1, 3000, 60)[:, None] + rng.normal(size=(60, 2))], -1)[:, :, None]
    mean, _, ok = constant_state(Gaussian(f32([0, 0]), f32(prior_var)), H, H @ [1.1, 2.3], 0.0, implementation)
    assert ok[:15].all()
    assert_allclose(mean[ok], np.broadcast_to([1.1, 2.3], (ok.sum(), 2)), rtol=2**-8)


def test_exact_rows_may_be_rounded_in_any_way(implementation):
    """Two readings at each step soon determine a wandering intercept and three constants, on columns far from 0."""
    rng, size = np.random.default_rng(9), 6000
    offsets = np.geomspace(10, 1000, size)[:, None, None, None] * [1, 1, 0]
    H = np.concatenate([np.ones((size, 6, 2, 1)), offsets + rng.normal(size=(size, 6, 2, 3))], -1)
    theta = 1 + (rng.normal(size=(size, 6, 4)) * np.eye(1, 4)).cumsum(1)
    y, shocks = (H @ theta[..., None])[..., 0], Diagonal(np.eye(4, dtype=f32)[0])
    model = dict(noise=0.0, transition=np.eye(4, dtype=f32), process_noise=shocks, implementation=implementation)
    states, info = kalman_filter(Gaussian(np.zeros(4, f32), 1e10), f32(H), f32(y), check=False, **model)
    errors = abs(states.mean[:, -1] - theta[:, -1]) / abs(theta).max((1, 2))[:, None]
    assert info.ok[:600].mean() > 0.5 and errors[info.ok].max() < 2**-8


def test_the_mean_of_an_open_coordinate_excuses_no_later_error(implementation):
    """The first of two exact rows reads a moving average that is not invertible, so errors grow by 1.8 at each step.

    The first state starts at 1e6. While they are open, the others' means are of that size too.
    """
    H, w, steps = np.array([[0.9, 0.5, -1.1], [-0.2, 0.4, -0.4]]), np.sin(np.arange(40.0)), np.arange(4, 40)
    theta, seen = np.c_[np.r_[1e6, w[:-1]], w, 0 * w], np.dstack([np.arange(40) < steps[:, None]] * 2)
    model = dict(noise=0.0, transition=np.eye(3, k=1, dtype=f32), process_noise=Diagonal(f32([0, 1, 0])), mask=seen)
    start = Gaussian(f32([0, 0, 0]), np.inf)
    states, info = kalman_filter(start, f32(H), f32(theta @ H.T), check=False, implementation=implementation, **model)
    errors = abs(states.mean[np.arange(len(steps)), steps - 1] - theta[steps - 1])
    assert info.ok[:3].all() and errors[info.ok].max() < 2**-8


def test_a_start_that_only_the_smoother_determines_has_digits_of_its_own(implementation):
    """The second state passes to the first, and is then 0 for good."""
    model = dict(noise=0.0, transition=np.eye(2, k=1), process_noise=0.0, implementation=implementation)
    states, _ = kalman_smoother(Gaussian(np.zeros(2), np.inf), [[0.3, 0.7]], [[1.1], [0.4], [0.0]], **model)
    assert_allclose(states.mean[0], np.linalg.solve([[0.3, 0.7], [0, 0.3]], [1.1, 0.4]))


def test_a_season_with_a_known_zero_is_not_refused_for_its_residue(implementation):
    """With no process noise, the zero comes round as the residue of a sum, and so does its variance."""
    A, size = np.vstack([-np.ones(5), np.eye(4, 5)]), 40
    rng = np.random.default_rng(15)
    start = Gaussian(np.zeros(5), Diagonal(rng.uniform(1, 9, (size, 5)) * [1, 0, 1, 0, 1]))
    model = dict(noise=0.01, transition=A, process_noise=0.0, implementation=implementation)
    y = np.tile(rng.normal(size=(size, 6, 1)) * 3, (1, 20, 1))
    assert kalman_filter(start, np.eye(1, 5), y, check=False, **model)[1].ok.all()


@pytest.mark.slow
def test_forward_mode_beside_nearly_parallel_exact_rows():
    """The rows determine each state, so the evidence is that of its steps, and no mean moves."""
    rng = np.random.default_rng(10)
    H = np.concatenate([np.ones((20, 6, 3, 1)), 1e4 + rng.normal(size=(20, 6, 3, 2))], -1)
    theta = rng.normal(size=(20, 6, 3)).cumsum(1)
    y = (H @ theta[..., None])[..., 0]

    def run(variance):
        model = dict(noise=0.0, transition=np.eye(3), process_noise=variance, check=False)
        states, info = kalman_smoother(Gaussian(np.zeros(3), 1.0), H, y, **model)
        return (info.log_evidence, states.mean), info.ok

    _, (slope, shift), ok = jax.jvp(run, (1.0,), (1.0,), has_aux=True)
    assert ok.mean() > 0.3
    assert_allclose(slope[ok], ((np.diff(theta, axis=1) ** 2 - 1) / 2).sum((1, 2))[ok], atol=0.02)
    assert_allclose(shift[ok], 0, atol=1e-3)


def test_nearly_parallel_precise_rows_may_be_rounded_in_opposite_ways(implementation):
    """The first is the less precise, and sets the slope's sd."""
    rng, sd = np.random.default_rng(5), np.geomspace(1e-4, 1e-8, 60)[:, None] * [1, 0.01]
    H = np.array([[1, 0.5], [1, 0.501]])
    y = (np.c_[rng.uniform(10, 20, 60), np.ones(60)] @ H.T)[:, None]
    prior, noise = Gaussian(f32([0, 0]), Diagonal(f32([400, 1]))), Diagonal(f32(sd[:, None] ** 2))
    mean, std, ok = constant_state(prior, H, y, noise, implementation)
    assert ok[:5].all() and (abs(mean[ok, 1] - 1) < 0.5 * std[ok, 1]).all()


@pytest.mark.parametrize("prior_sd, exact_rows", [(1e2, 0), (1e6, 0), (1e6, 1)])
def test_precise_rows_on_large_columns_leave_what_posterior_leaves(implementation, prior_sd, exact_rows):
    """The first rows shrink a coordinate by up to 1e9, and the later ones see what rounding has left in its place."""
    rng = np.random.default_rng(8)
    F = f32(prior_sd * rng.normal(size=(500, 3, 3)))
    H = f32((rng.normal(size=(500, 4, 3)) + 10 ** rng.uniform(0, 3, (500, 1, 3))) * [1, 1e-3, 1e2])
    noise = f32(np.where(np.arange(4) < exact_rows, 0, 10 ** rng.uniform(-6, 0, (500, 4))))
    prior, y = Gaussian(np.zeros(3, f32), Factor(F)), np.zeros((500, 4))
    _, std, ok = constant_state(prior, H[:, None], y[:, None], Diagonal(noise[:, None]), implementation)
    wide = Gaussian(np.zeros(3), Factor(np.float64(F)))
    post, _ = posterior(wide, np.float64(H), y, noise=Diagonal(np.float64(noise)))
    assert ok.mean() > 0.9
    assert_allclose(std[ok], post.std[ok], rtol=0.02)


def test_a_dense_prior_is_singular_although_no_pivot_shows_it(implementation):
    """Two coordinates nearly repeat each other, and their difference determines the third."""
    F = np.random.default_rng(6).normal(size=(200, 3, 2))
    F[:, 1] = F[:, 0] + 0.02 * F[:, 1]
    noise, y = 1e-9, np.zeros((1, 2))
    _, std, ok = constant_state(Gaussian(f32([0, 0, 0]), f32(F @ F.mT)), np.eye(2, 3), y, noise, implementation)
    cov = F @ np.linalg.inv(np.eye(2) + F[:, :2].mT @ F[:, :2] / noise) @ F.mT
    assert_allclose(std[ok], np.sqrt(np.diagonal(cov, axis1=1, axis2=2))[ok], rtol=0.1)
    assert constant_state(Gaussian(f32([0, 0, 0]), f32(F @ F.mT)), np.eye(2, 3), y, 0.1, implementation)[2].all()


def test_data_that_take_away_a_variance_which_rounding_made_are_refused(implementation):
    """The same prior, so vague that its rounding alone has more variance than the readings leave."""
    F = np.random.default_rng(6).normal(size=(200, 3, 2))
    F[:, 1] = F[:, 0] + 0.05 * F[:, 1]
    prior = Gaussian(f32([0, 0, 0]), f32(1e10 * F @ F.mT))
    assert not constant_state(prior, np.eye(3), np.zeros((1, 3)), 1.0, implementation)[2].any()


def test_exact_readings_heed_what_a_dense_process_noise_may_hide(implementation):
    """They see two shocks whole, and would leave of a third, which rounding hides, all the variance that there is."""
    shocks = np.random.default_rng(7).normal(size=(3, 3)) * [1, 1, 1e-4]
    y, start = np.zeros((8, 2)), Gaussian(f32([0, 0, 0]), 0.0)

    def run(process_noise):
        model = dict(noise=0.0, transition=f32(np.eye(3) / 2), process_noise=process_noise, check=False)
        return kalman_filter(start, f32(np.eye(2, 3)), f32(y), implementation=implementation, **model)

    assert run(f32(shocks @ shocks.T))[1].status == Status.IMPRECISE_COVARIANCE
    unseen_sd = np.linalg.cholesky(shocks @ shocks.T)[2, 2]
    assert_allclose(run(Factor(f32(shocks)))[0].std[1], [0, 0, unseen_sd], rtol=0.01)


def test_what_a_dense_process_noise_may_hide_adds_up_as_a_noise(implementation):
    """Three shares wander but keep their sum. Errors that all went one way would soon outgrow the filter's sd."""
    Q, y = (np.eye(3) - 1 / 3) / 100, np.zeros((5000, 2), f32)
    model = dict(noise=0.01, transition=np.eye(3, dtype=f32), process_noise=f32(Q), implementation=implementation)
    states, _ = kalman_filter(Gaussian(f32([0, 0, 0]), 0.0), f32(np.eye(2, 3)), y, **model)
    assert_allclose(states.var[-1, 2], states.cov[-1, :2, :2].sum(), rtol=1e-4)


def test_a_state_that_grows_later_does_not_excuse_the_errors_of_an_early_one(implementation):
    growth, steps = np.linspace(1.01, 1.25, 40), np.arange(40)
    shear, turn = np.array([[1, 0], [-1.6, 0.3]]), expm(np.array([[0, 2.2], [-2.2, 0]]))
    A = growth[:, None, None] * (shear @ turn @ np.linalg.inv(shear))
    design = np.stack([np.linalg.matrix_power(A, t)[:, 0] for t in steps], 1)
    y = design @ [60.0, 0.0]
    model = dict(noise=1.0, transition=f32(A)[:, None], process_noise=0.0, check=False, implementation=implementation)
    states, info = kalman_smoother(Gaussian(f32([60, 0]), 1.0), LEVEL, f32(y)[..., None], **model)
    ok = np.asarray(info.ok)
    assert ok[:3].all() and (abs(states.mean[:, 0] - f32([60, 0]))[ok] < 0.5 * states.std[:, 0][ok]).all()


@pytest.mark.parametrize(
    "implementation, steps, largest",
    [("native", 400, 1e5), ("native", 3000, 300), pytest.param("xla", 200, 1e5, marks=pytest.mark.slow)],
)
def test_the_rounding_of_a_transition_adds_up_in_its_lasting_mode(implementation, steps, largest):
    """The other modes die. The readings have no error, so the means should have none.

    The longest case stays on the kernel's fast path, where the states are small.
    """
    rng, size, n = np.random.default_rng(12), 600, 4
    modes = rng.normal(size=(size, n, n))
    growth = np.c_[rng.choice([-1, 1], size) * (1 - 1e-4), rng.uniform(-0.95, 0.95, (size, n - 1))]
    A = modes * growth[:, None] @ np.linalg.inv(modes)
    first = np.geomspace(0.1, largest, size)[:, None] * modes[..., 0]
    theta = first[:, None] * (growth[:, :1] ** np.arange(steps))[..., None]
    model = dict(noise=1.0, transition=f32(A)[:, None], process_noise=0.0, check=False, implementation=implementation)
    states, info = kalman_filter(Gaussian(np.zeros(n, f32), np.inf), f32(np.eye(1, n)), f32(theta[..., :1]), **model)
    errors = abs(states.mean - theta) / states.std
    assert info.ok[:50].mean() > 0.7 and errors[info.ok].max() < 0.5


def test_the_evidence_is_nan_if_it_hangs_on_what_a_dense_process_noise_hides(implementation):
    """Two exact sensors see one shock, and perhaps a far smaller one. A true repeat hides nothing."""
    shock, y = f32([[1], [0.3]]), np.arange(5, dtype=f32)[:, None]
    H = f32([np.eye(2), [[1, 0], [1, 0]]])[:, None]
    model = dict(noise=0.0, transition=np.eye(2, dtype=f32), process_noise=shock @ shock.T)
    y = (H @ (y * shock.T)[..., None])[..., 0]
    states, info = kalman_filter(Gaussian(f32([0, 0]), 0.0), H, y, implementation=implementation, **model)
    assert_allclose(states.mean[:, -1], [[4, 1.2]] * 2, rtol=1e-5)
    assert_allclose(info.log_evidence, [np.nan, -2 * (1 + np.log(2 * np.pi))], rtol=1e-5)


def test_a_transition_does_not_round_to_a_whole_number():
    y = f32(1000 * np.exp(-2e-8 * np.arange(10_000))[:, None])
    with jax.enable_x64(False):
        for a, status in (np.exp(-2e-8), Status.ILL_CONDITIONED), (1 - 1e-16, Status.OK):
            model = dict(noise=0.01, transition=[[a]], process_noise=0.0, check=False)
            assert kalman_filter(Gaussian([0.0], np.inf), [[1.0]], y, **model)[1].status == status


def test_a_track_far_from_the_origin():
    y = 5.7e6 + 10 * np.arange(40.0)[:, None] + 3 * np.random.default_rng(4).normal(size=(40, 1))
    F = np.array([[0.4, 0], [0.6, 0.35]])
    model = dict(noise=9.0, transition=TREND, process_noise=Factor(f32(F)))
    states, _ = kalman_filter(FLAT, LEVEL, f32(y), **model)
    (mean, var), *_ = precise(
        [0, 0], [np.inf] * 2, np.tile(np.eye(1, 2), (40, 1, 1)), y, [9], np.float64(TREND), F, y > 0
    )
    assert (abs(states.mean - mean) < 0.3 * np.sqrt(var)).all()


def test_a_slow_cycle_stays_flat_until_the_data_resolve_it(implementation):
    A = block_diag(1, *(expm(np.array([[0, k], [-k, 0]]) * 2 * np.pi / 365) for k in (1, 2)))
    H, y = np.array([[1.0, 1, 0, 1, 0]]), 20 + 2 * np.random.default_rng(5).normal(size=(120, 1))
    model = dict(noise=4.0, transition=f32(A), process_noise=0.01, implementation=implementation)
    states, info = kalman_filter(Gaussian(np.zeros(5, f32), np.inf), f32(H), f32(y), **model)
    (mean, var), _, log_evidence = precise(
        [0] * 5, [np.inf] * 5, np.tile(H, (120, 1, 1)), y, [4], A, np.eye(5) / 10, y > 0
    )
    closed = np.isfinite(states.var)
    assert closed[20:].all() and (abs(states.mean - mean) < 0.5 * np.sqrt(var))[closed].all()
    assert_allclose(states.std[closed], np.sqrt(var[closed]), rtol=0.1)
    assert_allclose(info.log_evidence, log_evidence, atol=0.05)


def test_a_process_noise_is_judged_beside_the_state(implementation):
    Q = f32([[[-1e-9, 1e-7], [1e-7, 1e-3]], [[0, 0], [0, 1e-3]], [[-1e-2, 0], [0, 1e-3]], [[1, 0.5], [0, 1]]])
    model = dict(noise=1.0, transition=TREND, process_noise=Q[:, None], check=False, implementation=implementation)
    states, info = kalman_filter(Gaussian(f32([0, 0]), 1.0), LEVEL, f32([[1], [3], [4]]), **model)
    assert info.status.tolist() == [0, 0, *[Status.INVALID_PROCESS_NOISE] * 2]
    assert_allclose(states.cov[0], states.cov[1], rtol=1e-5)


def test_padding_after_a_flat_start_only_changes_the_volume(implementation):
    """It lowers the evidence by log |det A| a step, and changes no later state."""
    gaps, y = np.array([0, 60, 700]), np.sin(np.arange(30.0))

    def results(phi, y, seen):
        model = dict(noise=0.1, transition=jnp.array([[1, 1], [0, phi]]), process_noise=Diagonal([0.0, 1.0]))
        states, info = kalman_filter(FLAT, LEVEL, y, mask=seen, implementation=implementation, **model)
        return info.log_evidence, (seen * states.mean * (seen.cumsum(0) > 2)).sum()

    padded = np.array([np.roll(np.r_[y + 2, np.zeros(700)], gap) for gap in gaps])[..., None]
    both = jax.vmap(lambda *data: (results(0.3, *data), jax.jacrev(results)(0.3, *data)))
    (evidence, total), (slope, total_slope) = jax.jit(both)(padded, padded != 0)
    assert_allclose([evidence + gaps * np.log(0.3), slope + gaps / 0.3], [[evidence[0]] * 3, [slope[0]] * 3])
    assert_allclose([total, total_slope], [[total[0]] * 3, [total_slope[0]] * 3])


def test_an_open_flat_start_has_no_evidence_after_a_direction_has_left_the_range(implementation):
    """One reading of the sum of two flat states, of which the second is halved at each step."""
    steps = np.array([5, 99, 101])
    model = dict(transition=np.diag([1, 0.5]), process_noise=0.1, mask=np.eye(130, dtype=bool)[steps, :, None])
    start = Gaussian(np.zeros(2), np.inf)
    _, info = kalman_filter(start, [[1.0, 1.0]], np.ones((130, 1)), noise=1.0, implementation=implementation, **model)
    assert_allclose(info.log_evidence, [*-np.log1p(0.25 ** steps[:2]) / 2, np.nan], atol=1e-12)


def test_the_gradient_in_a_vague_prior(implementation):
    def evidence(log_variance):
        model = dict(
            noise=1e-6, transition=f32([[0.8, 0.6], [-0.6, 0.8]]), process_noise=0.0, implementation=implementation
        )
        return kalman_filter(
            Gaussian(f32([0, 0]), jnp.exp(log_variance)), f32([[1, 0.3]]), np.zeros((50, 1), f32), **model
        )[1].log_evidence

    assert_allclose(jax.jit(jax.grad(evidence))(f32(np.log(1e12))), -1, rtol=1e-3)


def test_the_gradient_in_one_shock_that_two_precise_sensors_see(implementation):
    """They tell each shock, so in the log of its size the evidence has the slope Σ (shock² - 1)."""
    shocks, F = np.random.default_rng(13).normal(size=50), np.array([[0.3], [0.7]])
    y = f32(np.r_[0, shocks.cumsum()][:, None] * F.T)

    def evidence(size):
        model = dict(noise=1e-8, transition=np.eye(2, dtype=f32), process_noise=Factor(size * f32(F)))
        start = Gaussian(f32([0, 0]), 0.0)
        return kalman_filter(start, np.eye(2, dtype=f32), y, implementation=implementation, **model)[1].log_evidence

    differentiate = jax.jacfwd if implementation == "xla" else jax.grad
    assert_allclose(jax.jit(differentiate(evidence))(f32(1)), (shocks**2 - 1).sum(), atol=0.02)


@pytest.mark.parametrize("together", [False, True])
def test_a_left_out_reading_beside_far_more_precise_ones(together):
    """Three sensors of one level: in turn, or at once with correlated noise."""
    sd = 10 ** np.random.default_rng(9).uniform(-5, 0, (300, 3))
    R = np.where(np.eye(3), 1, 0.9 * together) * sd[:, None] * sd[..., None]
    steps, m = (1, 3) if together else (3, 1)
    noise = f32(R[:, None]) if together else Diagonal(f32(sd[..., None] ** 2))
    model = dict(noise=noise, transition=f32([[1]]), process_noise=0.0)
    y = np.zeros((300, steps, m), f32)
    left_out, _ = kalman_leave_one_out(Gaussian(f32([0]), 1.0), np.ones((m, 1), f32), y, **model)
    assert_allclose(left_out.var.reshape(300, 3), 1 / np.linalg.inv(R + 1).diagonal(0, 1, 2), rtol=0.02)


def test_a_left_out_reading_is_refused_if_the_others_tell_it_to_within_its_rounding():
    """The state is known, so the filter has nothing to get wrong. Two sensors have nearly the same noise."""
    levels, R = np.array([[1.1], [1.1e3]]), 1e-6 * np.array([[1, 0.9999], [0.9999, 1]])
    y = levels[:, None] * [1, 1.7] + np.random.default_rng(14).multivariate_normal([0, 0], R, 5)
    arguments = Gaussian(f32(levels), 0.0), f32([[1], [1.7]]), f32(y)
    model = dict(noise=f32(R), transition=f32([[1]]), process_noise=0.0, check=False)
    left_out, info = kalman_leave_one_out(*arguments, **model)
    assert kalman_filter(*arguments, **model)[1].ok.all() and info.status.tolist() == [0, Status.IMPRECISE_Y]
    expected = 1.1 * np.array([1, 1.7]) + 0.9999 * (y[0] - 1.1 * np.array([1, 1.7]))[:, ::-1]
    assert (abs(left_out.mean[0] - expected) < 0.5 * left_out.std[0]).all()


@pytest.mark.parametrize("offset, variance", [(3e3, 1.0), (0.0, 1e9)])
def test_the_gradient_of_a_variance_that_the_rows_shrink_far(offset, variance):
    """A regression on an offset column, or from a vague start. The last covariance is C = (I / P + HᵀH)⁻¹."""
    H = f32(np.c_[np.ones(20), offset + np.random.default_rng(10).normal(size=(20, 2))])

    def last_variances(P):
        model = dict(noise=1.0, transition=np.eye(3, dtype=f32), process_noise=0.0)
        return kalman_filter(Gaussian(np.zeros(3, f32), P), H[:, None], np.zeros((20, 1), f32), **model)[0].var[-1]

    C = np.linalg.inv(np.eye(3) / variance + np.float64(H).T @ H)
    slopes = variance * jax.jit(jax.jacrev(last_variances))(f32(variance))
    assert_allclose(slopes / np.diag(C), np.diag(C @ C) / np.diag(C) / variance, atol=1e-3)


def test_a_precise_sensor_among_correlated_ones():
    """The last row is regressed on the precise one with a slope of 1e6, but the state absorbs that one's rounding."""
    sd, H = np.array([1, 1e-6, 1]), np.array([[1.0, 0.3], [0.7, -1.1], [0.2, 0.9]])
    R = 0.9 ** abs(np.subtract.outer(range(3), range(3))) * np.outer(sd, sd)
    y = H @ [3.3, -2.1] + np.linalg.cholesky(R) @ [0.5, -1, 0.3]
    model = dict(noise=f32(R), transition=np.eye(2, dtype=f32), process_noise=1.0)
    states, _ = kalman_filter(Gaussian(f32([0, 0]), 1.0), f32(H), f32(y[None]), **model)
    assert_allclose(states.mean[0], H.T @ np.linalg.solve(H @ H.T + R, y), atol=1e-4)
