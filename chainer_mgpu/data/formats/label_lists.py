"""Lists and CSV files that give each image one label."""

from __future__ import annotations

import posixpath

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.splits import Tags, usual_split
from chainer_mgpu.data.files.text import clean, parse_integer
from chainer_mgpu.data.files.tree import Tree, extension, stem
from chainer_mgpu.data.formats.class_folders import LIST_EXTENSIONS, Item, read_folders
from chainer_mgpu.data.formats.image_lists import find_lists, read_list
from chainer_mgpu.data.formats.names import is_names_file
from chainer_mgpu.data.formats.tables import LABEL_HEADINGS, Table, is_table, read_table
from chainer_mgpu.errors import InputError

_NO_LABEL = ("", "nan", "inf", "n/a", "#n/a", "null")  # "none" may well be a class


def read(tree: Tree) -> tuple[list[Item], set[str]]:
    """Read the lists named after splits, else the only list there is."""
    everywhere = [
        path
        for path in tree.files(*LIST_EXTENSIONS)
        if not (is_names_file(path) or "submission" in stem(path))
        and not (extension(path) == ".txt" and tree.has_stem(path))  # an image's caption
    ]
    files = [path for path in everywhere if tree.relative(path).count("/") <= 1]
    named = [path for path in files if usual_split(stem(path), anywhere=True)]
    if tree.entry:
        return _read_entry(tree, tree.entry, named if tree.entry in named else [])
    lists = _read_all(tree, named) or _read_all(tree, [path for path in files if path not in named])
    if lists and not tree.problems.errors:
        _note_unused(tree, [path for path in files if path not in lists], named)
    _note_too_deep(tree, [path for path in set(everywhere).difference(files) if _is_meant(path)])
    loose = [path for path in lists if path not in named and not tree.tags(path)]
    if len(loose) > 1:
        raise InputError(
            f"{tree.name}: both {tree.show(loose[0])} and {tree.show(loose[1])} list pictures "
            "with labels. Give the one you mean in place of the folder."
        )
    with tree.problems.muted():
        folders = {
            item.path: item.name for item in read_folders(tree, tree.images if lists else [])
        }
    for path, items in lists.items():
        _compare_with_folders(tree, path, items, folders)
    return [item for items in lists.values() for item in items], set()


def find_bare_lists(tree: Tree) -> Tags:
    """The lists that name the images of a split, and leave their labels to other files."""
    bare = {}
    for path, tags in find_lists(tree).items():
        with tree.problems.muted(), tree.problems.collecting():
            if not is_table(tree, path) and any(read_list(tree, path)):
                bare[path] = tags
    return bare


def _note_unused(tree: Tree, unused: list[str], named: list[str]) -> None:
    for path in sorted(set(unused).difference(find_bare_lists(tree))):
        if path not in named and is_table(tree, path):
            tree.problems.note(
                f"{tree.show(path)}: was not used, as other lists give the labels. To use it, give "
                "it in place of the folder."
            )
        # Competitions publish their test list without labels.
        elif path in named and usual_split(stem(path), anywhere=True) != "test":
            tree.problems.note(
                f"{tree.show(path)}: no line of it has both a picture that exists and a label. "
                "It was left out."
            )


def _note_too_deep(tree: Tree, paths: list[str]) -> None:
    if path := next((path for path in sorted(paths) if is_table(tree, path)), None):
        tree.problems.note(
            f"{tree.show(path)}: was not used, as it lies more than one folder down. To use it, "
            "give a folder nearer to it."
        )


def _is_meant(path: str) -> bool:
    """Whether a list's name says that it gives the labels."""
    return stem(path).lower() == "labels" or usual_split(stem(path)) is not None


def _read_entry(tree: Tree, path: str, siblings: list[str]) -> tuple[list[Item], set[str]]:
    items = _read_list(tree, path)
    if not items:
        tree.problems.raise_first_error(tree.name)
        raise InputError(
            f"{tree.name}: no line of it has both a picture that exists and a label. "
            "Write paths from this file's folder, as in: images/001.jpg,cat"
        )
    with tree.problems.muted():  # the other splits' lists may have classes that this one lacks
        others = _read_all(tree, [other for other in siblings if other != path])
    return items, {item.name for found in others.values() for item in found}


def _read_all(tree: Tree, paths: list[str]) -> dict[str, list[Item]]:
    lists = {}
    for path in paths:
        with tree.problems.collecting():
            if items := _read_list(tree, path):
                lists[path] = items
    return lists


def _read_list(tree: Tree, path: str) -> list[Item]:
    table, shown = read_table(tree, path), tree.show(path)
    label_column, split_column = _find_columns(table, shown) if table else (None, None)
    if table is None or label_column is None:
        return []
    names = table.class_names(tree, label_column)
    items = []
    for image, number, cells in table.images(tree):
        label, folder = cells[label_column], posixpath.dirname(image)
        if label.lower() in _NO_LABEL:
            note = f"{shown}, line {number}: {quote(cells[table.path_column])} has no label"
            tree.problems.note(f"{note} ({quote(label)}). It was skipped.", f"{shown}: {label}")
            continue
        is_class = clean(posixpath.basename(folder)) == names[label]  # which may be "train"
        tags = table.split_of(tree, cells, split_column) or tree.tags(folder if is_class else image)
        items.append(Item(image, names[label], tags))
    return items


def _find_columns(table: Table, shown: str) -> tuple[int | None, int | None]:
    """Return the columns of the label and of the split."""
    others = set(range(min(len(table.header), 1000))) - {table.path_column}
    filled = [column for column in sorted(others) if table.values(column)]
    split = table.split_column()
    label = table.column(["label"], among=others)
    if label is None:
        label = table.column(LABEL_HEADINGS, among=filled)
    if label is not None:
        return label, split
    if split is None and len(filled) > 1:
        split = next((c for c in filled if all(map(usual_split, table.values(c)))), None)
    # pandas writes its row numbers first, under an empty heading.
    row_numbers = 0 if any(table.header) and not table.header[0] else None
    filled = [column for column in filled if column not in (split, row_numbers)]
    if len(filled) > 1:
        raise InputError(
            f"{shown}: has {len(filled)} columns that may hold the class. Give it a header row, "
            'and call the right one "label".'
        )
    return next(iter(filled), None), split


def _compare_with_folders(
    tree: Tree, path: str, items: list[Item], folders: dict[str, str]
) -> None:
    """A table of credits or notes must not take the place of the class folders."""
    items = [item for item in items if item.path in folders]
    differing = [
        item
        for item in items
        if item.name.casefold() not in clean(tree.relative(item.path)).casefold().split("/")
    ]
    if not differing or len(set(folders.values())) < 2:
        return
    is_meant = _is_meant(path)
    pairs = {(folders[item.path], item.name) for item in items}
    names, labels = map(set, zip(*pairs, strict=True))
    only_renames = len(pairs) == len(names) == len(labels)
    if only_renames and (is_meant or None not in map(parse_integer, labels)):
        return
    image, label, _ = differing[0]
    clash = (
        f"{tree.show(path)}: labels {tree.show(image)} {quote(label)}, but its folder says "
        f"{quote(folders[image])}. To use the folders as classes, move this file away."
    )
    if not is_meant:
        raise InputError(
            f"{clash} To use the file, give it in place of the folder, or name it labels.csv "
            "(train.csv and val.csv for splits)."
        )
    tree.problems.note(f"{clash} The file's labels were used.")
