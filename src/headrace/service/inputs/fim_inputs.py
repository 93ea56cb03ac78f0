"""Builds the token ids of a fill-in-the-middle (FIM) prompt."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Final

from msgspec import Struct

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.info import EngineInfo
from headrace.service.inputs.long_text import encode_enough
from headrace.service.protocol import limits
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.fim import FimTokens, find_fim_tokens
from headrace.text.served import require_tokenizer
from headrace.text.tokenizer import Tokenizer

# Editors name neither the repository nor the file at the cursor, but the models were trained with a name for each.
_REPOSITORY_NAME: Final = "project\n"
_CURRENT_FILE_NAME: Final = "current_file\n"
# A character that merges with nothing. Put in front of a text, it takes the space that SentencePiece adds there.
_SENTINEL: Final = "\N{WHITE SMILING FACE}"


class SourceFile(Struct, frozen=True):
    text: str
    filename: str = "snippet"


class FimPrompt(Struct, frozen=True):
    ids: list[int]
    stop_token_ids: list[int]
    dropped_files: bool  # whether any of the other files did not fit


class FimInputs:
    """Lays out the text around a cursor as the model was trained to see it. It is safe on any thread.

    Each text is tokenized by itself, with its control tokens as ordinary characters, so source code that spells a FIM
    token cannot change the layout.
    """

    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self._tokenizer = tokenizer
        self._tokenizer_path = Path(info.tokenizer_folder)
        self._vocab_size = info.model.vocab_size
        self._max_tokens = info.limits.max_request_tokens

    def prompt(self, prefix: str, suffix: str, files: Sequence[SourceFile] = (), output_tokens: int = 0) -> FimPrompt:
        """Returns the prompt. Its errors name the fields `prefix` and `suffix`.

        `files` are other files to show first. The earliest ones are left out unless `output_tokens` would still fit.
        """
        require_tokenizer(self._tokenizer, "suffix")
        if (tokens := self._tokens) is None:
            raise InvalidRequestError((Field("suffix"), " needs fill-in-the-middle tokens, and this model has none."))
        # A SentencePiece model saw the start of a file with the tokenizer's added space, and the suffix without it.
        before = [tokens.prefix, *self._encode(" " + prefix if prefix and self._adds_space else prefix, "prefix")]
        after = [tokens.suffix, *self._encode(suffix, "suffix")]
        body = [*(after + before if tokens.suffix_first else before + after), *_optional(tokens.middle)]
        length = len(self._start) + len(body)
        if length >= self._max_tokens:
            raise limits.too_long(self._max_tokens, Field("prefix"), " and ", Field("suffix"), f" have {length} tokens")
        context, num_files = self._other_files(tokens, files, self._max_tokens - length - max(output_tokens, 1))
        stops = sorted(token for token in tokens.stops if token < self._vocab_size)
        return FimPrompt([*self._start, *context, *body], stops, dropped_files=num_files < len(files))

    def _other_files(self, tokens: FimTokens, files: Sequence[SourceFile], room: int) -> tuple[list[int], int]:
        """Returns the ids of as many of the last files as fit into `room` tokens, and the number of those files."""
        separator = _optional(tokens.file_separator)
        head = [tokens.repository, *self._plain(_REPOSITORY_NAME)] if tokens.repository is not None else []
        tail = separator + (self._plain(_CURRENT_FILE_NAME) if tokens.names_current_file else [])
        room -= len(head) + len(tail)
        kept: list[list[int]] = []
        for file in reversed(files):
            text = f"{file.filename}\n{file.text}" + ("" if separator else "\n\n")
            ids = separator + encode_enough(self._plain, text, max(room, 0), truncate=True, field="text")
            room -= len(ids)
            if room < 0:
                break
            kept.append(ids)
        return [*head, *chain.from_iterable(reversed(kept)), *tail] if kept else [], len(kept)

    def _encode(self, text: str, field: str) -> list[int]:
        if len(text) > self._max_tokens * limits.MAX_CHARS_PER_TOKEN:
            raise limits.too_long(self._max_tokens, Field(field), f" has {len(text)} characters")
        return encode_enough(self._plain, text, self._max_tokens, truncate=False, field=field)

    def _plain(self, text: str) -> list[int]:
        """Tokenizes text from the middle of a prompt, with no control token and no added space."""
        lead = _SENTINEL if self._adds_space else ""
        ids = self._control_tokens.encode(self._control_tokens.mask(lead + text))
        return ids[len(self._tokenizer.encode(lead, add_special_tokens=False)) :]

    @cached_property
    def _tokens(self) -> FimTokens | None:
        return find_fim_tokens(self._tokenizer, self._tokenizer_path)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        markers = self._tokens.stops if self._tokens else ()
        return ControlTokens(self._tokenizer, "\n".join(self._tokenizer.added_tokens.get(each, "") for each in markers))

    @cached_property
    def _adds_space(self) -> bool:
        """Whether the tokenizer puts a space in front of every text, as most SentencePiece tokenizers do."""
        ids = self._tokenizer.encode("a", add_special_tokens=False)
        return b"".join(map(self._tokenizer.token_bytes, ids)).startswith(b" ")

    @cached_property
    def _start(self) -> list[int]:
        """The special tokens that the tokenizer puts in front of every text, such as BOS."""
        encoded = self._tokenizer.encode_parts(["a"])
        return encoded.ids[: encoded.parts.index(0)]


def _optional(token: int | None) -> list[int]:
    return [] if token is None else [token]
