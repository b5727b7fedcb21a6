"""Every ``code-block:: python`` of the manual runs, page by page, as a script of its own."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"^( *)\.\. (?:code-block|code|sourcecode):: *python3?\n(?:\1 +:.*\n)*((?:\n|\1 +.*\n)+)", re.M
)


def extract_script(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text = page + "\n"
    script = ""
    for match in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, match.start(2)) - script.count("\n"))
        script += textwrap.dedent(match.group(2))
    return script


SCRIPTS = {
    path.name: script
    for path in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]
    if (script := extract_script(path.read_text(encoding="utf-8")))
}


def test_blocks_are_found_at_any_depth_and_keep_their_line_numbers():
    page = (
        ".. code-block:: python\n   :linenos:\n\n   a = 1\n\n"
        ".. code-block:: text\n\n   no\n\n"
        "- item\n\n  .. code-block:: python\n\n     if a:\n         b = 2\n\n  prose"
    )
    lines = enumerate(extract_script(page).splitlines(), 1)
    assert {n: line for n, line in lines if line} == {4: "a = 1", 14: "if a:", 15: "    b = 2"}


@pytest.mark.parametrize("page", SCRIPTS)
def test_page_runs(page, tmp_path):
    path = tmp_path / "snippets.py"
    path.write_text(SCRIPTS[page], encoding="utf-8")
    result = subprocess.run(
        [sys.executable, path],
        cwd=tmp_path,
        env={**os.environ, "PYTHONUTF8": "1", "MPLBACKEND": "Agg"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert result.returncode == 0, f"{page} (same line numbers):\n{result.stderr}"
