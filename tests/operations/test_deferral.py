"""An eager call compiles the paths for hard problems only when it has one."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, gain_form

import jmmse
from jmmse import Diagonal, EstimationError, Gaussian
from jmmse._condition import routes
from jmmse._regress import refine
from jmmse._solver.factor import methods


@pytest.fixture
def count(monkeypatch):
    """Gives a list that grows whenever a function is traced."""

    def spy(module, name):
        calls, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (calls.append(name), function(*args))[1])
        return calls

    jax.clear_caches()
    return spy


@pytest.mark.parametrize("data_each", [1, pytest.param(9, marks=pytest.mark.slow)])
def test_posterior_takes_up_what_its_fast_path_leaves(count, data_each):
    rng, calls = np.random.default_rng(0), count(methods, "solve_by_exchange")
    H, y, r = draw(rng, 2, 1, 4, 3), draw(rng, 2, data_each, 4), np.ones((2, 1, 4))

    def posterior(y):
        return jmmse.posterior(Gaussian(np.zeros(3), 2.0), H, y, noise=Diagonal(r), implementation="xla")

    easy = posterior(y)
    assert not calls
    r[1, 0, 0] = 0
    post, info = posterior(y)
    assert calls
    chex.assert_trees_all_equal((post[0], info.log_evidence[0]), (easy[0][0], easy[1].log_evidence[0]))
    mean, cov, log_evidence = gain_form(np.zeros(3), 2 * np.eye(3), H[1, 0], y[1, -1], np.diag(r[1, 0]))
    chex.assert_trees_all_close(
        (post.mean[1, -1], post.cov[1, -1], info.log_evidence[1, -1]), (mean, cov, log_evidence)
    )
    y[0, -1, 0] = np.nan
    with pytest.raises(EstimationError, match=r"1 of .*INVALID_Y"):
        posterior(y)


def test_condition_takes_up_a_singular_joint(count):
    calls, F, values = count(routes, "_joint_as_prior"), np.array([[1.0, 0], [2, 1], [1, 3]]), np.array([0.5, 2])
    for lift, is_hard in (1.0, False), (0.0, True):
        C = F @ F.T + np.array([1.0, lift])[:, None, None] * np.eye(3)
        rest, info = jmmse.condition(Gaussian(np.zeros(3), C), [0, 1], values)
        assert bool(calls) == is_hard
        for k in range(2):
            mean, cov, log_evidence = gain_form(np.zeros(3), C[k], np.eye(2, 3), values, np.zeros((2, 2)))
            assert_allclose([rest.mean[k, 0], rest.var[k, 0]], [mean[2], cov[2, 2]], atol=1e-12)
            assert_allclose(info.log_evidence[k], log_evidence)


def test_constants_within_a_trace_are_solved_whole():
    joint = Gaussian(np.zeros(2), np.ones((2, 2)))
    assert_allclose(jax.jit(lambda: jmmse.condition(joint, [0], np.array([3.0]))[0].mean)(), [3])


def test_regress_refines_only_once_a_problem_needs_it(count):
    calls, H = count(refine, "_refine"), np.c_[np.ones(6), np.arange(6.0)]
    y = draw(np.random.default_rng(1), 2, 6)
    easy, _ = jmmse.regress(H, y)
    assert not calls
    y[1] = 288.15
    post, info = jmmse.regress(H, y)
    assert calls and info.ok.all()
    chex.assert_trees_all_close(post[0], easy[0], rtol=1e-12)
    assert_allclose(post.mean[1], [288.15, 0], atol=1e-12)
    assert_allclose(np.sqrt(post.noise_scale[1]), 8 * 6**0.5 * 288.15 * np.finfo(float).eps, rtol=0.01)
