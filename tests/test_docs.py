"""The manual's Python blocks run, and the flags, signatures and files that it names exist."""

import ast
import inspect
import os
import pkgutil
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from chainer_mgpu import cli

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


PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [*sorted(ROOT.glob("*.rst")), *sorted(ROOT.glob("docs/*.rst"))]
}
SCRIPTS = {name: script for name, page in PAGES.items() if (script := extract_script(page))}
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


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


def flags_of(command, capsys):
    variants = {
        "train": [["--task", "detect"], ["--task", "classify"]],
        "checkpoint": [["list"], ["verify"], ["export"]],
    }
    for words in variants.get(command, [[]]):
        with pytest.raises(SystemExit):
            cli.main([command, *words, "--help"])
    return set(FLAG.findall(capsys.readouterr().out))


def test_every_flag_that_the_manual_names_exists(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # or the help breaks flags at their hyphens
    flags = {command: flags_of(command, capsys) for command in cli._COMMANDS}
    scripts = ["run.py", "windows/launcher/launch.py", "examples/*/*.py", "benchmarks/*.py"]
    known = set().union(*flags.values())
    for path in (path for pattern in scripts for path in ROOT.glob(pattern)):
        known.update(FLAG.findall(path.read_text(encoding="utf-8")))

    unknown = []
    for name, page in PAGES.items():
        if name != "CHANGELOG.rst":  # which also names what has gone
            named = re.findall(r"``(--[a-z][\w-]*)", page)
            unknown += [(name, flag) for flag in named if flag not in known]
        for command, rest in re.findall(r"(?m)(?:^ +|``)chainer-mgpu ([a-z-]+)([^`\n]*)", page):
            own = rest.partition(".py ")[0] if command == "run" else rest
            unknown += [(name, flag) for flag in FLAG.findall(own) if flag not in flags[command]]
    assert unknown == []


def test_the_signatures_of_the_api_page_are_the_codes():
    block = re.search(r"code-block:: text\n((?:\n|   .*\n)+)", PAGES["api.rst"])[1]
    calls = re.findall(r"([\w.]+)\((.*?)\)\n", block, re.S)
    assert len(calls) >= 14
    for name, arguments in calls:
        shown = ast.parse(f"def f({arguments}): pass").body[0].args
        parameters = inspect.signature(pkgutil.resolve_name(f"chainer_mgpu.{name}")).parameters
        required = [p.name for p in parameters.values() if p.default is p.empty]
        defaults = [ast.literal_eval(default) for default in shown.defaults]
        names = [argument.arg for argument in shown.args]
        split = len(names) - len(defaults)
        assert names[:split] == [n for n in required if n != "self"], name
        assert [parameters[n].default for n in names[split:]] == defaults, name


def test_the_readme_links_to_every_page_and_to_no_other():
    linked = set(re.findall(r"<docs/([\w-]+\.rst)>", PAGES["README.rst"]))
    pages = {path.name for path in ROOT.glob("docs/*.rst")}
    assert linked == pages - {"index.rst", "changelog.rst"}
