"""One small matrix in each layout, as its library packs it, beside what that library unpacks from it.

`python -m tests.models.quantization.samples FOLDER` writes them again. FOLDER holds the unzipped wheels of autoawq
0.2.7.post3, auto-gptq 0.7.1, nvidia-modelopt 0.49.0 and compressed-tensors 0.21.0, and of the packages that the last
two import.
"""

import json
import sys
from pathlib import Path
from types import ModuleType

WRITTEN = Path(__file__).parent / "written"
OUTPUTS, INPUTS = 32, 128


def _awq(torch):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = _on_a_grid(torch, 4, torch.arange(INPUTS) // 64)
    packed = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    expected = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64).T
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    yield "awq", config, packed.state_dict(), expected


def _gptq(torch):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, bits, sym, ordered in (
        ("gptq-4", 4, True, False),
        ("gptq-8", 8, True, False),
        ("gptq-order", 4, False, True),
    ):
        groups = (torch.randperm(INPUTS) if ordered else torch.arange(INPUTS)) // 32
        linear, scales, zeros = _on_a_grid(torch, bits, groups, sym)
        packed = QuantLinear(bits, 32, INPUTS, OUTPUTS, bias=False)
        packed.pack(linear, scales, zeros, groups.int())
        tensors = dict(packed.state_dict())
        config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": sym, "desc_act": ordered}
        yield name, config, tensors, packed.float()(torch.eye(INPUTS)).T


def _on_a_grid(torch, bits, groups, sym=False):
    shape = OUTPUTS, int(groups.max()) + 1
    scales = (torch.rand(shape) / 50 + 0.01).half()
    zeros = (torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(1, 2**bits, shape)).float()
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = (torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def _compressed_tensors(torch):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    group, fp8 = {"strategy": "group", "group_size": 32}, {"type": "float", "num_bits": 8}
    for name, layout, options, grid in (
        ("w4", "pack", group | {"num_bits": 4}, (OUTPUTS, 4)),
        ("w4-asymmetric", "pack", group | {"num_bits": 4, "symmetric": False}, (OUTPUTS, 4)),
        ("w8-packed", "pack", {"strategy": "channel"}, (OUTPUTS, 1)),
        ("w8", "int", {"strategy": "channel"}, (OUTPUTS, 1)),
        ("w8-asymmetric", "int", {"strategy": "tensor", "symmetric": False}, (1,)),
        ("fp8-tensor", "float", fp8 | {"strategy": "tensor"}, (1,)),
        ("fp8-channel", "float", fp8 | {"strategy": "channel"}, (OUTPUTS, 1)),
        ("fp8-block", "float", fp8 | {"strategy": "block", "block_structure": [16, 64]}, (2, 2)),
        ("mxfp4", "mxfp4-pack", group | {"type": "float", "num_bits": 4, "scale_dtype": torch.uint8}, (OUTPUTS, 4)),
    ):
        weights, layout = QuantizationArgs(**options), f"{layout}-quantized"
        scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=layout)
        scales = (torch.rand(grid) + 0.5) / 2 ** (weights.num_bits - 2)
        state = {"weight": torch.randn(OUTPUTS, INPUTS) / 2, "weight_scale": scales.bfloat16()}
        if not weights.symmetric:
            state["weight_zero_point"] = torch.randint(1, 7, grid, dtype=torch.int8)
        compressor = BaseCompressor.get_value_from_registry(layout)
        tensors = compressor.compress(state, scheme)
        exact = {} if name == "mxfp4" else {"weight_scale": tensors["weight_scale"].float()}
        config = json.loads(QuantizationConfig(config_groups={"group_0": scheme}, format=layout).model_dump_json())
        yield f"compressed-{name}", config, tensors, compressor.decompress(tensors | exact, scheme)["weight"]


def _nvfp4(torch):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    weight = torch.randn(OUTPUTS, INPUTS) * torch.rand(OUTPUTS, 1)
    packed, scales, global_scale = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
    expected = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    yield "modelopt-nvfp4", {"quant_algo": "NVFP4", "group_size": 16}, tensors, expected

    scheme, layout = preset_name_to_scheme("NVFP4A16", ["Linear"]), "nvfp4-pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(layout)
    state = {"weight": weight, "weight_scale": scales.float(), "weight_global_scale": 1 / global_scale.reshape(1)}
    tensors = compressor.compress(state, scheme)
    config = json.loads(QuantizationConfig(config_groups={"group_0": scheme}, format=layout).model_dump_json())
    yield "compressed-nvfp4", config, tensors, compressor.decompress(tensors, scheme)["weight"]


def _write(libraries):
    import torch
    from safetensors.torch import save_file

    sys.path.append(str(libraries))
    for package in ("awq", "awq.modules", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules"):
        # Their `__init__` files import what today's transformers no longer has.
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(libraries.joinpath(*package.split(".")))]
    torch.manual_seed(0)
    WRITTEN.mkdir(exist_ok=True)
    for name, config, tensors, expected in (*_awq(torch), *_gptq(torch), *_compressed_tensors(torch), *_nvfp4(torch)):
        tensors = {f"proj.{key}": values.contiguous() for key, values in tensors.items()}
        tensors["expected"] = expected.detach().half().contiguous()
        save_file(tensors, WRITTEN / f"{name}.safetensors", {"quantization_config": json.dumps(config)})


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
