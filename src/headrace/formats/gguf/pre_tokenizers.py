"""The pre-tokenizer of each byte-level BPE family. A GGUF file stores only the family's name."""

from typing import Final

from msgspec import Struct


class PreTokenizer(Struct, frozen=True):
    patterns: tuple[str, ...]  # the regular expressions that split the text, applied in order
    # Whether a word that is in the vocabulary becomes one token, whatever the merges would make of it.
    ignore_merges: bool = False
    adds_bos: bool = False  # whether a text starts with the BOS token, unless the file says otherwise
    nfc: bool = False  # whether text is normalized to Unicode NFC


def _word_pattern(number_pattern: str) -> str:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return words + "|" + number_pattern + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2: Final = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER: Final = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER: Final = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN: Final = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_FAMILIES: Final = {
    ("gpt-2",): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(
        (_word_pattern(r"\p{N}{1,3}"),), ignore_merges=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_word_pattern(r"\p{N}{1,3}"),)),
    # Qwen was trained on NFC-normalized text, which older files do not record.
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_word_pattern(r"\p{N}"),), nfc=True),
    ("tekken",): PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    ("deepseek-coder",): PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
}
PRE_TOKENIZERS: Final = {name: pre_tokenizer for names, pre_tokenizer in _FAMILIES.items() for name in names}
