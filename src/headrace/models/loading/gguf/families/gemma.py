"""Gemma 2 and Gemma 3."""

from typing import ClassVar, Final

from headrace.models.loading.gguf.family import ATTENTION, MLP, QK_NORMS, Config, GgufFamily
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, without_norm_offset
from headrace.models.loading.gguf.raw_tensors import RawTensor

NORMS: Final = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class _Gemma(GgufFamily):
    layers_in_27b: ClassVar[int]

    def read_config(self) -> Config:
        # The file omits the attention scale. Only the 27B models, which llama.cpp too knows by their depth, do not
        # take it from the head size.
        scalar = self.hidden_size // self.num_heads if self.num_layers == self.layers_in_27b else self.head_dim
        return super().read_config() | {"query_pre_attn_scalar": scalar}

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        return without_norm_offset(raw) if name.endswith("norm.weight") else super().restore(name, raw)


class Gemma2(_Gemma):
    architecture = "Gemma2ForCausalLM"
    layer_names = NORMS | ATTENTION | MLP
    layers_in_27b = 46

    def read_config(self) -> Config:
        caps = {name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")}
        return super().read_config() | self.keys.renamed(caps | {"attention.sliding_window": "sliding_window"})


class Gemma3(_Gemma):
    architecture = "Gemma3ForCausalLM"
    layer_names = NORMS | ATTENTION | QK_NORMS | MLP
    layers_in_27b = 62

    def read_config(self) -> Config:
        own = {
            "rope_local_base_freq": self.keys.get("rope.freq_base_swa", float, None),
            "final_logit_softcapping": self.keys.get("final_logit_softcapping", float, None) or None,
        }
        return super().read_config() | self.sliding_config(period=6) | own
