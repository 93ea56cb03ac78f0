"""Granite 4: Granite's multipliers, Mamba2 in most layers, and a shared MLP with or without routed experts."""

from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import force_setattr

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting, StateShape
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.families.granite import canonical_moe_name
from headrace.models.hybrid import MAX_STATE_SIZE, ConvKernel, Mamba2Hybrid, StateSize
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_top_k
from headrace.models.layers.recurrent import Mamba2
from headrace.models.rope import NO_ROPE, Factor, Rope
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, MappedTensor, Shape, fused_gate_up, rename

_Count = Annotated[int, Meta(ge=0)]


class GraniteHybrid(Mamba2Hybrid, frozen=True, kw_only=True):
    model_type = "granitemoehybrid"
    overflows_float16 = True

    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0
    attention_bias: bool = False
    position_embedding_type: Literal["nope", "rope"] = "nope"
    num_local_experts: _Count = 8
    num_experts_per_tok: _Count = 2
    shared_expert_intermediate_size: Positive = field(default=1024, name="shared_intermediate_size")
    mamba_expand: Positive = 2
    mamba_n_heads: Positive = 128
    mamba_n_groups: Positive = 1
    mamba_d_state: StateSize = 256
    mamba_d_conv: ConvKernel = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    def __post_init__(self) -> None:
        if not self.layer_types:
            force_setattr(self, "layer_types", ("linear_attention",) * self.num_hidden_layers)
        if not self.num_local_experts:  # the shared MLP is then an ordinary one
            force_setattr(self, "intermediate_size", self.shared_expert_intermediate_size)

    @property
    def state_shape(self) -> StateShape:
        sizes = self.mamba_d_state, self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return StateShape("mamba2", self.mamba_n_groups, self.mamba_n_heads, *sizes, self.mamba_d_conv)

    def layer_rope(self, layer: int) -> Rope:
        return self.rope if self.position_embedding_type == "rope" else NO_ROPE

    @property
    def fused_modules(self) -> FusedModules:
        return {**super().fused_modules, **fused_gate_up(self.shared_expert_intermediate_size)}

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        names = {"shared_mlp": self._shared_mlp, "input_linear": "gate_up_proj", "output_linear": "down_proj"}
        return super().map_weights(rename(canonical_moe_name(name), names), shape)

    def published_name(self, module: str) -> str:
        module = module.replace(f".{self._shared_mlp}.", ".shared_mlp.")
        return rename(module, {"gate_up_proj": "input_linear", "down_proj": "output_linear"})

    def check(self) -> None:
        super().check()
        head_size, remainder = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if remainder or head_size > MAX_STATE_SIZE:
            raise LaunchError(
                f"mamba_n_heads must divide mamba_expand * hidden_size into heads of at most {MAX_STATE_SIZE} values"
            )
        if self.mamba_n_heads % self.mamba_n_groups:
            raise LaunchError("mamba_n_groups must divide mamba_n_heads")
        if self.num_local_experts:
            if not self.num_experts_per_tok:
                raise LaunchError("num_experts_per_tok is 0, but num_local_experts is not")
            check_top_k(self.num_experts_per_tok, self.num_local_experts)

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            embedding_scale=self.embedding_multiplier,
            attention_scale=self.attention_multiplier,
            residual_scale=self.residual_multiplier,
            logits_scale=1 / self.logits_scaling,
        )
        return build_decoder(self, options, weights, self.mixer, self._mlp)

    def recurrent_sublayer(self, layer: LayerSpec) -> Sublayer:
        return Mamba2(layer, self.mamba_proj_bias, self.mamba_conv_bias, self.time_step_limit)

    @property
    def _shared_mlp(self) -> str:
        """The canonical name of the module that checkpoints call `shared_mlp`."""
        return "mlp.shared_experts" if self.num_local_experts else "mlp"

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        if not self.num_local_experts:
            return DenseMlp(layer)
        routing, shared_size = MoeRouting(self.num_experts_per_tok), self.shared_expert_intermediate_size
        return SparseMoe(layer, self.num_local_experts, self.intermediate_size, routing, shared_size=shared_size)
