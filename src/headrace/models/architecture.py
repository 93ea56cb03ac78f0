"""What every model family reads from `config.json`, and what it must provide."""

from typing import Annotated, Any, ClassVar, Final, Literal

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from headrace.backends.backend import Forward, KvShape
from headrace.backends.ops import Heads
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.core.info import DiffusionInfo, Pooling
from headrace.models.layers.rope import LongRope, Rope, read_rope
from headrace.models.loading.weight_mapping import Fused, Piece, Shape, own_name, pieces_of
from headrace.models.loading.weights import Weights
from headrace.models.quantization.formats import read_format

Positions = Annotated[int, Meta(ge=1, lt=2**31)]
Epsilon = Annotated[float, Meta(ge=0, le=1)]

_SLIDING: Final = "sliding_attention"
_LAYER_TYPES: Final = ("full_attention", _SLIDING)
_LARGEST_HEAD: Final = 4096


class Architecture(Struct, frozen=True, kw_only=True):
    """A family adds its own fields, with transformers' names and defaults, and implements `build`."""

    model_type: ClassVar[str]
    causal: ClassVar[bool] = True
    partial_rotary: ClassVar[bool] = False
    overflows_float16: ClassVar[bool] = False  # its activations can, so on a GPU it defaults to bfloat16
    interleaved_experts: ClassVar[bool] = False  # see `pieces_of`

    # Set by the launch, never by `config.json`. With it, `build` gives a vector for each input in place of logits.
    pooling: Pooling | None = field(default=None, name="$pooling")
    served_context: int | None = field(default=None, name="$context")  # likewise, from --context-length

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positions = 2048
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

    # Options that would change results. Each is accepted only at the value that leaves it off.
    rope_interleaved: Literal[False] = False
    use_bidirectional_attention: Literal[False] = False
    is_causal: Literal[True] = True

    @classmethod
    def respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Some fields of `config.json`, with the family's other spellings turned into those that it declares."""
        return fields

    def build(self, weights: Weights) -> Forward:
        raise NotImplementedError

    def pieces(self, name: str, shape: Shape) -> list[Piece]:
        """What `build` makes of a saved tensor. It passes over one without pieces."""
        return pieces_of(own_name(name), shape, self.fused, self.interleaved_experts)

    def published_name(self, module: str) -> str:
        """What adapters call a module that `pieces` renames."""
        return module

    @property
    def blocks(self) -> DiffusionInfo | None:
        """Of a diffusion model."""
        return None

    @property
    def fused(self) -> Fused:
        """The modules that transformers fuses, other than experts."""
        return {}

    @property
    def heads(self) -> Heads:
        query = self.num_attention_heads
        return Heads(query, self.num_key_value_heads or query, self.head_dim or self.hidden_size // query)

    @property
    def kv(self) -> KvShape:
        """A window that holds the whole context is none."""
        layers, window = self.num_hidden_layers, self.window
        local = tuple(filter(self.is_local, range(layers)))
        if not local or window is None or window >= (self.served_context or self.rope.context_length):
            return KvShape(layers, self.heads, block=self.blocks.size if self.blocks else 1)
        return KvShape(layers, self.heads, window=window, window_layers=local)

    @property
    def rope(self) -> Rope:
        outside = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.original_max_position_embeddings,
        }
        given = {name: value for name, value in outside.items() if value is not None}
        return read_rope(self.rope_scaling | given, self.max_position_embeddings)

    @property
    def ropes(self) -> tuple[Rope, Rope]:
        """Of the other layers, and of the local ones."""
        return self.rope, self.rope

    @property
    def short_rope_length(self) -> int | None:
        """The longest text that takes longrope's short factors. None for any other rope."""
        rope = self.rope
        return rope.original_max_position_embeddings if isinstance(rope, LongRope) else None

    @property
    def rotary_axes(self) -> NDArray[np.int32] | None:
        """As `Ops.rotary` takes them."""
        return None

    def rotation(self, rope: Rope) -> tuple[NDArray[np.float32], float]:
        return rope.frequencies(self.heads.size - self.heads.latent), rope.scale

    @property
    def window(self) -> int | None:
        """Of the local layers."""
        return self.sliding_window

    @property
    def answer_window(self) -> int:
        """As in `Limits`. It holds in every layer, and none is then local."""
        return 0

    def slides(self, layer: int) -> bool:
        """Whether a layer is local where `layer_types` is absent."""
        return True

    def is_local(self, layer: int) -> bool:
        return self.layer_types[layer : layer + 1] == (_SLIDING,) if self.layer_types else self.slides(layer)

    @property
    def activations(self) -> tuple[str, ...]:
        """The names that `hidden_act` may have."""
        return ("silu", "swish")

    @property
    def token_types(self) -> int:
        return 1

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's."""
        return ()

    def check(self) -> None:
        """Refuse, by name, whatever `build` would get wrong."""
        heads = self.heads
        read_format(self.quantization_config)
        if self.hidden_act not in self.activations:
            supported = self.activations[0]
            raise LaunchError(f"hidden_act {self.hidden_act!r} is not supported (supported: {supported})")
        if heads.query % heads.kv:
            raise LaunchError(f"num_key_value_heads {heads.kv} does not divide {heads.query} query heads")
        if heads.size % 2 or not 0 < heads.size <= _LARGEST_HEAD:
            raise LaunchError(f"head_dim must be even, positive and at most {_LARGEST_HEAD}, not {heads.size}")
        self._check_layer_types()
        self._check_ropes()
        if self.blocks and self.kv.window:
            raise LaunchError("sliding_window is not supported in a diffusion model")
        if self.blocks and self.blocks.mask_token >= self.vocab_size:
            raise LaunchError(f"mask_token_id {self.blocks.mask_token} is outside the vocabulary of {self.vocab_size}")

    def _check_layer_types(self) -> None:
        if others := sorted(set(self.layer_types).difference(_LAYER_TYPES)):
            raise LaunchError(f"layer_types {others[0]!r} is not supported (supported: {', '.join(_LAYER_TYPES)})")
        if _SLIDING in self.layer_types and self.window is None:
            raise LaunchError(f"layer_types has {_SLIDING}, but no sliding_window is in use")
        if _SLIDING in self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise LaunchError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")

    def _check_ropes(self) -> None:
        for rope in self.ropes:
            if rope.partial_rotary_factor != 1 and not self.partial_rotary:
                raise LaunchError(f"partial_rotary_factor {rope.partial_rotary_factor} is not supported")
            if not self.rotation(rope)[0].size:
                raise LaunchError(f"partial_rotary_factor {rope.partial_rotary_factor} leaves nothing to turn")
            if isinstance(rope, LongRope) and rope.original_max_position_embeddings != self.short_rope_length:
                raise LaunchError("longrope in the local layers needs longrope of the same length in the others")
        if self.short_rope_length and (self.blocks or self.rotary_axes is not None):
            raise LaunchError(f"longrope is not supported for {self.model_type}")
        if self.rope_scaling.get("mrope_section") is not None and self.rotary_axes is None:
            raise LaunchError(f"mrope_section is not supported for {self.model_type}")
