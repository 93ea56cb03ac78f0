"""`tekken.json`, against transformers' converter."""

import base64
import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.integrations.mistral.tokenizer import MistralConverter

from headrace.api.grpc.tokenizer import TokenizerArchive
from headrace.core.errors import LaunchError
from headrace.formats.byte_level import BYTE_OF_CHAR
from headrace.models.source import tokenizer_folder
from headrace.text.chat.template import load_chat_template
from headrace.text.tokenizer import load_tokenizer
from tests.models.conftest import config, hub  # noqa: F401

PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CORPUS = "The miller mills the millet, and the mill's wheel whirls.\n\n    Le moulin tourne. 水车水车 🌊🌊 aaaaaaa 2024"
TEXTS = [CORPUS, CORPUS[::-1], "aaaaaaaaaaaaaaaaaaaaa  millmillers\r\n", "[INST]wheel[/INST]<SPECIAL_23> </s>", ""]
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]


@pytest.fixture(scope="module")
def tekken():
    """A small trained vocabulary, whose last ten tokens lie beyond `default_vocab_size`."""
    trained = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(PATTERN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    trained.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trained.train_from_iterator([CORPUS], trainers.BpeTrainer(initial_alphabet=list(BYTE_OF_CHAR), show_progress=False))
    pieces = [bytes(map(BYTE_OF_CHAR.get, trained.id_to_token(token))) for token in range(trained.get_vocab_size())]
    return {
        "config": {"pattern": PATTERN, "default_vocab_size": 30 + len(pieces) - 10, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(SPECIAL)],
    }


def load(folder, document):
    (folder / "tekken.json").write_text(json.dumps(document))
    return load_tokenizer(str(folder))


def test_ids_equal_those_of_transformers_converter(tmp_path, tekken):
    tokenizer, oracle = load(tmp_path, tekken), MistralConverter(str(tmp_path / "tekken.json")).converted()
    for text in TEXTS:
        ids = oracle.encode(text).ids
        assert tokenizer.encode(text) == [1, *ids]
        assert tokenizer.decode(ids, skip_special_tokens=False) == text
    assert (tokenizer.eos_token_id, tokenizer.special_ids) == (2, set(range(30)))
    assert tokenizer.vocab_size == tekken["config"]["default_vocab_size"]


def test_a_gateway_gets_the_converted_files(tmp_path, tekken):
    tokenizer, files = load(tmp_path, tekken), TokenizerArchive(str(tmp_path), None)._files()
    assert Tokenizer.from_buffer(files["tokenizer.json"]).encode(CORPUS).ids == tokenizer.encode(CORPUS)
    assert json.loads(files["tokenizer_config.json"])["eos_token"] == "</s>"


def test_an_older_file_gets_mistrals_special_tokens_and_a_template_gets_their_names(tmp_path, tekken):
    tokenizer = load(tmp_path, tekken | {"special_tokens": None})
    assert tokenizer.encode("[TOOL_CALLS][TOOL_CONTENT]<SPECIAL_20>", add_special_tokens=False) == [9, 19, 20]
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    assert load_chat_template(str(tmp_path), None).render([{"role": "user", "content": "a"}]) == "<s>a</s>"


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: {"vocab": file["vocab"][1:]}, "order of their ranks"),
        (lambda file: {"vocab": file["vocab"][:200]}, "lacks a token for some byte"),
        (lambda file: {"vocab": [{"rank": 0, "token_bytes": "?"}]}, "token_bytes"),
        (lambda file: {"special_tokens": file["special_tokens"][:2]}, "no special token </s>"),
        (lambda file: {"special_tokens": [*file["special_tokens"], {"rank": 30, "token_str": "x"}]}, "do not fit"),
        (lambda file: {"special_tokens": [*file["special_tokens"], {"rank": 5, "token_str": "x"}]}, "'x' is both"),
        (lambda file: {"config": file["config"] | {"pattern": "("}}, ""),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, tekken, damage, named):
    with pytest.raises(LaunchError, match=f"Cannot load .*tekken.json: .*{named}"):
        load(tmp_path, tekken | damage(tekken))


def test_it_is_downloaded_only_if_the_hub_has_no_tokenizer_json(tmp_path, hub):  # noqa: F811
    (tmp_path / "hub" / "tekken.json").touch()
    folder = tokenizer_folder("org/model", None)
    assert not (folder / "tekken.json").exists()
    for each in folder, tmp_path / "hub":
        (each / "tokenizer.json").unlink()
    assert (tokenizer_folder("org/model", None) / "tekken.json").exists()
