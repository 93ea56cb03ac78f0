"""The process that reads a PDF, and stand-ins for one that crashes or hangs."""

import asyncio
import subprocess
import sys

import pytest

from headrace.core.images import ImageError
from headrace.images.pdf import PdfReader
from headrace.images.pdf_child import Order
from tests.documents.drawing import drawn
from tests.support.pdfs import write_pdf

ORDER = Order(write_pdf(["One", "Two"], (61.5, 40), page_keys="/Rotate 90"), 100, 1, 9, draw=True)
HANGS = (sys.executable, "-c", "import time; time.sleep(100)")


def test_a_turned_page_is_measured_as_it_is_drawn():
    (sheet,) = asyncio.run(PdfReader().read(ORDER)).sheets
    measured = asyncio.run(PdfReader().read(Order(ORDER.pdf, 100, 1, 9, draw=False)))
    assert (measured.pages, measured.sheets[0].width, measured.sheets[0].height) == (2, sheet.width, sheet.height)
    assert ((sheet.width, sheet.height), sheet.pixels) == ((56, 86), drawn(ORDER.pdf, 100)[1].tobytes())


def test_a_crash_is_the_files_fault():
    with pytest.raises(ImageError, match=r"is damaged.*status -9"):
        asyncio.run(PdfReader((sys.executable, "-c", "import os; os.kill(os.getpid(), 9)")).read(ORDER))


def test_a_reader_that_hangs_is_given_up():
    with pytest.raises(ImageError, match=r"takes more than 0\.05 s"):
        asyncio.run(PdfReader(HANGS, 0.05).read(ORDER))


def test_a_cancelled_read_ends_its_process(monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(PdfReader(HANGS).read(ORDER), 0.05))
    assert children[0].wait(60) == -9
