"""How each byte-level family cuts text into words. A GGUF file gives only the family's name."""

from typing import Final

from msgspec import Struct


class Splitting(Struct, frozen=True):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says
    nfc: bool = False


def _words_and(numbers: str) -> str:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return words + "|" + numbers + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2: Final = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER: Final = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER: Final = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN: Final = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_FAMILIES: Final = {
    ("gpt-2",): Splitting((_GPT2,)),
    ("smollm", "starcoder", "refact"): Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Splitting((_words_and(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
    ("smaug-bpe", "dbrx"): Splitting((_words_and(r"\p{N}{1,3}"),)),
    # Qwen was trained on NFC text, which older files do not say.
    ("qwen2", "deepseek-r1-qwen"): Splitting((_words_and(r"\p{N}"),), nfc=True),
    ("tekken",): Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")),
}
SPLITTINGS: Final = {name: splitting for names, splitting in _FAMILIES.items() for name in names}
