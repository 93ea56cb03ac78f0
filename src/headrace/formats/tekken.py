"""Converts `tekken.json`, Mistral's own tokenizer file, to the contents of a `tokenizer.json`.

The file holds a tiktoken vocabulary: byte strings in the order in which BPE merges produce them. The special tokens
take the first ids, and the byte strings follow.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from headrace.core.errors import LaunchError
from headrace.formats.byte_level import BYTE_OF_CHAR

TEKKEN_FILE: Final = "tekken.json"
NAMED_TOKENS: Final = {"bos_token": "<s>", "eos_token": "</s>"}

# The special tokens of the first files, which do not list them.
_UNLISTED_SPECIAL_TOKENS: Final = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]",
    "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
_CHAR_OF_BYTE: Final = {byte: char for char, byte in BYTE_OF_CHAR.items()}


class _Config(Struct):
    pattern: str
    default_vocab_size: Annotated[int, Meta(ge=1)]  # includes the special tokens; the file may list more byte strings
    default_num_special_tokens: Annotated[int, Meta(ge=0, le=1 << 16)]


class _Token(Struct, gc=False):
    rank: int
    token_bytes: Annotated[bytes, Meta(min_length=1, max_length=1024)]  # finding its merges takes quadratic time


class _SpecialToken(Struct):
    rank: int
    token_str: Annotated[str, Meta(min_length=1)]


class _Tekken(Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None


def uses_tekken(folder: Path) -> bool:
    """Returns whether the folder's tokenizer is in `tekken.json`. A `tokenizer.json` takes precedence."""
    return (folder / TEKKEN_FILE).is_file() and not (folder / "tokenizer.json").is_file()


def convert_tekken(folder: Path) -> bytes:
    """Returns a `tokenizer.json` that gives the ids of Mistral's library, and that puts `<s>` before a text."""
    path = folder / TEKKEN_FILE
    try:
        tekken = msgspec.json.decode(path.read_bytes(), type=_Tekken)
        special = _special_tokens(tekken)
        pieces = _pieces(tekken, first_id=len(special))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise LaunchError(f"Cannot load {path}: {error}") from None
    if repeated := pieces.keys() & special.keys():
        raise LaunchError(f"Cannot load {path}: {min(repeated)!r} is both a special token and an ordinary one")
    split = {"type": "Split", "pattern": {"Regex": tekken.config.pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    verbatim = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, "special": True} | verbatim for text, token in special.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes]},
        # Like tiktoken, `ignore_merges` keeps a word whole if it is in the vocabulary.
        "model": {"type": "BPE", "vocab": special | pieces, "merges": list(_merges(pieces)), "ignore_merges": True},
        "post_processor": _bos_processor(special),
        "decoder": to_bytes,
    }
    return msgspec.json.encode(document)


def _special_tokens(tekken: _Tekken) -> dict[str, int]:
    """Returns the id of each special token. An id that the file gives no text gets Mistral's placeholder."""
    listed, count = tekken.special_tokens, tekken.config.default_num_special_tokens
    texts = dict(enumerate(_UNLISTED_SPECIAL_TOKENS)) if listed is None else {t.rank: t.token_str for t in listed}
    ids = {texts.get(token, f"<SPECIAL_{token}>"): token for token in range(count)}
    if len(ids) < count or not all(0 <= token < count for token in texts):
        raise ValueError("its special tokens repeat, or do not fit in default_num_special_tokens")
    if missing := [text for text in NAMED_TOKENS.values() if text not in ids]:
        raise ValueError(f"it has no special token {missing[0]}")
    return ids


def _pieces(tekken: _Tekken, first_id: int) -> dict[str, int]:
    """Returns the id of each ordinary token, spelt in the byte-level alphabet."""
    tokens = tekken.vocab[: max(tekken.config.default_vocab_size - first_id, 0)]
    ids = {token.token_bytes.decode("latin-1").translate(_CHAR_OF_BYTE): first_id + token.rank for token in tokens}
    if list(ids.values()) != list(range(first_id, first_id + len(tokens))):
        raise ValueError("its tokens repeat, or are not in the order of their ranks")
    if not ids.keys() >= BYTE_OF_CHAR.keys():
        raise ValueError("its vocabulary lacks a token for some byte")
    return ids


def _merges(pieces: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Yields every pair of tokens that joins into a token. As in tiktoken, the result's rank is the pair's priority."""
    for piece in pieces:
        pairs = [
            (piece[:at], piece[at:]) for at in range(1, len(piece)) if piece[:at] in pieces and piece[at:] in pieces
        ]
        yield from sorted(pairs, key=lambda pair: pieces[pair[0]])


def _bos_processor(special: dict[str, int]) -> dict[str, object]:
    bos = NAMED_TOKENS["bos_token"]

    def with_bos(sequence: str) -> list[dict[str, object]]:
        return [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": sequence, "type_id": 0}}]

    return {
        "type": "TemplateProcessing",
        "single": with_bos("A"),
        "pair": with_bos("A") + with_bos("B"),
        "special_tokens": {bos: {"id": bos, "ids": [special[bos]], "tokens": [bos]}},
    }
