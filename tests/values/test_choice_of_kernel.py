"""A Gaussian's methods run on the implementation that they are asked for."""

import jax
import numpy as np
import pytest

import jmmse
from jmmse._solver import native

METHODS = {
    "affine": lambda g, **chosen: g.affine(np.ones((1, 2)), noise=np.eye(1), **chosen),
    "affine to more rows": lambda g, **chosen: g.affine(np.ones((3, 2)), **chosen),
    "marginal": lambda g, **chosen: g.marginal([1], **chosen),
    "sample": lambda g, **chosen: g.sample(jax.random.key(0), **chosen),
    "log_prob": lambda g, **chosen: g.log_prob(np.ones(2), **chosen),
    "log_prob of more rows": lambda g, **chosen: g.log_prob(np.ones(3), **chosen),
}
PREPARED = {"marginal": lambda g: g.expand(()), "log_prob of more rows": lambda g: g.affine(np.ones((3, 2)), noise=1.0)}


@pytest.mark.parametrize("name", METHODS)
def test_every_solve_within_a_method_is_given_its_implementation(name, monkeypatch):
    g, asked = PREPARED.get(name, lambda g: g)(jmmse.Gaussian(np.zeros(2), [[2.0, 1.0], [1.0, 2.0]])), []
    monkeypatch.setattr(native, "takes", lambda p, target, implementation: asked.append(implementation) or True)
    jax.jit(lambda g: METHODS[name](g, implementation="native")).lower(g)
    assert set(asked) == {"native"}
    with pytest.raises(ValueError, match="implementation must be"):
        METHODS[name](g, implementation="cuda")
