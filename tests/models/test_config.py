import json

import pytest

from headrace.core.errors import LaunchError
from headrace.models.config import read_config
from tests.support.checkpoints import FAMILIES, TINY_LLAMA

QWEN2 = {"architectures": ["Qwen2ForCausalLM"]}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1] * 11,
    "long_factor": [2] * 11,
    "original_max_position_embeddings": 9,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def read(folder, config, **overrides):
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(folder, overrides)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*supported: LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"architectures": None, "model_type": None}, "neither architectures nor model_type"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method 'bitsandbytes'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1.0]}}, "long_factor has 1 values"),
        ({"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [3, 4, 4]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": YARN}}, "rope parameters by layer type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 64}, "sliding_window"),
        (FAMILIES["mistral"] | {"sliding_window": 0}, "sliding_window"),
        (FAMILIES["mistral"] | {"layer_types": ["sliding_attention"]}, "layer_types has 1 entries"),
        (FAMILIES["mistral"] | {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        (FAMILIES["mixtral"] | {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        (FAMILIES["qwen3_moe"] | {"num_experts_per_tok": 8}, "num_experts_per_tok"),
        (FAMILIES["gemma2"] | {"hidden_activation": "gelu"}, "hidden_activation"),
        (FAMILIES["gemma2"] | {"attention_bias": True}, "attention_bias"),
        (FAMILIES["gemma3"] | {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (FAMILIES["gemma3"] | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (FAMILIES["phi3"] | {"partial_rotary_factor": 0.01}, "partial_rotary_factor"),
        (FAMILIES["smollm3"] | {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        (FAMILIES["olmo2"] | {"sliding_window": 8}, "sliding_window"),
        (FAMILIES["granitemoe"] | {"logits_scaling": 0}, "logits_scaling"),
        (FAMILIES["glm4_moe"] | {"n_group": 2}, "n_group"),
        (FAMILIES["ministral3"] | {"rope_parameters": None}, "llama_4_scaling_beta"),
        (
            {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": {"model_type": "mistral4"}},
            "mistral4",
        ),
        (FAMILIES["gpt_oss"] | {"swiglu_limit": 5}, "swiglu_limit"),
        (FAMILIES["deepseek_v3"] | {"scoring_func": "softmax"}, "scoring_func"),
        (FAMILIES["deepseek_v3"] | {"topk_method": "greedy"}, "topk_method"),
        (FAMILIES["deepseek_v3"] | {"n_group": 5}, "n_group"),
        (FAMILIES["deepseek_v3"] | {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        (FAMILIES["deepseek_v32"] | {"q_lora_rank": None}, "q_lora_rank"),
        (FAMILIES["deepseek_v32"] | {"index_head_dim": 4}, "index_head_dim"),
        (FAMILIES["deepseek_v32"] | {"layer_types": ["indexed_attention", "full_attention"]}, "layer_types"),
        (FAMILIES["deepseek_v32"] | {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        (FAMILIES["deepseek_v32"] | {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        (FAMILIES["deepseek_v32"] | {"index_topk_freq": 4}, "index_topk_freq"),
        (FAMILIES["deepseek_v32"] | {"index_topk_pattern": "FS"}, "index_topk_pattern"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        (QWEN2 | {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 21}, "head_dim"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_refusal_names_its_cause_in_one_line(tmp_path, config, change, named):
    with pytest.raises(LaunchError, match=named) as refusal:
        read(tmp_path, config | change)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "change",
    [
        {"architectures": None},
        {"quantization_config": None, "rope_scaling": None, "partial_rotary_factor": 1.0, "rope_interleaved": False},
        {"sliding_window": 256},
        FAMILIES["mistral"] | {"sliding_window": None},
        FAMILIES["mistral"] | {"sliding_window": 256},
        {"auto_map": {"AutoModelForCausalLM": "never_run.Model"}},
        QWEN2 | {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2},
    ],
)
def test_an_option_without_effect_is_accepted(tmp_path, config, change):
    plain, changed = read(tmp_path, config).architecture, read(tmp_path, config | change).architecture
    assert (changed.kv, changed.rope) == (plain.kv, plain.rope)


def test_dual_chunk_attention_limits_the_context_to_one_chunk(tmp_path, config):
    with pytest.raises(LaunchError, match=r"dual_chunk_attention_config.*--context-length 64"):
        read(tmp_path, config | QWEN2 | {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}})
    read_config(tmp_path, {}, context=64)


@pytest.mark.parametrize("content", [b"", b'{"vocab_size": 3', b"[]", b"\xff\x00\x01", b"[" * 100_000], ids=range(5))
@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_a_malformed_file_is_named(tmp_path, config, file, content):
    read(tmp_path, config)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(LaunchError, match=f"/{file}"):
        read_config(tmp_path, {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, config, encoding):
    clean = read(tmp_path, config)
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    assert read_config(tmp_path, {}) == clean


@pytest.mark.parametrize("override", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "saved",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    ],
)
def test_an_override_wins_under_either_rope_field(tmp_path, config, saved, override):
    assert read(tmp_path, config | saved).architecture.rope.context_length == 512
    includes_factor = read(tmp_path, config | saved, **{override: YARN}).architecture.rope
    assert (includes_factor.context_length, includes_factor.rope_theta) == (1024, 500.0)
    assert read(tmp_path, config | saved, **{override: None}).architecture.rope.context_length == 256
    assert read(tmp_path, config | saved, rope_theta=7.0).architecture.rope.rope_theta == 7.0


def test_both_files_give_special_tokens_and_one_gives_defaults(tmp_path, config):
    generation = {"eos_token_id": [7, 2, 331], "pad_token_id": 9, "temperature": 0.6, "top_k": 20, "top_p": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    info = read(tmp_path, config | {"eos_token_id": 5, "pad_token_id": None}).info("bfloat16", 0)
    assert (info.eos_token_ids, info.bos_token_id, info.pad_token_id) == ((2, 5, 7), 1, 9)
    assert info.sampling_defaults == {"temperature": 0.6, "top_k": 20}


def test_a_misspelt_override_gets_a_warning(tmp_path, caplog):
    read(tmp_path, TINY_LLAMA, rope_parameters=YARN, text_config={"mlp_bias": True}, torch_dtype="half", eos_token_id=3)
    assert not caplog.messages
    assert read(tmp_path, TINY_LLAMA, rope_scalling=YARN) == read(tmp_path, TINY_LLAMA)
    assert caplog.messages == ["--json-model-override-args: 'rope_scalling' has no effect on a llama model"]
