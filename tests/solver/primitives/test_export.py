"""jax.export: one program for every batch size, which needs nothing of jmmse to run."""

import chex
import jax
import numpy as np
import pytest
from reference import Model, narrow, outputs


def solver(implementation):
    return jax.jit(lambda *arrays: outputs(Model(*arrays).posterior(implementation=implementation)))


def any_batch(model):
    return jax.export.symbolic_args_specs(tuple(model), "b, ...")


@pytest.mark.slow
def test_xla_takes_any_batch_size():
    exported = jax.export.export(solver("xla"))(*any_batch(Model.random(0, 2, n=2, m=3)))
    for size in (1, 70):
        model = Model.random(size, size, n=2, m=3)
        model.r[-1, 0] = 0  # an exact row takes the careful path
        chex.assert_trees_all_close(exported.call(*model), model.answer(), atol=1e-10)


@pytest.mark.slow
def test_the_default_exports_a_shared_model_with_its_failures():
    model = Model.random(1, 5, n=2, m=3)
    shared = Model(*(a[0] for a in model))
    solve = jax.jit(lambda y: outputs(shared._replace(y=y).posterior()))
    exported = jax.export.export(solve)(*jax.export.symbolic_args_specs((model.y,), "b, _"))
    model.y[3, 0] = np.nan
    mean, cov, log_evidence = shared._replace(y=model.y).answer()
    cov = np.where(np.arange(5)[:, None, None] == 3, np.nan, cov)
    chex.assert_trees_all_close(exported.call(model.y), (mean, cov, log_evidence), atol=1e-10)


def test_the_default_leaves_the_kernel_out_at_concrete_shapes_too():
    model = Model.random(2, 5, n=2, m=3)
    assert "@jmmse_cpu" in solver(None).trace(*model).lower(lowering_platforms=("cpu",)).as_text()
    exported = jax.export.export(solver(None), platforms=("cpu", "cuda", "tpu"))(*model)
    assert "custom_call @jmmse" not in exported.mlir_module()


def test_native_refuses_a_symbolic_batch():
    with pytest.raises(ValueError, match=r'"native" cannot run: it needs concrete shapes. Use "xla"'):
        jax.export.export(solver("native"))(*any_batch(Model.random(4, 2, n=2, m=3)))


@pytest.mark.slow
def test_a_gradient_in_float32_takes_any_batch_size():
    """Its lowering computes in float64 while the program has that off."""
    model = narrow(Model.random(3, 9, n=2, m=3), np.float32)
    shared = Model(*(a[0] for a in model))
    with jax.enable_x64(False):
        gradient = jax.jit(jax.grad(lambda y: shared._replace(y=y).posterior()[1].log_evidence.sum()))
        got = jax.export.export(gradient)(*jax.export.symbolic_args_specs((model.y,), "b, _")).call(model.y)
    S = shared.H @ shared.P @ shared.H.T + np.diag(shared.r)
    chex.assert_trees_all_close(got, -np.linalg.solve(S, (model.y - shared.H @ shared.mean).T).T, atol=1e-5)
