"""Text files that name the images of a split: VOC's ImageSets and Darknet's ``train.txt``."""

from __future__ import annotations

import collections
import itertools
import posixpath
import re
from collections.abc import Iterator

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.splits import Tags, split_tags, usual_split
from chainer_mgpu.data.files.text import content_lines
from chainer_mgpu.data.files.tree import Tree, stem
from chainer_mgpu.errors import InputError

_IMAGE_SETS = re.compile(r"(?i)/imagesets(/main)?/[^/]+$")


def find_lists(tree: Tree) -> Tags:
    """Return each list with the split that it stands for."""
    folders = collections.defaultdict(list)
    for path in tree.files(".txt"):
        # The other folders of ImageSets belong to other tasks, such as segmentation.
        is_loose = "imagesets/" not in tree.relative(path).lower() and not tree.has_stem(path)
        if _IMAGE_SETS.search(path) or (is_loose and usual_split(stem(path))):
            folders[posixpath.dirname(path)].append(path)
    lists = {}
    for paths in folders.values():
        # VOC has cat_train.txt beside train.txt, and VoTT has only the first kind.
        names = {stem(path).lower() for path in paths}
        per_class = {name for name in names if _is_per_class(name, names)}
        has_plain = any(map(usual_split, names - per_class))
        for path in paths:
            if stem(path).lower() not in per_class:
                lists[path] = split_tags(stem(path))
            elif not has_plain:
                lists[path] = split_tags(stem(path).rpartition("_")[2])
    return lists


def _is_per_class(name: str, siblings: set[str]) -> bool:
    label, _, split = name.rpartition("_")
    if label == "train" and usual_split(split):  # one of VOC's twenty classes
        return split != "val" or "train_train" in siblings
    return bool(label and usual_split(split) and not usual_split(name))


def read_lists(tree: Tree, lists: Tags) -> Tags:
    """Return the splits that the lists put each image in."""
    listed: Tags = {}
    for path, tags in lists.items():
        with tree.problems.collecting():
            for image in read_list(tree, path):
                listed[image] = tags.union(listed.get(image, ()))
    return listed


def read_list(tree: Tree, path: str) -> Iterator[str]:
    """Yield the images that a list names."""
    # A list in ImageSets means the images of its own VOC folder, not those of another year.
    source = _IMAGE_SETS.sub("/Annotations/" + posixpath.basename(path), path)
    lines = content_lines(tree.read(path, limits.LIST_BYTES))
    if not lines and usual_split(stem(path)) in ("train", "val"):  # tools leave test.txt empty
        tree.problems.note(f"{tree.show(path)}: is empty, so it was not used. List pictures in it.")
    for number, line in lines:
        where = f"{tree.show(path)}, line {number}"
        names = (line.strip('"'), re.sub(r"\s(-?1|0)$", "", line))
        # Last, look with no regard to the list's split, which need not match the folder's name.
        tries = itertools.product((source, f"{tree.root}/list"), names)
        try:
            image = next(filter(None, (tree.find_image(name, at) for at, name in tries)), None)
        except InputError as error:
            raise InputError(f"{where}:{str(error).partition(':')[2]}") from None
        if image:
            yield image
        else:
            tree.problems.note(f"{where}: there is no picture {quote(line)}. The line was skipped.")
