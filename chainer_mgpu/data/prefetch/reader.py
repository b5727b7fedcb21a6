"""Reading examples under their own seeds, in this process or in a loader."""

from __future__ import annotations

import traceback
from typing import Any, NamedTuple

from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.data.base import Examples
from chainer_mgpu.data.prefetch.contents import find_generators
from chainer_mgpu.data.prefetch.sampling import seed_generators
from chainer_mgpu.errors import InputError, RunError

_SUBSTITUTE_STREAM = 2  # 0 and 1 seed the generators


class Unreadable(NamedTuple):
    """Stands for an example that raised an ``InputError``.

    Attributes:
        errors: The messages by index: the example's own, and those of substitutes that failed.
        substitute: A list of one example to use instead, or of none.
    """

    errors: dict[int, str]
    substitute: list[Any]


class Reader:
    """Waits for a drive that has dropped out, and for a file that is held."""

    def __init__(self, dataset: Examples, n_substitutes: int) -> None:
        self.dataset = dataset
        self.generators = find_generators(dataset)
        self._n_substitutes = n_substitutes
        self._has_read = False

    def read(self, index: int, *keys: int) -> Any:
        """A substitute depends on the draw's keys alone, so a resumed run picks the same one."""
        errors: dict[int, str] = {}
        for attempt in range(1 + self._n_substitutes):
            try:
                example = self._read_patiently(index, keys)
            except InputError as error:
                errors[index] = f"Example {index} of the data set: {error}"
                index = derive_seed(*keys, _SUBSTITUTE_STREAM, attempt) % len(self.dataset)
            else:
                return Unreadable(errors, [example]) if errors else example
        return Unreadable(errors, [])

    def _read_patiently(self, index: int, keys: tuple[int, ...]) -> Any:
        try:
            return files.patiently(lambda: self._read(index, keys), files.patience_to_read)
        except InputError as error:
            cause = files.system_error(error)
            if cause is None or not files.is_drive_away(cause):
                raise
            raise RunError(
                f"{cause.filename} cannot be read ({cause.strerror}), and its folder has gone. "
                "Connect its drive, and start the run again."
            ) from error

    def _read(self, index: int, keys: tuple[int, ...]) -> Any:
        seed_generators(*keys, own=self.generators)
        try:
            example = self.dataset[index]
        except InputError:
            raise
        except Exception as error:
            trace = traceback.format_exc().rstrip()
            failure = RunError(f"Example {index} of the data set raised an error:\n{trace}")
            # If no example has come yet, a wrong path is likelier than a drive worth waiting for.
            raise failure from (error if self._has_read else None)
        self._has_read = True
        return example
