"""A file of each family that llama.cpp wrote, against llama-server's recorded answer. See `families.py`."""

import itertools

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.quantized import Quantized, dequantize
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import read_header
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.loading.gguf.lazy_tensors import reorder_column_heads
from headrace.models.loading.gguf.registry import GGUF_FAMILIES, open_family
from tests.models.gguf.families import (
    FOLDER,
    SAMPLE_WIDTH,
    assert_same_tensors,
    error_against,
    recorded_answers,
    sample,
    write_original,
)
from tests.runner.distributed.rig import run_logprobs, tensor_parallel
from tests.support.plans import FLOAT32_SET, load

ANSWERS = recorded_answers()


def test_the_samples_hold_every_architecture():
    found = {read_header(path).fields.get("general.architecture") for path in FOLDER.parent.rglob("*.gguf")}
    # The llama.cpp that wrote the samples predates DeepSeek-V3.2.
    assert GGUF_FAMILIES.keys() - found == {"deepseek32"}


@pytest.mark.parametrize("family", ANSWERS)
def test_answers_are_those_of_llama_server(family):
    assert error_against(ANSWERS[family], sample(family)) < 0.004
    assert error_against(ANSWERS[family], sample(family), FLOAT32_SET) < 0.1  # with rounded activations


# An XLM-RoBERTa comes back as a BERT, with other names and fewer positions.
@pytest.mark.parametrize("family", [family for family in ANSWERS if family != "xlm_roberta_reranker"])
def test_tensors_have_the_originals_names_and_about_their_values(tmp_path, family):
    assert_same_tensors(sample(family), write_original(tmp_path, family, SAMPLE_WIDTH), tolerance=0.15)


@pytest.mark.parametrize("family", ANSWERS)
def test_quantized_tensors_keep_their_codes(family):
    originals = open_family(read_header(sample(family))).tensors
    expanded = {
        name for name, tensor in originals.items() if tensor.source.bits_per_weight and not tensor.bits_per_weight
    }
    assert all("kv_b_proj" in name for name in expanded)
    tensors = open_checkpoint(ModelArgs(model_path=str(sample(family)))).open_tensors()
    for name, shape in tensors.shapes().items():
        if name.endswith("_proj.weight") or "in_proj_" in name:
            assert isinstance(tensors.read(name, shape), Quantized) or shape[1] % 32 or "indexer.weights" in name, name


def fused(family, name, *parts, axis=0):
    """Returns the edits that join tensors in each layer that has them all, as newer converters do or can."""
    tensors, edits = {each.name: each for each in gguf.GGUFReader(sample(family)).tensors}, {}
    for layer in range(6):
        found = [tensors.get(f"blk.{layer}.{part}") for part in parts]
        if all(each is not None for each in found):
            data = np.concatenate([each.data for each in found], axis)
            edits |= dict.fromkeys(each.name for each in found) | {f"blk.{layer}.{name}": (data, found[0].tensor_type)}
    assert edits
    return edits


QKV = "attn_qkv.weight", "attn_q.weight", "attn_k.weight", "attn_v.weight"


@pytest.mark.parametrize(
    ("family", "names", "axis"),
    [
        ("mistral", QKV, 0),
        ("gemma4", QKV, 0),
        ("qwen3_5", QKV, 0),
        ("qwen3_5", ("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight"), 0),
        ("qwen3_5", ("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight"), 0),
        ("qwen3_moe", ("ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight"), 1),
    ],
)
def test_fused_tensors_give_the_same_model(edited, family, names, axis):
    assert_same_tensors(edited(tensors=fused(family, *names, axis=axis), name=sample(family)), sample(family), 0)


def test_value_heads_that_split_a_block_keep_their_codes_and_permute_the_input():
    tensor = open_family(read_header(sample("qwen3_5"))).tensors["model.layers.0.linear_attn.out_proj.weight"]
    assert tensor.read().order
    whole_blocks = reorder_column_heads(tensor.source, np.array([1, 0]), 32).read()
    assert not whole_blocks.order
    assert np.array_equal(dequantize(whole_blocks), np.roll(tensor.source.read_floats(), 32, axis=1))


def config_of(path):
    return open_checkpoint(ModelArgs(model_path=str(path))).config.architecture


def test_an_older_deepseek_file_has_kv_b_proj_whole(edited):
    family = open_family(read_header(sample("deepseek_v3")))
    fields = {"key_length": 40, "value_length": 16, "key_length_mla": None, "value_length_mla": None}
    tensors = {}
    for layer in range(2):
        whole = family.tensors[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].read()
        tensors |= {
            f"blk.{layer}.attn_{part}_b.weight": data for part, data in (("k", None), ("v", None), ("kv", whole))
        }
    path = edited(
        {f"deepseek2.attention.{key}": value for key, value in fields.items()}, tensors, sample("deepseek_v3")
    )
    assert config_of(path) == config_of(sample("deepseek_v3"))
    assert_same_tensors(path, sample("deepseek_v3"), 0)


def test_what_files_leave_out_follows_the_original_model(edited):
    assert config_of(sample("gpt_oss")).rope_scaling["truncate"] is False
    layer = {each.name: (each.data, each.tensor_type) for each in gguf.GGUFReader(sample("gemma2")).tensors}
    deep = {
        name.replace("blk.0.", f"blk.{index}."): data
        for index in range(2, 46)
        for name, data in layer.items()
        if "blk.0." in name
    }
    gemma_27b = edited({"gemma2.block_count": 46}, deep, sample("gemma2"))
    assert [config_of(path).query_pre_attn_scalar for path in (sample("gemma2"), gemma_27b)] == [16, 8]


@pytest.mark.parametrize(
    ("family", "fields", "tensors", "named"),
    [
        ("deepseek_v3", {"deepseek2.expert_gating_func": None}, {}, "expert_gating_func left unset .* V2's softmax"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, {}, "expert_gating_func = 1"),
        ("deepseek_v3", {}, {"blk.0.attn_v_b.weight": None}, "no tensor blk.0.attn_v_b.weight"),
        ("mixtral", {"llama.expert_count": 2**30}, {}, r"_exps.weight has shape \[4, 32, 32\]"),
        ("qwen3_5", {"qwen35.ssm.time_step_rank": 2**30}, {}, "ssm.inner_size = 64"),
        ("qwen3_5", {"qwen35.ssm.group_count": 3}, {}, "a divisor of ssm.time_step_rank"),
        ("qwen3_5", {"qwen35.ssm.state_size": 2**30}, {}, "but the metadata implies"),
        ("olmo2", {"olmo2.attention.sliding_window": 16}, {}, "sliding_window = 16"),
        ("lfm2", {"lfm2.attention.head_count_kv": [0, 2]}, {}, r"head_count_kv = \[0, 2\]"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(8, 2, np.float32)}, "does not describe proportional RoPE"),
        ("xlm_roberta_reranker", {}, {"cls.weight": None}, "whose pooler the converter dropped"),
        ("gemma2", {}, {"output_norm.bias": np.ones(32, np.float32)}, "tensor output_norm.bias in a gemma2 model"),
    ],
)
def test_a_variant_that_would_be_wrong_is_refused_from_the_header(edited, family, fields, tensors, named):
    with pytest.raises(LaunchError, match=named):
        config_of(edited(fields, tensors, sample(family)))


@pytest.mark.parametrize("family", ANSWERS)
def test_any_value_of_any_key_opens_or_is_refused_in_one_line(family):
    header = read_header(sample(family))
    prefix = header.fields["general.architecture"] + "."
    for key, value in itertools.product(header.under(prefix), (None, 0, -1, 3, 2**40, 0.5, "text", [], [1, 2])):
        fields = {name: each for name, each in (header.fields | {prefix + key: value}).items() if each is not None}
        try:
            open_family(replace(header, fields=fields))
        except LaunchError as error:
            assert "\n" not in str(error)


def test_two_ranks_share_a_hybrid_with_stacked_experts():
    path, flags = sample("qwen3_5_moe"), {"dtype": "float32", "max_running_requests": 4}
    one_rank, _ = load(path, skip_tokenizer_init=True, **flags)
    with tensor_parallel(path, 2, ReferenceBackend, **flags) as ranks:
        np.testing.assert_allclose(run_logprobs(ranks.model), run_logprobs(one_rank), atol=0.01)
