"""A GGUF file's vocabulary and special tokens."""

from enum import IntEnum
from typing import Final, Literal

from msgspec import Struct, field, structs

from headrace.formats.gguf.header import GgufHeader, damaged

PREFIX: Final = "tokenizer.ggml."

# A GGUF file keeps only one of generation_config.json's EOS tokens, so llama.cpp recognizes the others by their text.
_EOS_TEXTS: Final = frozenset((
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>", "</s>",
    "<|return|>", "<|call|>", "<|observation|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>",
    "<|tool_response>", "[EOT]", "[EOS]",
))  # fmt: skip
# The ids that llama.cpp assumes for each kind of tokenizer.
_DEFAULT_IDS: Final = {
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "bert": {"unknown_token_id": 100, "bos_token_id": 101, "separator_token_id": 102},
    "t5": {"unknown_token_id": 2, "eos_token_id": 1},
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class Vocabulary(Struct, frozen=True):
    """The `tokenizer.ggml.*` fields of a GGUF file, under their own names."""

    model: str = "none"
    pre: str = "default"  # the name of the pre-tokenizer
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []

    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    separator_token_id: int | None = field(default=None, name="seperator_token_id")  # GGUF's spelling
    suppress_tokens: list[int] = []

    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_sep_token: bool = False  # whether a pair is joined as an encoder's is, without a second BOS
    add_space_prefix: bool = True
    remove_extra_whitespaces: bool = False
    precompiled_charsmap: list[int] = []  # SentencePiece's normalization rules, as bytes
    lowercase: bool | None = field(default=None, name="normalizer.lowercase")
    strip_accents: bool | None = field(default=None, name="normalizer.strip_accents")
    nfc: bool = field(default=False, name="normalizer.nfc")
    prepend_scheme: Literal["first", "always", "never"] | None = field(default=None, name="metaspace.prepend_scheme")

    def token(self, index: int | None) -> str | None:
        """Returns a token's text, or None. Some files mark an unset token with an id outside the vocabulary."""
        return self.tokens[index] if index is not None and 0 <= index < len(self.tokens) else None

    def of_type(self, *types: TokenType) -> dict[str, int]:
        return {self.tokens[index]: index for index, kind in enumerate(self.token_type) if kind in types}

    @property
    def generation_config(self) -> dict[str, object]:
        stated = {index for index in (self.eos_token_id, self.eot_token_id, self.eom_token_id) if index is not None}
        markers = self.of_type(TokenType.USER_DEFINED)
        markers.pop("</s>", None)  # unless it is a control token, this is the HTML tag
        markers |= self.of_type(TokenType.CONTROL)
        if "<|return|>" in markers:
            markers.pop("<|end|>", None)  # gpt-oss goes on to its next message
        known = {index for token, index in markers.items() if token in _EOS_TEXTS}
        ids = {"bos_token_id": self.bos_token_id, "pad_token_id": self.padding_token_id}
        present = {role: token_id for role, token_id in ids.items() if self.token(token_id)}
        suppressed = {"suppress_tokens": self.suppress_tokens} if self.suppress_tokens else {}
        return {"eos_token_id": sorted(stated | known), **present, **suppressed}


def read_vocabulary(header: GgufHeader) -> Vocabulary:
    vocabulary = header.section(PREFIX, Vocabulary)
    count = len(vocabulary.tokens)
    for key, values in (("token_type", vocabulary.token_type), ("scores", vocabulary.scores)):
        if values and len(values) != count:
            raise damaged(header.path, f"{PREFIX}{key} has {len(values)} entries for {count} tokens")
    defaults = _DEFAULT_IDS.get(vocabulary.model, {})
    if defaults and TokenType.UNKNOWN in vocabulary.token_type:
        defaults = defaults | {"unknown_token_id": vocabulary.token_type.index(TokenType.UNKNOWN)}
    return structs.replace(
        vocabulary,
        token_type=vocabulary.token_type or [TokenType.NORMAL] * count,
        scores=vocabulary.scores or [0.0] * count,
        **{role: index for role, index in defaults.items() if getattr(vocabulary, role) is None},
    )
