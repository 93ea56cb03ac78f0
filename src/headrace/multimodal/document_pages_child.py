"""The child process that renders a PDF or TIFF. It reads a `RenderRequest` on stdin and writes a `RenderResult`."""

import math
import os
import resource
import sys
from typing import Final

import msgspec
from msgspec import Struct

SECONDS: Final = 30
MEMORY_BYTES: Final = 1 << 30
_POINTS_PER_INCH: Final = 72


class RenderRequest(Struct, frozen=True):
    file: bytes
    dpi: int  # the resolution at which a PDF is rendered
    start: int  # the 0-based page range [start, stop); pages past the end of the file are skipped
    stop: int
    render: bool  # whether to render the pages, or only measure them
    kind: str = "PDF"


class RenderedPage(Struct, frozen=True):
    width: int
    height: int
    pixels: bytes = b""  # RGB values, row by row


class RenderResult(Struct, frozen=True):
    num_pages: int = 0  # the number of pages in the whole file
    pages: list[RenderedPage] = []
    error: str | None = None  # the words that follow the file's name in an error, such as "is encrypted"


def _read_pdf(request: RenderRequest) -> RenderResult:
    import pypdfium2  # imported here, because the server imports this module for its types

    try:
        pdf = pypdfium2.PdfDocument(request.file)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            return RenderResult(error="is encrypted. Send a copy that needs no password")
        return RenderResult(error="is damaged, or has no pages")
    pdf.init_forms()  # otherwise filled-in form fields stay blank
    scale, pages = request.dpi / _POINTS_PER_INCH, []
    for index in range(request.start, min(request.stop, len(pdf))):
        try:
            if request.render:
                bitmap = pdf[index].render(scale, rev_byteorder=True, force_bitmap_format=pypdfium2.raw.FPDFBitmap_BGR)
                pages.append(RenderedPage(bitmap.width, bitmap.height, bytes(bitmap.buffer)))
            else:
                width, height = pdf.get_page_size(index)
                pages.append(RenderedPage(math.ceil(width * scale), math.ceil(height * scale)))
        except (pypdfium2.PdfiumError, ValueError, OverflowError):
            return RenderResult(error=f"is damaged at page {index + 1}")
    return RenderResult(len(pdf), pages)


def _read_tiff(request: RenderRequest) -> RenderResult:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's buffers for every core would count against the memory limit
    from headrace.multimodal.tiff import Tiff

    pages, location = [], ""
    try:
        tiff = Tiff(request.file)
        for index in range(request.start, min(request.stop, len(tiff))):
            location = f" at page {index + 1}"
            pages.append(RenderedPage(*tiff.size(index), tiff.render(index).tobytes() if request.render else b""))
    except Exception:
        return RenderResult(error=f"is damaged, too large or of an unknown kind{location}")
    return RenderResult(len(tiff), pages)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (2 * SECONDS, 2 * SECONDS))  # ends the process even if the server is gone
    if sys.platform == "linux":  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=RenderRequest)
    read = _read_pdf if request.kind == "PDF" else _read_tiff
    sys.stdout.buffer.write(msgspec.msgpack.encode(read(request)))


if __name__ == "__main__":
    main()
