"""Opens images of every kind, and remembers the pictures of recent files: a chat sends them again with each turn."""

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
from headrace.multimodal.preprocessing import Cut, cut_up, plan_cut
from headrace.utils.lru import Lru

_REMEMBERED_BYTES: Final = 128 << 20


class OpenImage(Struct, frozen=True):
    """Not yet decoded."""

    cut: Cut
    pixels: int  # before or after resizing, whichever has more
    decode: Callable[[], Image.Image]
    digest: bytes | None = None  # of its file


class ImageReader:
    """Safe on any thread. Its methods raise `ImageError`."""

    def __init__(self, info: ImageInfo, max_bytes: int, max_pixels: int) -> None:
        self._info = info
        self._max_bytes = max_bytes
        self._max_pixels = max_pixels
        self._lock = threading.Lock()
        self._recent: Lru[tuple[bytes, Cut, str], list[MultiModalItem]] = Lru(_REMEMBERED_BYTES)

    def open(self, source: object, layout: ImageLayout | None = None) -> OpenImage:
        if isinstance(source, Patches):
            size = patches.size_of(source, self._info)
            return OpenImage(Cut((), size), prod(size), partial(patches.restore, source, self._info))
        if isinstance(source, str):
            source = from_base64(source, self._max_bytes)
        digest = None
        if isinstance(source, bytes):
            check_bytes(len(source), self._max_bytes)
            digest = sha256(source).digest()
        file = ImageFile(source, self._max_pixels)
        cut = plan_cut(file.size, self._info, layout)
        return OpenImage(cut, max(prod(file.size), cut.pixels), file.decode, digest)

    def mm_items(self, image: OpenImage, salt: str) -> list[MultiModalItem]:
        if image.digest is None:
            return cut_up(image.decode(), image.cut, self._info, salt)
        key = (image.digest, image.cut, salt)
        with self._lock:
            if mm_items := self._recent.get(key):
                return mm_items
        mm_items = cut_up(image.decode(), image.cut, self._info, salt)
        with self._lock:
            self._recent.put(key, mm_items, len(salt) + sum(len(mm_item.pixels) for mm_item in mm_items))
        return mm_items
