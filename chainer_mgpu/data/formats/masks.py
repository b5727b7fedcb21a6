"""Segmentation masks that lie among the photos of a classification set."""

from __future__ import annotations

import collections
import contextlib
import functools
import re

from PIL import Image

from chainer_mgpu.data.files.images import read_pixels
from chainer_mgpu.data.files.tree import Tree, stem
from chainer_mgpu.errors import InputError

_WORDS = r"masks?|gt|ground[ _-]?truths?|segmentations?|trimaps?|annotations?|labels"
_FOLDER = re.compile(rf"(?i)(?<![a-z])({_WORDS})(?![a-z])")
_ENDING = re.compile(rf"(?i)[ _.-]({_WORDS})(_\d+)?$")
_FILES_TRIED = 3


def without_masks(tree: Tree, images: list[str]) -> list[str]:
    """A mask is called one, is named after another picture, and has few colours.

    The name alone would not do, as "mask" and "no_mask" are common classes.
    """
    suspects = collections.defaultdict(list)
    is_named_so = functools.cache(lambda folder: _FOLDER.search(tree.relative(folder + "/")))
    for image in images:
        folder = image.rpartition("/")[0]
        if is_named_so(folder) or _ENDING.search(stem(image)):
            suspects[folder].append(image)
    suspected = {image for found in suspects.values() for image in found}
    photos = {stem(image) for image in tree.images if image not in suspected} if suspected else ()
    masks: set[str] = set()
    for folder, found in suspects.items():
        tried = found[:_FILES_TRIED]
        if all(_ENDING.sub("", stem(path)) in photos and _is_flat(path) for path in tried):
            masks.update(found)
            tree.problems.note(
                f"{tree.show(folder)}: holds {len(found):,} mask(s), such as "
                f"{tree.show(found[0])}. They were left out; if they are photos, rename them.",
                kind="masks",
            )
    return [image for image in images if image not in masks]


def _is_flat(path: str) -> bool:
    with contextlib.suppress(InputError):
        counts = sorted(Image.fromarray(read_pixels(path)).convert("L").histogram())
        return sum(counts[-16:]) >= 0.97 * sum(counts)  # JPEG blurs the edges
    return False
