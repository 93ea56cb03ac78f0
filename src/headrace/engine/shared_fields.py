"""Sends the large fields that the requests of one API call share only once to an engine's process.

In memory, the samples of a prompt share one object for the prompt, the grammar and so on. Serialization would otherwise
write a copy of that object for each request.
"""

from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.messages import GenerateReq, Message, SubmitReq
from headrace.core.multimodal import MultiModalItem
from headrace.core.sampling import StopRule

# The fields that may be large, each with what is sent in its place.
_PLACEHOLDERS: Final[dict[str, Any]] = {"prompt": [], "stop": StopRule(0), "grammar": None, "logprobs": None}
_BIAS: Final = "logit_bias"


class CompactSubmit(Struct, frozen=True, tag=True):
    """A `SubmitReq` in which each large field that repeats is sent only once."""

    requests: list[GenerateReq]
    repeats: list[list[str]]  # for each request, the names of the fields to copy from the preceding request


def without_repeats(message: Message) -> Message | CompactSubmit:
    """Turns a `SubmitReq` into a `CompactSubmit`, and returns any other message as it is.

    A large field that equals that of the preceding request is replaced by a placeholder. An image's pixels are sent
    only with its first occurrence.
    """
    if not isinstance(message, SubmitReq):
        return message
    compact, sent_mm_items = CompactSubmit([], []), set[int]()

    def once(mm_item: MultiModalItem) -> MultiModalItem:
        if mm_item.token in sent_mm_items:
            return replace(mm_item, pixels=b"")
        sent_mm_items.add(mm_item.token)
        return mm_item

    for previous, params in zip([None, *message.requests], message.requests, strict=False):
        repeats = [name for name in _PLACEHOLDERS if previous and _same(getattr(previous, name), getattr(params, name))]
        fields = {name: _PLACEHOLDERS[name] for name in repeats}
        if previous and params.sampler.logit_bias and previous.sampler.logit_bias is params.sampler.logit_bias:
            repeats.append(_BIAS)
            fields["sampler"] = replace(params.sampler, logit_bias=())
        compact.requests.append(replace(params, mm_items=tuple(map(once, params.mm_items)), **fields))
        compact.repeats.append(repeats)
    return compact


def with_repeats(message: Message | CompactSubmit) -> Message:
    """Undoes `without_repeats`. The requests then share one object for each repeated field."""
    if not isinstance(message, CompactSubmit):
        return message
    requests: list[GenerateReq] = []
    pixels: dict[int, bytes] = {}
    for params, repeats in zip(message.requests, message.repeats, strict=True):
        fields = {name: getattr(requests[-1], name) for name in repeats if name != _BIAS}
        if _BIAS in repeats:
            fields["sampler"] = replace(params.sampler, logit_bias=requests[-1].sampler.logit_bias)
        mm_items = tuple(replace(each, pixels=pixels.setdefault(each.token, each.pixels)) for each in params.mm_items)
        requests.append(replace(params, mm_items=mm_items, **fields))
    return SubmitReq(requests)


def _same(first: object, second: object) -> bool:
    return first is second or first == second
