"""Parses one input line. Its `body` is passed on unchanged, for the server to validate."""

import re
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

import msgspec

from headrace.clients.batch.errors import LineError
from headrace.clients.batch.source import MAX_LINE_BYTES, Line

ROUTES: Final = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
_QUOTE_LIMIT: Final = 80


class BatchRequest(NamedTuple):
    number: int
    digest: str
    custom_id: str
    route: str
    body: bytes


class _Envelope(msgspec.Struct):
    custom_id: object = None
    method: object = "POST"
    url: object = None
    body: msgspec.Raw = msgspec.Raw(b"null")


class _Body(msgspec.Struct):
    stream: object = None


def read_request(line: Line, claim: Callable[[str, int], int]) -> BatchRequest:
    """Parses a line, or raises `LineError`.

    `claim` reserves a `custom_id`, and returns the line number that owns it.
    """
    envelope = _envelope(line.text)
    custom_id = envelope.custom_id
    if custom_id is None or custom_id == "":
        raise LineError("missing_custom_id", "`custom_id` is missing")
    if not isinstance(custom_id, str):
        raise LineError("invalid_custom_id", f"`custom_id` must be a string, and is {_quote(custom_id)}")
    if (owner := claim(custom_id, line.number)) != line.number:
        # This error's result gets no `custom_id`, so that looking the id up in the output finds only the first line's
        # result.
        raise LineError("duplicate_custom_id", f"the `custom_id` {_quote(custom_id)} is a duplicate of line {owner}'s")
    if str(envelope.method).upper() != "POST":
        raise LineError("invalid_method", f"`method` must be POST, and is {_quote(envelope.method)}", custom_id)
    if envelope.url not in ROUTES:
        cause = f"`url` must be one of {', '.join(ROUTES)}, and is {_quote(envelope.url)}"
        raise LineError("invalid_url", cause, custom_id)
    try:
        stream = msgspec.json.decode(envelope.body, type=_Body).stream
    except msgspec.DecodeError:
        raise LineError("invalid_body", "`body` must be a JSON object", custom_id) from None
    if stream:
        raise LineError("streaming_unsupported", "a batch cannot stream; remove `stream` from `body`", custom_id)
    return BatchRequest(line.number, line.digest, custom_id, str(envelope.url), bytes(envelope.body))


def why_not_jsonl(lines: Iterable[Line]) -> str | None:
    """Returns the first line's error if the file has lines and none is a JSON object, and otherwise None."""
    first = None
    for line in lines:
        try:
            _envelope(line.text)
        except LineError as error:
            first = first or f"Line {line.number}: {error}"
        else:
            return None
    return first


def _envelope(text: bytes | None) -> _Envelope:
    if text is None:
        raise LineError("line_too_long", f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    try:
        return msgspec.json.decode(text.decode(), type=_Envelope)
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text; save the file as UTF-8"
    except msgspec.ValidationError as error:
        cause = f"it is not a JSON object with `custom_id`, `url` and `body` ({error})"
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"it is not valid JSON ({error}){_error_context(text, error)}"
    raise LineError("invalid_json_line", cause)


def _error_context(text: bytes, error: Exception) -> str:
    """Quotes the text around a JSON error, since an offset is little help in a line of thousands of bytes."""
    if not (found := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    start = max(0, int(found[1]) - _QUOTE_LIMIT // 4)
    return f" near {text[start : start + _QUOTE_LIMIT // 2].decode(errors='ignore')!r}"


def _quote(value: object) -> str:
    text = "missing" if value is None else msgspec.json.encode(value).decode()
    return text if len(text) <= _QUOTE_LIMIT else f"{text[:_QUOTE_LIMIT]}..."
