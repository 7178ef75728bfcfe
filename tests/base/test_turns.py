"""A batch that is taken in parts gives what it gives whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmmse._base import Output, in_float64, replace_seldom
from jmmse._base.turns import CPU_TURN_BYTES


def centred_product(args, _):
    """Each problem is a whole last batch axis."""
    x, shared = args
    return {"value": jnp.sin(shared * (x - x.mean(-3, keepdims=True)))}


@pytest.mark.parametrize("size, turns", [(7, 3), (12, 4), (5, 100)])
def test_slices_that_overlap_count_once_and_leave_whole_axes_whole(size, turns):
    x, shared = np.random.default_rng(0).normal(size=(size, 20, 2, 1)), np.array([[[[0.5], [2.0]]]])

    def in_turns(*args):
        return in_float64(centred_product, args, (Output.like("value", x),), CPU_TURN_BYTES * turns // size, 1)["value"]

    def value_and_gradient(function):
        return jax.jit(jax.value_and_grad(lambda *args: (function(*args) * x).sum(), (0, 1)))(x, shared)

    got, want = value_and_gradient(in_turns), value_and_gradient(lambda *args: centred_product(args, ())["value"])
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12, atol=1e-12), got, want)


@pytest.mark.parametrize("flags", [[False, False, False], [False, True, True]])
def test_replace_seldom_is_where(flags):
    usual, rare = np.arange(6.0).reshape(3, 2, 1), np.array([[7.0], [8.0]])
    flags = np.reshape(flags, (3, 1, 1))

    def result_and_gradient(where):
        return where(usual, rare), jax.grad(lambda *args: (where(*args) ** 2).sum(), (0, 1))(usual, rare)

    got = result_and_gradient(lambda usual, rare: replace_seldom(usual, (flags, rare)))
    jax.tree.map(assert_array_equal, got, result_and_gradient(lambda usual, rare: jnp.where(flags, rare, usual)))
