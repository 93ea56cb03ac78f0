"""Tiny random checkpoints of the families that read images, with a byte-level tokenizer of a few hundred tokens."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support import gemma

SPECIAL_TOKENS = ["<|im_end|>", "<|image_pad|>", "<image>"]
END, IMAGE_PAD, IMAGE = range(257, 260)

_TEXT = {
    "vocab_size": 260, "hidden_size": 36, "intermediate_size": 28, "num_hidden_layers": 3, "num_attention_heads": 3,
    "num_key_value_heads": 1, "max_position_embeddings": 1024, "eos_token_id": END, "bos_token_id": None,
    "pad_token_id": None,
}  # fmt: skip
_ROPE = {"rope_type": "default", "rope_theta": 50.0}
_QWEN2_TEXT = _TEXT | {"num_hidden_layers": 1, "rope_parameters": _ROPE | {"mrope_section": [1, 2, 3]}}
_QWEN3_TEXT = _TEXT | {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [5, 2, 1]}}
_QWEN35_TEXT = _QWEN3_TEXT | {
    "vocab_size": 272,  # transformers adds special tokens to this family's tokenizer
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 6,
    "rope_parameters": _ROPE | {"mrope_section": [3, 2, 1], "partial_rotary_factor": 0.75},
}  # fmt: skip
_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
_QWEN_VISION = {"depth": 3, "hidden_size": 24, "intermediate_size": 20, "num_heads": 2, "patch_size": 3}
_QWEN35_VISION = _QWEN_VISION | {"out_hidden_size": 36, "num_position_embeddings": 25}
_QWEN3_VISION = _QWEN35_VISION | {"deepstack_visual_indexes": [0, 2]}
_NORMALIZATION = {"image_mean": [0.5, 0.25, 0.75], "image_std": [0.5, 0.25, 0.375]}
QWEN_PIXELS = {"size": {"shortest_edge": 144, "longest_edge": 60 * 60}}
_QWEN_PROCESSOR = _NORMALIZATION | QWEN_PIXELS | {"patch_size": 3}


def _qwen(text, vision):
    return {"text_config": text, "vision_config": vision, "image_token_id": IMAGE_PAD}, _QWEN_PROCESSOR


# For each `model_type`, the config and the image processor's settings.
QWEN_FAMILIES = {
    "qwen2_vl": _qwen(
        _QWEN2_TEXT, {"depth": 3, "embed_dim": 24, "hidden_size": 36, "mlp_ratio": 2, "num_heads": 2, "patch_size": 3}
    ),
    "qwen2_5_vl": _qwen(_QWEN2_TEXT, _QWEN_VISION | {"out_hidden_size": 36, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen(_QWEN3_TEXT, _QWEN3_VISION),
    "qwen3_vl_moe": _qwen(_QWEN3_TEXT | _MOE, _QWEN3_VISION),
    "qwen3_5": _qwen(_QWEN35_TEXT, _QWEN35_VISION),
    "qwen3_5_moe": _qwen(_QWEN35_TEXT | _MOE | {"shared_expert_intermediate_size": 13}, _QWEN35_VISION),
}
_SIGLIP = {
    "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24,
    "patch_size": 4,
}  # fmt: skip
# Each of these is a family's image token, and then the tokens that start and end an image. They follow SPECIAL_TOKENS.
_GEMMA3_TOKENS = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
_GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
_GEMMA_TEXT = _TEXT | {"vocab_size": 263, "pad_token_id": END, "head_dim": 12, "query_pre_attn_scalar": 12}
_GEMMA4_TOWER = {
    "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 12, "patch_size": 2, "position_embedding_size": 210,
    "use_clipped_linears": True, "standardize": True,
}  # fmt: skip
GEMMA4_TOKEN_LIMIT = {"max_soft_tokens": 70}


def _gemma4(form, vision, audio=None):
    text = gemma.text_config(
        form, vocab_size=263, hidden_size=12, intermediate_size=8, eos_token_id=END, pad_token_id=0
    )
    del text["architectures"]
    fields = {"text_config": text, "vision_config": vision, "audio_config": audio}
    tokens = {"image_token_id": 260, "boi_token_id": 261, "eoi_token_id": 262}
    return fields | tokens, GEMMA4_TOKEN_LIMIT | {"patch_size": 2, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}


IMAGE_FAMILIES = QWEN_FAMILIES | {
    "idefics3": (
        {"text_config": _TEXT | {"num_hidden_layers": 1, "architectures": ["VLlama3ForCausalLM"]},
         "vision_config": _SIGLIP, "image_token_id": IMAGE, "pad_token_id": END},
        _NORMALIZATION | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
    ),
    "gemma3": (
        {"text_config": _GEMMA_TEXT | {"num_hidden_layers": 1}, "vision_config": _SIGLIP | {"vision_use_head": False},
         "mm_tokens_per_image": 9, "image_token_index": 260, "boi_token_index": 261, "eoi_token_index": 262},
        _NORMALIZATION | {"image_seq_length": 9},
    ),
    "gemma4": _gemma4("embeddings", _GEMMA4_TOWER),
    "gemma4_unified": _gemma4(
        "unified", {"patch_size": 2, "mm_embed_dim": 12, "output_proj_dims": 12, "mm_posemb_size": 70},
        {"audio_embed_dim": 8},
    ),
}  # fmt: skip


def write_family(folder, family, seed=0):
    """The weights are large enough that attention is sharp and every patch matters."""
    fields, processor = json.loads(json.dumps(IMAGE_FAMILIES[family]))
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **fields))
    random = np.random.default_rng(seed)
    for name, parameter in sorted(model.named_parameters()):
        values = torch.from_numpy(random.standard_normal(parameter.shape, np.float32))
        if parameter.ndim > 1:
            inputs = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
            parameter.data = values * 1.2 / inputs**0.5
        else:
            # A norm's weight starts at 1, or at 0 in a family that adds 1 to it.
            parameter.data = values / 4 + (parameter.data if name.endswith("weight") else 0)
    for name, buffer in sorted(model.named_buffers()):
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):  # the bounds are narrow enough to clamp values
            buffer.copy_(torch.tensor(random.uniform(1, 2, buffer.shape)) * (-1 if name.endswith("_min") else 1))
    model.to(torch.bfloat16).save_pretrained(folder)
    save_file(_as_published(family, load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    byte_tokenizer(
        {"gemma3": _GEMMA3_TOKENS, "gemma4": _GEMMA4_TOKENS}.get(family.removesuffix("_unified"), [])
    ).save_pretrained(folder)
    return folder


def _as_published(family, tensors):
    """Transformers now saves two of the families in another layout than their published checkpoints have."""
    if family == "gemma3":
        return {name.replace("vision_tower.", "vision_tower.vision_model."): tensors[name] for name in tensors}
    if family == "qwen3_vl_moe":
        return tensors | {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    return tensors


def byte_tokenizer(extra_tokens=()):
    """A GGUF file must have a merge, so there is one."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "zz"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("z", "z")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *extra_tokens])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[0])


def qwen_inputs(text, images):
    """Returns transformers' inputs. Qwen's own processor needs torchvision, for videos."""
    inputs = dict(Qwen2VLImageProcessorPil(**_QWEN_PROCESSOR)(images, return_tensors="pt"))
    counts, marker = [*(inputs["image_grid_thw"].prod(1) // 4).tolist(), 0], "<|image_pad|>"
    text = "".join(piece + marker * count for piece, count in zip(text.split(marker), counts, strict=True))
    return inputs | {"input_ids": torch.tensor([byte_tokenizer().encode(text)])}


def prompt_for(family):
    """Returns a raw prompt for two images."""
    markers = {"idefics3": "<image>", "gemma3": "<start_of_image>", "gemma4": "<|image|>"}
    marker = markers.get(family.removesuffix("_unified"), "<|image_pad|>")
    return f"Compare {marker} with {marker}."
