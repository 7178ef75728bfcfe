"""Without the compiled library, as on Windows, or with one that JAX refuses, jmmse runs on plain JAX and says why."""

import pathlib
import subprocess
import sys

import jax
import pytest
from reference import Model, assert_answer

import jmmse
from jmmse._native import choice, library

# A handler that tells XLA of an FFI version which it no longer supports.
OUTDATED = """
#include "xla/ffi/api/c_api.h"
extern "C" XLA_FFI_Error* jmmse_cpu(XLA_FFI_CallFrame* frame) {
  auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  extension->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 0};
  return nullptr;
}
"""
FIRST_USE = """
import importlib.resources, pathlib, sys
files = importlib.resources.files
importlib.resources.files = lambda name: pathlib.Path(sys.argv[1]) if name == "jmmse._kernels" else files(name)
import jmmse
for size in 1, 2:
    print(jmmse.posterior(jmmse.Gaussian([0.0], 1.0), [[1.0]], [[3.0]] * size, noise=2.0)[0].mean[0, 0].round(4))
"""


@pytest.fixture
def not_built(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    monkeypatch.setattr(library, "PATH", pathlib.Path("absent"))
    monkeypatch.setattr(choice, "_given_up", set())


def test_the_default_warns_and_solves_and_native_is_refused(not_built):
    model = Model.random(0, 23, 1, 1)  # a batch that nothing has compiled yet
    assert jmmse.default_implementation() == "xla"
    with pytest.warns(UserWarning, match=r"plain JAX.*compiler"):
        assert_answer(model.posterior(), model.answer(), 1e-12)
    with pytest.raises(ValueError, match="compiler"):
        model.posterior(implementation="native")


def test_windows_is_not_told_to_install_a_compiler(not_built, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in library.obstacle() and "compiler" not in library.obstacle()


@pytest.mark.slow
def test_a_jax_that_refuses_the_library_still_starts(tmp_path):
    compiler = ["g++", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-x", "c++", "-"]
    subprocess.run([*compiler, "-o", tmp_path / "libjmmse.so"], input=OUTDATED, text=True, check=True)
    run = subprocess.run([sys.executable, "-c", FIRST_USE, tmp_path], capture_output=True, text=True)
    assert run.stdout.split() == ["1.0", "1.0"], run.stderr
    assert run.stderr.count("UserWarning") == 1 and "Upgrade jmmse" in run.stderr
