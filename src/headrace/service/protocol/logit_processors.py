"""Supports one of SGLang's pickled `custom_logit_processor` classes, by reading its name. No pickle is executed."""

import pickletools
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from headrace.core.errors import InvalidRequestError
from headrace.core.sampling import NgramBan
from headrace.service.protocol import limits
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.parsing import check_token_ids, convert

_MODULE: Final = "sglang.srt.sampling.custom_logit_processor"
_REPEAT_BAN: Final = "DeepseekOCRNoRepeatNGramLogitProcessor"
_MAX_PICKLE_CHARS: Final = 1024


class _Pickled(Struct):
    callable: str  # the pickle, in hex


class _BanParams(Struct, forbid_unknown_fields=True):
    """The `custom_params` of the n-gram ban.

    Unknown keys are refused and not ignored, because some SGLang versions have further keys that end an OCR page or the
    whole answer.
    """

    ngram_size: Annotated[int, Meta(ge=0, le=limits.MAX_BANNED_NGRAM)]
    window_size: Annotated[int, Meta(ge=0, le=limits.MAX_BAN_WINDOW)]
    whitelist_token_ids: list[int] | None = None
    thinking_budget: Any = None


class _Fields(Struct):
    custom_params: _BanParams


def ngram_ban(processor: str, custom_params: object, vocab_size: int) -> NgramBan | None:
    if not processor:
        return None
    if _names_in(processor) != f"{_MODULE} {_REPEAT_BAN}":
        problem = f"`custom_logit_processor` must be SGLang's {_REPEAT_BAN}: this server runs no client's code."
        raise InvalidRequestError(problem, "custom_logit_processor")
    # Conversion is not strict, because gRPC sends every number as a float.
    params = convert({"custom_params": custom_params}, _Fields, InvalidRequestError, strict=False).custom_params
    field, exempt = "custom_params.whitelist_token_ids", params.whitelist_token_ids or []
    check_limit(field, len(exempt), vocab_size, "ids")
    check_token_ids(field, exempt, vocab_size)
    if not 0 < params.ngram_size <= params.window_size:
        return None
    return NgramBan(params.ngram_size, params.window_size, frozenset(exempt), vocab_size)


def _names_in(processor: str) -> str:
    """Returns the strings in the pickle, joined by spaces, or "" if the pickle is malformed or too long.

    An importable class is pickled as just two strings: its module and its name.
    """
    if len(processor) > _MAX_PICKLE_CHARS:
        return ""
    try:
        pickled = bytes.fromhex(msgspec.json.decode(processor, type=_Pickled).callable)
        return " ".join(argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return ""
