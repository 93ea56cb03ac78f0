"""The base class that turns a GGUF file back into the checkpoint from which llama.cpp's converter wrote it."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Final

from headrace.core.info import Pooling
from headrace.formats.gguf.header import GgufHeader, damaged, unsupported
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, as_stored
from headrace.models.loading.gguf.metadata import Metadata
from headrace.models.loading.gguf.raw_tensors import RawTensor

Config = dict[str, Any]
Names = dict[str, str]

# These tables map GGUF's names for the parts of a layer to those of transformers.
ATTENTION: Final = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
QK_NORMS: Final = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
PRE_NORMS: Final = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}


def mlp_names(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


MLP: Final = mlp_names("mlp")
# GGUF stacks a layer's experts in one tensor. A name with "{expert}" splits it.
EXPERTS: Final = mlp_names("mlp.experts.{expert}", "_exps") | {"ffn_gate_inp": "mlp.gate"}

SIGMOID_GATING: Final = 2  # a value of `expert_gating_func`
POOLINGS: Final[dict[int, Pooling]] = {1: "mean", 2: "first", 3: "last"}  # the values of `pooling_type`

_IN_LAYER: Final = re.compile(r"blk\.(?P<layer>0|[1-9][0-9]{0,8})\.(?P<name>.+)")
_ROPE_SCALING: Final = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# A family that does not read one of these keys accepts it only at this value, which has no effect.
_NEUTRAL: Final = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


def rotary_fraction(rotated: int, total: int) -> float:
    """Returns a `partial_rotary_factor`. RoPE rounds `total * factor` down, so the quotient must not fall short."""
    factor = rotated / total
    return factor if int(total * factor) == rotated else math.nextafter(factor, 1)


class GgufFamily:
    """One value of `general.architecture`. An instance describes one file, and has read none of its weights.

    `config` holds the fields of the original `config.json`, and `tensors` the original tensors. From there on, the
    model loads as a safetensors checkpoint does. The defaults describe a plain decoder. A subclass names its
    `architecture` and its tensors, adds its own fields in `read_config`, and undoes the converter's changes to tensors
    in `split` and `restore`. The constructor refuses any key or tensor that the subclass does not account for.
    """

    architecture: str  # the entry of `architectures` in config.json
    embedder: str | None = None  # the entry for a file that has a `pooling_type`, if the family has embedding models
    # A key of these two tables is a module, which has a weight, or else a tensor's whole name. In a layer, a module may
    # also have a bias.
    outer_names: ClassVar[Names] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_names: ClassVar[Names] = PRE_NORMS | ATTENTION | MLP
    layer_prefix: ClassVar[str] = "model.layers"
    partial_rotary: ClassVar[bool] = False  # whether RoPE may cover only a part of each head

    def __init__(self, header: GgufHeader, raw_tensors: Mapping[str, RawTensor]) -> None:
        self.path, self.name = header.path, str(header.fields["general.architecture"])
        self.keys = Metadata(header, f"{self.name}.")
        self.raw_tensors = dict(raw_tensors)
        self.num_layers = self._count_layers()
        self.config: Final = self.read_config()
        self.keys.reject_unread(
            _NEUTRAL | dict.fromkeys(("attention.value_length", "rope.dimension_count"), self.head_dim)
        )
        self.tensors: Final = self._original_tensors()

    def read_config(self) -> Config:
        keys = self.keys
        keys.ignore("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
        return {
            **self._identity(),
            "vocab_size": self.raw_tensor("token_embd.weight").shape[0],
            "num_hidden_layers": self.num_layers,
            "max_position_embeddings": keys.size("context_length"),
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": "output.weight" not in self.raw_tensors,
            "attention_bias": self.has(*(f"{module}.bias" for module in (*ATTENTION, "attn_qkv"))),
            "mlp_bias": self.has(*(f"{module}.bias" for module in MLP)),
            "rope_theta": keys.get("rope.freq_base", float, 10_000.0),
            "rope_scaling": self.rope_scaling(),
            "partial_rotary_factor": self._partial_rotary_factor(),
        }

    def split(self, layer: int, name: str, raw: RawTensor) -> Mapping[str, RawTensor]:
        """Splits a tensor that the converter fused. All names are GGUF's, without the layer's prefix."""
        module, _, suffix = name.rpartition(".")
        if module == "attn_qkv":
            q_size, kv_size = self.q_and_kv_rows(layer)
            return raw.split({f"attn_q.{suffix}": q_size, f"attn_k.{suffix}": kv_size, f"attn_v.{suffix}": kv_size})
        if module == "ffn_gate_up_exps":
            size = self.keys.size("expert_feed_forward_length")
            return raw.split({f"ffn_gate_exps.{suffix}": size, f"ffn_up_exps.{suffix}": size})
        return {name: raw}

    def q_and_kv_rows(self, layer: int) -> tuple[int, int]:
        return self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        """Undoes the converter's changes to a tensor's values. `name` is GGUF's, without the layer's prefix."""
        return as_stored(raw)

    @cached_property
    def hidden_size(self) -> int:
        return self.keys.size("embedding_length")

    @cached_property
    def intermediate_size(self) -> int:
        """The width of a dense MLP. A model that has only experts may not state one."""
        return self.keys.uniform("feed_forward_length", 0) or self.keys.size("expert_feed_forward_length")

    @cached_property
    def num_heads(self) -> int:
        return self.keys.size("attention.head_count")

    @cached_property
    def num_kv_heads(self) -> int:
        return self.keys.uniform("attention.head_count_kv", 0) or self.num_heads

    @cached_property
    def head_dim(self) -> int:
        return self.keys.size("attention.key_length", max(self.hidden_size // self.num_heads, 1))

    @cached_property
    def norm_eps(self) -> float:
        return float(self.keys.get("attention.layer_norm_rms_epsilon", float))

    def rope_scaling(self) -> Config:
        """As in llama.cpp, a factor without a type means linear scaling, and a factor of 0 means no scaling."""
        scaling = {"rope_type": "linear"} | self.keys.renamed(_ROPE_SCALING)
        if scaling["rope_type"] == "none" or (scaling["rope_type"] == "linear" and scaling.get("factor", 0) in (0, 1)):
            scaling = {}
        if "rope_freqs.weight" not in self.raw_tensors:
            return scaling
        if scaling:
            raise unsupported(self.path, "rope scaling on top of rope_freqs.weight")
        return {"rope_type": "rope_freqs", "divisors": self.take_rope_factors("rope_freqs.weight")}

    def take_rope_factors(self, name: str) -> list[float]:
        """Reads a small tensor that belongs in the config, and removes it from the model's tensors."""
        factors: list[float] = self.raw_tensor(name).read_floats().ravel().tolist()
        del self.raw_tensors[name]
        return factors

    def sliding_layers(self, period: int) -> list[bool]:
        """Returns which layers have a sliding window. Unless the file says otherwise, every `period`th has none."""
        key = "attention.sliding_window_pattern"
        if isinstance(pattern := self.keys.get(key, int | list[int | bool], period), list):
            return list(map(bool, self.keys.per_layer(key, self.num_layers)))
        return [not pattern or (layer + 1) % pattern > 0 for layer in range(self.num_layers)]

    def sliding_config(self, period: int) -> Config:
        window = self.keys.count("attention.sliding_window", 0)
        layer_types = ["sliding_attention" if window and on else "full_attention" for on in self.sliding_layers(period)]
        return {"sliding_window": window or None, "layer_types": layer_types}

    def has(self, *names: str) -> bool:
        """Whether any layer has a tensor with one of these names."""
        return not self._names_in_layers.isdisjoint(names)

    def raw_tensor(self, name: str) -> RawTensor:
        if name not in self.raw_tensors:
            raise damaged(self.path, f"it has no tensor {name}")
        return self.raw_tensors[name]

    @cached_property
    def _names_in_layers(self) -> set[str]:
        return {match["name"] for match in map(_IN_LAYER.fullmatch, self.raw_tensors) if match}

    def _identity(self) -> Config:
        if not self.embedder or "pooling_type" not in self.keys:
            return {"architectures": [self.architecture]}
        self.keys.expect("pooling_type", *POOLINGS)
        return {"architectures": [self.embedder], "$pooling": POOLINGS[self.keys.count("pooling_type")]}

    def _count_layers(self) -> int:
        """Returns the number of layers, and drops the multi-token prediction layers that follow them."""
        block_count = self.keys.size("block_count")
        num_layers = block_count - self.keys.count("nextn_predict_layers", 0)
        layers = {name: int(match["layer"]) for name in self.raw_tensors if (match := _IN_LAYER.fullmatch(name))}
        for name in [name for name, layer in layers.items() if num_layers <= layer < block_count]:
            del layers[name], self.raw_tensors[name]
        if (found := len(set(layers.values()))) != num_layers or not found or max(layers.values()) >= num_layers:
            raise damaged(self.path, f"{self.name}.block_count is {block_count}, but it has tensors for {found}")
        return num_layers

    def _partial_rotary_factor(self) -> float | None:
        if not self.partial_rotary:
            return None
        return rotary_fraction(self.keys.size("rope.dimension_count", self.head_dim), self.head_dim)

    def _original_tensors(self) -> dict[str, LazyTensor]:
        tensors: dict[str, LazyTensor] = {}
        for raw in self.raw_tensors.values():
            for name, tensor in self._originals_of(raw):
                if name in tensors:
                    raise damaged(self.path, f"{tensors[name].source.name} and {raw.name} hold the same weights")
                tensors[name] = tensor
        return tensors

    def _originals_of(self, raw: RawTensor) -> Iterator[tuple[str, LazyTensor]]:
        if not (in_layer := _IN_LAYER.fullmatch(raw.name)):
            yield self._rename(raw, raw.name, self.outer_names, ("weight",)), self.restore(raw.name, raw)
            return
        prefix = f"{self.layer_prefix}.{in_layer['layer']}."
        for name, part in self.split(int(in_layer["layer"]), in_layer["name"], raw).items():
            original = prefix + self._rename(raw, name, self.layer_names, ("weight", "bias"))
            if "{expert}" not in original:
                yield original, self.restore(name, part)
                continue
            for index, expert in enumerate(part.unstack(self.keys.size("expert_count"))):
                yield original.format(expert=index), self.restore(name, expert)

    def _rename(self, raw: RawTensor, name: str, names: Names, suffixes: tuple[str, ...]) -> str:
        """An unknown tensor is an error and is not skipped, because the model's output may depend on it."""
        module, _, suffix = name.rpartition(".")
        if name in names:
            return names[name]
        if module in names and suffix in suffixes:
            return f"{names[module]}.{suffix}"
        raise unsupported(self.path, f"tensor {raw.name} in a {self.name} model")
