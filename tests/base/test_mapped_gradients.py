"""The gradient of a mapped call is the sum of each call's own, whichever of its inputs are mapped."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import draw, random_cov

import jmmse
from jmmse import Gaussian

SIZE, N = 3, 4


def conditioned(joint, H, y, **options):
    rest, info = jmmse.condition(joint, [3, 0], y, noise=0.1, **options)
    return rest.mean, rest.var, info.log_evidence


def predicted(prior, H, y):
    prediction = jmmse.posterior(prior, H, y, noise=0.1)[0].affine(H[::-1] + 1)
    return prediction.mean, prediction.var, prediction.cov, prediction.factor


def filtered(prior, H, y):
    states, _ = jmmse.kalman_filter(prior, H, jnp.stack([y, y]), noise=1.0, transition=jnp.eye(N), process_noise=0.1)
    return states.affine(H).var, states.factor


CALLS = {
    "affine": lambda prior, H, y: (prior.affine(H).var, prior.affine(H).log_prob(y)),
    "condition": conditioned,
    "prediction": predicted,
    "trend": lambda joint, H, y: conditioned(joint, H, y, trend=H[:1].T),
    "series": filtered,
}
CASES = [
    pytest.param(name, mapped, marks=[pytest.mark.slow] * ((name, mapped) != ("affine", "cov")))
    for name in CALLS
    for mapped in ("cov", "H", "y")[:: 2 if name == "condition" else 1]
]


@pytest.mark.parametrize("name, mapped", CASES)
def test_grad_of_vmap(name, mapped):
    rng = np.random.default_rng(0)
    each = dict(cov=random_cov(rng, SIZE, N), H=draw(rng, SIZE, 2, N), y=draw(rng, SIZE, 2))
    inputs = {key: a if key == mapped else a[0] for key, a in each.items()}

    def loss(inputs):
        results = CALLS[name](Gaussian(jnp.zeros(N), inputs["cov"]), inputs["H"], inputs["y"])
        return sum(jnp.sin(a).sum() for a in results)

    axes = ({key: 0 if key == mapped else None for key in inputs},)
    got = jax.jit(jax.grad(lambda inputs: jax.vmap(loss, axes)(inputs).sum()))(inputs)
    gradient = jax.jit(jax.grad(loss))
    own = [gradient(inputs | {mapped: a}) for a in inputs[mapped]]
    want = {key: (np.stack if key == mapped else sum)([g[key] for g in own]) for key in inputs}
    chex.assert_trees_all_close(got, want, atol=1e-9)
