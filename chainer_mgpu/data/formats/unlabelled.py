"""The images of a detection set that no label names: background, or left out with a warning."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Iterable

from chainer_mgpu.data.files.splits import usual_split
from chainer_mgpu.data.files.tree import Tree

_VOC_MASKS = re.compile(r"(?i)/segmentation(class|object)\w*$")


def find_background(tree: Tree, labelled: set[str], stated: dict[str, frozenset[str]]) -> set[str]:
    """Those that lie among labelled images, or that the data lists in a split."""
    splits = collections.defaultdict(set)
    for image in tree.images:
        for tag in stated.get(image, ()) if stated else tree.tags(image):
            splits[usual_split(tag)].add(image)
    folders = set(map(posixpath.dirname, labelled))
    beside = {image for image in tree.images if posixpath.dirname(image) in folders} - labelled
    apart = set(stated) - beside - labelled
    for split, images in splits.items():
        if split and images.isdisjoint(labelled):
            beside, apart = beside - images, apart - images
            if split != "test":  # which is often published without labels
                tree.problems.error(
                    f"{tree.name}: no picture of the {split} split, such as "
                    f"{tree.show(min(images))}, has a label file. Add its labels, or remove the "
                    "split."
                )
    for folder, images_there in _by_folder(apart).items():
        tree.problems.note(
            f"{tree.show(folder)}: has no label files, so its {len(images_there):,} picture(s) "
            "were taken to show no object. If they show some, add their labels."
        )
    return beside | apart


def note_left_out(tree: Tree, used: set[str]) -> None:
    for folder, images in _by_folder(set(tree.images) - used).items():
        if not _VOC_MASKS.search(folder):
            tree.problems.note(
                f"{tree.show(folder)}: {len(images):,} picture(s), such as {tree.show(images[0])}, "
                "have no annotation. They were left out; to train on one as background, save an "
                "annotation with no object."
            )


def _by_folder(images: Iterable[str]) -> dict[str, list[str]]:
    folders = collections.defaultdict(list)
    for image in sorted(images):
        folders[posixpath.dirname(image)].append(image)
    return folders
