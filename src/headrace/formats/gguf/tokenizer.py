"""Converts a GGUF file's tokenizer to the JSON files of a Hugging Face tokenizer."""

import base64
import json
import re
from collections.abc import Callable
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
# Each of these options is implemented for one value of tokenizer.ggml.model.
_OPTIONS: Final = {
    "remove_extra_whitespaces": "t5",
    "precompiled_charsmap": "t5",
    "normalizer.lowercase": "bert",
    "normalizer.strip_accents": "bert",
}
# Phi-3's added tokens swallow the whitespace after them, except for these. The file does not record that.
_PHI3_UNSTRIPPED: Final = ("<unk>", "<s>", "<|endoftext|>")


class GgufTokenizer:
    """Rebuilds a tokenizer from a GGUF file's metadata. `_BUILDERS` lists the kinds.

    The constructor raises a `LaunchError` that names any option that cannot be converted correctly.
    """

    def __init__(self, header: GgufHeader) -> None:
        self._header = header
        self._vocabulary = vocabulary = read_vocabulary(header)
        if vocabulary.model not in _BUILDERS:
            raise self._unsupported(f"model {vocabulary.model!r:.80}", ", ".join(_BUILDERS))
        if vocabulary.model == "gpt2" and vocabulary.pre not in PRE_TOKENIZERS:
            raise self._unsupported(f"pre {vocabulary.pre!r:.80}", ", ".join(PRE_TOKENIZERS))
        if vocabulary.model == "gpt2" and vocabulary.prepend_scheme:
            raise self._unsupported("metaspace.prepend_scheme, on a byte-level vocabulary,")
        for option, model in _OPTIONS.items():
            if header.fields.get(PREFIX + option) and vocabulary.model != model:
                raise self._unsupported(option)
        if problem := _find_damage(vocabulary):
            raise damaged(header.path, PREFIX + problem)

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
        default = self._header.fields.get("tokenizer.chat_template")
        if isinstance(rerank := templates.pop("rerank", None), str):
            default = _rerank_template(rerank)
        if default:
            templates = {"default": default} | templates
        if templates:
            named = [{"name": name, "template": template} for name, template in templates.items()]
            config["chat_template"] = default if default and len(named) == 1 else named
        return config

    def json(self) -> bytes:
        """Returns the contents of `tokenizer.json`."""
        vocabulary = self._vocabulary
        is_phi3 = self._header.fields.get("general.architecture") == "phi3" and vocabulary.model == "llama"
        document = {"version": "1.0", "added_tokens": _added_tokens(vocabulary, is_phi3)}
        return msgspec.json.encode(document | _BUILDERS[vocabulary.model](vocabulary))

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


def _find_damage(vocabulary: Vocabulary) -> str | None:
    """Looks for data on which the `tokenizers` library would panic, or fail only once it meets a certain text."""
    tokens = set(vocabulary.tokens)
    if not tokens or len(tokens) != len(vocabulary.tokens):
        return "tokens is empty, or holds a token twice"
    merged = {merge.replace(" ", "") for merge in vocabulary.merges}
    if vocabulary.model in ("gpt2", "gemma4") and not (merged and merged <= tokens):
        return "merges is empty, or has a result that is not a token"
    if vocabulary.model in ("bert", "t5") and vocabulary.unknown_token_id not in range(len(_real_tokens(vocabulary))):
        return "unknown_token_id is not a token"
    if rules := _charsmap(vocabulary):
        # The rules are the length of a trie, the trie, and the UTF-8 text to which it points.
        texts = rules[4 + int.from_bytes(rules[:4], "little") :]
        if not texts or texts.decode(errors="ignore").encode() != texts:
            return "precompiled_charsmap is not a trie followed by text"
    return None


def _real_tokens(vocabulary: Vocabulary) -> list[str]:
    """Returns the tokens without those that the converter invents for the padding rows of the embedding matrix."""
    count = len(vocabulary.tokens)
    while count and vocabulary.token_type[count - 1] == TokenType.UNUSED:
        count -= 1
    return vocabulary.tokens[:count]


def _ids(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def _charsmap(vocabulary: Vocabulary) -> bytes:
    return bytes(value & 0xFF for value in vocabulary.precompiled_charsmap)  # the file's bytes may be signed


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
        "model": _bpe(vocabulary, vocabulary.merges) | {"ignore_merges": pre_tokenizer.ignore_merges},
        "post_processor": _post_processor(
            vocabulary, adds_bos=pre_tokenizer.adds_bos, doubles_separator=pre_tokenizer.doubles_separator
        ),
        "decoder": to_bytes,
    }


def _bpe(vocabulary: Vocabulary, merges: list[str] | list[tuple[str, str]]) -> Document:
    return {"type": "BPE", "vocab": _ids(_real_tokens(vocabulary)), "merges": merges}


def _gemma4(vocabulary: Vocabulary) -> Document:
    """Returns a SentencePiece tokenizer whose file lists its merges. Early files wrongly say that it adds no BOS."""
    vocabulary = msgspec.structs.replace(vocabulary, add_bos_token=True, add_space_prefix=False)
    return _sentencepiece(vocabulary, vocabulary.merges)


def _sentencepiece(vocabulary: Vocabulary, merges: list[str] | None = None) -> Document:
    scheme = vocabulary.prepend_scheme if vocabulary.add_space_prefix else "never"
    decoders: list[Document] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    fallbacks = {"byte_fallback": True, "unk_token": vocabulary.token(vocabulary.unknown_token_id), "fuse_unk": True}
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
        "model": _bpe(vocabulary, merges or _merges(vocabulary)) | fallbacks,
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


def _wordpiece(vocabulary: Vocabulary) -> Document:
    """GGUF marks the pieces that start a word with a space sign, where WordPiece marks the others with "##"."""
    special = vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    pieces = [
        token if token in special else token[1:] if token.startswith(_SPACE) else f"##{token}"
        for token in _real_tokens(vocabulary)
    ]
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    start, end = _special(vocabulary, vocabulary.bos_token_id), _special(vocabulary, vocabulary.separator_token_id)
    return {
        "normalizer": normalizer
        | {"lowercase": vocabulary.lowercase is not False, "strip_accents": vocabulary.strip_accents},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": _ids(pieces),
            "unk_token": pieces[vocabulary.unknown_token_id or 0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": _template(vocabulary, [*start, "A", *end], ["B", *end], second_type=1),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _unigram(vocabulary: Vocabulary) -> Document:
    scheme = "always" if vocabulary.add_space_prefix else "never"
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": True}
    normalizers: list[Document] = []
    if rules := _charsmap(vocabulary):
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules).decode()})
    if vocabulary.remove_extra_whitespaces:
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z| +(?= )"}, "content": ""})
    pieces = list(zip(_real_tokens(vocabulary), vocabulary.scores, strict=False))
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace,
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.unknown_token_id},
        "post_processor": _post_processor(vocabulary, adds_bos=True, adds_eos=True, doubles_separator=True),
        "decoder": metaspace,
    }


# The function that builds the tokenizer for each value of tokenizer.ggml.model.
_BUILDERS: Final[dict[str, Callable[[Vocabulary], Document]]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}


def _added_tokens(vocabulary: Vocabulary, is_phi3: bool) -> list[Document]:
    special = vocabulary.of_type(TokenType.UNKNOWN, TokenType.CONTROL)
    added = vocabulary.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    stripping = added.keys() - _PHI3_UNSTRIPPED if is_phi3 else ()
    return [
        {"id": index, "content": token, "special": token in special, "rstrip": token in stripping} | flags
        # A WordPiece vocabulary has its user-defined tokens as ordinary words.
        for token, index in (special if vocabulary.model == "bert" else added).items()
    ]


def _special(vocabulary: Vocabulary, token_id: int | None) -> list[int]:
    """Returns a list of the id, which is empty if the file does not have that token."""
    return [token_id] if token_id is not None and vocabulary.token(token_id) else []


def _post_processor(
    vocabulary: Vocabulary, adds_bos: bool = False, adds_eos: bool = False, doubles_separator: bool = False
) -> Document:
    """Returns the post-processor that adds BOS and EOS. The file may override `adds_bos` and `adds_eos`."""
    if vocabulary.add_bos_token is not None:
        adds_bos = vocabulary.add_bos_token
    if vocabulary.add_eos_token is not None:
        adds_eos = vocabulary.add_eos_token
    start = _special(vocabulary, vocabulary.bos_token_id) if adds_bos else []
    end = _special(vocabulary, vocabulary.eos_token_id) if adds_eos else []
    between = end if doubles_separator else [] if vocabulary.add_sep_token else start
    return _template(vocabulary, [*start, "A", *end], [*between, "B", *end])


def _template(
    vocabulary: Vocabulary, first: list[int | str], second: list[int | str], second_type: int = 0
) -> Document:
    """`first` lays out a single text as token ids around "A", and `second` what a pair adds to that, around "B"."""

    def pieces(parts: list[int | str], type_id: int) -> list[Document]:
        kinds = ("Sequence" if isinstance(part, str) else "SpecialToken" for part in parts)
        return [{kind: {"id": str(part), "type_id": type_id}} for kind, part in zip(kinds, parts, strict=True)]

    ids = {part for part in first + second if isinstance(part, int)}
    return {
        "type": "TemplateProcessing",
        "single": pieces(first, 0),
        "pair": pieces(first, 0) + pieces(second, second_type),
        "special_tokens": {str(i): {"id": str(i), "ids": [i], "tokens": [vocabulary.tokens[i]]} for i in sorted(ids)},
    }


def _rerank_template(text: str) -> str:
    """Translates llama.cpp's template for a reranker, plain text with `{query}` and `{document}` in it, into Jinja."""
    holes = {"{query}": "messages[0].content", "{document}": "messages[1].content"}
    parts = re.split(r"(\{query\}|\{document\})", text)
    return "".join("{{ " + holes.get(part, json.dumps(part, ensure_ascii=False)) + " }}" for part in parts)
