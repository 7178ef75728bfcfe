"""Stored values open whole, and a new pickle names nothing that may move."""

import copy
import io
import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import gain_form
from stored.write_pickles import ATTRIBUTES, WIDE, H, P, R, Y, attributes

import jmmse
from jmmse._base import Pytree
from jmmse._covariance import Dense

VERSIONS = [pickle.loads((Path(__file__).parent / f"stored/version_{k}.pickle").read_bytes()) for k in range(2)]
STORED = VERSIONS[0]


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("jmmse") or (module == "jmmse" and name in jmmse.__all__), f"{module}.{name}"
        return super().find_class(module, name)


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(False):
        yield


def test_the_file_holds_every_public_class():
    classes = {name for name in jmmse.__all__ if isinstance(getattr(jmmse, name), type)}
    assert {type(value).__name__ for value, _ in VERSIONS[-1].values()} == set(ATTRIBUTES) <= classes


@pytest.mark.parametrize("version, name", [(k, name) for k, stored in enumerate(VERSIONS) for name in stored])
def test_an_earlier_pickle_opens_and_is_stored_again_by_public_names(version, name):
    value, expected = VERSIONS[version][name]
    again = PublicOnly(io.BytesIO(pickle.dumps(value))).load()
    assert type(again) is type(value) is getattr(jmmse, type(value).__name__)
    if isinstance(value, Pytree):
        assert jax.tree.structure(again) == jax.tree.structure(value)
        assert list(map(jax.typeof, jax.tree.leaves(again))) == list(map(jax.typeof, jax.tree.leaves(value)))
    for attribute, found in attributes(again).items():
        if found.dtype.kind in "fc":
            assert_allclose(found, expected[attribute], rtol=1e-5, atol=1e-5, err_msg=attribute)
        else:
            assert_array_equal(found, expected[attribute], err_msg=attribute)


@pytest.mark.parametrize("stored", VERSIONS)
def test_an_earlier_posterior_is_the_next_prior(stored):
    post, _ = jmmse.posterior(stored["posterior"][0], H, Y, noise=0.5, check=False)
    mean, cov, _ = gain_form(np.array([1.0, -1]), P, H, Y[0], 0.25 * np.eye(3))
    chex.assert_trees_all_close((post.mean[0], post.cov[0]), (mean, cov), atol=1e-5)


def test_the_estimators_of_version_0_estimate_and_check_as_they_did():
    est, unchecked, wide = (STORED[f"{kind}estimator"][0] for kind in ("", "unchecked ", "wide "))
    rows = [0, 2]
    mean = gain_form(np.array([1.0, -1]), P, H[rows], Y[0, rows], R[rows][:, rows])[0]
    assert_allclose(est([1.0, np.nan, 5.0]), mean, atol=1e-5)
    assert_allclose(wide(Y[0]), gain_form(np.zeros(40), 2 * np.eye(40), WIDE, Y[0], 0.5 * np.eye(3))[0], atol=1e-5)
    assert np.isnan(unchecked(Y[1])).all()
    with pytest.raises(jmmse.EstimationError, match="INVALID_Y"):
        est(Y[1])


def test_a_private_class_migrates_by_its_own_version(monkeypatch):
    stored = pickle.dumps(jmmse.Gaussian([0.0, 0.0], P))
    version = Dense._version
    monkeypatch.setattr(Dense, "_version", version + 1)
    monkeypatch.setattr(
        Dense, "_from_stored", lambda _, fields, old: {"matrix": fields["matrix"] * (2 + version - old)}
    )
    assert_allclose(pickle.loads(stored).cov, 2 * P)
    from_the_future = pickle.dumps(jmmse.Gaussian([0.0, 0.0], P))
    monkeypatch.undo()
    with pytest.raises(pickle.UnpicklingError, match="later jmmse"):
        pickle.loads(from_the_future)


def test_a_copy_can_be_made_inside_jit():
    prior = jmmse.Gaussian([1.0, -1.0], P)
    chex.assert_trees_all_equal(jax.jit(lambda g: copy.deepcopy(copy.copy(g)))(prior), prior)
