"""The text encoders other than BERT, on tiny random checkpoints, against transformers in float32."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from headrace import Engine
from headrace.backends.cpu import instruction_sets
from headrace.core.errors import LaunchError
from headrace.models.config import read_config
from tests.models.test_embedders import load
from tests.support.adapters import Adapted, set_slot, write_with_peft
from tests.support.checkpoints import write_checkpoint
from tests.support.embedders import embed, write_modules

SHAPE = {
    "vocab_size": 331, "hidden_size": 54, "intermediate_size": 77, "num_hidden_layers": 2, "num_attention_heads": 3,
    "max_position_embeddings": 302, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2,
}  # fmt: skip
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
LOCAL = {"local_attention": 14, "global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 70.0}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
# Each case is a class of transformers, and the config fields that it adds to SHAPE.
CASES = {
    "roberta": ("RobertaModel", {"type_vocab_size": 1, "pad_token_id": 0}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", {"type_vocab_size": 1}),
    "xlm-roberta-labels": ("XLMRobertaForSequenceClassification", {"type_vocab_size": 1} | LABELS),
    "mpnet": ("MPNetForMaskedLM", {}),
    "modernbert": ("ModernBertForMaskedLM", LOCAL),
    "modernbert-cls": ("ModernBertForSequenceClassification", LOCAL | LABELS),
    "modernbert-mean": (
        "ModernBertForSequenceClassification",
        LOCAL | LABELS | BIASES | {"classifier_pooling": "mean"},
    ),
    "nomic": ("NomicBertModel", {}),
}
# The fields of nomic-embed-text-v1.5 that affect its output, at SHAPE's sizes.
NOMIC = {
    "architectures": ["NomicBertModel"], "model_type": "nomic_bert", "vocab_size": 331, "n_embd": 54, "n_inner": 77,
    "n_layer": 2, "n_head": 3, "n_positions": 8192, "max_trained_positions": 2048, "layer_norm_epsilon": 1e-12,
    "activation_function": "swiglu", "causal": False, "prenorm": False, "qkv_proj_bias": False, "mlp_fc1_bias": False,
    "mlp_fc2_bias": False, "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None, "rotary_scaling_factor": None, "type_vocab_size": 2,
}  # fmt: skip
# The longest input fills RoBERTa's positions, and spans two of the CPU's blocks of keys.
INPUTS = [(np.random.default_rng(size).integers(3, 331, size).tolist(), []) for size in (17, 1, 300, 5)]


def write(folder, case, seed=0):
    """Saves a random model under its published tensor names, and returns it."""
    name, fields = CASES[case]
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**SHAPE | fields)).eval()
    for values in model.parameters():
        random = torch.randn_like(values)
        is_table = values.ndim == 2 and values.shape[0] in (1, 2, 32, 302, 331)
        values.data = (1 + random / 4 if values.ndim == 1 else random if is_table else random / 6).half().float()
    for name, values in model.named_parameters():
        if name.endswith(".bias"):
            values.data -= 1
    model.save_pretrained(folder)
    if "id2label" not in fields:
        write_modules(folder, {"pooling_mode": "mean"})
    return model


def expected_vectors(model, inputs=INPUTS):
    with torch.inference_mode():
        if model.config.num_labels == len(LABELS["id2label"]):
            return [model(torch.tensor([ids])).logits[0].numpy() for ids, _ in inputs]
        return [model.base_model(torch.tensor([ids]))[0][0].mean(0).numpy() for ids, _ in inputs]


@pytest.mark.parametrize("case", CASES)
def test_vectors_match_transformers_and_do_not_depend_on_the_batch(tmp_path, case, caplog):
    expected = expected_vectors(write(tmp_path, case))
    for backend in ["reference", *instruction_sets()]:
        together = embed(load(tmp_path, backend), INPUTS)
        np.testing.assert_allclose(together, expected, atol=0.004, err_msg=backend)
        if backend != "reference":
            alone = load(tmp_path, backend, threads=1)
            np.testing.assert_array_equal([embed(alone, [one], at)[0] for at, one in enumerate(INPUTS)], together)
    assert "no use" not in caplog.text


def test_modernbert_reads_the_older_config_fields(tmp_path):
    write(tmp_path / "new", "modernbert")
    config = {"architectures": ["ModernBertForMaskedLM"], "position_embedding_type": "absolute"} | SHAPE | LOCAL
    write_checkpoint(tmp_path / "old", config, load_file(tmp_path / "new" / "model.safetensors"))
    write_modules(tmp_path / "old", {"pooling_mode": "mean"})
    old, new = (embed(load(tmp_path / each, instruction_sets()[0]), INPUTS) for each in ("old", "new"))
    np.testing.assert_array_equal(old, new)


def test_nomic_reads_its_published_config_and_both_sets_of_tensor_names(tmp_path):
    model = write(tmp_path / "published", "nomic")
    assert "encoder.layers.0.attn.Wqkv.weight" in load_file(tmp_path / "published" / "model.safetensors")
    (tmp_path / "published" / "config.json").write_text(json.dumps(NOMIC))
    model.save_pretrained(tmp_path / "in-memory", save_original_format=False)
    write_modules(tmp_path / "in-memory", {"pooling_mode": "mean"})
    for folder in "published", "in-memory":
        found = embed(load(tmp_path / folder, instruction_sets()[0]), INPUTS)
        np.testing.assert_allclose(found, expected_vectors(model), atol=0.004)
    assert read_config(tmp_path / "published", {}).embedding.max_tokens == 2048


@pytest.mark.parametrize("case", ["xlm-roberta", "mpnet", "modernbert", "nomic"])
def test_an_adapter_agrees_with_peft(tmp_path, case):
    model, inputs = write(tmp_path / "base", case).base_model, INPUTS[:1]
    runner = load(tmp_path / "base", instruction_sets()[0], enable_lora=True)
    adapted = write_with_peft(tmp_path / "adapter", model, target_modules="all-linear").eval()
    with torch.inference_mode():
        expected = adapted(torch.tensor([inputs[0][0]]))[0][0].mean(0).numpy()
    set_slot(runner, 1, tmp_path / "adapter")
    np.testing.assert_allclose(embed(Adapted(runner, 1), inputs)[0], expected, atol=0.01)
    assert np.abs(embed(runner, inputs, 1)[0] - expected).max() > 0.1


def test_an_update_reaches_the_position_embeddings_and_the_relative_bias(tmp_path):
    write(tmp_path / "old", "mpnet")
    expected = expected_vectors(write(tmp_path / "new", "mpnet", seed=1))[0]
    with Engine(model_path=tmp_path / "old", skip_tokenizer_init=True) as engine:
        assert engine.update_weights_from_disk(str(tmp_path / "new"))[0]
        np.testing.assert_allclose(engine.encode(input_ids=INPUTS[0][0])["embedding"], expected, atol=0.004)
        assert engine.get_server_info()["context_length"] == 300


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (NOMIC | {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        (NOMIC | {"causal": True}, "causal"),
        (NOMIC | {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        (SHAPE | {"architectures": ["RobertaModel"], "pad_token_id": 301}, "pad_token_id"),
        (
            SHAPE | {"architectures": ["XLMRobertaModel"], "position_embedding_type": "rotary"},
            "position_embedding_type",
        ),
        (SHAPE | {"architectures": ["MPNetModel"], "relative_attention_num_buckets": 64}, "num_buckets"),
        (SHAPE | {"architectures": ["ModernBertModel"], "rope_scaling": {"rope_type": "yarn"}}, "rope_parameters"),
    ],
)
def test_an_unimplemented_option_is_refused(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LaunchError, match=named):
        read_config(tmp_path, {})
