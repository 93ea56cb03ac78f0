"""The base class of model families: the fields they share in `config.json`, and the methods they override."""

from typing import Annotated, Any, ClassVar, Final, Literal

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from headrace.backends.backend import Forward, KvShape
from headrace.backends.ops import HeadShape
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.info import DiffusionInfo, Pooling
from headrace.models.quantization.methods import read_quantization_config
from headrace.models.rope import LongRope, Rope, read_rope
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, MappedTensor, Shape, canonical_name, map_tensor

NumPositions = Annotated[int, Meta(ge=1, lt=2**31)]
Epsilon = Annotated[float, Meta(ge=0, le=1)]

_SLIDING: Final = "sliding_attention"
_LAYER_TYPES: Final = ("full_attention", _SLIDING)
_MAX_HEAD_DIM: Final = 4096


class Architecture(Struct, frozen=True, kw_only=True):
    """A model's config. A family adds its own fields, with transformers' names and defaults, and implements `build`."""

    model_type: ClassVar[str]
    causal: ClassVar[bool] = True
    partial_rotary: ClassVar[bool] = False
    overflows_float16: ClassVar[bool] = False  # activations can overflow float16, so a GPU defaults to bfloat16
    interleaved_experts: ClassVar[bool] = False  # see `map_tensor`

    # The launch arguments set these two, never `config.json`. With `pooling`, the forward pass returns one vector for
    # each input instead of logits.
    pooling: Pooling | None = field(default=None, name="$pooling")
    served_context: int | None = field(default=None, name="$context")  # --context-length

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

    rope_scaling: dict[str, Any] = {}
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    # Unimplemented options that would change results. Each is accepted only at the value that turns it off.
    rope_interleaved: Literal[False] = False
    use_bidirectional_attention: Literal[False] = False
    is_causal: Literal[True] = True

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Rewrites alternative forms of config fields to the ones this class declares. `fields` may be partial."""
        return fields

    def build(self, weights: Weights) -> Forward:
        """Loads the model's weights and returns its forward pass."""
        raise NotImplementedError

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Maps a checkpoint tensor to the parameters that `build` loads. An empty list skips the tensor."""
        return map_tensor(canonical_name(name), shape, self.fused_modules, self.interleaved_experts)

    def published_name(self, module: str) -> str:
        """Returns the name that LoRA adapters use for a module that `map_weights` renames."""
        return module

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
        num_heads = self.num_attention_heads
        return HeadShape(
            num_heads, self.num_key_value_heads or num_heads, self.head_dim or self.hidden_size // num_heads
        )

    @property
    def kv(self) -> KvShape:
        """The KV cache's shape. A sliding window that covers the whole context is treated as full attention."""
        num_layers, window = self.num_hidden_layers, self.active_sliding_window
        sliding_layers = tuple(filter(self.is_sliding_layer, range(num_layers)))
        if not sliding_layers or window is None or window >= (self.served_context or self.rope.context_length):
            return KvShape(num_layers, self.heads, block=self.diffusion.size if self.diffusion else 1)
        return KvShape(num_layers, self.heads, window=window, window_layers=sliding_layers)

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
    def ropes(self) -> tuple[Rope, Rope]:
        """The RoPE of the full-attention layers, and that of the sliding-window layers."""
        return self.rope, self.rope

    @property
    def short_rope_length(self) -> int | None:
        """The longest sequence that uses LongRoPE's short factors, or None for any other kind of RoPE."""
        rope = self.rope
        return rope.original_max_position_embeddings if isinstance(rope, LongRope) else None

    @property
    def mrope_axes(self) -> NDArray[np.int32] | None:
        """For M-RoPE, the position axis (0 time, 1 height, 2 width) of each rotary pair: [rotary_dim / 2]."""
        return None

    def rotary_args(self, rope: Rope) -> tuple[NDArray[np.float32], float]:
        """Returns the inverse frequencies and the scale that `Ops.rotary` takes."""
        return rope.inv_freq(self.heads.size - self.heads.latent), rope.attention_scaling

    @property
    def active_sliding_window(self) -> int | None:
        """The window of the sliding-window layers, or None if the config turns it off."""
        return self.sliding_window

    @property
    def answer_window(self) -> int:
        """See `Limits.answer_window`. It applies to every layer, so such a model has no sliding-window layer."""
        return 0

    def is_sliding_by_default(self, layer: int) -> bool:
        """Whether `layer` uses the sliding window when the config has no `layer_types`."""
        return True

    def is_sliding_layer(self, layer: int) -> bool:
        return (
            self.layer_types[layer : layer + 1] == (_SLIDING,)
            if self.layer_types
            else self.is_sliding_by_default(layer)
        )

    @property
    def supported_activations(self) -> tuple[str, ...]:
        """The values that `hidden_act` may have."""
        return ("silu", "swish")

    @property
    def token_types(self) -> int:
        return 1

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, in the order of its outputs."""
        return ()

    def check(self) -> None:
        """Raises a `LaunchError` that names any config field that `build` would get wrong."""
        heads = self.heads
        read_quantization_config(self.quantization_config)
        if self.hidden_act not in self.supported_activations:
            supported = self.supported_activations[0]
            raise LaunchError(f"hidden_act {self.hidden_act!r} is not supported (supported: {supported})")
        if heads.query % heads.kv:
            raise LaunchError(f"num_key_value_heads {heads.kv} does not divide {heads.query} query heads")
        if heads.size % 2 or not 0 < heads.size <= _MAX_HEAD_DIM:
            raise LaunchError(f"head_dim must be even, positive and at most {_MAX_HEAD_DIM}, not {heads.size}")
        self._check_layer_types()
        self._check_ropes()
        if self.diffusion and self.diffusion.mask_token >= self.vocab_size:
            raise LaunchError(
                f"mask_token_id {self.diffusion.mask_token} is outside the vocabulary of {self.vocab_size}"
            )

    def _check_layer_types(self) -> None:
        if unknown := sorted(set(self.layer_types).difference(_LAYER_TYPES)):
            raise LaunchError(f"layer_types {unknown[0]!r} is not supported (supported: {', '.join(_LAYER_TYPES)})")
        if _SLIDING in self.layer_types and self.active_sliding_window is None:
            raise LaunchError(f"layer_types has {_SLIDING}, but no sliding_window is in use")
        if _SLIDING in self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise LaunchError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")

    def _check_ropes(self) -> None:
        for rope in self.ropes:
            if rope.partial_rotary_factor != 1 and not self.partial_rotary:
                raise LaunchError(f"partial_rotary_factor {rope.partial_rotary_factor} is not supported")
            if not self.rotary_args(rope)[0].size:
                raise LaunchError(f"partial_rotary_factor {rope.partial_rotary_factor} leaves no dimensions to rotate")
            if isinstance(rope, LongRope) and rope.original_max_position_embeddings != self.short_rope_length:
                raise LaunchError("longrope in sliding-window layers needs the same length in full-attention layers")
        if self.short_rope_length and (self.diffusion or self.mrope_axes is not None):
            raise LaunchError(f"longrope is not supported for {self.model_type}")
        if self.rope_scaling.get("mrope_section") is not None and self.mrope_axes is None:
            raise LaunchError(f"mrope_section is not supported for {self.model_type}")
