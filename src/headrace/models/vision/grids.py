"""NumPy operations on a square feature map, which is stored as [side * side, channels]."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headrace.models.vision.chunking import FloatArray


def resize_bicubic(features: FloatArray, side: int) -> FloatArray:
    """Resizes to `side` by bicubic interpolation with antialiasing, as Pillow and PyTorch do."""
    old_side = math.isqrt(len(features))
    if old_side == side:
        return features
    distance = np.abs(np.arange(old_side) + 0.5 - (np.arange(side)[:, None] + 0.5) * old_side / side) / max(
        old_side / side, 1
    )
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = np.select([distance < 1, distance < 2], [near, far])
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    grid = features.reshape(old_side, old_side, -1)
    for _ in range(2):  # not BLAS, whose threads would compete with the kernels' and could change the summation order
        grid = np.einsum("no,oac->anc", weights, grid)
    return grid.reshape(side**2, -1)


def im2col(features: FloatArray, stride: int) -> FloatArray:
    """Unfolds the input of a zero-padded 3 x 3 convolution into [outputs, channels * 9], like its flattened weight."""
    side = math.isqrt(len(features))
    padded = np.pad(features.reshape(side, side, -1), ((1, 1), (1, 1), (0, 0)))
    return sliding_window_view(padded, (3, 3), axis=(0, 1))[::stride, ::stride].reshape(-1, 9 * features.shape[1])


def window_partition(features: FloatArray, window_size: int) -> FloatArray:
    """Reorders the rows by attention window. Windows that overhang the edge are padded with zeros."""
    side = math.isqrt(len(features))
    num_windows, padding = -(-side // window_size), -side % window_size
    padded = np.pad(features.reshape(side, side, -1), ((0, padding), (0, padding), (0, 0)))
    return padded.reshape(num_windows, window_size, num_windows, -1).swapaxes(1, 2).reshape(-1, features.shape[1])


def window_unpartition(features: FloatArray, window_size: int, side: int) -> FloatArray:
    """Undoes `window_partition`."""
    num_windows = -(-side // window_size)
    padded = (
        features.reshape(num_windows, num_windows, window_size, -1)
        .swapaxes(1, 2)
        .reshape(num_windows * window_size, num_windows * window_size, -1)
    )
    return padded[:side, :side].reshape(side**2, -1)
