"""`jmmse.xarray.laplace`, on curves without noise, whose parameters are known."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jmmse

xr = pytest.importorskip("xarray")
pytest.importorskip("jmmse.xarray")

DIMS = dict(obs_dim="time", param_dim="term")
TIME = xr.DataArray(np.arange(6.0), {"time": np.arange(6)})
TRUTH = xr.DataArray(
    np.random.default_rng(0).uniform(0.5, 2, (4, 3, 2)), {"term": ["size", "rate"]}, ("row", "column", "term")
)
OFFSET = xr.DataArray([0.0, 1.0, 2.0], dims="column")
Y = TRUTH.sel(term="size", drop=True) * np.exp(-TRUTH.sel(term="rate", drop=True) * TIME) + OFFSET
PRIOR = jmmse.Gaussian(xr.ones_like(TRUTH[0, 0]), np.inf)


def decay(theta, time, offset):
    return theta[0] * jnp.exp(-theta[1] * time) + offset


def fit(prior=PRIOR, f=decay, y=Y, args=(TIME, OFFSET), **options):
    return jmmse.xarray.laplace(prior, f, y, **dict(noise=1e-4, args=args) | DIMS | options)


@pytest.mark.slow
def test_a_lazy_cube_with_gaps_and_labels_in_any_order():
    pytest.importorskip("dask")
    y = Y.where((Y.time != 4) | (Y.row != 1)).transpose("time", ...).chunk(row=2, time=3)
    start = xr.DataArray([0.7, 3.0], {"term": ["rate", "size"]})
    result = fit(y=y, args=(TIME[::-1], OFFSET), start=start)
    assert result.posterior_mean.chunks
    result = result.compute(scheduler="synchronous")
    assert result.term.values.tolist() == ["size", "rate"] and result.residual_dof[:, 0].values.tolist() == [4, 3, 4, 4]
    xr.testing.assert_allclose(result.posterior_mean, TRUTH, atol=1e-4)


@pytest.mark.slow
def test_an_earlier_result_is_a_prior_and_a_failure_is_flagged():
    cov = xr.DataArray(1e-14 * np.eye(2), {"term": TRUTH.term}, ("term", "term_2"))
    earlier = xr.Dataset({"posterior_mean": TRUTH, "posterior_cov": cov})
    result = fit(earlier, y=Y + 0.01, args=(TIME, OFFSET.where(OFFSET < 2)), check=False)
    assert result.status[0].values.tolist() == [0, 0, jmmse.Status.INVALID_H]
    assert_allclose(result.posterior_mean.transpose(*TRUTH.dims)[:, :2], TRUTH[:, :2], atol=1e-6)
    assert_allclose(result.chi2[:, :2], 6, rtol=1e-4)


def test_a_worker_compiles_one_call_once():
    model = jmmse.xarray.nonlinear._Model(decay, (1, 0))
    assert pickle.loads(pickle.dumps(model)) == model != jmmse.xarray.nonlinear._Model(decay, (1, 0))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(args=TIME), TypeError, "args must be a tuple of DataArrays"),
        (dict(args=(TIME.values, OFFSET)), TypeError, r"args\[0\] must be an xarray.DataArray"),
        (dict(args=(TIME[1:], OFFSET)), ValueError, r"y and args\[0\] have different labels along 'time'"),
        (dict(start=TRUTH.isel(term=[0])), ValueError, "start has 1 entries along 'term', but the prior has 2"),
        (dict(start=OFFSET), ValueError, "param_dim is 'term', but the dimensions of start"),
        (dict(f=lambda theta, *_: theta), ValueError, r"f must return shape \(6,\)"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        fit(**changes)
