"""Detects which extensions of the OpenAI protocol a server accepts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Final

from headrace.clients.bench.errors import RefusedError

# Common enough to be one token each in any vocabulary.
_WORDS: Final = """the of and to in is that for it as was with be by on not he this are or his from at which but have an
had they you were their one all we can her has there been if more when will would who so no time year day way man world
life hand part place work week case point number group fact water house book word side""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Dialect:
    chat: bool = False
    token_ids: bool = True
    ignore_eos: bool = True
    usage: bool = True
    usage_in_chunks: bool = True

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


def negotiate(attempt: Callable[[Dialect], object]) -> Dialect:
    """Returns the dialect with the most extensions for which `attempt` succeeds."""

    def accepted(dialect: Dialect) -> bool:
        with suppress(RefusedError):
            attempt(dialect)
            return True
        return False

    if accepted(Dialect()):
        return Dialect()
    dialect = Dialect(token_ids=False, ignore_eos=False, usage=False, usage_in_chunks=False)
    try:
        attempt(dialect)
    except RefusedError:
        dialect = replace(dialect, chat=True)
        if not accepted(dialect):
            raise
    for extension in ("ignore_eos", "usage", "usage_in_chunks", *(() if dialect.chat else ("token_ids",))):
        if accepted(richer := replace(dialect, **{extension: True})):
            dialect = richer
    return dialect
