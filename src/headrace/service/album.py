"""One call's images, and their places in its prompts. Pure work, safe on any thread."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from msgspec.structs import replace

from headrace.core.errors import InvalidRequestError
from headrace.core.images import ImageError, ImageInfo, Picture, Tiling
from headrace.images.reader import ImageReader, OpenImage
from headrace.service.call import Conversation, Prompt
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


class Album:
    def __init__(
        self, images: dict[Hashable, OpenImage], reader: ImageReader, info: ImageInfo, tokenizer: Tokenizer
    ) -> None:
        self.marker = tokenizer.token_text(info.placeholder)
        self._images = images
        self._reader = reader
        self._info = info
        self._tokenizer = tokenizer
        self._pictures: dict[tuple[Hashable, str], list[Picture]] = {}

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

    def pictures(self, prompt: Prompt, starts: list[int]) -> tuple[Picture, ...]:
        pictures: list[Picture] = []
        for index, source in enumerate(prompt.images):
            key = (identity(source), prompt.cache_salt)
            if key not in self._pictures:
                with blaming(prompt, index):
                    self._pictures[key] = self._reader.pictures(self._images[key[0]], prompt.cache_salt)
            pictures += self._pictures[key]
        return tuple(replace(picture, start=start) for picture, start in zip(pictures, starts, strict=True))

    def _frame(self, image: OpenImage) -> list[int]:
        """With one placeholder for each picture."""
        if not isinstance(self._info.layout, Tiling):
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
