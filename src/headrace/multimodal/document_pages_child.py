"""The process that reads a PDF or a TIFF. It takes an `Order` on stdin, and answers on stdout."""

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


class Order(Struct, frozen=True):
    file: bytes
    dpi: int  # for a PDF
    start: int  # the pages, from 0 and half-open; those past the last are left out
    stop: int
    draw: bool  # or else only measure
    kind: str = "PDF"


class Sheet(Struct, frozen=True):
    width: int
    height: int
    pixels: bytes = b""  # RGB, row by row


class Answer(Struct, frozen=True):
    pages: int = 0  # in the whole file
    sheets: list[Sheet] = []
    problem: str | None = None  # goes on from the file's name


def _read_pdf(order: Order) -> Answer:
    import pypdfium2  # not in the server's own process, which imports this module for its types

    try:
        pdf = pypdfium2.PdfDocument(order.file)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            return Answer(problem="is encrypted. Send a copy that needs no password")
        return Answer(problem="is damaged, or has no pages")
    pdf.init_forms()  # or filled-in fields would stay blank
    scale, sheets = order.dpi / _POINTS_PER_INCH, []
    for index in range(order.start, min(order.stop, len(pdf))):
        try:
            if order.draw:
                bitmap = pdf[index].render(scale, rev_byteorder=True, force_bitmap_format=pypdfium2.raw.FPDFBitmap_BGR)
                sheets.append(Sheet(bitmap.width, bitmap.height, bytes(bitmap.buffer)))
            else:
                width, height = pdf.get_page_size(index)
                sheets.append(Sheet(math.ceil(width * scale), math.ceil(height * scale)))
        except (pypdfium2.PdfiumError, ValueError, OverflowError):
            return Answer(problem=f"is damaged at page {index + 1}")
    return Answer(len(pdf), sheets)


def _read_tiff(order: Order) -> Answer:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's buffers for every core would count against the memory limit
    from headrace.multimodal.tiff import Tiff

    sheets, place = [], ""
    try:
        tiff = Tiff(order.file)
        for index in range(order.start, min(order.stop, len(tiff))):
            place = f" at page {index + 1}"
            sheets.append(Sheet(*tiff.size(index), tiff.draw(index).tobytes() if order.draw else b""))
    except Exception:
        return Answer(problem=f"is damaged, too large or of an unknown kind{place}")
    return Answer(len(tiff), sheets)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (2 * SECONDS, 2 * SECONDS))  # ends it even if the server is gone
    if sys.platform == "linux":  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Order)
    read = _read_pdf if order.kind == "PDF" else _read_tiff
    sys.stdout.buffer.write(msgspec.msgpack.encode(read(order)))


if __name__ == "__main__":
    main()
