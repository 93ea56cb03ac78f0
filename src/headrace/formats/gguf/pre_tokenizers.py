"""The pre-tokenizer of each byte-level BPE family. A GGUF file stores only the family's name."""

from typing import Final

from msgspec import Struct


class PreTokenizer(Struct, frozen=True):
    patterns: tuple[str, ...]  # the regular expressions that split the text, applied in order
    # Whether a word that is in the vocabulary becomes one token, whatever the merges would make of it.
    ignore_merges: bool = False
    adds_bos: bool = False  # whether a text starts with the BOS token, unless the file says otherwise
    nfc: bool = False  # whether text is normalized to Unicode NFC
    doubles_separator: bool = False  # whether two texts of a pair have two EOS tokens between them, as in RoBERTa


_CONTRACTION: Final = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES: Final = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT: Final = r"\p{N}"
_THREE_DIGITS: Final = r"\p{N}{1,3}"


def _words(number: str, letters: str = r"\p{L}") -> str:
    """Returns GPT-4's pattern, in which families vary what makes a number and what counts as a letter."""
    return rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "", only: str = "", after_symbols: str = r"\r\n/") -> str:
    """Returns GPT-4o's pattern, which also ends a word before a capital. `only` restricts both classes of letters."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{letters}{ending}" for letters in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
    return "|".join([*words, number, rf" ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*", _SPACES])


_GPT2: Final = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK: Final = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM: Final = (
    r"[\r\n]",
    # The model lists the letters that have a case, and its list lacks these ranges.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68\U00010570-\U000105bc\U00016e40-\U0001dfff]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3: Final = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_KIMI: Final = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", r"&&[^\p{Han}]", r"\r\n")

# Older files do not record that a vocabulary was trained on NFC-normalized text, so this table does.
_FAMILIES: Final = {
    ("gpt-2", "granite-docling"): PreTokenizer((_GPT2,)),
    ("olmo", "modern-bert"): PreTokenizer((_GPT2,), nfc=True),
    ("roberta-bpe",): PreTokenizer((_GPT2,), doubles_separator=True),
    ("smollm", "starcoder", "refact"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): PreTokenizer(
        (_words(_THREE_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx", "chatglm-bpe"): PreTokenizer((_words(_THREE_DIGITS),)),
    ("glm4",): PreTokenizer((_words(_THREE_DIGITS),), ignore_merges=True),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_words(_DIGIT),), nfc=True),
    # llama.cpp's test vectors for Qwen3.5 are not normalized, so its text is normalized only if the file asks for that.
    ("qwen35",): PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),)),
    ("tekken", "pixtral"): PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, adds_bos=True),
    ("gpt-4o",): PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    ("kimi-k2",): PreTokenizer((_KIMI,)),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    ("deepseek-llm",): PreTokenizer(_DEEPSEEK_LLM),
    ("deepseek-v3",): PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS: Final = {name: pre_tokenizer for names, pre_tokenizer in _FAMILIES.items() for name in names}
