"""The process that reads a PDF or a TIFF, and stand-ins for one that crashes or hangs."""

import asyncio
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from headrace.core.multimodal import ImageError
from headrace.multimodal.document_pages import SheetReader
from headrace.multimodal.document_pages_child import Order
from tests.features.documents.rendering import rendered
from tests.support.pdfs import write_pdf
from tests.support.vision import noise

ORDER = Order(write_pdf(["One", "Two"], (61.5, 40), page_keys="/Rotate 90"), 100, 1, 9, draw=True)
HANGS = (sys.executable, "-c", "import time; time.sleep(100)")


def test_a_turned_page_is_measured_as_it_is_rendered():
    (sheet,) = asyncio.run(SheetReader().read(ORDER)).sheets
    measured = asyncio.run(SheetReader().read(Order(ORDER.file, 100, 1, 9, draw=False)))
    assert (measured.pages, measured.sheets[0].width, measured.sheets[0].height) == (2, sheet.width, sheet.height)
    assert ((sheet.width, sheet.height), sheet.pixels) == ((56, 86), rendered(ORDER.file, 100)[1].tobytes())


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_each_page_of_a_tiff_is_rendered_as_a_viewer_shows_it(compression):
    photo, fax, file = noise(12, 8), noise(16, 6).convert("1"), BytesIO()
    grey, turn = photo.convert("L"), Image.Transpose.ROTATE_270
    frames = [
        (photo, {"tiffinfo": {274: 6}}, photo.transpose(turn)),
        (noise(3, 2), {"tiffinfo": {254: 1}}, None),  # a thumbnail
        (fax, {"compression": "group4", "dpi": (200, 100)}, fax.convert("RGB").resize((16, 12))),
        (fax, {"dpi": (200, 100), "tiffinfo": {274: 6}}, fax.transpose(turn).convert("RGB").resize((12, 16))),
        (Image.fromarray(np.asarray(grey).astype(np.uint16) << 8), {}, grey),
        (grey.convert("P"), {}, grey),
        (photo.convert("CMYK"), {}, photo),
    ]
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, options, _ in frames:
            image.copy().save(writer, "TIFF", **{"compression": compression} | options)
            writer.newFrame()
        order = Order(file.getvalue(), 100, 0, 9, draw=True, kind="TIFF")
    answer, pages = asyncio.run(SheetReader().read(order)), [page for *_, page in frames if page]
    assert answer.pages == len(pages)
    for number, (sheet, page) in enumerate(zip(answer.sheets, pages, strict=True)):
        assert ((sheet.width, sheet.height), sheet.pixels) == (page.size, page.convert("RGB").tobytes()), number


def test_a_crash_is_the_files_fault():
    with pytest.raises(ImageError, match=r"is damaged.*status -9"):
        asyncio.run(SheetReader((sys.executable, "-c", "import os; os.kill(os.getpid(), 9)")).read(ORDER))


def test_a_reader_that_hangs_is_given_up():
    with pytest.raises(ImageError, match=r"takes more than 0\.05 s"):
        asyncio.run(SheetReader(HANGS, 0.05).read(ORDER))


def test_a_cancelled_read_ends_its_process(monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(SheetReader(HANGS).read(ORDER), 0.05))
    assert children[0].wait(60) == -9
