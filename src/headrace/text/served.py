"""The tokenizer and the end tokens that the engine and the service share."""

import tokenizers

from headrace.config.server_args import ServerArgs
from headrace.core.errors import InvalidRequestError
from headrace.core.info import EngineInfo, ModelInfo
from headrace.text.chat.parsers.harmony import CALL, RETURN
from headrace.text.tokenizer import Tokenizer, served_tokenizer


class NoTokenizer(Tokenizer):
    """It knows no token, so every answer's text is empty. `require_tokenizer` keeps text away from it."""

    def __init__(self) -> None:
        super().__init__(tokenizers.Tokenizer(tokenizers.models.BPE()), eos_token=None)

    def token_text(self, token: int) -> str:
        """Where a reply keys logprobs by text, they must stay apart."""
        return f"token_id:{token}"


def require_tokenizer(tokenizer: Tokenizer, field: str) -> None:
    if isinstance(tokenizer, NoTokenizer):
        raise InvalidRequestError(f"`{field}` needs a tokenizer, but the server has --skip-tokenizer-init.", field)


def choose_tokenizer(args: ServerArgs, info: EngineInfo) -> Tokenizer:
    return NoTokenizer() if args.skip_tokenizer_init else served_tokenizer(args, info)


def end_tokens(model: ModelInfo, tokenizer: Tokenizer) -> frozenset[int]:
    ends = [*model.eos_token_ids, tokenizer.eos_token_id]
    if any(token is not None and tokenizer.token_text(token) == RETURN for token in ends):  # some configs omit a call's
        ends += (token for token in tokenizer.special_ids if tokenizer.token_text(token) == CALL)
    return frozenset(token for token in ends if token is not None and 0 <= token < model.vocab_size)
