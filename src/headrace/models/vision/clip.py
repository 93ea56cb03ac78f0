"""CLIP's image encoder, over another encoder's grid in place of patches of its own."""

import math
from typing import Final, Literal

import numpy as np
from msgspec import Struct

from headrace.backends.ops import Heads
from headrace.config.server_args import Positive
from headrace.models.architecture import Epsilon
from headrace.models.loading.weights import Weights
from headrace.models.vision.encoder import clip_block, row_stage, tower_heads
from headrace.models.vision.grids import resized
from headrace.models.vision.passes import Encoding, Passes, Rows

ROOT: Final = "model.vision_model"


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
    def heads(self) -> Heads:
        return tower_heads(self.hidden_size, self.num_attention_heads, 2)


class Clip:
    def __init__(self, config: ClipConfig, weights: Weights, passes: Passes) -> None:
        ops, width, eps = weights.embedding_ops, config.hidden_size, config.layer_norm_eps
        self._ops, self._passes = ops, passes
        self._class = weights.host_vector(f"{ROOT}.embeddings.class_embedding", width)
        self._place_count = (config.image_size // config.patch_size) ** 2 + 1
        places = {f"{ROOT}.embeddings.position_embedding": self._place_count}
        self._places = weights.linear(places, width, role="exact").weight
        norm = weights.layer_norm(f"{ROOT}.pre_layrnorm", width, eps)
        self._norm = row_stage(passes, ops, lambda x: ops.layer_norm(x, norm), width, 1)
        layers = (f"{ROOT}.transformer.layers.{layer}" for layer in range(config.num_hidden_layers))
        blocks = (clip_block(weights, at, width, config.intermediate_size, eps, config.hidden_act) for at in layers)
        self._layers = [block.add_to(passes, ops) for block in blocks]

    def encode(self, grid: Rows) -> Encoding:
        """The class token's row is left out."""
        places = self._ops.read_rows(self._places, 0, self._place_count)
        x = np.vstack([self._class + places[0], grid + resized(places[1:], math.isqrt(len(grid)))])
        x = yield from self._passes.each_row(self._norm, x)
        for layer in self._layers:
            x = yield from self._passes.attend(layer, x, [0, len(x)])
        return x[1:]
