"""Without the compiled library, as on Windows, jmmse runs on plain JAX and says why."""

import importlib.util
import sys

import pytest
from reference import Model, assert_answer

import jmmse
from jmmse._solver.native import choice, library


def test_the_default_warns_and_solves_and_native_is_refused(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    monkeypatch.setattr(choice, "is_built", choice.is_built.__wrapped__)
    model = Model.random(0, 23, 1, 1)  # a batch that nothing has compiled yet
    assert jmmse.default_implementation() == "xla"
    with pytest.warns(UserWarning, match="plain JAX"):
        assert_answer(model.posterior(), model.answer(), 1e-12)
    with pytest.raises(ValueError, match="plain JAX"):
        model.posterior(implementation="native")


def test_windows_is_not_told_to_install_a_compiler(monkeypatch):
    on_windows = importlib.util.module_from_spec(library.__spec__)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        library.__spec__.loader.exec_module(on_windows)
    assert "WSL" in on_windows.MISSING and "compiler" not in on_windows.MISSING
