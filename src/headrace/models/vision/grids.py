"""NumPy operations on a square feature map, which is stored as [side * side, channels]."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from headrace.models.vision.chunking import FloatArray
from headrace.utils.integers import ceil_div


def resize_bicubic(features: FloatArray, side: int) -> FloatArray:
    """Resizes to `side` by bicubic interpolation with antialiasing, as Pillow and PyTorch do."""
    old_side = math.isqrt(len(features))
    if old_side == side:
        return features
    # `distance` and `weights` are [new side, old side]. Antialiasing widens the kernel when the grid shrinks.
    old_centers = np.arange(old_side) + 0.5
    new_centers = (np.arange(side)[:, None] + 0.5) * old_side / side
    distance = np.abs(old_centers - new_centers) / max(old_side / side, 1)
    # These are the two pieces of the Keys cubic kernel, with a = -0.5.
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = np.select([distance < 1, distance < 2], [near, far])
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    grid = features.reshape(old_side, old_side, -1)
    # Each pass resizes the first axis from (o)ld to (n)ew, and swaps it with the other axis (a). The channels (c) stay
    # last. Unlike a matmul, einsum avoids BLAS, whose threads would compete with the kernels' threads and could change
    # the order of the sums.
    for _ in range(2):
        grid = np.einsum("no,oac->anc", weights, grid)
    return grid.reshape(side**2, -1)


def sample_bilinear(features: FloatArray, coordinates: NDArray[np.float64]) -> FloatArray:
    """Interpolates at `coordinates`, [2 (row, column), points], which run from 0 at one corner to 1 at the other."""
    side = math.isqrt(len(features))
    fractions, whole = np.modf(coordinates * (side - 1))
    (top, left), (bottom, right) = whole.astype(np.intp), np.minimum(whole + 1, side - 1).astype(np.intp)
    down, across = fractions.astype(np.float32)[..., None]
    grid = features.reshape(side, side, -1)
    upper, lower = (grid[row, left] * (1 - across) + grid[row, right] * across for row in (top, bottom))
    return np.asarray(upper * (1 - down) + lower * down, np.float32)


def im2col(features: FloatArray, stride: int) -> FloatArray:
    """Unfolds the input of a zero-padded 3 x 3 convolution into [outputs, channels * 9], like its flattened weight."""
    side = math.isqrt(len(features))
    padded = np.pad(features.reshape(side, side, -1), ((1, 1), (1, 1), (0, 0)))
    # The view is [output row, output column, channels, 3, 3].
    return sliding_window_view(padded, (3, 3), axis=(0, 1))[::stride, ::stride].reshape(-1, 9 * features.shape[1])


def window_partition(features: FloatArray, window_size: int) -> FloatArray:
    """Reorders the rows by attention window. Windows that overhang the edge are padded with zeros."""
    side = math.isqrt(len(features))
    num_windows, padding = ceil_div(side, window_size), -side % window_size
    padded = np.pad(features.reshape(side, side, -1), ((0, padding), (0, padding), (0, 0)))
    # After the swap, the axes are [window row, window column, row within the window, window_size * channels].
    return padded.reshape(num_windows, window_size, num_windows, -1).swapaxes(1, 2).reshape(-1, features.shape[1])


def window_unpartition(features: FloatArray, window_size: int, side: int) -> FloatArray:
    """Undoes `window_partition`."""
    num_windows = ceil_div(side, window_size)
    # After the swap, the axes are [window row, row within the window, window column, window_size * channels].
    padded = (
        features.reshape(num_windows, num_windows, window_size, -1)
        .swapaxes(1, 2)
        .reshape(num_windows * window_size, num_windows * window_size, -1)
    )
    return padded[:side, :side].reshape(side**2, -1)
