"""Pooling settings from sentence-transformers files, and the ones that are rejected."""

import json

import pytest

from headrace.core.errors import LaunchError
from headrace.models import source
from headrace.models.config import read_config
from tests.support.checkpoints import TINY_LLAMA
from tests.support.embedders import TINY_BERT, write_modules

MEAN = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
CROSS_ENCODER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}


def read(folder, config=TINY_BERT, is_embedding=False):
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(folder, {}, is_embedding).embedding


def test_without_settings_an_encoder_pools_the_mean_and_a_decoder_the_last_token(tmp_path):
    encoder, decoder = read(tmp_path), read(tmp_path, TINY_LLAMA, is_embedding=True)
    assert (encoder.pooling, encoder.normalize, encoder.whole_prompts, encoder.max_tokens) == ("mean", True, True, 300)
    assert (decoder.pooling, decoder.normalize, decoder.whole_prompts) == ("last", True, False)
    assert read(tmp_path, TINY_LLAMA) is None
    assert read(tmp_path, TINY_LLAMA | {"architectures": ["LlamaModel"]}) == decoder


@pytest.mark.parametrize(
    ("pooling", "mode"),
    [
        (MEAN, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({"pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode": ["cls"]}, "first"),
        ({}, "mean"),
    ],
)
def test_pooling_is_read_in_the_old_and_the_current_format(tmp_path, pooling, mode):
    model = read(write_modules(tmp_path, pooling), TINY_LLAMA, is_embedding=True)
    assert (model.pooling, model.normalize, model.whole_prompts) == (mode, False, mode != "last")
    assert read(write_modules(tmp_path, pooling, "Normalize")).normalize


@pytest.mark.parametrize(
    ("stated", "tokenizer", "longest"), [(64, 128, 64), (None, 128, 128), (None, 10**30, 300), (999, 128, 300)]
)
def test_the_maximum_input_length(tmp_path, stated, tokenizer, longest):
    files = {
        "sentence_bert_config.json": {"max_seq_length": stated},
        "tokenizer_config.json": {"model_max_length": tokenizer},
    }
    assert read(write_modules(tmp_path, MEAN, files=files)).max_tokens == longest


@pytest.mark.parametrize(
    ("config", "sigmoid"),
    [
        ({}, True),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, False),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, False),
        ({"id2label": {"0": "a", "1": "b"}}, False),
    ],
)
def test_a_cross_encoder_names_its_activation(tmp_path, config, sigmoid):
    assert read(tmp_path, TINY_BERT | CROSS_ENCODER | config).sigmoid is sigmoid


@pytest.mark.parametrize(
    ("file", "document", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("1_Pooling/config.json", MEAN | {"pooling_mode_cls_token": True}, "cls_token with mean_tokens"),
        ("modules.json", [{"type": "custom.Transformer"}], "custom.Transformer"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer"}], "no Pooling"),
        ("modules.json", {}, "modules.json"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "tokenizer_args"),
        ("sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}}, "message"),
        ("config_sentence_transformers.json", {"prompts": {"q": "Q: "}, "default_prompt_name": "q"}, "default_prompt"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, file, document, named):
    with pytest.raises(LaunchError, match=named):
        read(write_modules(tmp_path, MEAN, files={file: document}))


def test_a_dense_module_is_refused(tmp_path):
    with pytest.raises(LaunchError, match=r"models\.Dense"):
        read(write_modules(tmp_path, MEAN, "Dense", "Normalize"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "gelu_new"}, "gelu_new"),
        ({"is_decoder": True}, "is_decoder"),
        (CROSS_ENCODER | {"sbert_ce_default_activation_function": "torch.nn.Tanh"}, "Tanh"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(LaunchError, match=named):
        read(tmp_path, TINY_BERT | change)


def test_the_hub_is_asked_once_for_a_file_that_it_lacks(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(source, "list_files", lambda *commit: asked.append(commit) or ["config.json"])
    cached = source.ModelSource("org/model", tmp_path / "snapshots" / "c0ffee", on_hub=True)
    cached.fetch_optional(["modules.json"])
    cached.fetch_optional(["modules.json"])
    assert asked == [("org/model", "c0ffee")]
