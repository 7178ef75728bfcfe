"""Whatever a method accepts of a batch of hard problems is right, for the numbers as they were before rounding."""

from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_less

from jmmse._solver import Form, Problem, solve
from jmmse._solver.factor import Request, Routines, solve_by
from jmmse._solver.job import Sharing
from jmmse._solver.plan import KERNEL, REDUCTION, WITHOUT_VIEW, Method, Step
from jmmse._solver.primitives import Forced

MODELS, DATA = 20_000, 3
STEPS = [Step(method, sharing) for method in (Method.INFORMATION, Method.GAIN) for sharing in Sharing]
STEPS[STEPS.index(Step(Method.GAIN, Sharing.WEIGHTED))] = Step(Method.GAIN, in_double=True)


def hard_problems(rng, m, n, sharing):
    """Offsets, polynomials, nearly repeated rows and columns, vague and flat coordinates, and any units."""

    def normal(*shape):
        return rng.normal(size=shape)

    def sometimes(share, low, high, otherwise=1.0, *axes):
        """For a share of the models, numbers between two powers of 10."""
        powers = 10 ** rng.uniform(low, high, (MODELS, *(axes or (1, 1, 1))))
        return np.where(rng.random((MODELS, 1, 1, 1)) < share, powers, otherwise)

    def blend(a, b, distance):
        return np.where(distance > 0, b + distance * normal(*a.shape), a)

    H, first = normal(MODELS, 1, m, n) + sometimes(0.2, -1, 4, 0.0), np.arange(n)[:, None] < 4
    times = np.sort(rng.random((MODELS, 1, m, 1)), 2) * sometimes(1, -1, 0) + 1
    H[..., :4] = np.where(sometimes(0.3, 0, 0, 0.0), times ** np.arange(4), H[..., :4])
    H[..., 1:2] = blend(H[..., 1:2], H[..., :1], sometimes(0.1, -7, 0, 0.0))
    H[:, :, -1:] = blend(H[:, :, -1:], H[:, :, -2:-1], sometimes(0.3, -5, 0, 0.0))
    is_special = first & (rng.random((MODELS, 1, n, 1)) < 0.5)
    variances = np.where(is_special, sometimes(0.6, 2, 10), sometimes(1, -4, 1))
    is_flat = is_special & (rng.random((MODELS, 1, 1, 1)) < 0.4)
    noise = sometimes(0.3, -5, 2, 1.0, DATA if sharing == Sharing.WEIGHTED else 1, m, 1)
    if sharing == Sharing.SCALED:
        variances, noise = (
            variances * 2.0 ** rng.integers(-9, 9, (MODELS, DATA, 1, 1)),
            sometimes(1, -2, 2, 1, DATA, 1, 1),
        )
    mean = normal(MODELS, DATA, n, 1) * sometimes(0.3, 0, 0, 0.0)
    theta = mean + np.where(is_flat, sometimes(1, -1, 6), variances**0.5) * normal(MODELS, DATA, n, 1)
    y, unit = H @ theta + noise**0.5 * normal(MODELS, DATA, m, 1), sometimes(0.3, -6, 6, 1.0, 1, n, 1)
    view = np.concatenate([H[:, :, :1], normal(MODELS, 1, 1, n)], 2)
    prior = np.where(is_flat, np.inf, variances * unit**2)
    return dict(mean=mean * unit, prior=prior, H=H / unit.mT, y=y, noise=noise, view=view / unit.mT)


def as_problem(inputs, dtype):
    arrays = {name: jnp.asarray(a, dtype) for name, a in inputs.items()}
    return Problem(**arrays, slack=None, mask=None, prior_form=Form.DIAGONAL, noise_form=Form.DIAGONAL)


def cases():
    for step in STEPS:
        yield pytest.param(step, False, id=str(step))
        if step.method == Method.GAIN and not step.has_design:
            yield pytest.param(step, True, id=f"{step}, of a view")


@pytest.mark.slow
@pytest.mark.parametrize("step, has_view", list(cases()))
def test_means_deviations_and_evidences(step, has_view):
    m, n = (7, 12) if step.method == Method.GAIN else (9, 5)
    inputs = hard_problems(np.random.default_rng(0), m, n, step.sharing)
    inputs = inputs if has_view else {name: a for name, a in inputs.items() if name != "view"}
    want = jax.jit(lambda p: solve(p, Forced(WITHOUT_VIEW if has_view else KERNEL)))(as_problem(inputs, np.float64))
    for wanted in ["mean"], ["mean", "var", "log_evidence"]:
        run = jax.jit(lambda p, wanted=wanted: solve_by(step, p, Request(wanted, Routines(True)), None))
        got = run(as_problem(inputs, np.float32))
        is_accepted = got["status"] == 0
        assert is_accepted.mean() > 0.1
        carried = 0 if has_view else 1e-6 * abs(inputs["mean"])
        assert_array_less(np.where(is_accepted, abs(got["mean"] - want.mean) / (want.var**0.5 + 2 * carried), 0), 0.3)
        assert_array_less(np.where(is_accepted, abs((got.get("var", want.var) / want.var) ** 0.5 - 1), 0), 0.02)
    error = abs(got["log_evidence"] - want.log_evidence) / (1 + want.chi2)
    assert_array_less(np.where(is_accepted, error, 0), 0.3)


@pytest.mark.slow
def test_a_reduced_view_is_right_and_is_refused_about_when_the_whole_posterior_is():
    def viewed(step, dtype):
        return jax.jit(lambda p: attrgetter("mean", "var", "status")(solve(p, Forced(step))))(as_problem(inputs, dtype))

    inputs = {name: a[:4000] for name, a in hard_problems(np.random.default_rng(0), 7, 24, Sharing.NOTHING).items()}
    (mean, var, status), (want_mean, want_var, _) = viewed(REDUCTION, np.float32), viewed(WITHOUT_VIEW, np.float64)
    is_accepted = status == 0
    assert 0.9 < is_accepted.mean() < 0.99
    assert (is_accepted != (viewed(WITHOUT_VIEW, np.float32)[2] == 0)).mean() < 0.003
    assert_array_less(np.where(is_accepted, abs(mean - want_mean) / (want_var**0.5 + 1e-6 * abs(want_mean)), 0), 0.3)
    assert_array_less(np.where(is_accepted, abs((var / want_var) ** 0.5 - 1), 0), 0.02)


def test_in_float64_the_gain_form_takes_correlated_rows_while_it_keeps_nine_digits():
    rng, common = np.random.default_rng(0), np.geomspace(1, 1e5, 200)[:, None, None]
    H, y = rng.normal(size=(200, 6, 40)) + common * rng.normal(size=(200, 1, 40)), rng.normal(size=(200, 6, 1))
    one = np.ones((1, 1, 1))
    p = as_problem(dict(mean=np.zeros((1, 40, 1)), prior=one, H=H, y=y, noise=one), np.float64)
    got = jax.jit(lambda p: solve_by(Step(Method.GAIN), p, Request(["mean"], Routines(True)), None))(p)
    is_accepted = got["status"] == 0
    assert is_accepted[common < 100].all() and not is_accepted[common > 1e4].any()
    U, s, Vt = np.linalg.svd(H, full_matrices=False)
    want = Vt.mT @ ((s / (s**2 + 1))[..., None] * (U.mT @ y))
    assert_array_less(np.where(is_accepted, abs(got["mean"] - want) / abs(want).max(1, keepdims=True), 0), 1e-9)
