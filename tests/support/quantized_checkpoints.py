"""Random quantized checkpoints. tests/models/quantization/samples.py ties their layouts to the libraries' own."""

import ml_dtypes
import numpy as np

from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint

# Every matrix's inputs fill whole blocks, and some matrices' outputs do not.
SIZES = {"vocab_size": 331, "hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 64, "head_dim": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "v_head_dim": 32, "head_dim": 6}
GROUP = 32
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def write_quantized(folder, form, family=None, seed=0):
    """Writes `folder/quantized`, and `folder/plain` with the same values in float32. Returns both."""
    config = TINY_LLAMA | FAMILIES.get(family, {}) | SIZES | (LATENT if "deepseek" in (family or "") else {})
    settings, quantize = FORMS[form]
    quantized, plain = {}, {}
    for name, values in random_weights(config, seed).items():
        linear = values.ndim == 2 and "layers" in name and name.endswith(".weight") and ".gate." not in name
        if values.ndim == 3 if form == "mxfp4" else linear:
            # With mixed precision, the parts of each fused matrix differ in format.
            in_fp8 = form == "modelopt-mixed" and any(part in name for part in ("k_proj", "gate_proj"))
            tensors, plain[name] = (_fp8_tensor if in_fp8 else quantize)(values.astype(np.float32))
            quantized |= {
                name.removesuffix("weight") + end: np.ascontiguousarray(each) for end, each in tensors.items()
            }
        else:
            quantized[name] = plain[name] = values
    plain = {name: np.ascontiguousarray(values, np.float32) for name, values in plain.items()}
    return (
        write_checkpoint(folder / "quantized", config | {"quantization_config": settings}, quantized),
        write_checkpoint(folder / "plain", config, plain),
    )


def _fp8_blocks(values, block=128):
    grid = [-(-length // block) for length in values.shape]
    scales = np.abs(values).max() / 448 * np.random.default_rng(0).uniform(1, 2, grid).astype(np.float32)
    each = scales.repeat(block, 0).repeat(block, 1)[: len(values), : values.shape[1]]
    codes = (values / each).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float32) * each


def _fp8_tensor(values):
    tensors, plain = _fp8_blocks(values, block=10**3)
    scale = tensors["weight_scale_inv"].reshape(())
    return {"weight": tensors["weight"], "weight_scale": scale, "input_scale": scale}, plain


def _four_bits(values, groups):
    """Returns codes [inputs, outputs], scales and zeros [groups, outputs], and the weights that they represent."""
    shape, rng = (values.shape[1] // GROUP, len(values)), np.random.default_rng(0)
    scales, zeros = (values.std() / 3 * rng.uniform(1, 2, shape)).astype(np.float16), rng.integers(6, 10, shape)
    # With 7 significant bits, a scale times any code is exact in float16, so a load rounds no weight.
    scales = (scales.view(np.uint16) & 0xFFF0).view(np.float16)
    codes = (np.rint(values.T / scales[groups]) + zeros[groups]).clip(0, 15).astype(int)
    return codes, scales, zeros, ((codes - zeros[groups]) * scales[groups]).T


def _words(nibbles, order=range(8)):
    return (nibbles.reshape(len(nibbles), -1, 8)[..., order] << 4 * np.arange(8)).sum(-1).astype(np.uint32).view("i4")


def _awq(values):
    codes, scales, zeros, plain = _four_bits(values, np.arange(values.shape[1]) // GROUP)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}, plain


def _gptq_ordered(values):
    groups = np.random.default_rng(1).permutation(values.shape[1]).astype(np.int32) // GROUP
    codes, scales, zeros, plain = _four_bits(values, groups)
    return {"qweight": _words(codes.T).T, "qzeros": _words(zeros - 1), "scales": scales, "g_idx": groups}, plain


def _mxfp4(stack):
    blocks = stack.transpose(0, 2, 1).reshape(len(stack), stack.shape[2], -1, GROUP)
    exponents = np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True) / 6))
    codes = np.abs((blocks / 2**exponents)[..., None] - FP4).argmin(-1).astype(np.uint8)
    tensors = {"_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, "_scales": (exponents[..., 0] + 127).astype("u1")}
    return tensors, (FP4[codes] * 2**exponents).reshape(*blocks.shape[:2], -1).transpose(0, 2, 1)


def _nvfp4(values):
    blocks, global_scale = values.reshape(len(values), -1, 16), np.abs(values).max() / (6 * 448)
    scales = (np.abs(blocks).max(-1) / 6 / global_scale).astype(ml_dtypes.float8_e4m3fn)
    each = scales.astype(np.float32)[..., None] * global_scale
    codes = np.abs((blocks / each)[..., None] - FP4).argmin(-1).astype(np.uint8)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(len(values), -1)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": global_scale, "input_scale": global_scale}
    return tensors, (FP4[codes] * each).reshape(values.shape)


FORMS = {
    "fp8-block": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, _fp8_blocks),
    "fp8-tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, _fp8_tensor),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}, _awq),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True, "sym": False}, _gptq_ordered),
    "mxfp4": ({"quant_method": "mxfp4"}, _mxfp4),
    "modelopt-fp8": ({"quant_algo": "FP8", "ignore": ["lm_head"]}, _fp8_tensor),
    "modelopt-nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, _nvfp4),
    "modelopt-mixed": ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, _nvfp4),
}
