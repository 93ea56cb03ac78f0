import gguf
import numpy as np
import pytest

from headrace.backends.codebooks import CODEBOOKS, codebook_entries
from headrace.backends.quantized import dequantize
from headrace.models.loading.gguf.blocks import TYPES, UNSUPPORTED_TYPES, unpack

QUANTIZED = {kind.name: kind for kind in TYPES.values() if kind.block_format}


@pytest.mark.parametrize("name", QUANTIZED)
def test_random_blocks_dequantize_as_in_the_gguf_package(name):
    kind, random = QUANTIZED[name], np.random.default_rng(0)
    blocks = random.integers(256, size=(2750, 3 * kind.block.itemsize), dtype=np.uint8).view(kind.block)
    for field in {"scale", "offset", "minimum"}.intersection(kind.block.names):
        # Five significant bits times a factor of six fit a float16, so that the K types come out exact too.
        blocks[field] = random.integers(-15, 16, blocks.shape) / 1024
        if kind.block_format.scheme.factor != "none":  # these keep both levels of scales, so any value is exact
            blocks[field] = random.normal(0, 1e-3, blocks.shape)
    if name == "MXFP4":
        blocks["exponent"] = random.integers(1, 250, blocks.shape)
    expected = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[name])
    values = unpack(blocks, kind.block_format)
    assert np.array_equal(dequantize(values), expected)
    scheme = values.scheme
    num_codes = len(codebook_entries(scheme.code)) if scheme.code in CODEBOOKS else 2**scheme.bits
    assert len(np.unique(values.codes[:500])) == num_codes
    assert scheme.bits_per_weight < 1.16 * 8 * kind.block.itemsize / kind.block_size


def test_types_have_the_names_and_sizes_that_the_gguf_package_gives():
    for number, kind in TYPES.items():
        assert gguf.GGMLQuantizationType[kind.name] == number
        assert gguf.GGML_QUANT_SIZES[number] == (kind.block_size, kind.block.itemsize)
    assert all(gguf.GGMLQuantizationType[name] == number for number, name in UNSUPPORTED_TYPES.items())
