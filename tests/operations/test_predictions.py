"""Within a trace, what is read of a posterior's `affine` or `marginal` costs no more than it needs to."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, gain_form, narrow

import jmmse
from jmmse import Diagonal, Gaussian

M, K = 4, 3
WIDE, NARROW = 90, 3


def arguments(n, scale=1.0):
    rng = np.random.default_rng(0)
    H, A = (draw(rng, 5, rows, n) / n**0.5 for rows in (M, K))
    A[1, 0] = H[1, 0]  # under a vague prior, this row keeps none of its digits in the gain form
    return narrow(dict(H=H, y=draw(rng, 5, M), A=A, scale=np.array(scale), noise=np.array([0.1, 0.0, 2.0])), np.float32)


def fitted(args):
    return jmmse.posterior(
        Gaussian(jnp.ones(args["H"].shape[-1], "f"), args["scale"]), args["H"], args["y"], noise=0.5
    )[0]


def ours(args):
    predicted = fitted(args).affine(args["A"], jnp.ones(K, "f"), Diagonal(args["noise"]))
    return predicted.mean, predicted.var, predicted.cov, predicted.log_prob(args["y"][:, :K])


def textbook(args):
    args, n = narrow(args, np.float64), args["H"].shape[-1]
    mean, cov, _ = gain_form(np.ones(n), args["scale"] * np.eye(n), args["H"], args["y"], 0.5 * np.eye(M), jnp)
    if n < M:  # beside a vague prior the gain form keeps only three digits of it
        cov = np.linalg.inv(np.eye(n) / args["scale"] + args["H"].mT @ args["H"] / 0.5)
    mean, cov = (args["A"] @ mean[..., None])[..., 0] + 1, args["A"] @ cov @ args["A"].mT + jnp.diag(args["noise"])
    return (
        mean,
        jnp.diagonal(cov, 0, 1, 2),
        cov,
        jax.scipy.stats.multivariate_normal.logpdf(args["y"][:, :K], mean, cov),
    )


@pytest.mark.parametrize("n", [NARROW, WIDE])
def test_a_prediction(n):
    compiled = jax.jit(ours)
    for scale in 1.0, 1e6:
        found, expected = list(compiled(arguments(n, scale))), list(textbook(arguments(n, scale)))
        sds = np.sqrt(expected[1][:, None] * expected[1][..., None])
        chex.assert_trees_all_close(found.pop(2) / sds, expected.pop(2) / sds, atol=2e-4)
        chex.assert_trees_all_close(found, expected, rtol=2e-3, atol=1e-3)


@pytest.mark.slow
def test_the_gradient_of_many_wide_predictions_of_which_one_is_hard_and_one_fails():
    def gradient(predict, args):
        return jax.jit(jax.grad(lambda args: sum(jnp.sin(a[1:]).sum() for a in predict(args)[::3])))(args)

    args = {name: np.concatenate([a] * 60) if a.ndim > 1 else a for name, a in arguments(WIDE).items()}
    args["H"][1] *= 300
    want = jax.device_get(gradient(textbook, args))
    args["H"][0, 0, 0] = np.nan
    chex.assert_trees_all_close(gradient(ours, args), want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("n", [NARROW, WIDE])
def test_a_marginal(n):
    def read(args):
        marginal = fitted(args).marginal([2, 0])
        return marginal.mean, marginal.std, marginal.cov, marginal.factor

    chex.assert_trees_all_close(jax.jit(read)(arguments(n)), read(arguments(n)), rtol=1e-4, atol=1e-5)


def test_invalid_input_gives_nan_and_a_flat_noise_gives_inf():
    def read(args):
        predicted = fitted(args).affine(args["A"], noise=Diagonal(args["noise"]))
        return predicted.mean, predicted.var, predicted.cov

    compiled, args = jax.jit(read), arguments(NARROW)
    args["A"][2, 1, 0], args["y"][3, 0] = np.nan, np.nan
    for noise in [1, np.inf, 1], [1, -1, 1]:
        args["noise"] = np.float32(noise)
        eager = jmmse.posterior(Gaussian(np.ones(NARROW, "f"), 1.0), args["H"], args["y"], noise=0.5, check=False)[0]
        want = eager.affine(args["A"], noise=Diagonal(args["noise"]))
        for got, expected in zip(compiled(args), (want.mean, want.var, want.cov), strict=True):
            assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_many_wide_predictions_plan_no_square_matrix_for_each():
    def variances(H, A):
        return fitted(dict(H=H, y=H[..., 0], scale=1.0)).affine(A).var

    H, A = (jax.ShapeDtypeStruct((2000, rows, 400), "f") for rows in (M, K))
    assert jax.jit(variances).lower(H, A).compile().memory_analysis().temp_size_in_bytes < 2000 * 400 * 400 // 2
