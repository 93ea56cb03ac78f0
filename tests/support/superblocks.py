"""Random matrices in the schemes that have two levels of scales."""

import numpy as np
from msgspec.structs import replace

from headrace.backends.codebooks import CODEBOOKS, codebook_entries
from headrace.backends.quantized import Quantized, dequantize

_FACTOR_RANGES = {"odd": (0, 16), "e4m3": (0, 127), "e8m0": (118, 128)}


def scheme_name(scheme):
    return f"{scheme.name}-{scheme.factor}"


def random_superblocks(scheme, outputs, inputs, seed=0):
    """Returns weights that keep the size of activations. The first two rows hold the lowest and the highest code."""
    rng, has_codebook = np.random.default_rng(seed), scheme.code in CODEBOOKS
    count = len(codebook_entries(scheme.code)) if has_codebook else 1 << scheme.bits
    codes = rng.integers(count, size=(outputs, inputs // scheme.weights_per_code)).astype(
        "u2" if has_codebook else "u1"
    )
    codes[0], codes[1] = 0, count - 1
    signs = rng.integers(256, size=(outputs, inputs // 8), dtype=np.uint8) if has_codebook else None
    if has_codebook:
        signs[1] = 0
    blocks = outputs, inputs // scheme.block
    if scheme.factor == "float16":
        factors = rng.normal(size=blocks).astype(np.float16)
    else:
        factors = rng.integers(*_FACTOR_RANGES.get(scheme.factor, (0, 256)), size=blocks).astype(np.uint8)
    scales, offsets = rng.uniform(-1, 1, (2, outputs, inputs // (scheme.superblock or inputs))).astype(np.float32)
    values = Quantized(scheme, codes, scales, offsets if scheme.offsets else None, factors=factors, signs=signs)
    size = np.float32(dequantize(values).std() * inputs**0.5)
    return replace(values, scales=scales / size, offsets=offsets / size if scheme.offsets else None)
