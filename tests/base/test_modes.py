"""JAX's debugging modes change no value and no gradient of a healthy problem."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jmmse
from jmmse import Gaussian, Isotropic, Mixture

H, Y = np.vander([0, 1, 3], 2), np.array([[1.0, 2, 5], [0, -1, 1]], "float32")  # of different types on purpose
P = np.array([[2.0, 0.5], [0.5, 1]])

MODES = {
    "strict types": [lambda: jax.numpy_dtype_promotion("strict")],
    "strict ranks": [lambda: jax.numpy_rank_promotion("raise")],
    "debug_nans": [lambda: jax.debug_nans(True)],
    "disable_jit": [jax.disable_jit],
    "debug_nans without jit": [lambda: jax.debug_nans(True), jax.disable_jit],
}


@contextlib.contextmanager
def under(mode):
    with contextlib.ExitStack() as stack:
        for setting in MODES[mode]:
            stack.enter_context(setting())
        yield


def chain(s):
    post, info = jmmse.posterior(Gaussian([0, 1], s * P), H, Y, noise=s)
    return info.log_evidence, post.std, post[np.array([1])].affine(H, noise=s).cov


def described(s):
    g = Gaussian([0, 1], s * P)
    return g.log_prob([1, 2]), g.sample(jax.random.key(0)), g.interval(0.9), g.mmse, g.marginal([1]).var


def conditioned(s):
    return jmmse.condition(Gaussian([0, 1], s * P), [0], Y[:, :1])[0].var


def estimated(s):
    est = jmmse.estimator(Gaussian([0, 1], 1), H, noise=s)
    return est(Y), est.gain, est.bmse


def mixed(s):
    post, _ = jmmse.posterior(Mixture([0, 1], Gaussian(np.eye(2), Isotropic([1, s]))), H, Y, noise=s)
    return post.mean, post.std, post.mmse


def analysed(s):
    prior = Gaussian([0, 1], jmmse.Precision(s * np.ones((2, 2))))
    post, info = jmmse.regress(H, Y, prior=prior)
    left_out, _ = jmmse.leave_one_out(prior, H, Y, noise=s)
    return post.p_value, post.affine(H, noise=s).interval(0.9), info.log_evidence, info.p_value, left_out.std


def smoothed(s):
    states, info = jmmse.kalman_smoother(Gaussian([0, 1], s * P), H, Y, noise=s, transition=P, process_noise=1)
    return states.mean, states.std, info.log_evidence


def summed(operation):
    return lambda s: sum(jnp.sum(a, dtype=float) for a in jax.tree.leaves(operation(s)))


OPERATIONS = [chain, described, conditioned, estimated, mixed, analysed]


@pytest.mark.parametrize("operation", [*OPERATIONS, smoothed])
def test_values_are_the_same_in_every_mode(operation):
    found = {}
    for mode in MODES:
        with under(mode):
            found[mode] = operation(0.5)
    chex.assert_trees_all_equal(*found.values(), operation(0.5))


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS[:-1])
def test_gradients_are_right_in_every_mode(operation):
    loss = summed(operation)
    slope = (loss(0.5 + 1e-6) - loss(0.5 - 1e-6)) / 2e-6
    for mode in MODES:
        with under(mode):
            found = jax.grad(loss)(0.5)
        assert_allclose(found, slope, rtol=1e-6, err_msg=mode)


@pytest.mark.parametrize("operation", [*OPERATIONS, smoothed])
def test_derivative_rules_that_are_traced_after_the_call_are_not_strict(operation):
    # JAX keeps a rule that it has traced, and no other test uses a strongly typed s.
    with under("strict types"), under("strict ranks"):
        slope = jax.eval_shape(jax.grad(jax.jit(summed(operation))), np.float64(0.5))
    assert (slope.shape, slope.dtype) == ((), np.float64)


def test_debug_nans_still_finds_a_nan_that_is_returned():
    with under("debug_nans"), pytest.raises(FloatingPointError):
        _ = Gaussian([0.0], -1.0).std
