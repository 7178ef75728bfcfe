"""The planner is a pure function, so its choices are tested without running anything."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jmmse._solver import Form
from jmmse._solver.job import Job, Sharing
from jmmse._solver.plan import Device, Method, cost, is_valid, plan

CPU, PLAIN_JAX = Device(True, True), Device(False, False)


def own(size, n, m, *wanted, **options):
    counts = dict.fromkeys(("problems", "models", "scaled_designs", "weighted_designs"), size)
    return Job(m, n, frozenset(wanted or ["mean"]), **counts | options)


def with_one_H(size, n, m, *wanted, **options):
    return own(size, n, m, *wanted, **dict(scaled_designs=1, weighted_designs=1) | options)


@pytest.mark.parametrize(
    "job, device, steps",
    [
        (own(10**5, 4, 8), CPU, "kernel"),
        (own(10**5, 4, 8), PLAIN_JAX, "information, exchange in float64"),
        (own(100, 300, 100), CPU, "gain, kernel"),
        (own(100, 10**6, 5), PLAIN_JAX, "gain, gain in float64, reduction in float64"),
        (
            own(100, 200, 10, prior_form=Form.FACTOR, prior_columns=200, priors=1, differentiated=True),
            CPU,
            "gain, gain in float64, kernel",
        ),
        (own(1, 3000, 1500, "factor"), CPU, "information, hard gain in float64, exchange in float64"),
        (own(200, 256, 16, "var", view_rows=8, differentiated=True), CPU, "gain, reduction in float64"),
        (own(200, 256, 70, "var", view_rows=40, differentiated=True), CPU, "gain, gain in float64, without view"),
        (with_one_H(10**4, 20, 300, models=1), CPU, "information on a shared model, kernel"),
        (with_one_H(2000, 600, 300, view_rows=50), CPU, "without view"),
        (with_one_H(2000, 600, 300), CPU, "gain on a shared scaled design, kernel"),
        (with_one_H(10**4, 10, 300, scaled_designs=10**4), CPU, "information on a shared weighted design, kernel"),
    ],
)
def test_typical_jobs(job, device, steps):
    assert ", ".join(map(repr, plan(job, device).steps)) == steps


def test_a_shared_factor_is_found_apart_if_the_mean_needs_no_square_matrix():
    wide, tall = (plan(with_one_H(10**4, n, 40, "mean", "factor", models=1), CPU) for n in (400, 20))
    assert wide.factor_apart and wide.steps[0].method == Method.GAIN
    assert not tall.factor_apart


@st.composite
def jobs(draw):
    sizes = sorted(draw(st.lists(st.sampled_from([1, 3, 50, 10**4]), min_size=4, max_size=4)))
    n = draw(st.integers(1, 3000))
    return Job(
        m=draw(st.integers(0, 3000)),
        n=n,
        wanted=draw(st.frozensets(st.sampled_from(["mean", "var", "cov", "factor", "gain", "multiplier", "chi2"]))),
        differentiated=draw(st.booleans()),
        prior_form=draw(st.sampled_from(Form)),
        prior_columns=draw(st.integers(1, 2 * n)),
        may_have_shifts=draw(st.booleans()),
        has_dense_noise=draw(st.booleans()),
        is_single=draw(st.booleans()),
        view_rows=draw(st.none() | st.integers(1, n)),
        **dict(zip(("weighted_designs", "scaled_designs", "models", "problems"), sizes, strict=True)),
    )


@settings(max_examples=300)
@given(jobs(), st.sampled_from([CPU, PLAIN_JAX, Device(True, False, is_gpu=True), Device(False, False, False, False)]))
def test_every_step_is_valid_and_only_the_last_settles_all(job, device):
    steps, factor_apart = plan(job, device)
    assert all(is_valid(step, job.without_factor() if factor_apart else job, device) for step in steps)
    assert [step.is_final for step in steps] == [False] * (len(steps) - 1) + [True]
    assert device.has_float64 or not any(step.in_double and not step.is_final for step in steps)


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("sharing", [own, with_one_H])
def test_the_estimated_time_has_no_cliff(sharing, differentiated):
    def estimate(n):
        job = sharing(64, n, 50, "mean", "var", differentiated=differentiated)
        return cost(plan(job, CPU).steps[0], job, CPU)

    assert all(0.5 < estimate(n + 1) / estimate(n) < 1.5 for n in range(10, 600))
    assert plan(sharing(64, 600, 50), CPU).steps[0].sharing == (Sharing.NOTHING if sharing is own else Sharing.SCALED)
