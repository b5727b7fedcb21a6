"""Result files that cannot be written now, which must not end a long run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from chainer_mgpu._runtime.messages import warn
from chainer_mgpu.errors import RunError


class LaterWrites:
    """Warns once of a file that fails, and again only after it has worked in between.

    Attributes:
        owed: The files whose last write failed. The caller tries them again.
    """

    def __init__(self) -> None:
        self.owed: set[object] = set()

    @contextlib.contextmanager
    def trying(self, file: object) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if file not in self.owed:
                warn(f"{error} The run goes on, and writes it later.")
            self.owed.add(file)
        else:
            self.owed.discard(file)
