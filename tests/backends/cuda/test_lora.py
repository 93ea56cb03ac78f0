import numpy as np
import pytest
import torch

from headrace.backends.cuda.batch_layout import AdapterLimits, _group_by_lora_slot
from headrace.backends.cuda.kernels.lora import LoraBlocks
from headrace.backends.cuda.ops import CudaOps
from headrace.backends.ops import LoraWeights
from headrace.core.errors import HeadraceError
from tests.backends.cuda.rig import DTYPES, device

LIMITS = AdapterLimits(slots=12, max_rank=40)


def added(matrix, before, x, slots):
    table = torch.from_numpy(_group_by_lora_slot(np.array(slots), len(slots), LIMITS)).to(x.device)
    out = before.clone()
    matrix.add_adapters(out, x.clone(), LoraBlocks(table, *LIMITS))
    return out.cpu()


@pytest.mark.parametrize(
    ("dtype", "inputs", "heights"),
    [
        (np.float16, 150, (133, 7)),
        *(pytest.param(dtype, 1100, (256, 16, 16), marks=pytest.mark.slow) for dtype in DTYPES),
    ],
)
def test_each_row_gets_its_own_adapter_and_the_same_bits_in_any_batch(dtype, inputs, heights):
    ops, rng = CudaOps(device(), deterministic=True), np.random.default_rng(0)
    matrix = ops.matrix([np.zeros((height, inputs), dtype) for height in heights])

    def pair(rank, height):
        down, up = rng.normal(0, inputs**-0.5, (rank, inputs)), rng.normal(0, rank**-0.5, (height, rank))
        return LoraWeights(down.astype(np.float32), up.astype(np.float32), float(rng.uniform(-1, 1)))

    # More groups than programs: slot 1 fills two, and slots 3 to 11 are empty.
    adapters = {
        1: [pair(3, height) for height in heights],
        2: [None, *(pair(40, height) for height in heights[1:])],
        12: [pair(17, heights[0])] + [None] * len(heights[1:]),
    }
    slots = rng.permutation([0, 0, *[1] * 17, 2, *range(2, 13)]).tolist()
    for slot, parts in adapters.items():
        ops.prepare_lora_update(matrix, slot, parts)()
    x, before = (torch.from_numpy(rng.normal(size=(len(slots), n))).to(matrix.values) for n in (inputs, sum(heights)))

    found, expected = added(matrix, before, x, slots), before.cpu().double().numpy()
    for row, values, slot in zip(expected, x.cpu().double().numpy(), slots, strict=True):
        for outputs, each in zip(np.split(row, np.cumsum(heights)), adapters.get(slot, ()), strict=False):
            if each:
                outputs += each.up @ (each.down @ values) * each.scale
    np.testing.assert_allclose(found.double(), expected, rtol=0, atol=max(8 * torch.finfo(x.dtype).eps, 1e-5))
    plain = [slot not in adapters for slot in slots]
    assert torch.equal(found[plain], before.cpu()[plain])
    for slot in adapters:
        row = len(slots) - 1 - slots[::-1].index(slot)
        assert torch.equal(added(matrix, before[row : row + 1], x[row : row + 1], [slot])[0], found[row])


def test_values_that_float16_cannot_hold_are_refused():
    ops = CudaOps(device(), deterministic=False)
    huge = LoraWeights(np.full((1, 2), 1e6, np.float32), np.ones((2, 1), np.float32), 1.0)
    with pytest.raises(HeadraceError, match="too large for float16"):
        ops.prepare_lora_update(ops.matrix([np.zeros((2, 2), np.float16)]), 1, [huge])
