"""What every model family reads from `config.json`, and what it must provide."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from headrace.backends.backend import Forward, KvShape
from headrace.backends.ops import Heads
from headrace.core.config import Positive
from headrace.core.errors import LaunchError
from headrace.core.info import Pooling
from headrace.models.rope import Rope, read_rope
from headrace.models.weights import Weights

Positions = Annotated[int, Meta(ge=1, lt=2**31)]


class Architecture(Struct, frozen=True, kw_only=True):
    """A family adds its own fields, with transformers' names and defaults, and implements `build`."""

    model_type: ClassVar[str]
    causal: ClassVar[bool] = True

    # Set by the launch, never by `config.json`. With it, `build` gives a vector for each input in place of logits.
    pooling: Pooling | None = field(default=None, name="$pooling")

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positions = 2048
    rms_norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    layer_types: tuple[str, ...] = ()

    rope_scaling: dict[str, Any] = {}
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    # Options that would change results. Each is accepted only at the value that leaves it off.
    quantization_config: Any = None
    rope_interleaved: Literal[False] = False
    use_bidirectional_attention: Literal[False] = False
    is_causal: Literal[True] = True

    def build(self, weights: Weights) -> Forward:
        raise NotImplementedError

    @property
    def heads(self) -> Heads:
        query = self.num_attention_heads
        return Heads(query, self.num_key_value_heads or query, self.head_dim or self.hidden_size // query)

    @property
    def kv(self) -> KvShape:
        return KvShape(self.num_hidden_layers, self.heads)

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
    def window(self) -> int | None:
        """The sliding window, where some layer uses one."""
        return None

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
        heads, context_length = self.heads, self.rope.context_length
        if self.quantization_config:
            raise LaunchError("quantization_config is not supported; use an unquantized checkpoint")
        if self.hidden_act not in self.activations:
            supported = self.activations[0]
            raise LaunchError(f"hidden_act {self.hidden_act!r} is not supported (supported: {supported})")
        if others := sorted(set(self.layer_types) - {"full_attention"}):
            raise LaunchError(f"layer_types {others[0]!r} is not supported (supported: full_attention)")
        if not self.layer_types and self.window is not None and self.window < context_length:
            raise LaunchError(f"sliding_window {self.window} is not supported")
        if heads.query % heads.kv:
            raise LaunchError(f"num_key_value_heads {heads.kv} does not divide {heads.query} query heads")
        if heads.size % 2 or not heads.size:
            raise LaunchError(f"head_dim must be positive and even, not {heads.size}")
