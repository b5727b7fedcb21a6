"""Which ``data.yaml`` or ``classes.txt`` names the class numbers of a folder of YOLO labels."""

from __future__ import annotations

import collections
import contextlib
import posixpath
from typing import Any

from chainer_mgpu.data.files.splits import is_generic
from chainer_mgpu.data.files.text import clean, parse_integer
from chainer_mgpu.data.files.tree import Tree, extension, stem
from chainer_mgpu.data.formats.documents import read_yaml
from chainer_mgpu.data.formats.names import is_names_file, read_names
from chainer_mgpu.errors import InputError

YAML = (".yaml", ".yml")


class ClassNames:
    """Each export that was merged into a folder keeps its own names: the nearest file counts.

    Attributes:
        settings: The outermost ``data.yaml`` files, which state the splits.
        files: Those, or else every list of names. They fix the order of the classes.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._read: dict[str, list[str]] = {}
        self._with_keypoints: set[str] = set()
        self._yamls, self.settings = _find_settings(tree)
        self._lists: dict[str, str] = {}
        for path in filter(is_names_file, tree.others):
            self._lists.setdefault(posixpath.dirname(path), path)
        self.files = self.settings or list(self._lists.values())

    def read(self, path: str) -> list[str]:
        if path not in self._read and extension(path) in YAML:
            settings = read_yaml(self._tree, path)
            self._read[path] = _yaml_names(settings, self._tree.show(path))
            if "kpt_shape" in settings:
                self._with_keypoints.add(path)
        elif path not in self._read:
            self._read[path] = read_names(self._tree, path)
        return self._read[path]

    def has_keypoints(self, path: str | None) -> bool:
        """Whether a file that has been read states them."""
        return path in self._with_keypoints

    def file_for(self, folder: str) -> str | None:
        """The file that names the classes of the labels in ``folder``, if there is any."""
        if path := self.file_above(folder):
            return path
        if any(self.read(path) != self.read(self.files[0]) for path in self.files):
            raise InputError(
                f"{self._tree.name}: has several lists of class names that differ, and none in or "
                f"above {self._tree.show(folder)}. Put the right classes.txt there."
            )
        return next(iter(self.files), None)

    def file_above(self, folder: str) -> str | None:
        yaml, listed = _nearest(self._yamls, folder), _nearest(self._lists, folder)
        if yaml is None or listed is None:
            return yaml or listed
        between = listed.split("/")[yaml.count("/") : -1]
        if not all(map(is_generic, between)):  # an export of its own
            return listed
        pairs = zip(self.read(yaml), self.read(listed), strict=False) if between else ()
        if any(ours != theirs for ours, theirs in pairs):
            raise InputError(
                f"{self._tree.show(listed)} and {self._tree.show(yaml)} give the same labels "
                "different class names. Remove or correct the one that is wrong."
            )
        return yaml


def is_settings_file(path: str) -> bool:
    return extension(path) in YAML and stem(path).lower() in ("data", "dataset")


def _nearest(files: dict[str, str], folder: str) -> str | None:
    while folder not in files and folder != posixpath.dirname(folder):
        folder = posixpath.dirname(folder)
    return files.get(folder)


def _find_settings(tree: Tree) -> tuple[dict[str, str], list[str]]:
    """Each folder's settings, and the outermost ones."""
    folders = collections.defaultdict(list)
    for path in filter(is_settings_file, tree.files(*YAML)):
        folders[posixpath.dirname(path)].append(path)
    usual = set(folders)
    for path in tree.files(*YAML):
        with contextlib.suppress(InputError), tree.problems.muted():  # another program's settings
            if posixpath.dirname(path) not in usual and "names" in read_yaml(tree, path):
                folders[posixpath.dirname(path)].append(path)
    if tree.entry and extension(tree.entry) in YAML:
        usual = {posixpath.dirname(tree.entry)}
        folders[posixpath.dirname(tree.entry)] = [tree.entry]
    top = min((folder.count("/") for folder in usual or folders), default=0)
    outermost = sorted(folder for folder in usual or folders if folder.count("/") == top)
    for first, *others in map(folders.__getitem__, outermost):
        if others:
            raise InputError(
                f"{tree.name}: both {tree.show(first)} and {tree.show(others[0])} describe a data "
                "set. Give the one you mean in place of the folder."
            )
    by_folder = {folder: paths[0] for folder, paths in folders.items()}
    return by_folder, [by_folder[folder] for folder in outermost]


def _yaml_names(settings: dict[str, Any], shown: str) -> list[str]:
    names = settings.get("names")
    if isinstance(names, dict):
        by_number = {parse_integer(clean(key)): name for key, name in names.items()}
        names = [by_number.get(number) for number in range(len(names))]
    if not (isinstance(names, list) and names and all(n and isinstance(n, str) for n in names)):
        raise InputError(
            f'{shown}: "names" must list the classes, numbered from 0 with no gap. '
            "Write, for instance: names: [cat, dog]"
        )
    count = settings.get("nc")
    if isinstance(count, str) and parse_integer(count) not in (None, len(names)):
        raise InputError(
            f'{shown}: "nc" is {count}, but "names" has {len(names)}. Make them agree.'
        )
    return [clean(name) for name in names]
