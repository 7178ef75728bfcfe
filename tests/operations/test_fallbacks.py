"""An operation's second route takes the models in slices, and only the slices that need it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, random_cov

import jmmse
from jmmse import Factor, Gaussian, Precision
from jmmse._base import turns

MODELS, SETS, HARD = 7, 2, 3  # the last slice overlaps the one before it


def with_gaps(name, H, matrix, y):
    (m, n), mask = H.shape, y > 0
    prior = Gaussian(jnp.zeros(n, y.dtype), Precision(matrix) if name == "precision" else matrix)
    if name == "condition":
        return jmmse.condition(prior, np.arange(m), y, noise=0.1, mask=mask)[0].mean
    return (jmmse.posterior if name == "precision" else jmmse.leave_one_out)(prior, H, y, noise=1.0, mask=mask)[0].mean


@pytest.mark.slow
@pytest.mark.parametrize("name", ["condition", "precision", "leave_one_out"])
def test_a_mask_each_plans_no_matrix_for_each_problem(name):
    size, m, n = 100_000, 30, 32
    shapes = (jax.ShapeDtypeStruct(shape, "f") for shape in ((m, n), (n, n), (size, m)))
    compiled = jax.jit(with_gaps, static_argnums=0).lower(name, *shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * size * n * n / 4


@pytest.mark.slow
def test_the_flat_branch_of_affine_plans_no_matrix_for_each_gaussian():
    size, n = 50_000, 32

    def predicted(cov, A):
        return Gaussian(jnp.zeros(n, "f"), cov).affine(A).factor

    compiled = jax.jit(predicted).lower(*(jax.ShapeDtypeStruct(s, "f") for s in ((size, n, n), (2, n)))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2.5 * 4 * size * n * n  # a factor and its slack


def flat_coordinate(rng):
    """It enters only the row that is dropped."""
    F, mean, A = draw(rng, MODELS, 1, 3, 3), draw(rng, MODELS, SETS, 3), np.triu(draw(rng, 3, 3))
    flat = np.zeros_like(F)
    flat[HARD, :, 0, 0] = np.inf

    def ours(F, mean):
        mapped = Gaussian(mean, F @ F.mT + flat[(slice(None),) if F.ndim > 2 else (HARD, 0)]).affine(A).marginal([1, 2])
        return mapped.mean, mapped.cov

    def textbook(F, mean):
        return mean @ A[1:].T, jnp.broadcast_to(A[1:] @ F @ F.mT @ A[1:].T, (MODELS, SETS, 2, 2))

    return ours, textbook, F, mean


def singular_joint(rng):
    """In one model the coordinates that are not given repeat each other."""
    F, y = draw(rng, MODELS, 1, 4, 4), draw(rng, MODELS, SETS, 2)
    F[HARD, :, 3] = F[HARD, :, 2]

    def ours(F, y):
        rest, info = jmmse.condition(Gaussian(np.zeros(4), F @ F.mT), [0, 1], y, noise=0.5)
        return rest.mean, rest.cov, info.log_evidence

    def textbook(F, y):
        mean, cov, log_evidence = gain_form(F @ F.mT, np.eye(2, 4), y, 0.5 * np.eye(2))
        return mean[..., 2:], cov[..., 2:, 2:], log_evidence

    return ours, textbook, F, y


def singular_noise(rng):
    N, y, H = draw(rng, MODELS, 1, 3, 3), draw(rng, MODELS, SETS, 3), draw(rng, 3, 2)
    N[HARD, ..., 2] = 0

    def ours(N, y):
        post, info = jmmse.posterior(Gaussian(np.zeros(2), 1.0), H, y, noise=Factor(N))
        return post.mean, post.cov, info.log_evidence

    return ours, lambda N, y: gain_form(np.eye(2), H, y, N @ N.mT), N, y


def gain_form(P, H, y, R):
    S = H @ P @ H.T + R
    K = jnp.linalg.solve(S, H @ P + 0 * S[..., :1]).mT
    cov = jnp.broadcast_to(P - K @ H @ P, y.shape[:-1] + P.shape[-2:])
    return (K @ y[..., None])[..., 0], cov, jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, S)


@pytest.fixture
def thin_slices(monkeypatch):
    monkeypatch.setattr(turns, "CPU_TURN_BYTES", 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.usefixtures("thin_slices")
@pytest.mark.parametrize("mapped", [False, True], ids=["broadcast", "vmap"])
@pytest.mark.parametrize("case", [flat_coordinate, singular_joint, singular_noise])
def test_values_and_gradients_in_slices(case, mapped):
    ours, textbook, *args = case(np.random.default_rng(0))
    if mapped:
        ours = jax.vmap(lambda model, y, one=ours: jax.vmap(one, (None, 0))(model[0], y))

    def with_gradient(function):
        def loss(scale, *args):  # one input that all the slices share
            results = function(scale * args[0], args[1])
            return sum(jnp.sin(a).sum() for a in results), results

        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(1.0, *args)

    chex.assert_trees_all_close(with_gradient(ours), with_gradient(textbook), atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("thin_slices")
def test_only_the_flagged_problems_of_a_density_change_route():
    rng = np.random.default_rng(0)
    cov, x = random_cov(rng, MODELS, 2), draw(rng, MODELS, 2)
    log_prob = jax.jit(lambda cov, x: Gaussian(np.zeros(2), cov).log_prob(x))
    before = np.asarray(log_prob(cov, x))
    cov[HARD], x[HARD] = np.diag([4.0, 0]), [1, 0]
    after = np.asarray(log_prob(cov, x))
    assert_array_equal(np.delete(after, HARD), np.delete(before, HARD))
    assert_allclose(after[HARD], jax.scipy.stats.norm.logpdf(1, 0, 2))


@pytest.mark.slow
@pytest.mark.usefixtures("thin_slices")
def test_the_data_of_one_model_go_in_slices_too():
    x = draw(np.random.default_rng(0), 23, 1) * [1, 0]

    def loss(variance, x):
        return (Gaussian(np.zeros(2), variance * np.diag([1.0, 0])).log_prob(x) * np.arange(23)).sum()

    def textbook(variance, x):
        return (jax.scipy.stats.norm.logpdf(x[:, 0], 0, variance**0.5) * np.arange(23)).sum()

    chex.assert_trees_all_close(*(jax.jit(jax.value_and_grad(f))(4.0, x) for f in (loss, textbook)))


def test_a_model_stays_shared_under_vmap():
    rng = np.random.default_rng(0)
    joint, N = Gaussian(np.zeros(3), random_cov(rng, 3)), Factor(draw(rng, 2, 2))

    def factors(y):
        results = jmmse.condition(joint, [0, 1], y), jmmse.posterior(joint, np.eye(2, 3), y, noise=N)
        return [post._cov.factor for post, _ in results]

    shapes = jax.eval_shape(jax.vmap(factors, out_axes=None), np.zeros((5, 2)))
    assert [a.shape for a in shapes] == [(1, 1), (3, 3)]
