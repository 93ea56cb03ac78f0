"""Long texts are encoded and decoded a piece at a time, with the result that the library gives for the whole."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers, processors

from headrace.core.errors import InvalidRequestError
from headrace.text import chunked_encoding
from headrace.text import tokenizer as tokenizer_module
from headrace.text.tokenizer import Tokenizer

LENGTH = 10_000


def mixture(seed):
    choose = random.Random(seed).choice
    units = [" ", "\n", "1", "a", "A", "中", "😀", "é", "-", " the", "\r\n", "</s>", "<|im_end|>"]
    return "".join(choose(units) * choose([1, 1, 2, 3, 50, 700, 3000]) for _ in range(30))


TEXTS = {
    "chinese": "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x5800), k=LENGTH))),
    "spaces": " " * LENGTH,
    "spaces between newlines": "a\n" + " " * LENGTH + "\nb",
    "digits": "x" + "1234567" * (LENGTH // 7),
    "prose": "the red and the green, é blue.\n" * (LENGTH // 30),
} | {f"mixture {seed}": mixture(seed) for seed in range(4)}


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """Records the size of each encoded chunk. Chunks are made small, so that short texts have many boundaries."""
    monkeypatch.setattr(chunked_encoding, "_CHUNK_CHARS", 3000)
    monkeypatch.setattr(tokenizer_module, "_MAX_UNCHUNKED_CHARS", 3000)
    monkeypatch.setattr(tokenizer_module, "_DECODE_TOKENS", 37)
    seen, encode_chunk = [], chunked_encoding.ChunkedText._encode_chunk
    monkeypatch.setattr(
        chunked_encoding.ChunkedText, "_encode_chunk", lambda *args: seen.append(args[-1]) or encode_chunk(*args)
    )
    return seen


@pytest.mark.parametrize("name", TEXTS)
def test_chunks_stay_small_and_change_no_token(tokenizer, sizes, name):
    ids = tokenizer._backend.encode(TEXTS[name]).ids
    assert tokenizer.encode(TEXTS[name]) == ids
    assert set(sizes) == {3000}
    for skip in (True, False):
        assert tokenizer.decode(ids, skip) == tokenizer._backend.decode(ids, skip)


def test_a_token_that_swallows_spaces_does_so_across_chunks():
    backend = tokenizers.Tokenizer(models.BPE({"a": 0, " ": 1}, []))
    backend.add_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    spaces = " " * LENGTH
    assert Tokenizer(backend, None).encode(f"a{spaces}<left>a<right>{spaces}a") == [0, 2, 0, 3, 0]


def test_unigram_is_cut_only_between_words():
    backend = tokenizers.Tokenizer(models.Unigram([("▁", -1), ("a", -3), ("aaa", -2), ("▁aa", -2.5)], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    for text in ("a" * (LENGTH + 1), "aaaa aa " * 1000):
        assert Tokenizer(backend, None).encode(text) == backend.encode(text).ids
    with pytest.raises(InvalidRequestError, match="can read only as a whole"):
        Tokenizer(backend, None).encode("a" * 2 * chunked_encoding.MAX_CHUNK_CHARS)


def test_a_long_pair_keeps_its_markers_and_types():
    backend = tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "b": 2, "S": 3}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("S $A S", "S $A S S $B:1 S:1", [("S", 3)])
    pair = ["a b " * 2000, f"b {'c' * LENGTH} a"]
    ours, whole = Tokenizer(backend, None).encode_parts(pair), backend.encode(*pair)
    assert (ours.ids, ours.types, ours.parts) == (whole.ids, whole.type_ids, whole.sequence_ids)


def test_equal_ids_share_one_object(tokenizer):
    ids = tokenizer.encode(TEXTS["prose"])
    assert len(set(map(id, ids))) == len(set(ids))
