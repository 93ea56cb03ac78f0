"""The kernels for OLMo 2's norms and Ministral 3's query scale, on rows that span several blocks."""

import numpy as np
import pytest
import torch

from headrace.backends.cuda.kernels import query_key
from headrace.backends.cuda.kernels.rowwise import POSITION, TOKEN_COLUMNS
from headrace.backends.ops import NormShard, PositionScale
from tests.backends.cuda.rig import device

QUERIES, KEYS = 1110, 222


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[-1])).to(device().torch_device)


# The second case stands for one of two ranks that hold equal values.
@pytest.mark.parametrize("shard", [None, NormShard(lambda means: means.mul_(2), 0.5 / QUERIES, 0.5 / KEYS)])
def test_queries_and_keys_are_normalized_over_all_heads(shard):
    qkv, norms = random(3, QUERIES + 2 * KEYS) * 3, [(random(QUERIES), 1e-5), (random(KEYS), 0.5)]
    *parts, values = qkv.split([QUERIES, KEYS, KEYS], dim=1)
    normed = [torch.rms_norm(part, part.shape[1:], *norm) for part, norm in zip(parts, norms, strict=True)]
    torch.testing.assert_close(query_key.qk_norm(qkv, *norms, shard), torch.cat([*normed, values], dim=1))


def test_a_query_grows_at_each_multiple_of_the_period():
    positions, queries = [0, 16383, 16384, 262143], random(4, QUERIES)
    tokens = queries.new_zeros((len(positions), TOKEN_COLUMNS.value), dtype=torch.int32)
    tokens[:, POSITION.value] = torch.tensor(positions)
    found = query_key.scale_by_position(queries, tokens, PositionScale(0.1, 16384))
    np.testing.assert_allclose(
        found.cpu(), queries.cpu().numpy() * (1 + 0.1 * np.log([[1], [1], [2], [16]])), rtol=1e-6
    )
