"""Converts a GGUF file's tokenizer to the JSON files of a Hugging Face tokenizer."""

from pathlib import Path
from typing import Any, Final

import msgspec

from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import GgufHeader, damaged, read_header, unsupported
from headrace.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from headrace.formats.gguf.vocabulary import PREFIX, TokenType, Vocabulary, read_vocabulary

Document = dict[str, Any]

_SPACE: Final = "▁"
_MAX_PIECE_LENGTH: Final = 256  # longer pieces get no merges, because finding them takes quadratic time
_UNSUPPORTED_OPTIONS: Final = (
    "add_sep_token",
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "suppress_tokens",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)


class GgufTokenizer:
    """Rebuilds a byte-level BPE ("gpt2") or SentencePiece ("llama") tokenizer from a GGUF file's metadata.

    The constructor raises a `LaunchError` that names any option that cannot be converted correctly.
    """

    def __init__(self, header: GgufHeader) -> None:
        self._header = header
        self._vocabulary = vocabulary = read_vocabulary(header)
        if vocabulary.model not in ("gpt2", "llama"):
            raise self._unsupported(f"model {vocabulary.model!r:.80}", "gpt2, llama")
        if vocabulary.model == "gpt2" and vocabulary.pre not in PRE_TOKENIZERS:
            raise self._unsupported(f"pre {vocabulary.pre!r:.80}", ", ".join(PRE_TOKENIZERS))
        if vocabulary.model == "gpt2" and vocabulary.prepend_scheme:
            raise self._unsupported("metaspace.prepend_scheme, on a byte-level vocabulary,")
        for option in _UNSUPPORTED_OPTIONS:
            if header.fields.get(PREFIX + option):
                raise self._unsupported(option)
        tokens = set(vocabulary.tokens)
        if not tokens or len(tokens) != len(vocabulary.tokens):
            raise damaged(header.path, f"{PREFIX}tokens is empty, or holds a token twice")
        # The `tokenizers` library panics if the result of a merge is not in the vocabulary, so check that first.
        merged = {merge.replace(" ", "") for merge in vocabulary.merges}
        if vocabulary.model == "gpt2" and not (merged and merged <= tokens):
            raise damaged(header.path, f"{PREFIX}merges is empty, or has a result that is not a token")

    def config(self) -> Document:
        """Returns the contents of `tokenizer_config.json`."""
        vocabulary = self._vocabulary
        roles = {
            "bos_token": vocabulary.bos_token_id,
            "eos_token": vocabulary.eos_token_id,
            "unk_token": vocabulary.unknown_token_id,
            "pad_token": vocabulary.padding_token_id,
        }
        config: Document = {role: text for role, index in roles.items() if (text := vocabulary.token(index))}
        templates = self._header.under("tokenizer.chat_template.")
        if default := self._header.fields.get("tokenizer.chat_template"):
            templates = {"default": default} | templates
        if templates:
            named = [{"name": name, "template": template} for name, template in templates.items()]
            config["chat_template"] = default if default and len(named) == 1 else named
        return config

    def json(self) -> bytes:
        """Returns the contents of `tokenizer.json`."""
        vocabulary = self._vocabulary
        count = len(vocabulary.tokens)
        while count and vocabulary.token_type[count - 1] == TokenType.UNUSED:
            # llama.cpp's converter invents these tokens to fill the padding rows of the embedding matrix.
            count -= 1
        document = _byte_level(vocabulary) if vocabulary.model == "gpt2" else _sentencepiece(vocabulary)
        document["model"] |= {"type": "BPE", "vocab": dict(zip(vocabulary.tokens, range(count), strict=False))}
        return msgspec.json.encode({"version": "1.0", "added_tokens": _added_tokens(vocabulary)} | document)

    def files(self) -> dict[str, bytes]:
        return {
            "tokenizer.json": self.json(),
            "tokenizer_config.json": msgspec.json.encode(self.config()),
            "generation_config.json": msgspec.json.encode(self._vocabulary.generation_config),
        }

    def _unsupported(self, what: str, supported: str | None = None) -> LaunchError:
        error = unsupported(self._header.path, PREFIX + what, supported)
        return LaunchError(f"{error}; name the original model with --tokenizer-path")


def tokenizer_files(path: Path) -> dict[str, bytes]:
    return GgufTokenizer(read_header(path)).files()


def _byte_level(vocabulary: Vocabulary) -> Document:
    pre_tokenizer = PRE_TOKENIZERS[vocabulary.pre]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if pre_tokenizer.nfc or vocabulary.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": vocabulary.merges, "ignore_merges": pre_tokenizer.ignore_merges},
        "post_processor": _post_processor(vocabulary, pre_tokenizer.adds_bos),
        "decoder": to_bytes,
    }


def _sentencepiece(vocabulary: Vocabulary) -> Document:
    scheme = vocabulary.prepend_scheme if vocabulary.add_space_prefix else "never"
    decoders: list[Document] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.token(vocabulary.unknown_token_id)
    return {
        # If the file names no `prepend_scheme`, a space is put in front of the text, and in front of each part that
        # follows a special token, even if the text or the part already begins with a space.
        "normalizer": None if scheme else {"type": "Prepend", "prepend": _SPACE},
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": scheme or "never",
            "split": False,
        },
        "model": {"merges": _merges(vocabulary), "byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
        "post_processor": _post_processor(vocabulary, adds_bos=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Derives a ranked list of BPE merges from a SentencePiece vocabulary, which has only a score for each piece.

    SentencePiece merges the adjacent pair whose result has the best score, and the leftmost such pair on a tie. So
    every way to split a piece into two other pieces is a merge, ranked by the score of the whole piece.
    """
    pieces, scores = vocabulary.of_type(TokenType.NORMAL), vocabulary.scores
    if len({scores[index] for index in pieces.values()}) == 1:
        # A converter that had only tokenizer.json gives every token the same score. The ids are still in merge order,
        # so they serve as scores.
        scores = [-index for index in range(len(scores))]
    # On equal scores, the merge with the longer left part goes first. In a run of spaces, that is the leftmost pair.
    ranked = sorted(
        (-scores[index], -split, piece[:split], piece[split:])
        for piece, index in pieces.items()
        if len(piece) <= _MAX_PIECE_LENGTH
        for split in range(1, len(piece))
        if piece[:split] in pieces and piece[split:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]


def _added_tokens(vocabulary: Vocabulary) -> list[Document]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = vocabulary.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    return [
        {"id": index, "content": token, "special": vocabulary.token_type[index] != TokenType.USER_DEFINED} | flags
        for token, index in added.items()
    ]


def _post_processor(vocabulary: Vocabulary, adds_bos: bool) -> Document:
    """Returns the post-processor that adds BOS and EOS.

    `adds_bos` is the family's default; the file may override it.
    """
    if vocabulary.add_bos_token is not None:
        adds_bos = vocabulary.add_bos_token
    bos, eos = vocabulary.bos_token_id, vocabulary.eos_token_id
    before = {text: bos} if adds_bos and (text := vocabulary.token(bos)) else {}
    after = {text: eos} if vocabulary.add_eos_token and (text := vocabulary.token(eos)) else {}

    def template(sequence: str) -> list[Document]:
        parts = [*(("SpecialToken", text) for text in before), ("Sequence", sequence)]
        parts += [("SpecialToken", text) for text in after]
        return [{kind: {"id": name, "type_id": 0}} for kind, name in parts]

    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {
            text: {"id": text, "ids": [token_id], "tokens": [text]} for text, token_id in (before | after).items()
        },
    }
