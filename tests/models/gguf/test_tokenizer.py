import json
import random
from pathlib import Path

import pytest
import tokenizers

from headrace.core.errors import LaunchError
from headrace.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from headrace.formats.gguf.tokenizer import tokenizer_files
from headrace.formats.gguf.vocabulary import Vocabulary
from headrace.text.chat.template import load_chat_template
from headrace.text.tokenizer import load_tokenizer
from tests.models.gguf.samples import sample
from tests.support.plans import load
from tests.text.conftest import write_sentencepiece

PIECES = [" ", "  ", " " * 17, "\n", "\r\n", "\t", "red", "the", "green", "I'M", "don't", "1", "12345", "é", "e\u0301"]
PIECES += ["水车", "🌊", "...", "\u00a0", "²", "\x00", "▁", "<s>", "</s>", "<|im_end|>", "<0x41>"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=seed % 12)) for seed in range(300)]


def fields_of(folder, **more):
    """Returns the GGUF fields that llama.cpp's converter writes for a `tokenizer.json`."""
    document = json.loads(Path(folder, "tokenizer.json").read_text())
    tokens = sorted(document["model"]["vocab"], key=document["model"]["vocab"].get)
    special = {token["content"] for token in document["added_tokens"]}
    fields = {
        "tokens": tokens,
        "token_type": [3 if token in special else 6 if token.startswith("<0x") else 1 for token in tokens],
        "scores": None,
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in document["model"]["merges"]],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (fields | more).items()}


def assert_same(path, folder):
    ours, original = load_tokenizer(str(path)), tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    for text in TEXTS:
        ids = original.encode(text).ids
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == original.decode(ids), text


def test_a_real_byte_level_vocabulary_gives_the_original_ids(edited, smollm):
    path = edited(fields_of(smollm, model="gpt2", pre="smollm", add_bos_token=False))
    assert_same(path, smollm)
    assert load(path)[1].model.eos_token_ids == (0, 2)  # <|endoftext|> ends a text too


@pytest.mark.parametrize("scheme", [None, "first"])
def test_sentencepiece_gives_the_original_ids(edited, tmp_path, scheme):
    folder = write_sentencepiece(tmp_path / "original", older_form=not scheme)
    assert_same(edited(fields_of(folder, merges=None, **{"metaspace.prepend_scheme": scheme})), folder)


def tokenizer_with(edited, tokens, types=None, **more):
    fields = {"tokens": tokens, "token_type": types, "scores": None, "add_bos_token": False} | more
    return load_tokenizer(str(edited({f"tokenizer.ggml.{key}": value for key, value in fields.items()})))


def test_sentencepiece_merges_by_score_and_then_from_the_left(edited):
    tokens = ["▁", "a", "b", "c", "ab", "bc", "▁▁", "▁▁▁", "▁▁▁▁"]
    tokenizer = tokenizer_with(edited, tokens, scores=[0.0] * 4 + [-2.0, -1.0] + [-9.0] * 3, add_space_prefix=False)
    assert [tokens[index] for index in tokenizer.encode("abc" + " " * 5)] == ["a", "bc", "▁▁▁▁", "▁"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "M", " 1234", " (", "camelCase", ").", "\n"]),
        ("smollm", ["I", "'", "M", " ", "1", "2", "3", "4", " (", "camelCase", ").", "\n"]),
        ("llama-bpe", ["I", "'M", " ", "123", "4", " (", "camelCase", ").\n"]),
        ("qwen2", ["I", "'M", " ", "1", "2", "3", "4", " (", "camelCase", ").\n"]),
        ("tekken", ["I", "'M", " ", "1", "2", "3", "4", " (", "camel", "Case", ").\n"]),
        ("gpt-4o", ["I'M", " ", "123", "4", " (", "camel", "Case", ").\n"]),
        ("qwen35", ["I", "'M", " ", "1", " cafe\u0301s", ").\n"]),
        ("kimi-k2", ["I'M", " ", "123", "4", " mill", "水车", "Race", ").\n"]),
        ("deepseek-v3", ["I", "'M", " ", "123", "4", " (", "camelCase", ".x", "水车", ").\n"]),
        ("deepseek-coder", ["I", "'", "M", " ", "1", "2", "3", "4", " (", "camelCase", ").", "\n"]),
    ],
)
def test_each_family_has_its_own_pre_tokenizer(pre, words):
    pieces = ["".join(words)]
    for pattern in PRE_TOKENIZERS[pre].patterns:
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        pieces = [word for piece in pieces for word, _ in split.pre_tokenize_str(piece)]
    assert pieces == words


def test_llama_3_adds_a_bos_and_takes_whole_words_and_qwen_composes_accents(edited):
    tokens, more = ["a", "b", "c", "ab", "abc", "Ã", "©"], {"model": "gpt2", "merges": ["a b"], "add_bos_token": None}
    assert tokenizer_with(edited, tokens, pre="llama-bpe", **more).encode("abc") == [1, 4]
    assert tokenizer_with(edited, tokens, pre="qwen2", **more).encode("abc" + "e\u0301") == [3, 2, 5, 6]


def test_added_tokens_keep_their_kind_and_padding_has_no_text(edited):
    tokens = ["▁", "<s>", "</s>", "a", "<think>", "[PAD5]"]
    tokenizer = tokenizer_with(edited, tokens, [1, 3, 3, 1, 4, 5], add_eos_token=True)
    assert tokenizer.encode("<think>a") == [4, 0, 3, 2]
    assert tokenizer.decode([4, 3, 2, 5]) == "<think>a"
    assert (tokenizer.vocab_size, tokenizer.eos_token_id, tokenizer.special_ids) == (5, 2, {1, 2})


@pytest.mark.parametrize("merge", ["a z", "ab", "ab ab", "a b "])
def test_a_merge_whose_result_is_not_a_token_is_refused(edited, merge):
    with pytest.raises(LaunchError, match="truncated or damaged"):
        tokenizer_with(edited, ["a", "b", "ab"], model="gpt2", pre="gpt-2", merges=[merge])


def test_the_chat_templates_are_the_files_own(edited):
    template = load_chat_template(str(edited({"tokenizer.chat_template.tool_use": "{{ tools | length }} tools"})), None)
    messages = [{"role": "user", "content": "red"}]
    assert (template.render(messages), template.render(messages, tools=[{}])) == ("<s>red</s>", "1 tools")


def test_the_files_for_a_gateway_make_the_same_tokenizer(tmp_path):
    for name, data in tokenizer_files(sample("biased-llama")).items():
        (tmp_path / name).write_bytes(data)
    assert_same(sample("biased-llama"), tmp_path)
    assert load_chat_template(str(tmp_path), None).render([{"role": "user", "content": "red"}]) == "<s>red</s>"
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [2]


def test_gemma_4_uses_its_merges_falls_back_to_bytes_and_always_adds_a_bos(edited):
    tokens = ["<pad>", "<bos>", "<eos>", "▁", "a", "b", "▁a", "ab", "<0x63>"]
    tokenizer = tokenizer_with(edited, tokens, [3, 3, 3, 1, 1, 1, 1, 1, 6], model="gemma4", merges=["a b", "▁ a"])
    assert tokenizer.encode("ab ab ac") == [1, 7, 3, 7, 6, 8]
    assert tokenizer.decode([3, 7, 6, 8]) == " ab ac"


def test_wordpiece_gets_its_prefixes_back_and_gives_a_pair_two_token_types(edited):
    tokens, ids = ["[UNK]", "[CLS]", "[SEP]", "▁mill", "s", "▁!"], {"unknown_token_id": 0, "seperator_token_id": 2}
    tokenizer = tokenizer_with(edited, tokens, [3, 3, 3, 1, 1, 1], model="bert", **ids)
    pair = tokenizer.encode_parts(["Mílls!", "race"])
    assert (pair.ids, pair.types) == ([1, 3, 4, 5, 2, 0, 2], [0] * 5 + [1] * 2)
    cased = tokenizer_with(edited, tokens, [3, 3, 3, 1, 1, 1], model="bert", **ids, **{"normalizer.lowercase": False})
    assert cased.encode("Mill mill") == [1, 0, 3, 2]


def test_unigram_takes_the_likeliest_split_and_joins_a_pair_as_roberta_does(edited):
    tokens, types = ["<pad>", "<s>", "</s>", "<unk>", "▁", "▁a", "b", "ab"], [3, 3, 3, 2, 1, 1, 1, 1]
    more = {"model": "t5", "scores": [0.0] * 4 + [-1.0, -2.0, -3.0, -2.0], "remove_extra_whitespaces": True}
    tokenizer = tokenizer_with(edited, tokens, types, **more, add_bos_token=None, add_eos_token=None)
    assert tokenizer.encode_parts([" ab   a ", "z"]).ids == [1, 4, 7, 5, 2, 2, 4, 3, 2]
    with pytest.raises(LaunchError, match="precompiled_charsmap is not a trie"):
        tokenizer_with(edited, tokens, types, **more, precompiled_charsmap=[9, 0, 0, 0, 1])


def test_phi_3_drops_the_whitespace_after_its_markers(edited):
    fields = {"tokens": ["▁", "<s>", "<|end|>", "a", "\n"], "token_type": [1, 3, 3, 1, 1], "scores": None}
    fields = {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"general.architecture": "phi3"}
    assert load_tokenizer(str(edited(fields))).encode("<|end|>\na<s>\n", add_special_tokens=False) == [2, 0, 3, 1, 0, 4]


@pytest.mark.parametrize(
    ("markers", "ending"),
    [
        ({"<|end|>": 4, "<|user|>": 3}, ["<|end|>"]),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, ["<|return|>", "<|call|>"]),
        ({"</s>": 4, "<turn|>": 3, "<|tool_response>": 4}, ["<turn|>", "<|tool_response>"]),
    ],
)
def test_each_family_ends_at_its_own_markers(markers, ending):
    vocabulary = Vocabulary(tokens=list(markers), token_type=list(markers.values()))
    assert [vocabulary.tokens[token] for token in vocabulary.generation_config["eos_token_id"]] == ending
