"""Keeps the text of a chat request from being tokenized as control tokens, such as `<|im_end|>`.

Before the chat template runs, each character of the request that could start or end a control token, such as "<", is
*masked*: replaced with a placeholder character. Whatever the template then joins, trims or deletes, it cannot form a
control token from the request's text. The placeholders are lone surrogates, which no request can contain.
`ControlTokens.encode` turns them back into ordinary text.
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

_FIRST_PLACEHOLDER: Final = 0xD801  # 0xD800 is `IMAGE_MARK`.
# A string operation holds the GIL, so long text is processed in blocks of this many characters.
_BLOCK_CHARS: Final = 1 << 16
_SHORT_CHARS: Final = 64
_PUNCTUATION: Final = re.compile(r"[^\w\s]")
_OUTER_PUNCTUATION: Final = re.compile(r"^\W+|\W+$")
# A marker starts with punctuation and contains a letter. This excludes plain words, and runs of spaces or dashes.
_MARKER: Final = re.compile(r"[^\w\s].*[^\W\d_].*", re.DOTALL)
_PIPE_DELIMITED: Final = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}].+>")
# Matches the control tokens that a model writes inside its own turn, around its reasoning and its tool calls. The first
# line rules out the markers of a tool's result, such as `<tool_response>`, which a model does not write. The second
# line has fragments of the tokens' names:
#   think, thought, reason, inner_     reasoning, as in <think>, [THINK] and <|inner_prefix|>
#   tool_call, function_call, call_id  tool calls, as in <tool_call>, [TOOL_CALLS] and [CALL_ID]
#   _action, invoke, python_           tool calls, as in Cohere's <|START_ACTION|> and Llama's <|python_tag|>
#   arg_, args, param                  arguments, as in GLM's <arg_key> and Mistral's [ARGS]
#   dsml, ▁sep                         DeepSeek's DSML token, and the separator inside its tool calls
# The third line matches the two reasoning markers of Gemma 4.
_INSIDE_A_TURN: Final = re.compile(
    r"^(?!.*(result|response|output))"
    r"(.*(think|thought|reason|inner_|(tool|function).?call|call.?id|_action|arg_|args|param|invoke|dsml|▁sep|python_)"
    r"|<\|channel>$|<channel\|>$)",
    re.IGNORECASE,
)
# Matches any escape in the result of `repr`. The group holds the hex digits if the escape is a placeholder.
_ESCAPED_PLACEHOLDER: Final = re.compile(r"\\(?:u(d[89ab][0-9a-f]{2})|.)")


class _Masked(str):
    """A masked string. Some templates print a list or a dict, and `repr` would then escape each placeholder."""

    __slots__ = ()

    def __repr__(self) -> str:
        return _ESCAPED_PLACEHOLDER.sub(
            lambda found: chr(int(found[1], 16)) if found[1] else found[0], super().__repr__()
        )


class ControlTokens:
    """Masks, unmasks and encodes one tokenizer's control tokens. It is thread-safe.

    A caller masks the request with `mask` and `mask_message`, renders the chat template, and passes the prompt to
    `encode`. Any control token that is still readable then is one that the template wrote, or a marker that an
    assistant message may keep. `encode` swaps each of those for a random alias, restores the masked characters, and
    uses a tokenizer that knows the control tokens only by their aliases.
    """

    def __init__(self, tokenizer: Tokenizer, marker_text: str) -> None:
        """`marker_text` contains every marker that the template or the server may write.

        An added token that is not special is a control token only if it occurs there, or has the form `<|name|>`.
        Others, such as Gemma's `<table>`, are ordinary text.
        """
        self._tokenizer = tokenizer
        self._ids = {
            text: token
            for token, text in tokenizer.added_tokens.items()
            if text.strip()
            if token in tokenizer.special_ids
            or _PIPE_DELIMITED.fullmatch(text)
            or _is_template_marker(text, marker_text)
        }
        self._pattern = re.compile(_any_of(self._ids) if self._ids else "(?!)")
        self._max_token_chars = max(map(len, self._ids), default=0)
        # The first and last punctuation marks of each control token, such as "<" and ">", are masked wherever they
        # occur.
        self._edge_chars = {found[at] for text in self._ids if (found := _PUNCTUATION.findall(text)) for at in (0, -1)}
        # A control token with no punctuation is masked by replacing its first character, and only where the whole token
        # occurs.
        self._word_tokens = [text for text in self._ids if not _PUNCTUATION.search(text)]
        # A bare name is a control token without its brackets, such as "im_end". `_mask_name` looks for these.
        self._bare_names = {_OUTER_PUNCTUATION.sub("", text) for text in self._ids} - {""}
        masked = sorted(self._edge_chars | {text[0] for text in (*self._word_tokens, *self._bare_names)})
        self._placeholders = {character: chr(_FIRST_PLACEHOLDER + index) for index, character in enumerate(masked)}
        self._maskable = re.compile(_any_of(self._replacements))
        # For each marker that an assistant message may keep, this maps the masked form back to the marker.
        self._assistant_markers = {
            self._mask_text(text): text for text in self._ids if _INSIDE_A_TURN.search(text) and text in marker_text
        }
        # Whether the tokenizer looks for any control token only after its Unicode normalizer has run.
        self._matched_after_normalizer = not tokenizer.normalized_ids.isdisjoint(self._ids.values())
        self._alias_prefix = secrets.token_hex(8)

    def mask(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with every string and key masked."""
        if isinstance(value, str):
            # Most strings in tools and calls are short words, which one search rules out.
            if len(value) <= _SHORT_CHARS and not self._maskable.search(value):
                return value
            masked = self._mask_text(value)
            return value if masked == value else _Masked(masked)
        if isinstance(value, dict):
            check_cancelled()
            return {self.mask(key): self.mask(each) for key, each in value.items()}
        return list(map(self.mask, value)) if isinstance(value, list | tuple) else value

    def mask_message(self, normalized: Message) -> Message:
        """Masks a message that has been through `normalize_messages`.

        An assistant message keeps its reasoning and tool-call markers unmasked. The model wrote them as control tokens,
        and they cannot end a turn.
        """
        masked_message: Message = self.mask(normalized)
        if masked_message["role"] not in ROLES:
            masked_message["role"] = self._mask_name(masked_message["role"])
        for call in masked_message.get("tool_calls", ()):
            if isinstance(function := call.get("function"), dict) and "arguments" in function:
                function["arguments"] = self._mask_keys(function["arguments"])
        if masked_message["role"] == "assistant":
            for key in ("content", "reasoning_content", "thinking", "reasoning"):
                if isinstance(masked_message.get(key), _Masked):
                    for masked, marker in self._assistant_markers.items():
                        masked_message[key] = masked_message[key].replace(masked, marker)
        return masked_message

    def unmask(self, text: str) -> str:
        return text if text.isascii() else _by_block(text, lambda block: _replace(block, self._originals))

    def have_same_control_tokens(self, first: str, second: str) -> bool:
        """Returns whether the two prompts have the same control tokens, in the same order."""
        pairs = zip_longest(self._find(first), self._find(second))
        return all(one and other and one[0] == other[0] for one, other in pairs)

    def encode(self, prompt: str) -> list[int]:
        """Tokenizes a rendered prompt. Unmasked control tokens get their ids, and masked ones are encoded as text."""
        if self.unmask(prompt) == prompt and not self._normalizer_changes_control_tokens(prompt):
            return self._tokenizer.encode(prompt, add_special_tokens=False)
        parts: list[str] = []
        done = 0
        for found in self._find(prompt):
            parts += (self.unmask(prompt[done : found.start()]), self._alias(self._ids[found[0]]))
            done = found.end()
        return self._encode_aliased("".join((*parts, self.unmask(prompt[done:]))))

    @cached_property
    def _originals(self) -> dict[str, str]:
        return {placeholder: character for character, placeholder in self._placeholders.items()}

    @cached_property
    def _replacements(self) -> dict[str, str]:
        return {text: self._placeholders[text[0]] + text[1:] for text in (*self._edge_chars, *self._word_tokens)}

    @cached_property
    def _encode_aliased(self) -> Callable[[str], list[int]]:
        return self._tokenizer.aliased_encoder({token: self._alias(token) for token in self._ids.values()})

    def _alias(self, token: int) -> str:
        return f"{self._alias_prefix}{token};"

    def _mask_text(self, text: str) -> str:
        if self._word_tokens:  # A control token that is a plain word could straddle two blocks.
            return _replace(text, self._replacements)
        return _by_block(text, lambda block: _replace(block, self._replacements))

    def _mask_name(self, name: Any) -> Any:
        """Masks a role or an argument name that would form a control token inside the template's own brackets.

        For example, a template that writes "<|" + role + "|>" would turn the role "im_end" into `<|im_end|>`.
        """
        if (
            not isinstance(name, str)
            or (bare_name := _OUTER_PUNCTUATION.sub("", name[: self._max_token_chars])) not in self._bare_names
        ):
            return name
        return _Masked(name.replace(bare_name[0], self._placeholders[bare_name[0]], 1))

    def _mask_keys(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._mask_name(key): self._mask_keys(each) for key, each in value.items()}
        return list(map(self._mask_keys, value)) if isinstance(value, list) else value

    def _find(self, text: str) -> Iterator[re.Match[str]]:
        """Yields each control token in `text`. Blocks overlap, so that a token may cross the end of one."""
        done = 0
        for start in range(0, len(text), _BLOCK_CHARS):
            check_cancelled()
            end = start + _BLOCK_CHARS
            for found in self._pattern.finditer(text, max(start, done), end + self._max_token_chars):
                if found.start() < end:
                    done = found.end()
                    yield found

    def _normalizer_changes_control_tokens(self, text: str) -> bool:
        """Returns whether the tokenizer's Unicode normalizer would change which control tokens `text` contains.

        This can happen when the normalizer turns a lookalike character, such as a full-width "<", into the real one.
        """
        if not self._matched_after_normalizer:
            return False
        for start in range(0, len(text), _BLOCK_CHARS):
            check_cancelled()
            # Blocks overlap, so that a control token may cross the end of a block. The normalizer can merge several
            # characters into one, so the overlap allows four characters of input for each character of the token.
            block = text[start : start + _BLOCK_CHARS + 4 * self._max_token_chars]
            if self._pattern.findall(self._tokenizer.normalize(block)) != self._pattern.findall(block):
                return True
        return False


def _is_template_marker(token: str, marker_text: str) -> bool:
    """Returns whether the token is a marker in `marker_text`. Either tag of a pair counts for both.

    A template may write only `<think>` or only `</think>`, and leave the other to the model.
    """
    variants = (token, token.replace("</", "<"), token.replace("<", "</"))
    return bool(_MARKER.fullmatch(token)) and any(variant in marker_text for variant in variants)


def _any_of(texts: Collection[str]) -> str:
    """Returns a regex that matches the longest of `texts`. The regex is a trie, since there may be thousands."""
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
