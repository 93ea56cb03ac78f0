import pytest
import torch

from headrace.backends.cuda.device import Chip
from headrace.backends.cuda.kernels.matmul import _TILES, _tile, matmul
from tests.backends.cuda.rig import NATIVE, device


@pytest.mark.parametrize("inputs", [128, pytest.param(4096 if NATIVE else 200, marks=pytest.mark.slow), 70])
def test_every_tile_gives_a_row_the_same_bits(inputs):
    place, random = device().place, torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if NATIVE else torch.half
    x, weight = (torch.randn((rows, inputs), generator=random).to(place, dtype) for rows in (130, 260))
    bias = torch.randn(260, generator=random).to(place)
    chips = [Chip("", processors, device().chip.shared_bytes) for processors in (1, 6, 12, 20, 100)]
    if not NATIVE:
        assert len({_tile(chip, 256, 260, 2) for chip in chips}) == len(_TILES)
    first, *others = (matmul(chip, x, weight, bias, torch.float32) for chip in chips)
    torch.testing.assert_close(first.double(), x.double() @ weight.double().T + bias, rtol=0, atol=inputs * 1e-5)
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(first[129:], matmul(chips[-1], x[129:].clone(), weight, bias, torch.float32))


def test_more_rows_than_one_band():
    place, random = device().place, torch.Generator().manual_seed(0)
    x, weight = (torch.randn((rows, 16), generator=random).to(place) for rows in (650, 40))
    found = matmul(device().chip, x, weight, None, torch.float32)
    torch.testing.assert_close(found.double(), x.double() @ weight.double().T, rtol=0, atol=1e-4)
