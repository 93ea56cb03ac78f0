"""One call's images, and their places in its prompts. Only `decode` needs the event loop."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from msgspec.structs import replace

from headrace.core.errors import InvalidRequestError
from headrace.core.multimodal import ImageError, ImageInfo, MultiModalItem, TileLayout
from headrace.multimodal.reader import ImageReader, OpenImage
from headrace.service.inputs.image_memory import Hold
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.protocol.call import Conversation, Prompt
from headrace.service.resources.workers import HEAVY_EFFORT, INLINE_EFFORT, Workers
from headrace.text.served import require_tokenizer
from headrace.text.tokenizer import Tokenizer


def identity(source: object) -> Hashable:
    """Equal for the images that a call names several times."""
    return source if isinstance(source, str | bytes) else id(source)


def image_field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt.source, Conversation) else "image_data"


def blaming(prompt: Prompt, index: int) -> AbstractContextManager[None]:
    name = f"Page {prompt.first_page + index} of" if prompt.first_page else f"Image {index + 1} of"
    return naming(name, image_field(prompt))


@contextmanager
def naming(name: str, field: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise InvalidRequestError(f"{name} `{field}` {error}.", field) from None


class MultiModalInputs:
    def __init__(
        self, images: dict[Hashable, OpenImage], reader: ImageReader, info: ImageInfo, tokenizer: Tokenizer
    ) -> None:
        self.marker = tokenizer.token_text(info.placeholder)
        self._images = images
        self._nonce = object()
        self._reader = reader
        self._info = info
        self._tokenizer = tokenizer
        self._uses: dict[Hashable, tuple[Prompt, int]] = {}  # each image under each salt, where it is first shown

    def expand(self, prompt: Prompt, ids: list[int], chosen: Sequence[int] | None) -> tuple[list[int], list[int]]:
        """Make room for the prompt's images, and say where each picture starts. No pixel is decoded yet.

        Each image has one placeholder, among the `chosen` if any are. Or else its room is there already.
        """
        images = [self._images[identity(source)] for source in prompt.images]
        places = [at for at, token in enumerate(ids) if token == self._info.placeholder]
        if chosen is not None:
            places = [places[number] for number in chosen if number < len(places)]
        if len(places) != len(images):
            return ids, self._starts(prompt, images, places)
        expanded: list[int] = []
        starts = []
        for image, previous, place in zip(images, [-1, *places], places, strict=False):
            expanded += ids[previous + 1 : place]
            lengths = iter(image.cut.lengths(self._info))
            for token in self._frame(image):
                if token == self._info.placeholder:
                    starts.append(len(expanded))
                    expanded += [token] * (next(lengths) - 1)
                expanded.append(token)
        return expanded + ids[places[-1] + 1 :], starts

    def mm_items(self, prompt: Prompt, starts: list[int]) -> tuple[MultiModalItem, ...]:
        """They are blank until `decode`, so that every prompt of the call is checked before any pixel is made."""
        for index in range(len(prompt.images)):
            self._uses.setdefault(self._key(prompt, index), (prompt, index))
        return tuple(MultiModalItem(0, start, 0, 0, 0, b"") for start in starts)

    async def decode(
        self, prompts: list[Prompt], ready: list[ProcessedPrompt], hold: Hold, workers: Workers
    ) -> list[ProcessedPrompt]:
        """Each image is a task of its own, so other calls get turns, and the work stops when the caller leaves."""
        shared = hold.take_images({key: 3 * self._image(*use).cut.pixels for key, use in self._uses.items()})
        for key, (prompt, index) in self._uses.items():
            if shared[key].mm_items is None:
                work = partial(self._reader.mm_items, self._image(prompt, index), prompt.cache_salt)
                with blaming(prompt, index):
                    mm_items = await workers.run(work, HEAVY_EFFORT)
                shared[key].mm_items = shared[key].mm_items or mm_items  # another call may have been quicker

        def fill(prompt: Prompt, blank: ProcessedPrompt) -> ProcessedPrompt:
            keys = (self._key(prompt, index) for index in range(len(prompt.images)))
            own = [mm_item for key in keys for mm_item in shared[key].mm_items or ()]
            first = len(blank.mm_items) - len(own)  # a session's earlier pictures come before them
            placed = (replace(each, start=at.start) for each, at in zip(own, blank.mm_items[first:], strict=True))
            return replace(blank, mm_items=(*blank.mm_items[:first], *placed))

        return await workers.run(lambda: list(map(fill, prompts, ready)), INLINE_EFFORT)

    def _image(self, prompt: Prompt, index: int) -> OpenImage:
        return self._images[identity(prompt.images[index])]

    def _key(self, prompt: Prompt, index: int) -> Hashable:
        """A file is known across calls by its digest. Any other image belongs to this call alone."""
        image = self._image(prompt, index)
        return image.digest or (self._nonce, id(image)), image.cut, prompt.cache_salt

    def _frame(self, image: OpenImage) -> list[int]:
        """With one placeholder for each picture."""
        if not isinstance(self._info.layout, TileLayout):
            return [self._info.placeholder] * image.cut.count
        require_tokenizer(self._tokenizer, "image_data")
        return self._tokenizer.encode(image.cut.labelled(self.marker), add_special_tokens=False)

    def _starts(self, prompt: Prompt, images: list[OpenImage], places: list[int]) -> list[int]:
        lengths = [length for image in images for length in image.cut.lengths(self._info)]
        starts, taken = [], 0
        for length in lengths if sum(lengths) == len(places) else ():
            if places[taken + length - 1] - places[taken] == length - 1:
                starts.append(places[taken])
            taken += length
        if len(starts) != len(lengths):
            field = image_field(prompt)
            raise InvalidRequestError(
                f"`{field}` has {len(images)} images, but the prompt has {len(places)} of the token {self.marker}. "
                f"It needs one for each image, or all {sum(lengths)} in the places that the model's processor gives.",
                field,
            )
        return starts
