"""The second try of large problems. Nothing in it depends on their size, so small ones test it quickly."""

import jax
import numpy as np
import pytest
import regimes
from numpy.testing import assert_allclose, assert_array_equal
from reference import Model, draw, gain_form, narrow, precise

from jmmse._solver import Form, Problem
from jmmse._solver.factor import Request, Routines, solve_by
from jmmse._solver.plan import HARD_GAIN

WANTED = "mean", "cov", "log_evidence"


@jax.jit
def solve(p):
    return solve_by(HARD_GAIN, p.in_double(), Request(WANTED, Routines(True)), None)


def by_gain(mean, prior, H, y, r, form=Form.DENSE):
    results = solve(Problem(mean[..., None], prior, None, H, y[..., None], r[..., None], None, form, Form.DIAGONAL))
    return (
        results["status"][..., 0, 0] == 0,
        results["mean"][..., 0],
        results["cov"],
        results["log_evidence"][..., 0, 0],
    )


@pytest.mark.parametrize(
    "name",
    [
        "prior variance 1e12, 2 rows",
        "two rows of noise 1e-10",
        "two exact rows",
        "nearly collinear precise rows",
        "flat prior",
        "two flat coordinates, 3 rows",
    ],
)
def test_it_takes_what_the_fast_path_cannot(name):
    model = regimes.problems(name, 16)
    (accepted, *got), (mean, cov, log_evidence) = by_gain(*model), precise(model)
    sd = np.sqrt(np.diagonal(cov, 0, -2, -1))
    assert accepted.all()
    assert_allclose((got[0] - mean) / sd, 0, atol=1e-5)
    assert_allclose((got[1] - cov) / sd[:, None] / sd[..., None], 0, atol=1e-5)
    assert_allclose(got[2], log_evidence, rtol=1e-6)


def test_it_leaves_what_it_would_get_wrong():
    assert not by_gain(*regimes.problems("prior variance 1e12, 8 rows", 16))[0].any()


def test_flat_coordinates_beside_exact_rows_are_taken_if_the_rows_determine_them():
    rng = np.random.default_rng(0)
    H, y, r = draw(rng, 3, 4, 6), draw(rng, 3, 4), np.tile([0, 0, 0.5, 2], (3, 1))
    variances = np.tile([np.inf, 2, np.inf, 1, 1, 3], (3, 1))
    H[1, :, 2], variances[2, 1:] = 0.3 * H[1, :, 0], np.inf
    model = Model(*narrow((draw(rng, 3, 6), np.where(np.eye(6), variances[:, None], 0), H, y, r), np.float32))
    (accepted, *got), want = by_gain(*model), precise(Model(*(a[:1] for a in model)))
    assert accepted.tolist() == [True, False, False]
    for ours, theirs in zip(got, want, strict=True):
        assert_allclose(ours[:1], theirs, atol=1e-10)


def test_pinned_coordinates_are_exact_and_repeated_exact_rows_are_left():
    rng = np.random.default_rng(0)
    H, y, r = draw(rng, 3, 3, 5), draw(rng, 3, 3), np.tile([0, 0, 0.5], (3, 1))
    H[0, 0], H[1, 0] = [0, 4, 0, 0, 0], 0.3 * H[1, 1]
    H[2, 0] = [1, 1, 0, 0, 0]  # which leaves the vague coordinate 1e-15 of its spread
    variances = np.ones((3, 5))
    variances[0, 1] = variances[2, 1] = 1e30
    H[[0, 2], 1:, 1] = 0
    mean, variances, H, y, r = narrow((np.zeros((3, 5)), variances, H, y, r), np.float32)
    accepted, got, cov, _ = by_gain(mean, variances[..., None], H, y, r, Form.DIAGONAL)
    assert accepted.tolist() == [True, False, False]
    assert got[0, 1] == y[0, 0] / 4
    assert_array_equal(cov[0, 1], 0)
    free = np.array([0, 2, 3, 4])
    want = gain_form(np.zeros(4), np.eye(4), H[0, 1:][:, free], y[0, 1:], np.diag(r[0, 1:]))
    assert_allclose(got[0, free], want[0], atol=1e-7)
    assert_allclose(cov[0][np.ix_(free, free)], want[1], atol=1e-7)
