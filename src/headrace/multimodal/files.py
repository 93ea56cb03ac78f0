"""Decodes image files. Size limits are checked against a file's header, before any pixel is decoded."""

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
_TIFF_MAGICS: Final = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A web server may put text before a PDF's signature. PDF viewers skip that text, and so does this pattern.
_PDF_MAGIC: Final = re.compile(rb"[\xef\xbb\xbf\0\t\r\n -~]*?%PDF-")
# The limit on an image's width and height. Resizing takes memory in proportion to a side, however thin the image is.
_MAX_SIDE: Final = 65_535
# Decoding makes a pass over all pixels for each scan of a progressive JPEG. Cameras write a dozen scans at most.
_MAX_JPEG_SCANS: Final = 1000
# Base64 is decoded in slices of this many bytes, so that other threads can take the GIL in between.
_BASE64_SLICE: Final = 1 << 18
_STRIP_PIXELS: Final = 1 << 18  # the number of pixels that `_over_white` blends at a time
_FROM_URL_SAFE: Final = bytes.maketrans(b"-_", b"+/")
_EXIF_TRANSPOSES: Final = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A Pillow image reads its file on first use, and several requests from the Python API may share one such image.
_LOAD_LOCK: Final = threading.Lock()


def from_base64(text: str, max_bytes: int) -> bytes:
    """Decodes base64, which may be a data URL, be broken into lines, or lack its padding."""
    payload = text.partition(",")[2] if text[:5].lower() == "data:" else text
    encoded = payload.encode().translate(_FROM_URL_SAFE, b" \t\r\n=")
    check_bytes(len(encoded) * 3 // 4, max_bytes)
    encoded += b"=" * (-len(encoded) % 4)
    slices = (encoded[start : start + _BASE64_SLICE] for start in range(0, len(encoded), _BASE64_SLICE))
    try:
        return b"".join(binascii.a2b_base64(part, strict_mode=True) for part in slices)
    except binascii.Error:
        raise ImageError("is not base64, a base64 data URL or an http(s) URL. Local paths are never read") from None


def check_bytes(count: int, max_bytes: int) -> None:
    if count > max_bytes:
        raise ImageError(f"is over the limit of {max_bytes} bytes (--max-image-bytes)")


def document_format(source: object) -> str | None:
    """Returns "PDF" or "TIFF" if `source` is such a file, and otherwise None."""
    if not isinstance(source, bytes):
        return None
    return "TIFF" if source.startswith(_TIFF_MAGICS) else "PDF" if _PDF_MAGIC.match(source[:1024]) else None


class ImageFile:
    """An image whose header has been validated. Only the first frame of an animation is used."""

    def __init__(self, source: object, max_pixels: int) -> None:
        if not isinstance(source, bytes | Image.Image):
            raise ImageError(f"must be a string, bytes or a Pillow image, not {type(source).__name__}")
        if kind := document_format(source):
            raise ImageError(f"is a {kind}, which must be the only file of a request that has `document`")
        self._source = source
        with _decode_errors():
            image = self._open()
        width, height = image.size
        if width * height > max_pixels:
            raise ImageError(f"has {width} x {height} pixels, but the limit is {max_pixels} (--max-image-pixels)")
        if not 0 < min(width, height) <= max(width, height) <= _MAX_SIDE:
            raise ImageError(f"has {width} x {height} pixels, but a side must have from 1 to {_MAX_SIDE}")
        if isinstance(source, Image.Image):
            with _LOAD_LOCK, _decode_errors():
                source.load()
        # The bytes FF DA mark the start of a scan.
        elif image.format in ("JPEG", "MPO") and source.count(b"\xff\xda") > _MAX_JPEG_SCANS:
            raise ImageError(f"is a JPEG of more than {_MAX_JPEG_SCANS} scans")
        elif image.format == "PNG" and (exif := _exif_chunk(source)):
            image.info["exif"] = exif
        orientation = _orientation(image)
        self._transpose = _EXIF_TRANSPOSES.get(orientation)
        # `size` is the size after EXIF rotation. Orientations 5 to 8 swap the width and the height.
        self.size = (height, width) if self._transpose and orientation >= 5 else (width, height)

    def decode(self) -> Image.Image:
        """Returns the image in RGB, with EXIF rotation applied and transparency composited over white."""
        with _decode_errors():
            image = _to_rgb(self._open())
            return image if self._transpose is None else image.transpose(self._transpose)

    def _open(self) -> Image.Image:
        return Image.open(BytesIO(self._source), formats=_FORMATS) if isinstance(self._source, bytes) else self._source


@contextmanager
def _decode_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise ImageError("has too many pixels (--max-image-pixels)") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise ImageError(f"is damaged: {error}") from None


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # like an image viewer, ignore broken metadata
        # The PNG class's own `getexif` would decode every pixel to look for metadata after them.
        return int(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    return 1


def _exif_chunk(png: bytes) -> bytes:
    """Returns the data of a PNG's EXIF chunk, even if it follows the pixel data, or no bytes if there is none.

    A chunk is a 4-byte length, a 4-byte type, the data and a CRC-32. This searches for the type "eXIf", and checks the
    CRC in case the compressed pixels happen to contain those letters.
    """
    if (start := png.rfind(b"eXIf")) < 0:
        return b""
    end = start + 4 + int.from_bytes(png[start - 4 : start])
    return png[start + 4 : end] if zlib.crc32(png[start:end]).to_bytes(4) == png[end : end + 4] else b""


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # 16-bit grey, which `convert` would clip to white
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if (transparent := image.info.get("transparency")) is not None:
            grey[levels == transparent] = 0xFF
        image = Image.fromarray(grey)
    return _over_white(image) if image.has_transparency_data else image.convert("RGB")


def _over_white(image: Image.Image) -> Image.Image:
    """Composites `image` over white, in strips, because blending holds the GIL."""
    flat, rows = Image.new("RGB", image.size, None), _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        flat.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), (0, top))
    return flat
