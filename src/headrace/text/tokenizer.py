"""Loads a checkpoint's tokenizer, configured to give the same token ids as transformers and SGLang."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Final

import tokenizers
from msgspec import Struct
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from headrace.config.model_args import ModelArgs
from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.core.info import EngineInfo
from headrace.formats.byte_level import BYTE_OF_CHAR
from headrace.formats.gguf.header import damaged, read_header
from headrace.formats.gguf.tokenizer import GgufTokenizer
from headrace.formats.tekken import TEKKEN_FILE, convert_tekken, uses_tekken
from headrace.text.chunked_encoding import ChunkedText
from headrace.text.files import named_tokens, read_model_type, read_text, read_tokenizer_config, token_content
from headrace.utils.cancellation import check_cancelled

_MAX_UNCHUNKED_CHARS: Final = 1 << 15  # A longer text is encoded in chunks.
# Decoding holds the GIL, so a long list of ids is passed to the `tokenizers` library in batches of about this size.
_DECODE_TOKENS: Final = 1 << 13
# Matches the bytes of a token that is empty, or that begins in the middle of a UTF-8 character.
_STARTS_NO_CHAR: Final = re.compile(rb"[\x80-\xbf]|$")
_BYTE_PIECE: Final = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# For these model types, transformers keeps the pre-tokenizer of `tokenizer.json`. For other types it may replace the
# pre-tokenizer, depending on the `tokenizer_class` in `tokenizer_config.json`.
_PRETOKENIZED_AS_SAVED: Final = (
    "phi3", "mistral", "ministral", "mixtral", "smolvlm", "granite", "granitemoe", "granitemoehybrid", "olmo2",
)  # fmt: skip

# Before version 5, transformers let `add_bos_token` decide whether these classes add BOS. Their `tokenizer.json` may
# therefore omit a BOS that the model expects.
_BOS_BY_CONFIG: Final = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")

_BYTE_CHARS: Final = frozenset(BYTE_OF_CHAR)


class EncodedInput(Struct, frozen=True):
    """The tokens of one text or a pair, with their token type ids."""

    ids: list[int]
    types: list[int]  # the token type ids, which tell a BERT model which text of a pair a token belongs to
    parts: list[int | None]  # the index of each token's text; None for a special token that the tokenizer added

    def __len__(self) -> int:
        return len(self.ids)


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer` for use in a server. It is thread-safe.

    Long inputs are encoded and decoded in parts, which bounds the memory that they take and the time that they hold the
    GIL, and lets the caller cancel the work. The wrapper also gives each token's raw bytes, which streaming and
    grammars need. An id outside the vocabulary decodes to nothing.
    """

    def __init__(self, backend: tokenizers.Tokenizer, eos_token: str | None) -> None:
        self._backend = backend
        self._byte_level = _is_byte_level(backend)
        self._bytes: dict[int, bytes] = {}
        added = backend.get_added_tokens_decoder()
        self.special_ids: frozenset[int] = frozenset(token for token, entry in added.items() if entry.special)
        self.added_tokens: dict[int, str] = {token: entry.content for token, entry in added.items()}
        normalizes = _changes_text(backend)
        normalized = (token for token, entry in added.items() if entry.normalized and normalizes)
        # The added tokens that the tokenizer looks for after it has normalized the text, and not before.
        self.normalized_ids: frozenset[int] = frozenset(normalized)
        self.eos_token_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        self.vocab_size: int = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = []
        for chunk in self._encode_chunks(text, add_special_tokens):
            ids += self._interned(chunk)
        return ids

    def encode_compact(self, text: str, add_special_tokens: bool = True) -> Sequence[int]:
        """Works like `encode`, but returns an array, which the garbage collector does not have to walk."""
        ids = array("i")
        for chunk in self._encode_chunks(text, add_special_tokens):
            ids.extend(chunk)
        return ids

    def encode_parts(self, texts: list[str]) -> EncodedInput:
        """Encodes one text or a pair, with the special tokens around them."""
        encoded = EncodedInput([], [], [])
        for special_id, type_id, text_index in self._layout(len(texts)):
            ids = [special_id] if text_index is None else self.encode(texts[text_index], add_special_tokens=False)
            encoded.ids.extend(ids)
            encoded.types.extend([type_id] * len(ids))
            encoded.parts.extend([text_index] * len(ids))
        return encoded

    def aliased_encoder(self, aliases: dict[int, str]) -> Callable[[str], list[int]]:
        """Returns an encoding function that recognizes certain added tokens only by a substitute spelling.

        `aliases` maps the id of each such token to its substitute spelling, or alias. If "<|im_end|>" has the alias
        "xyz", then "xyz" is encoded as that token's id, and the text "<|im_end|>" is encoded as ordinary characters. A
        caller can therefore mix real control tokens with untrusted text that spells them.

        The function uses a second tokenizer, whose added tokens are the aliases, and maps the resulting ids back to
        this tokenizer's ids.
        """
        model, added = self._backend.model, self._backend.get_added_tokens_decoder()
        backend = tokenizers.Tokenizer(model)  # Sharing the vocabulary makes the copy small.
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        for token, alias in aliases.items():
            added[token] = AddedToken(alias, lstrip=added[token].lstrip, rstrip=added[token].rstrip, normalized=False)
        backend.add_tokens(list(added.values()))
        # `model` is the tokenizer's BPE or Unigram model. These are its ids for a character that is not in the
        # vocabulary.
        unknown = {token.id for token in model.tokenize("\U0010fffd")}
        # An aliased token may also be in the base vocabulary, where ordinary text could still produce its id. Such an
        # id is replaced with the ids of the token's single characters.
        replacements = {
            token: [each.id for char in piece for each in model.tokenize(char)]
            for token in aliases
            if (piece := model.id_to_token(token)) and token not in unknown
        }
        # The second tokenizer may have numbered the added tokens differently, so map them back by their text.
        original_ids = {entry.content: token for token, entry in added.items()}
        replacements |= {
            token: [original_ids[entry.content]] for token, entry in backend.get_added_tokens_decoder().items()
        }
        alias_tokenizer = Tokenizer(backend, eos_token=None)

        def encode(text: str) -> list[int]:
            ids = alias_tokenizer.encode(text, add_special_tokens=False)
            return [each for token in ids for each in replacements.get(token, (token,))]

        return encode

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        _check_encodable(text)
        return text if normalizer is None else str(normalizer.normalize_str(text))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        texts: list[str] = []
        # The library decodes the first token of a text differently, for example by dropping its leading space. So a
        # filler token is put in front of each batch after the first, and the filler's text is cut from the result.
        filler: list[int] = []
        for batch in self._batches(token for token in ids if 0 <= token < self.vocab_size and token not in skipped):
            text = self._backend.decode(filler + batch, skip_special_tokens=False)
            texts.append(text[len(self._backend.decode(filler, skip_special_tokens=False)) :] if filler else text)
            filler = self._filler
        return "".join(texts)

    def token_id(self, piece: str) -> int | None:
        """Returns the id of the token that the vocabulary spells as `piece`, if there is one."""
        token: int | None = self._backend.token_to_id(piece)
        return token

    def token_text(self, token: int) -> str:
        """Returns the token's text, with its leading space, and with U+FFFD for an incomplete character."""
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds in the middle of a text."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._decode_token(token, after=["a"])
        return data

    def all_token_bytes(self, count: int) -> list[bytes]:
        """Returns `token_bytes` for the first `count` ids, without caching them."""
        return [self._decode_token(token, after=["a"]) for token in range(count)]

    def first_token_bytes(self, token: int) -> bytes:
        """Returns the token's bytes at the start of a text, where SentencePiece drops a leading space."""
        return self._decode_token(token, after=[])

    @cached_property
    def _interned_ids(self) -> list[int]:
        return list(range(self.vocab_size))

    @cached_property
    def _filler(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    def _encode_chunks(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        check_cancelled()
        _check_encodable(text)
        if len(text) <= _MAX_UNCHUNKED_CHARS:
            # `encode_batch_fast` is used for one text because, unlike `encode`, it releases the GIL and skips offsets.
            yield self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            return
        if not add_special_tokens:
            yield from ChunkedText(self._backend, text).ids()
            return
        for special_id, _, text_index in self._layout(1):
            if text_index is None:
                yield [special_id]
            else:
                yield from ChunkedText(self._backend, text).ids()

    def _interned(self, ids: list[int]) -> list[int]:
        """Returns the ids as shared int objects, so that a list takes 8 bytes per token instead of 40."""
        interned = self._interned_ids
        return [interned[token] for token in ids] if max(ids, default=0) < len(interned) else ids

    def _layout(self, num_texts: int) -> list[tuple[int, int, int | None]]:
        """Finds where the tokenizer puts its special tokens around one text or a pair, by encoding a sample.

        Returns an entry of (token id, type id, text index) for each special token and each text, in order. A special
        token's text index is None, and a text's token id has no meaning.
        """
        (sample,) = self._backend.encode_batch_fast(["a" if num_texts == 1 else ("a", "a")])
        layout: list[tuple[int, int, int | None]] = []
        for token, type_id, text_index in zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True):
            if text_index is None or not layout or layout[-1][2] != text_index:
                layout.append((token, type_id, text_index))
        return layout

    def _batches(self, ids: Iterator[int]) -> Iterator[list[int]]:
        """Splits the ids into batches for decoding, without cutting a character in two."""
        batch = list(islice(ids, _DECODE_TOKENS))
        while batch:
            check_cancelled()
            following = list(islice(ids, _DECODE_TOKENS))
            starts = (at for at, token in enumerate(following) if not _STARTS_NO_CHAR.match(self.token_bytes(token)))
            cut = next(starts, len(following))
            yield batch + following[:cut]
            batch = following[cut:] or list(islice(ids, _DECODE_TOKENS))

    def _decode_token(self, token: int, after: list[str]) -> bytes:
        """Returns the bytes that `token` adds to a text, when it follows the vocabulary pieces in `after`.

        Each piece in `after` must decode to one character. Pass no pieces to decode `token` as the start of a text.
        """
        piece: str | None = self._backend.id_to_token(token) if 0 <= token < self.vocab_size else None
        if piece is None:
            return b""
        if self._byte_level and _BYTE_CHARS.issuperset(piece):
            return bytes(map(BYTE_OF_CHAR.__getitem__, piece))
        decoder = self._backend.decoder
        text: str = decoder.decode([*after, piece]) if decoder else " ".join([*after, piece])
        if text.endswith("\ufffd") and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return text[len(after) :].encode()


def _check_encodable(text: str) -> None:
    for start in range(0, len(text), _MAX_UNCHUNKED_CHARS):
        try:
            text[start : start + _MAX_UNCHUNKED_CHARS].encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"The text has a lone surrogate at character {start + error.start}.") from None


def served_tokenizer(args: ModelArgs, info: EngineInfo) -> Tokenizer:
    """Loads the launch's tokenizer. With `--load-format dummy`, a checkpoint that has none gets a dummy one."""
    may_lack_tokenizer = args.load_format == "dummy" and not args.tokenizer_path
    path = Path(info.tokenizer_folder)
    if may_lack_tokenizer and path.is_dir() and not has_tokenizer(path):
        return dummy_tokenizer(info.model.vocab_size)
    return load_tokenizer(info.tokenizer_folder)


@lru_cache(maxsize=1)
def dummy_tokenizer(vocab_size: int) -> Tokenizer:
    """Returns a tokenizer that encodes text as bytes, and decodes each higher id as a space and its number."""
    vocabulary = BYTE_OF_CHAR | {f"Ġ{token}": token for token in range(256, vocab_size)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return Tokenizer(backend, eos_token=None)


def load_tokenizer(folder: str) -> Tokenizer:
    """Loads from a folder or a GGUF file. Callers share one instance for as long as the files are unchanged."""
    path = Path(folder).resolve()
    if path.is_file():
        return _load_gguf(path, path.stat().st_mtime_ns)
    if not has_tokenizer(path):
        raise LaunchError(
            f"{folder} has no tokenizer.json or {TEKKEN_FILE}. Name a model that has one with --tokenizer-path."
        )
    return _load(path, max(file.stat().st_mtime_ns for file in (*path.glob("*token*.json"), *path.glob(TEKKEN_FILE))))


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or uses_tekken(folder)


@lru_cache(maxsize=2)
def _load(folder: Path, _modified_ns: int) -> Tokenizer:
    """Loads a folder's tokenizer. `_modified_ns` is in the cache key, so that changed files are read again."""
    config, model_type = read_tokenizer_config(folder), read_model_type(folder)
    path = folder / (TEKKEN_FILE if uses_tekken(folder) else "tokenizer.json")
    source = convert_tekken(folder).decode() if uses_tekken(folder) else read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
        if model_type not in _PRETOKENIZED_AS_SAVED:
            _pretokenize_as_declared_class(backend, config)
        _add_configured_tokens(backend, config)
        _add_configured_bos(backend, config)
    except Exception as error:  # The library raises a plain `Exception`.
        raise LaunchError(f"Cannot load {path}: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return Tokenizer(backend, named_tokens(config).get("eos_token"))


@lru_cache(maxsize=2)
def _load_gguf(path: Path, _modified_ns: int) -> Tokenizer:
    gguf = GgufTokenizer(read_header(path))
    try:
        backend = tokenizers.Tokenizer.from_buffer(gguf.json())
    except ValueError as error:
        raise damaged(path, str(error)) from None
    return Tokenizer(backend, gguf.config().get("eos_token"))


def _changes_text(backend: tokenizers.Tokenizer) -> bool:
    """Returns whether there is a normalizer that does anything. DeepSeek's is an empty sequence."""
    return backend.normalizer is not None and json.loads(backend.normalizer.__getstate__()).get("normalizers") != []


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return backend.decoder is not None and bool(backend.decoder.decode(["a", "Ġb"]) == "a b")


def _pretokenize_as_declared_class(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Sets the pre-tokenizer of GPT-2 and Llama from `tokenizer_class` and not `tokenizer.json`, like transformers."""
    declared = str(config.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if declared == "GPT2Tokenizer" and backend.pre_tokenizer is not None:
        steps = json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers", ())
        # Only a file whose ByteLevel step uses GPT-2's built-in regex is changed. A file that splits with a regex of
        # its own belongs to another family, and merely declares GPT-2's class.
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


def _add_configured_bos(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Makes the tokenizer add BOS unless `add_bos_token` is false, as in SGLang. `add_eos_token` has no effect."""
    declared, bos = str(config.get("tokenizer_class")).removesuffix("Fast"), named_tokens(config).get("bos_token")
    if declared not in _BOS_BY_CONFIG or config.get("add_bos_token") is False or bos is None:
        return
    if not any(backend.encode("a").special_tokens_mask[:1]):
        token = backend.token_to_id(bos)
        backend.post_processor = processors.TemplateProcessing(
            single="BOS $A", pair="BOS $A BOS:1 $B:1", special_tokens=[{"id": "BOS", "ids": [token], "tokens": [bos]}]
        )
