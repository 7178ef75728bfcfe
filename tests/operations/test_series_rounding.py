"""What status OK means for the states of a series, as its rows and its transition are rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, expm
from series_reference import FLAT, LEVEL, TREND, constant_state, hard_series, precise

from jmmse import Diagonal, Factor, Gaussian, Status, kalman_filter, kalman_smoother, posterior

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


@pytest.mark.parametrize("run", [kalman_filter, kalman_smoother])
@pytest.mark.parametrize("noise", [1e-6, 1e6])
def test_a_small_difference_of_large_states_is_held_to_its_own_deviation(implementation, run, noise):
    """The first state is 100 and a shock, by way of two large constants. Its readings have no error."""
    large, shares = np.geomspace(1e2, 1e6, 200), np.random.default_rng(3).uniform(0.2, 0.4, 200)
    A = np.tile(np.diag([0.0, 1, 1]), (200, 1, 1, 1))
    A[:, 0, 0, 1], A[:, 0, 0, 2] = shares + 100 / large, -shares
    prior, shock = Gaussian(f32(np.c_[np.full(200, 100), large, large]), 0.0), Diagonal(f32([1e-6, 0, 0]))
    model = dict(noise=noise, transition=f32(A), process_noise=shock, check=False, implementation=implementation)
    states, info = run(prior, f32(np.eye(1, 3)), np.full((3, 1), 100, f32), **model)
    errors = abs(states.mean[:, -1, 0] - 100) / states.std[:, -1, 0]
    assert info.ok[:50].all() and errors[info.ok].max() < 0.5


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


def test_a_precise_sensor_among_correlated_ones():
    """The last row is regressed on the precise one with a slope of 1e6, but the state absorbs that one's rounding."""
    sd, H = np.array([1, 1e-6, 1]), np.array([[1.0, 0.3], [0.7, -1.1], [0.2, 0.9]])
    R = 0.9 ** abs(np.subtract.outer(range(3), range(3))) * np.outer(sd, sd)
    y = H @ [3.3, -2.1] + np.linalg.cholesky(R) @ [0.5, -1, 0.3]
    model = dict(noise=f32(R), transition=np.eye(2, dtype=f32), process_noise=1.0)
    states, _ = kalman_filter(Gaussian(f32([0, 0]), 1.0), f32(H), f32(y[None]), **model)
    assert_allclose(states.mean[0], H.T @ np.linalg.solve(H @ H.T + R, y), atol=1e-4)


def test_precise_rows_whose_rounding_is_that_of_one_large_coordinate(implementation):
    """If both rows round the same way, only that coordinate moves, and the transition forgets it. They need not."""
    rng, count, sd = np.random.default_rng(0), 200, 1e-3
    A, H = np.triu(rng.normal(size=(count, 3, 3)), 1), rng.normal(size=(count, 2, 3))
    first = np.c_[10 ** rng.uniform(1, 6, count), rng.normal(size=(count, 2))][..., None]
    y = np.stack([H @ first, H @ A @ first], 1)[..., 0] + sd * rng.normal(size=(count, 2, 2))
    prior = Gaussian(f32([0, 0, 0]), Diagonal(f32([np.inf, 1e6, 1e6])))
    model = dict(noise=sd**2, transition=f32(A[:, None]), process_noise=0.0, implementation=implementation)
    states, info = kalman_filter(prior, f32(H[:, None]), f32(y), check=False, **model)

    rows = np.concatenate([H / sd, H @ A / sd, np.tile(np.eye(3)[1:] / 1e3, (count, 1, 1))], 1)
    root = A @ np.linalg.pinv(rows)
    exact = (root[..., :4] @ y.reshape(count, 4, 1) / sd)[..., 0]
    errors = abs(states.mean[:, 1] - exact)[:, :2] / np.linalg.norm(root, axis=-1)[:, :2]
    assert info.ok[first[:, 0, 0] < 100].all() and errors[info.ok].max() < 0.5
