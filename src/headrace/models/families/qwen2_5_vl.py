"""Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE, and a vision encoder that takes images at their own resolution."""

from functools import partial
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Rotary
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Epsilon
from headrace.models.families.qwen import Qwen2
from headrace.models.vision.chunking import Encoding, IntArray
from headrace.models.vision.encoder import EncoderBlock, VisionModel
from headrace.models.vision.qwen import (
    NORM_EPS,
    VISION_PREFIX,
    Merger,
    Qwen3VisionConfig,
    Qwen3VisionModel,
    QwenImageProcessorConfig,
    QwenVisionConfig,
    QwenVit,
    map_vision_tensor,
)
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, rename

_QWEN2_TO_QWEN3: Final = {"fc1": "linear_fc1", "fc2": "linear_fc2", "ln_q": "norm"}


class _MropeConfig(Struct, frozen=True):
    mrope_section: tuple[Annotated[int, Meta(ge=0)], ...] = (16, 24, 24)
    mrope_interleaved: Literal[False] = False


class _Qwen2WithMrope(Qwen2, frozen=True, kw_only=True):
    """Qwen2's decoder, with M-RoPE positions for time, height and width."""

    overflows_float16 = True
    image_processor_class = QwenImageProcessorConfig
    vision_prefixes = (VISION_PREFIX,)

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 1e6
    max_window_layers: int = 80
    image_token_id: Annotated[int, Meta(ge=0)] = 151655

    @property
    def mrope_axes(self) -> IntArray:
        sections = convert(self.rope_scaling, _MropeConfig, "rope_scaling").mrope_section
        if sum(sections) != self.heads.size // 2:
            raise LaunchError(f"mrope_section {list(sections)} must add up to half of head_dim {self.heads.size}")
        return np.repeat(np.arange(len(sections), dtype=np.int32) % 3, sections)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return map_vision_tensor(name, shape) or super().map_weights(name, shape)


class _Qwen2VisionSizes(Struct, frozen=True):
    embed_dim: Positive = 1280
    mlp_ratio: Positive = 4


class _Qwen2VisionConfig(Qwen3VisionConfig, frozen=True, kw_only=True):
    has_patch_bias = False

    depth: Annotated[int, Meta(ge=1, le=4096)] = 32
    hidden_act: Literal["gelu_pytorch_tanh", "gelu", "quick_gelu"] = "quick_gelu"
    patch_size: Positive = 14
    num_position_embeddings: Literal[0] = 0
    deepstack_visual_indexes: tuple[()] = ()


class Qwen2Vl(_Qwen2WithMrope, frozen=True, kw_only=True):
    """Qwen2-VL, whose encoder is Qwen3-VL's under other names, without position embeddings and DeepStack."""

    model_type = "qwen2_vl"

    vision_config: _Qwen2VisionConfig = _Qwen2VisionConfig(hidden_size=1280, intermediate_size=5120)

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Here the encoder's width is `embed_dim`, and its `hidden_size` is the decoder's."""
        if not isinstance(vision := fields.get("vision_config"), dict):
            return fields
        sizes = convert(vision, _Qwen2VisionSizes, "vision_config")
        renamed = {"hidden_size": sizes.embed_dim, "intermediate_size": sizes.embed_dim * sizes.mlp_ratio}
        return fields | {"vision_config": vision | renamed}

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        name = name.replace("merger.mlp.0.", "merger.fc1.").replace("merger.mlp.2.", "merger.fc2.")
        return super().map_weights(rename(name, _QWEN2_TO_QWEN3), shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        return self.vision_config.image_info(self.image_token_id, preprocessor, origin)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return Qwen3VisionModel(self.vision_config, weights, info, max_tokens, self.hidden_size)


class _Qwen25VisionConfig(QwenVisionConfig, frozen=True, kw_only=True):
    hidden_act: Literal["silu", "swish"] = "silu"
    window_size: Positive = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)


class Qwen25Vl(_Qwen2WithMrope, frozen=True, kw_only=True):
    model_type = "qwen2_5_vl"

    vision_config: _Qwen25VisionConfig = _Qwen25VisionConfig()

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        info = self.vision_config.image_info(self.image_token_id, preprocessor, origin)
        if self.vision_config.window_size < info.cell:
            raise LaunchError(f"vision_config: window_size {self.vision_config.window_size} holds no whole token")
        return info

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return _Qwen25VisionModel(self, weights, info, max_tokens)


class _Qwen25VisionModel:
    """Qwen2.5-VL's encoder, in which most layers attend within square windows and a few attend to the whole image."""

    def __init__(self, config: Qwen25Vl, weights: Weights, info: ImageInfo, max_tokens: int) -> None:
        vision, hidden = config.vision_config, config.vision_config.hidden_size
        self._vision, self._info = vision, info
        self._vit = QwenVit(vision, weights, info, max_tokens, partial(_load_block, vision, weights))
        self.stage_groups = (self._vit.stages,)
        norm = partial(weights.ops.rms_norm, norm=weights.norm("visual.merger.ln_q", hidden, NORM_EPS))
        mlp, merged_size = ("visual.merger.mlp.0", "visual.merger.mlp.2"), hidden * info.merge_size**2
        self._merger = Merger(self._vit.stages, weights, norm, hidden, mlp, merged_size, config.hidden_size)

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Encodes one image, and returns its tokens' embeddings in row-major order.

        The patches are first reordered, so that the patches of each merged token are adjacent, and so are the tokens of
        each attention window. Each window is then one contiguous sequence for the attention kernel.
        """
        vision, info, vit = self._vision, self._info, self._vit
        columns, window = mm_item.width // info.cell, vision.window_size // info.cell
        # Sort the merged tokens by the attention window that each falls in.
        row, column = np.divmod(np.arange(mm_item.length, dtype=np.int32), columns)
        window_ids = row // window * columns + column // window
        order = np.argsort(window_ids, kind="stable")
        cu_window_seqlens = [0, *(np.cumsum(np.unique_counts(window_ids).counts) * info.merge_size**2).tolist()]
        positions = vit.patch_positions(row[order], column[order])
        x = yield from vit.embed_patches(mm_item, positions)
        for index, layer in enumerate(vit.layers):
            x = yield from vit.stages.run_attention(
                layer, x, [0, len(x)] if index in vision.fullatt_block_indexes else cu_window_seqlens, positions
            )
        x = yield from self._merger.merge(x)
        return x[np.argsort(order)]  # restores the tokens' row-major order


def _load_block(vision: _Qwen25VisionConfig, weights: Weights, prefix: str, rotary: Rotary) -> EncoderBlock:
    ops, hidden, intermediate = weights.ops, vision.hidden_size, vision.intermediate_size
    linear = partial(weights.linear, bias=True, role="unquantized")
    norm1, norm2 = (weights.norm(f"{prefix}.norm{index}", hidden, NORM_EPS) for index in (1, 2))
    up = weights.gated_linear(
        f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj", intermediate, hidden, bias=True, role="unquantized"
    )
    down = linear({f"{prefix}.mlp.down_proj": hidden}, intermediate)
    return EncoderBlock(
        rotary=rotary,
        norm=lambda x: ops.rms_norm(x, norm1),
        qkv=linear({f"{prefix}.attn.qkv": 3 * hidden}, hidden),
        output=linear({f"{prefix}.attn.proj": hidden}, hidden),
        mlp=lambda x: down(up.gated(ops.rms_norm(x, norm2), "silu"), residual=x),
        mlp_macs=3 * hidden * intermediate,
    )
