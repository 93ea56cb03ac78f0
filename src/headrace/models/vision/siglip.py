"""SigLIP's vision transformer, which SmolVLM and Gemma 3 use. It takes a square image of a fixed size."""

from typing import Literal

import numpy as np
from msgspec import Struct

from headrace.backends.ops import HeadShape, UngatedActivation
from headrace.config.field_types import Positive
from headrace.core.multimodal import ImageInfo, MultiModalItem
from headrace.models.architecture import Epsilon
from headrace.models.vision.chunking import Encoding, StageGroup
from headrace.models.vision.encoder import (
    add_rowwise_stage,
    extract_patches,
    load_clip_block,
    normalize_patches,
    vision_heads,
)
from headrace.models.weights.loader import Weights


class SiglipConfig(Struct, frozen=True):
    hidden_size: Positive = 768
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 12
    num_channels: Literal[3] = 3
    image_size: Positive = 224
    patch_size: Positive = 16
    hidden_act: Literal["gelu_pytorch_tanh", "gelu_new", "gelu"] = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    @property
    def heads(self) -> HeadShape:
        return vision_heads(self.hidden_size, self.num_attention_heads, 2)


class SiglipEncoder:
    """Encodes images of `side` by `side` patches. A family adds the stages of its own projector to `stages`."""

    def __init__(self, config: SiglipConfig, weights: Weights, prefix: str, info: ImageInfo, side: int) -> None:
        ops, hidden, eps = weights.embedding_ops, config.hidden_size, config.layer_norm_eps
        self._ops, self._info, self._side = ops, info, side
        self._trained_side = config.image_size // info.patch_size
        self.stages = stages = StageGroup(config.heads, side**2)

        patch_values = 3 * info.patch_size**2
        embed = weights.linear({f"{prefix}.embeddings.patch_embedding": hidden}, patch_values, True, "unquantized")
        self._patch_embed = add_rowwise_stage(stages, ops, embed, patch_values, hidden)
        positions = {f"{prefix}.embeddings.position_embedding": self._trained_side**2}
        self._position_embedding = weights.linear(positions, hidden, role="unquantized").weight
        activation: UngatedActivation = "gelu" if config.hidden_act == "gelu" else "gelu_tanh"
        blocks = (
            load_clip_block(
                weights, f"{prefix}.encoder.layers.{layer}", hidden, config.intermediate_size, eps, activation
            )
            for layer in range(config.num_hidden_layers)
        )
        self._layers = [block.add_to(stages, ops) for block in blocks]
        norm = weights.layer_norm(f"{prefix}.post_layernorm", hidden, eps)
        self._norm = add_rowwise_stage(stages, ops, lambda x: ops.layer_norm(x, norm), hidden, 1)

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Returns the features of each patch, row by row: [side * side, hidden]."""
        side, trained, stages = self._side, self._trained_side, self.stages
        patches = normalize_patches(extract_patches(mm_item, self._info.patch_size).reshape(side**2, 3, -1), self._info)
        x = yield from stages.run_rowwise(self._patch_embed, patches.reshape(side**2, -1))
        # The position embeddings may have been trained on a grid of another size. With both grids laid over the image,
        # each patch takes the embedding of the trained grid's cell that its top left corner falls in.
        nearest = np.arange(side) * trained // side
        position_table = self._ops.read_rows(self._position_embedding, 0, trained**2)
        x += position_table[(nearest[:, None] * trained + nearest).ravel()]
        for layer in self._layers:
            x = yield from stages.run_attention(layer, x, [0, len(x)])
        return (yield from stages.run_rowwise(self._norm, x))
