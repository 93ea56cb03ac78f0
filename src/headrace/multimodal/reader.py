"""Opens images from any source, and turns them into multimodal items, the vision encoder's inputs.

The items of recent image files are cached, because a chat sends its earlier images again with every turn.
"""

import threading
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from math import prod
from typing import Final

from msgspec import Struct
from PIL import Image

from headrace.core.multimodal import ImageInfo, ImageLayout, MultiModalItem, Patches
from headrace.multimodal import patches
from headrace.multimodal.files import ImageFile, check_bytes, from_base64
from headrace.multimodal.preprocessing import PreprocessPlan, make_mm_items, plan_preprocessing
from headrace.utils.lru import Lru

_CACHE_BYTES: Final = 128 << 20


class OpenImage(Struct, frozen=True):
    """An image that has been validated and planned, but not yet decoded."""

    plan: PreprocessPlan
    pixels: int  # the number of pixels before or after resizing, whichever is larger
    decode: Callable[[], Image.Image]
    digest: bytes | None = None  # the hash of the image's file, or None if it did not come as a file


class ImageReader:
    """Turns images into multimodal items in two steps.

    `open` validates an image cheaply, and `mm_items` decodes and resizes it. Both are thread-safe, and raise
    `ImageError`.
    """

    def __init__(self, info: ImageInfo, max_bytes: int, max_pixels: int) -> None:
        self._info = info
        self._max_bytes = max_bytes
        self._max_pixels = max_pixels
        self._lock = threading.Lock()
        self._cache: Lru[tuple[bytes, PreprocessPlan, str], list[MultiModalItem]] = Lru(_CACHE_BYTES)

    def open(self, source: object, layout: ImageLayout | None = None) -> OpenImage:
        if isinstance(source, Patches):
            size = patches.size_of(source, self._info)
            return OpenImage(PreprocessPlan((), size), prod(size), partial(patches.restore, source, self._info))
        if isinstance(source, str):
            source = from_base64(source, self._max_bytes)
        digest = None
        if isinstance(source, bytes):
            check_bytes(len(source), self._max_bytes)
            digest = sha256(source).digest()
        file = ImageFile(source, self._max_pixels)
        plan = plan_preprocessing(file.size, self._info, layout)
        return OpenImage(plan, max(prod(file.size), plan.num_pixels), file.decode, digest)

    def mm_items(self, image: OpenImage, salt: str) -> list[MultiModalItem]:
        if image.digest is None:
            return make_mm_items(image.decode(), image.plan, self._info, salt)
        key = (image.digest, image.plan, salt)
        with self._lock:
            if mm_items := self._cache.get(key):
                return mm_items
        mm_items = make_mm_items(image.decode(), image.plan, self._info, salt)
        with self._lock:
            self._cache.put(key, mm_items, len(salt) + sum(len(mm_item.pixels) for mm_item in mm_items))
        return mm_items
