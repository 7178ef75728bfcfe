"""The kernel's matrix products and their reverse mode, against NumPy, on sizes at the edges of vectors and tiles."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmmse._base import Target
from jmmse._solver.factor import Residuals
from jmmse._solver.native import KernelRoutines


def routines(kernel, rank):
    if "cuda" in kernel:
        pytest.skip("the routines are a CPU's")
    return KernelRoutines(Target("cpu", 1, (1,) * rank, False))


def pulled_back(function, args, bar):
    def run(*args):
        value, pull_back = jax.vjp(function, *args)
        return value, *pull_back(bar)

    assert "jmmse_call" in str(jax.make_jaxpr(run)(*args))
    return jax.jit(run)(*args)


@pytest.mark.parametrize("k, inner, m, real", [(2, 3, 2, np.float32), (13, 70, 33, np.float32), (9, 5, 17, np.float64)])
def test_products_of_each_problems_own_matrices(kernel, k, inner, m, real):
    rng, product = np.random.default_rng(0), routines(kernel, 2).matmul
    a, b, bar, square = (rng.normal(size=(3, 50, *s)).astype(real) for s in ((k, inner), (inner, m), (k, m), (k, k)))
    cases = [
        (product, (a, b), bar, (a @ b, bar @ b.mT, a.mT @ bar)),
        (lambda a, b: product(a, b, adjoint_b=True), (a, b.mT), bar, (a @ b, bar @ b.mT, bar.mT @ a)),
        (lambda a: product(a, a, adjoint_b=True), (a,), square, (a @ a.mT, (square + square.mT) @ a)),
    ]
    for *call, expected in cases:
        for found, right in zip(pulled_back(*call), expected, strict=True):
            assert_allclose(found, right, atol=1000 * np.finfo(real).eps)


@pytest.mark.parametrize("count, k, m", [(3, 1, 1), (9001, 5, 41)])
@pytest.mark.parametrize("may_cancel_late", [False, True])
def test_a_sum_over_the_batch_leaves_out_the_problems_that_do_not_count(kernel, count, k, m, may_cancel_late):
    rng, on_data = np.random.default_rng(1), routines(kernel, 1).on_data
    matrix, H, y, theta, bar = (rng.normal(size=s) for s in ((1, k, m), (1, m, 2), *((count, r, 1) for r in (m, 2, k))))
    counts = np.arange(count)[:, None, None] % 3 != 1
    residuals = Residuals(np.where(counts, y, np.nan), H, theta * counts, counts, np.bool_(may_cancel_late))
    _, matrix_bar = pulled_back(lambda matrix: on_data(matrix, residuals), (matrix,), bar)
    assert_allclose(matrix_bar[0], (counts * bar * (y - H @ theta).mT).sum(0), atol=1e-10)
    for found, right in zip(
        pulled_back(on_data, (matrix, y), bar), (matrix @ y, (bar * y.mT).sum(0)[None], matrix.mT @ bar), strict=True
    ):
        assert_allclose(found, right, atol=1e-10)
