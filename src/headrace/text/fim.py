"""Finds a model's fill-in-the-middle (FIM) tokens, with which it writes the code between a prefix and a suffix."""

from pathlib import Path
from typing import Final

from msgspec import Struct

from headrace.formats.gguf.header import read_header
from headrace.formats.gguf.vocabulary import PREFIX
from headrace.text.tokenizer import Tokenizer


class _Spelling(Struct, frozen=True):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_SPELLINGS: Final = (
    _Spelling("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Spelling("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code and Granite 3
    _Spelling("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Spelling("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 - DeepSeek
    _Spelling("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Spelling("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Spelling("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Spelling("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral, which simply continues the prefix
)
_QWEN_SEPARATOR: Final = "<|file_sep|>"
_FILE_SEPARATORS: Final = (_QWEN_SEPARATOR, "<file_sep>", "<|file_separator|>")
_REPOSITORY_MARKERS: Final = ("<|repo_name|>", "<repo_name>")
# A model ends the middle as it ended a file in pretraining. That is often not the EOS token of its chat version.
_ENDS: Final = (
    "<|endoftext|>", "<|end_of_text|>", "<eos>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "[MIDDLE]",
    "<｜end▁of▁sentence｜>", "<[end▁of▁sentence]>", "<filename>", "<|filename|>", "<reponame>", "<|reponame|>",  # noqa: RUF001
)  # fmt: skip
# The keys under which a GGUF file may give the ids of the prefix, suffix and middle tokens. The second are the older.
_GGUF_KEYS: Final = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))


class FimTokens(Struct, frozen=True, kw_only=True):
    """The ids of a model's FIM tokens. Each comes before the part of the prompt that it is named after."""

    prefix: int
    suffix: int
    middle: int | None
    suffix_first: bool
    repository: int | None
    file_separator: int | None
    names_current_file: bool  # whether a file name stands between the last file separator and the prefix token
    stops: frozenset[int]  # the tokens that end the middle, which include all of the above


def find_fim_tokens(tokenizer: Tokenizer, tokenizer_path: Path) -> FimTokens | None:
    """Recognizes the tokens by their text, or else takes their ids from the metadata of a GGUF file."""
    for spelling in _SPELLINGS:
        prefix, suffix = tokenizer.token_id(spelling.prefix), tokenizer.token_id(spelling.suffix)
        middle = tokenizer.token_id(spelling.middle) if spelling.middle else None
        if prefix is not None and suffix is not None and (middle is not None or spelling.middle is None):
            return _complete(tokenizer, {}, prefix, suffix, middle, spelling.suffix_first)
    stated = _gguf_token_ids(tokenizer, tokenizer_path) if tokenizer_path.is_file() else {}
    for keys in _GGUF_KEYS:
        if all(key in stated for key in keys):
            prefix, suffix, middle = (stated[key] for key in keys)
            return _complete(tokenizer, stated, prefix, suffix, middle, suffix_first=False)
    return None


def _complete(
    tokenizer: Tokenizer, stated: dict[str, int], prefix: int, suffix: int, middle: int | None, suffix_first: bool
) -> FimTokens:
    """Adds the optional tokens. `stated` has the ids that a GGUF file gives."""

    def present(texts: tuple[str, ...]) -> list[int]:
        return [token for token in map(tokenizer.token_id, texts) if token is not None]

    separator = next(iter(present(_FILE_SEPARATORS)), stated.get("fim_sep"))
    repository = next(iter(present(_REPOSITORY_MARKERS)), stated.get("fim_rep"))
    stops = (prefix, suffix, middle, separator, repository, stated.get("fim_pad"), *present(_ENDS))
    return FimTokens(
        prefix=prefix,
        suffix=suffix,
        middle=middle,
        suffix_first=suffix_first,
        repository=repository,
        file_separator=separator,
        names_current_file=separator is not None and separator == tokenizer.token_id(_QWEN_SEPARATOR),
        stops=frozenset(token for token in stops if token is not None),
    )


def _gguf_token_ids(tokenizer: Tokenizer, path: Path) -> dict[str, int]:
    return {
        key.removesuffix("_token_id"): value
        for key, value in read_header(path).under(PREFIX).items()
        if key.endswith("_token_id") and isinstance(value, int) and 0 <= value < tokenizer.vocab_size
    }
