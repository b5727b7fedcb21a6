"""A folder for each class, perhaps inside a folder for each split."""

from __future__ import annotations

import collections
import itertools
import os
import posixpath
from typing import NamedTuple

from chainer_mgpu._runtime.messages import printable, quote
from chainer_mgpu.data.files.splits import is_generic, split_tags, usual_split
from chainer_mgpu.data.files.text import clean
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.files.walking import is_litter
from chainer_mgpu.data.formats.masks import without_masks
from chainer_mgpu.data.formats.names import check_class_count
from chainer_mgpu.errors import InputError

LIST_EXTENSIONS = (".csv", ".tsv", ".txt", ".lst")
_MOST_SPLITS = 10
_NOT_CLASSES = ("images", "imgs", "jpegimages")


class Item(NamedTuple):
    path: str
    name: str
    tags: frozenset[str]


def read_folders(tree: Tree, images: list[str]) -> list[Item]:
    """Return those of ``images`` that lie in class folders, which may be none."""
    parts = {image: tree.relative(image).split("/")[:-1] for image in without_masks(tree, images)}
    # Unzipping often wraps the data in one more folder.
    while len(tops := _subfolders(parts)) == 1 and any(tops.values()):
        if usual_split(next(iter(tops))):
            break
        parts = {image: folders[1:] for image, folders in parts.items()}
    splits = _split_folders(tops)
    depth = 1 if splits else 0
    items, class_folders = [], set()
    strays = collections.Counter[str]()
    for image, folders in parts.items():
        if len(folders) > depth and folders[depth].lower() not in _NOT_CLASSES:
            items.append(Item(image, clean(folders[depth]), splits.get(folders[0], frozenset())))
            class_folders.add(image.rsplit("/", len(folders) - depth)[0])
        else:
            strays[posixpath.dirname(image)] += 1
    check_class_count(len({item.name for item in items}), tree.name)
    # "train" beside "test" is no class; the labels must be elsewhere.
    if all(is_generic(item.name) for item in items):
        return []
    if not splits:
        with tree.problems.collecting():
            _check_classes(tree, tops)
    for folder, count in strays.items():
        note = f"{count:,} picture(s) lie in no class folder. They were left out."
        tree.problems.note(f"{tree.show(folder)}: {note}")
    _note_empty_folders(tree, class_folders)
    return items


def check_folder_count(root: str | os.PathLike[str]) -> None:
    """Refuse too many class folders at once, as listing what they hold would take minutes."""
    tops, files = _list(os.path.expanduser(root))
    counts = [len(tops)]
    for top in tops if len(tops) <= _MOST_SPLITS else ():
        inner, more_files = _list(os.path.join(os.path.expanduser(root), top))
        files += more_files
        if len(tops) == 1 or usual_split(top):
            counts.append(len(inner))
    if not any(name.lower().endswith(LIST_EXTENSIONS) for name in files):  # which gives the classes
        check_class_count(max(counts), printable(os.fspath(root)))


def _list(folder: str) -> tuple[list[str], list[str]]:
    _, folders, files = next(os.walk(folder), (folder, [], []))
    return list(itertools.filterfalse(is_litter, folders)), files


def _note_empty_folders(tree: Tree, class_folders: set[str]) -> None:
    parents = {image.rpartition("/")[0] for image in tree.images}
    used = {folder + "/" for folder in (*parents, *tree.skipped)}
    for parent in sorted(set(map(posixpath.dirname, class_folders))):
        for name in sorted(itertools.filterfalse(is_litter, os.listdir(parent))):
            folder = posixpath.join(parent, name)
            if folder in class_folders or not os.path.isdir(folder):
                continue
            if not any(other.startswith(folder + "/") for other in used):
                note = f"{tree.show(folder)}: holds no picture, so it is no class."
                tree.problems.note(note, kind="no picture")


def _subfolders(parts: dict[str, list[str]]) -> dict[str, set[str]]:
    """For each top folder, the folders with images directly in it."""
    tops = collections.defaultdict(set)
    for folders in filter(None, parts.values()):
        tops[folders[0]].update(folders[1:2])
    return dict(tops)


def _split_folders(tops: dict[str, set[str]]) -> dict[str, frozenset[str]]:
    """The split of each top folder, or nothing if the top folders are classes."""
    named = {usual_split(top, anywhere=True) for top in tops} - {None}
    if len(named) == len(tops) > 1:  # as "pets_train" beside "pets_test"
        return {top: split_tags(top, anywhere=True) for top in tops}
    usual = [top for top in tops if usual_split(top)]
    # "train" beside "car" and "ship" is a class.
    if (len(usual) > 1 or len(usual) == len(tops)) and any(tops[top] for top in usual):
        return {top: split_tags(top) for top in tops}
    return {}


def _check_classes(tree: Tree, tops: dict[str, set[str]]) -> None:
    """Refuse, or warn of, top folders that may be splits and not classes."""
    root = tree.name
    inner = {top: set(itertools.filterfalse(is_generic, names)) for top, names in tops.items()}
    holders = collections.Counter(name for names in inner.values() for name in names)
    for top, names in inner.items():
        has_classes = len(names) > 1 or any(holders[name] > 1 for name in names)
        if has_classes and usual_split(top, anywhere=True):
            other = next(other for other in tops if other != top)
            raise InputError(
                f"{root}: {quote(top)} holds folders such as {quote(min(names))}, as a split does, "
                f"but beside {quote(other)} it may be a class. If these are splits, name them "
                "train, val and test, and move other folders away. If they are classes, put the "
                f"pictures directly in {quote(top)}."
            )
        if len(again := sorted(names & tops.keys() - {top})) > 1:
            raise InputError(
                f"{root}: {quote(top)} holds {quote(again[0])} and {quote(again[1])}, as the top "
                "folder does, so it may be a second export and no class. Move its pictures into "
                "the class folders, or rename the folders in it."
            )
    shared = sorted(name for name, count in holders.items() if count == len(tops))
    if len(tops) > 1 and len(shared) > 1:
        tree.problems.note(
            f"{root}: the top folders, such as {quote(min(tops))}, were taken as the classes, but "
            f"each holds {quote(shared[0])} and {quote(shared[1])}. If those are the classes, name "
            "the top folders train, val and test."
        )
