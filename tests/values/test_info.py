"""Goodness of fit, from every operation that returns an Info."""

import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import Model, dagger, draw, slope
from scipy import special, stats

import jmmse
from jmmse import Diagonal, Gaussian, Info, Mixture


def misfit(e, S):
    return (dagger(e[..., None]) @ np.linalg.solve(S, e[..., None]))[..., 0, 0].real


@pytest.mark.parametrize("complex_", [False, True])
def test_chi2_is_the_squared_whitened_innovation(complex_):
    mean, P, H, y, r = model = Model.random(0, 4, 2, 5, complex_)
    info, parts = model.posterior()[1], 1 + complex_
    chi2 = misfit(y - (H @ mean[..., None])[..., 0], H @ P @ dagger(H) + r[..., None] * np.eye(5))
    assert_allclose([info.chi2, info.residual_dof], [chi2, [5] * 4])
    for same in info, pickle.loads(pickle.dumps(info)), jax.jit(lambda info: info)(info):
        assert_allclose(same.p_value, stats.chi2.sf(parts * chi2, parts * 5))


def test_flat_directions_and_gaps_take_degrees_of_freedom_and_a_failure_has_none():
    H, y = np.vander(np.arange(5.0), 2), draw(np.random.default_rng(0), 3, 5)
    mask = np.arange(5) < np.array([[4], [2], [1]])
    _, info = jmmse.posterior(Gaussian(np.zeros(2), np.inf), H, y, noise=2.0, mask=mask, check=False)
    chi2 = np.linalg.lstsq(H[:4], y[0, :4])[1][0] / 2
    assert_array_equal(info.residual_dof, [2, 0, np.nan])
    assert_allclose([info.chi2, info.p_value], [[chi2, 0, np.nan], [np.exp(-chi2 / 2), 1, np.nan]], atol=1e-14)


def test_p_values_are_accurate_in_float32_and_have_a_derivative():
    dof = np.float32([1, 2, 7, 300, 1e5])[:, None] + np.zeros(4, "float32")
    chi2 = stats.chi2.isf([0.99, 0.3, 1e-3, 1e-20], dof).astype("float32")
    with jax.enable_x64(False):
        found, change = jax.jvp(lambda chi2: Info(chi2, 0 * dof, chi2, dof).p_value, (chi2,), (chi2,))
    assert_allclose(found, stats.chi2.sf(chi2.astype(float), dof), rtol=1e-6)
    assert_allclose(change, slope(lambda t: stats.chi2.sf(chi2.astype(float) * (1 + t), dof)), rtol=1e-4)


def test_condition_measures_the_given_values():
    mean, P, *_ = Model.random(1, 4, 3, 1)
    values = draw(np.random.default_rng(0), 4, 2)
    for cov in P, jmmse.Factor(np.linalg.cholesky(P)):
        info = jmmse.condition(Gaussian(mean, cov), [0, 1], values)[1]
        assert_allclose([info.chi2, info.residual_dof], [misfit(values - mean[:, :2], P[:, :2, :2]), [2] * 4])


@pytest.mark.parametrize("variance", [0.0, 0.5])
def test_a_mixture_averages_over_its_components(variance):
    means, y, r = np.array([[-1.0], [2.0], [9.0]]), np.array([[0.3, 0.8], [np.nan, 0]]), np.array([1.0, 2.0])
    prior = Mixture([0.0, 1.0, -np.inf], Gaussian(means, variance))
    info = jmmse.posterior(prior, np.ones((2, 1)), y, noise=Diagonal(r), check=False)[1]
    chi2 = misfit(y[0] - means[:2], variance + np.diag(r))
    assert_allclose(info.chi2, [special.softmax([0, 1] - chi2 / 2) @ chi2, np.nan])
    assert_array_equal(info.residual_dof, [2, np.nan])


def test_fit_reports_the_fit_of_what_it_learned():
    H, y = np.ones((3, 1)), 100 * np.array([[0.0, 2, 1], [4, 6, 5], [1, 1, 3], [9, 7, 7]])
    fitted = jmmse.fit(H, y)
    chex.assert_trees_all_close(fitted.info, jmmse.posterior(fitted.prior, H, y, noise=fitted.noise)[1])


def test_an_info_that_was_stored_without_chi2_has_nan():
    info = pickle.loads((Path(__file__).parents[1] / "base/stored/version_0.pickle").read_bytes())["info"][0]
    assert_array_equal([info.chi2, info.residual_dof, info.p_value], np.full((3, 2), np.nan))
