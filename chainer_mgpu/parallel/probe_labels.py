"""Find examples of different labels, which the probe's runs of examples may lack.

A loss that weighs each class by its count in the batch looks like a plain mean wherever the parts
have the classes in the whole's proportions, as when all examples have one class.
"""

from __future__ import annotations

import itertools
import numbers
import zlib
from typing import Any

import numpy as np
from chainer.backends import cuda

from chainer_mgpu.parallel.batch import Batch

_Row = dict[str, Any]  # an example's digests, by column
_NUMBERS = np.ndarray, cuda.ndarray, np.generic, numbers.Real


def find_contrasts(batch: Batch, columns: list[str] | None) -> tuple[list[int], list[str] | None]:
    """The examples that differ from the first in one of ``columns``, and the columns left over.

    ``columns`` are those that have had one value so far. None stands for all that may be labels.
    All ranks must call this together, and the positions count the examples of all.
    """
    if columns == [] or sum(batch.sizes) < 3:  # two examples always weigh the same
        return [], columns
    own = [_digests(example, columns) for example in batch.examples]
    rows: list[_Row] = list(itertools.chain(*batch.ranks.gather("the labels", own)))
    if columns is None:
        columns = [column for column in rows[0] if _may_be_labels(column, rows)]
    positions, uniform = set(), []
    for column in columns:
        others = (i for i, row in enumerate(rows) if row.get(column) != rows[0].get(column))
        position = next(others, None)
        if position is None:
            uniform.append(column)
        else:
            positions.add(position)
    return sorted(positions), uniform


def _may_be_labels(column: str, rows: list[_Row]) -> bool:
    """Single integers, or values that recur, as one-hot rows and empty masks do."""
    digests = {row.get(column) for row in rows}
    return isinstance(rows[0][column], int) or len(digests) < len(rows)


def _digests(example: Any, columns: list[str] | None) -> _Row:
    """An integer stands for itself."""
    if isinstance(example, tuple):
        example = dict(enumerate(example))
    if not isinstance(example, dict):
        return {}
    row: _Row = {}
    for key, value in example.items():
        is_wanted = columns is None or str(key) in columns
        if not (is_wanted and isinstance(value, _NUMBERS)):
            continue
        array = np.asarray(cuda.to_cpu(value))
        if array.size == 1 and array.dtype.kind in "biu":
            row[str(key)] = int(array.item())
        else:
            row[str(key)] = array.shape, zlib.crc32(array.tobytes())
    return row
