"""Tracks the position of each image while a conversation is normalized and rendered by the chat template."""

from itertools import accumulate
from typing import Final

from headrace.core.content_parts import TEXT_PART_TYPES
from headrace.core.errors import Field, InvalidRequestError
from headrace.text.chat.message import IMAGE_MARK, Message

__all__ = ["BARE_TEMPLATE", "IMAGE_MARK", "as_parts", "find_images", "has_images", "take_images"]

# The fallback for a model that has no chat template: each message's images, and then its text.
BARE_TEMPLATE: Final = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content if part.type == 'image' %}<image>{{ '\\ud800' }}{% endfor %}"
    "{{ message.content | selectattr('text') | map(attribute='text') | map('replace', '\\ud800', '')"
    " | select | join('\\n') }}"
    "{% endif %}{% endfor %}"
)


def has_images(messages: list[Message]) -> bool:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return any(isinstance(part, dict) and part.get("type") == "image_url" for parts in contents for part in parts)


def take_images(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Returns the messages with `IMAGE_MARK` in place of each image part, and the URLs of those parts."""
    urls: list[str] = []

    def marked(part: object, where: str) -> object:
        match part:
            case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
                urls.append(url)
                return {"type": "text", "text": IMAGE_MARK}
            case {"type": "image_url"}:
                raise InvalidRequestError(f"{where}.image_url.url must be a string.", "messages")
            case {"type": "file"}:
                problem = f"{where} is a file, which only chat completions with `document` read, a window at a time."
                raise InvalidRequestError(problem, "messages")
            case {"type": kind} if kind not in TEXT_PART_TYPES:
                problem = f"{where} has type {str(kind)[:80]!r}, but this model takes only text and image_url parts."
                raise InvalidRequestError(problem, "messages")
        return part

    def without_images(index: int, message: Message) -> Message:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {
            "content": [marked(each, f"messages[{index}].content[{at}]") for at, each in enumerate(parts)]
        }

    return [without_images(index, message) for index, message in enumerate(messages)], urls


def as_parts(content: str) -> list[dict[str, str]]:
    """Splits text at its image marks, into the content parts that templates expect.

    Each mark is kept as text right after its image part, so that `find_images` can find the image in the prompt.
    """
    first, *later = content.split(IMAGE_MARK)
    parts = [{"type": "text", "text": first}] if first or not later else []
    for text in later:
        parts += [{"type": "image"}, {"type": "text", "text": IMAGE_MARK + text}]
    return parts


def find_images(prompt: str, marker: str, count: int) -> tuple[str, list[int]]:
    """Removes each `IMAGE_MARK` from the prompt, and finds which occurrences of `marker` stand for an image.

    `marker` is the model's own image token, such as `<image>`, and `count` is the number of images. Returns the cleaned
    prompt, and for each image, which occurrence of `marker` is that image's, counting from 0. Any other occurrence
    comes from a user's text.
    """
    pieces = prompt.split(IMAGE_MARK)
    markers_per_piece = [piece.count(marker) for piece in pieces[:-1]]
    if len(markers_per_piece) != count or not all(markers_per_piece):
        raise InvalidRequestError(("The chat template does not show every image of ", Field("messages"), "."))
    # `as_parts` put an `IMAGE_MARK` right after each image, so an image's `marker` is the last one before that mark.
    return "".join(pieces), [total - 1 for total in accumulate(markers_per_piece)]
