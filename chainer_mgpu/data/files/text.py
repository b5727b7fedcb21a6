"""Text files in the encodings and line ends that people's programs write."""

from __future__ import annotations

import contextlib
import itertools
import locale
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator

import chardet

from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.data.files.limits import MB
from chainer_mgpu.errors import InputError

ZEROS = bytes(8)
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_FOREIGN_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][\x40-\xff]*")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_UNDECODED = re.compile("(?<![^/])[^/\udc80-\udcff]*[\udc80-\udcff][^/]*")


def read_bytes(path: str, limit: int, shown: str) -> bytes:
    with reading(shown), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise InputError(
                f"{shown}: {size / MB:,.0f} MB is over the limit of {limit // MB:,} MB for this "
                "kind of file. Split it, or move it out of the data folder."
            )
        return file.read(size)


@contextlib.contextmanager
def reading(shown: str) -> Iterator[None]:
    """Turn the block's ``OSError`` into an ``InputError`` about ``shown``."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{shown}: cannot be read ({error.strerror or error}). Check the path, and close any "
            "program that holds the file."
        ) from error


def find_encoding(data: bytes, shown: str, tell: Callable[[str], None]) -> str:
    """Return the encoding of ``data``, and ``tell`` a warning unless it is one of Unicode's."""
    local = getattr(locale, "getencoding", locale.getpreferredencoding)().lower()
    usual = local if re.fullmatch(r"cp(874|9\d\d|125\d)", local) else "cp932"
    encoding = chardet.detect(
        _telling_part(data),
        include_encodings=(*_UNICODE, usual, "cp932", "cp1252"),
        no_match_encoding=usual,
        compat_names=False,
    )["encoding"]
    if encoding and encoding not in _UNICODE:
        tell(
            f"{shown}: is not Unicode, and was read as {encoding}. If its names come out garbled, "
            "save it again as UTF-8."
        )
    return encoding or "utf-8"


def _telling_part(data: bytes) -> bytes:
    """Tags and paths would outweigh the few words that show a file's code page."""
    if b"\0" in data[:256].rstrip(b"\0"):  # two or four bytes a character
        return data
    words = () if data.isascii() else itertools.islice(_FOREIGN_WORD.finditer(data), 1000)
    return b" ".join(word[0] for word in words)


def decode(data: bytes, shown: str, tell: Callable[[str], None], declared: str = "") -> str:
    """Return the text, with ``\\n`` line ends. ``declared`` is an encoding that it states."""
    if is_zeroed(data):
        raise zeroed_error(shown)
    with contextlib.suppress(UnicodeError, LookupError):
        text = data.decode(declared or find_encoding(data, shown, tell))
        text = text.lstrip("\ufeff").rstrip("\x1a\0")  # DOS's end mark, and padding
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(
        f"{shown}: is damaged, mixes encodings or is not text. Save it again as UTF-8."
    )


def is_zeroed(data: bytes) -> bool:
    """Whether text has become zero bytes. A few are part of UTF-32, or a writer's end mark."""
    return ZEROS in data or (len(data) > 0 and not any(data))


def zeroed_error(shown: str) -> InputError:
    return InputError(
        f"{shown}: is damaged: it has zero bytes in place of text, as a power cut leaves them. "
        "Restore it from a copy, or write it again."
    )


def clean(name: str) -> str:
    """A name without the differences that nobody can see."""
    if not name.isascii():
        name = _UNDECODED.sub(_decode_file_name, name)
        name = unicodedata.normalize("NFC", name.translate(_INVISIBLE))
    return " ".join(name.split())


def _decode_file_name(match: re.Match[str]) -> str:
    """Linux leaves names as bytes after unzipping a Windows archive, or in the C locale."""
    try:
        return decode(match[0].encode("utf-8", "surrogateescape"), "", lambda _: None)
    except ValueError:
        return match[0]


def content_lines(text: str) -> list[tuple[int, str]]:
    """The numbered, stripped lines that are neither blank nor a ``#`` comment."""
    lines = ((n, line.translate(_INVISIBLE).strip()) for n, line in enumerate(text.split("\n"), 1))
    return [(n, line) for n, line in lines if line and line != "#" and not line.startswith("# ")]


def to_number(value: object, where: str) -> float:
    """Read a number, also from text with a decimal comma or full-width digits."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
        text = unicodedata.normalize("NFKC", clean(value)).replace("\u2212", "-")
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
            raise InputError(
                f"{where}: the comma in {quote(value)} may mark thousands or decimals. Write the "
                "number with no comma, and a point for decimals."
            )
        with contextlib.suppress(ValueError):
            return float(text.replace(",", "."))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) < 1e300 else math.inf
    if value is None or value == "":
        raise InputError(f"{where}: the number is missing. Fill it in.")
    raise InputError(f"{where}: {quote(value)} is not a number. Correct it.")


def parse_integer(text: str) -> int | None:
    """The value of ``3``, ``003`` or a spreadsheet's ``3.0`` or ``3.0E+00``; not of ``3,000``."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+[01]\d", text):
        return int(float(text)) if float(text).is_integer() else None
    match = re.fullmatch(r"\+?(-?\d{1,18})(?:\.0*|,(?!000$)0*)?", text)
    return int(match[1]) if match else None
