"""Runs the code of README.md and docs/, and follows their links."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```python *\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def program_of(text):
    """The page's Python blocks, each on the lines that it has in the page."""
    program = ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + textwrap.dedent(
            block[1]
        )
    return program


def test_blocks_are_found_and_keep_their_lines():
    page = "# Title\n```python\na = 1\n```\n```py\nnot run\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert program_of(page) == "\n\na = 1\n" + "\n" * 6 + "b = a\n"


@pytest.mark.parametrize("page", [p for p in PAGES if program_of(p.read_text())], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.name}.py"
    script.write_text(program_of(page.read_text()))
    runpy.run_path(str(script))


def test_links_within_the_project_lead_to_files():
    links = [
        (page, target)
        for page in PAGES
        for target in re.findall(
            r"\]\(([\w./-]+)[#)]", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        )
    ]
    assert links
    assert [f"{page.name}: {target}" for page, target in links if not (page.parent / target).exists()] == []
