"""A Gaussian as a value: its forms, maps, marginals, draws, density and indexing."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from reference import dagger, draw, random_cov
from scipy import stats

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Isotropic

RNG = np.random.default_rng(0)
MEAN, P, F, V = draw(RNG, 4, 3), random_cov(RNG, 4, 3), draw(RNG, 4, 3, 2), RNG.uniform(0.5, 2, (4, 3))
FORMS = {
    "isotropic": (lambda: Gaussian(MEAN, Isotropic(V[:, 0])), V[:, :1, None] * np.eye(3)),
    "diagonal": (lambda: Gaussian(MEAN, Diagonal(V)), V[..., None] * np.eye(3)),
    "dense": (lambda: Gaussian(MEAN, P), P),
    "factor": (lambda: Gaussian(MEAN, Factor(F)), F @ F.mT),
    "posterior": (lambda: Gaussian(MEAN, P).expand(4), P),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_mapped_marginalised_and_serves_as_noise(form):
    make, cov = FORMS[form]
    g, A, b = make(), draw(RNG, 3, 3), draw(RNG, 3)
    mapped, picked = jax.jit(lambda g: (g.affine(A, b, noise=g._cov), g.marginal([-1, 0])))(g)
    assert_allclose(mapped.mean, MEAN @ A.T + b)
    assert_allclose(mapped.cov, A @ cov @ A.T + cov)
    assert_array_equal(picked.mean, MEAN[:, [2, 0]])
    assert_allclose(picked.cov, cov[:, [2, 0]][..., [2, 0]])
    chex.assert_trees_all_equal_shapes_and_dtypes(mapped, jax.eval_shape(lambda: g.expand(4)))


def test_a_complex_gaussian_is_circular():
    mean, C, A, x = (draw(RNG, *shape, complex_=True) for shape in [(2,), (2, 2), (1, 2), (2,)])
    C = C @ dagger(C)

    @jax.jit
    def run(g):
        return g.affine(A).cov, g.log_prob(x), g.sample(jax.random.key(0), 100_000) - mean, g.interval(0.8)

    cov, density, draws, (low, high) = run(Gaussian(mean, C))
    assert_allclose(cov, A @ C @ dagger(A), atol=1e-12)
    distance = np.vdot(x - mean, np.linalg.solve(C, x - mean)).real
    assert_allclose(density, -distance - np.linalg.slogdet(np.pi * C)[1])
    assert_allclose([draws.T @ draws.conj() / 1e5, draws.T @ draws / 1e5], [C, 0 * C], atol=0.02 * abs(C).max())
    for part in (np.real, np.imag):
        assert_allclose(((part(low - mean) < part(draws)) & (part(draws) < part(high - mean))).mean(0), 0.8, atol=0.01)


def test_a_map_keeps_the_digits_that_its_covariance_matrix_would_lose():
    A = np.float32([[1, 1], [0, 1]])

    @jax.jit
    def there_and_back(v):
        return Gaussian(jnp.zeros(2, "float32"), Diagonal(v)).affine(A).affine(np.linalg.inv(A)).var

    assert_allclose(there_and_back(np.float32([1, 1e12])), [1, 1e12], rtol=1e-5)


@pytest.mark.slow
def test_a_map_has_its_derivatives_at_zero_variances_and_beside_a_failure():
    def loss(predict, A, p, q):
        mean, cov = predict(A, p, q)
        return (mean[:2] ** 2).sum() + jnp.sin(cov[:2] + 1).sum()

    means = np.array([[1.0, 2], [3, 4], [np.nan, 0]])

    def ours(A, p, q):
        g = Gaussian(means, Diagonal(p)).affine(A, noise=Diagonal(q)).affine(A)
        return g.mean, g.cov

    def plain(A, p, q):
        return means[:2] @ (A @ A).T, A @ (A @ (p[..., None] * A.T) + jnp.diag(q)) @ A.T

    args = np.array([[1, 0.5], [0.2, 1]]), np.array([[0.0, 0], [1, 0], [1, 1]]), np.array([0, 0.3])
    got, want = (jax.jit(jax.grad(lambda args, f=f: loss(f, *args)))(args) for f in (ours, plain))
    chex.assert_trees_all_close(got, want, atol=1e-10)


def test_flat_coordinates_stay_flat():
    g = Gaussian([1.0, 2.0, 3.0], Diagonal([np.inf, np.inf, 4.0]))
    A = np.array([[[1, 0, 1], [0, 0, 2]], [[1, 1e3, 0], [0, 1, 1]], [[1, 1, 0], [2, 2, 1]], [[0, 0, 1], [0, 0, 2.0]]])
    one, both, slanted, neither = np.asarray(g.affine(A, noise=1.0).cov)
    assert_allclose([one, both, neither], [np.diag([np.inf, 17]), np.diag([np.inf, np.inf]), [[5, 8], [8, 17]]])
    assert np.isinf(np.diag(slanted)).all()
    assert_allclose(g.affine(A, noise=1.0).affine([[2.0, -1]]).var[:, 0], [np.inf, np.inf, 9, 5])
    assert_allclose(g.affine(A, noise=Diagonal([1.0, np.inf])).cov[3], np.diag([5, np.inf]))
    for same in (g, g.expand(())):
        assert_allclose(same.marginal([2, 0]).cov, np.diag([4, np.inf]))
        assert_allclose(same.log_prob([9.0, -9.0, 5.0]), stats.norm(3, 2).logpdf(5))
        assert_array_equal(np.isnan(same.sample(jax.random.key(0))), [True, True, False])
    assert_array_equal(np.array(g.interval(0.5))[:, 0], [-np.inf, np.inf])


@pytest.mark.parametrize("form", ["diagonal", "dense", "factor"])
def test_draws_have_the_mean_and_covariance(form):
    make, cov = FORMS[form]
    draws = np.asarray(make().sample(jax.random.key(1), 50_000)) - MEAN
    assert_allclose(draws.mean(0), 0, atol=0.04)
    assert_allclose(np.einsum("sbi,sbj->bij", draws, draws) / 50_000, cov, atol=0.03 * cov.max())


@pytest.mark.slow
def test_draws_from_a_singular_covariance_have_a_derivative():
    def one_draw(scale):
        return Gaussian(np.zeros(2), scale * np.array([[1.0, 2], [2, 4]])).sample(jax.random.key(0))

    x, slope = jax.jit(lambda: jax.jvp(one_draw, (4.0,), (1.0,)))()
    assert x[0] != 0
    assert_allclose([x[1], *slope], [2 * x[0], *(x / 8)])


@pytest.mark.parametrize("form", ["isotropic", "dense"])
def test_the_density(form):
    make, cov = FORMS[form]
    x = draw(RNG, 5, 1, 3)
    want = [stats.multivariate_normal(mean, C).logpdf(x[:, 0]) for mean, C in zip(MEAN, cov, strict=True)]
    assert_allclose(make().log_prob(x).T, want)


@pytest.mark.parametrize("cov", [Diagonal([4.0, 0.0]), np.diag([4.0, 0.0])], ids=["diagonal", "dense"])
def test_a_singular_density_rules_out_what_is_off_its_support(cov):
    got = Gaussian([0.0, 1.0], cov).log_prob([[1.0, 1.0], [1.0, 1.5], [np.nan, 1.0]])
    assert_allclose(got, [stats.norm(0, 2).logpdf(1), -np.inf, np.nan])


def test_a_known_coordinate_does_not_poison_the_gradient_of_std():
    assert_allclose(jax.grad(lambda s: Gaussian([0.0, 0.0], Diagonal(s * jnp.array([0, 4]))).std.sum())(1.0), 1)


@pytest.mark.slow
@given(st.sampled_from([1, -2, (1, 2), (..., 0), (None, slice(1, None)), [1, 0], ([0, 1], [2, 0]), []]))
def test_indexing_follows_numpy(index):
    mean, v = np.arange(12.0).reshape(2, 3, 2), np.arange(1.0, 4)
    g = Gaussian(mean, Isotropic(v))[index]
    assert_array_equal(g.mean[..., 0], mean[..., 0][index])
    assert_array_equal(g.mmse, np.broadcast_to(2 * v, (2, 3))[index])


def test_traced_indices_work_and_bad_ones_give_nan():
    pick = jax.jit(lambda index: Gaussian(MEAN, P).marginal(index).mean)
    assert_array_equal(pick(np.array([-1, 1])), MEAN[:, [2, 1]])
    assert np.isnan([pick(np.array([-1, 2])), pick(np.array([0, 3]))]).all()


def test_the_repr_is_short_and_never_fails():
    g = Gaussian(np.zeros((1000, 50)), 4.0)
    assert repr(g).startswith("Gaussian(batch_shape=(1000,),") and "std=[[2., 2., ..." in repr(g)
    assert len(repr(g)) < 500
    assert repr(jax.tree.map(lambda _: 0, g)) == "Gaussian(0, 0)"
    seen = []
    jax.eval_shape(lambda g: seen.append(repr(g)), g)
    assert "mean=float64[1000,50]" in seen[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g[4], IndexError, "batch axes.*out of bounds"),
        (lambda g: g[0, 1], IndexError, "use marginal"),
        (lambda g: g.affine(np.ones(3)), ValueError, r"A\[None\]"),
        (lambda g: g.affine(np.ones((2, 3)), np.ones(3)), ValueError, "b must have shape"),
        (lambda g: g.affine(np.ones((2, 3)), noise=np.eye(3)), ValueError, "noise must be.*A has 2 rows"),
        (lambda g: g.affine(np.ones((5, 2, 3))), ValueError, r"A has \(5,\)"),
        (lambda g: g.marginal([0, -3]), ValueError, "coordinate 0 is repeated"),
        (lambda g: g.marginal([3]), ValueError, "out of range"),
        (lambda g: g.marginal([]), ValueError, "at least one"),
        (lambda g: g.marginal([True, False, True]), TypeError, "flatnonzero"),
        (lambda g: g.log_prob(np.ones(2)), ValueError, "x must have shape"),
        (lambda g: g.interval(95), ValueError, "between 0 and 1"),
        (lambda g: jmmse.Gaussian(g.mean, np.ones(3)), ValueError, "Diagonal"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(Gaussian(MEAN, P))


def test_a_gaussian_is_one_distribution_whatever_is_done_to_its_leaves():
    start = Gaussian([0.0, 1.0], 1.0).expand(())
    g = jax.tree.map(lambda a: a + draw(np.random.default_rng(1), *a.shape) - 1.5, start)
    cov, factor = np.asarray(g.cov), np.asarray(g.factor)
    assert (np.diag(factor) > 0).all() and factor[0, 1] == 0
    assert_allclose([factor @ factor.T, g.affine(np.eye(2)).cov], [cov, cov], atol=1e-12)
    assert_allclose(np.cov(np.asarray(g.sample(jax.random.key(0), 100_000)).T), cov, atol=0.02 * cov.max())
    assert_allclose(g.log_prob([1.0, 2.0]), stats.multivariate_normal(g.mean, cov).logpdf([1, 2]))


@pytest.mark.parametrize("cov", [[[1.0, 2.0], [2.0, 1.0]], Diagonal([-1.0, 1.0])], ids=["dense", "diagonal"])
def test_what_is_no_covariance_has_no_spread(cov):
    g = Gaussian([0.0, 0.0], cov)
    assert np.isnan([*g.std, g.mmse, *g.interval(0.9)[0], g.cov[1, 1]]).all()
    assert np.isnan(g.marginal([1]).var)


@pytest.mark.slow
def test_a_prediction_at_many_points_is_the_same_distribution():
    A, b, q, x = draw(RNG, 7, 3), draw(RNG, 7), RNG.uniform(0.5, 2, 7), draw(RNG, 7)
    g = Gaussian(MEAN, P).affine(A, b, noise=Diagonal(q))
    mean, cov = MEAN @ A.T + b, A @ P @ A.T + np.diag(q)
    assert_allclose([g.cov, g.factor @ g.factor.mT, g.expand(4).cov, g.affine(np.eye(7)).cov], [cov] * 4, atol=1e-12)
    assert_allclose(g.var, np.diagonal(cov, 0, 1, 2))
    assert_allclose(g[2].marginal([5, 0]).cov, cov[2][[5, 0]][:, [5, 0]])
    assert_allclose(g.log_prob(x), [stats.multivariate_normal(*each).logpdf(x) for each in zip(mean, cov, strict=True)])
    draws = np.asarray(g.sample(jax.random.key(0), 50_000)) - mean
    assert_allclose(np.einsum("sbi,sbj->bij", draws, draws) / 50_000, cov, atol=0.03 * cov.max())
    rest, _ = jmmse.condition(g, range(6), x[:6])
    assert_allclose(rest.var[:, 0], 1 / np.linalg.inv(cov)[:, 6, 6])


@pytest.mark.slow
def test_a_prediction_at_a_million_points_takes_memory_linear_in_them_and_has_its_gradient():
    def loss(v, A):
        g = Gaussian(np.zeros(3), Diagonal(v)).affine(A, noise=0.5)
        return g.std.sum() + g.log_prob(A[:, 0]) + g.sample(jax.random.key(0)).sum()

    big = jax.jit(jax.grad(loss)).lower(np.ones(3), jax.ShapeDtypeStruct((10**6, 3), float)).compile()
    assert big.memory_analysis().temp_size_in_bytes < 1000 * 10**6
    v, A = np.array([0.0, 1.0, 2.0]), draw(RNG, 20, 3)
    got = jax.grad(lambda v: Gaussian(np.zeros(3), Diagonal(v)).affine(A, noise=0.5).var.sum())(v)
    assert_allclose(got, (A**2).sum(0))


def test_every_point_that_a_flat_coordinate_enters_has_infinite_variance():
    g = Gaussian([0.0, 0.0], Diagonal([np.inf, 4.0])).affine([[1.0, 1], [2, 1], [0, 1]], noise=1.0)
    assert_array_equal(g.var, [np.inf, np.inf, 5])


@pytest.mark.parametrize("correlation", [0.5, 1 - 1e-3, 1 - 1e-5])
def test_log_prob_keeps_its_digits_as_a_factor_nears_singularity(correlation):
    F = np.float32([[1e-3, 0], [1e3 * correlation, 1e3 * (1 - correlation**2) ** 0.5]])
    x = np.float32(F @ [30, 1.5])
    want = -(np.linalg.solve(np.float64(F), x) ** 2).sum() / 2 - np.log(2 * np.pi * np.float64(F).diagonal().prod())
    assert_allclose(jmmse.Gaussian(np.zeros(2, "f"), jmmse.Factor(F)).expand(()).log_prob(x), want, rtol=2e-5)


def test_a_combination_that_the_data_pin_down_is_right_to_a_few_roundings_of_its_terms():
    rng = np.random.default_rng(0)
    h, r = np.float32(draw(rng, 500, 1, 3)), np.float32(np.logspace(-20, 0, 500))
    post, _ = jmmse.posterior(Gaussian(np.zeros(3, "f"), np.float32(1)), h, np.zeros(1, "f"), noise=Isotropic(r))
    sd = (1 / (np.float64(h) ** 2).sum(-1) + 1 / np.float64(r)[:, None]) ** -0.5
    assert_array_less(abs(post.affine(h).std - sd), 8 * 2.0**-24 * (abs(h[:, 0]) * post.std).sum(-1, keepdims=True))
