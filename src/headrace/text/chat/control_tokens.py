"""Keeps the text of a chat request from being read as control tokens.

Before a template sees the text, each character with which a control token starts or ends is *masked*: a stand-in takes
its place. No joining, trimming or deleting by the template can then make a control token of it. The stand-ins are
halves of surrogate pairs, which no request can hold. The encoder turns them back into ordinary text.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import groupby, zip_longest
from typing import Any, Final

from headrace.text.chat.message import ROLES, Message
from headrace.text.tokenizer import Tokenizer
from headrace.utils.cancellation import check_cancelled

_FIRST_STAND_IN: Final = 0xD801  # The one before it is `IMAGE_MARK`.
_BLOCK_CHARS: Final = 1 << 16  # of one string operation, which holds the GIL
_PUNCTUATION: Final = re.compile(r"[^\w\s]")
_EDGES: Final = re.compile(r"^\W+|\W+$")
_MARKER: Final = re.compile(r"[^\w\s].*[^\W\d_].*", re.DOTALL)  # unlike a word, or a run of spaces or dashes
_BARRED: Final = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}].+>")
# The markers that a model writes inside its own turn, around its thought and its calls.
_INSIDE_A_TURN: Final = re.compile(
    r"^(?!.*(result|response|output))"
    r"(.*(think|thought|reason|inner_|(tool|function).?call|call.?id|_action|arg_|args|param|invoke|dsml|▁sep|python_)"
    r"|<\|channel>$|<channel\|>$)",
    re.IGNORECASE,
)
_ESCAPED_STAND_IN: Final = re.compile(r"\\(?:u(d[89ab][0-9a-f]{2})|.)")


class _Masked(str):
    """Some templates print a list or a dict, and Python would then spell each stand-in as an escape."""

    __slots__ = ()

    def __repr__(self) -> str:
        return _ESCAPED_STAND_IN.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[0], super().__repr__())


class ControlTokens:
    """Safe on any thread."""

    def __init__(self, tokenizer: Tokenizer, written: str) -> None:
        """`written` holds every marker that the template or the server may write.

        An added token that is not special counts only if it is among those, or has the form `<|name|>`. Others, such as
        Gemma's `<table>`, are ordinary text.
        """
        self._tokenizer = tokenizer
        self._ids = {
            text: token
            for token, text in tokenizer.added_tokens.items()
            if text.strip()
            if token in tokenizer.special_ids or _BARRED.fullmatch(text) or _is_written(text, written)
        }
        self._pattern = re.compile(_any_of(self._ids) if self._ids else "(?!)")
        self._longest = max(map(len, self._ids), default=0)
        self._edges = {found[at] for text in self._ids if (found := _PUNCTUATION.findall(text)) for at in (0, -1)}
        self._words = [text for text in self._ids if not _PUNCTUATION.search(text)]
        self._names = {_EDGES.sub("", text) for text in self._ids} - {""}
        masked = sorted(self._edges | {text[0] for text in (*self._words, *self._names)})
        self._stand_ins = {character: chr(_FIRST_STAND_IN + index) for index, character in enumerate(masked)}
        self._own_markers = {
            self._mask_text(text): text for text in self._ids if _INSIDE_A_TURN.search(text) and text in written
        }
        self._any_normalized = not tokenizer.normalized_ids.isdisjoint(self._ids.values())
        self._secret = secrets.token_hex(8)

    def mask(self, value: Any) -> Any:
        """A copy of a JSON value, with every string and key masked."""
        if isinstance(value, str):
            masked = self._mask_text(value)
            return value if masked == value else _Masked(masked)
        if isinstance(value, dict):
            check_cancelled()
            return {self.mask(key): self.mask(each) for key, each in value.items()}
        return list(map(self.mask, value)) if isinstance(value, list | tuple) else value

    def mask_message(self, plain: Message) -> Message:
        """An assistant's text keeps the markers of thoughts and calls, none of which can end its turn."""
        message: Message = self.mask(plain)
        if message["role"] not in ROLES:
            message["role"] = self._mask_name(message["role"])
        for call in message.get("tool_calls", ()):
            if isinstance(function := call.get("function"), dict) and "arguments" in function:
                function["arguments"] = self._mask_keys(function["arguments"])
        if message["role"] == "assistant":
            for key in ("content", "reasoning_content", "thinking", "reasoning"):
                if isinstance(message.get(key), _Masked):
                    for masked, marker in self._own_markers.items():
                        message[key] = message[key].replace(masked, marker)
        return message

    def unmask(self, text: str) -> str:
        return text if text.isascii() else _by_block(text, lambda block: _replace(block, self._originals))

    def are_same_in(self, first: str, second: str) -> bool:
        """Whether the two prompts have the same control tokens, in the same order."""
        pairs = zip_longest(self._find(first), self._find(second))
        return all(one and other and one[0] == other[0] for one, other in pairs)

    def encode(self, prompt: str) -> list[int]:
        """Only the control tokens that `prompt` spells without stand-ins become tokens."""
        if self.unmask(prompt) == prompt and not self._appear_when_normalized(prompt):
            return self._tokenizer.encode(prompt, add_special_tokens=False)
        parts: list[str] = []
        done = 0
        for found in self._find(prompt):
            parts += (self.unmask(prompt[done : found.start()]), self._alias(self._ids[found[0]]))
            done = found.end()
        return self._encode_aliased("".join((*parts, self.unmask(prompt[done:]))))

    @cached_property
    def _originals(self) -> dict[str, str]:
        return {stand_in: character for character, stand_in in self._stand_ins.items()}

    @cached_property
    def _replacements(self) -> dict[str, str]:
        return {text: self._stand_ins[text[0]] + text[1:] for text in (*self._edges, *self._words)}

    @cached_property
    def _encode_aliased(self) -> Callable[[str], list[int]]:
        return self._tokenizer.renaming({token: self._alias(token) for token in self._ids.values()})

    def _alias(self, token: int) -> str:
        return f"{self._secret}{token};"

    def _mask_text(self, text: str) -> str:
        if self._words:  # A block could end inside one.
            return _replace(text, self._replacements)
        return _by_block(text, lambda block: _replace(block, self._replacements))

    def _mask_name(self, name: Any) -> Any:
        """Templates put brackets of their own around roles and the names of arguments."""
        if not isinstance(name, str) or (core := _EDGES.sub("", name[: self._longest])) not in self._names:
            return name
        return _Masked(name.replace(core[0], self._stand_ins[core[0]], 1))

    def _mask_keys(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._mask_name(key): self._mask_keys(each) for key, each in value.items()}
        return list(map(self._mask_keys, value)) if isinstance(value, list) else value

    def _find(self, text: str) -> Iterator[re.Match[str]]:
        done = 0
        for start in range(0, len(text), _BLOCK_CHARS):
            check_cancelled()
            end = start + _BLOCK_CHARS
            for found in self._pattern.finditer(text, max(start, done), end + self._longest):
                if found.start() < end:
                    done = found.end()
                    yield found

    def _appear_when_normalized(self, text: str) -> bool:
        """Some tokens are looked for after a normalizer, which can make one of a lookalike."""
        if not self._any_normalized:
            return False
        for start in range(0, len(text), _BLOCK_CHARS):
            check_cancelled()
            block = text[start : start + _BLOCK_CHARS + 4 * self._longest]
            if self._pattern.findall(self._tokenizer.normalize(block)) != self._pattern.findall(block):
                return True
        return False


def _is_written(token: str, written: str) -> bool:
    """A template may write only one of a pair of tags."""
    twins = (token, token.replace("</", "<"), token.replace("<", "</"))
    return bool(_MARKER.fullmatch(token)) and any(twin in written for twin in twins)


def _any_of(texts: Collection[str]) -> str:
    """A regex for the longest of `texts`. It has the shape of a trie, since a vocabulary may hold thousands."""
    groups = groupby(sorted(filter(None, texts)), key=lambda text: text[0])
    branches = [re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groups]
    if "" in texts:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _replace(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _by_block(text: str, change: Callable[[str], str]) -> str:
    if len(text) <= _BLOCK_CHARS:
        return change(text)
    return "".join(map(change, _blocks(text)))


def _blocks(text: str) -> Iterable[str]:
    for start in range(0, len(text), _BLOCK_CHARS):
        check_cancelled()
        yield text[start : start + _BLOCK_CHARS]
