"""What a GPU gets when no implementation is named: on the card if there is one, and otherwise on the emulator."""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import Case, assert_gradient, outputs, score
from series_reference import random_series

import jmmse


def compiled(function, *args):
    """The results, and how many calls to the kernel gave them."""
    lowered = jax.jit(function).lower(*args)
    return jax.device_get(lowered.compile()(*args)), lowered.as_text().count("custom_call @jmmse_cuda")


def with_a_hard_problem(case):
    inputs = case.inputs()
    if case.models is None and not case.shared:
        inputs["noise"][1, 0] = 0
    else:  # rounding such data could move the mean too far for the fast path
        inputs["y"][1] += 1e4 * inputs["H"].sum(-1)
        inputs["mean"][1] += 1e4
    return inputs


@pytest.mark.parametrize(
    ("case", "implementation", "calls", "has_products"),
    [
        (Case(3, 5, "float32", batch=(37,)), None, 1, False),
        (Case(3, 5, "float32", batch=(37,), models=()), None, 1, False),
        (Case(9, 200, "float32", batch=(2003,), models=()), None, 1, True),
        (Case(9, 200, "float32", noise="isotropic", batch=(2003,), masked=True, shared="H prior"), None, 1, True),
        (Case(33, 40, "float32", batch=(3,)), None, 1, True),
        (Case(9, 12, "float32", batch=(3,)), "xla", 0, True),
    ],
    ids=["own", "shared", "large shared", "gaps", "too large for a first path", "plain JAX"],
)
def test_the_kernel_takes_small_problems_and_those_that_large_products_reject(
    gpu, case, implementation, calls, has_products
):
    def solve(inputs):
        post, info = case.posterior(inputs, implementation=implementation)
        return post.mean, post.var, info.log_evidence

    inputs = with_a_hard_problem(case)
    (mean, var, log_evidence), count = compiled(solve, inputs)
    want = case.answer(inputs)
    assert count == calls and ("dot_general" in jax.jit(solve).lower(inputs).as_text()) == has_products
    assert_allclose(mean, want[0], rtol=2e-7, atol=3e-4)
    assert_allclose(var, np.broadcast_to(np.diagonal(want[1], 0, -2, -1), var.shape), atol=3e-4)
    assert_allclose(log_evidence, want[2], rtol=3e-4)
    assert jmmse.default_implementation() == "native"


@pytest.mark.parametrize(
    "case", [Case(3, 5, "float32", exact=True), Case(3, 5, "float32", batch=(37,), models=())], ids=["own", "shared"]
)
def test_a_gradient(gpu, case):
    inputs = case.inputs()
    gradient, count = compiled(jax.grad(lambda inputs: score(*outputs(case.posterior(inputs))).sum()), inputs)
    assert count >= 2
    assert_gradient(case, inputs, gradient, 3e-4)


@pytest.mark.parametrize(("n", "calls"), [(3, 4), (17, 2)])
def test_series_to_sixteen_states_are_in_the_kernel(gpu, n, calls):
    """Two of the calls factor the prior and the process noise."""
    series = random_series(np.random.default_rng(0), 5, n, 2, flat=(1,))

    def evidence(y):
        return series.narrow(np.float32)._replace(y=y).run(jmmse.kalman_filter)[1].log_evidence

    got, count = compiled(jax.value_and_grad(evidence), np.float32(series.y))
    want = jax.jit(jax.value_and_grad(lambda y: series._replace(y=y).smoothed()[2]))(series.y)
    assert count == calls
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), got, want)


def test_series_spread_over_all_devices(gpu):
    mesh, series = jax.sharding.Mesh(jax.local_devices(), ["batch"]), random_series(np.random.default_rng(0), 5, 3, 2)
    y = jax.device_put(np.tile(series.y, (3 * mesh.size, 1, 1)), jax.NamedSharding(mesh, jax.P("batch")))
    states, info = jax.jit(lambda y: series._replace(y=y).run(jmmse.kalman_smoother))(y)
    assert info.status.addressable_shards[0].data.shape == (3,)
    assert_array_equal(info.status, 0)
    for got, want in zip((states.mean, states.cov), series.smoothed(), strict=False):
        assert_allclose(got, np.broadcast_to(want, got.shape), atol=1e-9)


def test_the_terrain_example(gpu, monkeypatch, tmp_path, capsys):
    """The emulator takes a corner of the map. The example checks its own answers."""
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["terrain.py"] + ["90"] * ("host" in gpu))
    with jax.enable_x64(False):
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "terrain.py"))
        prior, H, y, noise = (example[name] for name in ("prior", "H", "y", "noise"))
        assert "jmmse_cuda" in jax.jit(jmmse.posterior).lower(prior, H, y, noise=noise).as_text()
    assert "on the native implementation" in capsys.readouterr().out
