"""The original GLM-4 layout, against the same weights in transformers' layout."""

import numpy as np

from tests.models.conftest import ODD_SHAPE
from tests.support.adapters import Adapted, adapter_weights, set_slot, write_adapter
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import FLOAT32_SET, generate, load

GLM = TINY_LLAMA | ODD_SHAPE | FAMILIES["glm4"]
GLM |= {"architectures": ["GlmForCausalLM"], "model_type": "glm", "rope_theta": 5e4, "torch_dtype": "float32"}
CHATGLM = {
    "architectures": ["ChatGLMModel"], "model_type": "chatglm", "hidden_size": 54, "ffn_hidden_size": 77,
    "kv_channels": 22, "num_attention_heads": 6, "multi_query_attention": True, "multi_query_group_num": 2,
    "num_layers": 2, "padded_vocab_size": 331, "seq_length": 256, "layernorm_epsilon": 1e-5, "add_qkv_bias": True,
    "add_bias_linear": False, "rope_ratio": 5, "original_rope": True, "rmsnorm": True, "eos_token_id": [2],
}  # fmt: skip
NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings", "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm", "lm_head": "transformer.output_layer",
    "self_attn": "self_attention", "o_proj": "dense", "gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h",
    "q_proj": "query_key_value",
}  # fmt: skip
TARGETS = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]


def original_layout(weights):
    found = {"transformer.rotary_pos_emb.inv_freq": np.ones(6, np.float32)}
    for name in (name for name in weights if "k_proj" not in name and "v_proj" not in name):
        parts = [name.replace("q_proj", f"{part}_proj") for part in "qkv"] if "q_proj" in name else [name]
        original = name
        for ours, theirs in NAMES.items():
            original = original.replace(ours, theirs)
        found[original] = np.concatenate([weights[part] for part in parts])
    return found


def logprobs(runner):
    return [each.logprob for each in generate(runner, list(range(3, 60)), 1)[0]]


def test_it_answers_like_glm_and_takes_adapters_under_its_own_names(tmp_path, caplog):
    def runner(name, config, weights):
        return load(write_checkpoint(tmp_path / name, config, weights), FLOAT32_SET, skip_tokenizer_init=True)[0]

    weights = original_layout(random_weights(GLM))
    model = runner("original", CHATGLM, weights)
    assert logprobs(model) == logprobs(runner("glm", GLM, random_weights(GLM)))
    assert "no use" not in caplog.text

    pairs = adapter_weights(tmp_path / "original", TARGETS)
    for name in (name for name in pairs if "lora_A" in name):
        module = name.removeprefix("base_model.model.").replace(".lora_A", "")
        weights[module] += 2 * pairs[name.replace("lora_A", "lora_B")] @ pairs[name]
    model = runner("base", CHATGLM, original_layout(random_weights(GLM)))
    set_slot(model, 1, write_adapter(tmp_path / "adapter", tmp_path / "original", TARGETS))
    np.testing.assert_allclose(logprobs(Adapted(model, 1)), logprobs(runner("merged", CHATGLM, weights)), atol=0.02)
