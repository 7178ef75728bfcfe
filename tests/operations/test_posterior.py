"""`posterior` as a user calls it: forms, shapes, transformations, wrong calls and failures."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import Case, Model, assert_answer, narrow, outputs

import jmmse
from jmmse import Diagonal, EstimationError, Factor, Gaussian, Isotropic, Status

PRIORS = ["isotropic", "diagonal", "dense", "factor", "low rank", "cholesky"]
NOISES = ["isotropic", "diagonal", "dense", "factor"]


def assert_case(case, implementation):
    inputs = case.inputs()
    result = jax.jit(lambda inputs: outputs(case.posterior(inputs, implementation=implementation)))(inputs)
    real = np.finfo(case.dtype).dtype
    assert [a.dtype for a in result] == [case.dtype, case.dtype, real]
    tolerance = 2e-4 if real == np.float32 else 1e-10
    for got, want in zip(result, case.answer(inputs), strict=True):
        assert got.shape == want.shape
        assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def kernel_calls(function, *args):
    """The line of each call to the kernel."""
    return re.findall(r".*custom_call @jmmse_.*", jax.jit(function).lower(*args).as_text())


def result_shapes(call):
    return re.findall(r"tensor<([\dx]*)x[fi]\d+>", call.rsplit("->", 1)[1])


def test_the_mean_of_repeated_measurements():
    post, info = jmmse.posterior(Gaussian([1.0], 4.0), np.ones((3, 1)), [2.0, 3.0, 7.0], noise=2.0)
    assert_allclose([post.mean[0], post.var[0], post.mmse], [25 / 7, 4 / 7, 4 / 7])
    assert_allclose(info.log_evidence, -0.5 * (3 * np.log(2 * np.pi) + np.log(56) + 41 / 2 - 81 / 7))


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("prior", PRIORS)
def test_every_form_when_all_sizes_are_equal(prior, noise):
    assert_case(Case(4, 4, "float64", prior, noise, batch=(4,)), "native")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1, "float32", "isotropic", "isotropic", batch=()),
        Case(3, 5, "complex64", "factor", "dense", masked=True),
        Case(6, 3, "float64", "cholesky", batch=(3, 47), masked=True, exact=True),
        Case(4, 6, "complex128", "low rank", batch=(7, 5), models=(7, 1), exact=True),
        Case(3, 2, "float32", "diagonal", "factor", batch=(33,), models=()),
    ],
    ids=str,
)
def test_xla(case):
    assert_case(case, "xla")


@pytest.mark.parametrize(
    "batch, models",
    [((1,), ()), ((17,), ()), ((4099,), ()), ((3, 1031), (3, 1)), ((67, 3), (3,)), ((2, 5, 3), (2, 1, 3))],
)
def test_shared_models(batch, models):
    assert_case(Case(3, 4, batch=batch, models=models, masked=True, exact=True), "native")


def test_each_argument_has_its_own_batch_axis():
    m = Model.random(0, 2, 3, 4)
    m = Model(*(a.reshape(2, *[1] * axis, *a.shape[1:]) for axis, a in enumerate(m)))
    post, info = m.posterior()
    assert post.batch_shape == info.status.shape == (2,) * 5
    assert_answer((post, info), m.answer(), 1e-11)


def test_an_empty_batch(implementation):
    post, info = Model.random(0, 0, 2, 3).posterior(implementation=implementation)
    assert (post.mean.shape, post.cov.shape, info.ok.shape) == ((0, 2), (0, 2, 2), (0,))


def test_a_mask_a_masked_array_and_infinite_noise_all_delete_the_row():
    m, seen = Model.random(0, 5, 3, 4), np.array([True, False, True, True])
    answer = m._replace(H=m.H[:, seen], y=m.y[:, seen], r=m.r[:, seen]).answer()
    y = np.where(seen, m.y, np.nan)
    junk = m._replace(H=np.where(seen[:, None], m.H, np.inf), y=y, r=np.where(seen, m.r, -1))
    assert_answer(junk.posterior(mask=seen), answer, 1e-12)
    assert_answer(m._replace(y=np.ma.masked_invalid(y)).posterior(), answer, 1e-12)
    assert_answer(m._replace(y=y, r=np.where(seen, m.r, np.inf)).posterior(), answer, 1e-12)
    assert_answer(junk.posterior(mask=np.zeros(4, bool)), (m.mean, m.P, 0), 1e-12)


def test_vmap_reaches_the_kernel_as_one_call():
    m = jax.tree.map(lambda a: a.reshape(3, 5, *a.shape[1:]), Model.random(0, 15, 2, 4))
    mapped = jax.vmap(jax.vmap(lambda m: m.posterior(implementation="native")))
    assert_answer(mapped(m), m.answer(), 1e-12)
    (call,) = kernel_calls(mapped, m)
    assert "3x5x2x1" in result_shapes(call)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_shared_model_is_factored_once(mapped):
    m = jax.tree.map(lambda a: a[0], Model.random(0, 1, 2, 4))

    def solve(y):
        return outputs(m._replace(y=y).posterior(implementation="native"))

    (call,) = kernel_calls(jax.vmap(solve) if mapped else solve, np.ones((9, 4)))
    assert "1x2x2" in result_shapes(call) and "9x2x2" not in call and "9x4x2" not in call


def test_unused_outputs_are_not_written():
    (call,) = kernel_calls(lambda m: m.posterior(implementation="native")[0].mean, Model.random(0, 9, 3, 4))
    assert result_shapes(call) == ["9x3x1", "9x1x1"]  # the mean and the status


def test_temporaries_are_no_larger_than_the_outputs():
    m = narrow(Model.random(0, 4096, 4, 8), np.float32)
    memory = jax.jit(lambda m: outputs(m.posterior(implementation="native"))).lower(m).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= memory.output_size_in_bytes


def test_scan_when_steps_equal_the_batch_size():
    m = Model.random(0, 4, 3, 4)

    def step(belief, row):
        H, y, r = (a[:, None] for a in row)
        post, info = jmmse.posterior(belief, H, y, noise=Diagonal(r))
        return post, (post, info)

    last, (history, info) = jax.lax.scan(step, Gaussian(m.mean, m.P).expand((4,)), [a.swapaxes(0, 1) for a in m[2:]])
    assert_answer((last, jax.tree.map(lambda a: a.sum(0), info)), m.answer(), 1e-12)
    first = m._replace(H=m.H[:, :1], y=m.y[:, :1], r=m.r[:, :1]).answer()
    assert_allclose(history[0].cov, first[1], atol=1e-12)


def test_the_structure_of_a_posterior_does_not_depend_on_the_forms():
    cases = [Case(4, 4, "float64", prior, noise, batch=(4,)) for prior, noise in zip(PRIORS, NOISES, strict=False)]
    results = [jax.eval_shape(case.posterior, case.inputs()) for case in cases]
    chex.assert_trees_all_equal_shapes_and_dtypes(*results)


def test_an_eager_call_does_not_compile_again(caplog):
    Model.random(0, 5, 3, 4).posterior()
    with jax.log_compiles():
        Model.random(1, 5, 3, 4).posterior()
        assert not caplog.records
        Model.random(1, 23, 3, 4).posterior()
        assert caplog.records


H, Y = np.array([[1, 0], [1, 1], [1, 2]]), np.array([1, 2, 4])


@pytest.mark.parametrize(
    "held, dtype",
    [
        (lambda a: a.tolist(), np.float64),
        (lambda a: a.astype(np.int8), np.float64),
        (lambda a: a.astype(np.float16), np.float32),
        (lambda a: jnp.asarray(a, jnp.bfloat16), np.float32),
        (lambda a: a.astype(">f4"), np.float32),
        (lambda a: np.asfortranarray(a[::-1].astype(float))[::-1], np.float64),
        (lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a), np.float64),
        (lambda a: a.astype(np.complex64), np.complex64),
    ],
)
def test_arrays_as_they_are_held(held, dtype):
    post, _ = jmmse.posterior(Gaussian(held(np.zeros(2, int)), 1), held(H), held(Y), noise=1)
    assert post.mean.dtype == dtype
    assert_allclose(post.mean, [0.8, 19 / 15], rtol=1e-6)


def test_pandas_nullable_types_and_selection():
    y = pd.DataFrame([[1, None, 3], [2, 2, None]], ["b", "a"], dtype="Float64")
    post, _ = jmmse.posterior(Gaussian(np.zeros(2), 1), H, y, noise=1, mask=y.notna().astype("boolean"))
    for chosen, rows in (("b", [0, 2]), ("a", [0, 1])):
        values = y.loc[chosen].dropna().to_numpy(float)
        want = np.linalg.solve(np.eye(2) + H[rows].T @ H[rows], H[rows].T @ values)
        assert_allclose(post[y.index.to_series() == chosen].mean, [want])


def test_a_mean_and_a_covariance_in_different_orders_are_refused():
    draws = pd.DataFrame({"slope": [1, 2, 4], "level": [0, 5, 1]})
    assert_allclose(Gaussian(draws.mean(), draws.cov()).var, draws.var())
    with pytest.raises(ValueError, match="mean and cov have the same labels in different orders"):
        Gaussian(draws.mean().sort_index(), draws.cov())


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"prior": (np.zeros(2), 1.0)}, TypeError, "prior must be a jmmse.Gaussian"),
        ({"H": H.T}, ValueError, "H must have shape.*transposed"),
        ({"H": Y}, ValueError, r"H\[:, None\]"),
        ({"H": [["a", "b"]] * 3}, TypeError, "H must be an array of numbers"),
        ({"y": Y[:, None]}, ValueError, "y must have shape.*last axis"),
        ({"y": Y[:1]}, ValueError, "y must have shape"),
        ({"y": [[1, 2, 3], [1]]}, TypeError, "y must be a rectangular"),
        ({"y": np.ones((4, 3)), "noise": Isotropic(np.ones(5))}, ValueError, r"y has \(4,\), noise has \(5,\)"),
        ({"H": pd.DataFrame(H), "y": pd.Series(Y)[::-1]}, ValueError, "H and y have the same labels in different"),
        ({"y": pd.Series(Y), "mask": pd.Series([True] * 3, [0, 2, 1])}, ValueError, "y and mask have the same labels"),
        ({"noise": np.ones(3)}, ValueError, "noise.*Diagonal.*Isotropic"),
        ({"noise": Diagonal(np.ones(1))}, ValueError, "noise must be a Diagonal"),
        ({"noise": Factor(np.ones((2, 3)))}, ValueError, "noise must be a Factor"),
        ({"noise": np.eye(2)}, ValueError, "noise must be a matrix"),
        ({"noise": 1j}, TypeError, "noise must be real"),
        ({"noise": None}, TypeError, "noise must be an array of numbers"),
        ({"mask": [1, 0, 1]}, TypeError, "mask must be boolean"),
        ({"mask": [True]}, ValueError, "mask must have shape"),
        ({"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_a_wrong_call_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        jmmse.posterior(**{"prior": Gaussian(np.zeros(2), 1.0), "H": H, "y": Y, "noise": 1.0} | change)


TWINS = np.array([[1, 1.1], [2, 2.2], [3, 3.3]])
FAULTS = {
    "NaN in the mean": ({"mean": [0, np.nan]}, Status.INVALID_PRIOR),
    "a negative variance": ({"P": np.diag([1, -1e-9])}, Status.INVALID_PRIOR),
    "an indefinite prior": ({"P": [[1, 2], [2, 1]]}, Status.INVALID_PRIOR),
    "a covariance without variance": ({"P": [[0, 1], [1, 0]]}, Status.INVALID_PRIOR),
    "a factor for a prior": ({"P": [[1, 0], [0.5, 1]]}, Status.INVALID_PRIOR),
    "negative noise": ({"r": [1, -1, 1]}, Status.INVALID_NOISE),
    "NaN noise": ({"r": [1, np.nan, 1]}, Status.INVALID_NOISE),
    "inf in H": ({"H": H + np.array([0, np.inf])}, Status.INVALID_H),
    "NaN in y": ({"y": [1, np.nan, 1]}, Status.INVALID_Y),
    "an unseen flat coordinate": ({"P": np.diag([1, np.inf]), "H": H * [1, 0]}, Status.UNDETERMINED),
    "three points off a line": ({"H": H, "y": Y, "r": 0}, Status.CONTRADICTORY),
    "huge data": ({"y": 1e30}, Status.OVERFLOW),
    "twin columns": ({"P": 1e20 * np.eye(2), "H": TWINS}, Status.ILL_CONDITIONED),
}


def spoiled(fault):
    """More problems than "xla" mends in one round, and the same with one spoiled."""
    good = narrow(Model.random(0, 150, 2, 3), np.float32)
    good.r[::2, 0] = 0
    bad = jax.tree.map(np.copy, good)
    for name, value in FAULTS[fault][0].items():
        getattr(bad, name)[7] = value
    return good, bad


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_problem_is_named_and_changes_no_bit_of_another(implementation, fault):
    (good, bad), status = spoiled(fault), FAULTS[fault][1]
    want, got = (m.posterior(implementation=implementation, check=False) for m in (good, bad))
    assert_array_equal(got[1].status, np.where(np.arange(150) == 7, status, Status.OK))
    for a, b in zip(outputs(got), outputs(want), strict=True):
        assert np.isnan(a[7]).all()
        assert_array_equal(np.delete(a, 7, 0), np.delete(b, 7, 0))
    with pytest.raises(EstimationError, match=f"1 of 150 problems failed.*index 7.*{status.name}"):
        bad.posterior(implementation=implementation)


def test_a_failure_under_jit_raises_only_when_asked():
    _, info = jax.jit(Model.posterior)(spoiled("twin columns")[1])
    with pytest.raises(EstimationError, match="jax_enable_x64"):
        info.raise_if_failed()


@pytest.mark.parametrize("R", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[1, 0], [0.5, 1]], [[1, np.nan], [np.nan, 1]]])
def test_dense_noise_must_be_symmetric_and_definite(implementation, R):
    noise = np.array([np.eye(2), R])
    _, info = jmmse.posterior(
        Gaussian([0.0], 1.0), np.ones((2, 1)), np.ones(2), noise=noise, check=False, implementation=implementation
    )
    assert info.status.tolist() == [Status.OK, Status.INVALID_NOISE]


def test_bad_data_leaves_a_shared_covariance_to_the_others(implementation):
    y = np.array([Y, Y * np.nan, Y])
    post, info = jmmse.posterior(
        Gaussian(np.zeros(2), 1.0), H, y, noise=1.0, check=False, implementation=implementation
    )
    assert info.ok.tolist() == [True, False, True]
    assert_allclose(post.var, [[0.4, 4 / 15], [np.nan] * 2, [0.4, 4 / 15]])
