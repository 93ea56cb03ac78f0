"""One call's images, and their positions in its prompts. Only `decode` needs the event loop."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from msgspec.structs import replace

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.multimodal import ImageError, ImageInfo, MultiModalItem, TileLayout
from headrace.multimodal.reader import ImageReader, OpenImage
from headrace.service.inputs.image_memory import ImageReservation
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.protocol.call import Conversation, Prompt
from headrace.service.resources.workers import HUGE, LARGE, WorkerThreads
from headrace.text.served import require_tokenizer
from headrace.text.tokenizer import Tokenizer


def image_key(source: object) -> Hashable:
    """Returns a key that is equal for repeated uses of one image within a call."""
    return source if isinstance(source, str | bytes) else id(source)


def image_field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt.source, Conversation) else "image_data"


def image_errors_at(prompt: Prompt, index: int) -> AbstractContextManager[None]:
    """Reports an `ImageError` as a request error that names the prompt's image or page at `index`."""
    name = f"Page {prompt.first_page + index} of" if prompt.first_page else f"Image {index + 1} of"
    return image_errors(name, image_field(prompt))


@contextmanager
def image_errors(name: str, field: str) -> Iterator[None]:
    """Reports an `ImageError` as a request error about `name` in `field`."""
    try:
        yield
    except ImageError as error:
        raise InvalidRequestError((f"{name} ", Field(field), f" {error}.")) from None


class MultiModalInputs:
    """The opened images of one call.

    While the prompts are tokenized, `expand` replaces each image's placeholder with as many tokens as the image takes,
    and `mm_items` records the positions. Once every prompt is valid, `decode` fills in the pixels. An image that is
    split into tiles has several multimodal items.
    """

    def __init__(
        self, images: dict[Hashable, OpenImage], reader: ImageReader, info: ImageInfo, tokenizer: Tokenizer
    ) -> None:
        self.marker = tokenizer.token_text(info.marker)
        self._images = images
        # An object that is unique to this call. It is part of the key of an image that other calls must not share.
        self._nonce = object()
        self._reader = reader
        self._info = info
        self._tokenizer = tokenizer
        self._uses: dict[Hashable, tuple[Prompt, int]] = {}  # the first use of each image, for each cache salt

    def with_margins(self, text: str, chosen: Sequence[int] | None) -> str:
        """Puts the model's `ImageFrame.margin` around each image's marker, unless the client has expanded the prompt.

        `chosen` is as in `expand`.
        """
        margin = self._info.frame.margin if self._info.frame else ""
        if not margin or (chosen is None and self._tokenizer.token_text(self._info.placeholder) in text):
            return text
        first, *rest = text.split(self.marker)
        images, padded = set(range(len(rest)) if chosen is None else chosen), margin + self.marker + margin
        return first + "".join(
            (padded if number in images else self.marker) + after for number, after in enumerate(rest)
        )

    def expand(self, prompt: Prompt, ids: list[int], chosen: Sequence[int] | None) -> tuple[list[int], list[int]]:
        """Replaces each image's marker with as many placeholders as the image needs, without decoding any pixels.

        Returns the new token ids and the offset of each multimodal item. If `chosen` is given, it says which of the
        markers in `ids` stand for images, numbered in order of appearance.

        `ids` normally has one marker for each image. Otherwise the client must have expanded the markers
        already, and `ids` is checked and returned unchanged.
        """
        images = [self._images[image_key(source)] for source in prompt.images]
        positions = [at for at, token in enumerate(ids) if token == self._info.marker]
        if chosen is not None:
            positions = [positions[number] for number in chosen if number < len(positions)]
        # If the marker is the start of a frame, an expanded prompt still has one for each image.
        has_placeholders = (
            chosen is None and self._info.marker != self._info.placeholder and self._info.placeholder in ids
        )
        if has_placeholders or len(positions) != len(images):
            return ids, self._starts_in_expanded(prompt, images, ids, len(positions))
        expanded: list[int] = []
        starts = []
        for image, previous, position in zip(images, [-1, *positions], positions, strict=False):
            expanded += ids[previous + 1 : position]
            lengths = iter(image.plan.token_counts(self._info))
            for token in self._image_tokens(image):
                if token == self._info.placeholder:
                    starts.append(len(expanded))
                    expanded += [token] * (next(lengths) - 1)
                expanded.append(token)
        return expanded + ids[positions[-1] + 1 :], starts

    def mm_items(self, prompt: Prompt, starts: list[int]) -> tuple[MultiModalItem, ...]:
        """Returns multimodal items that have only their `start`, and notes that the prompt's images must be decoded.

        `decode` fills in the rest later, so that every prompt is validated before any image is decoded.
        """
        for index in range(len(prompt.images)):
            self._uses.setdefault(self._key(prompt, index), (prompt, index))
        return tuple(MultiModalItem(0, start, 0, 0, 0, b"") for start in starts)

    async def decode(
        self, prompts: list[Prompt], ready: list[ProcessedPrompt], reservation: ImageReservation, workers: WorkerThreads
    ) -> list[ProcessedPrompt]:
        """Returns `ready` with its images decoded.

        Each image is a separate task, so that other calls can run in between and the work stops if the client leaves.
        """
        # A decoded pixel takes 3 bytes.
        shared = reservation.reserve_images(
            {key: 3 * self._image(*use).plan.num_pixels for key, use in self._uses.items()}
        )
        for key, (prompt, index) in self._uses.items():
            if shared[key].mm_items is None:
                work = partial(self._reader.mm_items, self._image(prompt, index), prompt.cache_salt)
                with image_errors_at(prompt, index):
                    mm_items = await workers.run(work, HUGE)
                shared[key].mm_items = shared[key].mm_items or mm_items  # another call may have decoded it first

        def fill(prompt: Prompt, unfilled: ProcessedPrompt) -> ProcessedPrompt:
            keys = (self._key(prompt, index) for index in range(len(prompt.images)))
            decoded_items = [mm_item for key in keys for mm_item in shared[key].mm_items or ()]
            first = len(unfilled.mm_items) - len(decoded_items)  # the items of a session's earlier turns come first
            placed = (
                replace(each, start=at.start) for each, at in zip(decoded_items, unfilled.mm_items[first:], strict=True)
            )
            return replace(unfilled, mm_items=(*unfilled.mm_items[:first], *placed))

        return await workers.run(lambda: list(map(fill, prompts, ready)), LARGE)

    def _image(self, prompt: Prompt, index: int) -> OpenImage:
        return self._images[image_key(prompt.images[index])]

    def _key(self, prompt: Prompt, index: int) -> Hashable:
        """Returns the key under which the decoded pixels of one of the prompt's images are shared.

        An image that came as a file has a digest of its bytes, so different calls can share it. Any other image is
        shared only within this call.
        """
        image = self._image(prompt, index)
        return image.digest or (self._nonce, id(image)), image.plan, prompt.cache_salt

    def _image_tokens(self, image: OpenImage) -> list[int]:
        """Returns the tokens that stand for `image`, with one placeholder for each of its multimodal items."""
        if frame := self._info.frame:
            return [frame.start, self._info.placeholder, frame.end]
        if not isinstance(self._info.layout, TileLayout):
            return [self._info.placeholder] * image.plan.num_items
        require_tokenizer(self._tokenizer, "image_data")
        return self._tokenizer.encode(image.plan.prompt_text(self.marker), add_special_tokens=False)

    def _starts_in_expanded(self, prompt: Prompt, images: list[OpenImage], ids: list[int], markers: int) -> list[int]:
        """Returns the offset of each item in a prompt that the client has expanded already."""
        positions = [at for at, token in enumerate(ids) if token == self._info.placeholder]
        lengths = [length for image in images for length in image.plan.token_counts(self._info)]
        starts, taken = [], 0
        # Each item needs a run of `length` consecutive placeholders.
        for length in lengths if sum(lengths) == len(positions) else ():
            if positions[taken + length - 1] - positions[taken] == length - 1:
                starts.append(positions[taken])
            taken += length
        if len(starts) != len(lengths):
            problem = (
                f" has {len(images)} images, but the prompt has {markers} of the token {self.marker}. "
                f"It needs one for each image, or all {sum(lengths)} in the places that the model's processor gives."
            )
            raise InvalidRequestError((Field(image_field(prompt)), problem))
        return starts
