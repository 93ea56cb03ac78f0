"""A document's pages, which are checked at once and then handed out a window at a time."""

from typing import Protocol

from PIL import Image

from headrace.core.config import ServerArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.images import ImageError
from headrace.images.files import is_pdf
from headrace.images.pdf import PdfReader
from headrace.images.pdf_child import Order, Sheet
from headrace.service import limits
from headrace.service.album import image_field, naming
from headrace.service.call import DocumentOptions, Prompt
from headrace.service.image_inputs import ImageInputs
from headrace.service.limits import check_limit
from headrace.service.workers import HEAVY_EFFORT, Workers


class Pages(Protocol):
    windows: list[range]  # of page numbers, which start at 1

    async def images(self, window: range) -> tuple[object, ...]: ...


class PageReader:
    def __init__(self, args: ServerArgs, images: ImageInputs, workers: Workers) -> None:
        self._max_pixels = args.max_image_pixels
        self._images = images
        self._workers = workers
        self._pdfs = PdfReader()

    async def open(self, prompt: Prompt, options: DocumentOptions) -> Pages:
        """`prompt` has all the document's images, or its one PDF."""
        field, sources = image_field(prompt), prompt.images
        if not sources:
            raise InvalidRequestError(f"`document` needs a PDF or images in `{field}`.", field)
        check_limit("document", options.pages_per_window, self._images.most_in_prompt, "pages in a window")
        if len(sources) == 1:
            with naming("The file in", field):
                sources = (await self._images.file_of(sources[0]),)
            if isinstance(sources[0], bytes) and is_pdf(sources[0]):
                return await self._open_pdf(sources[0], options, field)
        pages = _ImagePages(sources, _windows(len(sources), options))

        def check() -> None:
            for index in range(pages.windows[0].start - 1, pages.windows[-1].stop - 1):
                with naming(f"Page {index + 1} of", field):
                    self._images.check(sources[index])

        await self._workers.run(check, HEAVY_EFFORT)
        return pages

    async def _open_pdf(self, pdf: bytes, options: DocumentOptions, field: str) -> Pages:
        start = options.first_page - 1
        stop = min(start + limits.MAX_DOCUMENT_PAGES, options.last_page or start + limits.MAX_DOCUMENT_PAGES)
        with naming("The PDF in", field):
            answer = await self._pdfs.read(Order(pdf, options.dpi, start, stop, draw=False))
        windows = _windows(answer.pages, options)
        for window in windows:
            sheets = answer.sheets[window.start - 1 - start : window.stop - 1 - start]
            if (pixels := sum(sheet.width * sheet.height for sheet in sheets)) > self._max_pixels:
                raise InvalidRequestError(
                    f"The window at page {window.start} of the PDF has {pixels} pixels, but the limit is "
                    f"{self._max_pixels} (--max-image-pixels). Lower `document.dpi`.",
                    "document",
                )
        return _PdfPages(pdf, options.dpi, field, windows, self._pdfs, self._workers)


class _ImagePages:
    def __init__(self, sources: tuple[object, ...], windows: list[range]) -> None:
        self.windows = windows
        self._sources = sources

    async def images(self, window: range) -> tuple[object, ...]:
        return self._sources[window.start - 1 : window.stop - 1]


class _PdfPages:
    def __init__(
        self, pdf: bytes, dpi: int, field: str, windows: list[range], reader: PdfReader, workers: Workers
    ) -> None:
        self.windows = windows
        self._pdf = pdf
        self._dpi = dpi
        self._field = field
        self._reader = reader
        self._workers = workers

    async def images(self, window: range) -> tuple[object, ...]:
        with naming("The PDF in", self._field):
            answer = await self._reader.read(Order(self._pdf, self._dpi, window.start - 1, window.stop - 1, draw=True))
            if len(answer.sheets) != len(window):
                raise ImageError(f"is damaged at page {window.start + len(answer.sheets)}")
        return await self._workers.run(lambda: tuple(map(_as_image, answer.sheets)), HEAVY_EFFORT)


def _as_image(sheet: Sheet) -> Image.Image:
    return Image.frombytes("RGB", (sheet.width, sheet.height), sheet.pixels)


def _windows(count: int, options: DocumentOptions) -> list[range]:
    first, size = options.first_page, options.pages_per_window
    pages = range(first, min(count, options.last_page or count) + 1)
    if not pages:
        problem = f"`document.first_page` is {first}, but the last page is {pages.stop - 1}."
        raise InvalidRequestError(problem, "document")
    check_limit("document", len(pages), limits.MAX_DOCUMENT_PAGES, "pages")
    return [pages[at : at + size] for at in range(0, len(pages), size)]
