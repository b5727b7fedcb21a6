"""Class names: the files that list them, and their order where no file does."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections.abc import Iterable

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.text import clean, parse_integer
from chainer_mgpu.data.files.tree import Tree, extension
from chainer_mgpu.errors import InputError

NOT_CLASSES = {"_background_", "__background__", "__ignore__"}  # what LabelMe and others add
# What a spreadsheet or a script leaves in place of a name.
_DOUBTFUL = re.compile(
    r"#|#.+[!?]|nan|inf|null|#?n/a|[1-9]\d{0,2}([,. ]\d{3})+|.*[\x00-\x1f].*", re.IGNORECASE
)
_NUMBERED = re.compile(r"(\d+)(?:[:,]? |[:,])(.+)")


def is_names_file(path: str) -> bool:
    name = posixpath.basename(path).lower()
    return name in ("classes.txt", "class_names.txt") or extension(path) in (".names", ".labels")


def read_names(tree: Tree, path: str) -> list[str]:
    """Read one name a line. Lines that are all numbered, as in ``0 cat``, lose their numbers."""
    names = []
    for name in filter(None, map(clean, tree.read(path, limits.NAMES_BYTES).split("\n"))):
        if name.startswith("# "):
            tree.problems.note(f"{tree.show(path)}: {quote(name)} was skipped as a comment.")
        else:
            names.append(name)
    check_class_count(len(names), tree.show(path))
    numbered = list(filter(None, map(_NUMBERED.fullmatch, names)))
    if [match[1] for match in numbered] == list(map(str, range(len(names)))):
        names = [match[2] for match in numbered]
    if not names:
        raise InputError(f"{tree.show(path)}: is empty. Write one class name on each line.")
    return names


def names_at_root(tree: Tree) -> list[str]:
    """The names in the ``classes.txt`` at the top of the folder, if there is one."""
    files = (path for path in tree.others if "/" not in tree.relative(path))
    return next((read_names(tree, path) for path in files if is_names_file(path)), [])


def check_class_count(count: int, root: str) -> None:
    if count > limits.CLASSES:
        raise InputError(
            f"{root}: has {count:,} classes, over the limit of {limits.CLASSES:,}. "
            "Check that the labels are classes rather than ids."
        )


def order_names(tree: Tree, listed: Iterable[str], used: Iterable[str]) -> tuple[str, ...]:
    """Return the listed names in their order, then the others sorted; numbers sort as numbers."""
    used = set(used)
    names = dict.fromkeys(name for name in listed if name in used or name not in NOT_CLASSES)
    others = sorted(used - set(names))
    if all(parse_integer(name) is not None for name in others):
        others.sort(key=lambda name: parse_integer(name) or 0)
    names.update(dict.fromkeys(others))
    check_class_count(len(names), tree.name)
    spellings: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, name)) != name:
            tree.problems.note(
                f"{tree.name}: {quote(first)} and {quote(name)} count as two classes. "
                "If they are one, spell it one way."
            )
        if name in NOT_CLASSES or _DOUBTFUL.fullmatch(name):
            tree.problems.note(
                f"{tree.name}: {quote(name)} was taken as the name of a class. If it is none, "
                "correct the labels."
            )
    return tuple(names)
