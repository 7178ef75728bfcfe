"""In plain JAX, the derivatives of a long batch take the careful path for its hard problems alone."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import Model, directions, outputs, score, slope

from jmmse._solver.primitives import derivatives

pytestmark = pytest.mark.slow
BATCH = 3, 50
# More than a round holds, and no multiple of it.
IS_HARD = np.arange(150).reshape(BATCH) % 2 == 1


def mixed(**batches):
    """Problems of which half have an exact row. `batches` has the batch shape of each input that they share."""
    model = jax.tree.map(lambda a: a.reshape(BATCH + a.shape[1:]), Model.random(0, 150, 2, 3))
    model.r[IS_HARD, 0] = 0
    return model._replace(**{name: getattr(model, name)[:i, :j] for name, (i, j) in batches.items()})


def solve(model):
    return outputs(model.posterior(check=False, implementation="xla"))


def symmetric(model):
    return model._replace(P=(model.P + model.P.mT) / 2)


@pytest.mark.parametrize("shared", [{}, {"mean": (1, 1), "P": (3, 1)}, {"H": (1, 1), "y": (1, 50)}], ids=str)
def test_a_gradient_beside_hard_problems_and_failed_ones(shared):
    clean, model = mixed(**shared), mixed(**shared)
    model.r[0, 0, 1], model.r[0, 1, 2], model.r[1, 2] = -1, np.nan, 1e-320
    if "H" in shared:
        model.P[2, 4], model.mean[2, 6] = -model.P[2, 4], np.nan
    else:
        model.H[2, 4, 0], model.y[2, 6] = np.nan, np.inf
    is_used = np.ones(BATCH, bool)
    is_used[[0, 0, 1, 2, 2], [0, 1, 2, 4, 6]] = False

    def gradient(solve, model):
        return jax.jit(jax.grad(lambda model: score(*(a[is_used] for a in solve(model))).sum()))(model)

    want = gradient(lambda model: symmetric(model).answer(jnp), clean)
    chex.assert_tree_all_finite(got := gradient(solve, model))
    chex.assert_trees_all_close(got, want, rtol=1e-8, atol=1e-8)


def tangents(model, direction):
    return jax.jit(lambda *args: jax.jvp(solve, *args)[1])((model,), (direction,))


def test_forward_mode():
    model = mixed(P=(3, 1))
    direction = symmetric(directions(model))
    for i, got in enumerate(tangents(model, direction)):
        want = slope(lambda t: jax.tree.map(lambda a, d: a + t * d, model, direction).answer()[i])  # noqa: B023
        chex.assert_trees_all_close(got, want, rtol=1e-5, atol=1e-5)


def test_the_easy_problems_keep_their_fast_derivatives(monkeypatch):
    monkeypatch.setattr(
        derivatives, "exchange_tangent", lambda _, outputs: {o.name: jnp.array(np.nan) for o in outputs}
    )
    assert_array_equal(np.isnan(tangents(mixed(), directions(mixed()))[2]), IS_HARD)
