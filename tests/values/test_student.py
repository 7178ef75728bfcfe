"""Student's t as a value, against SciPy."""

import pickle

import chex
import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, random_cov
from scipy import stats

from jmmse import Diagonal, StudentT

DOF = np.array([1, 1.5, 2, 3, 7, 30, 1e3, 1e7])
RNG = np.random.default_rng(0)
MEAN, COV = draw(RNG, 4, 2), random_cov(RNG, 2)


@pytest.mark.parametrize(("real", "tolerance"), [(np.float32, 3e-7), (np.float64, 1e-9)])
@given(tail=st.floats(-12, -0.31), t=st.floats(-3, 1))
def test_quantiles_and_p_values_from_one_degree_up(real, tolerance, tail, t):
    t, level = real(10**t), 1 - 2 * 10**tail
    with jax.enable_x64(real == np.float64):
        student = StudentT(np.array([0, -t]), 1.0, DOF)
        high, p_value = student.interval(level)[1][:, 0], student.p_value
    assert high.dtype == p_value.dtype == real
    assert_allclose(high, stats.t.isf((1 - level) / 2, DOF), rtol=tolerance + np.finfo(real).eps / level)
    assert_allclose(p_value, np.c_[np.ones(8), 2 * stats.t.sf(float(t), DOF)], rtol=tolerance)


@pytest.mark.parametrize(("real", "tolerance"), [(np.float32, 3e-7), (np.float64, 1e-11)])
def test_log_p_values_rank_effects_whose_p_values_underflow(real, tolerance):
    t, dof = np.array([0.5, 15, 30, 37.625, 60, 1e3]), np.array([3, 1000, np.inf])
    with jax.enable_x64(real == np.float64):
        found = StudentT(t, 1.0, dof).log_p_value
    with mpmath.workdps(30):
        want = [[mpmath.betainc(d / 2, 0.5, 0, d / (d + mpmath.mpf(x) ** 2), True) for x in t] for d in dof[:2]]
        want = np.vectorize(lambda p: float(mpmath.log(p)))(want)
    assert_allclose(found, [*want, np.log(2) + stats.norm.logsf(t)], rtol=tolerance)


def test_a_batch_of_several_blocks_keeps_its_order():
    t, dof = np.linspace(-5, 5, 9000).reshape(4500, 2), np.linspace(1, 50, 4500)
    assert_allclose(StudentT(t, 1.0, dof).p_value, 2 * stats.t.sf(abs(t), dof[:, None]), rtol=1e-9)


def test_complex_parts_have_twice_the_degrees():
    student = StudentT([3 + 4j], 2.0, dof=5, noise_scale=2.0)
    reach = stats.t.ppf(0.95, 10) * np.sqrt(2)
    assert_allclose(student.interval(0.9)[1], 3 + 4j + reach * (1 + 1j))
    assert_allclose(student.p_value, stats.f.sf(25 / 4, 2, 10))
    assert_allclose(StudentT([30 + 40j], 2.0, dof=np.inf).log_p_value, -2500 / 2)


def test_what_is_certain_flat_or_invalid():
    student = StudentT([0.0, 1, 1], Diagonal([0, 0, np.inf]), dof=[np.inf, 0, 3], noise_scale=[1, 1, -1])
    assert_array_equal(student.p_value, [[1, 0, 1], [np.nan] * 3, [np.nan] * 3])
    assert_array_equal(student.log_p_value, [[0, -np.inf, 0], [np.nan] * 3, [np.nan] * 3])
    assert_array_equal(student.interval(0.5)[1], [[0, 1, np.inf], [np.nan] * 3, [np.nan] * 3])
    assert_allclose(StudentT([0.0], 1.0, np.inf).interval(0.95)[1], stats.norm.ppf(0.975))


def test_the_coordinates_of_a_draw_share_their_scale():
    student = StudentT(MEAN[0], COV, dof=[3, 9], noise_scale=4.0)
    offsets = np.asarray(student.sample(jax.random.key(0), 20_000)) - MEAN[0]
    ratios = (offsets @ np.linalg.inv(4 * COV) * offsets).sum(-1) / 2
    assert min(stats.kstest(ratios[:, i], stats.f(2, dof).cdf).pvalue for i, dof in enumerate([3, 9])) > 0.01


@pytest.mark.slow
def test_maps_indices_and_pickles():
    student, A = StudentT(MEAN, COV, dof=5, noise_scale=np.arange(1.0, 5)), draw(RNG, 3, 1, 1, 2)
    mapped = student.affine(A, [1.0], noise=2.0)
    assert_allclose(mapped.stderr[..., 0] ** 2, np.arange(1, 5) * ((A @ COV @ A.mT)[..., 0, 0] + 2))
    assert_allclose(mapped[1, [3, 0]].mean, MEAN[[3, 0]] @ A[1, 0].T + 1)
    assert_allclose(student.marginal([1]).p_value, student.p_value[:, 1:])
    assert_allclose([each.noise_scale for each in student], np.arange(1, 5))
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(student)), student)
    assert "stderr=" in repr(student)


def test_a_band_at_many_points_holds_no_square_matrix():
    band = jax.jit(lambda s, A: s.affine(A, noise=1.0).interval(0.9))
    memory = band.lower(StudentT(MEAN, COV, 5.0), np.ones((100_000, 2))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.output_size_in_bytes


def test_misuse_is_named():
    student = StudentT(pd.Series([1.0, 2], ["level", "slope"]), 1.0, 3)
    with pytest.raises(ValueError, match="The StudentT and A have the same labels in different orders"):
        student.affine(pd.DataFrame(np.eye(2), columns=["slope", "level"]))
    with pytest.raises(IndexError, match="A StudentT is indexed over its batch axes"):
        student[0]
    with pytest.raises(ValueError, match="do not broadcast"):
        StudentT(MEAN, 1.0, [1, 2, 3])
