"""The linear algebra that has rules of its own, against JAX's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import draw

from jmmse._base import cholesky, matmul


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("complex_", [False, True])
@pytest.mark.parametrize("shapes", [((2, 4, 5), (2, 5, 2)), ((2, 3, 17), (2, 17, 1)), ((2, 17, 3), (1, 3, 1))])
def test_a_product_under_every_transformation(shapes, in_axes, complex_):
    rng = np.random.default_rng(0)
    a, b = draw(rng, 3, *shapes[0], complex_=complex_) / 4, draw(rng, 3, *shapes[1])
    a, b = (x[0] if axis is None else x for x, axis in zip((a, b), in_axes, strict=True))

    def derivatives(product):
        def loss(a, b):
            return jnp.sin(jax.vmap(product, in_axes)(a, b)).real.sum()

        return jax.jit(lambda a, b: (loss(a, b), jax.jvp(jax.grad(loss, (0, 1)), (a, b), (a * a, b * b))))(a, b)

    chex.assert_trees_all_close(derivatives(matmul), derivatives(jnp.matmul), atol=1e-12)


def test_the_gradient_of_a_gradient_through_a_scan_of_many_factors():
    """On a long batch the factor is a loop of unknown length, which JAX can differentiate only by its rule."""
    root = np.random.default_rng(1).normal(size=(64, 3, 3))

    def curvature(factor):
        def log_dets(shift):
            def step(x, _):
                return x + jnp.log(factor(root @ root.mT + x * np.eye(3))[:, 2, 2]).mean(), None

            return jax.lax.scan(step, shift, length=2)[0]

        return jax.jit(jax.grad(jax.grad(log_dets)))(2.0)

    chex.assert_trees_all_close(curvature(cholesky), curvature(jnp.linalg.cholesky))
