"""Hard negative mining by selection, in place of ChainerCV's two sorts.

Each default box gets a 64-bit key: the bits of its loss, which order as the loss does since it is
not negative, followed by its index from the end. So no two keys are equal, and the hard negatives
are those from the n-th largest key up. On a GPU one block of threads finds that key for one image,
a byte at a time; the count n never leaves the device.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from chainer.backends import cuda

_THREADS = 256
_SOURCE = r"""
typedef unsigned long long Key;

__device__ Key key_of(const float* loss, int i, int n_box) {
    return ((Key)(__float_as_uint(loss[i]) & 0x7fffffffu) << 32) | (Key)(n_box - i);
}

extern "C" __global__ void mine_hard_negatives(
        const float* loss, const bool* positive, const int* n_wanted, int n_box, bool* mined) {
    __shared__ int histogram[256];
    __shared__ Key threshold;
    __shared__ int remaining;

    const long long row = (long long)blockIdx.x * n_box;
    loss += row;
    positive += row;
    mined += row;
    if (threadIdx.x == 0) {
        threshold = 0;
        remaining = n_wanted[blockIdx.x];
    }

    Key decided = 0;  // the bits of the threshold that are known
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (int digit = threadIdx.x; digit < 256; digit += blockDim.x) histogram[digit] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < n_box; i += blockDim.x) {
            const Key key = key_of(loss, i, n_box);
            if (!positive[i] && (key & decided) == threshold) {
                atomicAdd(&histogram[(key >> shift) & 255], 1);
            }
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            // With too few negatives every digit ends at 0, so all of them are mined.
            // With none wanted every digit stays at 255, which no key reaches.
            int digit = 255;
            while (digit > 0 && histogram[digit] < remaining) remaining -= histogram[digit--];
            threshold |= (Key)digit << shift;
        }
        decided |= (Key)255 << shift;
        __syncthreads();
    }

    for (int i = threadIdx.x; i < n_box; i += blockDim.x) {
        mined[i] = !positive[i] && key_of(loss, i, n_box) >= threshold;
    }
}
"""


def mine_hard_negatives(loss: Any, positive: Any, k: float, least: int = 0) -> Any:
    """Mark, in each image, the ``ceil(k * positives)`` negatives with the largest loss.

    Args:
        loss: ``(B, K)`` floats that are not negative, on the CPU or on the current GPU.
        positive: ``(B, K)`` booleans.
        k: Negatives for each positive.
        least: An image counts as having at least so many positives.

    Returns:
        ``(B, K)`` booleans.
    """
    xp = cuda.get_array_module(loss)
    n_image, n_box = loss.shape
    n_positive = xp.maximum(positive.sum(axis=1), least)
    n_wanted = xp.minimum(xp.ceil(n_positive * float(k)), n_box).astype(np.int32)
    loss = xp.ascontiguousarray(loss, dtype=np.float32)
    if xp is np:
        return _mine_on_cpu(loss, positive, n_wanted)
    mined = xp.empty(loss.shape, dtype=bool)
    arguments = loss, xp.ascontiguousarray(positive), n_wanted, np.int32(n_box), mined
    cuda.raw(_SOURCE, "mine_hard_negatives")((n_image,), (_THREADS,), arguments)
    return mined


def _mine_on_cpu(loss: np.ndarray, positive: np.ndarray, n_wanted: np.ndarray) -> np.ndarray:
    keys = np.abs(loss).view(np.int32).astype(np.int64) << 32 | np.arange(loss.shape[1], 0, -1)
    keys[positive] = 0
    mined = np.zeros(loss.shape, dtype=bool)
    for row in np.flatnonzero(n_wanted > 0):
        mined[row, np.argpartition(keys[row], -n_wanted[row])[-n_wanted[row] :]] = True
    return mined & ~positive
