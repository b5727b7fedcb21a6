"""A data folder, listed once, and the search for the image that an annotation or list means."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import posixpath
import re

from chainer_mgpu._runtime.messages import printable, quote
from chainer_mgpu.data.files.image_index import ImageIndex, bare_key, path_key
from chainer_mgpu.data.files.images import (
    ImageHeader,
    has_image_extension,
    is_drawing,
    is_image,
    read_header,
)
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.splits import folder_tags, split_tags, usual_split
from chainer_mgpu.data.files.text import ZEROS, decode, is_zeroed, read_bytes, reading, zeroed_error
from chainer_mgpu.data.files.walking import walk
from chainer_mgpu.errors import InputError

_IMAGE_FOLDERS = ("images", "jpegimages", "../images", "../jpegimages")
_LABEL_FOLDER = re.compile(r"/(?:labels|annotations)(?=/|$)(?!.*/(?:labels|annotations)(?:/|$))")


class Tree:
    """The files under ``root``. Paths are absolute and joined with ``/`` on every system.

    Attributes:
        entry: ``root`` itself if it is a file; ``self.root`` is then its folder.
        name: ``root`` as the user wrote it, for messages.
        problems: Where every reader reports what it skips, assumes or cannot read.
    """

    def __init__(self, root: str | os.PathLike[str], problems: Problems) -> None:
        self.name = printable(os.fspath(root))
        self.problems = problems
        path = absolute(os.path.expanduser(root))
        if not os.fspath(root) or not os.path.exists(path):
            raise InputError(f"{self.name or quote('')}: no such folder or file. Check the path.")
        self.entry = None if os.path.isdir(path) else path
        if self.entry and extension(path) in (".zip", ".tar", ".tgz", ".7z", ".rar"):
            raise InputError(f"{self.name}: is an archive. Unpack it and give the folder.")
        self.root = path if self.entry is None else posixpath.dirname(path)
        if self.entry and path_key(posixpath.basename(self.root)) == "annotations":
            self.root = posixpath.dirname(self.root)  # COCO keeps its images beside this folder
        self.images: list[str] = []
        self.others: list[str] = []
        self.skipped: list[str] = []
        self._folders: list[str] = []
        self._folder_names: set[str] = set()  # of the folders under the root that hold images
        self._split_folders: frozenset[str] = frozenset()
        self._labelled_folders: dict[str, set[str]] = collections.defaultdict(set)  # by extension
        self.include(self.root)

    def include(self, folder: str) -> None:
        """Also list ``folder``, which a file of the data set points to."""
        known = tuple(os.path.normcase(other.rstrip("/") + "/") for other in self._folders)
        if os.path.normcase(folder + "/").startswith(known):
            return
        self._folders.append(folder)
        for parent, paths in itertools.groupby(walk(folder, self._skip), _folder_of):
            if not os.path.normcase(parent + "/").startswith(known):
                self._add_folder(list(paths))
        for path in filter(self.has_stem, self.files(".xml", ".txt", ".json")):
            self._labelled_folders[extension(path)].update(_homes(posixpath.dirname(path)))

    @functools.cached_property
    def _index(self) -> ImageIndex:
        """Class folders never need it."""
        return ImageIndex(self.images)

    def _skip(self, folder: str, why: str) -> None:
        self.skipped.append(folder)
        self.problems.note(why, kind="results")

    def _add_folder(self, paths: list[str]) -> None:
        images: list[str] = []
        for path in paths:
            (images if is_image(path) else self.others).append(path)
        # Drawings come in folders of their own; a stray one is found when its header is read.
        if images and is_drawing(images[0]):
            drawings = list(filter(is_drawing, images))
            images = sorted(set(images).difference(drawings))
            for drawing in drawings:
                self._note_drawing(drawing)
        if images:
            vars(self).pop("_index", None)
            self._folder_names.update(path_key(self.relative(images[0])).split("/")[-2:-1])
            self._split_folders |= self.tags(images[0])
        self.images += images

    def files(self, *extensions: str) -> list[str]:
        return [path for path in self.others if path.lower().endswith(extensions)]

    def named(self, *names: str) -> list[str]:
        """The files with one of these lower-case names; if a file was given, no other."""
        found = [path for path in self.others if posixpath.basename(path).lower() in names]
        return [path for path in found if self.entry in (None, path)]

    def relative(self, path: str) -> str:
        return path.removeprefix(self.root.rstrip("/") + "/")

    def show(self, path: str) -> str:
        """A path for messages."""
        return self.name if path == self.root else printable(self.relative(path))

    def read(self, path: str, limit: int) -> str:
        shown = self.show(path)
        return decode(read_bytes(path, limit, shown), shown, self.note_encoding)

    def note_encoding(self, message: str) -> None:
        self.problems.note(message, kind=message.rpartition(": ")[2])

    def _note_drawing(self, path: str) -> None:
        self.skipped.append(path)
        self.problems.note(
            f"{self.show(path)}: is a drawing of predictions, so it was left out. Keep such "
            "pictures apart from the data.",
            kind="drawing",
        )

    def header(self, image: str) -> ImageHeader | None:
        """Return an image's header, or None if the image is left out."""
        try:
            header = read_header(image, self.show(image))
        except InputError as error:
            self.problems.note(f"{error} The picture was left out.")
            return None
        if header.is_drawing:
            self._note_drawing(image)
            return None
        return header

    def head(self, path: str) -> str:
        """The ASCII of a file's start in lower case, which is enough to tell its format."""
        with reading(self.show(path)), open(path, "rb") as file:
            start = file.read(8192)
        if is_zeroed(start[-len(ZEROS) :]):  # it may fit no format, and so go unnoticed
            self.problems.error(str(zeroed_error(self.show(path))))
        return start.replace(b"\0", b"").decode("ascii", "ignore").lower()

    def tags(self, path: str) -> frozenset[str]:
        """The split that a file's folders name."""
        relative = self.relative(path)
        return folder_tags("/".join(relative.split("/")[-3 if relative == path else 0 : -1]))

    def list_tags(self, path: str) -> frozenset[str]:
        """The split that a list's own name states, as ``cats_train.csv`` does, or its folders."""
        if usual_split(stem(path), anywhere=True):
            return split_tags(stem(path), anywhere=True)
        return self.tags(path)

    def locate(self, path: str) -> str | None:
        """Return the file or folder that Windows, which ignores case, would open for ``path``."""
        if os.path.isdir(path) or os.path.isfile(path):
            return path
        depth, key = path.count("/") + 1, path_key(path)
        folders = {posixpath.dirname(image) for image in self.images}
        starts = {"/".join(known.split("/")[:depth]) for known in (*folders, *self.others)}
        return min((start for start in starts if path_key(start) == key), default=None)

    def has_stem(self, path: str) -> bool:
        """Whether some image has the name of this annotation file."""
        return self._index.has_name(stem(path))

    def find_image(self, reference: str, source: str, subset: str = "") -> str | None:
        """Return the image that the file ``source`` calls ``reference``, or None.

        The reference may lack its extension or have a wrong one, differ in case, and be a path
        on the machine where it was written. Among namesakes, the folder ``subset`` decides.
        """
        reference = reference.strip().replace("\\", "/")
        found = self._as_written(reference, source) or self._by_ending(reference, source)
        if len(found) > 1 and subset:
            found = self._by_ending(f"{subset}/{reference}", source) or found
        return self._only(found, reference, source, "")

    def listed_image(self, reference: str, source: str, place: str, subset: str = "") -> str | None:
        """:meth:`find_image` for an entry of a file, which reports a miss or a tie."""
        with self.problems.collecting():
            if reference and (image := self.find_image(reference, source, subset)):
                return image
            where = f"{self.show(source)}, {place}"
            self.problems.note(f"{where}: there is no picture {quote(reference)}. It was skipped.")
        return None

    def image_of(self, source: str, stated: str = "") -> str | None:
        """Return the image of a label file's own name, else the ``stated`` one, else None."""
        stated = stated.replace("\\", "/")
        for reference in filter(None, (stem(source), stated)):
            found = self._as_written(reference, source)
            if not found:
                folder = "" if "/" in reference else posixpath.dirname(self.relative(source))
                found = self._by_ending(posixpath.join(folder, reference), source)
                # A namesake in a folder that has labels of its own is another picture.
                taken = self._labelled_folders[extension(source)]
                found = [
                    image for image in found if path_key(posixpath.dirname(image)) not in taken
                ]
            if found and reference != stem(source):
                self.problems.note(
                    f"{self.show(source)}: no picture has this file's name, so it was taken to "
                    f"label {quote(stated)}, which it names. To confirm it, give both one name.",
                    kind="labels of another name",
                )
            if found:
                return self._only(found, reference, source, stated)
        self.problems.note(f"{self.show(source)}: its picture is missing. The file was left out.")
        return None

    def _as_written(self, reference: str, source: str) -> list[str]:
        homes = _homes(posixpath.dirname(source))
        beside = (f"{homes[0]}/{name}" for name in _IMAGE_FOLDERS)
        if found := self._index.at([*homes, path_key(self.root), *beside], reference):
            return found
        if has_image_extension(reference) and (os.path.isabs(reference) or ".." in reference):
            outside = absolute(os.path.join(posixpath.dirname(source), reference))
            if os.path.isfile(outside):
                return [outside]
        return []

    def _by_ending(self, reference: str, source: str) -> list[str]:
        """The images whose path ends most like ``reference``, in the nearest folder with any."""
        parts = bare_key(reference).split("/")
        # If the reference's folder is here, a namesake in another folder is another picture.
        shortest = 2 if self._folder_names.intersection(parts[-2:-1]) else 1
        found = self._index.ending_like(parts, shortest, source)
        # So is one in another split's folder, if the reference's split has a folder too.
        split = folder_tags("/".join(parts[-3:-1])) or self.tags(source)
        if not split and not self.has_stem(source):
            split = frozenset({usual_split(stem(source), anywhere=True) or ""})
        if split & self._split_folders - {"trainval"}:
            found = {i for i in found if not self.tags(i) or self.tags(i) & {"trainval", *split}}
            found = {image for image in found if self.tags(image) & split} or found
        return sorted(found)

    def _only(self, images: list[str], reference: str, source: str, stated: str) -> str | None:
        """Of ``a.jpg`` and ``a.png``, a name with its extension says which. A tie is an error."""
        if len(images) <= 1:
            return next(iter(images), None)
        for name in (reference, stated):
            ending = "/" + posixpath.basename(name)
            exact = [image for image in images if image.endswith(ending)]
            exact = exact or [
                image for image in images if path_key(image).endswith(path_key(ending))
            ]
            if len(exact) == 1:
                return exact[0]
        raise InputError(
            f"{self.show(source)}: {quote(reference)} may be {self.show(images[0])} or "
            f"{self.show(images[1])}. Rename or remove one of them."
        )


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def absolute(path: str) -> str:
    return os.path.abspath(path).replace(os.sep, "/")


def stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def extension(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def name_key(path: str) -> str:
    """An image's name as every system and format would spell it."""
    return path_key(stem(path))


@functools.lru_cache(maxsize=1024)
def _homes(folder: str) -> tuple[str, ...]:
    """Where the images of the labels in ``folder`` usually are."""
    key = path_key(folder)
    return key, *(_LABEL_FOLDER.sub(name, key) for name in ("/images", "/jpegimages"))
