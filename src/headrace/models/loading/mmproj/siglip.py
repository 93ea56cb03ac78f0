"""The mmproj files whose vision encoder is SigLIP."""

from typing import ClassVar, Final

from headrace.models.loading.gguf.lazy_tensors import LazyTensor, without_norm_offset
from headrace.models.loading.mmproj.projector import Config, VitProjector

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


class _Siglip(VitProjector):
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
    special_tokens: ClassVar = {"image_token_id": ("<image>",)}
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


class Gemma3(_Siglip):
    architectures: ClassVar = {"gemma3": "Gemma3ForConditionalGeneration"}
    special_tokens: ClassVar = {
        # Some files cut the vocabulary just before the image token. Any token that prompts do not use can replace it.
        "image_token_index": ("<image_soft_token>", "<mask>"),
        "boi_token_index": ("<start_of_image>",),
        "eoi_token_index": ("<end_of_image>",),
    }
    outer_names = _outer_names("vision_tower") | {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight"
    }
    layer_prefix = "vision_tower.encoder.layers"

    def read_config(self) -> Config:
        tokens_per_side = self.keys.size("image_size") // self.patch_size // self.keys.size("projector.scale_factor", 4)
        return super().read_config() | {"mm_tokens_per_image": tokens_per_side**2}

    def take_changed_tensors(self) -> dict[str, LazyTensor]:
        norm = self.take("mm.soft_emb_norm.weight", (self.hidden_size,))
        return {"multi_modal_projector.mm_soft_emb_norm.weight": without_norm_offset(norm)}
