"""The mmproj files of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from typing import ClassVar, Final

import numpy as np

from headrace.core.errors import LaunchError
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, as_stored, computed
from headrace.models.loading.mmproj.projector import Config, VitProjector

_FRAMES: Final = 2  # the converter accepts no other `temporal_patch_size`
_LAYER: Final = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}


class _QwenProjector(VitProjector):
    special_tokens: ClassVar = {"image_token_id": ("<|image_pad|>",)}
    layer_prefix = "visual.blocks"
    # Few files state the limits on an image's area. These are the limits of the published image processor.
    pixel_limits: ClassVar[tuple[int, int]] = (3136, 12845056)

    def read_config(self) -> Config:
        # The converter fills these with a constant and with the text model's epsilon.
        self.keys.ignore("image_size", "attention.layer_norm_epsilon")
        return {"vision_config": self.read_vision_config()}

    def read_vision_config(self) -> Config:
        return {
            "depth": self.num_layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_heads": self.num_heads,
            "patch_size": self.patch_size,
            "spatial_merge_size": self.keys.size("spatial_merge_size", 2),
            "temporal_patch_size": _FRAMES,
        }

    def read_image_processor(self) -> Config:
        fewest, most = self.pixel_limits
        return super().read_image_processor() | {
            "size": {
                "shortest_edge": self.keys.size("image_min_pixels", fewest),
                "longest_edge": self.keys.size("image_max_pixels", most),
            },
            "patch_size": self.patch_size,
            "merge_size": self.keys.size("spatial_merge_size", 2),
            "temporal_patch_size": _FRAMES,
        }

    def take_changed_tensors(self) -> dict[str, LazyTensor]:
        """The converter splits the patch embedding by frame, and for Qwen2 also the fused QKV projections."""
        hidden, patch = self.hidden_size, self.patch_size
        frames = [self.take(f"v.patch_embd.weight{suffix}", (hidden, 3, patch, patch)) for suffix in ("", ".1")]
        shape = hidden, 3, _FRAMES, patch, patch
        tensors = {"visual.patch_embed.proj.weight": computed(shape, lambda *each: np.stack(each, axis=2), *frames)}
        for layer in range(self.num_layers) if "v.blk.0.attn_q.weight" in self.raw_tensors else ():
            for suffix, inputs in ("weight", (hidden,)), ("bias", ()):
                parts = [self.take(f"v.blk.{layer}.attn_{part}.{suffix}", (hidden, *inputs)) for part in "qkv"]
                fused = computed((3 * hidden, *inputs), lambda *each: np.concatenate(each), *parts)
                tensors[f"visual.blocks.{layer}.attn.qkv.{suffix}"] = fused
        return tensors


class Qwen2Vl(_QwenProjector):
    architectures: ClassVar = {"qwen2vl": "Qwen2VLForConditionalGeneration"}
    outer_names: ClassVar = {
        "v.post_ln": "visual.merger.ln_q",
        "mm.0": "visual.merger.mlp.0",
        "mm.2": "visual.merger.mlp.2",
    }
    layer_names: ClassVar = _LAYER | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}

    def read_vision_config(self) -> Config:
        sizes = {"embed_dim": self.hidden_size, "mlp_ratio": self.intermediate_size // self.hidden_size}
        return super().read_vision_config() | sizes


class Qwen25Vl(_QwenProjector):
    architectures: ClassVar = {"qwen2vl": "Qwen2_5_VLForConditionalGeneration"}
    outer_names = Qwen2Vl.outer_names
    layer_names: ClassVar = _LAYER | {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}

    def read_vision_config(self) -> Config:
        period = self.keys.size("n_wa_pattern")
        return super().read_vision_config() | {
            "window_size": self.keys.size("window_size", 112),
            "fullatt_block_indexes": list(range(period - 1, self.num_layers, period)),
        }


class Qwen3Vl(_QwenProjector):
    architectures: ClassVar = {
        "qwen3vl": "Qwen3VLForConditionalGeneration",
        "qwen3vlmoe": "Qwen3VLMoeForConditionalGeneration",
        "qwen35": "Qwen3_5ForConditionalGeneration",
        "qwen35moe": "Qwen3_5MoeForConditionalGeneration",
    }
    outer_names: ClassVar = {
        "v.patch_embd.bias": "visual.patch_embed.proj.bias",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
    layer_names: ClassVar = _LAYER | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    pixel_limits = (65536, 16777216)

    def read_vision_config(self) -> Config:
        layers, expected = self._deepstack_layers(), self.text_keys.count("n_deepstack_layers", 0)
        if len(layers) != expected:
            raise LaunchError(
                f"{self.path} is for another model: it has {len(layers)} DeepStack layers, not {expected}"
            )
        return super().read_vision_config() | {
            "num_position_embeddings": self.raw_tensor("v.position_embd.weight").shape[0],
            "deepstack_visual_indexes": layers,
        }

    def take_changed_tensors(self) -> dict[str, LazyTensor]:
        """The converter also numbers the DeepStack mergers by the layer that each reads."""
        tensors = super().take_changed_tensors()
        for level, layer in enumerate(self._deepstack_layers()):
            for module, published in ("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"):
                for suffix in "weight", "bias":
                    name = f"v.deepstack.{layer}.{module}.{suffix}"
                    tensors[f"visual.deepstack_merger_list.{level}.{published}.{suffix}"] = as_stored(
                        self.take(name, self.raw_tensor(name).shape)
                    )
        return tensors

    def _deepstack_layers(self) -> list[int]:
        return np.flatnonzero(self.keys.per_layer("is_deepstack_layers", self.num_layers, 0)).tolist()
