"""Tokenizes an embedding model's inputs, and truncates or refuses those that are too long. Safe on any thread."""

from collections import Counter
from typing import Final

from msgspec.structs import replace

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.info import EmbeddingInfo
from headrace.service.inputs.long_text import encode_enough
from headrace.service.protocol import limits
from headrace.service.protocol.call import Prompt
from headrace.text.tokenizer import EncodedInput, Tokenizer

# Cutting a text short can change how its end is tokenized. At most this many tokens are affected.
_CUT_TOKENS: Final = 64


class EmbeddingInputs:
    """Fits one text, a (query, document) pair or a list of token ids into `max_tokens`.

    In an `EncodedInput`, `parts` says where each token came from: 0 for the first text, 1 for the second, and None for
    a special token.
    """

    def __init__(self, tokenizer: Tokenizer, model: EmbeddingInfo, max_tokens: int, truncate: bool) -> None:
        self._tokenizer = tokenizer
        self._model = model
        self._max_tokens = max_tokens
        self._truncate = truncate

    def tokens(self, prompt: Prompt) -> tuple[list[int], tuple[int, ...]]:
        """Returns the token ids and the token type ids. The latter are empty if all are 0."""
        if prompt.truncate_to is not None:
            max_tokens = self._max_tokens if prompt.truncate_to == -1 else min(prompt.truncate_to, self._max_tokens)
            truncating = EmbeddingInputs(self._tokenizer, self._model, max_tokens, truncate=True)
            return truncating.tokens(replace(prompt, truncate_to=None))
        if isinstance(prompt.source, str):
            ids, types = self._from_text(prompt.source, prompt.query, prompt.add_special_tokens)
        else:
            assert isinstance(prompt.source, list)
            ids, types = self._from_ids(prompt.source, list(prompt.token_types))
        if types and not 0 <= min(types) <= max(types) < self._model.token_types:
            message = f"`token_type_ids` must be from 0 to {self._model.token_types - 1} for this model."
            raise InvalidRequestError(message, "token_type_ids")
        return ids, tuple(types) if any(types) else ()

    def _from_text(self, text: str, query: str, add_special_tokens: bool) -> tuple[list[int], list[int]]:
        encoded = self._encode(self._clean(text), self._clean(query))
        if not add_special_tokens:
            encoded = _without_special_tokens(encoded)
        if not (query or text) or not encoded.ids:
            raise InvalidRequestError((Field("text"), " is empty."))
        kept = range(len(encoded.ids)) if len(encoded.ids) <= self._max_tokens else self._kept_indices(encoded)
        return [encoded.ids[index] for index in kept], [encoded.types[index] for index in kept]

    def _encode(self, text: str, query: str) -> EncodedInput:
        encode = self._tokenizer.encode_parts
        if query:
            return self._encode_pair(query, text) if self._truncate else encode([query, text])
        return encode_enough(lambda head: encode([head]), text, self._max_tokens, self._truncate, "text")

    def _encode_pair(self, query: str, text: str) -> EncodedInput:
        """Encodes a (query, document) pair that will be truncated if it is too long.

        The query is encoded again for every document, so encoding all of a very long query would be costly. Instead,
        this encodes ever longer prefixes of the query. It stops once the prefix has more tokens than both the limit and
        the document, because the rest of the query cannot then change what truncation keeps.
        """
        # Start from a typical 6 characters for each token.
        chars = 6 * (self._max_tokens + _CUT_TOKENS)
        while True:
            encoded = self._tokenizer.encode_parts([query[:chars], text])
            counts = Counter(encoded.parts)
            if chars >= len(query) or counts[0] > max(self._max_tokens, counts[1]) + _CUT_TOKENS:
                return encoded
            chars *= 2

    def _clean(self, text: str) -> str:
        max_chars = self._max_tokens * limits.MAX_CHARS_PER_TOKEN
        if len(text) > max_chars and not self._truncate:
            raise self._too_long("text", f"{len(text)} characters")
        return text[:max_chars].lower() if self._model.lower_case else text[:max_chars]

    def _kept_indices(self, encoded: EncodedInput) -> list[int]:
        """Returns the indices that survive truncation.

        As in transformers, special tokens are kept, and the longer text of a pair is truncated first.
        """
        counts = Counter(encoded.parts)
        room = self._max_tokens - counts[None]
        if not self._truncate or room < 1:
            raise self._too_long("text", f"{len(encoded.ids)} tokens")
        shorter, longer = sorted((0, 1), key=counts.__getitem__)
        counts[shorter] = min(counts[shorter], room // 2)
        counts[longer] = room - counts[shorter]
        # From here on, `counts` holds how many more tokens each part may keep.
        kept = []
        for index, part in enumerate(encoded.parts):
            counts[part] -= 1
            if counts[part] >= 0:
                kept.append(index)
        return kept

    def _from_ids(self, ids: list[int], types: list[int]) -> tuple[list[int], list[int]]:
        if not ids:
            raise InvalidRequestError((Field("input_ids"), " is empty."))
        if types and len(types) != len(ids):
            raise InvalidRequestError((Field("token_type_ids"), f" has {len(types)} items for {len(ids)} ids."))
        if len(ids) <= self._max_tokens:
            return ids, types
        if not self._truncate:
            raise self._too_long("input_ids", f"{len(ids)} tokens")
        # If the input ends with a special token, such as EOS, that token takes the last position of the truncated
        # input. Truncating a text keeps it too.
        last = self._max_tokens - 1
        final_index = -1 if ids[-1] in self._tokenizer.special_ids else last
        return [*ids[:last], ids[final_index]], types and [*types[:last], types[final_index]]

    def _too_long(self, field: str, size: str) -> InvalidRequestError:
        return limits.too_long(self._max_tokens, Field(field), f" has {size}")


def _without_special_tokens(encoded: EncodedInput) -> EncodedInput:
    kept = [index for index, part in enumerate(encoded.parts) if part is not None]
    return EncodedInput(
        [encoded.ids[index] for index in kept],
        [encoded.types[index] for index in kept],
        [encoded.parts[index] for index in kept],
    )
