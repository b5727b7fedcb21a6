"""The data of train.py: a JSON Lines file of {"text": ..., "label": ...}, read lazily."""

import collections
import json
import random
import unicodedata
import warnings
import zlib

import numpy as np

from chainer_mgpu import InputError, MgpuWarning
from chainer_mgpu.datasets import JsonLinesDataset

MOST_CHARACTERS = 4000  # the rarer ones share the code 0
MOST_LABELS = 1000


class Reviews:
    """Yields int32 (codes, label), shaped (length,) and (), for its `rows` of the file."""

    def __init__(self, path, text_key, label_key, max_length):
        self.path = path
        self.keys = text_key, label_key
        self.max_length = max_length
        self.records = JsonLinesDataset(path)
        self.rows = np.arange(len(self.records))
        self.codes, self.labels = {}, {}

    def read(self, i):
        """The text and the name of its label."""
        record = self.records[int(self.rows[i])]
        text, label = (record.get(key) if isinstance(record, dict) else None for key in self.keys)
        if not isinstance(text, str) or not isinstance(label, (str, int, float)) or label == "":
            raise InputError(
                f'{self.path}, record {self.rows[i] + 1}: expected a text in "{self.keys[0]}" and '
                f'a label in "{self.keys[1]}". Mend it, or pass --text-key and --label-key.'
            )
        if isinstance(label, float) and label.is_integer():  # pandas writes 1 as 1.0
            label = int(label)
        text, name = (unicodedata.normalize("NFKC", str(value)) for value in (text, label))
        return text[: self.max_length], name.strip()

    def survey(self):
        """The common characters and the label names, from one pass that keeps no record."""
        characters, names = collections.Counter(), set()
        for i in range(len(self)):
            text, name = self.read(i)
            characters.update(text)
            names.add(name)
        return "".join(sorted(dict(characters.most_common(MOST_CHARACTERS)))), names

    def encode_with(self, alphabet, label_names):
        self.codes = {character: code for code, character in enumerate(alphabet, start=1)}
        self.labels = {name: label for label, name in enumerate(label_names)}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        text, name = self.read(i)
        codes = [self.codes.get(character, 0) for character in text] or [0]
        return np.array(codes, np.int32), np.int32(self.labels[name])


def load(path, val_path, *options, alphabet=None):
    """(train, val, alphabet, label_names). With no `val_path`, about a tenth validates."""
    train, val = Reviews(path, *options), Reviews(val_path or path, *options)
    if val_path is None:
        # A record decides its own side, so new ones move no old one, and equal ones stay together.
        records = (json.dumps(train.read(i)).encode() for i in range(len(train)))
        draws = np.fromiter(map(zlib.crc32, records), np.int64)
        is_val = draws <= max(draws.min(), 2**32 // 10)
        val.rows, train.rows = np.flatnonzero(is_val), np.flatnonzero(~is_val)
    common, names = train.survey()
    alphabet = alphabet or common
    label_names = sorted(names | val.survey()[1])
    if not (len(names) >= 2 and len(label_names) <= MOST_LABELS and len(val)):
        raise InputError(
            f"{path} gives {len(train)} training records with {len(names)} different labels, and "
            f"{len(val)} to validate. This example needs both kinds and 2 to {MOST_LABELS} labels."
        )
    spellings = {}
    for name in label_names:
        other = spellings.setdefault(name.casefold().rstrip("."), name)
        if other != name:
            message = f'{path} has both "{other}" and "{name}", which count as two labels.'
            warnings.warn(message, MgpuWarning, stacklevel=1)
    train.encode_with(alphabet, label_names)
    val.encode_with(alphabet, label_names)
    return train, val, alphabet, label_names


def write_reviews(folder, count=2010):
    """Writes made-up reviews to reviews.jsonl. A "not" turns the verdict, so order matters."""
    pick = random.Random(0).choice
    verdicts = [["bad", "dull", "awful", "poor"], ["good", "great", "lovely", "fine"]]
    with open(folder / "reviews.jsonl", "w", encoding="utf-8") as file:
        for _ in range(count):
            praises, negated = pick([False, True]), pick([False, False, True])
            words = [
                pick(["", "well, ", "to be honest, "]) + pick(["the film", "this café", "it"]),
                "was not" if negated else "was",
                pick(verdicts[praises]) + pick(["", ".", "!", " today."]),
            ]
            label = "positive" if praises != negated else "negative"
            print(json.dumps({"text": " ".join(words), "label": label}), file=file)
