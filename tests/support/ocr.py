"""A tiny random Unlimited-OCR, and transformers' output for it."""

import importlib
import json
import sys
from functools import cache
from unittest.mock import Mock, patch

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import vision

WINDOW = 21
TEXT_CONFIG = {
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "routed_scaling_factor": 1.5,
}
# The global view has the 18 x 18 patches of training, and a tile has 10 x 10. Neither is a multiple of SAM's window or
# of the patches in a token.
VISION_CONFIG = {
    "sam_config": {
        "hidden_size": 24,
        "output_channels": 10,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "image_size": 54,
        "patch_size": 3,
        "window_size": 4,
        "global_attn_indexes": [1],
        "mlp_dim": 36,
        "downsample_channels": [14, 20],
    },
    "encoder_config": {
        "hidden_size": 20,
        "intermediate_size": 28,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
    },
}
PREPROCESSOR = {"size": {"height": 54, "width": 54}, "tile_size": 31, "max_patches": 6}


def write_tiny_ocr(folder, seed=0):
    """transformers saves the published tensor names."""
    text = vision.TEXT_CONFIG | TEXT_CONFIG | {"sliding_window": WINDOW}
    config = transformers.UnlimitedOcrConfig(
        text_config=text, vision_config=json.loads(json.dumps(VISION_CONFIG)), image_token_id=vision.PLACEHOLDER
    )
    vision.write_model(folder, transformers.UnlimitedOcrForConditionalGeneration(config), seed)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": PREPROCESSOR}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))  # as published
    return folder


def _pad(images, padding, fill):
    left, top, right, bottom = padding
    color = torch.tensor(fill, dtype=torch.int16)[:, None, None]
    return (torch.nn.functional.pad(images - color, (left, right, top, bottom)) + color).to(torch.uint8)


@cache
def _processor_class():
    """Returns transformers' image processor without its need for torchvision: Pillow resizes, as in the model's own
    code.
    """
    stand_in = Mock(functional=Mock(pad=_pad))
    with patch.dict(sys.modules, {"torchvision.transforms.v2": stand_in}):
        module = importlib.import_module("transformers.models.unlimited_ocr.image_processing_unlimited_ocr")

    class Processor(module.UnlimitedOcrImageProcessor):
        def resize(self, images, size, resample):
            pillows = (Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images)
            resized = [np.array(image.resize((size.width, size.height), resample)) for image in pillows]
            return torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2)

        def normalize(self, images, mean, std, inplace):
            return (images - mean[:, None, None]) / std[:, None, None]

    return Processor


def image_processor(**settings):
    return _processor_class()(**PREPROCESSOR | settings)


def ocr_inputs(tokenizer, text, images, **settings):
    processor = transformers.UnlimitedOcrProcessor(image_processor(**settings), tokenizer, patch_size=3)
    return dict(processor(text=text, images=images, return_tensors="pt"))


def expected_answer(oracle, inputs, tokens):
    """Returns the logprobs of `tokens` and of the best token at each position, using transformers' windowed cache."""
    prompt = inputs["input_ids"].shape[1]
    result = oracle.generate(
        **inputs,
        max_new_tokens=len(tokens),
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - prompt]],
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = torch.cat(result.logits).log_softmax(-1).numpy()
    return logprobs[np.arange(len(tokens)), tokens], logprobs.max(-1)
