"""The process that reads a PDF or a TIFF, and stand-ins for one that crashes or hangs."""

import asyncio
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from headrace.core.multimodal import ImageError
from headrace.multimodal.document_pages import PageRenderer
from headrace.multimodal.document_pages_child import RenderRequest
from tests.features.documents.rendering import rendered
from tests.support.pdfs import write_pdf
from tests.support.vision import noise

REQUEST = RenderRequest(write_pdf(["One", "Two"], (61.5, 40), page_keys="/Rotate 90"), 100, 1, 9, render=True)
HANGS = (sys.executable, "-c", "import time; time.sleep(100)")


def test_a_turned_page_is_measured_as_it_is_rendered():
    (page,) = asyncio.run(PageRenderer().read(REQUEST)).pages
    measured = asyncio.run(PageRenderer().read(RenderRequest(REQUEST.file, 100, 1, 9, render=False)))
    assert (measured.num_pages, measured.pages[0].width, measured.pages[0].height) == (2, page.width, page.height)
    assert ((page.width, page.height), page.pixels) == ((56, 86), rendered(REQUEST.file, 100)[1].tobytes())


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
        request = RenderRequest(file.getvalue(), 100, 0, 9, render=True, kind="TIFF")
    answer, pages = asyncio.run(PageRenderer().read(request)), [page for *_, page in frames if page]
    assert answer.num_pages == len(pages)
    for number, (found, page) in enumerate(zip(answer.pages, pages, strict=True)):
        assert ((found.width, found.height), found.pixels) == (page.size, page.convert("RGB").tobytes()), number


def test_a_crash_is_the_files_fault():
    with pytest.raises(ImageError, match=r"is damaged.*status -9"):
        asyncio.run(PageRenderer((sys.executable, "-c", "import os; os.kill(os.getpid(), 9)")).read(REQUEST))


def test_a_reader_that_hangs_is_given_up():
    with pytest.raises(ImageError, match=r"takes more than 0\.05 s"):
        asyncio.run(PageRenderer(HANGS, 0.05).read(REQUEST))


def test_a_cancelled_read_ends_its_process(monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(PageRenderer(HANGS).read(REQUEST), 0.05))
    assert children[0].wait(60) == -9
