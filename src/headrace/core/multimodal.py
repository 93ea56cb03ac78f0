"""Images as the engine sees them, and what a checkpoint asks of their preparation."""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct

FIRST_PSEUDO_TOKEN: Final = 1 << 62


class MultiModalItem(Struct, frozen=True, gc=False):
    """What the vision tower encodes in one go: a tile, a row of them or an image. It stands for `length` tokens."""

    token: int  # a hash of the size and the pixels, from `FIRST_PSEUDO_TOKEN` up and within int64
    start: int  # in the prompt
    length: int
    height: int
    width: int
    pixels: bytes  # RGB, row by row

    @property
    def end(self) -> int:
        return self.start + self.length


def overlapping(mm_items: Sequence[MultiModalItem], start: int, end: int) -> list[MultiModalItem]:
    return [mm_item for mm_item in mm_items if mm_item.start < end and start < mm_item.end]


def with_pseudo_tokens(prompt: list[int], mm_items: Sequence[MultiModalItem]) -> list[int]:
    """A copy in which different pictures read differently, so that the prefix cache tells them apart."""
    tokens = list(prompt)
    for mm_item in mm_items:
        tokens[mm_item.start : mm_item.end] = [mm_item.token] * mm_item.length
    return tokens


class TileLayout(Struct, frozen=True, tag=True):
    """An image is scaled, and cut into square tiles. A last tile shows all of it."""

    tile: int
    longest_edge: int | None  # None leaves its scale as it is
    split: bool  # without it, there is only the last tile


class DynamicResolutionLayout(Struct, frozen=True, tag=True):
    """An image stays whole, at about its own size and shape."""

    min_pixels: int
    max_pixels: int
    frames: int  # a patch holds this many copies of its pixels


class TileRowLayout(Struct, frozen=True, tag=True):
    """An image that is larger than a tile is stretched over a grid of them, and each row of tiles is a picture.

    A square view of all of it comes last. A token ends each line of a picture's tokens, and one more ends the view.
    """

    view: int
    tile: int
    tile_counts: tuple[int, int] | None  # the fewest and the most; without them, there is only the view
    background: tuple[int, int, int] | None  # fills the view around the image; None stretches the image instead


ImageLayout = TileLayout | DynamicResolutionLayout | TileRowLayout


class ImageInfo(Struct, frozen=True, kw_only=True):
    placeholder: int  # the token that holds a row's place in a prompt
    layout: ImageLayout
    patch: int  # pixels along its side
    merge: int  # patches along the side of a token
    resample: int  # Pillow's number for the filter
    # By channel, the tower reads `level * scale + offset`.
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    bare_chat: bool = False  # it was trained without a chat template, on images and then an instruction
    modes: tuple[tuple[str, ImageLayout], ...] = ()  # what a request may choose by name, in place of `layout`

    @property
    def cell(self) -> int:
        """Pixels along the side of a token."""
        return self.patch * self.merge

    def band_tokens(self, side: int, squares: int) -> int:
        """Of a `TileRowLayout`'s squares, side by side. Patches that fill no whole token still get one."""
        lines = -(-(side // self.patch) // self.merge)
        return lines * (squares * lines + 1)


class Patches(Struct, frozen=True):
    """An image that a gateway has resized, normalised and cut up already, as transformers' `pixel_values`."""

    values: bytes  # float32
    rows: int
    columns: int


class ImageError(ValueError):
    """The message goes on from the image's name, as in "is too large"."""


class EncodingError(Exception):
    """The vision tower failed on a picture, as for want of memory."""
