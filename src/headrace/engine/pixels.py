"""Samples and prompts share their pixels. A message to another process would copy them once for each."""

from collections.abc import Callable

from msgspec.structs import replace

from headrace.core.images import Picture
from headrace.core.messages import Message, SubmitReq


def without_repeats(message: Message) -> Message:
    sent: set[int] = set()

    def once(picture: Picture) -> Picture:
        if picture.token in sent:
            return replace(picture, pixels=b"")
        sent.add(picture.token)
        return picture

    return _mapped(message, once)


def with_repeats(message: Message) -> Message:
    pixels: dict[int, bytes] = {}
    return _mapped(message, lambda each: replace(each, pixels=pixels.setdefault(each.token, each.pixels)))


def _mapped(message: Message, change: Callable[[Picture], Picture]) -> Message:
    if not isinstance(message, SubmitReq) or not any(spec.pictures for spec in message.requests):
        return message
    return SubmitReq([replace(spec, pictures=tuple(map(change, spec.pictures))) for spec in message.requests])
