"""Every method, forced on small problems: each gives the textbook's values and gradients, and the same statuses."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import dagger, draw, gain_form, narrow, random_cov

from jmmse._solver import Form, Problem, Status, solve
from jmmse._solver.factor import Request, Routines, solve_by
from jmmse._solver.job import Job, Sharing
from jmmse._solver.plan import EXCHANGE, FIRST_STEPS, HARD_GAIN, KERNEL, REDUCTION, Device, Method, Step, is_valid
from jmmse._solver.primitives import Forced

STEPS = [*FIRST_STEPS, HARD_GAIN, REDUCTION, EXCHANGE]
SIZE, M, N, K = 6, 3, 8, 2
# What is shared decides which methods are valid, so each kind of batch has the shapes of its own inputs.
BATCHES = {
    "own": dict(prior=(SIZE, N, 1), H=(SIZE, M, N), noise=(SIZE, M, 1)),
    "one model": dict(prior=(1, N, N), H=(1, M, N), noise=(1, 1, 1)),
    "scales": dict(prior=(SIZE, 1, 1), H=(1, M, N), noise=(SIZE, 1, 1)),
    "patterns": dict(prior=(SIZE, N, 1), H=(1, M, N), noise=(1, 1, 1)),
    "weights": dict(prior=(1, N, 1), H=(1, M, N), noise=(SIZE, M, 1)),
    "view": dict(prior=(1, N, 1), H=(SIZE, M, N), noise=(1, 1, 1), view=(SIZE, K, N)),
}
SUMMARIES = "mean", "var", "chi2", "log_evidence"
FIELDS = {"view": ("mean", "var", "factor"), "scales": (*SUMMARIES, "multiplier", "precision")}


def inputs_of(kind, seed, dtype=np.float32):
    rng, shapes, is_complex = np.random.default_rng(seed), BATCHES[kind], np.iscomplexobj(dtype(0))
    shapes = shapes | dict(mean=(SIZE, N, 1), y=(SIZE, M, 1))
    inputs = {name: draw(rng, *shape, complex_=is_complex) for name, shape in shapes.items()}
    inputs |= {name: rng.uniform(0.3, 3, shapes[name]) for name in ("prior", "noise")}
    if kind == "patterns":
        inputs["prior"] = inputs["prior"][:1] * inputs["prior"][:, :1]
    if shapes["prior"][-1] > 1:
        inputs["prior"] = random_cov(rng, 1, N, complex_=is_complex)
    return narrow(inputs | {"H": inputs["H"] / N**0.5}, np.finfo(dtype).dtype)


def as_problem(inputs):
    form = Form.DIAGONAL if inputs["prior"].shape[-1] == 1 else Form.DENSE
    return Problem(**inputs, slack=None, mask=None, prior_form=form, noise_form=Form.DIAGONAL)


def textbook(inputs, xp=np):
    def matrix(a, k):
        return a * xp.eye(k) if a.shape[-1] == 1 else (a + dagger(a)) / 2

    inputs = narrow(inputs, np.float64)
    (H, y, prior_mean), P, R = (
        map(inputs.get, ("H", "y", "mean")),
        matrix(inputs["prior"], N),
        matrix(inputs["noise"], M),
    )
    mean, cov, log_evidence = gain_form(prior_mean[..., 0], P, H, y[..., 0], R, xp)
    B, precision, innovation = inputs.get("view", xp.eye(N)), xp.linalg.inv(H @ P @ dagger(H) + R), y - H @ prior_mean
    return {
        "mean": B @ mean[..., None],
        "var": xp.diagonal(B @ cov @ dagger(B), 0, -2, -1).real[..., None],
        "factor": xp.linalg.cholesky(B @ cov @ dagger(B)) if "view" in inputs else None,
        "chi2": (dagger(innovation) @ precision @ innovation).real,
        "log_evidence": log_evidence[..., None, None],
        "multiplier": precision @ innovation,
        "precision": xp.diagonal(precision, 0, -2, -1).real[..., None],
    }


def cases(differentiated=False):
    """Each kind of batch with each step that is valid for it, and shares no more than it does."""
    for kind in BATCHES:
        p = as_problem(inputs_of(kind, 0)).replace(differentiated=differentiated)
        job = Job.of(p, FIELDS.get(kind, SUMMARIES), differentiated)
        own_sharing = {"one model": Sharing.MODEL, "scales": Sharing.SCALED, "weights": Sharing.WEIGHTED}.get(kind)
        own_sharing = Sharing.SCALED if job.guesses_scale else own_sharing
        for step in STEPS:
            is_new = step.sharing == own_sharing or (step.sharing == Sharing.NOTHING and kind in ("own", "view"))
            if is_valid(step, job, Device(True, True)) and (is_new or step == KERNEL):
                is_slow = step in (EXCHANGE, REDUCTION, HARD_GAIN) or (differentiated and step != KERNEL)
                yield pytest.param(kind, step, id=f"{kind}: {step}", marks=[pytest.mark.slow] * is_slow)


@functools.cache
def forced(kind, step):
    @jax.jit
    def run(inputs):
        s = solve(as_problem(inputs), Forced(step), FIELDS.get(kind, ()))
        return {name: getattr(s, name) for name in FIELDS.get(kind, SUMMARIES)}, s.status[:, 0, 0]

    return run


def assert_close(got, want, where=slice(None)):
    for name, a in got.items():
        a, b = (np.broadcast_to(c, (SIZE, *a.shape[1:]))[where] for c in (a, want[name]))
        assert_allclose(a, b, rtol=2e-4, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("kind, step", list(cases()))
@given(seed=st.integers(0, 2**16), bad=st.integers(0, SIZE - 1), hard=st.integers(0, SIZE - 1))
def test_values_and_statuses_beside_a_hard_problem_and_a_failed_one(kind, step, seed, bad, hard):
    inputs = inputs_of(kind, seed)
    if len(inputs["noise"]) == SIZE:
        inputs["noise"][hard, 0] = 0
    if kind == "patterns":
        inputs["prior"][hard, 1] *= 1.01
    want = textbook(inputs)
    inputs["y"][bad, 1] = np.nan
    got, status = forced(kind, step)(inputs)
    assert_array_equal(status, np.where(np.arange(SIZE) == bad, Status.INVALID_Y, Status.OK))
    assert np.isnan(got["mean"][bad]).all()
    assert_close(got, want, np.arange(SIZE) != bad)


@pytest.mark.parametrize("kind, step", [case for case in cases() if not case.values[1].is_final])
def test_a_first_step_settles_ordinary_complex_problems_without_a_retry(kind, step):
    inputs, request = inputs_of(kind, 0, np.complex64), Request(FIELDS.get(kind, SUMMARIES), Routines(True))
    got = jax.jit(lambda inputs: solve_by(step, as_problem(inputs), request, None))(inputs)
    assert_array_equal(got.pop("status"), Status.OK)
    assert_close(got, textbook(inputs))


@pytest.mark.parametrize("kind, step", list(cases(differentiated=True)))
def test_gradients_with_and_without_a_hard_problem(kind, step):
    def loss(results):
        return sum(
            (abs(results[name] - 0.3) ** 2 + jnp.zeros((SIZE, 1, 1))).sum() for name in FIELDS.get(kind, SUMMARIES)
        )

    ours = jax.jit(jax.grad(lambda inputs: loss(forced(kind, step)(inputs)[0])))
    theirs = jax.jit(jax.grad(lambda inputs: loss(textbook(inputs, jnp))))
    easy, hard = inputs_of(kind, 1), inputs_of(kind, 2)
    hard["noise"][-1, 0] = 0
    for inputs in easy, hard:
        chex.assert_trees_all_close(ours(inputs), theirs(inputs), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("method", [Method.INFORMATION, Method.GAIN])
def test_the_multipliers_of_a_grid_of_scales_that_each_serve_many_data(method):
    inputs = inputs_of("scales", 0) | {"y": np.float32(draw(np.random.default_rng(0), 20, 1, M, 1))}
    inputs |= {"mean": inputs["mean"][:1], "noise": inputs["noise"][:1] * np.float32([[1], [2], [np.inf]])}
    got = jax.jit(lambda p: solve(p, Forced(Step(method, Sharing.SCALED)), ["multiplier"]).multiplier)(
        as_problem(inputs)
    )
    want = textbook(inputs | {"noise": np.minimum(inputs["noise"], 1e30)})["multiplier"]
    assert_allclose(got, want, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("signal", [1, 1e4])
@pytest.mark.parametrize("has_failure", [False, True])
@pytest.mark.slow
def test_the_gradient_of_a_shared_model_at_any_signal(signal, has_failure):
    rng = np.random.default_rng(0)
    H = draw(rng, 1, 30, 3)
    y = H @ draw(rng, 50, 3, 1) * signal + draw(rng, 50, 30, 1)
    model, y = narrow(({"H": H, "noise": np.ones((1, 1, 1)), "prior": np.full((1, 1, 1), signal**2)}, y), np.float32)

    def evidence(model, y):
        H, r, p = model["H"], model["noise"], model["prior"]
        M = H.mT @ H / r + jnp.eye(3) / p
        mean = jnp.linalg.solve(M, H.mT @ y / r)
        misfit = ((y - H @ mean) ** 2 / r).sum() + (mean**2 / p).sum()
        return -(misfit + len(y) * (jnp.linalg.slogdet(M)[1] + jnp.log(p**3 * r**30)).sum()) / 2

    want = jax.grad(evidence)(*narrow((model, y[1:]), np.float64))
    y[0, 0] = np.nan if has_failure else y[0, 0]
    for name, got in _gradient_of_evidence(model, y).items():
        assert_allclose(got, want[name], atol=0.01 * abs(want[name]).max(), err_msg=name)


@jax.jit
@jax.grad
def _gradient_of_evidence(model, y):
    p = as_problem(model | {"y": y, "mean": jnp.zeros((1, 3, 1), y.dtype)})
    return solve(p, Forced(Step(Method.INFORMATION, Sharing.MODEL))).log_evidence[1:].sum()
