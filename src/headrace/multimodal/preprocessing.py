"""Resizes and cuts an image. The sizes, the order of resizes and their rounding are those of transformers."""

import math
from hashlib import sha256
from typing import Final

from msgspec import Struct
from PIL import Image

from headrace.core.multimodal import (
    FIRST_PSEUDO_TOKEN,
    DynamicResolutionLayout,
    ImageError,
    ImageInfo,
    ImageLayout,
    MultiModalItem,
    TileLayout,
    TileRowLayout,
)

Size = tuple[int, int]  # width and height

_LONGEST_TILED_EDGE: Final = 4096
_MOST_ELONGATION: Final = 200
_FENCE: Final = "<fake_token_around_image>"


class Cut(Struct, frozen=True):
    """What becomes of an image of some size."""

    resizes: tuple[Size, ...]  # one after the other
    mm_item: Size  # of each tile, and of the whole image that comes last
    rows: int = 0  # of tiles
    columns: int = 0

    @property
    def count(self) -> int:
        return self.rows * self.columns + 1

    @property
    def pixels(self) -> int:
        return math.prod(self.mm_item) * self.count

    def lengths(self, info: ImageInfo) -> list[int]:
        """Each picture's tokens. A margin that fills no patch has none."""
        return [math.prod(side // info.cell for side in self.mm_item)] * self.count

    def parts(self, image: Image.Image, info: ImageInfo) -> list[Image.Image]:
        for size in self.resizes:
            image = image.resize(size, info.resample)
        return [*self._tiles(image), image.resize(self.mm_item, info.resample)]

    def _tiles(self, image: Image.Image) -> list[Image.Image]:
        width, height = self.mm_item
        corners = [(column * width, row * height) for row in range(self.rows) for column in range(self.columns)]
        return [image.crop((left, top, left + width, top + height)) for left, top in corners]

    def labelled(self, marker: str) -> str:
        """How a tiled image reads in a prompt, with one `marker` for each picture."""
        tiles = "\n".join(
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{marker}" for column in range(self.columns))
            for row in range(self.rows)
        )
        whole = f"{_FENCE}<global-img>{marker}{_FENCE}"
        return f"{tiles}\n\n{whole}" if tiles else whole


class _BandedCut(Cut, frozen=True, kw_only=True):
    """Its `mm_item` is a band, and the bands make one column."""

    layout: TileRowLayout
    shown: Size  # the image within the view

    @property
    def pixels(self) -> int:
        return math.prod(self.mm_item) * self.rows + self.layout.view**2

    def lengths(self, info: ImageInfo) -> list[int]:
        width, tile = self.mm_item
        return [info.band_tokens(tile, width // tile)] * self.rows + [info.band_tokens(self.layout.view, 1) + 1]

    def parts(self, image: Image.Image, info: ImageInfo) -> list[Image.Image]:
        bands = [band for size in self.resizes for band in self._tiles(image.resize(size, info.resample))]
        side, (width, height) = self.layout.view, self.shown
        view = Image.new("RGB", (side, side), self.layout.background or 0)
        view.paste(image.resize(self.shown, info.resample), ((side - width) // 2, (side - height) // 2))
        return [*bands, view]


def plan_cut(size: Size, info: ImageInfo, layout: ImageLayout | None = None) -> Cut:
    layout = layout or info.layout
    if isinstance(layout, TileRowLayout):
        return _banded(size, layout)
    if isinstance(layout, DynamicResolutionLayout):
        return Cut((), _fitted(size, layout, info.cell))
    return _tiled(size, layout)


def cut_up(image: Image.Image, cut: Cut, info: ImageInfo, salt: str) -> list[MultiModalItem]:
    """Each picture starts at 0. Equal pixels under another `salt` share nothing in the engine."""
    mm_items = []
    for part, length in zip(cut.parts(image, info), cut.lengths(info), strict=True):
        pixels, digest = part.tobytes(), sha256(repr((salt, part.size, length)).encode())
        digest.update(pixels)
        token = FIRST_PSEUDO_TOKEN + int.from_bytes(digest.digest()) % FIRST_PSEUDO_TOKEN
        mm_items.append(MultiModalItem(token, 0, length, part.height, part.width, pixels))
    return mm_items


def _banded(size: Size, layout: TileRowLayout) -> Cut:
    tile, scale = layout.tile, layout.view / max(size)
    width, height = (max(round(side * scale), 1) if layout.background else layout.view for side in size)
    if layout.tile_counts is None or max(size) <= tile:
        return _BandedCut((), (tile, tile), layout=layout, shown=(width, height))
    columns, rows = _grid(size, tile, *layout.tile_counts)
    band = (columns * tile, tile)
    return _BandedCut(((columns * tile, rows * tile),), band, rows, 1, layout=layout, shown=(width, height))


def _grid(size: Size, tile: int, fewest: int, most: int) -> Size:
    """The one nearest in shape. A tie goes to more tiles, as long as the image has over half of their pixels."""
    aspect, counts = size[0] / size[1], range(fewest, most + 1)
    grids = [(columns, count // columns) for count in counts for columns in range(1, count + 1) if not count % columns]
    nearest = min(abs(aspect - columns / rows) for columns, rows in grids)
    first, *later = ((columns, rows) for columns, rows in grids if abs(aspect - columns / rows) == nearest)
    return [first, *(grid for grid in later if 2 * math.prod(size) > math.prod(grid) * tile**2)][-1]


def _fitted(size: Size, layout: DynamicResolutionLayout, cell: int) -> Size:
    if max(size) / min(size) > _MOST_ELONGATION:
        raise ImageError(f"has {size[0]} x {size[1]} pixels, but the limit of its aspect ratio is {_MOST_ELONGATION}")
    sides = [round(side / cell) * cell for side in size]
    if math.prod(sides) > layout.max_pixels:
        shrink = math.sqrt(math.prod(size) / layout.max_pixels)
        sides = [max(1, math.floor(side / shrink / cell)) * cell for side in size]
    elif math.prod(sides) < layout.min_pixels:
        grow = math.sqrt(layout.min_pixels / math.prod(size))
        sides = [math.ceil(side * grow / cell) * cell for side in size]
    return sides[0], sides[1]


def _tiled(size: Size, layout: TileLayout) -> Cut:
    tile, resizes = layout.tile, []
    if layout.longest_edge:
        size = _scaled(size, layout.longest_edge, 2)
        if max(size) > _LONGEST_TILED_EDGE:
            size = _scaled(size, _LONGEST_TILED_EDGE, 1)
        resizes.append(size)
    if not layout.split:
        return Cut(tuple(resizes), (tile, tile))
    size = _scaled(size, _round_up(max(size), tile), tile, least=tile)
    grid = (size[1] // tile, size[0] // tile) if max(size) > tile else (0, 0)
    return Cut((*resizes, size), (tile, tile), *grid)


def _scaled(size: Size, longest: int, multiple: int, least: int = 1) -> Size:
    """The shorter side is rounded down to a pixel, and then up to a `multiple`."""
    aspect = size[0] / size[1]
    shorter = max(_round_up(int(longest / aspect if aspect >= 1 else longest * aspect), multiple), least)
    return (longest, shorter) if aspect >= 1 else (shorter, longest)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
