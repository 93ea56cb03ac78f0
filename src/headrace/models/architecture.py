"""The base class of model families: the fields they share in `config.json`, and the methods they override."""

from typing import Annotated, Any, ClassVar, Final, Literal

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from headrace.backends.backend import CacheGroup, Forward, KvShape
from headrace.backends.ops import HeadShape
from headrace.config.field_types import Positive
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from headrace.core.info import DiffusionInfo, Pooling
from headrace.models.quantization.methods import read_quantization_config
from headrace.models.rope import LongRope, ProportionalRope, Rope, read_rope
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, MappedTensor, Rows, Shape, canonical_name, map_tensor

NumPositions = Annotated[int, Meta(ge=1, lt=2**31)]
Epsilon = Annotated[float, Meta(ge=0, le=1)]
NumLabels = Annotated[int, Meta(ge=1, le=1 << 20)]

_SLIDING: Final = "sliding_attention"
_LAYER_TYPES: Final = ("full_attention", _SLIDING)
_MAY_BE_BIDIRECTIONAL: Final = ("qwen2", "qwen3")
_MAX_HEAD_DIM: Final = 4096


class Architecture(Struct, frozen=True, kw_only=True):
    """The base class of model families. An instance is one model's parsed `config.json`.

    A family subclasses it, declares its own config fields with transformers' names and defaults, and implements
    `build`. The other methods describe the model to the rest of the server: each layer's heads, RoPE and sliding
    window, and the cache groups that follow from them. Their defaults describe Llama.

    At launch, `normalize_config` rewrites the raw fields, msgspec converts them to this class, and `check` rejects what
    is unsupported. The loader then passes each checkpoint tensor's name through `map_weights`, and calls `build`.
    """

    model_type: ClassVar[str]
    partial_rotary: ClassVar[bool] = False  # whether the family supports a `partial_rotary_factor` below 1
    qk_norm_spans_heads: ClassVar[bool] = False  # whether one RMSNorm covers all query heads, and one all key heads
    overflows_float16: ClassVar[bool] = False  # activations can overflow float16, so a GPU defaults to bfloat16
    interleaved_experts: ClassVar[bool] = False  # whether an expert's gate and up rows alternate; see `map_tensor`
    vision_prefixes: ClassVar[tuple[str, ...]] = ()  # how the names of a vision encoder's parameters begin

    # The next two fields come from the launch, and are not read from `config.json`. With `pooling`, the forward pass
    # returns one vector for each input instead of logits.
    pooling: Pooling | None = field(default=None, name="$pooling")
    served_context: int | None = field(default=None, name="$context")  # the value of --context-length
    # Under tensor parallelism, this is the result of `cache_groups` with only this rank's heads. Otherwise it is empty.
    rank_groups: tuple[CacheGroup, ...] = field(default=(), name="$groups")

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: NumPositions = 2048
    rms_norm_eps: Epsilon = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    layer_types: tuple[str, ...] = ()
    sliding_window: Positive | None = None
    quantization_config: dict[str, Any] = {}
    language_model_only: bool = False  # whether to leave out the vision encoder, if the family has one

    is_causal: bool = True  # false in a decoder that was retrained as a bidirectional embedder, such as gte-Qwen2

    rope_scaling: dict[str, Any] = {}
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    # These options are not implemented and would change results, so each is accepted only at its "off" value.
    rope_interleaved: Literal[False] = False
    use_bidirectional_attention: Literal[False] = False

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Rewrites alternative forms of config fields to the ones this class declares. `fields` may be partial."""
        return fields

    def build(self, weights: Weights) -> Forward:
        """Loads the model's weights and returns its forward pass.

        A backend may trace the forward pass once and replay the trace, so the pass must call the same operations every
        time. It cannot look at a tensor's values or at the size of the batch.
        """
        raise NotImplementedError

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Maps a checkpoint tensor to the parameters that `build` loads. An empty list skips the tensor."""
        return map_tensor(canonical_name(name), shape, self.fused_modules, self.interleaved_experts)

    def parameters_in(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Returns the result of `map_weights`, without the parameters of a vision encoder that is left out."""
        skipped = self.vision_prefixes if self.language_model_only else ()
        return [mapped for mapped in self.map_weights(name, shape) if not mapped.name.startswith(skipped)]

    def published_name(self, module: str) -> str:
        """Returns the name that LoRA adapters and quantization configs use for a module that `map_weights` renames."""
        return module

    def published_module(self, module: str) -> tuple[str, Rows]:
        """Returns the published name of the module that contains `module`, and the rows that `module` has in it."""
        parent, _, last = module.rpartition(".")
        fused = ((f"{parent}.{name}", parts[last]) for name, parts in self.fused_modules.items() if last in parts)
        container, rows = next(fused, (module, slice(None)))
        return self.published_name(container), rows

    @property
    def causal(self) -> bool:
        """Whether a token attends only to itself and earlier tokens."""
        return self.is_causal

    @property
    def diffusion(self) -> DiffusionInfo | None:
        """The block size and mask token of a diffusion model, or None for any other model."""
        return None

    @property
    def fused_modules(self) -> FusedModules:
        """The projections that the checkpoint stores fused, apart from those of experts."""
        return {}

    @property
    def heads(self) -> HeadShape:
        """The head shape that `config.json` gives for the whole model. Use `layer_heads` for a particular layer."""
        num_heads = self.num_attention_heads
        return HeadShape(
            num_heads, self.num_key_value_heads or num_heads, self.head_dim or self.hidden_size // num_heads
        )

    def has_attention(self, layer: int) -> bool:
        """Whether `layer` has an attention sublayer. A hybrid model has layers that are recurrent, or only an MLP."""
        return True

    def layer_heads(self, layer: int) -> HeadShape:
        return self.heads

    def layer_rope(self, layer: int) -> Rope:
        return self.rope

    def layer_window(self, layer: int) -> int | None:
        """Returns the layer's sliding window, or None if it has none."""
        return self.active_sliding_window if self.is_sliding_layer(layer) else None

    def kv_source(self, layer: int) -> int:
        """Returns the index of the layer whose KV `layer` attends to.

        That is `layer` itself, or an earlier layer with the same heads and the same sliding window.
        """
        return layer

    def shares_kv_projection(self, layer: int) -> bool:
        """Whether the layer has no v_proj, and takes its values from k_proj before the key's norm and RoPE."""
        return False

    def is_bidirectional_in_images(self, layer: int) -> bool:
        """Whether a token of an image also attends to the later tokens of that image, in this layer."""
        return False

    def mlp_width_factor(self, layer: int) -> int:
        """Returns the size of the layer's dense MLP, as a multiple of `intermediate_size`."""
        return 1

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Returns the model's cache groups, with the sliding-window groups last.

        A cache group is a set of layers that have the same head shape and the same sliding window, and so can share a
        pool of KV pages. A layer that reads another layer's KV is in no group. A sliding window that covers the whole
        context is treated as full attention.
        """
        context_length = self.served_context or self.rope.context_length
        # The layers of each group, keyed by sliding window and head shape. A window of 0 means full attention.
        layers_by_key: dict[tuple[int, HeadShape], list[int]] = {}
        for layer in range(self.num_hidden_layers):
            if self.has_attention(layer) and self.kv_source(layer) == layer:
                window = self.layer_window(layer) or context_length
                layers_by_key.setdefault(
                    (window if window < context_length else 0, self.layer_heads(layer)), []
                ).append(layer)
        if all(window for window, _ in layers_by_key):
            # No layer has full attention. But the first (primary) cache group must have KV pages for every
            # position of a sequence, so add a full-attention group with no layers.
            layers_by_key[0, self.layer_heads(0)] = []

        def group(window: int, heads: HeadShape) -> CacheGroup:
            layers = tuple(layers_by_key[window, heads])
            if window:
                return CacheGroup(CacheKind.SLIDING_WINDOW, layers, heads, window)
            if self.answer_window:
                return CacheGroup(CacheKind.ANSWER_WINDOW, layers, heads, self.answer_window)
            return CacheGroup(CacheKind.LATENT if heads.latent else CacheKind.FULL, layers, heads)

        return tuple(group(*key) for key in sorted(layers_by_key, key=lambda key: key[0] > 0))

    @property
    def kv(self) -> KvShape:
        return KvShape(
            self.rank_groups or self.cache_groups(),
            block=self.diffusion.size if self.diffusion else 1,
            bidirectional_image_layers=frozenset(
                filter(self.is_bidirectional_in_images, range(self.num_hidden_layers))
            ),
        )

    @property
    def rope(self) -> Rope:
        top_level = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.original_max_position_embeddings,
        }
        present = {name: value for name, value in top_level.items() if value is not None}
        return read_rope(self.rope_scaling | present, self.max_position_embeddings)

    @property
    def short_rope_length(self) -> int | None:
        """The longest sequence that uses LongRoPE's short factors, or None for any other kind of RoPE."""
        rope = self.rope
        return rope.original_max_position_embeddings if isinstance(rope, LongRope) else None

    @property
    def mrope_axes(self) -> NDArray[np.int32] | None:
        """For M-RoPE, the position axis (0 time, 1 height, 2 width) of each rotary pair: [rotary_dim / 2]."""
        return None

    @property
    def deepstack_levels(self) -> int:
        """The number of leading layers after which an image token's DeepStack features are added, as in Qwen3-VL."""
        return 0

    def rotary_key(self, layer: int) -> tuple[Rope, int]:
        """Returns the layer's RoPE, and the size of the part of a head that it applies to."""
        heads = self.layer_heads(layer)
        return self.layer_rope(layer), heads.size - heads.latent

    def rotary_layers(self) -> dict[tuple[Rope, int], int]:
        """Maps each distinct `rotary_key` to one layer that has it, so that layers can share a RoPE table."""
        return {self.rotary_key(layer): layer for layer in range(self.num_hidden_layers)}

    def rotary_args(self, layer: int) -> tuple[NDArray[np.float32], float]:
        """Returns the layer's inverse frequencies and scale, as `Ops.rotary` takes them."""
        rope, size = self.rotary_key(layer)
        return rope.inv_freq(size), rope.attention_scaling

    @property
    def active_sliding_window(self) -> int | None:
        """The window of the sliding-window layers, or None if the config turns it off."""
        return self.sliding_window

    @property
    def answer_window(self) -> int:
        """The number of most recent output tokens that a token attends to besides the whole prompt, or 0 for no limit.

        This limit, the answer window, is Unlimited-OCR's. It applies to the layers that have no sliding window.
        """
        return 0

    def is_sliding_by_default(self, layer: int) -> bool:
        """Whether `layer` uses the sliding window when the config has no `layer_types`."""
        return True

    def is_sliding_layer(self, layer: int) -> bool:
        if not self.layer_types:
            return self.is_sliding_by_default(layer)
        return layer < len(self.layer_types) and self.layer_types[layer] == _SLIDING

    @property
    def supported_activations(self) -> tuple[str, ...]:
        """The values that `hidden_act` may have."""
        return ("silu", "swish")

    @property
    def supported_layer_types(self) -> tuple[str, ...]:
        """The values that `layer_types` may hold."""
        return _LAYER_TYPES

    @property
    def token_types(self) -> int:
        """The number of token type (segment) embeddings. Only BERT has more than one."""
        return 1

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, in the order of its outputs."""
        return ()

    def check(self) -> None:
        """Raises a `LaunchError` that names any config field that `build` would get wrong."""
        read_quantization_config(self.quantization_config)
        if self.hidden_act not in self.supported_activations:
            supported = self.supported_activations[0]
            raise LaunchError(f"hidden_act {self.hidden_act!r} is not supported (supported: {supported})")
        self._check_heads()
        self._check_layer_types()
        self._check_ropes()
        if not self.is_causal and (self.model_type not in _MAY_BE_BIDIRECTIONAL or self.kv.has_sliding_window):
            raise LaunchError("is_causal may be false only for a dense Qwen2 or Qwen3 without a sliding window")
        if self.diffusion and self.diffusion.mask_token >= self.vocab_size:
            raise LaunchError(
                f"mask_token_id {self.diffusion.mask_token} is outside the vocabulary of {self.vocab_size}"
            )

    def _check_heads(self) -> None:
        for layer in range(self.num_hidden_layers):
            heads, source = self.layer_heads(layer), self.kv_source(layer)
            if heads.query % heads.kv:
                raise LaunchError(f"num_key_value_heads {heads.kv} does not divide {heads.query} query heads")
            if heads.size % 2 or not 0 < heads.size <= _MAX_HEAD_DIM:
                raise LaunchError(f"head_dim must be even, positive and at most {_MAX_HEAD_DIM}, not {heads.size}")
            is_stored = 0 <= source <= layer and self.kv_source(source) == source
            same_shape = is_stored and heads == self.layer_heads(source)
            if not same_shape or self.layer_window(layer) != self.layer_window(source):
                raise LaunchError(f"layer {layer} cannot share the KV of layer {source}")

    def _check_layer_types(self) -> None:
        supported = self.supported_layer_types
        if unknown := sorted(set(self.layer_types).difference(supported)):
            raise LaunchError(f"layer_types {unknown[0]!r} is not supported (supported: {', '.join(supported)})")
        if _SLIDING in self.layer_types and self.active_sliding_window is None:
            raise LaunchError(f"layer_types has {_SLIDING}, but no sliding_window is in use")
        if _SLIDING in self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise LaunchError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")

    def _check_ropes(self) -> None:
        for (rope, _), layer in self.rotary_layers().items():
            if rope.partial_rotary_factor != 1 and not (self.partial_rotary or isinstance(rope, ProportionalRope)):
                raise LaunchError(f"partial_rotary_factor {rope.partial_rotary_factor} is not supported")
            if not self.rotary_args(layer)[0].size:
                raise LaunchError(f"partial_rotary_factor {rope.partial_rotary_factor} leaves no dimensions to rotate")
            if isinstance(rope, LongRope) and rope.original_max_position_embeddings != self.short_rope_length:
                raise LaunchError("longrope in sliding-window layers needs the same length in full-attention layers")
        has_mrope = self.mrope_axes is not None  # which also validates M-RoPE's fields
        if self.short_rope_length and (self.diffusion or has_mrope):
            raise LaunchError(f"longrope is not supported for {self.model_type}")
        if self.rope_scaling.get("mrope_section") is not None and not has_mrope:
            raise LaunchError(f"mrope_section is not supported for {self.model_type}")


def label_names(id2label: dict[int, str], num_labels: int) -> tuple[str, ...]:
    """Returns a classifier's labels. As in transformers, `id2label` overrides `num_labels`."""
    named = tuple(name for _, name in sorted(id2label.items()))
    return named or tuple(f"LABEL_{index}" for index in range(num_labels))
