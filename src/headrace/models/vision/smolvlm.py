"""SmolVLM and Idefics3: a Llama that reads square tiles through a SigLIP tower."""

from functools import partial
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Heads, UngatedActivation
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem, TileLayout
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Epsilon
from headrace.models.families.llama import Llama
from headrace.models.loading.weight_mapping import Piece, Shape
from headrace.models.loading.weights import Weights
from headrace.models.vision.encoder import (
    Channels,
    Preprocessor,
    VisionTower,
    clip_block,
    flattened,
    normalized,
    patches_of,
    tower_heads,
)
from headrace.models.vision.passes import Encoding, Passes

_ROOT: Final = "model.vision_model"
_EMBED: Final = f"{_ROOT}.embeddings.patch_embedding"


class _Vision(Struct, frozen=True):
    hidden_size: Positive = 1152
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 16
    num_channels: Literal[3] = 3
    image_size: Positive = 224
    patch_size: Positive = 32
    hidden_act: Literal["gelu_pytorch_tanh", "gelu_new", "gelu"] = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    @property
    def heads(self) -> Heads:
        return tower_heads(self.hidden_size, self.num_attention_heads, 2)


class _Edge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(ge=1, le=1 << 16)]


class _Preprocessor(Preprocessor, frozen=True, kw_only=True):
    resample: Annotated[int, Meta(ge=0, le=5)] = 1
    image_mean: Channels = 0.5
    image_std: Channels = 0.5
    do_resize: bool = True
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_image_splitting: bool = True


class Idefics3(Llama, frozen=True, kw_only=True):
    model_type = "idefics3"
    preprocessor_fields = _Preprocessor

    vision_config: _Vision = _Vision()
    image_token_id: Annotated[int, Meta(ge=0)] = 128257
    scale_factor: Positive = 2

    def pieces(self, name: str, shape: Shape) -> list[Piece]:
        return [flattened(name, shape)] if name == f"{_EMBED}.weight" else super().pieces(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        given, patch = convert(preprocessor, _Preprocessor, origin), self.vision_config.patch_size
        tile = given.max_image_size.longest_edge
        if tile < patch or tile // patch % self.scale_factor:
            raise LaunchError(f"{origin}: max_image_size {tile} does not make whole tokens of {patch}-pixel patches")
        layout = TileLayout(tile, given.size.longest_edge if given.do_resize else None, given.do_image_splitting)
        return given.info(self.image_token_id, layout, patch, self.scale_factor)

    def build_tower(self, weights: Weights, info: ImageInfo, most_tokens: int) -> VisionTower:
        return _Tower(self, weights, info)


class SmolVlm(Idefics3, frozen=True, kw_only=True):
    model_type = "smolvlm"


class _Tower:
    def __init__(self, config: Idefics3, weights: Weights, info: ImageInfo) -> None:
        assert isinstance(info.layout, TileLayout)
        vision, ops = config.vision_config, weights.embedding_ops
        width, pixels, merged = vision.hidden_size, 3 * info.patch**2, vision.hidden_size * info.merge**2
        self._ops, self._info, self._side = ops, info, info.layout.tile // info.patch
        self._trained_side = vision.image_size // info.patch
        passes = Passes(vision.heads, self._side**2)
        self.passes = (passes,)

        embed = weights.linear({_EMBED: width}, pixels, bias=True, role="exact")
        self._embed = passes.stage(lambda context: embed(ops.given_rows(context, pixels)), pixels * width)
        places = {f"{_ROOT}.embeddings.position_embedding": self._trained_side**2}
        self._places = weights.linear(places, width, role="exact").weight
        curve: UngatedActivation = "gelu" if vision.hidden_act == "gelu" else "gelu_tanh"
        block = partial(clip_block, width=width, inner=vision.intermediate_size, eps=vision.layer_norm_eps, curve=curve)
        self._layers = [
            block(weights, f"{_ROOT}.encoder.layers.{layer}").add_to(passes, ops)
            for layer in range(vision.num_hidden_layers)
        ]
        norm = weights.layer_norm(f"{_ROOT}.post_layernorm", width, vision.layer_norm_eps)
        self._norm = passes.stage(lambda context: ops.layer_norm(ops.given_rows(context, width), norm), width)
        project = weights.linear({"model.connector.modality_projection.proj": config.hidden_size}, merged, role="exact")
        self._project = passes.stage(
            lambda context: project(ops.given_rows(context, merged)), merged * config.hidden_size
        )

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        side, trained, merge, (passes,) = self._side, self._trained_side, self._info.merge, self.passes
        patches = normalized(patches_of(mm_item, self._info.patch).reshape(side**2, 3, -1), self._info)
        x = yield from passes.each_row(self._embed, patches.reshape(side**2, -1))
        nearest = np.arange(side) * trained // side
        x += self._ops.read_rows(self._places, 0, trained**2)[(nearest[:, None] * trained + nearest).ravel()]
        for layer in self._layers:
            x = yield from passes.attend(layer, x, [0, len(x)])
        x = yield from passes.each_row(self._norm, x)
        squares = x.reshape(side // merge, merge, side // merge, -1).swapaxes(1, 2)
        return (yield from passes.each_row(self._project, squares.reshape(mm_item.length, -1)))
