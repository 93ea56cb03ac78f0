"""A tiny random checkpoint of each family that GGUF files can hold, in sizes that llama.cpp can quantize and run.

`python -m tests.models.gguf.families [FAMILY...]` writes the files in `written/families` again, with llama-server's
answer for each. tests/llama_cpp/programs.py says what that needs.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import Struct

from headrace.backends.dtypes import widen
from headrace.backends.quantized import dequantize
from headrace.config.model_args import ModelArgs
from headrace.models.loading.checkpoint import open_checkpoint
from tests.support.checkpoints import FAMILIES, LONGROPE_PHI, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.embedders import TINY_BERT, embed, write_modules, write_tiny_bert
from tests.support.hybrids import HYBRIDS, hybrid_weights
from tests.support.plans import generate, load

FOLDER = Path(__file__).parent / "written" / "families"
SAMPLE_WIDTH = 32
VOCAB_SIZE = 48
# The prompt is longer than each sliding window, and than the original context of each scaled RoPE.
PROMPT = np.random.default_rng(0).integers(3, VOCAB_SIZE, 70).tolist()


def _write_decoder(folder, config):
    return write_checkpoint(folder, config, random_weights(config))


def _write_hybrid(folder, config):
    return write_checkpoint(folder, config, hybrid_weights(config))


def _write_with_mtp(folder, config):
    """Adds a multi-token prediction layer, as the published Qwen3.5 checkpoints have."""
    weights, hidden = hybrid_weights(config), config["hidden_size"]
    mtp = {name.replace("model.layers.1", "mtp.layers.0"): weights[name] for name in weights if ".layers.1." in name}
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    mtp |= {f"mtp.{norm}.weight": np.ones(hidden, np.float32) for norm in norms}
    mtp["mtp.fc.weight"] = np.ones((hidden, 2 * hidden), np.float32)
    return write_checkpoint(folder, config | {"mtp_num_hidden_layers": 1}, weights | mtp)


def _write_as_text_model(architecture, model_type, folder, config):
    pairs = config["head_dim"] // 2
    sections = [len(range(axis, pairs, 3)) for axis in range(3)]
    text = config | {"architectures": None, "model_type": f"{model_type}_text"}
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": sections}
    whole = {"architectures": [architecture], "model_type": model_type, "tie_word_embeddings": False}
    return write_checkpoint(folder, whole | {"text_config": text}, random_weights(config))


def _write_bert(folder, config):
    return write_modules(write_tiny_bert(folder, **config), {"pooling_mode_cls_token": True})


def _write_gemma4(form, folder, config):
    from tests.support.gemma import write_text

    return write_text(folder, form, **config)


def _write_encoder(shapes, folder, config):
    """`shapes` gives the shape of each module's weight, and whether it has a bias."""
    rng, weights = np.random.default_rng(0), {}
    for module, (shape, biased) in shapes(config.get("hidden_size") or config["n_embd"]).items():
        values = rng.standard_normal(shape, np.float32)
        weights[f"{module}.weight"] = 1 + values / 4 if len(shape) == 1 else values * 1.5 / shape[1] ** 0.5
        weights |= {f"{module}.bias": rng.standard_normal(shape[0], np.float32) / 2} if biased else {}
    write_checkpoint(folder, config, weights)
    return folder if "id2label" in config else write_modules(folder, {"pooling_mode_mean_tokens": True})


def _nomic_shapes(width):
    layer = {"attn.Wqkv": ((3 * width, width), False)} | dict.fromkeys(("norm1", "norm2"), ((width,), True))
    layer |= dict.fromkeys(("attn.out_proj", "mlp.fc11", "mlp.fc12", "mlp.fc2"), ((width, width), False))
    tables = {"word": VOCAB_SIZE, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings": ((rows, width), False) for name, rows in tables.items()}
    return shapes | {"emb_ln": ((width,), True)} | {f"encoder.layers.0.{name}": each for name, each in layer.items()}


def _modernbert_shapes(width, head=False):
    layer = {"attn.Wqkv": (3 * width, width), "attn.Wo": (width, width), "attn_norm": (width,), "mlp_norm": (width,)}
    layer |= {"mlp.Wi": (2 * width, width), "mlp.Wo": (width, width)}
    shapes = {"embeddings.tok_embeddings": (VOCAB_SIZE, width), "embeddings.norm": (width,), "final_norm": (width,)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    del shapes["layers.0.attn_norm"]
    shapes |= {"head.dense": (width, width), "head.norm": (width,), "classifier": (1, width)} if head else {}
    return {name: (shape, name == "classifier") for name, shape in shapes.items()}


def _xlm_roberta_shapes(width):
    tables = {"word": VOCAB_SIZE, "position": 256, "token_type": 1}
    shapes = {f"roberta.embeddings.{name}_embeddings": ((rows, width), False) for name, rows in tables.items()}
    dense = [f"attention.self.{name}" for name in ("query", "key", "value")]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
    layer = dict.fromkeys(dense, (width, width))
    layer |= dict.fromkeys(("attention.output.LayerNorm", "output.LayerNorm"), (width,))
    biased = {f"roberta.encoder.layer.0.{name}": shape for name, shape in layer.items()}
    biased |= {"roberta.embeddings.LayerNorm": (width,)}
    biased |= {"classifier.dense": (width, width), "classifier.out_proj": (1, width)}
    return shapes | {name: (shape, True) for name, shape in biased.items()}


class Case(Struct, frozen=True):
    config: dict
    sizes: Callable[[int], dict] = lambda width: {}  # the fields that depend on the width, beyond those of `_sizes`
    write: Callable = _write_decoder
    flags: tuple[str, ...] = ()

    @property
    def converter_flags(self):
        return "--outtype", "f32", "--model-name", "tiny", *self.flags


def _sizes(width):
    """Every matrix's inputs fill whole blocks."""
    widths = "hidden_size", "intermediate_size", "moe_intermediate_size", "moe_latent_size", "shared_intermediate_size"
    widths += "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 256, "head_dim": width // 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    return sizes | dict.fromkeys(widths, width) | dict.fromkeys(("num_experts", "num_local_experts"), 4)


def _family(name, **changes):
    return TINY_LLAMA | FAMILIES[name] | changes


def _gemma_sizes(width):
    return {"head_dim": width // 2, "query_pre_attn_scalar": width // 2}


def _longrope_sizes(width):
    factors = {name: np.linspace(1, last, 3 * width // 32).tolist() for name, last in (("short", 3), ("long", 30))}
    rope = {"type": "longrope", "short_factor": factors["short"], "long_factor": factors["long"]}
    # llama.cpp chooses the factors by its context size, not by the sequence's length. Here both give the short ones.
    return {"rope_scaling": rope, "original_max_position_embeddings": 256, "max_position_embeddings": 1024}


def _deepseek_sizes(width):
    mla = {"q_lora_rank": width, "kv_lora_rank": width, "qk_nope_head_dim": 32, "v_head_dim": 16}
    experts = {
        "n_routed_experts": 6,
        "n_group": 3,
        "norm_topk_prob": True,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 0,
    }
    return mla | experts | {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "head_dim": 8}


def _delta_net_sizes(width):
    return {"linear_num_key_heads": 2, "linear_num_value_heads": 4} | dict.fromkeys(
        ("linear_key_head_dim", "linear_value_head_dim"), width // 2
    )


def _qwen35_sizes(width):
    sections = [len(range(axis, width // 16, 3)) for axis in range(3)]
    rope = HYBRIDS["qwen3_5"]["rope_parameters"] | {"mrope_section": sections}
    return _delta_net_sizes(width) | {"rope_parameters": rope, "partial_rotary_factor": 0.5}


def _nemotron_sizes(width):
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": width // 2, "n_groups": 2, "ssm_state_size": 16}
    return mamba | {"num_hidden_layers": 5, "norm_eps": 1e-4, "head_dim": width // 2}


def _granite_sizes(width):
    return {"mamba_n_heads": 4, "mamba_d_head": width // 2, "mamba_d_state": 16}


def _hybrid(name, sizes=lambda width: {}, *flags, **changes):
    return Case(HYBRIDS[name] | changes, sizes, _write_with_mtp if "qwen" in name else _write_hybrid, flags)


def _gemma4(form, **changes):
    def sizes(width):
        heads = {"global_head_dim": width // 2, "num_global_key_value_heads": 1 if form == "experts" else None}
        if form == "experts":
            return _sizes(width) | heads | {"num_kv_shared_layers": 0}
        return (
            _sizes(width) | heads | {"hidden_size_per_layer_input": 32, "num_experts": None, "num_local_experts": None}
        )

    return Case(changes, sizes, partial(_write_gemma4, form))


def _encoder(shapes, config, sizes=lambda width: {}):
    return Case(config, sizes, partial(_write_encoder, shapes))


def _text_model(config, architecture, model_type):
    return Case(config | {"num_hidden_layers": 1}, write=partial(_write_as_text_model, architecture, model_type))


_GRANITE = {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "num_local_experts": None,
    "num_experts_per_tok": None,
}
_GLM = {"architectures": ["GlmForCausalLM"], "model_type": "glm", "seq_length": 256}
_YARN = {"original_max_position_embeddings": 64}
_SLIDING, _FULL = "sliding_attention", "full_attention"
# With this base, YaRN's ramp ends on a whole pair. llama.cpp ignores `truncate`, which then has no effect.
_GPT_OSS_THETA = 10765.0
_BERT = TINY_BERT | {"layer_norm_eps": 1e-12}
_RERANKER = {"id2label": {"0": "LABEL_0"}}
_MODERNBERT = TINY_BERT | {
    "architectures": ["ModernBertModel"], "model_type": "modernbert", "local_attention": 14, "layer_norm_eps": 1e-5,
    "global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 70.0, "pad_token_id": 0,
}  # fmt: skip
_XLM_ROBERTA = _BERT | _RERANKER | {
    "architectures": ["XLMRobertaForSequenceClassification"], "model_type": "xlm-roberta", "type_vocab_size": 1,
    "pad_token_id": 1, "num_hidden_layers": 1,
}  # fmt: skip
_NOMIC = {
    "architectures": ["NomicBertModel"], "model_type": "nomic_bert", "vocab_size": VOCAB_SIZE, "n_layer": 1,
    "n_head": 4, "n_positions": 8192, "layer_norm_epsilon": 1e-12, "activation_function": "swiglu", "causal": False,
    "prenorm": False, "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None, "type_vocab_size": 2,
    "num_experts": 0,
}  # fmt: skip

# llama.cpp has no sliding window for Mistral or Phi-3, and assumes Gemma's attention scale and pattern of windows.
CASES = {
    "mistral": Case(_family("mistral", sliding_window=None)),
    "mixtral": Case(_family("mixtral")),
    "qwen3_moe": Case(_family("qwen3_moe", num_hidden_layers=1), lambda width: {"head_dim": width // 2}),
    "qwen2_5_vl": _text_model(TINY_LLAMA | {"model_type": "qwen2"}, "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl"),
    "qwen3_vl": _text_model(TINY_LLAMA | {"model_type": "qwen3"}, "Qwen3VLForConditionalGeneration", "qwen3_vl"),
    "qwen3_vl_moe": _text_model(_family("qwen3_moe"), "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"),
    "qwen3_next": _hybrid("qwen3_next", _delta_net_sizes, mlp_only_layers=[], num_hidden_layers=2),
    "qwen3_5": _hybrid("qwen3_5", _qwen35_sizes),
    "qwen3_5_moe": _hybrid("qwen3_5_moe", _qwen35_sizes, "--fuse-gate-up-exps", num_hidden_layers=2),
    "lfm2": _hybrid(
        "lfm2",
        lambda width: {"block_ff_dim": width * 3 // 2, "block_multiple_of": 32},
        layer_types=["conv", "full_attention", "conv"],
    ),
    "lfm2_moe": _hybrid("lfm2_moe", routed_scaling_factor=1.0),
    "nemotron_h": _hybrid("nemotron_h", _nemotron_sizes),
    "nemotron_h_moe": _hybrid(
        "nemotron_h_moe", _nemotron_sizes, n_routed_experts=4, n_shared_experts=1, n_group=1, norm_topk_prob=True
    ),
    "granite_hybrid": _hybrid("granite_hybrid", _granite_sizes),
    "granite_hybrid_moe": _hybrid("granite_hybrid_moe", _granite_sizes),
    "granite_4": _hybrid(
        "granite_hybrid", _granite_sizes, layer_types=["attention"] * 3, position_embedding_type="rope"
    ),
    "gemma2": Case(_family("gemma2", num_hidden_layers=2, rope_theta=10000.0), _gemma_sizes),
    "gemma3": Case(_family("gemma3", num_hidden_layers=6, sliding_window_pattern=6), _gemma_sizes),
    "gemma4": _gemma4("embeddings", layer_types=[_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]),
    "gemma4_moe": _gemma4("experts"),
    "phi3": Case(TINY_LLAMA | LONGROPE_PHI, _longrope_sizes),
    "smollm3": Case(_family("smollm3", num_hidden_layers=4, no_rope_layers=[1, 1, 1, 0], layer_types=None)),
    "olmo2": Case(_family("olmo2")),
    "granite": Case(_family("granitemoe", **_GRANITE)),
    "granitemoe": Case(_family("granitemoe")),
    "glm": Case(_family("glm4", **_GLM)),
    "glm4": Case(_family("glm4")),
    "glm4_moe": Case(_family("glm4_moe", norm_topk_prob=True, num_nextn_predict_layers=0)),
    "ministral3": Case(_family("ministral3", rope_parameters=FAMILIES["ministral3"]["rope_parameters"] | _YARN)),
    "gpt_oss": Case(_family("gpt_oss", rope_theta=_GPT_OSS_THETA)),
    "deepseek_v3": Case(_family("deepseek_v3"), _deepseek_sizes),
    "deepseek_v32": Case(_family("deepseek_v32", index_head_dim=32, index_n_heads=16), _deepseek_sizes),
    "bert": Case(_BERT, write=_write_bert),
    "xlm_roberta_reranker": _encoder(_xlm_roberta_shapes, _XLM_ROBERTA),
    "nomic_bert": _encoder(_nomic_shapes, _NOMIC, lambda width: {"n_embd": width, "n_inner": width}),
    "modernbert": _encoder(_modernbert_shapes, _MODERNBERT),
    "modernbert_reranker": _encoder(
        partial(_modernbert_shapes, head=True),
        _MODERNBERT
        | _RERANKER
        | {"architectures": ["ModernBertForSequenceClassification"], "classifier_pooling": "mean"},
    ),
}


def write_original(folder, family, width):
    case = CASES[family]
    sizes = {name: size for name, size in _sizes(width).items() if case.config.get(name)}
    folder = case.write(folder, case.config | sizes | case.sizes(width))
    # The converter reads the number of Gemma's tokens, and the type of Nomic's tokenizer, from this file.
    stub = {"model": {"type": "WordPiece", "vocab": [0] * VOCAB_SIZE}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(stub))
    return folder


def sample(family):
    return FOLDER / f"{family}.gguf"


def recorded_answers():
    path = FOLDER / "answers.json"
    return json.loads(path.read_text()) if path.exists() else {}


def own_answer(path, tokens, backend="reference"):
    """Returns Headrace's logprobs for `tokens` after the prompt, or an embedding model's vector for the prompt."""
    runner, info = load(path, backend, dtype="float32", skip_tokenizer_init=True, language_model_only=True)
    if info.model.embedding:
        return embed(runner, [(PROMPT, [0] * len(PROMPT))])[0]
    scored, _ = generate(runner, PROMPT + tokens, 1)
    return np.array([each.logprob for each in scored[len(PROMPT) - 1 :]])


def error_against(answer, path, backend="reference", average=np.mean):
    """Returns Headrace's error against an answer of llama-server."""
    return average(np.abs(own_answer(path, answer.get("tokens"), backend) - answer["values"]))


def assert_same_tensors(path, original, tolerance):
    """Compares each tensor with the one that the original checkpoint gives. `tolerance` is relative to its norm."""
    args = (ModelArgs(model_path=str(each), language_model_only=True) for each in (path, original))
    ours, theirs = (open_checkpoint(each).open_tensors() for each in args)
    shapes = {name: shape for name, shape in theirs.shapes().items() if not name.startswith("pooler.")}
    assert ours.shapes() == shapes
    for name, shape in shapes.items():
        values, expected = (widen(dequantize(each.read(name, shape))) for each in (ours, theirs))
        assert np.linalg.norm(values - expected) <= tolerance * np.linalg.norm(expected), name


def _record(families, scratch):
    from tests.llama_cpp.programs import ask, convert, quantize

    originals = {name: write_original(scratch / name, name, SAMPLE_WIDTH) for name in families}
    print(convert({scratch / f"{name}.gguf": (originals[name], *CASES[name].converter_flags) for name in families}))
    answers = recorded_answers()
    FOLDER.mkdir(exist_ok=True)
    for name in families:
        quantized = quantize(scratch / f"{name}.gguf", "Q4_0", "--pure")
        # The answers come from a copy in F32, so that no activation is rounded.
        answers[name] = ask(quantize(quantized, "F32"), PROMPT)
        sample(name).write_bytes(quantized.read_bytes())
        lines = (f"{json.dumps(each)}: {json.dumps(answers[each])}" for each in CASES if each in answers)
        (FOLDER / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _record(sys.argv[1:] or list(recorded_answers()), Path(temporary))
