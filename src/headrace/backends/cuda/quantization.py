"""Uploads weights in the packed layout that the kernels read, and quantizes weights on the GPU."""

from typing import Final

import numpy as np
import torch

from headrace.backends.cuda.kernels.quantized_matmul import WeightSlab
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import Quantized, Scheme

DTYPES: Final = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "uint8")}
DTYPES["uint16"] = torch.int16  # for codebook indexes, which are small; torch cannot shift a uint16

# A matrix is processed about this many weights at a time, because a weight update has only the little GPU memory that
# steps leave free.
_SLICE_VALUES: Final = 1 << 22
# `_best_scales` tries mapping a block's largest weight to the lowest integer, shifted by each of these amounts.
_CANDIDATE_OFFSETS: Final = (0, -1, -0.8, -0.65, -0.5, -0.4, -0.3, -0.2, -0.1, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9)


def on_host(values: HostArray) -> torch.Tensor:
    # As bytes, because torch does not know NumPy's bfloat16.
    return torch.from_numpy(np.require(values, requirements=["C", "W"]).view(np.uint8)).view(DTYPES[values.dtype.name])


def empty_slab(like: HostMatrix, rows: int, torch_device: torch.device) -> WeightSlab:
    def empty(width: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty((rows, width), dtype=dtype, device=torch_device)

    inputs = like.shape[1]
    if not isinstance(like, Quantized):
        return WeightSlab(empty(inputs, DTYPES[like.dtype.name]))
    scheme, codes, factors = like.scheme, like.codes.shape[1], like.factors
    low_bits, factor_bytes = _low_bits(scheme), inputs // scheme.block * scheme.factor_bits // 8
    return WeightSlab(
        empty(codes * low_bits // 8),
        empty(codes * (scheme.bits - low_bits) // 8) if scheme.bits > low_bits else None,
        empty(like.scales.shape[1], DTYPES[like.scales.dtype.name]),
        None if like.offsets is None else empty(like.offsets.shape[1], DTYPES[like.offsets.dtype.name]),
        None if factors is None else empty(factor_bytes // factors.itemsize, DTYPES[factors.dtype.name]),
        None if like.signs is None else empty(inputs // 8),
    )


def fill(slab: WeightSlab, values: HostMatrix) -> None:
    if not isinstance(values, Quantized):
        slab.values.copy_(on_host(values))
        return
    scheme, low_bits = values.scheme, _low_bits(values.scheme)
    for start, end in _slices(values):
        codes = on_host(values.codes[start:end]).to(slab.values.device)
        slab.values[start:end] = _pack_bits(codes & (1 << low_bits) - 1, low_bits)
        if slab.highs is not None:
            slab.highs[start:end] = _pack_bits(codes >> low_bits, scheme.bits - low_bits)
    if slab.factors is not None and values.factors is not None:
        slab.factors.copy_(_pack_bits(on_host(values.factors), scheme.factor_bits))
    for target, source in (slab.scales, values.scales), (slab.offsets, values.offsets), (slab.signs, values.signs):
        if target is not None and source is not None:
            target.copy_(on_host(source))


def _low_bits(scheme: Scheme) -> int:
    """Returns how many bits of each code are in `WeightSlab.values`: the largest power of two that it has."""
    return 1 << scheme.bits.bit_length() - 1


def _pack_bits(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs `bits`-wide fields into bytes, lowest bits first."""
    return fields if bits >= 8 else _pack_bits(fields[:, 0::2] | fields[:, 1::2] << bits, 2 * bits)


def _slices(values: HostMatrix) -> list[tuple[int, int]]:
    rows, inputs = values.shape
    step = max(1, _SLICE_VALUES // inputs)
    return [(start, start + step) for start in range(0, rows, step)]


def quantize(values: HostArray, scheme: Scheme, torch_device: torch.device) -> Quantized:
    """Quantizes with the CPU backend's method, so that both backends lose the same accuracy."""
    codes = np.empty(values.shape, np.uint8)
    scales, offsets = np.empty((2, len(values), values.shape[1] // scheme.block), np.float16)
    for start, end in _slices(values):
        blocks = on_host(values[start:end]).to(torch_device).float().view(-1, scheme.block)
        for target, found in zip((codes, scales, offsets), _quantized(blocks, scheme), strict=True):
            target[start:end] = found.cpu().numpy().reshape(target[start:end].shape)
    return Quantized(scheme, codes, scales, offsets if scheme.offsets else None)


def _quantized(blocks: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantizes `[blocks, weights of a block]`, and returns the codes, and each block's scale and offset."""
    low, high = blocks.aminmax(dim=1, keepdim=True)
    max_code = (1 << scheme.bits) - 1
    zero_point = 0 if scheme.offsets else 1 << (scheme.bits - 1)
    offsets = _half(low if scheme.offsets else torch.zeros_like(low))
    extreme = torch.where(-low > high, low, high)
    if scheme.offsets:
        scales = (high - offsets) / max_code
    else:
        scales = extreme / (zero_point - 1) if scheme.bits == 8 else _best_scales(blocks, extreme, zero_point)
    # The added term is NaN if the block holds a weight that is not finite, so quantizing does not hide that weight.
    scales = _half(scales + (blocks * 0).sum(1, keepdim=True))
    codes = ((blocks - offsets) / scales).nan_to_num(0, 0, 0) + zero_point
    return codes.round().clamp(0, max_code).to(torch.uint8), scales, offsets


def _best_scales(blocks: torch.Tensor, extreme: torch.Tensor, zero_point: int) -> torch.Tensor:
    """Returns each block's best scale. Every candidate gives codes, and least squares fits a scale to them."""
    best, best_fit = extreme / -zero_point, torch.zeros_like(extreme)
    for candidate in _CANDIDATE_OFFSETS:
        codes = (blocks * ((candidate + zero_point) / -extreme)).clamp(-zero_point, zero_point - 1).round()
        products = (codes * blocks).sum(1, keepdim=True)
        scales = products / codes.square().sum(1, keepdim=True)
        better = products * scales > best_fit
        best, best_fit = torch.where(better, scales, best), torch.where(better, products * scales, best_fit)
    return best


def _half(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-65504, 65504).half()
