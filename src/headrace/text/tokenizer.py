"""A checkpoint's `tokenizer.json`, set up so that it gives the ids that transformers gives."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, Final

import tokenizers
from msgspec import Struct
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from headrace.core.config import ServerArgs
from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.core.gguf.header import damaged, read_header
from headrace.core.gguf.tokenizer import GgufTokenizer
from headrace.core.info import EngineInfo
from headrace.text.files import named_tokens, read_model_type, read_text, read_tokenizer_config, token_content

_BYTE_PIECE: Final = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# For these model types, transformers takes `tokenizer.json` as it is, whatever class the checkpoint declares.
_SPLIT_AS_SAVED: Final = ("phi3", "mistral", "ministral", "mixtral", "smolvlm")

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE: Final = frozenset((*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)))
_BYTE_OF_LETTER: Final = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}


class Encoded(Struct, frozen=True):
    ids: list[int]
    types: list[int]
    parts: list[int | None]  # which text each token came from; None for a marker that the tokenizer added

    def __len__(self) -> int:
        return len(self.ids)


class Tokenizer:
    """Safe to share between threads. An id outside the vocabulary decodes to nothing."""

    def __init__(self, backend: tokenizers.Tokenizer, eos_token: str | None) -> None:
        self._backend = backend
        self._byte_level = _is_byte_level(backend)
        self._bytes: dict[int, bytes] = {}
        added = backend.get_added_tokens_decoder()
        self.special_ids: frozenset[int] = frozenset(token for token, entry in added.items() if entry.special)
        self.eos_token_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        self.vocab_size: int = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_encodable(text)
        # The batch call is the one that releases the GIL and skips offsets.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_parts(self, texts: list[str]) -> Encoded:
        """One text or a pair, with the markers around them."""
        for text in texts:
            _check_encodable(text)
        (encoding,) = self._backend.encode_batch_fast([tuple(texts) if len(texts) > 1 else texts[0]])
        return Encoded(encoding.ids, encoding.type_ids, encoding.sequence_ids)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        known = [token for token in ids if 0 <= token < self.vocab_size]
        text: str = self._backend.decode(known, skip_special_tokens=skip_special_tokens)
        return text

    def token_text(self, token: int) -> str:
        """With its leading space, and with U+FFFD for a part of a character."""
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text that has already begun."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._spell(token, after=["a"])
        return data

    def all_token_bytes(self, count: int) -> list[bytes]:
        """`token_bytes` of the first `count` ids, without keeping them."""
        return [self._spell(token, after=["a"]) for token in range(count)]

    def opening_bytes(self, token: int) -> bytes:
        """What the token adds as the first of a text, where SentencePiece drops a leading space."""
        return self._spell(token, after=[])

    def _spell(self, token: int, after: list[str]) -> bytes:
        piece: str | None = self._backend.id_to_token(token) if 0 <= token < self.vocab_size else None
        if piece is None:
            return b""
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        decoder = self._backend.decoder
        text: str = decoder.decode([*after, piece]) if decoder else " ".join([*after, piece])
        if text.endswith("\ufffd") and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return text[len(after) :].encode()


def _check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The text has a lone surrogate at character {error.start}.") from None


def served_tokenizer(args: ServerArgs, info: EngineInfo) -> Tokenizer:
    """Random weights need no tokenizer of their own."""
    may_lack_one = args.load_format == "dummy" and not args.tokenizer_path
    path = Path(info.tokenizer_folder)
    if may_lack_one and path.is_dir() and not (path / "tokenizer.json").is_file():
        return _made_up(info.model.vocab_size)
    return load_tokenizer(info.tokenizer_folder)


@lru_cache(maxsize=1)
def _made_up(vocab_size: int) -> Tokenizer:
    """Text is read as its bytes, and each later id is written as a space and its number."""
    vocabulary = _BYTE_OF_LETTER | {f"Ġ{token}": token for token in range(256, vocab_size)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return Tokenizer(backend, eos_token=None)


def load_tokenizer(folder: str) -> Tokenizer:
    """`folder` may be a GGUF file. Callers that name the same unchanged one share one instance."""
    path = Path(folder).resolve()
    if path.is_file():
        return _load_gguf(path, path.stat().st_mtime_ns)
    if not (path / "tokenizer.json").is_file():
        raise LaunchError(f"{folder} has no tokenizer.json. Name a model that has one with --tokenizer-path.")
    return _load(path, max(file.stat().st_mtime_ns for file in path.glob("*token*.json")))


@lru_cache(maxsize=2)
def _load(folder: Path, _modified_ns: int) -> Tokenizer:
    config, model_type = read_tokenizer_config(folder), read_model_type(folder)
    source = read_text(folder / "tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(source)
        if model_type not in _SPLIT_AS_SAVED:
            _split_as_declared_class(backend, config)
        _add_configured_tokens(backend, config)
    except Exception as error:  # the library raises plain `Exception`
        raise LaunchError(f"Cannot load {folder / 'tokenizer.json'}: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return Tokenizer(backend, named_tokens(config).get("eos_token"))


@lru_cache(maxsize=2)
def _load_gguf(path: Path, _modified_ns: int) -> Tokenizer:
    documents = GgufTokenizer(read_header(path))
    try:
        backend = tokenizers.Tokenizer.from_buffer(documents.json())
    except ValueError as error:
        raise damaged(path, str(error)) from None
    return Tokenizer(backend, documents.config().get("eos_token"))


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return backend.decoder is not None and bool(backend.decoder.decode(["a", "Ġb"]) == "a b")


def _split_as_declared_class(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """For these two classes, transformers splits text by the class's rule and not by the file's."""
    declared = str(config.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if declared == "GPT2Tokenizer" and backend.pre_tokenizer is not None:
        steps = json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers", ())
        # A file that brings its own regex belongs to another family, and only borrows the name.
        if any(step.get("use_regex") for step in steps):
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif declared == "LlamaTokenizer" and not _is_byte_level(backend):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        if prefix_space is False:
            backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([AddedToken(**entry) for _, entry in listed])
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
    wanted = [*named_tokens(config).values(), *(map(token_content, extra) if isinstance(extra, list) else ())]
    present = {entry.content for entry in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in wanted if text and text not in present])
