"""Builds the prompts of a decoder that reranks, such as Qwen3-Reranker. Safe on any thread."""

import re
from contextlib import suppress
from itertools import takewhile
from typing import Final, NamedTuple

from msgspec import Struct

from headrace.core.errors import Field, InvalidRequestError
from headrace.service.chat.chat_model import ChatModel
from headrace.service.inputs.long_text import encode_enough
from headrace.service.protocol import limits
from headrace.service.protocol.call import Prompt
from headrace.text.tokenizer import Tokenizer

# As in SGLang, a reranker is recognized by this sentence in its chat template, whose quotes may be escaped.
_ASKS_YES_OR_NO: Final = re.compile(r'answer can only be \\?"yes\\?" or \\?"no\\?"', re.IGNORECASE)
_ANSWERS: Final = ("yes", "no")
_QUERY, _DOCUMENT, _INSTRUCT = "probe_query", "probe_document", "probe_instruct"


class _Roles(NamedTuple):
    query: str
    document: str
    instruct: str | None = None  # None if the template reads the instruction only from the variable `instruct`


# A checkpoint's own template picks its inputs by role. Others read the first two messages, or those of the user.
_CANDIDATE_ROLES: Final = (_Roles("query", "document", "system"), _Roles("query", "document"), _Roles("user", "user"))


class RerankInputs(Struct, frozen=True):
    """Renders a query and a document into a prompt that asks whether the document is relevant."""

    chat: ChatModel
    roles: _Roles
    takes_instruction: bool
    answer_ids: tuple[int, ...]  # the ids of "yes" and "no"
    max_tokens: int  # the limit on a prompt
    truncate: bool

    def tokens(self, prompt: Prompt) -> list[int]:
        """Returns the ids of a prompt whose `source` is the document. Truncation cuts only the document's end."""
        assert isinstance(prompt.source, str)
        max_tokens, truncate = self.max_tokens, self.truncate or prompt.truncate_to is not None
        if prompt.truncate_to is not None and prompt.truncate_to > 0:
            max_tokens = min(max_tokens, prompt.truncate_to)
        max_chars = max_tokens * limits.MAX_CHARS_PER_TOKEN
        for field, text in ("query", prompt.query), ("instruct", prompt.instruct), ("text", prompt.source):
            if len(text) > max_chars and not (truncate and field == "text"):
                raise limits.too_long(max_tokens, Field(field), f" has {len(text)} characters")

        def encode(document: str) -> list[int]:
            return self.chat.encode(_render(self.chat, self.roles, prompt.query, document, prompt.instruct))

        ids = encode_enough(encode, prompt.source[:max_chars], max_tokens, truncate, "text")
        if len(ids) <= max_tokens:
            return ids
        if not truncate:
            raise limits.too_long(max_tokens, Field("text"), f" makes a prompt of {len(ids)} tokens")
        shortest = encode("a")
        if len(shortest) > max_tokens:
            raise limits.too_long(max_tokens, Field("query"), f" makes a prompt of {len(shortest)} tokens")
        ending = _common_suffix(shortest, encode("b"))  # the tokens that the template puts after the document
        return ids[: max_tokens - len(ending)] + ending


def detect_reranker(chat: ChatModel, tokenizer: Tokenizer, max_tokens: int, truncate: bool) -> RerankInputs | None:
    """Returns None unless the chat template asks for "yes" or "no", and shows both a query and a document."""
    if not _ASKS_YES_OR_NO.search(chat.template_source):
        return None
    answers = [tokenizer.encode(word, add_special_tokens=False) for word in _ANSWERS]
    if any(len(ids) != 1 for ids in answers):
        return None
    for roles in _CANDIDATE_ROLES:
        with suppress(InvalidRequestError):
            probe = _render(chat, roles, _QUERY, _DOCUMENT, _INSTRUCT)
            if _QUERY in probe and _DOCUMENT in probe:
                answer_ids = tuple(ids[0] for ids in answers)
                return RerankInputs(chat, roles, _INSTRUCT in probe, answer_ids, max_tokens, truncate)
    return None


def _render(chat: ChatModel, roles: _Roles, query: str, document: str, instruct: str) -> str:
    messages = [{"role": roles.query, "content": query}, {"role": roles.document, "content": document}]
    if instruct and roles.instruct:
        messages.insert(0, {"role": roles.instruct, "content": instruct})
    # A template's default instruction applies only if the variable is undefined.
    return chat.render_verbatim(messages, {"instruct": instruct} if instruct else {})


def _common_suffix(first: list[int], second: list[int]) -> list[int]:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
