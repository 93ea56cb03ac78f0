"""A document's pages, which are checked at once and then handed out a window at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Final, Protocol

from msgspec.structs import replace
from PIL import Image

from headrace.config.server_args import ServerArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.multimodal import ImageError
from headrace.multimodal.document_pages import SheetReader
from headrace.multimodal.document_pages_child import Order, Sheet
from headrace.multimodal.files import paged_kind
from headrace.service.inputs.image_inputs import ImageInputs
from headrace.service.inputs.image_memory import Hold
from headrace.service.inputs.multimodal_inputs import image_field, naming
from headrace.service.protocol import limits
from headrace.service.protocol.call import DocumentOptions, Prompt
from headrace.service.protocol.limits import check_limit
from headrace.service.resources.workers import HEAVY_EFFORT, Workers
from headrace.utils.cancellation import check_cancelled

_DRAWN_AT_ONCE: Final = 4  # windows, each of which stays at full size until it is resized


class Pages(Protocol):
    windows: list[range]  # of page numbers, which start at 1

    def images(self, window: range) -> AbstractAsyncContextManager[tuple[object, ...]]: ...


class PageReader:
    def __init__(self, args: ServerArgs, images: ImageInputs, workers: Workers) -> None:
        self._max_pixels = args.max_image_pixels
        self._images = images
        self._workers = workers
        self._sheets = SheetReader()
        self._turns = asyncio.Semaphore(_DRAWN_AT_ONCE)

    async def open(self, prompt: Prompt, options: DocumentOptions, hold: Hold) -> Pages:
        """`prompt` has all the document's images, or its one PDF or TIFF."""
        field, sources = image_field(prompt), prompt.images
        if not sources:
            raise InvalidRequestError(f"`document` needs a PDF or images in `{field}`.", field)
        check_limit("document", options.pages_per_window, self._images.most_in_prompt, "pages in a window")
        if len(sources) == 1:
            with naming("The file in", field):
                sources = (await self._images.file_of(sources[0], hold),)
            if isinstance(sources[0], bytes) and (kind := paged_kind(sources[0])):
                return await self._open_file(sources[0], kind, options, field)
        pages = _ImagePages(sources, _windows(len(sources), options))

        def check() -> None:
            for index in range(pages.windows[0].start - 1, pages.windows[-1].stop - 1):
                check_cancelled()
                with naming(f"Page {index + 1} of", field):
                    _check_single(sources[index])
                    self._images.check(sources[index])

        await self._workers.run(check, HEAVY_EFFORT)
        return pages

    async def _open_file(self, file: bytes, kind: str, options: DocumentOptions, field: str) -> Pages:
        start = options.first_page - 1
        stop = min(start + limits.MAX_DOCUMENT_PAGES, options.last_page or start + limits.MAX_DOCUMENT_PAGES)
        order = Order(file, options.dpi, start, stop, draw=False, kind=kind)
        with naming(f"The {kind} in", field):
            answer = await self._sheets.read(order)
        windows = _windows(answer.pages, options)
        for window in windows:
            sheets = answer.sheets[window.start - 1 - start : window.stop - 1 - start]
            if (pixels := sum(sheet.width * sheet.height for sheet in sheets)) > self._max_pixels:
                advice = " Lower `document.dpi`." if kind == "PDF" else ""
                raise InvalidRequestError(
                    f"The window at page {window.start} of the {kind} has {pixels} pixels, but the limit is "
                    f"{self._max_pixels} (--max-image-pixels).{advice}",
                    "document",
                )
        return _FilePages(order, field, windows, self._sheets, self._turns, self._workers)


class _ImagePages:
    def __init__(self, sources: tuple[object, ...], windows: list[range]) -> None:
        self.windows = windows
        self._sources = sources

    def images(self, window: range) -> AbstractAsyncContextManager[tuple[object, ...]]:
        return nullcontext(self._sources[window.start - 1 : window.stop - 1])


class _FilePages:
    def __init__(
        self,
        order: Order,
        field: str,
        windows: list[range],
        reader: SheetReader,
        turns: asyncio.Semaphore,
        workers: Workers,
    ) -> None:
        self.windows = windows
        self._order = order
        self._field = field
        self._reader = reader
        self._turns = turns
        self._workers = workers

    @asynccontextmanager
    async def images(self, window: range) -> AsyncIterator[tuple[object, ...]]:
        async with self._turns:
            yield await self._draw(window)

    async def _draw(self, window: range) -> tuple[object, ...]:
        order = replace(self._order, start=window.start - 1, stop=window.stop - 1, draw=True)
        with naming(f"The {order.kind} in", self._field):
            answer = await self._reader.read(order)
            if len(answer.sheets) != len(window):
                raise ImageError(f"is damaged at page {window.start + len(answer.sheets)}")
        return await self._workers.run(lambda: tuple(map(_as_image, answer.sheets)), HEAVY_EFFORT)


def _check_single(source: object) -> None:
    if isinstance(source, Image.Image) and source.format == "TIFF" and getattr(source, "is_animated", False):
        raise ImageError("is a Pillow image with several pages. Pass its file's bytes, or a copy of each page")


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
