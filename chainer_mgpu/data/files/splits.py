"""The usual names of splits, and the validation split that is made where there is none."""

from __future__ import annotations

import collections
import functools
import hashlib
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from chainer_mgpu._runtime.messages import printable, quote
from chainer_mgpu.data.files.copies import find_originals
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.errors import InputError

Tags = dict[str, frozenset[str]]  # for each file, the names of its splits

VALIDATION_SHARE = 0.2
_USUAL = {
    **dict.fromkeys(("train", "training", "学習", "学習用", "訓練", "訓練用"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val"),
    **dict.fromkeys(("検証", "検証用"), "val"),
    **dict.fromkeys(("test", "testing", "t10k", "テスト", "テスト用"), "test"),
    "trainval": "trainval",
}
_FILLERS = {
    *("obj", "data", "set", "dataset", "split", "seg", "list", "image", "images", "img", "imgs"),
    *("label", "labels", "annotation", "annotations", "instances", "coco", "データ"),
    *("jpegimages", "画像"),
}


@functools.lru_cache(maxsize=4096)
def usual_split(name: str, *, anywhere: bool = False) -> str | None:
    """Return ``train``, ``val``, ``test`` or ``trainval`` for names such as ``Valid`` or
    ``train2017``. With ``anywhere``, other words may stand beside it, as in ``cats_train``.
    """
    words = re.findall(r"t10k|[a-z]+|[^\x00-\x7f]+?(?=データ|[\x00-\x7f]|$)", name.lower())
    splits = [_USUAL[word] for word in words if word in _USUAL]
    if not splits or not (anywhere or all(w in _USUAL or w in _FILLERS for w in words)):
        return None
    return "trainval" if {"train", "val"} <= set(splits) else splits[0]


def is_generic(name: str) -> bool:
    """Whether a folder's name, such as ``images`` or ``train``, says nothing of what it shows."""
    return name.lower() in _FILLERS or usual_split(name) is not None


def split_tags(name: str, *, anywhere: bool = False) -> frozenset[str]:
    """The names under which a split called ``name`` can be asked for."""
    return frozenset({name.casefold(), usual_split(name, anywhere=anywhere) or name.casefold()})


@functools.lru_cache(maxsize=4096)
def folder_tags(folder: str) -> frozenset[str]:
    """The split of the innermost folder that names one, in a path relative to the root."""
    names = (name for name in reversed(folder.split("/")) if usual_split(name))
    return next(map(split_tags, names), frozenset())


def split_of(names: Iterable[str]) -> str | None:
    """The usual split that some of ``names`` stand for."""
    return min(filter(None, (usual_split(name, anywhere=True) for name in names)), default=None)


def apply_stated(own: Tags, stated: Tags) -> Tags:
    """Each image's splits, given that a ``stated`` split has those images alone."""
    decided = {usual_split(tag) for tags in set(stated.values()) for tag in tags} - {None}
    if "trainval" in decided:
        decided |= {"train", "val"}
    lost = {tags for tags in set(own.values()) if split_of(tags) in decided}
    kept = {image: frozenset() if tags in lost else tags for image, tags in own.items()}
    return {image: stated.get(image, tags) for image, tags in kept.items()}


class Splits:
    """Which examples each split holds.

    Args:
        tags: For each example, the splits that the data puts it in.
        keys: For each example, a name that survives moving the data and changing its format.
        find_equal: Gives the sets of equal pictures among some examples, by their positions.
        groups: For each example, its class, if a made split should hold every class.
    """

    def __init__(
        self,
        tags: Sequence[Collection[str]],
        keys: Sequence[str],
        find_equal: Callable[[list[int]], list[list[int]]],
        groups: Sequence[Hashable] | None = None,
    ) -> None:
        self._keys = keys
        self._find_equal = find_equal
        self._groups = groups
        self._copies: list[str] = []
        self.found: dict[str, set[int]] = collections.defaultdict(set)
        for i, names in enumerate(tags):
            for name in names:
                self.found[name].add(i)
        self.found = dict(self.found)

    def select(self, split: str | None, root: str, problems: Problems) -> list[int]:
        """Return the sorted indices of a split. ``None`` is every example."""
        if split is None:
            return list(range(len(self._keys)))
        name = str(split).casefold()
        if name in _USUAL or name not in self.found:
            name = _USUAL.get(name, name)
        if name in ("train", "val"):
            train, val = self._train_and_val
            self._note_doubts(root, problems)
            chosen = train if name == "train" else val
        elif name == "trainval" and name not in self.found:
            chosen = set().union(*self._train_and_val) - self.found.get("test", set())
        elif name in self.found:
            chosen = self.found[name]
        else:
            known = printable(", ".join(self.names()))
            raise InputError(f"{root}: has no split {quote(split)}. Use one of: {known}.")
        if not chosen:
            raise InputError(f"{root}: has no pictures for the split {quote(split)}. Add some.")
        return sorted(chosen)

    def _note_doubts(self, root: str, problems: Problems) -> None:
        train, val = self._train_and_val
        if train & val:
            problems.note(
                f"{root}: {len(train & val):,} pictures are in both train and val. Keep each in "
                "one split."
            )
        unused = set(range(len(self._keys))).difference(train, val, self.found.get("test", ()))
        for name, members in sorted(self.found.items()):
            if apart := unused & members:
                unused -= apart
                problems.note(
                    f"{root}: {len(apart):,} picture(s) are in the split {quote(name)}, which is "
                    "used only if you ask for it by name. To train on them, call it train.",
                    kind="other split",
                )
        if unused:
            problems.note(
                f"{root}: {len(unused):,} picture(s), such as {quote(self._keys[min(unused)])}, "
                "are in no split. Add them to one to use them."
            )
        if self._copies:
            problems.note(
                f"{root}: by their names, {len(self._copies):,} pictures are augmented copies, "
                f"such as {quote(self._copies[0])}. The made split keeps the copies of a photo on "
                "one side."
            )

    def made_side(self, split: str | None) -> str | None:
        """``train`` or ``val``, if ``split`` is that side of a split that we make."""
        name = _USUAL.get(str(split).casefold())
        return name if name in ("train", "val") and not self._given_val else None

    def names(self) -> list[str]:
        """The first few splits that can be asked for, each under one name."""
        return sorted({"train", "val", *(_USUAL.get(name, name) for name in self.found)})[:20]

    def origin_of_val(self) -> str:
        """In words, where ``val`` comes from."""
        if "val" in self.found:
            return "as given"
        if not self._given_val:
            return "made from the file names"
        if self._given_val == self.found.get("test"):
            return "the test split, as there is no val"
        return "what trainval has beyond train"

    @functools.cached_property
    def _given_train(self) -> set[int]:
        val, test = (self.found.get(name, set()) for name in ("val", "test"))
        return (
            self.found.get("train")
            or self.found.get("trainval", set()) - val
            or set(range(len(self._keys))) - val - test
        )

    @functools.cached_property
    def _given_val(self) -> set[int]:
        found = self.found
        rest = found.get("trainval", set()) - self._given_train
        return found.get("val") or rest or found.get("test", set())

    @functools.cached_property
    def _train_and_val(self) -> tuple[set[int], set[int]]:
        if self._given_val:
            return self._given_train, self._given_val
        originals = find_originals(self._keys)
        by_name = collections.defaultdict(list)
        for i in sorted(self._given_train, key=self._keys.__getitem__):
            by_name[originals.get(self._keys[i], i)].append(i)
        photos = list(by_name.values())
        self._copies = [self._keys[i] for photo in photos for i in photo[1:]]
        # Where no class has two different pictures, equal ones have to part.
        val = self._hold_out(self._join_equal(photos)) or self._hold_out(photos)
        return self._given_train - val, val

    def _join_equal(self, photos: list[list[int]]) -> list[list[int]]:
        """The photo with the shortest name leads, as copying adds to a name."""
        indices = [i for photo in photos for i in photo]
        photo_of = [number for number, photo in enumerate(photos) for _ in photo]
        joined: dict[int, set[int]] = {}
        for equal in self._find_equal(indices):
            numbers = {photo_of[position] for position in equal}
            numbers.update(*(joined.get(number, ()) for number in numbers))
            joined.update(dict.fromkeys(numbers, numbers))
        result = [photo for number, photo in enumerate(photos) if number not in joined]
        for numbers in {id(numbers): numbers for numbers in joined.values()}.values():
            order = sorted(numbers, key=lambda n: (len(self._keys[photos[n][0]]), n))
            result.append([i for number in order for i in photos[number]])
        return result

    def _hold_out(self, photos: list[list[int]]) -> set[int]:
        """A photo's side depends on its own name, so new images never move old ones."""
        groups = collections.defaultdict(list)
        for photo in photos:
            key = self._keys[photo[0]].encode("utf-8", "backslashreplace")
            score = int.from_bytes(hashlib.sha256(key).digest()[:8], "big") / 2**64
            groups[None if self._groups is None else self._groups[photo[0]]].append((score, photo))
        held: set[int] = set()
        for scores in groups.values():
            # Only a handful of photos can all fall on one side; then one is moved.
            count = min(max(sum(s[0] < VALIDATION_SHARE for s in scores), 1), len(scores) - 1)
            for _, members in sorted(scores)[:count]:
                held.update(members)
        return held
