"""A sharded batch is solved where it lies, and gets the answers that it would on one device.

test_sharding.py runs this file. On its own: JAX_NUM_CPU_DEVICES=4 pytest tests/solver/primitives/sharding_cases.py
"""

import functools
import math
import re
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from reference import Model, draw, gain_form, narrow, outputs, random_cov
from series_reference import random_series

import jmmse

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# Sharded over four devices, the first axis leaves each a size of 1, as if it were shared.
BATCH = (4, 60)


class Layout(NamedTuple):
    """How the two batch axes lie on a mesh."""

    types: tuple[AxisType, ...]
    spec: tuple
    manual: bool = False  # whether to run under shard_map over "x"

    @property
    def mesh(self):
        shape = (4,) if len(self.types) == 1 else (2, 2)
        return jax.make_mesh(shape, ("x", "y")[: len(shape)], axis_types=self.types)

    def spec_of(self, a, spec=None):
        """An array of fewer than three axes is shared by all problems."""
        names = zip(spec or self.spec, a.shape, strict=False) if a.ndim > 2 else ()
        return P(*(name if size > 1 else None for name, size in names))

    def put(self, args):
        return jax.tree.map(lambda a: jax.device_put(a, NamedSharding(self.mesh, self.spec_of(a))), args)

    def mapped(self, function, args):
        """`function`, whose results all span the batch, under shard_map if this layout asks for it."""
        if not self.manual:
            return function
        spec = tuple(name if name == "x" else None for name in self.spec)
        in_specs = jax.tree.map(lambda a: self.spec_of(a, spec), (args,))
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=P(*spec), axis_names={"x"})

    def run(self, function, args, reduced=1):
        """`function(args)`, which may move nothing between devices but sums of up to `reduced` numbers."""
        with jax.set_mesh(self.mesh):
            args = self.put(args)
            compiled = jax.jit(function).lower(args).compile()
            results = compiled(args)
        program = compiled.as_text()
        assert not re.findall(r"all-gather|all-to-all|collective-permute", program)
        for types in re.findall(r"= (.*) all-reduce\S*\(", program):
            for shape in re.findall(r"\[([\d,]+)\]", types):
                assert math.prod(map(int, shape.split(","))) <= reduced, types
        return jax.device_get(results)


LAYOUTS = {
    "auto-outer": Layout((AUTO,), ("x", None)),
    "auto-inner": Layout((AUTO,), (None, "x")),
    "auto-grid": Layout((AUTO, AUTO), ("x", "y")),
    "auto-half": Layout((AUTO, AUTO), (None, "y")),
    "explicit-outer": Layout((EXPLICIT,), ("x", None)),
    "explicit-grid": Layout((EXPLICIT, EXPLICIT), ("y", "x")),
    "explicit-joined": Layout((EXPLICIT, EXPLICIT), (None, ("x", "y"))),
    "mixed": Layout((EXPLICIT, AUTO), ("x", "y")),
    "manual": Layout((AUTO,), (None, "x"), manual=True),
    "partly-manual": Layout((AUTO, AUTO), ("x", "y"), manual=True),
}


def layouts(*names):
    names = names or list(LAYOUTS)
    return pytest.mark.parametrize("layout", [LAYOUTS[name] for name in names], ids=names)


one_of_each_kind = layouts("auto-inner", "explicit-grid", "manual")


def problems(model_batch=BATCH, n=2, m=3, complex_=False):
    """One prior for all, and a design for each index of `model_batch`."""
    rng = np.random.default_rng(0)
    mean, H, y = (draw(rng, *shape, complex_=complex_) for shape in [(n,), (*model_batch, m, n), (*BATCH, m)])
    return Model(mean, random_cov(rng, n, complex_=complex_), H, y, rng.uniform(1, 2, (*model_batch, m)))


def solver(implementation):
    return lambda model: outputs(model.posterior(implementation=implementation))


def gradient(function):
    return jax.grad(lambda args: sum(jnp.sin(a).sum() for a in function(args)))


def assert_close(got, want, tolerance=1e-9):
    want = jax.tree.map(lambda a, b: np.broadcast_to(b, a.shape), got, want)
    chex.assert_trees_all_close(got, want, atol=tolerance, rtol=tolerance)


@layouts()
@pytest.mark.parametrize("model_batch", [BATCH, (), (4, 1), (1, 60)], ids=str)
def test_values(layout, model_batch):
    model = problems(model_batch)
    assert_close(layout.run(layout.mapped(solver("native"), model), model), model.answer())


@layouts("auto-grid", "explicit-joined")
def test_complex_float32(layout):
    model = problems((4, 1), complex_=True)
    assert_close(layout.run(solver("native"), narrow(model, np.float32)), model.answer(), 1e-4)


@layouts("auto-inner", "explicit-grid")
def test_covariance_alone(layout):
    model = problems()
    assert_close(layout.run(lambda model: model.posterior()[0].cov, model), model.answer()[1])


@functools.cache
def unsharded_gradient():
    return jax.device_get(jax.jit(gradient(solver("native")))(problems()))


@layouts()
def test_only_the_priors_gradient_is_reduced(layout):
    model = problems()
    got = layout.run(gradient(layout.mapped(solver("native"), model)), model, reduced=model.P.size)
    assert_close(got, unsharded_gradient())


@layouts("mixed")
def test_gradient_of_a_shared_model(layout):
    model = problems(())

    def copied(model):
        return solver("native")(model._replace(H=jnp.broadcast_to(model.H, BATCH + model.H.shape)))

    got = layout.run(gradient(solver("native")), model, reduced=model.H.size)
    assert_close(got, jax.jit(gradient(copied))(model))


@one_of_each_kind
def test_xla_with_hard_and_failed_problems(layout):
    model = problems()
    model.r[1, 50, 0], model.y[3, 20, 1] = 0, np.nan
    mean, cov, log_evidence = model.answer()
    cov[3, 20] = np.nan
    assert_close(layout.run(layout.mapped(solver("xla"), model), model), (mean, cov, log_evidence))


@layouts("mixed")
def test_xla_gradient(layout):
    model = problems()
    assert_close(layout.run(gradient(solver("xla")), model, reduced=model.P.size), unsharded_gradient())


@layouts("explicit-grid")
def test_second_derivative(layout):
    def slope(model):
        return jax.grad(lambda y: model._replace(y=y).posterior()[1].log_evidence.sum())(model.y)

    def along_y(model):
        return jax.jvp(lambda y: slope(model._replace(y=y)), (model.y,), (model.y,))[1]

    model = problems()
    S = model.H @ model.P @ model.H.mT + model.r[..., None] * np.eye(3)
    assert_close(layout.run(along_y, model), -np.linalg.solve(S, model.y[..., None])[..., 0])


@one_of_each_kind
@pytest.mark.parametrize(("noise_batch", "m"), [(BATCH, 5), ((), 5)], ids=["own", "shared"])
def test_dense_noise(layout, noise_batch, m):
    def solve(args):
        mean, cov, H, y, R = args
        return outputs(jmmse.posterior(jmmse.Gaussian(mean, cov), H, y, noise=R))

    args = (*problems(m=m)[:4], random_cov(np.random.default_rng(1), *noise_batch, m))
    assert_close(layout.run(layout.mapped(solve, args), args), gain_form(*args))
    if not noise_batch:
        got = layout.run(gradient(layout.mapped(solve, args)), args, reduced=m * m)
        assert_close(got, jax.jit(gradient(solve))(args))


@one_of_each_kind
def test_vmap(layout):
    def solve(model):
        return jax.vmap(solver("native"), (Model(None, None, 0, 0, 0),))(model)

    model = problems((4, 1))
    assert_close(layout.run(layout.mapped(solve, model), model), model.answer())


@one_of_each_kind
@pytest.mark.parametrize("model_batch", [BATCH, ()], ids=str)
def test_chained_scan(layout, model_batch):
    def row_by_row(model):
        def update(prior, row):
            H, y, r = (a[..., None] for a in row)
            post, info = jmmse.posterior(prior, H.mT, y, noise=jmmse.Diagonal(r))
            return post, info.log_evidence

        rows = jnp.moveaxis(model.H, -2, 0), jnp.moveaxis(model.y, -1, 0), jnp.moveaxis(model.r, -1, 0)
        start, first = update(jmmse.Gaussian(model.mean, model.P), [a[0] for a in rows])
        post, rest = jax.lax.scan(update, start, [a[1:] for a in rows])
        return post.mean, post.cov, first + rest.sum(0)

    model = problems(model_batch)
    assert_close(layout.run(layout.mapped(row_by_row, model), model), model.answer())


@one_of_each_kind
def test_condition(layout):
    def condition(args):
        mean, cov, values = args
        return outputs(jmmse.condition(jmmse.Gaussian(mean, cov), [0, 1], values))

    rng = np.random.default_rng(2)
    args = mean, cov, values = draw(rng, 3), random_cov(rng, *BATCH, 3), draw(rng, *BATCH, 2)
    post_mean, post_cov, log_evidence = gain_form(mean, cov, np.eye(2, 3), values, 0)
    want = post_mean[..., 2:], post_cov[..., 2:, 2:], log_evidence
    assert_close(layout.run(layout.mapped(condition, args), args), want)


@layouts("auto-inner", "explicit-grid")
def test_fit(layout):
    def fit(args):
        fitted = jmmse.fit(*args)
        return fitted.prior.mean[0], fitted.prior.var[0], fitted.noise

    # Balanced groups have their maximum in closed form.
    rng = np.random.default_rng(3)
    y = 2 * draw(rng, *BATCH, 1) + draw(rng, *BATCH, 3)
    within = y.var(-1, ddof=1).mean()
    want = y.mean(), y.mean(-1).var() - within / 3, within
    assert_close(layout.run(fit, (np.ones((*BATCH, 3, 1)), y)), want, 1e-6)


@layouts("auto-grid", "explicit-grid")
def test_eager_call_keeps_the_sharding_and_finds_a_failure(layout):
    model = problems(())
    model.y[2, 45, 0] = np.nan
    sharded = layout.put(model)
    with pytest.raises(jmmse.EstimationError, match=r"1 of 240 .* \(2, 45\), has status INVALID_Y"):
        sharded.posterior()
    post, _ = sharded.posterior(check=False)
    assert post.mean.sharding.is_equivalent_to(sharded.y.sharding, 3)
    assert_close(np.asarray(post.mean), model.answer()[0])


@layouts("auto-outer", "explicit-outer")
def test_a_devices_only_problem_fails_without_spoiling_the_shared_model(layout):
    model = problems(())
    model = model._replace(y=model.y[:, :1])
    model.y[0] = np.nan
    _, cov, _ = layout.run(solver("native"), model)
    assert np.isnan(cov[0]).all()
    assert_close(cov[1:], model.answer()[1])


@pytest.mark.parametrize("size", [0, 6, 7])
def test_a_batch_that_the_devices_do_not_divide(size):
    def solve(model):
        return solver("native")(model._replace(y=jax.lax.with_sharding_constraint(model.y[0, :size], P("x"))))

    layout, model = LAYOUTS["auto-inner"], problems(())
    with jax.set_mesh(layout.mesh):
        got = jax.device_get(jax.jit(solve)(layout.put(model)))
    assert_close(got, model._replace(y=model.y[0, :size]).answer())


@one_of_each_kind
@pytest.mark.parametrize("own_gaps", [True, False], ids=["own", "shared"])
def test_series(layout, own_gaps):
    rng = np.random.default_rng(4)
    one = random_series(rng, 5, 2, 1, flat=(1,))
    one.seen[:] = True

    def smooth(args):
        y, scale = args
        states, info = one._replace(y=y, Q=scale * one.Q, seen=y == y if own_gaps else one.seen).run(
            jmmse.kalman_smoother
        )
        return states.mean, states.var, info.log_evidence

    args = draw(rng, *BATCH, 5, 1), np.float64(1)
    mean, cov, log_evidence, _ = jax.vmap(jax.vmap(lambda y: one._replace(y=y).smoothed()))(args[0])
    assert_close(layout.run(layout.mapped(smooth, args), args), (mean, jnp.diagonal(cov, 0, -2, -1), log_evidence))
    got = layout.run(gradient(layout.mapped(lambda args: smooth(args)[2:], args)), args, reduced=one.Q.size)
    assert_close(got, jax.jit(gradient(lambda args: smooth(args)[2:]))(args))


def analyses(args):
    """Each of the operations that are built on the solve, with a constant series that `regress` must refine."""
    H, y, strength, K = args
    D = np.diff(np.eye(3), axis=0)
    post, info = jmmse.regress(H, y)
    smooth = jmmse.Gaussian(np.zeros(3), jmmse.Precision(strength * (D.T @ D)))
    smoothed, fit = jmmse.posterior(smooth, H, y, noise=1.0)
    left_out, _ = jmmse.leave_one_out(jmmse.Gaussian(np.zeros(3), np.inf), H, y, noise=1.0)
    rest, _ = jmmse.condition(jmmse.Gaussian(np.zeros(5), K), [0, 1, 2], y[..., :3], trend=H[..., :1])
    found = post.mean, post.interval(0.9)[1], info.log_evidence, smoothed.mean, fit.p_value, left_out.mean, rest.mean
    return (*found, post.affine(H, noise=1.0).p_value)


@layouts("explicit-grid")
def test_analyses(layout):
    rng = np.random.default_rng(0)
    H, y = np.c_[np.ones(5), draw(rng, 5, 2)], draw(rng, *BATCH, 5)
    y[1, 7] = 3
    args = H, y, rng.uniform(1, 2, (*BATCH, 1, 1)), random_cov(rng, 5)
    assert_close(layout.run(layout.mapped(analyses, args), args), jax.jit(analyses)(args))
