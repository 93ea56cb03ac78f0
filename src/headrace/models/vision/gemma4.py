"""Gemma 4's vision encoder: a ViT with 2-D RoPE and Gemma's norms, whose patches are then pooled into tokens."""

import re
from functools import partial
from typing import Final, Literal

import numpy as np
from msgspec import Struct

from headrace.backends.ops import Context, EncoderOps, HeadShape, HostMatrix, Rotary, Tensor, Vector
from headrace.backends.quantized import dequantize
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem
from headrace.models.architecture import Epsilon
from headrace.models.rope import Factor
from headrace.models.vision.chunking import AttentionStages, Encoding, StageGroup
from headrace.models.vision.encoder import add_rowwise_stage, average_pool, extract_patches, normalize_patches
from headrace.models.vision.grid_positions import GridPositions, map_position_table
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

_PREFIX: Final = "model.vision_tower"
_POSITIONS: Final = f"{_PREFIX}.patch_embedder.position_embedding_table"
_ROTATED: Final = re.compile(r"(.+\.self_attn\.[qk]_(?:proj|norm))(?:\.linear)?\.weight")
_BOUND: Final = re.compile(r".+\.(?:input|output)_(?:min|max)")


class _AxialRope(Struct, frozen=True):
    rope_theta: Factor = 100.0


class Gemma4VisionConfig(Struct, frozen=True):
    hidden_size: Positive = 768
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 16
    num_attention_heads: Positive = 12
    num_key_value_heads: Positive = 12
    head_dim: Positive = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: Epsilon = 1e-6
    rope_parameters: _AxialRope = _AxialRope()
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    position_embedding_size: Positive = 10240
    use_clipped_linears: bool = False  # whether each projection clamps its input and its output to saved bounds
    standardize: bool = False

    @property
    def heads(self) -> HeadShape:
        return HeadShape(self.num_attention_heads, self.num_key_value_heads, self.head_dim)

    def check(self) -> None:
        heads = self.heads
        if heads.query * heads.size != self.hidden_size or heads.size % 4 or heads.query % heads.kv:
            raise LaunchError(
                "vision_config: head_dim must be a multiple of 4, num_attention_heads times head_dim must equal "
                "hidden_size, and num_key_value_heads must divide num_attention_heads"
            )


def map_vision_tensor(name: str, shape: Shape, config: Gemma4VisionConfig) -> list[MappedTensor]:
    """Maps one of the encoder's tensors. A tensor whose values are rearranged gets a new name, so it happens once."""
    if name == _POSITIONS and len(shape) == 3:
        return map_position_table(name, shape, axis=0)
    if _BOUND.fullmatch(name) and not shape:
        return [MappedTensor(name, (1,), lambda values: dequantize(values).reshape(1))]
    if (rotated := _ROTATED.fullmatch(name)) and shape and not (shape[0] % config.head_dim or config.head_dim % 4):
        return [MappedTensor(f"{rotated[1]}.paired.weight", shape, partial(_pair_halves, config.head_dim))]
    return [MappedTensor(name.replace(".linear.", "."), shape)]


def _pair_halves(head_dim: int, values: HostMatrix) -> HostMatrix:
    """Reorders the rows of each query or key head, so that `Ops.rotary` rotates the right pairs.

    The checkpoint's RoPE treats each half of a head as a head of its own: one for a patch's column (x), and one for its
    row (y). The quarters are therefore [x first, x second, y first, y second]. `Ops.rotary` pairs the first half of a
    head with the second half, so the two middle quarters change places.
    """
    rows = dequantize(values)
    return rows.reshape(-1, 2, 2, head_dim // 4, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


class Gemma4VisionModel:
    def __init__(self, config: Gemma4VisionConfig, text_hidden: int, weights: Weights, info: ImageInfo) -> None:
        ops, hidden, patch_values = weights.embedding_ops, config.hidden_size, 3 * info.patch_size**2
        stages = StageGroup(config.heads, info.max_item_tokens * info.merge_size**2)
        self._info, self.stage_groups = info, (stages,)

        embed = weights.linear({f"{_PREFIX}.patch_embedder.input_proj": hidden}, patch_values, role="unquantized")
        self._patch_embed = add_rowwise_stage(stages, ops, embed, patch_values, hidden)
        self._positions = GridPositions(weights, _POSITIONS, config.position_embedding_size, hidden)
        quarter = config.head_dim // 4
        frequencies = 1 / np.float32(config.rope_parameters.rope_theta) ** (
            np.arange(quarter, dtype=np.float32) / quarter
        )
        rotary = ops.rotary(np.tile(frequencies, 2), 1.0, np.repeat(np.arange(2, dtype=np.int32), quarter))
        self._layers = [
            _Layer(config, weights, f"{_PREFIX}.encoder.layers.{layer}", rotary).add_to(stages)
            for layer in range(config.num_hidden_layers)
        ]
        names = ("std_bias", "std_scale") if config.standardize else ()
        self._standardization = [weights.host_vector(f"{_PREFIX}.{name}", hidden) for name in names]
        norm = weights.unweighted_norm(hidden, config.rms_norm_eps)
        projection = weights.linear(
            {"model.embed_vision.embedding_projection": text_hidden}, hidden, role="unquantized"
        )
        self._project = add_rowwise_stage(stages, ops, lambda x: projection(ops.rms_norm(x, norm)), hidden, text_hidden)

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        (stages,), patches = self.stage_groups, extract_patches(mm_item, self._info.patch_size)
        rows, columns = patches.shape[:2]
        pixels = normalize_patches(patches.reshape(rows * columns, 3, -1), self._info)
        # The projection takes a patch as [y, x, channel], with values from -1 to 1.
        x = yield from stages.run_rowwise(self._patch_embed, 2 * (pixels.swapaxes(1, 2).reshape(len(pixels), -1) - 0.5))
        x += self._positions.for_grid(rows, columns)
        row, column = np.divmod(np.arange(rows * columns, dtype=np.int32), columns)
        positions = np.stack([column, row, np.zeros_like(row)])
        for layer in self._layers:
            x = yield from stages.run_attention(layer, x, [0, len(x)], positions)
        x = average_pool(x, columns, self._info.merge_size) * np.float32(x.shape[1] ** 0.5)
        if self._standardization:
            bias, scale = self._standardization
            x = (x - bias) * scale
        return (yield from stages.run_rowwise(self._project, x))


class _ClippedLinear:
    """A projection that clamps its input and its output, if the checkpoint has bounds for them."""

    def __init__(self, weights: Weights, clipped: bool, module: str, outputs: int, inputs: int, part: str = "") -> None:
        self._ops: EncoderOps = weights.embedding_ops
        self._linear = weights.linear({module + part: outputs}, inputs, role="unquantized")
        self._bounds: list[Vector] = [
            weights.vector({f"{module}.{side}_min": 1, f"{module}.{side}_max": 1})
            for side in (("input", "output") if clipped else ())
        ]

    def __call__(self, x: Tensor) -> Tensor:
        if not self._bounds:
            return self._linear(x)
        return self._ops.clamp(self._linear(self._ops.clamp(x, self._bounds[0])), self._bounds[1])


class _Layer:
    """One transformer layer. No projections are fused, because each may clamp its input to different bounds."""

    def __init__(self, config: Gemma4VisionConfig, weights: Weights, prefix: str, rotary: Rotary) -> None:
        hidden, inner, heads, eps = config.hidden_size, config.intermediate_size, config.heads, config.rms_norm_eps
        linear, kv_size = partial(_ClippedLinear, weights, config.use_clipped_linears), heads.kv * heads.size
        self._ops, self._config, self._rotary = weights.embedding_ops, config, rotary
        self._qkv = [
            linear(f"{prefix}.self_attn.q_proj", hidden, hidden, ".paired"),
            linear(f"{prefix}.self_attn.k_proj", kv_size, hidden, ".paired"),
            linear(f"{prefix}.self_attn.v_proj", kv_size, hidden),
        ]
        self._head_norms = (
            weights.norm(f"{prefix}.self_attn.q_norm.paired", heads.size, eps),
            weights.norm(f"{prefix}.self_attn.k_norm.paired", heads.size, eps),
            weights.unweighted_norm(heads.size, eps),
        )
        self._output = linear(f"{prefix}.self_attn.o_proj", hidden, hidden)
        self._gate, self._up = (linear(f"{prefix}.mlp.{part}_proj", inner, hidden) for part in ("gate", "up"))
        self._down = linear(f"{prefix}.mlp.down_proj", hidden, inner)
        self._pre_attention, self._post_attention, self._pre_mlp, self._post_mlp = (
            weights.norm(f"{prefix}.{name}_layernorm", hidden, eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def add_to(self, stages: StageGroup) -> AttentionStages:
        hidden, inner = self._config.hidden_size, self._config.intermediate_size
        return AttentionStages(
            stages.add_stage(self._forward, hidden * (4 * hidden + 3 * inner), has_attention=True),
            stages.add_stage(
                lambda context: self._store_kv(context, self._ops.input_embeddings(context, hidden)), 3 * hidden**2
            ),
        )

    def _store_kv(self, context: Context, x: Tensor) -> Tensor:
        """Stores the keys and values, and returns the queries."""
        normed = self._ops.rms_norm(x, self._pre_attention)
        qkv = self._ops.concat_columns([projection(normed) for projection in self._qkv])
        return self._ops.rope_store(context, qkv, 0, self._config.heads, self._rotary, *self._head_norms)

    def _forward(self, context: Context) -> Tensor:
        ops = self._ops
        x = ops.input_embeddings(context, self._config.hidden_size)
        attended = ops.bidirectional_attention(context, self._store_kv(context, x), 0, self._config.heads, 1.0)
        x = ops.rms_norm(self._output(attended), self._post_attention, residual=x)
        normed = ops.rms_norm(x, self._pre_mlp)
        inner = ops.apply_gate(self._up(normed), self._gate(normed), "gelu_tanh")
        return ops.rms_norm(self._down(inner), self._post_mlp, residual=x)
