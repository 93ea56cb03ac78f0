"""Makes an oracle round as the CPU kernels do, so that a tolerance need not allow for that rounding.

Over a long prompt this only halves the error of 8-bit or bfloat16 activations: attention's own small error flips some
roundings, and each flip causes more in the next matmul. Attention over a single token is exact, so there the oracle
and the kernels agree to float32's precision.
"""

import ml_dtypes
import numpy as np

from headrace.backends.quantized import MXFP4, Scheme

_BLOCK = 32  # activations that share a scale
_INT8_MAX, _INT15_MAX, _INT16_MAX = 127, 16383, 32767
_MAX_HEAD_NORM = 46000  # in quantization steps, so that a dot product of two heads fits in 32 bits


def round_activations(x, weight_format, instruction_set):
    """Returns `x`, [..., inputs], as a matmul reads it. `weight_format` is the weight's `Scheme` or dtype."""
    if not isinstance(weight_format, Scheme):
        to_bfloat16 = instruction_set == "avx512_bf16" and np.dtype(weight_format).name == "bfloat16"
        return x.astype(ml_dtypes.bfloat16).astype(np.float32) if to_bfloat16 else x
    if weight_format.code == "e4m3":
        return x
    eight_bits = weight_format.name in ("int8", "iq4")  # IQ4's codes stand for 8-bit values
    wide = weight_format.a16 or weight_format == MXFP4 or (eight_bits and instruction_set == "avx2")
    blocks = x.reshape(*x.shape[:-1], -1, _BLOCK)
    return _round_to_steps(blocks, _peak(blocks) / (_INT15_MAX if wide else _INT8_MAX)).reshape(x.shape)


def match_kernels(oracle, model, instruction_set, int8_kv=False):
    """Gives a transformers `oracle` the matrices that `model` holds, and the kernels' rounding. Returns `oracle`."""
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def in_numpy(function, tensor, *args):
        return torch.from_numpy(function(tensor.detach().numpy(), *args))

    def rounding_hook(weight_format):
        return lambda _, inputs: in_numpy(round_activations, inputs[0], weight_format, instruction_set)

    def attention(module, query, key, value, *args, **kwargs):
        if int8_kv:
            query, key = in_numpy(_hadamard, query), in_numpy(_hadamard, key)
        key, value = (in_numpy(_round_heads, each, _INT8_MAX if int8_kv else _INT16_MAX) for each in (key, value))
        return sdpa_attention_forward(module, in_numpy(_round_heads, query, _INT16_MAX), key, value, *args, **kwargs)

    for name, module in oracle.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            parameter = model.weights.parameters[f"{name}.weight"]
            module.weight.data = torch.from_numpy(parameter.read_rows(model.ops, parameter.shape[0]))
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(rounding_hook(parameter.storage.scheme or parameter.storage.dtype))
    implementation = "int8_kv" if int8_kv else "int16_kv"
    AttentionInterface.register(implementation, attention)
    AttentionMaskInterface.register(implementation, sdpa_mask)
    oracle.set_attn_implementation(implementation)
    return oracle


def _round_heads(heads, largest):
    norms = np.linalg.norm(heads, axis=-1, keepdims=True)
    return _round_to_steps(heads, np.maximum(_peak(heads) / largest, norms / _MAX_HEAD_NORM))


def _hadamard(heads):
    """The rotation that an int8 KV cache applies to queries and keys, [..., head_dim]."""
    size = heads.shape[-1]
    while size % 2 == 0:
        even, odd = heads[..., 0::2], heads[..., 1::2]
        heads, size = np.concatenate([even + odd, even - odd], axis=-1) * 0.5**0.5, size // 2
    return heads


def _peak(values):
    return np.abs(values).max(axis=-1, keepdims=True) + 1e-30


def _round_to_steps(values, step):
    return np.rint(values / step) * step
