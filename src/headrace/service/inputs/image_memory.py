"""The memory budget for the image files and pixels of unfinished requests. Use it only on the event loop."""

from collections.abc import Hashable
from typing import Self

from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.core.multimodal import MultiModalItem
from headrace.service.protocol import limits


class SharedImage(Struct):
    """One image's decoded pixels. Calls that send the same image share this object, so its memory is counted once."""

    nbytes: int
    ref_count: int = 0
    mm_items: list[MultiModalItem] | None = None  # None until it is decoded


class ImageMemory:
    """The bytes of image memory that all calls use together, and the decoded images that they share."""

    def __init__(self) -> None:
        self.used = 0
        self.images: dict[Hashable, SharedImage] = {}

    def reserve(self, nbytes: int) -> None:
        if self.used + nbytes > (limit := limits.MAX_LIVE_PIXEL_BYTES):
            raise RequestError(f"The images of unfinished requests would pass their limit of {limit} bytes.", 503)
        self.used += nbytes


class ImageReservation:
    """One call's share of the budget. Memory is reserved before it is used, and a call that does not fit gets a 503."""

    def __init__(self, memory: ImageMemory) -> None:
        self._memory = memory
        self._file_bytes = 0
        self._keys: list[Hashable] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def reserve_file(self, nbytes: int) -> None:
        self._memory.reserve(nbytes)
        self._file_bytes += nbytes

    def reserve_images(self, sizes: dict[Hashable, int]) -> dict[Hashable, SharedImage]:
        """Reserves memory for all of the images, or for none."""
        images = self._memory.images
        self._memory.reserve(sum(nbytes for key, nbytes in sizes.items() if key not in images))
        for key, nbytes in sizes.items():
            images.setdefault(key, SharedImage(nbytes)).ref_count += 1
        self._keys += sizes
        return {key: images[key] for key in sizes}

    def release(self) -> None:
        memory = self._memory
        for key in self._keys:
            memory.images[key].ref_count -= 1
            if not memory.images[key].ref_count:
                memory.used -= memory.images.pop(key).nbytes
        memory.used -= self._file_bytes
        self._file_bytes, self._keys = 0, []
