"""Llama and its close relatives. GGUF also stores Mistral and Mixtral under the name `llama`."""

from headrace.models.loading.gguf.family import EXPERTS, Config, GgufFamily
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, unpermute_heads
from headrace.models.loading.gguf.raw_tensors import RawTensor


class PermutedHeads(GgufFamily):
    """The base of the families whose query and key rows the converter reorders for llama.cpp's RoPE layout."""

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        if name.startswith(("attn_q.", "attn_k.")):
            return unpermute_heads(raw, self.head_dim)
        return super().restore(name, raw)


class Llama(PermutedHeads):
    """A Mistral is served as a Llama, because the file does not record its sliding window."""

    architecture, embedder = "LlamaForCausalLM", "LlamaModel"
    layer_names = GgufFamily.layer_names | EXPERTS

    def read_config(self) -> Config:
        if not (num_experts := self.keys.count("expert_count", 0)):
            return super().read_config()
        return super().read_config() | {
            "architectures": ["MixtralForCausalLM"],
            "num_local_experts": num_experts,
            "num_experts_per_tok": self.keys.size("expert_used_count"),
        }


class SmolLm3(PermutedHeads):
    architecture = "SmolLM3ForCausalLM"

    def read_config(self) -> Config:
        key = "attention.rope_pattern"
        has_rope = self.keys.per_layer(key, self.num_layers) if key in self.keys else None
        return super().read_config() | {"no_rope_layers": has_rope}


class Mistral3(PermutedHeads):
    """Ministral 3, which scales its queries by position, or Mistral Small 3, which does not."""

    architecture = "Ministral3ForCausalLM"

    def read_config(self) -> Config:
        config: Config = super().read_config() | {"sliding_window": None}
        if mscale := self.keys.get("rope.scaling.yarn_log_multiplier", float, 0.0):
            config["rope_scaling"] |= {"mscale": 1.0, "mscale_all_dim": mscale}
        if not (beta := self.keys.get("attention.temperature_scale", float, 0.0)):
            return config | {"architectures": ["MistralForCausalLM"]}
        config["rope_scaling"] |= {"llama_4_scaling_beta": beta}
        return config
