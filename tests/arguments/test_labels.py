"""Axes that are paired must have the same labels, and no others are compared."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Isotropic, Mixture

X = pd.DataFrame({"level": 1.0, "slope": [0.0, 1, 3, 4, 7]}, list("vwxyz"))
Y = pd.DataFrame([[2.0, 3, 3, 5, 6], [1, 0, 4, 4, 9]], ["Oslo", "Lima"], X.index)
FITS = np.linalg.lstsq(X, Y.T)[0].T
FLAT = Gaussian(np.zeros(2), np.inf)
MEAN = pd.Series([0.0, 1.0], X.columns)
COV = X.T @ X
SWAPPED = X[["slope", "level"]]


def line(H=X, y=Y, prior=FLAT, noise=1.0, **options):
    return jmmse.posterior(prior, H, y, noise=noise, **options)[0]


def estimator():
    return jmmse.estimator(FLAT, X, noise=1.0)


def points():
    return Mixture(np.zeros(2), Gaussian(pd.DataFrame(np.eye(2), ["up", "down"], X.columns), 0.0))


MISMATCHES = {
    "shifted rows": (lambda: line(X[:-1], Y.iloc[:, 1:]), "H and y have different labels for the observations.*'v'"),
    "shifted default rows": (
        lambda: line(X.reset_index(drop=True)[:-1], Y.loc["Oslo"].reset_index(drop=True)[1:]),
        "at position 0, 0 and 1",
    ),
    "mask": (lambda: line(mask=Y[::-1] > 0), "y and mask have the same labels in different orders for the problems"),
    "variances": (lambda: line(noise=Diagonal(X.level[::-1])), "H and noise .* observations"),
    "a variance each": (lambda: line(noise=Isotropic(Y.v[::-1])), "y and noise .* problems"),
    "a factor": (lambda: line(noise=Factor(X[::-1])), "H and noise .* observations"),
    "a matrix": (lambda: line(noise=(X @ X.T).iloc[::-1, ::-1]), "H and noise"),
    "half a matrix": (lambda: Gaussian(np.zeros(2), COV[::-1]), "The rows and the columns of cov"),
    "mean and variances": (lambda: Gaussian(MEAN, Diagonal(MEAN[::-1])), "mean and cov"),
    "prior": (lambda: line(SWAPPED, prior=Gaussian(MEAN, 1.0)), "prior and H .* coordinates"),
    "prior's covariance": (lambda: line(SWAPPED, prior=Gaussian(np.zeros(2), COV).expand(2)), "prior and H"),
    "the next update": (lambda: line(y=Y[::-1], prior=line()), "prior and y .* problems"),
    "a list": (lambda: line(y=[Y.iloc[0], Y.iloc[1, ::-1]]), r"H and y\[1\]"),
    "xarray": (lambda: line(y=xr.DataArray(Y)[:, ::-1]), "H and y"),
    "affine": (lambda: line().affine(SWAPPED), "The Gaussian and A"),
    "polars": (lambda: line(pl.DataFrame(X.to_dict("list"))).affine(SWAPPED), "The Gaussian and A"),
    "one of a batch": (lambda: line()[0].affine(SWAPPED), "The Gaussian and A"),
    "a pickle": (lambda: pickle.loads(pickle.dumps(line())).affine(SWAPPED), "The Gaussian and A"),
    "an offset": (lambda: FLAT.affine(X, X.level[::-1]), "A and b"),
    "a prediction": (lambda: line().affine(X).log_prob(Y.iloc[:, ::-1]), "The Gaussian and x"),
    "a marginal": (lambda: Gaussian(MEAN, COV).marginal([1, 0]).log_prob(MEAN), "The Gaussian and x"),
    "a selection": (lambda: line()[Y.v[::-1] > 1], "The Gaussian and index"),
    "given values": (lambda: jmmse.condition(Gaussian(MEAN, COV), [1], MEAN[:1]), "joint and values"),
    "the rest": (
        lambda: jmmse.condition(Gaussian(MEAN, COV), [0], MEAN[:1])[0].log_prob(MEAN[:1]),
        "'slope' and 'level'",
    ),
    "estimate": (lambda: estimator()(Y.iloc[:, ::-1]), "The estimator and y"),
    "bias": (lambda: estimator().bias(MEAN[::-1]), "The estimator and theta"),
    "weights": (
        lambda: Mixture(Y.v[::-1], Gaussian(Y, 0.0)),
        "log_weights and components have the same labels in different orders for the components",
    ),
    "mixture": (lambda: line(SWAPPED, prior=points()), "prior and H"),
    "components": (lambda: points().expand(3).components.affine(SWAPPED), "The Gaussian and A"),
    "fit": (lambda: jmmse.fit(X[::-1], Y), "H and y"),
    "verify": (lambda: jmmse.verify(MEAN, FLAT, X[::-1], Y, noise=1.0), "H and y"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_labels_that_disagree_are_refused(case):
    call, message = MISMATCHES[case]
    with pytest.raises(ValueError, match=f"{message}.*to_numpy"):
        call()


@pytest.mark.parametrize(
    ("H", "y"),
    [
        (X, Y),
        (X[::-1], Y.iloc[:, ::-1]),
        (X.to_numpy(), Y),
        (pd.DataFrame(X.to_numpy()), Y),
        (X, pd.DataFrame(Y.to_numpy())),
        (X.set_axis(pd.CategoricalIndex(X.index)), Y),
        (X.set_axis(pd.Index([3, 4, 5, 6, 7], "Int64")), Y.set_axis(range(3, 8), axis=1)),
    ],
)
def test_labels_that_agree_or_say_nothing_pair_by_position(H, y):
    assert_allclose(line(H, y).mean, FITS)


def test_default_labels_hide_no_mismatch_between_two_others():
    with pytest.raises(ValueError, match="y and mask"):
        line(pd.DataFrame(X.to_numpy()), mask=Y.iloc[:, ::-1] > -1)


@given(st.permutations(range(2)), st.permutations(range(2)), st.permutations(range(2)))
def test_only_paired_axes_are_compared_when_all_have_the_same_labels(rows, rows_of_y, problems):
    H, y = pd.DataFrame([[1.0, 0], [1, 2]]), pd.DataFrame([[2.0, 3], [0, 4]])
    H, y = H.iloc[rows], y.iloc[problems, rows_of_y]
    if rows == rows_of_y:
        assert_allclose(line(H, y).mean, np.array([[2, 0.5], [0, 2]])[problems], atol=1e-12)
    else:
        with pytest.raises(ValueError, match="for the observations"):
            line(H, y)


def test_results_take_the_labels_that_agree():
    assert_allclose(line().affine(X).mean, FITS @ X.T)
    assert_allclose(estimator()(Y), FITS)
    assert_allclose(line(prior=line()).mean, FITS)
    rest, _ = jmmse.condition(Gaussian(MEAN, COV), [0], MEAN[:1])
    assert np.isfinite(rest.log_prob(MEAN[1:]))


def test_a_batch_of_one_broadcasts_whatever_its_label():
    vague = Gaussian(pd.DataFrame([MEAN], ["prior"]), np.inf)
    assert_allclose(line(prior=vague).mean, FITS)


@pytest.mark.parametrize("labelled", ["prior", "H"])
def test_a_carry_needs_no_labels_to_match_its_step(labelled):
    prior = Gaussian(MEAN if labelled == "prior" else MEAN.to_numpy(), np.inf).expand(2)
    H = X if labelled == "H" else X.to_numpy()
    last, _ = jax.lax.scan(lambda g, y: (line(H, y, g), None), prior, np.stack([Y, Y]))
    assert_allclose(last.mean, FITS)


def test_new_labels_compile_nothing_and_are_not_taken_for_the_old(caplog):
    mean = jax.jit(lambda post, est: est(Y.to_numpy()) - post.mean)
    mean(line(), estimator())
    line().affine(X)
    renamed = X.set_axis(["a", "b"], axis=1)
    with jax.log_compiles():
        post = line(renamed)
        post.affine(renamed)
        mean(post, jmmse.estimator(FLAT, renamed, noise=1.0))
    assert not caplog.records
    with pytest.raises(ValueError, match="'a' and 'level'"):
        post.affine(X)
