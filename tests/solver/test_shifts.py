"""Flat coordinates in the gain form of a shared design, against the information form with a precision of 0."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import dagger, draw, narrow, random_cov

from jmmse._solver import Form, Problem, Status, solve
from jmmse._solver.factor import Request, Routines, solve_by
from jmmse._solver.job import Sharing
from jmmse._solver.plan import Method, Step
from jmmse._solver.primitives import Forced

SIZE, M, N = 4, 6, 11
STEP = Step(Method.GAIN, Sharing.SCALED)
FIELDS = "mean", "var", "cov", "chi2", "log_evidence", "multiplier", "precision"


def inputs_of(dtype=np.float32, is_dense=False):
    """With a strength for each problem, or else one dense prior."""
    rng, is_complex = np.random.default_rng(0), np.iscomplexobj(dtype(0))
    shapes = dict(H=(1, M, N), y=(SIZE, M, 1), mean=(SIZE, N, 1))
    inputs = {name: draw(rng, *shape, complex_=is_complex) for name, shape in shapes.items()}
    inputs["noise"] = rng.uniform(0.1, 9, (SIZE, 1, 1))
    patterns = 2.0 ** np.arange(SIZE)[:, None, None] * rng.uniform(0.1, 0.3, (N, 1))
    inputs["prior"] = random_cov(rng, 1, N, complex_=is_complex) if is_dense else patterns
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
    information = dagger(H) @ H / noise + others.T @ jnp.linalg.inv(P) @ others
    cov, innovation = jnp.linalg.inv(information), y - H @ prior_mean
    precision = (np.eye(M) - H @ cov @ dagger(H) / noise) / noise
    chi2, power = (dagger(innovation) @ precision @ innovation).real, 1 if np.iscomplexobj(H) else 0.5
    log_det = (jnp.linalg.slogdet(information)[1] + jnp.linalg.slogdet(P)[1])[:, None, None] + M * jnp.log(noise)
    return {
        "mean": prior_mean + cov @ dagger(H) @ innovation / noise,
        "var": jnp.diagonal(cov, 0, -2, -1).real[..., None],
        "cov": cov,
        "chi2": chi2,
        "log_evidence": -power * (chi2 + log_det + (M - len(flat)) * np.log(np.pi / power)),
        "multiplier": precision @ innovation,
        "precision": jnp.diagonal(precision, 0, -2, -1).real[..., None],
    }


@jax.jit(static_argnums=(1, 2))
def first_step(p, wanted=FIELDS, moving=()):
    return solve_by(STEP, p, Request(wanted, Routines(True), moving), None)


@pytest.mark.parametrize("dtype, is_dense", [(np.float32, False), (np.complex64, True)])
def test_the_first_step_settles_any_number_of_flat_coordinates(dtype, is_dense):
    inputs = inputs_of(dtype, is_dense)
    for flat in [], [N - 1], [0, 4, 5]:
        got = first_step(as_problem(inputs, flat))
        assert_array_equal(got.pop("status"), Status.OK)
        chex.assert_trees_all_close(got, textbook(inputs, flat), rtol=2e-4, atol=2e-4)


def test_a_large_intercept_beside_features_far_from_zero():
    inputs = inputs_of() | {"mean": np.zeros((SIZE, N, 1), np.float32)}
    inputs["H"] += 30
    inputs["H"][..., 0] = 1
    inputs["y"] += 1000
    got, want = first_step(as_problem(inputs, [0])), textbook(inputs, [0])
    assert_array_equal(got["status"], Status.OK)
    assert (abs(got["mean"] - want["mean"]) < 2e-3 * want["var"] ** 0.5).all()
    assert_allclose(got["chi2"], want["chi2"], atol=2e-3)


@pytest.mark.parametrize("wanted", [FIELDS, ("multiplier",)])
def test_it_accepts_no_undetermined_shift_and_none_that_swamps_the_noise(wanted):
    repeated, offset = inputs_of(), inputs_of()
    repeated["H"][..., 1] = 2 * repeated["H"][..., 0]
    offset["y"] += 1e8 * offset["H"][..., :1]
    for p in as_problem(repeated, [0, 1]), as_problem(inputs_of(), range(M + 1)), as_problem(offset, [0]):
        assert (first_step(p, wanted)["status"] < 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("fields", [FIELDS, ("mean", "log_evidence", "multiplier")])
def test_gradients(fields):
    inputs, flat = inputs_of(), [2, 7]
    inputs["prior"] = inputs["prior"][:1]

    def loss(results):
        return sum(((results[name] - 0.3) ** 2).sum() for name in fields)

    got = jax.jit(jax.grad(lambda inputs: loss(solve(as_problem(inputs, flat), Forced(STEP), fields)._asdict())))
    want = jax.jit(jax.grad(lambda inputs: loss(textbook(inputs, flat))))
    chex.assert_trees_all_close(got(inputs), want(inputs), rtol=2e-3, atol=2e-3)
    assert_array_equal(first_step(as_problem(inputs, flat), fields, tuple(inputs))["status"], Status.OK)
