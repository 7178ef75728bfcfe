"""Flat coordinates in the gain form, against the information form with a precision of 0."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import dagger, draw, narrow, random_cov

from jmmse._solver import Form, Problem, Status
from jmmse._solver.factor import Request, Routines, solve_by
from jmmse._solver.job import Sharing
from jmmse._solver.plan import Method, Step

SIZE, M, N, K = 4, 6, 11, 3
FIELDS = "mean", "var", "cov", "chi2", "log_evidence", "multiplier", "precision"
# What is shared, what is wanted, and the shapes of the inputs that the problems do not share.
KINDS = {
    "design": (Sharing.SCALED, FIELDS, dict(noise=(SIZE, 1, 1))),
    "design's means": (Sharing.SCALED, ("mean", "log_evidence", "multiplier"), dict(noise=(SIZE, 1, 1))),
    "one model": (Sharing.MODEL, ("mean", "var", "chi2", "log_evidence"), {}),
    "its residuals": (Sharing.MODEL, ("multiplier", "precision"), {}),
    "own": (Sharing.NOTHING, FIELDS, dict(H=(SIZE, M, N), noise=(SIZE, M, 1))),
    "view": (Sharing.NOTHING, ("mean", "var", "factor"), dict(H=(SIZE, M, N), view=(SIZE, K, N))),
}


def inputs_of(kind, dtype=np.float32, is_dense=False):
    rng, is_complex = np.random.default_rng(0), np.iscomplexobj(dtype(0))
    shapes = dict(H=(1, M, N), y=(SIZE, M, 1), mean=(SIZE, N, 1), noise=(1, 1, 1)) | KINDS[kind][2]
    inputs = {name: draw(rng, *shape, complex_=is_complex) for name, shape in shapes.items()}
    inputs["noise"] = rng.uniform(0.2, 9, shapes["noise"])
    inputs["prior"] = random_cov(rng, 1, N, complex_=is_complex) if is_dense else rng.uniform(0.3, 1, (1, N, 1))
    return narrow(inputs, np.finfo(dtype).dtype)


def as_problem(inputs, flat):
    is_flat, prior = np.isin(np.arange(N), flat)[:, None], inputs["prior"]
    form = Form.DIAGONAL if prior.shape[-1] == 1 else Form.DENSE
    prior = jnp.where(is_flat if form == Form.DIAGONAL else np.diagflat(is_flat), jnp.inf, prior)
    return Problem(**inputs | {"prior": prior}, slack=None, mask=None, prior_form=form, noise_form=Form.DIAGONAL)


def textbook(inputs, flat):
    H, y, prior_mean, noise, P = map(narrow(inputs, np.float64).get, ("H", "y", "mean", "noise", "prior"))
    others = np.delete(np.eye(N), flat, 0)
    P = others @ (P * np.eye(N) if P.shape[-1] == 1 else (P + dagger(P)) / 2) @ others.T
    R_inverse, B = np.eye(M) / noise, inputs.get("view", np.eye(N))
    information = dagger(H) @ R_inverse @ H + others.T @ jnp.linalg.inv(P) @ others
    cov, innovation = jnp.linalg.inv(information), y - H @ prior_mean
    precision = R_inverse - R_inverse @ H @ cov @ dagger(H) @ R_inverse
    chi2, power = (dagger(innovation) @ precision @ innovation).real, 1 if np.iscomplexobj(H) else 0.5
    log_det = sum(jnp.linalg.slogdet(a)[1] for a in (information, P, np.eye(M) * noise))[:, None, None]
    return {
        "mean": B @ (prior_mean + cov @ dagger(H) @ R_inverse @ innovation),
        "var": jnp.diagonal(B @ cov @ dagger(B), 0, -2, -1).real[..., None],
        "cov": cov,
        "factor": jnp.linalg.cholesky(B @ cov @ dagger(B)),
        "chi2": chi2,
        "log_evidence": -power * (chi2 + log_det + (M - len(flat)) * np.log(np.pi / power)),
        "multiplier": precision @ innovation,
        "precision": jnp.diagonal(precision, 0, -2, -1).real[..., None],
    }


def step_for(sharing):
    return Step(Method.GAIN, sharing, in_double=sharing == Sharing.NOTHING)


@jax.jit(static_argnums=1)
def one_step(p, kind):
    sharing, wanted, _ = KINDS[kind]
    return solve_by(step_for(sharing), p, Request(wanted, Routines(True)), None)


def assert_settled(kind, inputs, flat):
    got, want = one_step(as_problem(inputs, flat), kind), textbook(inputs, flat)
    assert_array_equal(got.pop("status"), Status.OK)
    chex.assert_trees_all_close(got, {name: want[name] for name in got}, rtol=5e-4, atol=5e-4)


@pytest.mark.parametrize("kind", ["design", "one model", "its residuals", "own", "view"])
def test_it_settles_any_number_of_flat_coordinates(kind):
    for flat in [], [N - 1], [0, 4, 5]:
        assert_settled(kind, inputs_of(kind), flat)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["design", "one model", "view"])
def test_complex_numbers_and_a_dense_prior(kind):
    assert_settled(kind, inputs_of(kind, np.complex64, is_dense=kind == "design"), [3, 9])


def test_a_strength_for_each_target_with_a_large_intercept_and_features_far_from_zero():
    inputs = inputs_of("design") | {"mean": np.zeros((SIZE, N, 1), np.float32)}
    inputs["prior"] = inputs["prior"] * np.float32([1, 2, 8, 0.25])[:, None, None]
    inputs["H"] += 30
    inputs["H"][..., 0] = 1
    inputs["y"] += 1000
    got, want = one_step(as_problem(inputs, [0]), "design"), textbook(inputs, [0])
    assert_array_equal(got["status"], Status.OK)
    assert (abs(got["mean"] - want["mean"]) < 2e-3 * want["var"] ** 0.5).all()
    assert_allclose(got["chi2"], want["chi2"], atol=2e-3)


@pytest.mark.parametrize("kind", ["design", "one model", "its residuals", "own", "view"])
def test_it_accepts_no_undetermined_shift_and_none_that_swamps_the_noise(kind):
    repeated, offset = inputs_of(kind), inputs_of(kind)
    repeated["H"][..., 1] = 2 * repeated["H"][..., 0]
    offset["y"] += 1e8 * offset["H"][..., :1]
    for p in as_problem(repeated, [0, 1]), as_problem(inputs_of(kind), range(M + 1)), as_problem(offset, [0]):
        assert (one_step(p, kind)["status"] < 0).all()


@pytest.mark.parametrize("kind", ["design", "one model", "own"])
def test_a_large_shift_spoils_no_coordinate_that_the_data_have_narrowed(kind):
    for shift, variance in itertools.product([1e2, 1e4], [1e2, 1e6, 1e8]):
        inputs = inputs_of(kind)
        inputs["prior"][:, 1] = variance
        inputs["y"] += np.float32(shift) * inputs["H"][..., :1]
        got, want = one_step(as_problem(inputs, [0]), kind), textbook(inputs, [0])
        assert ((abs(got["mean"] - want["mean"]) < 0.1 * want["var"] ** 0.5) | (got["status"] < 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_gradients(kind):
    inputs, flat, (sharing, wanted, _) = inputs_of(kind), [2, 7], KINDS[kind]
    step = step_for(sharing)

    def loss(results):
        return sum(((results[name] - 0.3) ** 2).sum() for name in wanted)

    def ours(inputs):
        results = solve_by(step, as_problem(inputs, flat), Request(wanted, Routines(True), inputs.keys()), None)
        return loss(results), results["status"]

    got, status = jax.jit(jax.grad(ours, has_aux=True))(inputs)
    assert_array_equal(status, Status.OK)
    want = jax.jit(jax.grad(lambda inputs: loss(textbook(inputs, flat))))(inputs)
    chex.assert_trees_all_close(got, want, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
def test_many_rows_with_no_shift_a_few_and_more():
    rng, m, n = np.random.default_rng(0), 130, 170
    H, y, scale = draw(rng, m, n), draw(rng, 3, m, 1), np.array([0.01, 0.1, 2.0])[:, None, None]
    request = Request(("mean", "log_evidence"), Routines(True))
    run = jax.jit(lambda p: solve_by(Step(Method.GAIN, Sharing.SCALED), p, request, None))
    for count in 0, 8, 9:
        prior = np.where(np.arange(n)[:, None] < count, np.inf, scale)
        zero, one = np.zeros((1, n, 1)), np.ones((1, 1, 1))
        got = run(Problem(zero, prior, None, H[None], y, one, None, Form.DIAGONAL, Form.DIAGONAL))
        information = H.T @ H + np.eye(n) / prior
        mean = np.linalg.solve(information, H.T @ y)
        log_det = np.linalg.slogdet(information)[1][:, None, None] + (n - count) * np.log(scale)
        evidence = -(y.mT @ (y - H @ mean) + log_det + (m - count) * np.log(2 * np.pi)) / 2
        chex.assert_trees_all_close(got, dict(mean=mean, log_evidence=evidence, status=np.zeros((3, 1, 1))), atol=1e-7)
