"""BERT and its relatives. The converter turns a RoBERTa or XLM-RoBERTa into a BERT by dropping its unused positions."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from headrace.formats.gguf.header import unsupported
from headrace.models.loading.gguf.family import ATTENTION, MLP, Config, GgufFamily
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, reshaped
from headrace.models.loading.gguf.raw_tensors import RawTensor


def with_biases(names: dict[str, str]) -> dict[str, str]:
    return names | {f"{module}.bias": f"{original}.bias" for module, original in names.items()}


class Encoder(GgufFamily):
    """The base of the bidirectional encoders. A file that has a `cls.output` tensor is a classifier or a reranker."""

    classifier: str | None = None  # the entry of `architectures` for such a file

    def read_config(self) -> Config:
        self.keys.expect("attention.causal", False)
        self.keys.ignore("attention.layer_norm_rms_epsilon")
        labels = self.keys.get("classifier.output_labels", list[str], [])
        if not (self.classifier and (head := self.raw_tensors.get("cls.output.weight"))):
            return super().read_config() | {"layer_norm_eps": self.norm_eps}
        self.architecture, self.embedder = self.classifier, None
        self.keys.ignore("pooling_type")
        return super().read_config() | {
            "layer_norm_eps": self.norm_eps,
            "num_labels": head.shape[0] if len(head.shape) > 1 else 1,
            "id2label": dict(enumerate(labels)),
        }

    @cached_property
    def norm_eps(self) -> float:
        return float(self.keys.get("attention.layer_norm_epsilon", float))

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        if name in ("token_types.weight", "cls.output.weight"):  # a single row may be stored as a vector
            return reshaped(raw, -1, self.hidden_size)
        return super().restore(name, raw)

    @property
    def num_token_types(self) -> int:
        shape = self.raw_tensor("token_types.weight").shape
        return shape[0] if len(shape) > 1 else 1


class Bert(Encoder):
    architecture = embedder = "BertModel"
    classifier = "BertForSequenceClassification"
    # XLM-RoBERTa's classification head computes the same as BERT's pooler and classifier.
    outer_names = with_biases(
        {"token_embd_norm": "embeddings.LayerNorm", "cls": "pooler.dense", "cls.output": "classifier"}
    ) | {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
    }
    layer_names: ClassVar = {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }
    layer_prefix = "encoder.layer"

    def read_config(self) -> Config:
        if ("cls.weight" in self.raw_tensors) != ("cls.output.weight" in self.raw_tensors):
            raise unsupported(self.path, "a BERT classifier whose pooler the converter dropped")
        return super().read_config() | {"type_vocab_size": self.num_token_types}


class NomicBert(Encoder):
    architecture = embedder = "NomicBertModel"
    outer_names = with_biases({"token_embd_norm": "embeddings.LayerNorm"}) | {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
    }
    layer_names = (
        ATTENTION | MLP | {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
    )
    layer_prefix = "layers"

    def read_config(self) -> Config:
        return super().read_config() | {"type_vocab_size": self.num_token_types}


class ModernBert(Encoder):
    architecture = embedder = "ModernBertModel"
    classifier = "ModernBertForSequenceClassification"
    outer_names = with_biases({"cls.output": "classifier"}) | {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
    }
    layer_names: ClassVar = {
        "attn_norm.weight": "attn_norm.weight",
        "attn_qkv.weight": "attn.Wqkv.weight",
        "attn_output.weight": "attn.Wo.weight",
        "ffn_norm.weight": "mlp_norm.weight",
        "ffn_up.weight": "mlp.Wi.weight",
        "ffn_down.weight": "mlp.Wo.weight",
    }
    layer_prefix = "layers"

    def read_config(self) -> Config:
        keys, config = self.keys, super().read_config()
        keys.expect("classifier.pooling_type", 1, 2)
        return config | {
            "norm_eps": self.norm_eps,
            "local_attention": keys.size("attention.sliding_window"),
            "global_attn_every_n_layers": keys.size("attention.sliding_window_pattern", 3),
            "global_rope_theta": config["rope_theta"],
            "local_rope_theta": keys.get("rope.freq_base_swa", float, 10_000.0),
            "classifier_pooling": "cls" if keys.count("classifier.pooling_type", 1) == 2 else "mean",
            **keys.renamed(
                {"hidden_activation": "hidden_activation", "classifier.activation": "classifier_activation"}
            ),
        }

    def split(self, layer: int, name: str, raw: RawTensor) -> Mapping[str, RawTensor]:
        return {name: raw}  # this model loads its queries, keys and values fused
