"""`truncation: "auto"`, which drops the oldest messages of a conversation that is too long for the context."""

from bisect import bisect_left
from typing import Final

from msgspec.json import encode
from msgspec.structs import replace

from headrace.api.http.routes.conversation import Message
from headrace.service.inputs.input_processor import text_length
from headrace.service.protocol.call import Conversation
from headrace.service.protocol.limits import MAX_CHARS_PER_TOKEN, MAX_TOKENIZE_SIZE
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service
from headrace.utils.cancellation import check_cancelled

_ANSWER_DIVISOR: Final = 8  # This fraction of the context stays free for the answer, unless the request needs less.
_TYPICAL_BYTES_PER_TOKEN: Final = 4
_CUTS_PER_CONTEXT: Final = 8
_IMAGE_BYTES: Final = 1024  # what an image adds to a message's size, whatever the length of its URL


async def truncate(
    service: Service, conversation: Conversation, max_output_tokens: int | None, size: InputSize
) -> Conversation:
    """Returns the conversation with as few of its old messages dropped as leave room for the answer.

    If no cut is enough, this returns the shortest version, which the service then accepts or refuses as usual.
    """
    context = service.info.limits.max_request_tokens
    answer_tokens = context // _ANSWER_DIVISOR
    if max_output_tokens is not None and max_output_tokens >= 0:
        answer_tokens = min(answer_tokens, max_output_tokens)
    cuts = await service.workers.run(lambda: _cuts(conversation, context), size)

    async def cut_at(index: int) -> Conversation:
        return await service.workers.run(lambda: _without_oldest(conversation, cuts[index]), size)

    # This is a binary search, but it starts about two contexts from the end and doubles its steps back from there. A
    # very long conversation is therefore never tokenized whole.
    too_long, fitting, step = -1, len(cuts) - 1, 2 * _CUTS_PER_CONTEXT
    while fitting - too_long > 1:
        index = max(fitting - step, 0) if too_long < 0 else (too_long + fitting) // 2
        (ids,) = await service.tokenize([await cut_at(index)], add_special_tokens=False)
        too_long, fitting = (too_long, index) if len(ids) + answer_tokens <= context else (index, fitting)
        step *= 2
    return await cut_at(fitting)


def _cuts(conversation: Conversation, context: int) -> list[int]:
    """Returns the positions, in order, before which messages may be dropped. Position 0 drops nothing.

    A cut never separates a tool's result from its call. Cuts are spaced apart, and measured from the conversation's
    start, so that several turns in a row choose the same cut and reuse its cached prefix.
    """
    spacing = max(1, context * _TYPICAL_BYTES_PER_TOKEN // _CUTS_PER_CONTEXT)
    offsets = {0: 0}  # the bytes before each cut
    offset = spaced_offset = last = last_offset = 0
    for position, message in enumerate(conversation.messages):
        check_cancelled()
        if message["role"] in ("user", "assistant"):
            last, last_offset = position, offset
            if offset - spaced_offset >= spacing:
                offsets[position] = spaced_offset = offset
        offset += 0 if message["role"] == "system" else _size(message)
    offsets[last] = last_offset
    # Skip the cuts that leave more text than the service would tokenize.
    shortest = _without_oldest(conversation, last).messages
    fixed = text_length(replace(conversation, messages=[])) + sum(map(_size, shortest)) - (offset - last_offset)
    max_bytes = min(context * MAX_CHARS_PER_TOKEN, MAX_TOKENIZE_SIZE - fixed)
    return list(offsets)[bisect_left(list(offsets.values()), offset - max_bytes) :] or [last]


def _without_oldest(conversation: Conversation, cut: int) -> Conversation:
    """Drops the messages before `cut`, except system messages and the user's latest, which states an agent's task."""
    messages = conversation.messages
    task = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "user"), None)
    kept = [message for at, message in enumerate(messages[:cut]) if at == task or message["role"] == "system"]
    return replace(conversation, messages=kept + messages[cut:])


def _size(message: Message) -> int:
    """Returns the bytes that a message adds to the conversation's JSON, with a fixed size for each image."""
    parts = [] if isinstance(message["content"], str) else message["content"]
    texts = [part for part in parts if part["type"] == "text"]
    return (
        len(encode(message | {"content": texts} if parts else message)) + 1 + (len(parts) - len(texts)) * _IMAGE_BYTES
    )
