import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.text.tokenizer import load_tokenizer

TEXTS = [
    "",
    "red green blue",
    " the red",
    "  two spaces,\ttab\r\nand é 中文 😀",
    "Steps:\n\n1. mix  250 g\n\n2. bake",
    "<s>the red</s> green<s> blue",
    "<|im_start|>user\nhi<|im_end|>\n",
    "a <tool> b<|extra|>c <pad>",
]


def assert_agrees(folder):
    ours, theirs = load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)
    assert (ours.eos_token_id, ours.vocab_size) == (theirs.eos_token_id, len(theirs))
    for text in TEXTS:
        for flag in (True, False):
            ids = theirs.encode(text, add_special_tokens=flag)
            assert ours.encode(text, add_special_tokens=flag) == ids, text
            assert ours.decode(ids, skip_special_tokens=flag) == theirs.decode(ids, skip_special_tokens=flag)


@pytest.fixture(scope="module")
def reference(tokenizer_folder):
    return AutoTokenizer.from_pretrained(tokenizer_folder)


@given(st.text() | st.text(" \n12aé<s>"))
def test_any_text_gets_the_ids_of_transformers(tokenizer, reference, text):
    assert tokenizer.encode(text) == reference.encode(text)


def test_smollm_agrees_with_transformers(smollm):
    assert_agrees(smollm)


@pytest.mark.parametrize("older_form", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"legacy": True},
        {"add_prefix_space": False},
        {"add_bos_token": False, "add_eos_token": True},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"pad_token": {"__type": "AddedToken", "content": "<pad>"}, "additional_special_tokens": ["<|extra|>"]},
    ],
    ids=str,
)
def test_sentencepiece_agrees_with_transformers(sentencepiece, older_form, config):
    assert_agrees(sentencepiece(older_form=older_form, **config))


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mistral", "ministral", "mixtral"])
def test_the_model_type_can_overrule_the_declared_class(sentencepiece, model_type):
    folder = sentencepiece(older_form=True, legacy=False)  # as Phi-3 is published
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_agrees(folder)
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.token_text(tokenizer.encode("</s>red")[-1]) == ("d" if model_type == "llama" else " red")


@pytest.mark.parametrize("model_type", ["smolvlm", "granite", "granitemoe", "granitemoehybrid", "olmo2"])
def test_some_model_types_keep_the_splitting_of_their_file(smollm_copy, model_type):
    folder = smollm_copy()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_agrees(folder)
    tokenizer = load_tokenizer(str(folder))
    assert list(map(tokenizer.token_text, tokenizer.encode("a\n\n1"))) == ["a", "\n\n", "1"]


def test_tokens_that_only_the_config_lists_are_added(smollm_copy):
    listed = {
        "49153": {"content": "<|extra|>", "special": True, "normalized": False},
        "49152": {"content": "<tool>", "special": False, "lstrip": True},
    }
    folder = smollm_copy(added_tokens_decoder=listed)
    assert_agrees(folder)
    assert load_tokenizer(str(folder)).encode("<tool><|extra|>") == [49152, 49153]


def test_older_checkpoints_name_their_tokens_in_a_second_file(sentencepiece):
    folder = sentencepiece()
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<pad>"}}))
    assert_agrees(folder)


@pytest.mark.parametrize(
    ("config", "markers"),
    [
        ({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, [1]),
        ({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": None, "add_eos_token": True}, [1]),
        ({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}, []),
        ({"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}, []),
    ],
    ids=str,
)
def test_the_config_adds_a_bos_that_the_file_lacks_as_in_sglang(smollm_copy, config, markers):
    tokenizer = load_tokenizer(str(smollm_copy(**config)))
    assert tokenizer.encode("red") == markers + tokenizer.encode("red", add_special_tokens=False)


def test_saved_truncation_and_padding_are_off(sentencepiece):
    path = sentencepiece() / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(path))
    assert len(load_tokenizer(str(path.parent)).encode("red green blue red green")) == 6


def test_token_bytes_are_true_bytes(tokenizer):
    ids = tokenizer.encode(" é 龘🦩\n", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)) == " é 龘🦩\n".encode()
    assert tokenizer.token_text(ids[-2]) == "\ufffd"
    assert tokenizer.token_text(tokenizer.encode("the red")[-1]) == " red"
    assert tokenizer.token_text(tokenizer.eos_token_id) in ("</s>", "<|im_end|>")


@pytest.mark.parametrize("beyond", [0, 2**40])
def test_ids_that_only_the_model_has_decode_to_nothing(tokenizer, beyond):
    token = tokenizer.vocab_size + beyond
    assert tokenizer.decode([*tokenizer.encode("red"), token]) == "red"
    assert (tokenizer.token_text(token), tokenizer.token_bytes(token)) == ("", b"")


def test_a_lone_surrogate_is_a_bad_request(tokenizer):
    with pytest.raises(InvalidRequestError, match="surrogate at character 2"):
        tokenizer.encode("ab\ud83d")


def test_an_unchanged_folder_is_loaded_once(sentencepiece):
    folder = sentencepiece()
    assert load_tokenizer(str(folder)) is load_tokenizer(f"{folder}/")


def test_files_with_a_byte_order_mark_load(sentencepiece):
    folder = sentencepiece()
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert load_tokenizer(str(folder)).eos_token_id == 2


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_is_named(sentencepiece, name):
    path = sentencepiece() / name
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(LaunchError, match=name):
        load_tokenizer(str(path.parent))


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(LaunchError, match=r"no tokenizer\.json.*--tokenizer-path"):
        load_tokenizer(str(tmp_path))
