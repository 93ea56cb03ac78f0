"""The tokenizer and the end tokens that the engine and the service share."""

from collections.abc import Iterable

import tokenizers

from headrace.core.config import ServerArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.info import EngineInfo, ModelInfo
from headrace.text.tokenizer import Encoded, Tokenizer, served_tokenizer


class NoTokenizerError(InvalidRequestError):
    def __init__(self, need: str, field: str | None = None) -> None:
        super().__init__(f"{need} needs a tokenizer, but the server runs with --skip-tokenizer-init.", field)


class NoTokenizer(Tokenizer):
    """It reads no text, and spells every token as nothing."""

    def __init__(self) -> None:
        super().__init__(tokenizers.Tokenizer(tokenizers.models.BPE()), eos_token=None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        raise NoTokenizerError("Reading text")

    def encode_parts(self, texts: list[str]) -> Encoded:
        raise NoTokenizerError("Reading text")

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        raise NoTokenizerError("Writing text")


def choose_tokenizer(args: ServerArgs, info: EngineInfo) -> Tokenizer:
    return NoTokenizer() if args.skip_tokenizer_init else served_tokenizer(args, info)


def end_tokens(model: ModelInfo, tokenizer: Tokenizer) -> frozenset[int]:
    ends = (*model.eos_token_ids, tokenizer.eos_token_id)
    return frozenset(token for token in ends if token is not None and 0 <= token < model.vocab_size)
