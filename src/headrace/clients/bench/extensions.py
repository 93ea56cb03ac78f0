"""Detects which extensions of the OpenAI protocol a server accepts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Final

from headrace.clients.bench.errors import RefusedError

# These words are common enough to be one token each in any vocabulary.
_WORDS: Final = """the of and to in is that for it as was with be by on not he this are or his from at which but have an
had they you were their one all we can her has there been if more when will would who so no time year day way man world
life hand part place work week case point number group fact water house book word side""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Extensions:
    """The optional parts of the OpenAI protocol that a benchmark uses with one server."""

    chat: bool = False  # whether prompts go to the chat route, because there is no completions route
    token_ids: bool = True  # whether a prompt may be a list of token ids
    ignore_eos: bool = True
    usage: bool = True  # whether a stream can end with its token counts
    usage_in_chunks: bool = True  # whether every chunk can carry the token counts so far

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    def body(self, ids: list[int], stream: bool) -> dict[str, Any]:
        prompt = ids if self.token_ids else " ".join(_WORDS[token % len(_WORDS)] for token in ids)
        body: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if stream and self.usage:
            in_chunks = {"continuous_usage_stats": True} if self.usage_in_chunks else {}
            body["stream_options"] = {"include_usage": True} | in_chunks
        return body

    def notes(self) -> list[str]:
        """Returns notes on how this server's requests differ from the standard ones."""
        notes = {
            "It has no completions route, so prompts are chat messages.": self.chat,
            "It takes no token ids, so prompts are words of about one token each.": not self.token_ids,
            "It refuses ignore_eos, so answers may end early.": not self.ignore_eos,
        }
        return [note for note, applies in notes.items() if applies]


def negotiate(attempt: Callable[[Extensions], object]) -> Extensions:
    """Returns as many extensions as the server accepts. `attempt` sends a request, or raises `RefusedError`.

    This first tries all extensions at once. If that fails, it finds a route that works with none, and then adds them
    one at a time.
    """

    def accepted(extensions: Extensions) -> bool:
        with suppress(RefusedError):
            attempt(extensions)
            return True
        return False

    if accepted(Extensions()):
        return Extensions()
    extensions = Extensions(token_ids=False, ignore_eos=False, usage=False, usage_in_chunks=False)
    try:
        attempt(extensions)
    except RefusedError:
        extensions = replace(extensions, chat=True)
        if not accepted(extensions):
            raise
    candidates = ["ignore_eos", "usage", "usage_in_chunks"]
    if not extensions.chat:
        candidates.append("token_ids")
    for name in candidates:
        if accepted(richer := replace(extensions, **{name: True})):
            extensions = richer
    return extensions
