"""What the user reads: notes, warnings and errors, and values made fit for them."""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

from chainer_mgpu.errors import BAD_INPUT_EXIT_CODE, InputError, MgpuWarning

_INTERRUPTED_EXIT_CODE = 130
_respell: contextvars.ContextVar[Callable[[str], str]] = contextvars.ContextVar(
    "respell", default=str
)


@contextlib.contextmanager
def respelling(respell: Callable[[str], str]) -> Iterator[None]:
    """Messages name flags. Inside a Python call, they pass through ``respell`` first."""
    token = _respell.set(respell)
    try:
        yield
    finally:
        _respell.reset(token)


def tell(text: str) -> None:
    """Print a part of a command's output."""
    print(_respell.get()(text), flush=True)


def note(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe or terminal must not keep a run from saving
        print(_respell.get()(text), file=sys.stderr, flush=True)


def warn(text: str, stacklevel: int = 1) -> None:
    """``stacklevel`` counts as in ``warnings.warn``."""
    warnings.warn(_respell.get()(text), MgpuWarning, stacklevel=stacklevel + 1)


def exit_code_of(error: BaseException) -> int:
    return BAD_INPUT_EXIT_CODE if isinstance(error, InputError) else 1


def report_failure(error: BaseException) -> int:
    """Say in one line why a command ends, and return its exit code."""
    if isinstance(error, KeyboardInterrupt):
        note("Interrupted.")
        return _INTERRUPTED_EXIT_CODE
    note(f"error: {error}")
    return exit_code_of(error)


def join_few(items: Iterable[str], limit: int = 8) -> str:
    """Join the first few items and count the rest."""
    items = list(items)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def count_of(number: int, noun: str) -> str:
    """Such as "1 picture" and "1,200 pictures"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def quote(value: object) -> str:
    """A user's value for a message: in quotes, on one line, and short."""
    return f'"{printable(shorten(str(value), 60))}"'


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\u3000" else ascii(c)[1:-1] for c in text)
