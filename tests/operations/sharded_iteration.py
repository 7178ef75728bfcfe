"""Each device iterates on its own problems. test_iteration.py runs this script on four devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jmmse

RATES, TIMES = np.linspace(0.2, 2, 160, dtype=np.float32).reshape(4, 40), np.arange(6, dtype=np.float32)


def rates(y):
    return jmmse.laplace(jmmse.Gaussian([1.0], np.inf), lambda x: jnp.exp(-x * TIMES), y, noise=1e-4)[0].mean[..., 0]


def variances(y):
    def model(x, y):
        return jmmse.posterior(jmmse.Gaussian([0.0], np.inf), np.ones((6, 1)), y, noise=jnp.exp(x[0]))[1]

    return jnp.exp(jmmse.fit_each(model, np.zeros((*y.shape[:-1], 1)), args=(y,))[0].mean[..., 0])


def check(function, y, expected, axis_type, is_manual=False):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(axis_type,))):
        y, spec = jax.device_put(y, jax.P("x")), jax.P("x")
        function = jax.shard_map(function, in_specs=spec, out_specs=spec) if is_manual else function
        compiled = jax.jit(function).lower(y).compile()
        result = compiled(y)
    np.testing.assert_allclose(result, expected, rtol=0.02)
    moved = set(re.findall(r"= (\S+) (?:all-|collective-)", compiled.as_text()))
    assert result.sharding.spec[0] == "x" and moved <= {"pred[]"}, moved


if __name__ == "__main__":
    y = np.exp(-RATES[..., None] * TIMES)
    check(rates, y, RATES, AxisType.Auto)
    check(rates, y, RATES, AxisType.Auto, is_manual=True)
    check(variances, y, y.var(-1, ddof=1), AxisType.Explicit)
