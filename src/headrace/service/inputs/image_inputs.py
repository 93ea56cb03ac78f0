"""Finds, counts, downloads and opens a call's images, off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.config.server_args import ServerArgs
from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.core.multimodal import ImageInfo, ImageLayout
from headrace.multimodal.fetch import Fetcher, is_url
from headrace.multimodal.files import check_bytes, from_base64
from headrace.multimodal.reader import ImageReader, OpenImage
from headrace.service.inputs.image_memory import Hold, ImageMemory
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.inputs.multimodal_inputs import MultiModalInputs, blaming, identity, image_field
from headrace.service.outputs.generation import Generation
from headrace.service.protocol import limits
from headrace.service.protocol.call import Conversation, Prompt
from headrace.service.protocol.limits import check_limit
from headrace.service.resources.workers import INLINE_EFFORT, Workers
from headrace.text.chat.image_parts import take_images
from headrace.text.tokenizer import Tokenizer
from headrace.utils.cancellation import check_cancelled

Use = tuple[Prompt, int]  # an image's prompt, and its index there
Tokenize = Callable[[list[Prompt], MultiModalInputs | None], Awaitable[list[ProcessedPrompt]]]

_DOWNLOADS_AT_ONCE: Final = 8


class _Counts(Struct, forbid_unknown_fields=True):
    image: Annotated[int, Meta(ge=0)] = 16
    video: int = 0  # SGLang's other kinds, which are refused whatever their limit
    audio: int = 0


class ImageInputs:
    def __init__(self, args: ServerArgs, info: ImageInfo, tokenizer: Tokenizer, workers: Workers) -> None:
        try:
            self.most_in_prompt = msgspec.convert(args.limit_mm_data_per_request, _Counts).image
        except msgspec.ValidationError as error:
            raise LaunchError(f"--limit-mm-data-per-request: {error}") from None
        self._fetcher = Fetcher(args.allowed_media_domains, args.max_image_bytes)
        self._reader = ImageReader(info, args.max_image_bytes, args.max_image_pixels)
        self.placeholder = info.placeholder
        self.memory = ImageMemory()
        self._max_bytes = args.max_image_bytes
        self._info = info
        self._tokenizer = tokenizer
        self._workers = workers

    async def prepare(self, generation: Generation, given: list[Prompt], tokenize: Tokenize) -> list[ProcessedPrompt]:
        """No image is decoded until every prompt has passed its checks, and the memory for all of them is taken."""
        async with self.gather(given) as (prompts, mm_inputs):
            ready = await tokenize(prompts, mm_inputs)
            if mm_inputs is None or generation.finished:
                return ready
            hold = Hold(self.memory)
            generation.on_discard = hold.release
            return await mm_inputs.decode(prompts, ready, hold, self._workers)

    @asynccontextmanager
    async def gather(self, given: list[Prompt]) -> AsyncIterator[tuple[list[Prompt], MultiModalInputs | None]]:
        """The prompts, with each conversation's images moved out of its messages. No album if there are none."""
        prompts, uses, urls = await self._workers.run(lambda: self._find(given), INLINE_EFFORT)
        if not uses:
            yield prompts, None
            return
        with Hold(self.memory) as hold:
            files = await self._download(urls, hold)
            images = await self._workers.run(lambda: self._open(prompts, uses, files), INLINE_EFFORT)
            yield prompts, MultiModalInputs(images, self._reader, self._info, self._tokenizer)

    async def file_of(self, source: object, hold: Hold) -> object:
        """The bytes of a file, whatever it holds. Anything else stays as it is. Raises `ImageError`."""
        if isinstance(source, bytes):
            check_bytes(len(source), self._max_bytes)
        if not isinstance(source, str):
            return source
        if is_url(source):
            return await self._fetcher.fetch(source, hold.take_file)
        hold.take_file(len(source))
        return await self._workers.run(lambda: from_base64(source, self._max_bytes), INLINE_EFFORT)

    def check(self, source: object) -> None:
        """As far as can be without a download or a pixel. Safe on any thread, and raises `ImageError`."""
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

    def _find(self, given: list[Prompt]) -> tuple[list[Prompt], dict[Hashable, Use], dict[str, Use]]:
        prompts, uses, urls = list(map(_with_images_apart, given)), {}, {}
        for prompt in prompts:
            check_cancelled()
            check_limit(image_field(prompt), len(prompt.images), self.most_in_prompt, "images")
            for index, source in enumerate(prompt.images):
                uses[identity(source)] = (prompt, index)
                if isinstance(source, str) and is_url(source) and source not in urls:
                    urls[source] = (prompt, index)
                    with blaming(prompt, index):
                        self._fetcher.check(source)
            check_limit(image_field(prompt), len(uses), limits.MAX_CALL_IMAGES, "images over all prompts")
        return prompts, uses, urls

    async def _download(self, urls: dict[str, Use], hold: Hold) -> dict[Hashable, bytes]:
        files: dict[Hashable, bytes] = {}

        async def take_turns(queue: Iterator[tuple[str, Use]]) -> None:
            for url, (prompt, index) in queue:
                with blaming(prompt, index):
                    files[url] = await self._fetcher.fetch(url, hold.take_file)
                size = sum(map(len, files.values()))
                check_limit(image_field(prompt), size, limits.MAX_CALL_DOWNLOAD_BYTES, "downloaded bytes")

        queue = iter(urls.items())
        tasks = [asyncio.create_task(take_turns(queue)) for _ in range(min(len(urls), _DOWNLOADS_AT_ONCE))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return files

    def _open(
        self, prompts: list[Prompt], uses: dict[Hashable, Use], files: dict[Hashable, bytes]
    ) -> dict[Hashable, OpenImage]:
        images = {}
        for key, (prompt, index) in uses.items():
            check_cancelled()
            with blaming(prompt, index):
                images[key] = self._reader.open(files.get(key, prompt.images[index]), self._layout(prompt))
        decoded = {(identity(source), prompt.cache_salt) for prompt in prompts for source in prompt.images}
        pixels = sum(images[key].pixels for key, _ in decoded)
        check_limit(image_field(prompts[0]), pixels, limits.MAX_CALL_PIXELS, "pixels over all images")
        return images


def _with_images_apart(prompt: Prompt) -> Prompt:
    if not isinstance(prompt.source, Conversation):
        return prompt
    messages, urls = take_images(prompt.source.messages)
    return replace(prompt, source=replace(prompt.source, messages=messages), images=tuple(urls)) if urls else prompt
