import pytest
import torch

from headrace.backends.cuda.device import GpuSpec
from headrace.backends.cuda.kernels.matmul import _TILES, _tile, matmul
from tests.backends.cuda.rig import ON_GPU, device


@pytest.mark.parametrize("inputs", [128, pytest.param(4096 if ON_GPU else 200, marks=pytest.mark.slow), 70])
def test_every_tile_gives_a_row_the_same_bits(inputs):
    torch_device, random = device().torch_device, torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if ON_GPU else torch.half
    x, weight = (torch.randn((rows, inputs), generator=random).to(torch_device, dtype) for rows in (130, 260))
    bias = torch.randn(260, generator=random).to(torch_device)
    chips = [GpuSpec("", num_sms, device().spec.shared_bytes) for num_sms in (1, 6, 12, 20, 100)]
    if not ON_GPU:  # a GPU with less shared memory than the stand-in cannot reach every tile
        assert len({_tile(spec, 256, 260, 2) for spec in chips}) == len(_TILES)
    first, *others = (matmul(spec, x, weight, bias, torch.float32) for spec in chips)
    torch.testing.assert_close(first.double(), x.double() @ weight.double().T + bias, rtol=0, atol=inputs * 1e-5)
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(first[129:], matmul(chips[-1], x[129:].clone(), weight, bias, torch.float32))


def test_more_rows_than_one_launch_group():
    torch_device, random = device().torch_device, torch.Generator().manual_seed(0)
    x, weight = (torch.randn((rows, 16), generator=random).to(torch_device) for rows in (650, 40))
    found = matmul(device().spec, x, weight, None, torch.float32)
    torch.testing.assert_close(found.double(), x.double() @ weight.double().T, rtol=0, atol=1e-4)
