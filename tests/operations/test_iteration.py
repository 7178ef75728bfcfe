"""The loop that `laplace` and `fit_each` share."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmmse._iterate import loop


class Count(NamedTuple):
    total: jax.Array
    stage: jax.Array


def add(s, limits):
    """Up to the next multiple of the first limit."""
    return Count(s.total + 1, jnp.where((s.total + 1) % limits[0] == 0, 1, s.stage))


def judge(s, limits):
    return s._replace(stage=jnp.where(s.total >= limits[1], loop.DONE, 0 * s.stage))


def count(period, least, add=add):
    zero = jnp.zeros((1,) * period.ndim, int)
    return loop.iterate((add, judge), Count(zero, zero), (period, least), period.ndim).total


def test_each_problem_passes_through_its_own_stages_under_vmap_too():
    rng = np.random.default_rng(0)
    period, least = rng.integers(1, 9, (3, 70, 1)), rng.integers(1, 40, (1, 11))
    assert (jax.jit(jax.vmap(count, (0, None)))(period, least) == -(-least // period) * period).all()


def test_an_empty_batch():
    assert count(np.ones(0, int), np.ones(1, int)).shape == (0,)


def test_a_finished_problem_stops_costing(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    period, calls = np.random.default_rng(0).integers(1, 9, 2000), []
    period[-1] = 100

    def counted(total):
        calls.append(total.size)
        return total

    def counting_add(s, limits):
        total = jax.pure_callback(counted, s.total, s.total, vmap_method="broadcast_all")
        return add(s._replace(total=total), limits)

    assert (count(period, np.ones(1, int), counting_add) == period).all()
    assert period.sum() <= sum(calls) < 1.5 * period.sum()  # in step with the slowest it would be 22 times


@pytest.mark.slow
def test_on_four_devices():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    script = Path(__file__).with_name("sharded_iteration.py")
    result = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
