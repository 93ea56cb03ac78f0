"""CLIP's image encoder. Its input is another encoder's feature map, in place of its own patch embeddings."""

import math
from typing import Final, Literal

import numpy as np
from msgspec import Struct

from headrace.backends.ops import HeadShape
from headrace.config.field_types import Positive
from headrace.models.architecture import Epsilon
from headrace.models.vision.chunking import Encoding, FloatArray, StageGroup
from headrace.models.vision.encoder import add_rowwise_stage, load_clip_block, vision_heads
from headrace.models.vision.grids import resize_bicubic
from headrace.models.weights.loader import Weights

PREFIX: Final = "model.vision_model"


class ClipConfig(Struct, frozen=True):
    hidden_size: Positive = 1024
    intermediate_size: Positive = 4096
    num_hidden_layers: Positive = 24
    num_attention_heads: Positive = 16
    image_size: Positive = 224
    patch_size: Positive = 14
    hidden_act: Literal["quick_gelu"] = "quick_gelu"
    layer_norm_eps: Epsilon = 1e-5

    @property
    def heads(self) -> HeadShape:
        return vision_heads(self.hidden_size, self.num_attention_heads, 2)


class Clip:
    """CLIP's ViT. It prepends a class token, and resizes its position embeddings to fit the input grid."""

    def __init__(self, config: ClipConfig, weights: Weights, stages: StageGroup) -> None:
        ops, hidden, eps = weights.embedding_ops, config.hidden_size, config.layer_norm_eps
        self._ops, self._stages = ops, stages
        self._class_embedding = weights.host_vector(f"{PREFIX}.embeddings.class_embedding", hidden)
        self._num_positions = (config.image_size // config.patch_size) ** 2 + 1
        positions = {f"{PREFIX}.embeddings.position_embedding": self._num_positions}
        self._position_embedding = weights.linear(positions, hidden, role="unquantized").weight
        norm = weights.layer_norm(f"{PREFIX}.pre_layrnorm", hidden, eps)
        self._norm = add_rowwise_stage(stages, ops, lambda x: ops.layer_norm(x, norm), hidden, 1)
        prefixes = (f"{PREFIX}.transformer.layers.{layer}" for layer in range(config.num_hidden_layers))
        blocks = (
            load_clip_block(weights, prefix, hidden, config.intermediate_size, eps, config.hidden_act)
            for prefix in prefixes
        )
        self._layers = [block.add_to(stages, ops) for block in blocks]

    def encode(self, features: FloatArray) -> Encoding:
        """Maps [side * side, hidden] to the same shape. The class token's output is dropped."""
        positions = self._ops.read_rows(self._position_embedding, 0, self._num_positions)
        x = np.vstack(
            [self._class_embedding + positions[0], features + resize_bicubic(positions[1:], math.isqrt(len(features)))]
        )
        x = yield from self._stages.run_rowwise(self._norm, x)
        for layer in self._layers:
            x = yield from self._stages.run_attention(layer, x, [0, len(x)])
        return x[1:]
