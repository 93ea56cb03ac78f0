"""Chooses the tokenizer and the EOS token ids, in the same way for the engine and the service."""

import tokenizers

from headrace.config.model_args import ModelArgs
from headrace.core.errors import Field, InvalidRequestError
from headrace.core.info import EngineInfo, ModelInfo
from headrace.text.chat.parsers.harmony import CALL, RETURN
from headrace.text.tokenizer import Tokenizer, served_tokenizer


class NoTokenizer(Tokenizer):
    """The empty tokenizer of `--skip-tokenizer-init`.

    Every token decodes to empty text. `require_tokenizer` rejects a request field that would have to be tokenized.
    """

    def __init__(self) -> None:
        super().__init__(tokenizers.Tokenizer(tokenizers.models.BPE()), eos_token=None)

    def token_text(self, token: int) -> str:
        """Returns a distinct name for each id, because some replies key their logprobs by token text."""
        return f"token_id:{token}"


def require_tokenizer(tokenizer: Tokenizer, field: str) -> None:
    if isinstance(tokenizer, NoTokenizer):
        raise InvalidRequestError((Field(field), " needs a tokenizer, but the server has --skip-tokenizer-init."))


def choose_tokenizer(args: ModelArgs, info: EngineInfo) -> Tokenizer:
    return NoTokenizer() if args.skip_tokenizer_init else served_tokenizer(args, info)


def collect_eos_token_ids(model: ModelInfo, tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the in-vocabulary ids that end generation, from the model's configs and from the tokenizer."""
    candidates = [*model.eos_token_ids, tokenizer.eos_token_id]
    # gpt-oss ends an answer with <|return|> and a tool call with <|call|>, but some of its configs list only the first.
    if any(token is not None and tokenizer.token_text(token) == RETURN for token in candidates):
        candidates += (token for token in tokenizer.special_ids if tokenizer.token_text(token) == CALL)
    return frozenset(token for token in candidates if token is not None and 0 <= token < model.vocab_size)
