"""Derivatives of the posterior, against finite differences and against JAX on the textbook formula."""

import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import regimes
from numpy.testing import assert_allclose
from reference import Case, Model, assert_gradient, directions, narrow, outputs, precise, score, slope

import jmmse
from jmmse import Diagonal, Gaussian
from jmmse._solver.primitives import derivatives


def loss(case, inputs, implementation=None):
    return score(*outputs(case.posterior(inputs, implementation=implementation))).sum()


def moved(inputs, direction, t):
    return jax.tree.map(lambda a, d: a + t * d, inputs, direction)


def assert_close(got, want, tolerance=1e-9):
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(got))
    chex.assert_trees_all_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    "prior, noise",
    [
        ("isotropic", "dense"),
        ("diagonal", "factor"),
        ("dense", "isotropic"),
        ("factor", "diagonal"),
        ("low rank", "diagonal"),
        ("cholesky", "diagonal"),
    ],
)
def test_reverse_mode_in_every_form(dtype, prior, noise):
    case = Case(4, 3, dtype, prior, noise, batch=(5,), masked=True, exact=noise == "diagonal")
    assert_gradient(case, case.inputs(), jax.jit(jax.grad(functools.partial(loss, case)))(case.inputs()), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case, implementation",
    [
        (Case(2, 3, "complex128", "cholesky", batch=(4,), masked=True, exact=True), "xla"),
        (Case(2, 3, "float64", "diagonal", "dense", batch=(3, 4), models=(3, 1), masked=True), "native"),
    ],
    ids=str,
)
def test_reverse_mode_in_plain_jax(case, implementation):
    gradient = jax.jit(jax.grad(lambda inputs: loss(case, inputs, implementation)))
    assert_gradient(case, case.inputs(), gradient(case.inputs()), 1e-6)


@pytest.mark.parametrize(
    "case",
    [
        Case(3, 2, "complex128", "dense", "dense", batch=(4,), masked=True),
        Case(2, 3, "float64", "low rank", batch=(4,), exact=True),
    ],
    ids=str,
)
def test_forward_mode(case):
    inputs, direction = case.inputs(), directions(case.inputs())
    _, got = jax.jit(lambda *args: jax.jvp(lambda a: outputs(case.posterior(a)), *args))((inputs,), (direction,))
    for i in range(3):
        assert_close(got[i], slope(lambda t: case.answer(moved(inputs, direction, t))[i]), 1e-6)  # noqa: B023


@pytest.mark.parametrize(
    "case",
    [
        Case(3, 5, "complex128", "dense", "dense", batch=(4,), masked=True),
        Case(3, 5, "float64", "diagonal", "isotropic", batch=(4,), masked=True),
        Case(3, 5, "complex128", "factor", "diagonal", batch=(2, 9), models=(2, 1)),
        Case(5, 6, "float64", "cholesky", batch=(4,)),
        Case(3, 5, "float64", "isotropic", "dense", batch=(9,), models=()),
    ],
    ids=str,
)
def test_ordinary_problems_need_no_careful_derivative(case, monkeypatch):
    monkeypatch.setattr(
        derivatives, "exchange_tangent", lambda _, outputs: {o.name: jnp.array(np.nan) for o in outputs}
    )
    test_forward_mode(case)


@pytest.mark.slow
def test_a_jacobian_by_forward_mode_with_dense_noise_and_a_singular_prior():
    case = Case(4, 3, "float64", "low rank", "dense", batch=(2,))
    inputs = case.inputs()
    inputs["prior"][0] = 0

    def jacobian(answer):
        def moved(s):
            return answer(inputs | {"noise": s[0] * inputs["noise"], "H": s[1] + inputs["H"]})

        return jax.jit(jax.jacfwd(moved))(np.ones(2))

    assert_close(jacobian(lambda a: outputs(case.posterior(a))), jacobian(lambda a: case.answer(a, jnp)))


def chained(model, implementation=None):
    """The outputs after a scan over the rows."""

    def step(belief, row):
        H, y, r = (a[:, None] for a in row)
        return jmmse.posterior(belief, H, y, noise=Diagonal(r), implementation=implementation)

    prior = Gaussian(model.mean, model.P).expand(model.mean.shape[:1])
    post, info = jax.lax.scan(step, prior, [a.swapaxes(0, 1) for a in model[2:]])
    return post.mean, post.cov, info.log_evidence.sum(0)


def at_once(model, implementation=None):
    return outputs(model.posterior(implementation=implementation))


def textbook(model):
    return model._replace(P=(model.P + model.P.conj().mT) / 2).answer(jnp)


def gradient_of(solve):
    return jax.jit(jax.grad(lambda model: score(*solve(model)).sum()))


WAYS = {
    "scan": gradient_of(chained),
    "checkpoint": gradient_of(jax.checkpoint(at_once)),
    "grad of vmap": gradient_of(jax.vmap(at_once)),
    "vmap of grad": jax.jit(jax.vmap(gradient_of(at_once))),
}
TEXTBOOK = gradient_of(textbook)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("edge", ["none", "zero variance", "rank 1", "exact row", "complex"])
def test_gradient_under_transformations(way, edge):
    """At a zero variance the factor has no derivative, but the posterior does, through a chain too."""
    model = Model.random(0, 5, 3, 4, edge == "complex")
    if edge == "zero variance":
        model.P[:, 1] = model.P[..., 1] = 0
    elif edge == "rank 1":
        model.P[:] = np.outer([1, 2, -0.5], [1, 2, -0.5])
    elif edge == "exact row":
        model.r[:, 1] = 0
    assert_close(WAYS[way](model), TEXTBOOK(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "solve, complex_, outer", [(at_once, True, jax.jacfwd), (chained, False, jax.jacrev)], ids=["at once", "scan"]
)
def test_second_order(solve, complex_, outer):
    model = Model.random(0, 2, 2, 3, complex_)
    direction = directions(model)

    def along(solve, t):
        return score(*solve(Model(*(a + s * d for a, s, d in zip(model, t, direction, strict=True))))).sum()

    got = jax.jit(outer(jax.grad(functools.partial(along, solve))))(np.zeros(5))
    gradient = jax.jit(jax.grad(functools.partial(along, textbook)))
    assert_close(got, np.array([slope(lambda t: gradient(t * e)) for e in np.eye(5)]), 1e-6)  # noqa: B023


def along(model, direction, t, xp=np):
    """Each entry scaled by its own share, so that zeros and infinities stay."""
    return Model(*(a + t * d * xp.nan_to_num(a, posinf=0) for a, d in zip(model, direction, strict=True)))


def standardized(mean, cov, log_evidence, sd):
    return (mean / sd).sum(-1) + (cov / sd[:, None] / sd[..., None]).sum((-2, -1)) + log_evidence


@functools.partial(jax.jit, static_argnums=(0, 1))
def slopes(solve, implementation, model, direction, sd):
    def each(t):
        shares = [t.reshape(-1, *[1] * (d.ndim - 1)) * d for d in direction]
        return standardized(*solve(along(model, shares, 1, jnp), implementation), sd).sum()

    return jax.grad(each)(jnp.zeros(len(sd), sd.dtype))


@functools.cache
def exact_slopes(name):
    model = regimes.problems(name, 4)
    direction = directions(model)
    direction = narrow(direction._replace(P=direction.P + direction.P.mT), np.float32)
    wide = narrow((model, direction), np.float64)
    sd = np.sqrt(np.diagonal(precise(model)[1], 0, -2, -1))
    return (model, direction, np.float32(sd)), slope(lambda t: standardized(*precise(along(*wide, t)), sd))


@pytest.mark.parametrize(
    "name",
    [
        "prior variance 1e12, 8 rows",
        "prior variance 1e12, 2 rows",
        "two rows of noise 1e-10",
        "two exact rows",
        "columns from 1e-6 to 1e6",
        "prior variance 1e4, units of 1e12",
    ],
)
def test_float32_on_hard_problems(implementation, name):
    args, want = exact_slopes(name)
    assert_close(slopes(at_once, implementation, *args), want, 1e-3)


@pytest.mark.parametrize("name", ["prior variance 1e4, units of 1e12", "prior variance 1e12, 8 rows"])
def test_float32_through_a_chain_from_a_vague_prior(name):
    args, want = exact_slopes(name)
    assert_close(slopes(chained, None, *args), want, 3e-2)


def test_masked_values_and_failed_problems_do_not_reach_a_shared_gradient(implementation):
    model, good, seen = Model.random(0, 6, 2, 4), np.array([0, 2, 3, 5]), np.arange(4) < 3
    clean = jax.tree.map(lambda a: a[good], model._replace(y=model.y[:, :3], r=model.r[:, :3]))
    model.y[:, 3], model.y[1, 0], model.r[4, 1] = np.nan, np.inf, -1

    def ours(H):
        result = model._replace(H=H).posterior(mask=seen, check=False, implementation=implementation)
        return score(*(a[good] for a in outputs(result))).sum()

    def plain(H):
        return score(*textbook(clean._replace(H=H[:3]))).sum()

    assert_close(*(jax.jit(jax.grad(f))(model.H[0]) for f in (ours, plain)))


def test_a_derivative_that_does_not_exist_is_nan(implementation):
    def log_evidence(y, noise):
        prior = Gaussian([0.0], 1.0)
        return jmmse.posterior(prior, [[1.0]], y, noise=noise, implementation=implementation)[1].log_evidence

    @jax.jit
    def both_modes(y, weights):
        def each(y):
            return log_evidence(y, jmmse.Isotropic(np.array([1.0, -1.0, -1.0])))

        return jax.jvp(each, (y,), (y,))[1], jax.vjp(each, y)[1](weights)[0][:, 0]

    forward, reverse = both_modes(np.ones((3, 1)), np.array([1.0, 1.0, 0.0]))
    assert_allclose([forward, reverse], [[-0.5, np.nan, np.nan], [-0.5, np.nan, 0]])


def test_a_flat_variance_has_no_gradient():
    def log_evidence(variances):
        return jmmse.posterior(Gaussian([0.0, 0.0], Diagonal(variances)), np.eye(2), [1.0, 2.0], noise=1.0)[
            1
        ].log_evidence

    assert_allclose(jax.grad(log_evidence)(np.array([np.inf, 1.0])), [0, 0.25], atol=1e-14)


def test_residuals_are_no_more_than_twice_the_inputs_and_outputs():
    model = Model.random(0, 64, 4, 8)
    result, pull_back = jax.eval_shape(lambda model: jax.vjp(at_once, model), model)

    def size(tree):
        return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(tree))

    assert 0 < size(pull_back) <= 2 * size((model, result))


LARGE_GRADIENT = """
import jax, numpy as np
from reference import Model, outputs, score
model = Model.random(0, 16384, 5, 6)
gradient = jax.jit(jax.grad(lambda model: score(*outputs(model.posterior(implementation="xla"))).sum()))
for _ in range(4):
    assert np.isfinite(gradient(model).H).all()
"""


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="only older JAX deadlocks on batched LAPACK calls")
def test_a_large_gradient_does_not_hang():
    """In its own process, because a deadlock cannot be interrupted."""
    subprocess.run([sys.executable, "-c", LARGE_GRADIENT], check=True, timeout=300)


@pytest.mark.slow
def test_the_careful_gradient_of_a_long_batch_is_taken_in_turns():
    """One exact row sends the whole batch there. All problems share H, so its gradient is summed over the turns."""
    model = Model.random(0, 4999, 4, 8)
    model.r[-1, 0] = 0

    def loss(H, y, results):
        return sum(a.sum() for a in results(model._replace(H=H, y=y)))

    def gradient(results):
        return jax.jit(jax.grad(functools.partial(loss, results=results), (0, 1))).lower(model.H[0], model.y).compile()

    ours = gradient(lambda model: outputs(model.posterior(implementation="xla")))
    assert ours.memory_analysis().temp_size_in_bytes < 10 * sum(a.nbytes for a in model)
    textbook = gradient(lambda model: model.answer(jnp))
    chex.assert_trees_all_close(ours(model.H[0], model.y), textbook(model.H[0], model.y), rtol=1e-8, atol=1e-8)


@pytest.mark.slow
def test_a_wide_problem_has_derivatives_in_its_zero_variances():
    case = Case(130, 3, "complex128", "diagonal", batch=(2,), exact=True)
    inputs = case.inputs()
    inputs["prior"][:, :40] = 0
    H, y, R = inputs["H"], inputs["y"], inputs["noise"][..., None] * np.eye(3)

    def ours(v):
        prior, noise = Gaussian(inputs["mean"], Diagonal(v)), Diagonal(inputs["noise"])
        post, info = jmmse.posterior(prior, H, y, noise=noise)
        left_out, _ = jmmse.leave_one_out(prior, H, y, noise=noise)
        gain = jmmse.estimator(prior, H, noise=noise).gain
        return post.mean, post.var, info.log_evidence, left_out.mean, left_out.var, gain

    def textbook(v):
        mean, cov, log_evidence = case.answer(inputs | {"prior": v})
        inverse = np.linalg.inv(H * v[:, None] @ H.conj().mT + R)
        var, multiplier = 1 / np.einsum("bii->bi", inverse).real, np.matvec(inverse, y - np.matvec(H, inputs["mean"]))
        gain = v[..., None] * H.conj().mT @ inverse
        return mean, np.einsum("bii->bi", cov).real, log_evidence, y - var * multiplier, var, gain

    change = directions(inputs)["prior"]
    want = tuple(slope(lambda t, i=i: textbook(inputs["prior"] + t * change)[i]) for i in range(6))
    assert_close(jax.jit(lambda v: jax.jvp(ours, (v,), (change,))[1])(inputs["prior"]), want, 1e-6)
