"""Images with one label each, from class folders, lists, CSV or IDX files."""

from __future__ import annotations

import os

import numpy as np

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.base import Dataset, to_img
from chainer_mgpu.data.files import images
from chainer_mgpu.data.files.contents import find_equal_files, group_equal, mark_of
from chainer_mgpu.data.files.depth import PixelRange, check_range
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.splits import Splits, apply_stated, split_tags, usual_split
from chainer_mgpu.data.files.text import parse_integer
from chainer_mgpu.data.files.tree import Tree, name_key
from chainer_mgpu.data.formats import idx, unsupported
from chainer_mgpu.data.formats.class_folders import Item, check_folder_count, read_folders
from chainer_mgpu.data.formats.image_lists import read_lists
from chainer_mgpu.data.formats.label_lists import find_bare_lists
from chainer_mgpu.data.formats.names import is_names_file, names_at_root, order_names
from chainer_mgpu.data.formats.readers import CLASS_READERS
from chainer_mgpu.errors import InputError

_MOST_HEADERS_CHECKED = 50_000  # beyond this, opening every file would delay each start by minutes


class ClassificationDataset(Dataset):
    """Yields ``(img, label)``: ``(3, H, W)`` float32 RGB from 0 to 255, and an int32.

    Args:
        root: A folder with a folder for each class, with lists or CSV files of paths and labels,
            or with IDX files; or one such list.
        split: A split's name, or None for every image. ``train`` and ``val`` always exist.
        pixel_range: The values of 12-bit, 16-bit and float pictures that become black and white.
            The default is chosen from the data; ``"full"`` is each file type's whole range.

    Attributes:
        label_names: The classes, the same in every split.
        pixel_range: The range in use, the same in every split, or None. Keep it with the model.
        labels: ``(len(self),)`` int32.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str | None = None,
        *,
        pixel_range: PixelRange | None = None,
    ) -> None:
        check_range(pixel_range)
        check_folder_count(root)
        problems = Problems()
        tree = Tree(root, problems)
        source = ClassificationSource(tree)
        problems.raise_first_error(tree.name)
        indices = source.splits.select(split, tree.name, problems)
        if len(indices) <= _MOST_HEADERS_CHECKED:
            indices = source.readable(indices)
        if not indices:
            raise InputError(f"{tree.name}: no picture can be read. {problems.notes[-1]}")
        problems.tell(tree.name)
        self.label_names = source.label_names
        self.pixel_range = images.range_for(source.paths, pixel_range)
        self.has_chosen_range = pixel_range is None
        self.made_side = source.splits.made_side(split)
        self.labels = source.labels[indices]
        self._paths = [source.paths[i] for i in indices]
        self._pixels = None if source.pixels is None else source.pixels[indices]

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int) -> tuple[np.ndarray, np.int32]:
        return to_img(self.read_pixels(i)), self.labels[i]

    def read_pixels(self, i: int) -> np.ndarray:
        """Return the image as ``(H, W, 3)`` uint8 RGB."""
        if self._pixels is None:
            return images.read_pixels(self.path(i), pixel_range=self.pixel_range)
        return as_rgb(self._pixels[i])

    def path(self, i: int) -> str:
        """Return the image's file, or the IDX file that holds it."""
        return os.path.normpath(self._paths[i])


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """A new ``(H, W, 3)`` array from an IDX image with 1 or 3 channels."""
    return np.repeat(pixels, 3 // pixels.shape[2], axis=2)


class ClassificationSource:
    """Every labelled image, in all splits."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.pixels: np.ndarray | None = None
        other_names: set[str] = set()
        if pairs := idx.find_pairs(tree):
            self.format, self.items = "IDX", self._read_idx(pairs)
        else:
            self.format, self.items, other_names = _read_images(tree)
            self.items = self.items if tree.entry else _follow_lists(tree, self.items)
        self.paths = [item.path for item in self.items]
        listed = names_at_root(tree)
        renamed = self._name_numbers(other_names | {item.name for item in self.items}, listed)
        self.label_names = order_names(tree, listed, renamed.values())
        numbers = {name: number for number, name in enumerate(self.label_names)}
        self.labels = np.array([numbers[renamed[item.name]] for item in self.items], np.int32)
        if self.pixels is None:
            keys = [f"{item.name}/{name_key(item.path)}" for item in self.items]
        else:
            keys = [str(i) for i in range(len(self.items))]
        tags = [item.tags for item in self.items]
        self.splits = Splits(tags, keys, self._find_equal, self.labels.tolist())

    def _find_equal(self, indices: list[int]) -> list[list[int]]:
        if self.pixels is None:
            return find_equal_files([self.paths[i] for i in indices])
        return group_equal(mark_of(self.pixels[i].tobytes()) for i in indices)

    def readable(self, indices: list[int]) -> list[int]:
        """Leave out the files whose header shows them to be no image."""
        if self.pixels is not None:
            return indices
        return [i for i in indices if self._tree.header(self.paths[i])]

    def _name_numbers(self, used: set[str], listed: list[str]) -> dict[str, str]:
        """With a ``classes.txt``, labels that are numbers count its lines from 0."""
        same = {name: name for name in used}
        if used.intersection(listed) and any(parse_integer(name) is None for name in listed):
            used = used.difference(listed)  # one split may have names, and another numbers
        numbers = {name: parse_integer(name) for name in used}
        if not listed or used <= set(listed) or None in numbers.values():
            return same
        by_value = {parse_integer(name): name for name in listed}
        if set(numbers.values()) <= set(by_value):  # the names are themselves numbers, as in "01"
            return same | {name: by_value[number] for name, number in numbers.items()}
        for name, number in sorted(numbers.items()):
            if number not in range(len(listed)):
                raise InputError(
                    f"{self._tree.name}: has the label {name}, but its list of class names runs "
                    f"from 0 to {len(listed) - 1}. Number the labels from 0, or add the name."
                )
        return same | {name: listed[number or 0] for name, number in numbers.items()}

    def _read_idx(self, pairs: dict[str, tuple[str, str]]) -> list[Item]:
        splits = [usual_split(prefix, anywhere=True) for prefix in pairs]
        arrays = [idx.read_pair(self._tree, *pair) for pair in pairs.values()]
        if len(set(splits)) < len(splits) or len({p.shape[1:] for p, _ in arrays}) > 1:
            raise InputError(
                f"{self._tree.name}: holds the IDX files of several data sets. "
                "Give each set its own folder."
            )
        self.pixels = np.concatenate([pixels for pixels, _ in arrays])
        items = []
        for (path, _), split, (_, labels) in zip(pairs.values(), splits, arrays, strict=True):
            tags = split_tags(split) if split else frozenset()
            items += [Item(path, str(label), tags) for label in labels.tolist()]
        return items


def _read_images(tree: Tree) -> tuple[str, list[Item], set[str]]:
    """Return the format's name, its images, and the names of further classes."""
    for name, reader in CLASS_READERS.items():
        items, other_names = reader.read(tree)
        if items:
            items = _one_for_each_image(tree, items)
            return name, items if tree.entry else _add_other_splits(tree, items), other_names
        if tree.problems.errors:
            unsupported.refuse_known(tree, tree.files(".csv"))
            tree.problems.raise_first_error(tree.name)
    if items := read_folders(tree, tree.images):
        tree.problems.raise_first_error(tree.name)
        for video in tree.files(*images.VIDEOS):
            note = f"{tree.show(video)}: is a video, and was left out. {unsupported.TO_FRAMES}"
            tree.problems.note(note, kind="video")
        return "a folder for each class", items, set()
    unsupported.refuse_known(tree, tree.others)
    lists = [path for path in tree.files(".csv", ".tsv", ".txt") if not is_names_file(path)]
    aside = f" ({tree.show(lists[0])} has no row with a picture and a label)" if lists else ""
    raise InputError(
        f"{tree.name}: has {len(tree.images):,} pictures, but no class folders, IDX files, "
        f"or list that names them{aside}. Put each class in its own folder, or add a "
        'labels.csv with lines such as "images/001.jpg,cat". To find objects instead, train a '
        "detector on the folder that also holds their boxes."
    )


def _follow_lists(tree: Tree, items: list[Item]) -> list[Item]:
    stated = read_lists(tree, find_bare_lists(tree))
    tags = apply_stated({item.path: item.tags for item in items}, stated)
    return [item._replace(tags=tags[item.path]) for item in items]


def _one_for_each_image(tree: Tree, items: list[Item]) -> list[Item]:
    found: dict[str, Item] = {}
    for item in items:
        first = found.get(item.path, item)
        found[item.path] = first._replace(tags=first.tags | item.tags)
        if first.name != item.name:
            tree.problems.error(
                f"{tree.show(item.path)}: is listed as {quote(item.name)}, but also listed as "
                f"{quote(first.name)}. Keep one label for a picture."
            )
    return list(found.values())


def _add_other_splits(tree: Tree, items: list[Item]) -> list[Item]:
    """Class folders supply the splits that no list decides."""
    listed, names = {item.path for item in items}, {item.name for item in items}
    decided = {usual_split(tag) for item in items for tag in item.tags}
    rest = [image for image in tree.images if image not in listed]
    if all(item.tags for item in items):
        with tree.problems.muted():
            found = read_folders(tree, rest)
        if decided.isdisjoint({"train", "trainval"}):
            train = [item for item in found if not item.tags or "train" in item.tags]
            _check_same_classes(tree, {item.name for item in train}, names)
            items = [item._replace(tags=item.tags or split_tags("train")) for item in train] + items
            names.update(item.name for item in train)
        for split in sorted({"val", "test"} - decided):
            more = [item for item in found if split in item.tags]
            if any(item.name in names for item in more):  # unlike a competition's test/unknown
                items += more
    rest = sorted(set(rest).difference(item.path for item in items))
    if rest and not tree.problems.errors:
        tree.problems.note(
            f"{tree.name}: {len(rest):,} picture(s), such as {tree.show(rest[0])}, have no label "
            "in the lists. They were left out."
        )
    return items


def _check_same_classes(tree: Tree, folders: set[str], listed: set[str]) -> None:
    if folders and folders.isdisjoint(listed) and not names_at_root(tree):
        raise InputError(
            f"{tree.name}: has class folders such as {quote(min(folders))}, but its lists have "
            f"other labels, such as {quote(min(listed))}. Use the folders' names in the lists, or "
            "add a classes.txt whose first line is the name of label 0, and so on."
        )
