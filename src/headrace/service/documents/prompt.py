"""Derives each page group's prompt from the document's prompt.

A page group is a run of consecutive document pages that go into one engine request. The document's prompt has one
placeholder where the pages go, and a page group's prompt repeats that placeholder for each of its pages.
"""

import re
from typing import Any, Final

from msgspec.structs import replace

from headrace.core.errors import Field, InvalidRequestError
from headrace.service.protocol.call import Conversation, Prompt
from headrace.text.chat.image_parts import IMAGE_MARK, take_images
from headrace.text.chat.message import Message

# Qwen's models expect these tokens around each image.
_VISION_START, _VISION_END = re.escape("<|vision_start|>"), re.escape("<|vision_end|>")
_IMAGE_MARK_PART: Final = {"type": "text", "text": IMAGE_MARK}


def with_pages_apart(prompt: Prompt) -> Prompt:
    """Moves the files and images out of a conversation's messages, and into `prompt.images`.

    One `IMAGE_MARK` stays in the message where the first of them was, as the placeholder for the pages.
    """
    if not isinstance(prompt.source, Conversation):
        return prompt
    messages, urls = take_images(list(map(_with_files_as_images, prompt.source.messages)))
    with_pages = [message for message in messages if _IMAGE_MARK_PART in _parts(message)]
    if len(with_pages) > 1:
        raise InvalidRequestError("The pages of a `document` must all be in one message.", "messages")
    for message in with_pages:
        parts = _parts(message)
        after = parts.index(_IMAGE_MARK_PART) + 1
        parts[after:] = [part for part in parts[after:] if part != _IMAGE_MARK_PART]
    return replace(prompt, source=replace(prompt.source, messages=messages), images=tuple(urls))


def for_page_group(prompt: Prompt, images: tuple[object, ...], first_page: int, marker: str) -> Prompt:
    """Returns the prompt for one page group, with the document's single image placeholder repeated for each image."""
    source, count = prompt.source, len(images)
    if isinstance(source, Conversation):
        source = replace(source, messages=[_with_marks(message, count) for message in source.messages])
    elif isinstance(source, str):
        if (found := source.count(marker)) != 1:
            problem = (
                f" has {found} of the token {marker}, but a ",
                Field("document"),
                " needs one, where its pages go.",
            )
            raise InvalidRequestError((Field("text"), *problem))
        source = re.sub(
            f"({_VISION_START})?{re.escape(marker)}({_VISION_END})?", lambda place: place[0] * count, source
        )
    return replace(prompt, source=source, images=images, first_page=first_page)


def _parts(message: Message) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else []


def _with_marks(message: Message, count: int) -> Message:
    if _IMAGE_MARK_PART not in (parts := _parts(message)):
        return message
    at = parts.index(_IMAGE_MARK_PART)
    return message | {"content": [*parts[:at], *[_IMAGE_MARK_PART] * count, *parts[at + 1 :]]}


def _with_files_as_images(message: Message) -> Message:
    def as_image(part: object) -> object:
        match part:
            case {"type": "file", "file": {"file_data": str(data)}}:
                return {"type": "image_url", "image_url": data}
            case {"type": "file"}:
                raise InvalidRequestError("A `file` part needs `file_data`: this server stores no files.", "messages")
        return part

    return message | {"content": list(map(as_image, parts))} if (parts := _parts(message)) else message
