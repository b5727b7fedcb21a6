"""A folder's images, by their paths and by the endings of their paths."""

from __future__ import annotations

import collections
import posixpath

from chainer_mgpu.data.files.images import has_image_extension
from chainer_mgpu.data.files.text import clean

_FEWEST_NAMESAKES_KEPT = 9  # frames of many videos, which are asked for again


class ImageIndex:
    """Look-ups ignore case and the extension. Each returns every image that fits."""

    def __init__(self, images: list[str]) -> None:
        self._by_path: dict[str, list[str]] = collections.defaultdict(list)
        self._by_name: dict[str, list[str]] = collections.defaultdict(list)
        self._namesakes: dict[str, dict[str, set[str]]] = {}
        for image in images:
            path = bare_key(image)
            self._by_path[path].append(image)
            self._by_name[path.rpartition("/")[2]].append(image)

    def has_name(self, name: str) -> bool:
        return bare_key(name) in self._by_name

    def at(self, folders: list[str], reference: str) -> list[str]:
        """The images at ``reference`` from the first of the ``folders``' keys that has any."""
        key = bare_key(reference)
        for folder in folders:
            if found := self._by_path.get(posixpath.normpath(posixpath.join(folder, key))):
                return found
        return []

    def ending_like(self, parts: list[str], shortest: int, source: str) -> set[str]:
        """The images whose path ends in the most ``parts``, in the folder nearest to ``source``."""
        index = self._index_namesakes(parts[-1])
        endings = ("/".join(parts[-length:]) for length in range(len(parts), shortest - 1, -1))
        found = next((index[ending] for ending in endings if ending in index), set())
        folder = path_key(source)
        while "/" in folder and len(found) > 1:
            folder = folder.rpartition("/")[0]
            if near := found & index.get(folder + "/", set()):
                return near
        return found

    def _index_namesakes(self, name: str) -> dict[str, set[str]]:
        """The images of one name, under each ending of their path and each folder above them."""
        if name in self._namesakes:
            return self._namesakes[name]
        index = collections.defaultdict(set)
        for image in self._by_name.get(name, ()):
            parts = bare_key(image).split("/")
            for cut in range(1, len(parts)):
                index["/".join(parts[cut:])].add(image)
                index["/".join(parts[:cut]) + "/"].add(image)
        if len(index.get(name, ())) >= _FEWEST_NAMESAKES_KEPT:
            self._namesakes[name] = index
        return index


def path_key(path: str) -> str:
    """A path as every system would spell it."""
    return clean(path).casefold()


def bare_key(path: str) -> str:
    """:func:`path_key` without an image's extension."""
    key = path_key(path)
    return key.rpartition(".")[0] if has_image_extension(key) else key
