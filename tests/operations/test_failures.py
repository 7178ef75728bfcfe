"""What every operation owes a problem that fails: a derivative of NaN, and a message whose remedy works."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import draw, slope

import jmmse
from jmmse import Factor, Gaussian, Mixture

RNG = np.random.default_rng(0)
H, Y = draw(RNG, 4, 2), draw(RNG, 2, 4)
BAD_Y = np.where([[1], [0]], Y, np.nan)


def conditional_mean(r):
    """The second joint is no covariance."""
    joints = jnp.eye(2) + r * np.array([1, 4])[:, None, None] * (1 - np.eye(2))
    return jmmse.condition(Gaussian(np.zeros(2), joints), [0], [1.0])[0].mean


# Each gives a result of two problems, of which the second fails.
RESULTS = {
    "condition": conditional_mean,
    "regress": lambda r: jmmse.regress(r * H, Y, mask=np.arange(4) < [[4], [2]])[1].log_evidence,
    "leave_one_out": lambda r: jmmse.leave_one_out(Gaussian(np.zeros(2), r), H, BAD_Y, noise=1.0)[0].mean,
    "estimator": lambda r: jmmse.estimator(Gaussian(np.zeros(2), r), H, noise=1.0)(BAD_Y),
    "mixture": lambda r: jmmse.posterior(Mixture([0, 0], Gaussian(np.eye(2), r)), H, BAD_Y, noise=1.0)[1].log_evidence,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_a_failed_problem_spoils_only_the_gradient_of_a_loss_that_uses_it(name):
    @jax.jit
    @jax.value_and_grad
    def loss(r, used):
        return jnp.where(used, RESULTS[name](r).reshape(2, -1).sum(-1), 0).sum()

    both, first = np.array([True, True]), np.array([True, False])
    assert np.isnan(loss(0.5, both)[1])
    assert_allclose(loss(0.5, first)[1], slope(lambda t: loss(0.5 + t, first)[0]), rtol=1e-6)


TABLE = pd.DataFrame({"level": 1.0, "price": [-1.0, 0, 2, 3]})
FLAT, STILL = Gaussian(np.zeros(2), np.inf), dict(noise=1.0, transition=np.eye(2), process_noise=0.0)


@pytest.mark.parametrize(
    ("call", "given", "remedy"),
    [
        (
            lambda H, y: jmmse.kalman_filter(FLAT, H, y, **STILL),
            dict(H=TABLE, y=TABLE.price),
            r"each step, pass (.*?)\.$",
        ),
        (lambda H: jmmse.regress(H, Y[0]), dict(H=TABLE.price), r"pass (.*)\.$"),
        (lambda A: FLAT.affine(A), dict(A=[1.0, 2.0]), r"pass (.*)\.$"),
        (lambda F: Factor(F), dict(F=TABLE.price), r"pass (.*)\.$"),
    ],
)
def test_a_hint_can_be_pasted_for_a_table_or_a_list(call, given, remedy):
    with pytest.raises(ValueError, match=remedy) as error:
        call(**given)
    expressions = re.search(remedy, str(error.value))[1].split(" and ")
    jax.eval_shape(lambda: call(*(eval(each, {"np": np}, given) for each in expressions)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_an_answer_too_large_for_memory_raises():
    code = """
import resource, jmmse, numpy as np
resource.setrlimit(resource.RLIMIT_AS, (2**38, 2**38))
jmmse.posterior(jmmse.Gaussian(np.zeros(10**6), 1.0), np.ones((1, 10**6)), [1.0], noise=1.0)
"""
    command = [sys.executable, "-c", "import os; os.environ['JAX_PLATFORMS'] = 'cpu'" + code]
    assert "RESOURCE_EXHAUSTED" in subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
