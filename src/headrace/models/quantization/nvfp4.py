"""Reads NVFP4: E2M1 codes, with an E4M3 scale for each 16 weights and one global float32 scale for the tensor."""

import numpy as np

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import FACTOR_VALUES, INPUT_MULTIPLE, NVFP4, Quantized, dequantize
from headrace.core.errors import LaunchError
from headrace.models.quantization.base import unpack
from headrace.models.weights.tensors import Safetensors


def read_global_scale(files: Safetensors, name: str) -> float:
    scale = float(widen(files.read(name, (1,) if files.shape(name) else ())).item())
    if not 0 <= scale < np.inf:
        raise LaunchError(f"{name} is {scale}, but a scale must be finite and not negative")
    return scale


def read_nvfp4(files: Safetensors, codes_name: str, scales_name: str, global_scale: float) -> HostMatrix:
    """Reads a matrix whose codes are [out_features, in_features / 2], with the first of each pair in the low nibble."""
    out_features, row_bytes = files.shape(codes_name, axes=2)
    blocks, remainder = divmod(2 * row_bytes, NVFP4.block)
    if remainder:
        raise LaunchError(f"{codes_name} has {2 * row_bytes} inputs, which is not a multiple of {NVFP4.block}")
    factors = files.read_raw(scales_name, (out_features, blocks), "F8_E4M3")
    if factors.max() >= len(FACTOR_VALUES["e4m3"]):
        raise LaunchError(f"{scales_name} holds scales that are negative or not finite")
    codes = unpack(files.read_raw(codes_name, (out_features, row_bytes), "U8"), 4)
    values = Quantized(NVFP4, codes, np.full((out_features, 1), global_scale, np.float32), factors=factors)
    return dequantize(values) if 2 * row_bytes % INPUT_MULTIPLE else values
