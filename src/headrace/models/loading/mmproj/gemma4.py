"""The mmproj files of Gemma 4, with a vision transformer or, in the Unified models, without one."""

from functools import partial
from typing import ClassVar, Final

import numpy as np

from headrace.backends.ops import HostArray
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, computed
from headrace.models.loading.mmproj.projector import Config, Projector, VitProjector

_TOWER: Final = "model.vision_tower"
_EMBEDDER: Final = "model.vision_embedder"
_PROJECTION: Final = {"mm.input_projection": "model.embed_vision.embedding_projection"}
_LINEARS: Final = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "attn_out": "self_attn.o_proj",
}
_BOUNDS: Final = ("input_min", "input_max", "output_min", "output_max")


class _Gemma4Projector(Projector):
    special_tokens: ClassVar = {
        "image_token_id": ("<|image|>",),
        "boi_token_id": ("<|image>",),
        "eoi_token_id": ("<image|>",),
    }

    @property
    def patch_fields(self) -> Config:
        """The fields that the vision encoder and the image processor share."""
        return {"patch_size": self.patch_size, "pooling_kernel_size": self.keys.size("projector.scale_factor", 3)}

    def read_config(self) -> Config:
        self.keys.ignore("image_size")
        eps = self.keys.get("attention.layer_norm_epsilon", float)
        # No key says whether an image's tokens attend to each other in both directions. They do in all published
        # models but E2B and E4B, which are the ones with per-layer embeddings.
        is_causal = self.text_keys.count("embedding_length_per_layer_input", 0)
        return {
            "vision_config": self.patch_fields | self.read_vision_config() | {"rms_norm_eps": eps},
            "use_bidirectional_attention": None if is_causal else "vision",
        }

    def read_vision_config(self) -> Config:
        raise NotImplementedError

    def read_image_processor(self) -> Config:
        return super().read_image_processor() | self.patch_fields

    @property
    def num_positions(self) -> int:
        """The position embeddings are [2 (x, y), positions, hidden]."""
        table = self.raw_tensor("v.position_embd.weight")
        table.expect_shape((2, *table.shape[-2:-1], self.hidden_size))
        return table.shape[-2]


class Gemma4(_Gemma4Projector, VitProjector):
    architectures: ClassVar = {"gemma4": "Gemma4ForConditionalGeneration"}
    outer_names: ClassVar = _PROJECTION | {
        "v.position_embd.weight": f"{_TOWER}.patch_embedder.position_embedding_table",
        "v.std_bias": f"{_TOWER}.std_bias",
        "v.std_scale": f"{_TOWER}.std_scale",
    }
    layer_names: ClassVar = {
        **_LINEARS,
        **{f"{name}.{bound}": f"{module}.{bound}" for name, module in _LINEARS.items() for bound in _BOUNDS},
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    layer_prefix = f"{_TOWER}.encoder.layers"

    def read_vision_config(self) -> Config:
        return {
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_heads,
            "head_dim": self.hidden_size // self.num_heads,
            "position_embedding_size": self.num_positions,
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in self.raw_tensors,
            "standardize": "v.std_bias" in self.raw_tensors,
        }

    def take_changed_tensors(self) -> dict[str, LazyTensor]:
        hidden, patch = self.hidden_size, self.patch_size
        raw = self.take("v.patch_embd.weight", (hidden, 3, patch, patch))
        restored = computed((hidden, 3 * patch**2), partial(_channels_last, patch), raw)
        return {f"{_TOWER}.patch_embedder.input_proj.weight": restored}


class Gemma4Unified(_Gemma4Projector):
    architectures: ClassVar = {"gemma4": "Gemma4UnifiedForConditionalGeneration"}
    outer_names: ClassVar = _PROJECTION | {
        "v.patch_embd.bias": f"{_EMBEDDER}.patch_dense.bias",
        "v.patch_norm.2": f"{_EMBEDDER}.patch_ln2",
        "v.patch_norm.3": f"{_EMBEDDER}.pos_norm",
    }

    def read_vision_config(self) -> Config:
        for key in "block_count", "attention.head_count":
            self.keys.expect(key, 0)
        width = self.hidden_size
        return {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": self.num_positions}

    def take_changed_tensors(self) -> dict[str, LazyTensor]:
        """The converter also moves the position embeddings' axis for x and y to the front."""
        hidden, positions = self.hidden_size, self.num_positions
        side = self.patch_size * self.patch_fields["pooling_kernel_size"]
        table = self.take("v.position_embd.weight", (2, positions, hidden))
        tensors = {"pos_embedding": computed((positions, 2, hidden), lambda values: values.swapaxes(0, 1), table)}
        for name, published, shape in (
            ("v.patch_embd.weight", "patch_dense.weight", (hidden, 3 * side**2)),
            ("v.patch_norm.1.weight", "patch_ln1.weight", (3 * side**2,)),
            ("v.patch_norm.1.bias", "patch_ln1.bias", (3 * side**2,)),
        ):
            tensors[published] = computed(shape, partial(_channels_last, side), self.take(name, shape))
        return {f"{_EMBEDDER}.{name}": tensor for name, tensor in tensors.items()}


def _channels_last(side: int, values: HostArray) -> HostArray:
    """The converter orders the values for a square of pixels as [channel, y, x], and Gemma 4 as [y, x, channel]."""
    return np.moveaxis(values.reshape(-1, 3, side**2), 1, 2)
