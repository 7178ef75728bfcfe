"""Narrowing to float32 turns no finite number into inf, and no other into 0."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jmmse import Diagonal, Gaussian
from jmmse._arguments import as_array, split_mask
from jmmse._observations import observations

LARGEST, SMALLEST = float(np.finfo("f4").max), float(np.finfo("f4").smallest_normal)
GIVEN = [1e40, -1e300, 1e-40, -1e-300, 0.1, 0.0, np.inf, -np.inf, np.nan]
KEPT = np.float32([LARGEST, -LARGEST, SMALLEST, -SMALLEST, 0.1, 0.0, np.inf, -np.inf, np.nan])


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(False):
        yield


@pytest.mark.parametrize(
    "held", [list, np.array, np.longdouble, pd.Series, np.ma.masked_invalid, lambda a: np.array(a, ">f8")]
)
def test_an_array_saturates(held):
    array, _ = split_mask(held(GIVEN), "y")
    assert array.dtype == np.float32
    assert_array_equal(array, KEPT)


@pytest.mark.parametrize("held", [float, np.float64])
def test_a_number_saturates(held):
    assert_array_equal([as_array(held(number), "noise") for number in GIVEN], KEPT)


def test_each_part_of_a_complex_number_saturates():
    numbers = [complex(*parts) for parts in zip(GIVEN, GIVEN[::-1], strict=True)]
    for array in as_array(numbers, "y"), np.array([as_array(number, "y") for number in numbers]):
        assert_array_equal([array.real, array.imag], [KEPT, KEPT[::-1]])


def test_a_number_saturates_beside_a_traced_one():
    assert_array_equal(jax.jit(lambda x: Diagonal([x, 1e40, 1e-60]).variances)(1.0), [1, LARGEST, SMALLEST])


@given(st.lists(st.floats(), min_size=1, max_size=20))
def test_what_fits_is_only_rounded(numbers):
    numbers = np.array(numbers)
    array, _ = split_mask(numbers, "y")
    fits = (abs(numbers) >= SMALLEST) & (abs(numbers) <= LARGEST)
    assert_array_equal(array[fits], numbers[fits].astype("f4"))
    assert_array_equal([np.sign(array), np.isfinite(array)], [np.sign(numbers), np.isfinite(numbers)])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("variance", "kept"), [(1e40, LARGEST), (1e-60, SMALLEST), (2.0**-140, SMALLEST)])
def test_a_python_variance_reaches_a_float32_solve_finite_and_positive(x64, variance, kept):
    with jax.enable_x64(x64):
        prior = Gaussian(np.zeros(1, "f4"), variance)
        problem = observations(1, (), np.ones((1, 1), "f4"), np.ones(1, "f4"), variance, None).problem(prior)
        assert [a.item() for a in (problem.prior, problem.noise, prior.var, prior.cov)] == [kept] * 4


def test_ordinary_data_are_copied_once_to_where_xla_can_read_them():
    y = np.random.default_rng(0).normal(size=(100_000, 4))
    y[0] = np.nan, np.inf, 0, 1e-30
    tracemalloc.start()
    array, _ = split_mask(y, "y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * array.nbytes
    assert split_mask(array, "y")[0] is array
    assert jax.device_put(array, jax.devices("cpu")[0]).unsafe_buffer_pointer() == array.ctypes.data
