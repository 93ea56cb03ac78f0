"""Tables and convolutions over a square grid of rows."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headrace.models.vision.passes import Rows


def resized(rows: Rows, side: int) -> Rows:
    """Bicubic with antialiasing, as in Pillow and PyTorch."""
    old = math.isqrt(len(rows))
    if old == side:
        return rows
    distance = np.abs(np.arange(old) + 0.5 - (np.arange(side)[:, None] + 0.5) * old / side) / max(old / side, 1)
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = np.select([distance < 1, distance < 2], [near, far])
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    grid = rows.reshape(old, old, -1)
    for _ in range(2):  # not by BLAS, whose threads would compete with the kernels' and could change the sums' order
        grid = np.einsum("no,oac->anc", weights, grid)
    return grid.reshape(side**2, -1)


def neighbourhoods(rows: Rows, stride: int) -> Rows:
    """What a 3 x 3 convolution with a margin of zeros multiplies, in the order of its flattened weight."""
    side = math.isqrt(len(rows))
    padded = np.pad(rows.reshape(side, side, -1), ((1, 1), (1, 1), (0, 0)))
    return sliding_window_view(padded, (3, 3), axis=(0, 1))[::stride, ::stride].reshape(-1, 9 * rows.shape[1])


def into_windows(rows: Rows, window: int) -> Rows:
    """Window by window, with zeros where the last ones overhang."""
    side = math.isqrt(len(rows))
    count, margin = -(-side // window), -side % window
    padded = np.pad(rows.reshape(side, side, -1), ((0, margin), (0, margin), (0, 0)))
    return padded.reshape(count, window, count, -1).swapaxes(1, 2).reshape(-1, rows.shape[1])


def out_of_windows(rows: Rows, window: int, side: int) -> Rows:
    count = -(-side // window)
    padded = rows.reshape(count, count, window, -1).swapaxes(1, 2).reshape(count * window, count * window, -1)
    return padded[:side, :side].reshape(side**2, -1)
