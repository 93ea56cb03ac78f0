"""Qwen2 and Qwen3, dense or MoE, and the text models of their vision variants."""

from typing import Final

from headrace.models.loading.gguf.family import ATTENTION, EXPERTS, PRE_NORMS, QK_NORMS, Config, GgufFamily
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, computed
from headrace.models.loading.gguf.metadata import Metadata
from headrace.models.loading.gguf.raw_tensors import RawTensor

_RANK_POOLING: Final = 4  # a value of `pooling_type`


def moe_config(keys: Metadata) -> Config:
    return {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def mrope_config(keys: Metadata) -> Config:
    """The file pads M-RoPE's three sections with an empty fourth."""
    sections = keys.get("rope.dimension_sections", list[int])
    if any(sections[3:]):
        raise keys.unsupported("rope.dimension_sections")
    return {"mrope_section": sections[:3]}


class Qwen2(GgufFamily):
    architecture, embedder = "Qwen2ForCausalLM", "Qwen2Model"


class Qwen3(GgufFamily):
    """Of Qwen3-Reranker's LM head, the converter keeps only the rows of "yes" and "no", as `cls.output`.

    Such a file loads as a classifier with one label, whose logit is the difference between those two.
    """

    architecture, embedder = "Qwen3ForCausalLM", "Qwen3Model"
    outer_names = GgufFamily.outer_names | {"cls.output": "score"}
    layer_names = GgufFamily.layer_names | QK_NORMS

    def read_config(self) -> Config:
        if "cls.output.weight" not in self.raw_tensors:
            return super().read_config()
        self.keys.expect("pooling_type", _RANK_POOLING)
        self.keys.expect("classifier.output_labels", ["yes", "no"])
        self.architecture, self.embedder = "Qwen3ForSequenceClassification", ""
        return super().read_config() | {"num_labels": 1}

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        if name != "cls.output.weight":
            return super().restore(name, raw)
        raw.expect_shape((2, self.hidden_size))
        return computed((1, self.hidden_size), lambda rows: rows[0] - rows[1], raw)


class Qwen3Moe(GgufFamily):
    architecture = "Qwen3MoeForCausalLM"
    layer_names = PRE_NORMS | ATTENTION | QK_NORMS | EXPERTS

    def read_config(self) -> Config:
        return super().read_config() | moe_config(self.keys)


class _WithMrope(GgufFamily):
    """The text model of a family that also reads images. Its vision encoder is in a separate mmproj file."""

    def read_config(self) -> Config:
        self.keys.ignore("n_deepstack_layers")
        config: Config = super().read_config() | {"language_model_only": True}
        config["rope_scaling"] |= mrope_config(self.keys)
        return config


class Qwen2Vl(_WithMrope):
    architecture = "Qwen2_5_VLForConditionalGeneration"  # Qwen2-VL has the same text model


class Qwen3Vl(_WithMrope):
    architecture = "Qwen3VLForConditionalGeneration"
    layer_names = Qwen3.layer_names


class Qwen3VlMoe(_WithMrope, Qwen3Moe):
    architecture = "Qwen3VLMoeForConditionalGeneration"
