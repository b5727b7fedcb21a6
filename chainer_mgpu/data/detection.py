"""Images with boxes, in any of the formats that labelling tools export."""

from __future__ import annotations

import argparse
import os

import numpy as np

from chainer_mgpu._runtime.messages import join_few, printable, quote
from chainer_mgpu.data.base import Dataset, to_img
from chainer_mgpu.data.files import images
from chainer_mgpu.data.files.contents import find_equal_files
from chainer_mgpu.data.files.depth import PixelRange, check_range
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.splits import Splits, apply_stated, split_of
from chainer_mgpu.data.files.tree import Tree, name_key, stem
from chainer_mgpu.data.formats import resized, unlabelled
from chainer_mgpu.data.formats.boxes import Labels, Record, proven_frame, to_arrays
from chainer_mgpu.data.formats.image_lists import find_lists, read_lists
from chainer_mgpu.data.formats.names import NOT_CLASSES, order_names
from chainer_mgpu.data.formats.readers import BOX_READERS
from chainer_mgpu.data.formats.unsupported import refuse_known
from chainer_mgpu.errors import InputError

_FRAMES = ("auto", "upright", "stored")

Annotation = tuple[np.ndarray, np.ndarray, np.ndarray]


def add_exif_flag(parser: argparse.ArgumentParser) -> None:
    """Add ``--exif-boxes``, which is None when it is left out."""
    parser.add_argument(
        "--exif-boxes",
        choices=["auto", "upright", "stored"],
        help="whether photos with an EXIF rotation were labelled upright or as they are stored",
    )


class DetectionDataset(Dataset):
    """Yields ChainerCV's ``(img, bbox, label)`` from a folder of labelled images.

    ``img`` is ``(3, H, W)`` float32 RGB from 0 to 255, ``bbox`` is ``(R, 4)`` float32
    ``(y_min, x_min, y_max, x_max)`` in pixels, and ``label`` is ``(R,)`` int32. ``R`` may be 0.
    As in ChainerCV, difficult and crowd boxes are left out; :meth:`annotation` has them.

    Args:
        root: The data folder, or one ``data.yaml``, COCO, CVAT or CSV file in it.
        split: A split's name, or None for every image. ``train`` and ``val`` always exist.
        exif_boxes: For photos with an EXIF rotation, whether boxes were drawn on the ``upright``
            or the ``stored`` image. ``auto`` reads it from the annotations.
        pixel_range: The values of 12-bit, 16-bit and float pictures that become black and white.
            The default is chosen from the data; ``"full"`` is each file type's whole range.

    Attributes:
        label_names: The classes, the same in every split.
        pixel_range: The range in use, the same in every split, or None. Keep it with the model.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str | None = None,
        *,
        exif_boxes: str = "auto",
        pixel_range: PixelRange | None = None,
    ) -> None:
        check_range(pixel_range)
        if exif_boxes not in _FRAMES:
            raise InputError(f"exif_boxes is {exif_boxes!r}. Use one of: {', '.join(_FRAMES)}.")
        problems = Problems()
        tree = Tree(root, problems)
        source = DetectionSource(tree, find_formats(tree))
        problems.raise_first_error(tree.name)
        loaded = source.load(source.splits.select(split, tree.name, problems), exif_boxes)
        if not loaded:
            raise InputError(f"{tree.name}: no picture can be read. {problems.notes[-1]}")
        problems.tell(tree.name)
        self.label_names = source.label_names
        self.pixel_range = images.range_for(source.paths, pixel_range)
        self.has_chosen_range = pixel_range is None
        self.made_side = source.splits.made_side(split)
        self._paths = [source.paths[i] for i in loaded]
        self._sizes = np.array([source.sizes[i] for i in loaded])
        # A few large arrays reach the loaders far faster than three for each image.
        self._columns = [np.concatenate(column) for column in zip(*loaded.values(), strict=True)]
        self._starts = np.cumsum([0, *(len(bbox) for bbox, _, _ in loaded.values())])

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        bbox, label, difficult = self.annotation(i)
        return to_img(self.read_pixels(i)), bbox[~difficult], label[~difficult]

    def annotation(self, i: int) -> Annotation:
        """Return every ``bbox`` and ``label`` and ``(R,)`` bool ``difficult``, reading no image."""
        i = self._position(i)
        bbox, label, difficult = (c[self._starts[i] : self._starts[i + 1]] for c in self._columns)
        return bbox.copy(), label.copy(), difficult.copy()

    def read_pixels(self, i: int) -> np.ndarray:
        """Return the image as ``(H, W, 3)`` uint8 RGB."""
        pixels = images.read_pixels(self.path(i), pixel_range=self.pixel_range)
        if pixels.shape[:2] != self.picture_size(i):
            raise InputError(
                f"{printable(self.path(i))}: its size has changed since the data was opened, so "
                "its boxes no longer fit. Put back the original, or start again."
            )
        return pixels

    def picture_size(self, i: int) -> tuple[int, int]:
        """Return the ``(H, W)`` of the image, without decoding it."""
        height, width = self._sizes[i].tolist()
        return height, width

    def path(self, i: int) -> str:
        return os.path.normpath(self._paths[i])


def find_formats(tree: Tree) -> dict[str, list[str]]:
    """Return the annotation files of each format that the folder holds, the preferred first."""
    found, taken = {}, set[str]()
    for name, reader in BOX_READERS.items():
        files = [path for path in reader.find_files(tree) if path not in taken]
        found[name] = [path for path in files if tree.entry in (None, path)]
        taken.update(files)
    return {name: files for name, files in found.items() if files}


class DetectionSource:
    """Everything that the annotations say, in all splits, before any image is opened."""

    def __init__(self, tree: Tree, formats: dict[str, list[str]]) -> None:
        self._tree = tree
        self._problems = tree.problems
        self.sizes: dict[int, tuple[int, int]] = {}
        if not formats:
            refuse_known(tree, tree.others)
            unknown = [tree.entry] if tree.entry else tree.files(".json", ".xml", ".csv")
            aside = f" ({tree.show(unknown[0])} is empty or in another format)" if unknown else ""
            raise InputError(
                f"{tree.name}: has {len(tree.images):,} pictures but no labels in one of these "
                f"formats: {join_few(BOX_READERS)}{aside}. Give the folder that holds both the "
                "pictures and their labels. For a folder of class folders, train a classifier."
            )
        self.format, labels = self._read(formats)
        self.records = self._assign_splits(labels)
        used = {box.name for record in self.records for box in record.boxes}
        self.label_names = order_names(tree, labels.names, used)
        if not used and (tree.problems.errors or not self.records):
            refuse_known(tree, [path for files in formats.values() for path in files])
        if not self.records or not self.label_names:
            tree.problems.raise_first_error(tree.name)
            cause = "no box in any file" if self.records else "no picture that its labels name"
            raise InputError(
                f"{tree.name}: was read as {self.format}, but has {cause}. Give the folder that "
                "holds both the pictures and their labels."
            )
        self.paths = [record.image for record in self.records]
        keys = list(map(name_key, self.paths))
        self.splits = Splits([record.tags for record in self.records], keys, self._find_equal)

    def _find_equal(self, indices: list[int]) -> list[list[int]]:
        return find_equal_files([self.paths[i] for i in indices])

    def load(self, indices: list[int], exif_boxes: str = "auto") -> dict[int, Annotation]:
        """Check each record against its image's header, and leave out unreadable images."""
        headers = {i: h for i in indices if (h := self._tree.header(self.paths[i]))}
        self._follow_resizing(headers)
        self.sizes = {i: header.upright_size for i, header in headers.items()}
        turned = {i: header for i, header in headers.items() if header.orientation != 1}
        frames = dict.fromkeys(turned, exif_boxes) if exif_boxes != "auto" else self._frames(turned)
        numbers = {name: number for number, name in enumerate(self.label_names)}
        loaded = {}
        for i, header in headers.items():
            frame = frames.get(i, "upright")
            if arrays := to_arrays(self.records[i], header, frame, numbers, self._problems):
                loaded[i] = arrays
        return loaded

    def _follow_resizing(self, headers: dict[int, images.ImageHeader]) -> None:
        """Scale the boxes of resized pictures, and take those in doubt out of ``headers``."""
        odd = [i for i in headers if resized.states_other_size(self.records[i], headers[i])]
        if not odd:
            return
        with self._problems.muted():  # all splits have a say, so that they are read alike
            pairs = [
                (r, headers.get(i) or self._tree.header(r.image))
                for i, r in enumerate(self.records)
            ]
        usual = resized.usual_size(
            (r, h) for r, h in pairs if h and resized.states_other_size(r, h)
        )
        for i in odd:
            if record := resized.follow(self.records[i], headers[i], usual, self._problems):
                self.records[i] = record
            else:
                del headers[i]

    def _frames(self, turned: dict[int, images.ImageHeader]) -> dict[int, str]:
        """A photo that proves nothing follows the others, if they agree: one tool made them."""
        proven = {i: proven_frame(self.records[i], header) for i, header in turned.items()}
        seen = {frame for frame in proven.values() if frame}
        usual = next(iter(seen)) if len(seen) == 1 else "upright"
        for i, frame in proven.items():
            if frame is None and len(seen) != 1 and self.records[i].boxes:
                self._problems.note(
                    f"{self.records[i].source}: the photo has an EXIF rotation, and nothing shows "
                    "whether it was labelled before or after turning. It was taken as labelled "
                    "upright; if check-data draws its boxes askew, use --exif-boxes stored "
                    '(exif_boxes="stored").'
                )
        return {i: frame or usual for i, frame in proven.items()}

    def _read(self, formats: dict[str, list[str]]) -> tuple[str, Labels]:
        """Read the first format, and the others for the pictures that it has no labels for."""
        tree = self._tree
        (format, files), *others = formats.items()
        labels = BOX_READERS[format].read(tree, files)
        for name, files in others:
            done = {split_of(record.tags or tree.tags(record.image)) for record in labels.records}
            of_files = {path: split_of(tree.tags(path) or {stem(path)}) for path in files}
            new = [path for path in files if of_files[path] not in {None, *done}]
            labelled = {record.image for record in labels.records}
            if self._labels_more(name, files, labelled):
                new = files
            elif None in done:
                new = []
            more = BOX_READERS[name].read(tree, new) if new else Labels([], [])
            records = [record for record in more.records if record.image not in labelled]
            if len(records) < len(more.records) or not new:
                self._problems.note(
                    f"{tree.name}: was read as {format}, and its {name} files, such as "
                    f"{tree.show(files[0])}, were not used for the same pictures. Move away the "
                    "kind you do not want."
                )
            if new:
                labels.records += records
                labels.names += more.names
                format += f" and {name}"
        return format, labels

    def _labels_more(self, format: str, files: list[str], labelled: set[str]) -> bool:
        """Whether files give boxes to a picture that is not ``labelled`` yet."""
        with self._problems.muted(), self._problems.collecting():
            records = BOX_READERS[format].read(self._tree, files).records
            return any(record.boxes and record.image not in labelled for record in records)
        return False

    def _one_for_each_image(self, records: list[Record]) -> dict[str, Record]:
        kept: dict[str, Record] = {}
        # A file named after the image wins over a stray copy that only mentions it.
        for record in sorted(records, key=lambda r: name_key(r.source) != name_key(r.image)):
            for box in [box for box in record.boxes if box.name in NOT_CLASSES]:
                record.boxes.remove(box)
                note = f"{record.source}: {quote(box.name)} is no class. Its box was skipped."
                self._problems.note(note, kind=box.name)
            first = kept.setdefault(record.image, record)
            first.tags |= record.tags
            if first is not record and sorted(box[1:] for box in first.boxes) != sorted(
                box[1:] for box in record.boxes
            ):
                self._problems.note(
                    f"{record.source}: labels {self._tree.show(record.image)}, as {first.source} "
                    "does, but differently. It was left out; remove one of the two."
                )
        return kept

    def _assign_splits(self, labels: Labels) -> list[Record]:
        """A split that ``data.yaml`` or a list states has those images alone."""
        tree, records = self._tree, self._one_for_each_image(labels.records)
        stated = labels.splits or read_lists(tree, find_lists(tree))
        if records and not tree.problems.errors:
            if labels.has_background:
                for image in unlabelled.find_background(tree, set(records), stated):
                    records[image] = Record(image, tree.show(image), [])
            if tree.entry is None or labels.splits:
                unlabelled.note_left_out(tree, set(records))
        own = {image: record.tags or tree.tags(image) for image, record in records.items()}
        for image, tags in apply_stated(own, stated).items():
            records[image].tags = tags
        return [records[image] for image in sorted(records)]
