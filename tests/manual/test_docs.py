"""The manual's code runs as a reader runs it, and its reference is complete."""

import re
from pathlib import Path

import jax
import pytest

import jmmse

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = PAGES[page], {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or not closed"
    with jax.enable_x64(False):
        for block in blocks:
            above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback has the page's line numbers
            exec(compile(above + block[1], page, "exec"), namespace)


def test_the_readme_example_prints_what_it_says(capsys):
    code = BLOCK.search(PAGES[ROOT / "README.md"])[1]
    with jax.enable_x64(False):
        exec(code, {})
    assert code.endswith(f"# {capsys.readouterr().out}")


def test_the_readme_lists_every_page_and_has_no_broken_link():
    targets = {ROOT / target for target in re.findall(r"\]\(([^)#:]+)[)#]", PAGES[ROOT / "README.md"])}
    assert not [target for target in targets if not target.exists()]
    assert not set(ROOT.glob("docs/*.md")) - targets


@pytest.mark.parametrize("name", jmmse.__all__)
def test_a_public_name_has_an_example_and_is_in_the_reference(name):
    assert ">>>" in getattr(jmmse, name).__doc__
    assert f"::: jmmse.{name}\n" in PAGES[ROOT / "docs/api.md"]
