"""Multimodal inputs as the engine sees them, and the image preprocessing that a checkpoint asks for."""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from headrace.utils.integers import ceil_div

# A pseudo-token is an id beyond any vocabulary, which is derived from the content of one multimodal item. The scheduler
# puts it at each of the item's positions in the prompt, so that the prefix cache can tell images apart.
FIRST_PSEUDO_TOKEN: Final = 1 << 62


class MultiModalItem(Struct, frozen=True, gc=False):
    """One input of the vision encoder: a tile, a row of tiles or an image. It takes `length` prompt tokens."""

    token: int  # its pseudo-token: a hash of the size and the pixels, from `FIRST_PSEUDO_TOKEN` up and within int64
    start: int  # the offset in the prompt
    length: int
    height: int
    width: int
    pixels: bytes  # the RGB bytes, row by row

    @property
    def end(self) -> int:
        return self.start + self.length


def overlapping(mm_items: Sequence[MultiModalItem], start: int, end: int) -> list[MultiModalItem]:
    return [mm_item for mm_item in mm_items if mm_item.start < end and start < mm_item.end]


def with_pseudo_tokens(prompt: list[int], mm_items: Sequence[MultiModalItem]) -> list[int]:
    """Returns a copy of `prompt` with each item's pseudo-token in place of its placeholders.

    The prefix cache can then tell different images apart.
    """
    tokens = list(prompt)
    for mm_item in mm_items:
        tokens[mm_item.start : mm_item.end] = [mm_item.token] * mm_item.length
    return tokens


class TileLayout(Struct, frozen=True, tag=True):
    """The image is scaled and cut into square tiles. A final tile holds a thumbnail of the whole image."""

    tile: int
    longest_edge: int | None  # the length that the longest edge is scaled to, or None to keep the image's size
    split: bool  # whether to cut tiles at all; if not, there is only the thumbnail


class DynamicResolutionLayout(Struct, frozen=True, tag=True):
    """The image is not tiled, and keeps roughly its own size and aspect ratio."""

    min_pixels: int
    max_pixels: int
    frames: int  # the number of copies of its pixels that a patch holds (the temporal patch size)


class TileRowLayout(Struct, frozen=True, tag=True):
    """An image larger than a tile is stretched over a grid of tiles, and each row of tiles is one item.

    A square global view of the image comes last. A newline token ends each line of an item's tokens, and a separator
    token ends the global view.
    """

    view: int  # the side of the global view in pixels
    tile: int
    tile_counts: tuple[int, int] | None  # the minimum and maximum number of tiles, or None for only the global view
    background: tuple[int, int, int] | None  # the color that pads the global view; None stretches the image instead


class SquareLayout(Struct, frozen=True, tag=True):
    """The image is stretched to a square, whatever its aspect ratio."""

    side: int


class TokenBudgetLayout(Struct, frozen=True, tag=True):
    """The image keeps roughly its aspect ratio, and is scaled up or down to as many tokens as `max_tokens` allows."""

    max_tokens: int


ImageLayout = TileLayout | DynamicResolutionLayout | TileRowLayout | SquareLayout | TokenBudgetLayout


class ImageFrame(Struct, frozen=True):
    """What the server puts around an image's placeholders, for a model whose chat template does not."""

    start: int
    end: int
    start_is_marker: bool = False  # whether a prompt marks an image with `start`, and not with the placeholder
    margin: str = ""  # text that goes on both sides before tokenizing, so it may merge with the text next to it


class ImageInfo(Struct, frozen=True, kw_only=True):
    placeholder: int  # the token that stands for one image embedding in a prompt
    layout: ImageLayout
    patch_size: int  # the patch size in pixels
    merge_size: int  # the number of patches along each side of the square that becomes one token
    resample: int  # Pillow's number for the filter
    # The vision encoder's input is `pixel * scale + offset`, for each channel.
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    bare_chat: bool = False  # whether the model expects images and then an instruction, with no chat template
    # The layouts that a request may choose by name, in place of `layout`.
    modes: tuple[tuple[str, ImageLayout], ...] = ()
    frame: ImageFrame | None = None
    # Whether an item's tokens attend to each other in both directions. A prefill chunk then cannot end inside an item.
    bidirectional: bool = False

    @property
    def marker(self) -> int:
        """The token that stands for a whole image in a prompt that is not yet expanded."""
        return self.frame.start if self.frame and self.frame.start_is_marker else self.placeholder

    @property
    def max_item_tokens(self) -> int:
        """The most tokens that an item takes. Only a `SquareLayout` and a `TokenBudgetLayout` have this property."""
        if isinstance(self.layout, SquareLayout):
            return (self.layout.side // self.cell) ** 2
        assert isinstance(self.layout, TokenBudgetLayout)
        return self.layout.max_tokens

    @property
    def cell(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.merge_size

    def tile_row_tokens(self, side: int, squares: int) -> int:
        """Returns the token count of a `TileRowLayout` row of `squares` tiles, each `side` pixels wide.

        Leftover patches that do not fill a token still get one.
        """
        lines = ceil_div(side // self.patch_size, self.merge_size)
        return lines * (squares * lines + 1)  # Each line of tokens ends with a newline token.


class Patches(Struct, frozen=True):
    """An image that a gateway has already resized, normalized and patchified, like transformers' `pixel_values`."""

    values: bytes  # float32
    rows: int
    columns: int


class ImageError(ValueError):
    """An image is unusable. The message continues a sentence that starts with its name, as in "is too large"."""


class EncodingError(Exception):
    """The vision encoder failed on an item, for example because it ran out of memory."""
