"""Resizes and tiles an image. The sizes, the order of resizes and their rounding match transformers'.

The result is a list of multimodal items. An item is the pixels that the vision encoder takes as one input: a tile, a
row of tiles, or the *global view*, which is the whole image resized.
"""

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
    SquareLayout,
    TileLayout,
    TileRowLayout,
    TokenBudgetLayout,
)
from headrace.utils.integers import ceil_div

Size = tuple[int, int]  # width and height

_MAX_TILED_EDGE: Final = 4096
_MAX_ASPECT_RATIO: Final = 200
_IMAGE_BOUNDARY: Final = "<fake_token_around_image>"


class PreprocessPlan(Struct, frozen=True):
    """How an image of a given size is resized and split into multimodal items: its tiles, then the whole image."""

    resizes: tuple[Size, ...]  # the sizes that the image is resized to, one after another
    item_size: Size  # the size of each tile, and of the whole image that follows them
    rows: int = 0  # the number of rows of tiles, or 0 if the image is not tiled
    columns: int = 0

    @property
    def num_items(self) -> int:
        return self.rows * self.columns + 1

    @property
    def num_pixels(self) -> int:
        return math.prod(self.item_size) * self.num_items

    def token_counts(self, info: ImageInfo) -> list[int]:
        """Returns each item's number of tokens. Edge pixels that fill no patch get none."""
        return [math.prod(side // info.cell for side in self.item_size)] * self.num_items

    def item_images(self, image: Image.Image, info: ImageInfo) -> list[Image.Image]:
        for size in self.resizes:
            image = image.resize(size, info.resample)
        return [*self._tiles(image), image.resize(self.item_size, info.resample)]

    def _tiles(self, image: Image.Image) -> list[Image.Image]:
        width, height = self.item_size
        corners = [(column * width, row * height) for row in range(self.rows) for column in range(self.columns)]
        return [image.crop((left, top, left + width, top + height)) for left, top in corners]

    def prompt_text(self, marker: str) -> str:
        """Returns the prompt text of a tiled image, with one `marker` for each item."""
        tiles = "\n".join(
            "".join(f"{_IMAGE_BOUNDARY}<row_{row + 1}_col_{column + 1}>{marker}" for column in range(self.columns))
            for row in range(self.rows)
        )
        global_image = f"{_IMAGE_BOUNDARY}<global-img>{marker}{_IMAGE_BOUNDARY}"
        return f"{tiles}\n\n{global_image}" if tiles else global_image


class _TileRowPlan(PreprocessPlan, frozen=True, kw_only=True):
    """The plan for a `TileRowLayout`. Each item is a whole row of tiles, so `columns` is at most 1."""

    layout: TileRowLayout
    view_size: Size  # the size of the image inside the padded global view

    @property
    def num_pixels(self) -> int:
        return math.prod(self.item_size) * self.rows + self.layout.view**2

    def token_counts(self, info: ImageInfo) -> list[int]:
        width, tile = self.item_size
        # The global view has one extra token, the separator that ends it.
        return [info.tile_row_tokens(tile, width // tile)] * self.rows + [info.tile_row_tokens(self.layout.view, 1) + 1]

    def item_images(self, image: Image.Image, info: ImageInfo) -> list[Image.Image]:
        tile_rows = [tile_row for size in self.resizes for tile_row in self._tiles(image.resize(size, info.resample))]
        side, (width, height) = self.layout.view, self.view_size
        view = Image.new("RGB", (side, side), self.layout.background or 0)
        view.paste(image.resize(self.view_size, info.resample), ((side - width) // 2, (side - height) // 2))
        return [*tile_rows, view]


def plan_preprocessing(size: Size, info: ImageInfo, layout: ImageLayout | None = None) -> PreprocessPlan:
    layout = layout or info.layout
    if isinstance(layout, TileRowLayout):
        return _plan_tile_rows(size, layout)
    if isinstance(layout, DynamicResolutionLayout):
        return PreprocessPlan((), _smart_resize(size, layout, info.cell))
    if isinstance(layout, SquareLayout):
        return PreprocessPlan((), (layout.side, layout.side))
    if isinstance(layout, TokenBudgetLayout):
        return PreprocessPlan((), _fill_token_budget(size, layout.max_tokens, info.cell))
    return _plan_tiles(size, layout)


def make_mm_items(image: Image.Image, plan: PreprocessPlan, info: ImageInfo, salt: str) -> list[MultiModalItem]:
    """Resizes and splits the image into its items. Each has `start` 0, until it is placed in a prompt.

    `salt` is hashed with the pixels, so that requests with different salts share no cache entry for the same image.
    """
    mm_items = []
    for part, length in zip(plan.item_images(image, info), plan.token_counts(info), strict=True):
        pixels, digest = part.tobytes(), sha256(repr((salt, part.size, length)).encode())
        digest.update(pixels)
        # The item's tokens get an id outside the vocabulary that is a hash of its pixels, so that the prefix cache can
        # tell images apart.
        token = FIRST_PSEUDO_TOKEN + int.from_bytes(digest.digest()) % FIRST_PSEUDO_TOKEN
        mm_items.append(MultiModalItem(token, 0, length, part.height, part.width, pixels))
    return mm_items


def _plan_tile_rows(size: Size, layout: TileRowLayout) -> PreprocessPlan:
    tile, scale = layout.tile, layout.view / max(size)
    width, height = (max(round(side * scale), 1) if layout.background else layout.view for side in size)
    if layout.tile_counts is None or max(size) <= tile:
        return _TileRowPlan((), (tile, tile), layout=layout, view_size=(width, height))
    columns, rows = _closest_grid(size, tile, *layout.tile_counts)
    tile_row = (columns * tile, tile)
    return _TileRowPlan(((columns * tile, rows * tile),), tile_row, rows, 1, layout=layout, view_size=(width, height))


def _closest_grid(size: Size, tile: int, min_tiles: int, max_tiles: int) -> Size:
    """Returns the (columns, rows) closest to the image's aspect ratio.

    A tie goes to the grid with more tiles, as long as the image has over half as many pixels as that grid.
    """
    aspect, counts = size[0] / size[1], range(min_tiles, max_tiles + 1)
    grids = [(columns, count // columns) for count in counts for columns in range(1, count + 1) if not count % columns]
    nearest = min(abs(aspect - columns / rows) for columns, rows in grids)
    first, *later = ((columns, rows) for columns, rows in grids if abs(aspect - columns / rows) == nearest)
    well_filled = [grid for grid in later if 2 * math.prod(size) > math.prod(grid) * tile**2]
    return well_filled[-1] if well_filled else first


def _smart_resize(size: Size, layout: DynamicResolutionLayout, cell: int) -> Size:
    """Rounds each side to a multiple of `cell`, keeping the area within the layout's limits."""
    if max(size) / min(size) > _MAX_ASPECT_RATIO:
        raise ImageError(f"has {size[0]} x {size[1]} pixels, but the limit of its aspect ratio is {_MAX_ASPECT_RATIO}")
    sides = [round(side / cell) * cell for side in size]
    if math.prod(sides) > layout.max_pixels:
        shrink = math.sqrt(math.prod(size) / layout.max_pixels)
        sides = [max(1, math.floor(side / shrink / cell)) * cell for side in size]
    elif math.prod(sides) < layout.min_pixels:
        grow = math.sqrt(layout.min_pixels / math.prod(size))
        sides = [math.ceil(side * grow / cell) * cell for side in size]
    return sides[0], sides[1]


def _fill_token_budget(size: Size, max_tokens: int, cell: int) -> Size:
    """Scales a size to the area of `max_tokens` cells, and rounds each side down to whole cells.

    An image that is too thin for that becomes a single line of cells.
    """
    scale = math.sqrt(max_tokens * cell**2 / math.prod(size))
    columns, rows = (math.floor(scale * side / cell) for side in size)
    if not (columns and rows):
        length = min(max(size) // min(size), max_tokens)
        columns, rows = (length, 1) if columns else (1, length)
    return columns * cell, rows * cell


def _plan_tiles(size: Size, layout: TileLayout) -> PreprocessPlan:
    tile, resizes = layout.tile, []
    if layout.longest_edge:
        size = _scale_to(size, layout.longest_edge, 2)
        if max(size) > _MAX_TILED_EDGE:
            size = _scale_to(size, _MAX_TILED_EDGE, 1)
        resizes.append(size)
    if not layout.split:
        return PreprocessPlan(tuple(resizes), (tile, tile))
    size = _scale_to(size, _round_up(max(size), tile), tile, minimum=tile)
    grid = (size[1] // tile, size[0] // tile) if max(size) > tile else (0, 0)
    return PreprocessPlan((*resizes, size), (tile, tile), *grid)


def _scale_to(size: Size, longest: int, multiple: int, minimum: int = 1) -> Size:
    """Scales a size so that its longer side is `longest`, keeping the aspect ratio.

    The shorter side is rounded down to a whole pixel and then up to a multiple of `multiple`, and is at least
    `minimum`.
    """
    aspect = size[0] / size[1]
    shorter = max(_round_up(int(longest / aspect if aspect >= 1 else longest * aspect), multiple), minimum)
    return (longest, shorter) if aspect >= 1 else (shorter, longest)


def _round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
