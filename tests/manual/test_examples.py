"""Every example runs as a user runs it. Each checks its own figures, and fails if they are wrong."""

import os
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_passes_its_checks_and_draws_its_picture(script, tmp_path):
    environment = os.environ | {"MPLBACKEND": "agg", "JAX_ENABLE_X64": "0", "PYTHONOPTIMIZE": ""}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Warning" not in run.stderr, run.stderr
    assert matplotlib.image.imread(tmp_path / f"{script.stem}.png")[..., :3].std() > 0.05
    assert f"images/{script.stem}.png" in (ROOT / "docs/index.md").read_text(encoding="utf-8")
