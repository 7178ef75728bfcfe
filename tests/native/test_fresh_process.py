"""A compiled program finds the kernel in a process that has only imported jmmse."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize
from numpy.testing import assert_allclose
from reference import Model, narrow

SCRIPT = """
import pathlib, pickle, sys
import pytest
import jmmse, numpy
from jax.experimental.serialize_executable import deserialize_and_load

folder = pathlib.Path(sys.argv[1])
program, arrays = pickle.loads((folder / "program").read_bytes())
numpy.save(folder / "mean.npy", deserialize_and_load(*program)(*arrays))
"""


@pytest.mark.slow
def test_a_serialised_executable_runs(tmp_path):
    model = narrow(Model.random(0, 3, 2, 3), np.float32)
    solve = jax.jit(lambda *arrays: Model(*arrays).posterior(implementation="native")[0].mean)
    (tmp_path / "program").write_bytes(pickle.dumps((serialize(solve.lower(*model).compile()), tuple(model))))
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], check=True)
    assert_allclose(np.load(tmp_path / "mean.npy"), model.answer()[0], atol=1e-4)
