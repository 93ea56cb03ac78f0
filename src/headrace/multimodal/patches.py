"""Turns a gateway's `pixel_values` back into the image that they were made from.

Some gateways preprocess images themselves. Headrace caches and encodes 8-bit pixels, so undoing that work lets these
images take the same path as any other.
"""

from typing import Final

import numpy as np
from PIL import Image

from headrace.core.multimodal import DynamicResolutionLayout, ImageError, ImageInfo, Patches
from headrace.multimodal.preprocessing import Size

_CHANNELS: Final = 3
_FLOAT32_BYTES: Final = 4
_TOLERANCE: Final = 0.1  # the allowed distance from a whole pixel value; float32's error is far smaller


def size_of(patches: Patches, info: ImageInfo) -> Size:
    """Validates the shape of `patches`, and returns the image's width and height."""
    if not isinstance(info.layout, DynamicResolutionLayout):
        raise ImageError("comes as `pixel_values`, but this model takes only files")
    count = patches.rows * patches.columns
    patch_bytes = _CHANNELS * info.layout.frames * info.patch_size**2 * _FLOAT32_BYTES
    if (
        patches.rows % info.merge_size
        or patches.columns % info.merge_size
        or len(patches.values) != count * patch_bytes
    ):
        raise ImageError("has `pixel_values` whose shape does not fit this model")
    if count * info.patch_size**2 > info.layout.max_pixels:
        raise ImageError(f"has `pixel_values` of more than {info.layout.max_pixels} pixels (--mm-process-config)")
    return patches.columns * info.patch_size, patches.rows * info.patch_size


def restore(patches: Patches, info: ImageInfo) -> Image.Image:
    """Undoes patching and normalization. Raises `ImageError` unless that gives exact 8-bit pixels."""
    merge, patch = info.merge_size, info.patch_size
    # Each token covers a square of `merge` by `merge` patches. The input's axes are [token row, token column, patch
    # row, patch column, channel, frame, y, x], where a patch's row and column count within its token. A still image is
    # repeated in every frame.
    shape = (patches.rows // merge, patches.columns // merge, merge, merge, _CHANNELS, -1, patch, patch)
    # The new order is [frame, token row, patch row, y, token column, patch column, x, channel].
    frames = np.frombuffer(patches.values, np.float32).reshape(shape).transpose(5, 0, 2, 6, 1, 3, 7, 4)
    with np.errstate(all="ignore"):
        values = (frames - np.array(info.offset, np.float32)) / np.array(info.scale, np.float32)
        rounded = values[0].round().clip(0, 0xFF)
        if not (np.abs(values - rounded) < _TOLERANCE).all():
            raise ImageError("has `pixel_values` that are not a still 8-bit image, normalized as this model's are")
    return Image.fromarray(rounded.astype(np.uint8).reshape(patches.rows * patch, patches.columns * patch, _CHANNELS))
