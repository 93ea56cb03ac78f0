"""Reads the pages of a TIFF, as scanners and fax machines write them. Only the rendering process imports this."""

from io import BytesIO
from typing import Final

from PIL import ExifTags, Image

from headrace.multimodal.files import ImageFile

_THUMBNAIL_OR_MASK: Final = 0b101  # the bits of the NewSubfileType tag that mark a thumbnail or a transparency mask
_MAX_PIXEL_ASPECT: Final = 4  # the largest plausible ratio between a page's horizontal and vertical resolutions


class Tiff:
    """The pages of a TIFF, without its thumbnails and masks. With a damaged file, any method may raise anything."""

    def __init__(self, file: bytes) -> None:
        self._image = image = Image.open(BytesIO(file), formats=["TIFF"])
        self._frames = [frame for frame in range(getattr(image, "n_frames", 1)) if self._is_page(frame)]

    def __len__(self) -> int:
        return len(self._frames)

    def size(self, index: int) -> tuple[int, int]:
        """Returns a page's size after rotation, stretched so that its pixels are square.

        A fax's pixels are often twice as tall as they are wide.
        """
        self._image.seek(self._frames[index])
        (width, height), tags = self._image.size, self._image.getexif()
        x_resolution, y_resolution = (
            float(tags.get(tag, 0)) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution)
        )
        if tags.get(ExifTags.Base.Orientation, 1) >= 5:  # orientations 5 to 8 swap the two axes
            x_resolution, y_resolution = y_resolution, x_resolution
        low, high = min(x_resolution, y_resolution), max(x_resolution, y_resolution)
        if not 0 < low <= high <= _MAX_PIXEL_ASPECT * low:  # the resolution is missing or implausible
            return width, height
        return round(width * max(y_resolution / x_resolution, 1)), round(height * max(x_resolution / y_resolution, 1))

    def render(self, index: int) -> Image.Image:
        size = self.size(index)
        page = ImageFile(self._image, size[0] * size[1]).decode()
        return page if page.size == size else page.resize(size)

    def _is_page(self, frame: int) -> bool:
        self._image.seek(frame)
        return not self._image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
