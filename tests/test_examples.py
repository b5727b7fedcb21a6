"""Users copy the examples, so these take nothing from the package that docs/api.rst lacks."""

import inspect
import pkgutil
import re

import pytest

from tests.experiment.scripts import EXAMPLES
from tests.released.surface import imports_of

API = (EXAMPLES.parent / "docs/api.rst").read_text(encoding="utf-8")
SCRIPTS = sorted(path.relative_to(EXAMPLES).as_posix() for path in EXAMPLES.glob("*/*.py"))


def documented_names():
    names = {f"chainer_mgpu.{name}" for name in pkgutil.resolve_name("chainer_mgpu").__all__}
    for module_name in re.findall(r"automodule:: (\S+)", API):
        module = pkgutil.resolve_name(module_name)
        names.add(module_name)
        for name in getattr(module, "__all__", ()):
            target = getattr(module, name)
            # Sphinx leaves out constants, and whatever has no docstring.
            if (callable(target) and inspect.getdoc(target)) or f".. data:: {name}\n" in API:
                names.add(f"{module_name}.{name}")
    return names | {name.rpartition(".")[0] for name in names}


def is_within(name, documented):
    """Whether ``name`` is ``documented``, or a public member of a documented class or constant."""
    owner, _, member = name.rpartition(".")
    if name in documented:
        return True
    is_module = inspect.ismodule(pkgutil.resolve_name(owner))
    return owner in documented and not is_module and not member.startswith("_")


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_example_uses_only_documented_names(script):
    documented = documented_names()
    assert {n for n in imports_of(EXAMPLES / script) if not is_within(n, documented)} == set()


def test_a_deep_import_would_be_noticed(tmp_path):
    script = tmp_path / "script.py"
    lines = ["from chainer_mgpu import experiment as e", "e.run.Run, e.Run.train"]
    script.write_text("\n".join(lines), encoding="utf-8")
    undocumented = {n for n in imports_of(script) if not is_within(n, documented_names())}
    assert "chainer_mgpu.experiment.run.Run" in undocumented
    assert "chainer_mgpu.experiment.Run.train" not in undocumented
