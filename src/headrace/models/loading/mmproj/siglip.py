"""The mmproj files whose vision encoder is SigLIP."""

from typing import ClassVar, Final

from headrace.models.loading.mmproj.projector import Config, Projector

_LAYER: Final = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
}


def _outer_names(prefix: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{prefix}.embeddings.patch_embedding",
        "v.position_embd": f"{prefix}.embeddings.position_embedding",
        "v.post_ln": f"{prefix}.post_layernorm",
    }


class _Siglip(Projector):
    layer_names = _LAYER

    def read_config(self) -> Config:
        vision_config = {
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "image_size": self.keys.size("image_size"),
            "patch_size": self.patch_size,
            "layer_norm_eps": self.keys.get("attention.layer_norm_epsilon", float),
        }
        return {"vision_config": vision_config}


class Idefics3(_Siglip):
    """SmolVLM and Idefics3."""

    architectures: ClassVar = {"llama": "Idefics3ForConditionalGeneration"}
    placeholder = "<image>"
    outer_names = _outer_names("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"}
    layer_prefix = "model.vision_model.encoder.layers"

    def read_config(self) -> Config:
        return super().read_config() | {"scale_factor": self.keys.size("projector.scale_factor")}

    def read_image_processor(self) -> Config:
        # Older files do not state the longest edge. In the published image processors it is four tiles.
        tile = self.keys.size("image_size")
        return super().read_image_processor() | {
            "size": {"longest_edge": self.keys.size("preproc_image_size", 4 * tile)},
            "max_image_size": {"longest_edge": tile},
        }
