"""Finds, counts, downloads and opens a call's images, off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.core.multimodal import ImageInfo, ImageLayout
from headrace.multimodal.fetch import ImageFetcher, is_url
from headrace.multimodal.files import check_bytes, from_base64
from headrace.multimodal.reader import ImageReader, OpenImage
from headrace.service.inputs.image_memory import ImageMemory, ImageReservation
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.inputs.multimodal_inputs import MultiModalInputs, image_errors_at, image_field, image_key
from headrace.service.protocol import limits
from headrace.service.protocol.call import Conversation, Prompt
from headrace.service.protocol.limits import check_limit
from headrace.service.resources.workers import LARGE, WorkerThreads
from headrace.text.chat.image_parts import take_images
from headrace.text.tokenizer import Tokenizer
from headrace.utils.cancellation import check_cancelled

ImageUse = tuple[Prompt, int]  # an image's prompt, and its index there
Tokenize = Callable[[list[Prompt], MultiModalInputs | None], Awaitable[list[ProcessedPrompt]]]

_MAX_CONCURRENT_DOWNLOADS: Final = 8


class _ModalityLimits(Struct, forbid_unknown_fields=True):
    image: Annotated[int, Meta(ge=0)] = 16
    video: int = 0  # SGLang's flag also takes these two keys. Video and audio are refused whatever their limit.
    audio: int = 0


class ImageInputs:
    """Takes a call's images from their sources to decoded pixels, in order of rising cost.

    It finds and counts the images, downloads the URLs, and opens each file just far enough to learn its size. That is
    enough to tokenize and validate the prompts. The pixels are decoded last.
    """

    def __init__(self, args: ModelArgs, info: ImageInfo, tokenizer: Tokenizer, workers: WorkerThreads) -> None:
        try:
            self.max_images_per_prompt = msgspec.convert(args.limit_mm_data_per_request, _ModalityLimits).image
        except msgspec.ValidationError as error:
            raise LaunchError(f"--limit-mm-data-per-request: {error}") from None
        self._fetcher = ImageFetcher(args.server.allowed_media_domains, args.server.max_image_bytes)
        self._reader = ImageReader(info, args.server.max_image_bytes, args.server.max_image_pixels)
        self.marker = info.marker
        self.memory = ImageMemory()
        self._max_bytes = args.server.max_image_bytes
        self._info = info
        self._tokenizer = tokenizer
        self._workers = workers

    async def prepare(
        self, given: list[Prompt], tokenize: Tokenize, reservation: ImageReservation
    ) -> list[ProcessedPrompt]:
        """Tokenizes the prompts and attaches their images, whose pixels are charged to `reservation`.

        No image is decoded until every prompt is valid and memory is reserved for all images.
        """
        async with self.gather(given) as (prompts, mm_inputs):
            ready = await tokenize(prompts, mm_inputs)
            if mm_inputs is None:
                return ready
            return await mm_inputs.decode(prompts, ready, reservation, self._workers)

    @asynccontextmanager
    async def gather(self, given: list[Prompt]) -> AsyncIterator[tuple[list[Prompt], MultiModalInputs | None]]:
        """Downloads and opens the prompts' images, without decoding their pixels.

        Yields the prompts, with any images moved from their messages to `Prompt.images`, and the opened images, or None
        if there are none. The downloaded files count against the image memory until the `with` block ends.
        """
        prompts, uses, urls = await self._workers.run(lambda: self._find(given), LARGE)
        if not uses:
            yield prompts, None
            return
        with ImageReservation(self.memory) as reservation:
            files = await self._download(urls, reservation)
            images = await self._workers.run(lambda: self._open(prompts, uses, files), LARGE)
            yield prompts, MultiModalInputs(images, self._reader, self._info, self._tokenizer)

    async def read_file(self, source: object, reservation: ImageReservation) -> object:
        """Returns the bytes behind a URL or base64 text, of any file type, and other sources as they are.

        Raises `ImageError`.
        """
        if isinstance(source, bytes):
            check_bytes(len(source), self._max_bytes)
        if not isinstance(source, str):
            return source
        if is_url(source):
            return await self._fetcher.fetch(source, reservation.reserve_file)
        reservation.reserve_file(len(source))
        return await self._workers.run(lambda: from_base64(source, self._max_bytes), LARGE)

    def check(self, source: object) -> None:
        """Validates a source without downloading or decoding it. Raises `ImageError`. Safe on any thread."""
        if isinstance(source, str) and is_url(source):
            self._fetcher.check(source)
        else:
            self._reader.open(source)

    def _layout(self, prompt: Prompt) -> ImageLayout | None:
        if not prompt.image_mode:
            return None
        modes = dict(self._info.modes)
        if layout := modes.get(prompt.image_mode.strip().lower()):
            return layout
        offer = f"this server has only {' and '.join(modes)}" if modes else "this model has no modes"
        raise InvalidRequestError(f"`images_config.image_mode` is {prompt.image_mode!r}, but {offer}.", "images_config")

    def _find(self, given: list[Prompt]) -> tuple[list[Prompt], dict[Hashable, ImageUse], dict[str, ImageUse]]:
        """Moves each prompt's images out of its messages, and checks their number and their URLs.

        Returns the new prompts, a dict of the distinct images and a dict of the distinct URLs. Each dict's value is one
        place where the image is used, so that an error can name that place.
        """
        prompts, uses, urls = list(map(_extract_images, given)), {}, {}
        for prompt in prompts:
            check_cancelled()
            check_limit(image_field(prompt), len(prompt.images), self.max_images_per_prompt, "images")
            for index, source in enumerate(prompt.images):
                uses[image_key(source)] = (prompt, index)
                if isinstance(source, str) and is_url(source) and source not in urls:
                    urls[source] = (prompt, index)
                    with image_errors_at(prompt, index):
                        self._fetcher.check(source)
            check_limit(image_field(prompt), len(uses), limits.MAX_CALL_IMAGES, "images over all prompts")
        return prompts, uses, urls

    async def _download(self, urls: dict[str, ImageUse], reservation: ImageReservation) -> dict[Hashable, bytes]:
        files: dict[Hashable, bytes] = {}

        async def download_next(queue: Iterator[tuple[str, ImageUse]]) -> None:
            for url, (prompt, index) in queue:
                with image_errors_at(prompt, index):
                    files[url] = await self._fetcher.fetch(url, reservation.reserve_file)
                size = sum(map(len, files.values()))
                check_limit(image_field(prompt), size, limits.MAX_CALL_DOWNLOAD_BYTES, "downloaded bytes")

        queue = iter(urls.items())
        tasks = [asyncio.create_task(download_next(queue)) for _ in range(min(len(urls), _MAX_CONCURRENT_DOWNLOADS))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return files

    def _open(
        self, prompts: list[Prompt], uses: dict[Hashable, ImageUse], files: dict[Hashable, bytes]
    ) -> dict[Hashable, OpenImage]:
        images = {}
        for key, (prompt, index) in uses.items():
            check_cancelled()
            with image_errors_at(prompt, index):
                images[key] = self._reader.open(files.get(key, prompt.images[index]), self._layout(prompt))
        to_decode = {(image_key(source), prompt.cache_salt) for prompt in prompts for source in prompt.images}
        pixels = sum(images[key].pixels for key, _ in to_decode)
        check_limit(image_field(prompts[0]), pixels, limits.MAX_CALL_PIXELS, "pixels over all images")
        return images


def _extract_images(prompt: Prompt) -> Prompt:
    if not isinstance(prompt.source, Conversation):
        return prompt
    messages, urls = take_images(prompt.source.messages)
    return replace(prompt, source=replace(prompt.source, messages=messages), images=tuple(urls)) if urls else prompt
