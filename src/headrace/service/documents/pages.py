"""Validates all of a document's pages up front, and then loads them one page group at a time.

A page group is a run of consecutive document pages that go into one engine request. The API calls it a window. Page
numbers count from 1, whereas a `RenderRequest` counts from 0.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Final, Protocol

from msgspec.structs import replace
from PIL import Image

from headrace.config.model_args import ModelArgs
from headrace.core.errors import Field, InvalidRequestError
from headrace.core.multimodal import ImageError
from headrace.multimodal.document_pages import PageRenderer
from headrace.multimodal.document_pages_child import RenderedPage, RenderRequest
from headrace.multimodal.files import document_format
from headrace.service.inputs.image_inputs import ImageInputs
from headrace.service.inputs.image_memory import ImageReservation
from headrace.service.inputs.multimodal_inputs import image_errors, image_field
from headrace.service.protocol import limits
from headrace.service.protocol.call import DocumentOptions, Prompt
from headrace.service.protocol.limits import check_limit
from headrace.service.resources.workers import HUGE, WorkerThreads
from headrace.utils.cancellation import check_cancelled

# The number of page groups that may be rendered at once. It bounds memory, because a page group holds its pages at full
# size until they are resized for the model.
_MAX_CONCURRENT_RENDERS: Final = 4


class Pages(Protocol):
    groups: list[range]  # the page numbers of each group, counted from 1

    def images(self, group: range) -> AbstractAsyncContextManager[tuple[object, ...]]: ...


class PageReader:
    """Opens a document, which is either a list of images or one PDF or TIFF file."""

    def __init__(self, args: ModelArgs, images: ImageInputs, workers: WorkerThreads) -> None:
        self._max_pixels = args.server.max_image_pixels
        self._images = images
        self._workers = workers
        self._file_reader = PageRenderer()
        self._render_slots = asyncio.Semaphore(_MAX_CONCURRENT_RENDERS)

    async def open(self, prompt: Prompt, options: DocumentOptions, reservation: ImageReservation) -> Pages:
        """Validates the document and splits it into page groups.

        `prompt.images` holds either one image for each page, or a single PDF or TIFF file.
        """
        field, sources = image_field(prompt), prompt.images
        if not sources:
            raise InvalidRequestError((Field("document"), " needs a PDF or images in ", Field(field), "."), field)
        check_limit("document", options.pages_per_window, self._images.max_images_per_prompt, "pages in a window")
        if len(sources) == 1:
            with image_errors("The file in", field):
                sources = (await self._images.read_file(sources[0], reservation),)
            if isinstance(sources[0], bytes) and (kind := document_format(sources[0])):
                return await self._open_file(sources[0], kind, options, field)
        pages = _ImagePages(sources, _split_pages(len(sources), options))

        def check() -> None:
            for index in range(pages.groups[0].start - 1, pages.groups[-1].stop - 1):
                check_cancelled()
                with image_errors(f"Page {index + 1} of", field):
                    _check_single_page(sources[index])
                    self._images.check(sources[index])

        await self._workers.run(check, HUGE)
        return pages

    async def _open_file(self, file: bytes, kind: str, options: DocumentOptions, field: str) -> Pages:
        """Measures the pages of a PDF or TIFF without rendering them, and checks each page group's pixel count."""
        start = options.first_page - 1
        stop = min(start + limits.MAX_DOCUMENT_PAGES, options.last_page or start + limits.MAX_DOCUMENT_PAGES)
        request = RenderRequest(file, options.dpi, start, stop, render=False, kind=kind)
        with image_errors(f"The {kind} in", field):
            answer = await self._file_reader.read(request)
        groups = _split_pages(answer.num_pages, options)
        for group in groups:
            pages = answer.pages[group.start - 1 - start : group.stop - 1 - start]
            if (pixels := sum(page.width * page.height for page in pages)) > self._max_pixels:
                advice = " Lower `document.dpi`." if kind == "PDF" else ""
                raise InvalidRequestError(
                    f"The window at page {group.start} of the {kind} has {pixels} pixels, but the limit is "
                    f"{self._max_pixels} (--max-image-pixels).{advice}",
                    "document",
                )
        return _FilePages(request, field, groups, self._file_reader, self._render_slots, self._workers)


class _ImagePages:
    def __init__(self, sources: tuple[object, ...], groups: list[range]) -> None:
        self.groups = groups
        self._sources = sources

    def images(self, group: range) -> AbstractAsyncContextManager[tuple[object, ...]]:
        return nullcontext(self._sources[group.start - 1 : group.stop - 1])


class _FilePages:
    def __init__(
        self,
        request: RenderRequest,
        field: str,
        groups: list[range],
        reader: PageRenderer,
        render_slots: asyncio.Semaphore,
        workers: WorkerThreads,
    ) -> None:
        self.groups = groups
        self._request = request
        self._field = field
        self._reader = reader
        self._render_slots = render_slots
        self._workers = workers

    @asynccontextmanager
    async def images(self, group: range) -> AsyncIterator[tuple[object, ...]]:
        async with self._render_slots:
            yield await self._render(group)

    async def _render(self, group: range) -> tuple[object, ...]:
        request = replace(self._request, start=group.start - 1, stop=group.stop - 1, render=True)
        with image_errors(f"The {request.kind} in", self._field):
            answer = await self._reader.read(request)
            if len(answer.pages) != len(group):
                raise ImageError(f"is damaged at page {group.start + len(answer.pages)}")
        return await self._workers.run(lambda: tuple(map(_as_image, answer.pages)), HUGE)


def _check_single_page(source: object) -> None:
    if isinstance(source, Image.Image) and source.format == "TIFF" and getattr(source, "is_animated", False):
        raise ImageError("is a Pillow image with several pages. Pass its file's bytes, or a copy of each page")


def _as_image(page: RenderedPage) -> Image.Image:
    return Image.frombytes("RGB", (page.width, page.height), page.pixels)


def _split_pages(count: int, options: DocumentOptions) -> list[range]:
    first, size = options.first_page, options.pages_per_window
    pages = range(first, min(count, options.last_page or count) + 1)
    if not pages:
        error = f"`document.first_page` is {first}, but the last page is {pages.stop - 1}."
        raise InvalidRequestError(error, "document")
    check_limit("document", len(pages), limits.MAX_DOCUMENT_PAGES, "pages")
    return [pages[at : at + size] for at in range(0, len(pages), size)]
