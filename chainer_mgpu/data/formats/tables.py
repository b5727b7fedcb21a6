"""Tables whose rows name images, as scripts and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files import limits
from chainer_mgpu.data.files.images import has_image_extension
from chainer_mgpu.data.files.splits import split_tags, usual_split
from chainer_mgpu.data.files.text import clean, content_lines, parse_integer
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.formats.names import check_class_count
from chainer_mgpu.errors import InputError

LABEL_HEADINGS = (  # the most telling first
    *("label", "labels", "class", "classname", "labelname", "category", "choice", "target"),
    *("ラベル", "クラス", "分類", "カテゴリ", "classid", "labelid", "y"),
)
_SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "usage")
_KNOWN_HEADINGS = {*LABEL_HEADINGS, "file", "filename", "image", "imageid", "id", "path"}
_DELIMITERS = ("\t", ";", ",", "|", " ")
_ROWS_SAMPLED = 50

_Row = tuple[int, list[str]]  # a line's number and its cells


class Table(NamedTuple):
    """A file's rows. Each is at least as wide as the ``header``, whose cells may be empty."""

    path: str
    header: list[str]
    rows: list[_Row]
    path_column: int

    def column(self, headings: Iterable[str], among: Iterable[int] | None = None) -> int | None:
        """The column under the first of ``headings`` that the table has."""
        columns = range(len(self.header)) if among is None else among
        own = {heading(self.header[column]): column for column in sorted(columns, reverse=True)}
        return next((own[name] for name in headings if name in own), None)

    def values(self, column: int) -> set[str]:
        return {clean(cells[column]) for _, cells in self.rows} - {""}

    def split_column(self) -> int | None:
        """The column that is headed like a split's, and names some usual one."""
        named = [c for c, cell in enumerate(self.header) if heading(cell) in _SPLIT_HEADINGS]
        column = self.column(_SPLIT_HEADINGS, among=filter(self.values, named))
        return column if column is not None and any(map(usual_split, self.values(column))) else None

    def split_of(self, tree: Tree, cells: list[str], column: int | None) -> frozenset[str]:
        """The split that a row states, else the one that the file's name or folders state."""
        if column is None or not cells[column]:
            return tree.list_tags(self.path)
        return split_tags(cells[column])

    def class_names(self, tree: Tree, column: int) -> dict[str, str]:
        """The class of each label. A spreadsheet writes 3 as 3.0, so numbers get one spelling."""
        names, spellings = {}, dict[str, str]()
        for label in sorted(self.values(column)):
            number = parse_integer(label)
            names[label] = label if number is None else str(number)
            if (first := spellings.setdefault(names[label], label)) != label:
                tree.problems.note(
                    f"{tree.show(self.path)}: {quote(first)} and {quote(label)} count as one "
                    "class. If they are two, give them names that are not numbers."
                )
        check_class_count(len(spellings), tree.name)
        return names

    def images(self, tree: Tree) -> Iterator[tuple[str, int, list[str]]]:
        """Yield the image, line number and cells of each row, and report those with no image."""
        for number, cells in self.rows:
            if any(cells[len(self.header) :]):
                tree.problems.error(
                    f"{tree.show(self.path)}, line {number}: has more cells than the first row. "
                    "Put quotes around a value that holds the separator."
                )
            elif image := tree.listed_image(cells[self.path_column], self.path, f"line {number}"):
                yield image, number, list(map(clean, cells))


def heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def is_table(tree: Tree, path: str) -> bool:
    """Whether a file names images in one of several columns. It reports nothing."""
    with tree.problems.muted(), tree.problems.collecting():
        return _find_layout(tree, path, tree.read(path, limits.LIST_BYTES)) is not None
    return False


def read_table(tree: Tree, path: str) -> Table | None:
    """Return a file's table, or None if no column of it names images."""
    text = tree.read(path, limits.LIST_BYTES)
    layout = _find_layout(tree, path, text)
    if layout is None:
        return None
    delimiter, column = layout
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        message = f"{tree.show(path)}: is not valid CSV ({error}). Check its quotes."
        raise InputError(message) from None
    references = ("".join(cells[column : column + 1]) for _, cells in rows)
    are_data = (has_image_extension(r) or _names_image(tree, path, r) for r in references)
    first = next(itertools.compress(itertools.count(), are_data), None)
    if first is None:
        return None
    header, start = _find_header(rows[:first], rows[first:])
    width = max(len(header), len(rows[first][1]))
    rows = [row for row in rows[start:] if row[1] != header]
    for cells in (header, *(cells for _, cells in rows)):
        cells += [""] * (width - len(cells))
    return Table(path, header, rows, column)


def _find_header(above: list[_Row], data: list[_Row]) -> tuple[list[str], int]:
    """Among the rows above the first image, the header and the position of the row after it.

    It is the last of those with the most known headings. A title may stand above it, and rows
    whose image is missing below it; those share a label with the data.
    """
    header, start, most = [], 0, 0
    labels = {cell for _, cells in data[:1000] for cell in cells if not cell.isdecimal()} - {""}
    for position, (_, cells) in enumerate(above, 1):
        known = len(_KNOWN_HEADINGS.intersection(map(heading, cells)))
        if sum(map(bool, cells)) > 1 and known >= most and (known or labels.isdisjoint(cells)):
            header, start, most = cells, position, known
    return header, start


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    if delimiter == " ":
        for number, line in content_lines(text):
            yield number, _split_at_spaces(line)
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    start = 1
    for cells in reader:
        cells = [_unwrap(cell) for cell in cells]
        if reader.line_num > start and any(map(_holds_rows, cells)):
            raise csv.Error(f"the quote opened in line {start} takes in further rows")
        if any(cells) and not cells[0].startswith("# "):
            yield start, cells
        start = reader.line_num + 1


def _holds_rows(cell: str) -> bool:
    """A note may span lines, but file names after a line break mean a quote left open."""
    return any(map(has_image_extension, re.split(r"[\s,;|]", cell.partition("\n")[2])))


def _unwrap(cell: str) -> str:
    """Remove the ``="007"`` that keeps a spreadsheet from making a number, and single quotes."""
    cell = cell.strip().strip("\ufeff\u200b")
    match = re.fullmatch(r"=\"(.*)\"|'(.*)'", cell) if cell.endswith(("'", '"')) else None
    return (match[1] or match[2] or "") if match else cell


def _split_at_spaces(line: str) -> list[str]:
    """Both the path and the label may hold spaces, so cut where the file name ends."""
    words = list(itertools.islice(re.finditer(r"\S+", line), 100))
    ends = [word.end() for word in words if has_image_extension(word[0].strip('"'))]
    if not ends:
        return line.rsplit(maxsplit=1)
    if ends[0] == len(line) and parse_integer(words[0][0]) is not None:
        return line.split(maxsplit=1)  # the label comes first
    return [line[: ends[0]].strip('"'), line[ends[0] :].strip().strip('"')]


def _find_layout(tree: Tree, path: str, text: str) -> tuple[str, int] | None:
    """The delimiter and the column under which the most first rows name an image."""
    sample = [line for line in text[: limits.MB].split("\n") if line.strip()][:_ROWS_SAMPLED]
    scores = {}
    for delimiter in _DELIMITERS:
        rows = [cells for line in sample for cells in _sample_row(line, delimiter)]
        for column in range(min(max(map(len, rows), default=0), 100)):
            cells = [row[column] for row in rows if column < len(row) and sum(map(bool, row)) > 1]
            found = {cell for cell in cells if _names_image(tree, path, cell)}
            # A column of row numbers can also fit images called 1.jpg and 2.jpg.
            scores[delimiter, column] = (sum(map(has_image_extension, found)), len(found))
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and any(scores[best]) else None


def _sample_row(line: str, delimiter: str) -> list[list[str]]:
    try:
        return [cells for _, cells in _rows(line, delimiter)]
    except csv.Error:
        return []


def _names_image(tree: Tree, path: str, cell: str) -> bool:
    try:
        return bool(cell) and tree.find_image(cell, path) is not None
    except InputError:  # several fit, which is reported when the row is read
        return True
