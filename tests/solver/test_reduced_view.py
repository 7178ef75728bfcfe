"""A view of a wide posterior that the gain form cannot give, beside the view of the whole posterior."""

from operator import attrgetter

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import draw, random_cov

from jmmse._solver import Form, Problem, solve
from jmmse._solver.plan import REDUCTION, WITHOUT_VIEW
from jmmse._solver.primitives import Forced

SIZE, M, N, K = 4, 3, 14, 2


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True], ids=["own, with exact rows", "shared, complex, with dense noise"])
def test_derivatives_beside_flat_and_known_coordinates_and_a_missing_row(is_shared):
    rng, models = np.random.default_rng(1), 1 if is_shared else SIZE
    shapes = dict(mean=(SIZE, N, 1), y=(SIZE, M, 1), H=(models, M, N), view=(models, K, N))
    inputs = {name: draw(rng, *shape, complex_=is_shared) for name, shape in shapes.items()}
    inputs["prior"] = np.r_[np.inf, np.zeros(8), rng.uniform(0.5, 2, N - 9)].reshape(1, N, 1)
    inputs["noise"] = random_cov(rng, 1, M, complex_=True) if is_shared else np.array([[[0.3], [0.0], [2.0]]])
    mask = np.arange(M)[:, None] < (np.array([2]) if is_shared else np.array([3, 3, 2, 3]))[:, None, None]
    inputs["y"] = np.where(mask, inputs["y"], np.nan)

    def loss(inputs, step):
        forms = dict(prior_form=Form.DIAGONAL, noise_form=Form.DENSE if is_shared else Form.DIAGONAL)
        s = solve(Problem(**inputs, slack=None, mask=mask, **forms), Forced(step))
        return sum((abs(a - 0.3) ** 2).sum() for a in (s.mean, s.var, s.cov, s.factor)[: 3 + is_shared])

    got, want = (
        jax.jit(jax.value_and_grad(loss), static_argnums=1)(inputs, step) for step in (REDUCTION, WITHOUT_VIEW)
    )
    chex.assert_tree_all_finite(got)
    chex.assert_trees_all_close(got, want, rtol=1e-8, atol=1e-8)


def test_a_bad_input_fails_its_own_problem():
    rng = np.random.default_rng(2)
    inputs = dict(mean=(7, N, 1), y=(7, M, 1), H=(7, M, N), view=(7, K, N))
    inputs = {name: draw(rng, *shape) for name, shape in inputs.items()}
    inputs |= dict(prior=np.ones((7, N, 1)), noise=np.ones((1, 1, 1)))
    inputs["H"][1, 0, 9], inputs["view"][2, 1, 9], inputs["mean"][3, 9] = np.inf, np.nan, np.nan
    inputs["prior"][4, 9], inputs["prior"][5, 9], inputs["prior"][6, : M + 1] = -1, np.nan, np.inf
    p = Problem(**inputs, slack=None, mask=None, prior_form=Form.DIAGONAL, noise_form=Form.DIAGONAL)
    mean, var, status = jax.jit(lambda p: attrgetter("mean", "var", "status")(solve(p, Forced(REDUCTION))))(p)
    for has_failed in status != 0, jnp.isnan(mean), jnp.isnan(var):
        assert_array_equal(has_failed.all((1, 2)), np.arange(7) > 0)
