"""The host half of ChainerCV's non-maximum suppression on a GPU, without a compiler."""

import numpy as np


def _nms_gpu_post(
    mask: np.ndarray, n_bbox: int, threads_per_block: int, col_blocks: int
) -> tuple[np.ndarray, int]:
    """Keep each box that no earlier kept box overlaps.

    `mask` is ``(n_bbox * col_blocks,)`` uint64: for each box, one bit for each later box that
    it overlaps. Returns the kept indices as int32, and their number.
    """
    rows = np.ascontiguousarray(mask, "<u8").reshape(n_bbox, col_blocks)
    kept = []
    suppressed = 0
    for index in range(n_bbox):
        if not suppressed >> index & 1:
            kept.append(index)
            suppressed |= int.from_bytes(rows[index].tobytes(), "little")
    return np.array(kept, np.int32), len(kept)
