"""The native kernel alone, once for each build of it that the `kernel` fixture selects."""

import functools

import jax
import numpy as np
import pytest
from emulated_gpu import ON_GPU
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    Case,
    Model,
    assert_answer,
    assert_gradient,
    dagger,
    draw,
    gain_form,
    narrow,
    outputs,
    random_cov,
    score,
)

import jmmse
from jmmse import Status

VALUES = [
    Case(1, 1, "float32", "isotropic", "isotropic", batch=(1,)),
    Case(3, 5, "float32", batch=()),
    Case(3, 5, "float32", "diagonal", batch=(3, 37), masked=True, exact=True),
    Case(3, 2, "complex64", "factor", "dense", masked=True),
    Case(3, 300, "float64", "cholesky", "isotropic", batch=(5,)),
    Case(4, 3, "float32", batch=(5003,), exact=True),
    Case(8, 16, "float32", "low rank", "dense"),
    Case(8, 5, "complex128", "cholesky", masked=True, exact=True),
    Case(17, 20, "float64", "factor", masked=True, exact=True),
    Case(17, 9, "complex64", "dense", batch=(7,), exact=True),
    Case(24, 30, "float32", batch=(3,)),
    Case(32, 40, "float32", "cholesky", batch=(3,)),
    Case(33, 40, "float32", batch=(9,), exact=True),
    Case(3, 5, "float32", "dense", "dense", batch=(131,), models=()),
    Case(4, 6, "complex128", "diagonal", batch=(7, 21), models=(7, 1), masked=True, exact=True),
    Case(8, 4, "float64", "low rank", batch=(5, 19), models=(19,)),
    Case(2, 3, "float32", batch=(3, 1031), models=(3, 1), exact=True),
    Case(37, 3, "float32", "cholesky", masked=True, exact=True),
    Case(18, 4, "complex128", "low rank", "dense", batch=(5, 7), models=(5, 1)),
]
SHARED_WITH_NAN = [
    Case(3, 5, "float32", "dense", "dense", batch=(131,), models=()),
    Case(12, 3, "complex64", "cholesky", models=(), masked=True),
]
GRADIENTS = [
    Case(1, 2, "float64", "isotropic", "isotropic", batch=()),
    Case(3, 5, "float32", "diagonal", batch=(37,), masked=True, exact=True),
    Case(3, 2, "complex64", "factor", masked=True),
    Case(4, 6, "float64", "dense"),
    Case(8, 5, "complex128", "cholesky", exact=True),
    Case(17, 20, "float64", "low rank", batch=(5,)),
    Case(33, 5, "float32", batch=(2,)),
]


def is_single(case):
    return case.dtype in ("float32", "complex64")


@functools.partial(jax.jit, static_argnums=0)
def solve(case, inputs):
    post, info = case.posterior(inputs, implementation="native")
    return post, info, post.cov


@functools.partial(jax.jit, static_argnums=0)
def gradient(case, inputs):
    return jax.grad(lambda inputs: score(*outputs(solve(case, inputs)[:2])).sum())(inputs)


@pytest.mark.parametrize("case", VALUES, ids=str)
def test_values(kernel, case):
    inputs = case.inputs()
    post, info, cov = solve(case, inputs)
    assert_array_equal(info.status, 0)
    tolerance = 2e-4 if is_single(case) else 1e-10
    for got, want in zip((post.mean, cov, info.log_evidence), case.answer(inputs), strict=True):
        assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    cov, factor = np.asarray(cov), np.asarray(post._cov.factor)
    assert_array_equal(cov, dagger(cov))
    assert_array_equal(np.triu(factor, 1), 0)
    assert_allclose(np.broadcast_to(factor @ dagger(factor), cov.shape), cov, atol=tolerance)


@pytest.mark.parametrize("case", GRADIENTS, ids=str)
def test_gradients(kernel, case):
    inputs = case.inputs()
    assert_gradient(case, inputs, gradient(case, inputs), 2e-4 if is_single(case) else 1e-6)


def by_least_squares(mean, P, H, y, r):
    """One problem's answer, by a QR factorisation of the data's rows and the prior's, the heaviest first."""
    proper = np.isfinite(P.diagonal())
    L = np.linalg.cholesky(P[proper][:, proper])
    prior_rows = np.linalg.solve(L, np.eye(len(P))[proper])
    rows, values = np.vstack([H / np.sqrt(r)[:, None], prior_rows]), np.hstack([y / np.sqrt(r), prior_rows @ mean])
    order = np.argsort(-np.linalg.norm(rows, axis=1))
    R = np.linalg.qr(np.column_stack([rows, values])[order], "r")
    root, power = np.linalg.inv(R[:-1, :-1]), 1 if np.iscomplexobj(H) else 0.5
    log_det = np.log(r).sum() + 2 * np.log(abs(np.hstack([L.diagonal(), R.diagonal()[:-1]]))).sum()
    exponent = abs(R[-1, -1]) ** 2 + log_det + (len(rows) - len(P)) * np.log(np.pi / power)
    return root @ R[:-1, -1], root @ dagger(root), -power * exponent


@functools.cache
def hard_problems(complex_):
    """Vague, flat, precise and ordinary problems side by side."""
    model = Model.random(0, 12, 3, 4, complex_)
    model.P[0::4] *= 1e12
    model.r[0::4, 2:] = 1e14
    model.P[1::4] = np.diag([np.inf, 1, 1e10])
    model.r[2::4, 1] = 1e-10
    model = narrow(model, np.float32)
    return model, tuple(map(np.array, zip(*map(by_least_squares, *narrow(model, np.float64)), strict=True)))


@pytest.mark.parametrize("kernel", ["scalar", "baseline", "avx2", "avx512"], indirect=True)
def test_the_steps_that_plain_jax_hands_to_a_cpu_kernel(kernel):
    test_values(kernel, Case(9, 67, "float32", noise="isotropic", batch=(37,), masked=True, shared="H prior mean"))
    test_gradients(kernel, Case(9, 67, "float64", batch=(37,), models=()))


@pytest.mark.parametrize("complex_", [False, True])
def test_hard_problems(kernel, complex_):
    model, answer = hard_problems(complex_)
    assert_answer(model.posterior(implementation="native"), answer, 1e-3)


def test_each_failure_is_named_and_disturbs_no_neighbour(kernel):
    good = narrow(Model.random(0, 21, 3, 4), np.float32)
    bad = jax.tree.map(np.copy, good)
    bad.P[1], bad.r[2, 1], bad.H[3, 0, 0], bad.y[4, 3] = 1.5 - np.eye(3), -1, np.nan, np.inf
    bad.P[5], bad.H[5, :, 0] = np.diag([np.inf, 1, 1]), 0
    bad.H[6, 1], bad.r[6, :2] = bad.H[6, 0], 0
    bad.y[7] = 1e30
    bad.P[8], bad.H[8, :, 1] = 1e20 * np.eye(3), bad.H[8, :, 0] * np.float32(1.1)
    bad.P[9], bad.y[9] = 1e18 * np.eye(3), bad.H[9].sum(-1) * 1e8
    bad.P[10], bad.H[10], bad.r[10] = 1e7 + np.eye(3), np.eye(4, 3) * [1, 1, 0], 0.01
    bad.r[11, 0] = 1e-38
    want, got = (model.posterior(implementation="native", check=False) for model in (good, bad))
    failed = np.isin(np.arange(21), range(1, 12))
    assert got[1].status.tolist() == [*range(Status.UNDERFLOW + 1), *[Status.OK] * 9]
    for a, b in zip(map(np.asarray, outputs(got)), map(np.asarray, outputs(want)), strict=True):
        assert np.isnan(a[failed]).all()
        assert_array_equal(a[~failed], b[~failed])


@pytest.mark.parametrize("case", SHARED_WITH_NAN, ids=str)
def test_nan_among_the_data_of_a_shared_model_spoils_only_its_own_results(kernel, case):
    good = case.inputs()
    bad = jax.tree.map(np.copy, good)
    bad["y"][[0, 7, 8], np.flatnonzero(case.mask)[-1]] = bad["mean"][[8, 9], 0] = np.nan
    want, got = solve(case, good)[:2], solve(case, bad)[:2]
    expected = np.zeros(case.batch, int)
    expected[[0, 7]], expected[[8, 9]] = Status.INVALID_Y, Status.INVALID_PRIOR
    assert_array_equal(got[1].status, expected)
    for a, b in zip(*((*outputs(result), result[1].residual_dof) for result in (got, want)), strict=True):
        assert np.isnan(np.asarray(a)[expected != 0]).all()
        assert_array_equal(np.asarray(a)[expected == 0], np.asarray(b)[expected == 0])


@jax.jit
def weighted_gradient(model, weights):
    return jax.grad(lambda model: model.posterior(implementation="native")[1].log_evidence @ weights)(model)


def test_the_gradient_of_a_failed_problem_is_nan_only_if_asked_for(kernel):
    model = narrow(Model.random(0, 21, 3, 4), np.float32)
    model.y[[2, 5], 0] = np.nan
    H_bar = np.asarray(weighted_gradient(model, np.float32(np.arange(21) != 2)).H)
    assert_array_equal(H_bar[2], 0)
    assert np.isnan(H_bar[5]).all() and np.isfinite(np.delete(H_bar, 5, 0)).all()


def test_no_observations_leave_the_prior(kernel):
    model = Model.random(0, 5, 3, 0)
    post, info = jmmse.posterior(jmmse.Gaussian(*model[:2]), model.H, model.y, noise=1.0, implementation="native")
    assert_answer((post, info), (model.mean, model.P, 0), 1e-13)


def test_a_factored_joint_is_mapped_inside_the_kernel(kernel):
    model = Model.random(0, 21, 4, 2)
    joint, _ = model.posterior(implementation="native")
    mean, cov, _ = model.answer()
    result = jmmse.condition(joint, [2], model.y[:, :1], implementation="native")
    want, rest = gain_form(mean, cov, np.eye(4)[[2]], model.y[:, :1], 0), [0, 1, 3]
    assert_answer(result, (want[0][:, rest], want[1][:, rest][:, :, rest], want[2]), 1e-10)


def test_a_problem_with_more_rows_than_a_gpu_can_hold_in_shared_memory(kernel):
    rng = np.random.default_rng(0)
    H, y = np.float32(rng.normal(size=(2, 30_000, 3))), np.float32(rng.normal(size=(2, 30_000)))
    post, _ = jmmse.posterior(jmmse.Gaussian(np.zeros(3, "f"), np.inf), H, y, noise=1.0, implementation="native")
    assert_allclose(post.mean, (np.linalg.pinv(np.float64(H)) @ y[..., None])[..., 0], atol=1e-6)


@pytest.mark.parametrize("models", [(2, 1), None])
def test_a_batch_larger_than_a_gpu_takes_at_once(kernel, models):
    case = Case(3, 5, batch=(2, 150_000 if ON_GPU else 250), models=models, exact=True)
    inputs = case.inputs()
    assert_answer(solve(case, inputs)[:2], case.answer(inputs), 1e-7)


def test_a_batch_spread_over_all_devices_beside_a_collective(kernel):
    mesh = jax.sharding.Mesh(jax.local_devices(), ["batch"])
    model = narrow(Model.random(0, 21 * mesh.size, 3, 4), np.float32)

    @jax.jit
    def centred(model):
        return model._replace(y=model.y - model.y.mean(0)).posterior(implementation="native")

    result = centred(jax.device_put(model, jax.NamedSharding(mesh, jax.P("batch"))))
    assert_answer(result, narrow(model._replace(y=model.y - model.y.mean(0)), np.float64).answer(), 1e-4)
    assert result[1].status.addressable_shards[0].data.shape == (21,)


def test_a_filter_in_a_scan_and_its_last_state(kernel):
    steps, native = [Model.random(seed, 21, 3, 2) for seed in range(4)], {"implementation": "native"}
    A, Q = np.eye(3) + 0.3 * np.eye(3, k=1), 0.1

    def step(state, model):
        post, info = jmmse.posterior(state, model.H, model.y, noise=jmmse.Diagonal(model.r), **native)
        return post.affine(A, noise=Q, **native), info.log_evidence

    mean, P = steps[0][:2]
    last, evidences = jax.lax.scan(
        step, jmmse.Gaussian(mean, P).expand(21), Model(*map(np.stack, zip(*steps, strict=True)))
    )
    for model, evidence in zip(steps, evidences, strict=True):
        mean, P, want = model._replace(mean=mean, P=P).answer()
        mean, P = mean @ A.T, A @ P @ A.T + Q * np.eye(3)
        assert_allclose(evidence, want, atol=1e-10)
    assert_allclose(last.mean, mean, atol=1e-10)
    assert_allclose(last.marginal([2, 0], **native).cov, P[:, [2, 0]][:, :, [2, 0]], atol=1e-10)
    assert_allclose(last.log_prob(mean, **native), -np.linalg.slogdet(2 * np.pi * P)[1] / 2, atol=1e-10)


def test_a_factor_that_is_updated_in_place_is_kept_for_the_later_paths(kernel):
    """Among ordinary rows, one needs float64, one the careful path, and one fails."""
    rng, size, n = np.random.default_rng(0), 19, 36
    F = np.linalg.cholesky(random_cov(rng, size, n))
    H, y, r = draw(rng, size, 1, n), draw(rng, size, 1), np.ones((size, 1))
    r[[2, 7, 17], 0] = 1e-6, 0, np.nan
    F, H, y, r = narrow((F, H, y, r), np.float32)

    @jax.jit
    def update(F):
        prior = jmmse.Gaussian(np.zeros(n, "f"), jmmse.Factor(F)).expand(size)
        post, info = jmmse.posterior(prior, H, y, noise=jmmse.Diagonal(r), implementation="native")
        return post.mean, post.factor, info.ok

    mean, factor, ok = map(np.asarray, update(F))
    want = gain_form(np.zeros((size, n)), F @ np.float64(F).mT, H, y, np.nan_to_num(r[..., None], nan=1))
    assert np.flatnonzero(~ok).tolist() == [17]
    assert np.isnan(np.diagonal(factor[17])).all()
    assert_allclose(mean[ok], want[0][ok], atol=1e-4)
    assert_allclose((factor @ factor.mT)[ok], want[1][ok], atol=1e-4)


@pytest.mark.parametrize("prior", ["dense", "low rank"])
def test_the_gradient_through_dense_noise_and_a_factor_that_is_not_regular(kernel, prior):
    case = Case(4, 3, "complex128", prior, "dense", batch=(5,), masked=True)
    inputs, units = case.inputs(), np.array([1e-3, 1, 1, 1])
    inputs["prior"] *= units[:, None] * (units if prior == "dense" else 1)

    def loss(inputs):
        post, info = case.posterior(inputs, implementation="native")
        rebuilt = jax.tree.map(lambda a: a, post)  # so that the covariance comes from the factor
        return score(rebuilt.mean, rebuilt.cov, info.log_evidence).sum()

    assert_gradient(case, inputs, jax.jit(jax.grad(loss))(inputs), 1e-5)
