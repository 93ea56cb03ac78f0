"""Tiny random vision-language models, test images, and transformers' output for them."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PLACEHOLDER = 49190  # `<image>`; both tiny models have SmolVLM's tokenizer

TEXT_CONFIG = {
    "vocab_size": 49280,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
# As in SmolVLM-2B, a tile has edge pixels that fill no patch, though their area exceeds a token's.
_SMOL_VISION = {
    "hidden_size": 36,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 48,
    "patch_size": 7,
}
SMOL_PREPROCESSOR = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 48}}
_QWEN_VISION = {
    "depth": 3,
    "hidden_size": 40,
    "intermediate_size": 52,
    "num_heads": 2,
    "out_hidden_size": 48,
    "patch_size": 3,
    "window_size": 18,
    "fullatt_block_indexes": [1],
}
QWEN_PREPROCESSOR = {"patch_size": 3, "min_pixels": 144, "max_pixels": 160 * 160}
# Like SmolVLM2's, this template reads only lists of parts.
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<global-img><image><global-img>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def smolvlm_folder(*patterns):
    return Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", *patterns], ignore_patterns="*/*"))


def write_tiny_smolvlm(folder, seed=0):
    config = transformers.Idefics3Config(
        text_config=TEXT_CONFIG, vision_config=dict(_SMOL_VISION), image_token_id=PLACEHOLDER, scale_factor=3
    )
    write_model(folder, transformers.Idefics3ForConditionalGeneration(config), seed)
    shutil.copyfile(smolvlm_folder() / "chat_template.json", folder / "chat_template.json")
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": SMOL_PREPROCESSOR}))
    return folder


def write_tiny_qwen(folder, seed=0):
    text = TEXT_CONFIG | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=dict(_QWEN_VISION), image_token_id=PLACEHOLDER
    )
    write_model(folder, transformers.Qwen2_5_VLForConditionalGeneration(config), seed)
    (folder / "chat_template.jinja").write_text(_QWEN_TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN_PREPROCESSOR))
    return folder


def write_flat_qwen(current, folder):
    """Copies a checkpoint with the published, flat config and transformers' in-memory tensor names."""
    shutil.copytree(current, folder)
    rope = {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    identity = {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "model_type": "qwen2_5_vl"}
    config = identity | TEXT_CONFIG | rope | {"vision_config": _QWEN_VISION, "image_token_id": PLACEHOLDER}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_oracle(current).to(torch.bfloat16).state_dict()
    assert tensors.keys() != load_file(current / "model.safetensors").keys()
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_model(folder, model, seed):
    """Saves `model` with random weights large enough that attention is sharp and every patch matters."""
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=random)
        if parameter.ndim > 1:
            parameter.data = values * 1.5 / parameter[0].numel() ** 0.5
        else:
            parameter.data = values / 4 + name.endswith("weight")
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smolvlm_folder() / name, folder / name)


def load_oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def smol_inputs(tokenizer, text, images, preprocessor=SMOL_PREPROCESSOR, tile_tokens=4):
    processor = transformers.Idefics3Processor(Idefics3ImageProcessorPil(**preprocessor), tokenizer, tile_tokens)
    return dict(processor(text=text, images=images, return_tensors="pt"))


def qwen_inputs(tokenizer, text, images):
    """Qwen's own processor needs torchvision, for videos."""
    inputs = dict(Qwen2VLImageProcessorPil(**QWEN_PREPROCESSOR)(images, return_tensors="pt"))
    counts = [*(inputs["image_grid_thw"].prod(1) // 4).tolist(), 0]
    text = "".join(piece + "<image>" * count for piece, count in zip(text.split("<image>"), counts, strict=True))
    return inputs | {"input_ids": torch.tensor([tokenizer.encode(text)])}


def expected_logprobs(oracle, inputs, output_ids):
    """Returns the oracle's logprob of every token but the first."""
    ids = torch.cat([inputs["input_ids"][0], torch.tensor(output_ids)])
    extra = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    if "image_grid_thw" in extra:
        extra["mm_token_type_ids"] = (ids[None, :-1] == oracle.config.image_token_id).int()
    with torch.no_grad():
        return (
            oracle(input_ids=ids[None, :-1], **extra).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()
        )


def noise(width, height, seed=0):
    """Returns an image of coarse random blotches, which survive resizing."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 4 + 1, width // 4 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()
