"""Reads image files as people save them. A file's header says how large it is before any pixel is decoded."""

import binascii
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import Final

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from headrace.core.multimodal import ImageError

_FORMATS: Final = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_TIFF_STARTS: Final = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PDF_START: Final = re.compile(rb"[\xef\xbb\xbf\0\t\r\n -~]*?%PDF-")  # viewers skip text that a web server put first
_LONGEST_SIDE: Final = 65_535  # resizing takes memory in proportion to it, however thin the image
_MOST_JPEG_SCANS: Final = 1000  # each is a pass over all pixels; cameras write a dozen at most
_BASE64_SLICE: Final = 1 << 18  # other threads get a turn between slices
_STRIP_PIXELS: Final = 1 << 18
_FROM_URL_SAFE: Final = bytes.maketrans(b"-_", b"+/")
_TURNS: Final = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LOADING: Final = threading.Lock()  # calls may share a caller's image, which reads its file on first use


def from_base64(text: str, max_bytes: int) -> bytes:
    """`text` may be a data URL, be broken into lines, or lack its padding."""
    payload = text.partition(",")[2] if text[:5].lower() == "data:" else text
    letters = payload.encode().translate(_FROM_URL_SAFE, b" \t\r\n=")
    check_bytes(len(letters) * 3 // 4, max_bytes)
    letters += b"=" * (-len(letters) % 4)
    pieces = (letters[start : start + _BASE64_SLICE] for start in range(0, len(letters), _BASE64_SLICE))
    try:
        return b"".join(binascii.a2b_base64(piece, strict_mode=True) for piece in pieces)
    except binascii.Error:
        raise ImageError("is not base64, a base64 data URL or an http(s) URL. Local paths are never read") from None


def check_bytes(count: int, max_bytes: int) -> None:
    if count > max_bytes:
        raise ImageError(f"is over the limit of {max_bytes} bytes (--max-image-bytes)")


def paged_kind(source: object) -> str | None:
    """The format of a file that has pages."""
    if not isinstance(source, bytes):
        return None
    return "TIFF" if source.startswith(_TIFF_STARTS) else "PDF" if _PDF_START.match(source[:1024]) else None


class ImageFile:
    """Of an animation, only the first frame counts."""

    def __init__(self, source: object, max_pixels: int) -> None:
        if not isinstance(source, bytes | Image.Image):
            raise ImageError(f"must be a string, bytes or a Pillow image, not {type(source).__name__}")
        if kind := paged_kind(source):
            raise ImageError(f"is a {kind}, which must be the only file of a request that has `document`")
        self._source = source
        with _reading():
            image = self._open()
        width, height = image.size
        if width * height > max_pixels:
            raise ImageError(f"has {width} x {height} pixels, but the limit is {max_pixels} (--max-image-pixels)")
        if not 0 < min(width, height) <= max(width, height) <= _LONGEST_SIDE:
            raise ImageError(f"has {width} x {height} pixels, but a side must have from 1 to {_LONGEST_SIDE}")
        if isinstance(source, Image.Image):
            with _LOADING, _reading():
                source.load()
        elif image.format in ("JPEG", "MPO") and source.count(b"\xff\xda") > _MOST_JPEG_SCANS:
            raise ImageError(f"is a JPEG of more than {_MOST_JPEG_SCANS} scans")
        elif image.format == "PNG" and (exif := _exif_chunk(source)):
            image.info["exif"] = exif
        orientation = _orientation(image)
        self._turn = _TURNS.get(orientation)
        self.size = (height, width) if self._turn and orientation >= 5 else (width, height)  # once it is upright

    def decode(self) -> Image.Image:
        """Upright, in RGB, and over white where it is transparent."""
        with _reading():
            image = _in_rgb(self._open())
            return image if self._turn is None else image.transpose(self._turn)

    def _open(self) -> Image.Image:
        return Image.open(BytesIO(self._source), formats=_FORMATS) if isinstance(self._source, bytes) else self._source


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise ImageError("has too many pixels (--max-image-pixels)") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise ImageError(f"is damaged: {error}") from None


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo whose metadata is broken
        # A PNG's own method would decode every pixel, to look for metadata behind them.
        return int(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    return 1


def _exif_chunk(png: bytes) -> bytes:
    """Some programs write it behind the pixels. The checksum tells it from pixels that spell its name."""
    if (start := png.rfind(b"eXIf")) < 0:
        return b""
    end = start + 4 + int.from_bytes(png[start - 4 : start])
    return png[start + 4 : end] if zlib.crc32(png[start:end]).to_bytes(4) == png[end : end + 4] else b""


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # 16-bit grey, which `convert` would clip to white
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if (transparent := image.info.get("transparency")) is not None:
            grey[levels == transparent] = 0xFF
        image = Image.fromarray(grey)
    return _over_white(image) if image.has_transparency_data else image.convert("RGB")


def _over_white(image: Image.Image) -> Image.Image:
    """In strips, because blending stops every other thread."""
    flat, rows = Image.new("RGB", image.size, None), _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        flat.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), (0, top))
    return flat
