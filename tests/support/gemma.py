"""Tiny random Gemma 4 and multimodal Gemma 3 checkpoints, with the config fields of the published ones."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.vision import PLACEHOLDER, smolvlm_folder

SLIDING, FULL = "sliding_attention", "full_attention"
START, END = 49152, 49189  # `<global-img>` and `<fake_token_around_image>`, which frame an image in these models

# No size is a multiple of a SIMD width.
_TEXT = {
    "vocab_size": 331, "hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 6, "num_key_value_heads": 3,
    "head_dim": 14, "global_head_dim": 26, "num_global_key_value_heads": 2, "max_position_embeddings": 1024,
    "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "sliding_window": 21, "rms_norm_eps": 0.01,
    "final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
        SLIDING: {"rope_type": "default", "rope_theta": 70.0},
    },
}  # fmt: skip
# Each form's model type, and the fields of its decoder.
FORMS = {
    # As E2B and E4B.
    "embeddings": ("gemma4", _TEXT | {
        "hidden_size_per_layer_input": 10, "num_hidden_layers": 5, "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "use_bidirectional_attention": None,
    }),
    # As 26B-A4B.
    "experts": ("gemma4", _TEXT | {
        "attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 7, "top_k_experts": 3,
        "moe_intermediate_size": 19, "use_bidirectional_attention": "vision",
    }),
    # As 12B. Its last layer has full attention, although `layer_types` says otherwise.
    "unified": ("gemma4_unified", _TEXT | {
        "attention_k_eq_v": True, "layer_types": [SLIDING] * 3, "use_bidirectional_attention": "vision",
    }),
}  # fmt: skip
_GEMMA3_TEXT = {
    "hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 14,
    "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "sliding_window": 21, "query_pre_attn_scalar": 13,
    "max_position_embeddings": 1024,
}  # fmt: skip
_TOWER = {
    "hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 3,
    "num_key_value_heads": 3, "head_dim": 12, "patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 140,
    "rope_parameters": {"rope_type": "default", "rope_theta": 30.0},
}  # fmt: skip
_VISION = {
    "embeddings": _TOWER | {"use_clipped_linears": True},
    "experts": _TOWER | {"standardize": True, "num_key_value_heads": 1},
    "unified": {
        "patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 38, "output_proj_dims": 38, "mm_posemb_size": 70,
    },
    "gemma3": {
        "model_type": "siglip_vision_model", "hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2,
        "num_attention_heads": 3, "image_size": 36, "patch_size": 3, "vision_use_head": False,
    },
}  # fmt: skip
GEMMA4_PREPROCESSOR = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
GEMMA3_PREPROCESSOR = {"size": {"height": 36, "width": 36}, "do_pan_and_scan": None}
GEMMA3_IMAGE_TOKENS = 36
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text_config(form, **changes):
    model_type, text = FORMS[form]
    text = text | {"model_type": f"{model_type}_text", "architectures": [f"{_class_prefix(model_type)}ForCausalLM"]}
    return text | {"vocab_size_per_layer_input": changes.get("vocab_size", text["vocab_size"])} | changes


def write_text(folder, form, seed=0, dtype=torch.bfloat16, **changes):
    return _write(folder, text_config(form, **changes), seed, dtype)


def write_multimodal(folder, form, seed=0, vocab_size=49280, tokens=(PLACEHOLDER, START, END)):
    """`form` is one of `FORMS`, or "gemma3". The checkpoint gets SmolVLM's tokenizer."""
    names = ("image", "boi", "eoi")
    if form == "gemma3":
        model_type, text, preprocessor = form, _GEMMA3_TEXT | {"vocab_size": vocab_size}, GEMMA3_PREPROCESSOR
        config = {f"{name}_token_index": token for name, token in zip(names, tokens, strict=True)}
        config["mm_tokens_per_image"] = GEMMA3_IMAGE_TOKENS
    else:
        model_type, text, preprocessor = FORMS[form][0], text_config(form, vocab_size=vocab_size), GEMMA4_PREPROCESSOR
        config = {f"{name}_token_id": token for name, token in zip(names, tokens, strict=True)} | {"audio_config": None}
    config |= {"model_type": model_type, "architectures": [f"{_class_prefix(model_type)}ForConditionalGeneration"]}
    _write(folder, config | {"text_config": text, "vision_config": _VISION[form]}, seed, torch.bfloat16)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smolvlm_folder() / name, folder / name)
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("MARKER", marker_of(form)))
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": preprocessor}))
    return folder


def marker_of(form):
    return "<global-img>" if form == "gemma3" else "<image>"


def add_tensors(folder, shapes):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(shape) for name, shape in shapes.items()}, path, {"format": "pt"})


def _class_prefix(model_type):
    return model_type.title().replace("_", "")


def _write(folder, config, seed, dtype):
    """Saves random weights under transformers' published names, and `config` as it is."""
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(model_class.config_class(**json.loads(json.dumps(config))))
    random, norms_add_one = torch.Generator().manual_seed(seed), config["model_type"] == "gemma3"
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=random)
        if name.endswith(("_min", "_max")):  # narrow enough that many values are clamped
            values = (1.5 + values / 4) * (-1 if name.endswith("_min") else 1)
        elif tensor.ndim > 1:
            values *= 1.5 / (tensor[0].numel() if tensor.ndim == 4 else tensor.shape[-1]) ** 0.5
        else:
            is_centered = name.endswith("bias") or (norms_add_one and "vision_tower" not in name)
            # Gemma 4 does not scale its attention scores, so its queries are kept small.
            values = (values / 4 + (not is_centered)) * (0.5 if "q_norm" in name else 1)
        tensor.copy_(values)
    model.to(dtype).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
