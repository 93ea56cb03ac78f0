"""SmolLM2 as compressed-tensors quantizes and saves it, against transformers on the same values in float32.

`python -m tests.models.quantization.real` prints a table. It needs `pip install compressed-tensors`.
"""

import tempfile

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import SMOL
from tests.support.oracle import PROMPTS, compare, load_oracle
from tests.support.plans import FLOAT32_SET, load


def _write(folder, preset):
    """Writes SmolLM2 quantized by round-to-nearest, and returns an oracle with the same weights."""
    model, oracle = AutoModelForCausalLM.from_pretrained(SMOL), load_oracle(SMOL)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    settings = scheme.weights
    settings.group_size = settings.group_size and min(settings.group_size, 64)  # 128 does not divide its width
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.requires_grad_(False).named_modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.float().unflatten(1, (-1, settings.group_size or module.in_features))
            overall = {}
            if hasattr(module, "weight_global_scale"):
                overall["global_scale"] = module.weight_global_scale.copy_(generate_gparam(groups.min(), groups.max()))
            scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, **overall)
            scales = module.weight_scale.copy_(scales)
            zeros = None if settings.symmetric else module.weight_zero_point.copy_(zeros)
            dtype = None if overall else settings.pytorch_dtype()
            codes = quantization.quantize(module.weight, scales, zeros, settings, dtype=dtype, **overall)
            weight = quantization.dequantize(codes, scales.float(), zeros, settings, **overall)
            oracle.get_submodule(name).weight.data = weight.float()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return oracle


if __name__ == "__main__":
    prompt = AutoTokenizer.from_pretrained(SMOL).encode(" ".join(PROMPTS[:3]) + PROMPTS[3][:400])
    for preset in ("FP8_DYNAMIC", "W4A16_ASYM", "NVFP4A16"):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            oracle = _write(folder, preset)
            model, info = load(folder, FLOAT32_SET, skip_tokenizer_init=True)
            errors, shortfalls = compare(oracle, model, prompt, 32)
        same = f"{sum(shortfalls == 0)} of {len(shortfalls)}"
        print(f"| `{preset}` | {info.model.weight_bytes >> 20} | {len(errors)} | {errors.mean():.4f} | {same} |")
